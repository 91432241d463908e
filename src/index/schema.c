#include "index/schema.h"

#include "core/text.h"
#include "index/sparse.h"
#include "index/transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(CG_COSINE == CGRT_METRIC_COSINE && CG_DOT == CGRT_METRIC_DOT &&
                   CG_L2 == CGRT_METRIC_L2 && CG_MAX_SPACES == CGRT_INDEX_MAX_SPACES &&
                   CG_MAX_ATTRIBUTES == CGRT_INDEX_MAX_ATTRIBUTES,
               "kernels take the public numbers");

static const cg_layout space_layout = {"cgrt_space_config", sizeof(cgrt_space_config), NULL};
static const cg_layout schema_layout = {"cgrt_index_schema", sizeof(cgrt_index_schema), NULL};

void cgrt_space_config_init(cgrt_space_config *config, uint64_t size)
{
    cg_sized_init(&space_layout, config, size);
}

void cgrt_index_schema_init(cgrt_index_schema *schema, uint64_t size)
{
    cg_sized_init(&schema_layout, schema, size);
}

cgrt_error *cg_check_metric(cgrt_metric metric)
{
    if (metric <= CGRT_METRIC_L2)
        return NULL;
    return cg_invalid("metric is %u; use CGRT_METRIC_COSINE, _DOT or _L2", metric);
}

cgrt_error *cg_check_placement(cgrt_placement placement)
{
    if (placement <= CGRT_PLACEMENT_HOST)
        return NULL;
    return cg_invalid("placement is %u; use CGRT_PLACEMENT_DEVICE or _HOST", placement);
}

static cgrt_error *check_sparse_space(const cgrt_space_config *config)
{
    if (config->dim < 1 || config->dim > CGRT_INDEX_MAX_SPARSE_DIM)
        return cg_invalid("dim is %" PRIu64 "; a sparse space takes 1 to %" PRIu64, config->dim,
                          (uint64_t)CGRT_INDEX_MAX_SPARSE_DIM);
    if (config->metric != CGRT_METRIC_COSINE && config->metric != CGRT_METRIC_DOT)
        return cg_invalid("metric is %u; a sparse space takes CGRT_METRIC_COSINE or _DOT",
                          config->metric);
    if (config->storage != CGRT_DTYPE_F32)
        return cg_error(CGRT_ERROR_UNSUPPORTED,
                        "storage is %u; a sparse space keeps its weights as CGRT_DTYPE_F32",
                        config->storage);
    return cg_check_placement(config->placement);
}

static cgrt_error *check_space(const cgrt_space_config *config)
{
    if (config->flags & CGRT_SPACE_SPARSE)
        return check_sparse_space(config);
    if (config->dim < 1 || config->dim > CGRT_INDEX_MAX_DIM)
        return cg_invalid("dim is %" PRIu64 "; an index takes 1 to %d", config->dim,
                          CGRT_INDEX_MAX_DIM);
    CG_TRY(cg_check_metric(config->metric));
#define STORAGE_NAME(TYPE, ...) " CGRT_DTYPE_" #TYPE
    if (config->storage >= CG_STORAGE_TYPES)
        return cg_error(
            CGRT_ERROR_UNSUPPORTED,
            "storage is %u; an index keeps its rows as one of" CG_STORAGE_TABLE(STORAGE_NAME),
            config->storage);
    return cg_check_placement(config->placement);
}

static cgrt_error *read_kind(uint32_t flags, cg_space_kind *kind)
{
    switch (flags & ~(uint32_t)CGRT_SPACE_OPTIONAL) {
    case 0:
        *kind = CG_SPACE_DENSE;
        return NULL;
    case CGRT_SPACE_TOKENS:
        *kind = CG_SPACE_TOKENS;
        return NULL;
    case CGRT_SPACE_SPARSE:
        *kind = CG_SPACE_SPARSE;
        return NULL;
    default:
        return cg_invalid("a space's flags are %#x; use 0, CGRT_SPACE_OPTIONAL, _TOKENS or _SPARSE",
                          flags);
    }
}

static cg_space_shape shape_of(const cgrt_space_config *config)
{
    if (config->flags & CGRT_SPACE_SPARSE)
        return (cg_space_shape){(uint32_t)config->dim, sizeof(cg_term) / sizeof(float),
                                config->metric, config->storage, sizeof(cg_term)};
    uint32_t ld = (uint32_t)cg_round_up(config->dim, CG_ROW_ALIGNMENT);
    return (cg_space_shape){(uint32_t)config->dim, ld, config->metric, config->storage,
                            ld * cg_traits_of(config->storage).value_bytes};
}

