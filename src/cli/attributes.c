// Attributes' types, their values as text, and --attribute NAME[:TYPE][=LIST].
#include "cli/corpus.h"

#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const attribute_type known_types[CGRT_ATTRIBUTE_FLOAT64 + 1] = {
    [CGRT_ATTRIBUTE_UINT64] = {"uint64", "one whole number from 0 to 2^64 - 1", 'u'},
    [CGRT_ATTRIBUTE_INT64] = {"int64", "one whole number from -2^63 to 2^63 - 1", 'i'},
    [CGRT_ATTRIBUTE_FLOAT64] = {"float64", "one number such as -2.5, with a point for decimals",
                                'f'},
};

static bool parse_real(const char *text, uint64_t *value)
{
    char *end = NULL;
    errno = 0;
    const double real = strtod(text, &end);
    memcpy(value, &real, sizeof real);
    return end != text && !*end && !isnan(real) && !(errno && isinf(real));
}

static bool parse_bits(const char *text, uint64_t *value)
{
    char *end = NULL;
    errno = 0;
    *value = strtoull(text, &end, 16);
    return !*end && !errno;
}

bool parse_value(const char *text, cgrt_attribute_type type, uint64_t *value)
{
    if (type == CGRT_ATTRIBUTE_FLOAT64)
        return parse_real(text, value);
    if (strncmp(text, "0x", 2) == 0)
        return parse_bits(text, value);
    if (type == CGRT_ATTRIBUTE_UINT64)
        return parse_whole_number(text, value);
    const bool is_negative = *text == '-';
    if (!parse_whole_number(text + (is_negative || *text == '+'), value) ||
        *value > (uint64_t)INT64_MAX + is_negative)
        return false;
    *value = is_negative ? -*value : *value;
    return true;
}

// Takes a type off the end of the name.
static size_t take_type(const char *name, size_t length, given_attribute *attribute)
{
    const char *colon = memrchr(name, ':', length);
    for (cgrt_attribute_type type = 0; colon && type <= CGRT_ATTRIBUTE_FLOAT64; type++) {
        const char *word = known_types[type].name;
        if (colon + 1 + strlen(word) != name + length ||
            strncmp(colon + 1, word, strlen(word)) != 0)
            continue;
        attribute->type = type;
        attribute->has_type = true;
        return (size_t)(colon - name);
    }
    return length;
}

unsigned given_attributes(const arguments *given,
                          given_attribute attributes[CGRT_INDEX_MAX_ATTRIBUTES])
{
    unsigned count = 0;
    for (const char *use; (use = option_repeat(given, OPTION_ATTRIBUTE, count));) {
        const char *sign = strchr(use, '=');
        given_attribute each = {.path = sign ? sign + 1 : NULL};
        const size_t length = take_type(use, strcspn(use, "="), &each);
        if (count == CGRT_INDEX_MAX_ATTRIBUTES || length > CGRT_INDEX_MAX_NAME)
            fail_usage("an index has up to %d attributes, with names of up to %d bytes",
                       CGRT_INDEX_MAX_ATTRIBUTES, CGRT_INDEX_MAX_NAME);
        memcpy(each.name, use, length);
        attributes[count++] = each;
    }
    return count;
}

cgrt_attribute_type attribute_type_in(cgrt_index *index, cgrt_stream *stream,
                                      const given_attribute *attribute)
{
    const char *name = attribute->name;
    const cgrt_index_schema schema = schema_of(index);
    for (uint64_t i = 0; i < schema.attribute_count; i++) {
        if (strcmp(schema.attributes[i], name) != 0)
            continue;
        if (attribute->has_type && attribute->type != schema.attribute_types[i])
            fail("the attribute \"%s\" is %s, not %s", name,
                 known_types[schema.attribute_types[i]].name, known_types[attribute->type].name);
        return schema.attribute_types[i];
    }
    // Without a type, the name is more likely a slip.
    if (!attribute->has_type)
        fail("the index has no attribute \"%s\"; to add it, give its type, as in %s:uint64=FILE",
             name, name);
    cgrt_index_schema additions;
    cgrt_index_schema_init(&additions, sizeof additions);
    additions.attributes = &name;
    additions.attribute_types = &attribute->type;
    additions.attribute_count = 1;
    cgrt_write_desc desc;
    cgrt_write_desc_init(&desc, sizeof desc);
    desc.mode = CGRT_WRITE_GROW;
    desc.additions = &additions;
    check(cgrt_index_write(index, stream, &desc, NULL));
    return attribute->type;
}