static uint32_t position_of(const char *const *names, uint32_t count, const char *name)
{
    uint32_t position = 0;
    while (position < count && strcmp(names[position], name) != 0)
        position++;
    return position;
}

static cgrt_error *add_name(const char *kind, const char **names, uint32_t *count, const char *name)
{
    if (strnlen(name, CGRT_INDEX_MAX_NAME + 1) > CGRT_INDEX_MAX_NAME)
        return cg_invalid("the name of %s %u is longer than %d bytes", kind, *count,
                          CGRT_INDEX_MAX_NAME);
    if (!cg_is_plain_text(name))
        return cg_invalid("the name of %s %u is not UTF-8, or has a control character", kind,
                          *count);
    if (position_of(names, *count, name) < *count)
        return cg_invalid("two %ss are named \"%s\"", kind, name);
    char *copy = malloc(strlen(name) + 1);
    if (!copy)
        return cg_error_no_host_memory();
    names[(*count)++] = memcpy(copy, name, strlen(name) + 1);
    return NULL;
}

static cgrt_error *add_space(cg_schema *schema, const cgrt_space_config *spaces, uint64_t listed)
{
    uint32_t number = schema->space_count;
    cgrt_space_config *config = &schema->spaces[number];
    CG_TRY(cg_sized_read_element(&space_layout, "spaces", spaces, listed, config));
    CG_TRY(check_space(config));
    CG_TRY(read_kind(config->flags, &schema->kinds[number]));
    CG_TRY(add_name("space", schema->space_names, &schema->space_count,
                    config->name ? config->name : ""));
    config->struct_size = sizeof *config;
    config->name = schema->space_names[number];
    if (cg_kind_traits_of(schema, number)->is_optional)
        config->flags &= ~(uint32_t)CGRT_SPACE_OPTIONAL;
    if (config->flags & CGRT_SPACE_OPTIONAL)
        schema->optional_spaces |= 1U << number;
    schema->shapes[number] = shape_of(config);
    return NULL;
}

static cgrt_error *add_attribute(cg_schema *schema, const cgrt_index_schema *given, uint64_t listed)
{
    cgrt_attribute_type type =
        given->attribute_types ? given->attribute_types[listed] : CGRT_ATTRIBUTE_UINT64;
    if (!given->attributes[listed] || !*given->attributes[listed])
        return cg_invalid("attribute %" PRIu64 " has no name", listed);
    if (!cg_attribute_type_name(type))
        return cg_invalid("the type of attribute %" PRIu64
                          " is %u; use CGRT_ATTRIBUTE_UINT64, _INT64 or _FLOAT64",
                          listed, type);
    schema->attribute_types[schema->attribute_count] = type;
    return add_name("attribute", schema->attributes, &schema->attribute_count,
                    given->attributes[listed]);
}

static cgrt_error *add_all(cg_schema *schema, const cgrt_index_schema *given)
{
    for (uint64_t i = 0; i < given->space_count; i++)
        CG_TRY(add_space(schema, given->spaces, i));
    for (uint64_t i = 0; i < given->attribute_count; i++)
        CG_TRY(add_attribute(schema, given, i));
    return NULL;
}

static cgrt_error *check_counts(const cgrt_index_schema *kept, const cgrt_index_schema *given)
{
    bool has_room_for_spaces = given->space_count <= CGRT_INDEX_MAX_SPACES - kept->space_count;
    bool has_room_for_attributes =
        given->attribute_count <= CGRT_INDEX_MAX_ATTRIBUTES - kept->attribute_count;
    if (kept->space_count && !(has_room_for_spaces && has_room_for_attributes))
        return cg_invalid("%" PRIu64 " spaces and %" PRIu64 " attributes do not fit beside %" PRIu64
                          " and %" PRIu64 "; an index has %d and %d at most",
                          given->space_count, given->attribute_count, kept->space_count,
                          kept->attribute_count, CGRT_INDEX_MAX_SPACES, CGRT_INDEX_MAX_ATTRIBUTES);
    if (!has_room_for_spaces || !(kept->space_count + given->space_count))
        return cg_invalid("space_count is %" PRIu64 "; an index has 1 to %d spaces",
                          given->space_count, CGRT_INDEX_MAX_SPACES);
    if (!has_room_for_attributes)
        return cg_invalid("attribute_count is %" PRIu64 "; an index has %d attributes at most",
                          given->attribute_count, CGRT_INDEX_MAX_ATTRIBUTES);
    return given->attribute_count && !given->attributes ? cg_invalid("attributes is NULL") : NULL;
}

static cgrt_error *check_late_space(const cg_schema *schema, uint32_t space)
{
    // A call that names no space would come to mean another one, of another size.
    if (!*schema->space_names[space])
        return cg_invalid("a space that is added to an index needs a name");
    if (cg_is_required(schema, space))
        return cg_invalid("the index's rows would have no vector in space \"%s\"; make it "
                          "optional, with CGRT_SPACE_OPTIONAL",
                          schema->space_names[space]);
    return NULL;
}

static cgrt_index_schema description_of(const cg_schema *schema)
{
    return (cgrt_index_schema){0,
                               schema->spaces,
                               schema->space_count,
                               schema->attributes,
                               schema->attribute_count,
                               schema->attribute_types};
}

cgrt_error *cg_schema_copy(cg_schema *schema, const cgrt_index_schema *theirs)
{
    const cgrt_index_schema kept =
        schema->older ? description_of(schema->older) : (cgrt_index_schema){0};
    cgrt_index_schema given;
    CG_TRY(cg_sized_read(&schema_layout, theirs, &given));
    CG_TRY(check_counts(&kept, &given));
    uint64_t spaces = kept.space_count + given.space_count;
    uint64_t attributes = kept.attribute_count + given.attribute_count;
    // NOLINTNEXTLINE(clang-analyzer-optin.portability.UnixAPI): there is at least one space
    schema->spaces = calloc(spaces, sizeof *schema->spaces);
    schema->shapes = calloc(spaces, sizeof *schema->shapes);
    schema->space_names = (const char **)calloc(spaces + attributes, sizeof *schema->space_names);
    schema->attribute_types = calloc(attributes + 1, sizeof *schema->attribute_types);
    if (!schema->spaces || !schema->shapes || !schema->space_names || !schema->attribute_types)
        return cg_error_no_host_memory();
    schema->attributes = schema->space_names + spaces;
    CG_TRY(add_all(schema, &kept));
    CG_TRY(add_all(schema, &given));
    for (uint64_t i = kept.space_count; schema->older && i < spaces; i++)
        CG_TRY(check_late_space(schema, (uint32_t)i));
    return NULL;
}

void cg_schema_free(cg_schema *schema)
{
    for (uint32_t i = 0; i < schema->space_count; i++)
        free((void *)schema->space_names[i]);
    for (uint32_t i = 0; i < schema->attribute_count; i++)
        free((void *)schema->attributes[i]);
    free((void *)schema->space_names);
    free(schema->attribute_types);
    free(schema->shapes);
    free(schema->spaces);
}

cgrt_error *cg_schema_create(cg_schema *older, const cgrt_index_schema *theirs, cg_schema **schema)
{
    *schema = calloc(1, sizeof **schema);
    if (!*schema)
        return cg_error_no_host_memory();
    (*schema)->older = older;
    return cg_schema_copy(*schema, theirs);
}

void cg_schema_destroy(cg_schema *schema)
{
    if (schema)
        cg_schema_free(schema);
    free(schema);
}

cgrt_error *cg_schema_describe(const cg_schema *schema, cgrt_index_schema *theirs)
{
    const cgrt_index_schema ours = description_of(schema);
    return cg_sized_write(&schema_layout, &ours, theirs);
}

static cgrt_error *find(const char *kind, const char *const *names, uint32_t count,
                        const char *name, uint32_t *position)
{
    if (name && (*position = position_of(names, count, name)) < count)
        return NULL;
    char list[CG_MAX_SPACES * (CGRT_INDEX_MAX_NAME + 4) + 1] = "none";
    for (size_t i = 0, length = 0; i < count; i++)
        length += (size_t)snprintf(list + length, sizeof list - length, "%s\"%s\"", i ? ", " : "",
                                   names[i]);
    if (!name)
        return cg_invalid("no %s is named, but the index has %s", kind, list);
    if (strnlen(name, CGRT_INDEX_MAX_NAME + 1) > CGRT_INDEX_MAX_NAME || !cg_is_plain_text(name))
        return cg_invalid("no %s can have that name; the index has %s", kind, list);
    return cg_invalid("the index has no %s \"%s\"; it has %s", kind, name, list);
}

cgrt_error *cg_find_space(const cg_schema *schema, const char *name, uint32_t *space)
{
    uint32_t count = schema->space_count;
    if (!name && (*space = count == 1 ? 0 : position_of(schema->space_names, count, "")) < count)
        return NULL;
    return find("space", schema->space_names, count, name, space);
}

cgrt_error *cg_find_attribute(const cg_schema *schema, const char *name, uint32_t *attribute)
{
    return find("attribute", schema->attributes, schema->attribute_count, name, attribute);
}
