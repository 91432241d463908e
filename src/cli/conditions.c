// The text of --where, as the library's conditions:
//
//   any = all {"or" all}     all = one {"and" one}     one = "not" one | "(" any ")" | comparison
//
// A name may hold spaces and signs, so names are looked up in the schema instead of being parsed.
#include "cli/corpus.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

// A sign comes before any that it begins with.
static const struct {
    const char *text;
    cgrt_comparison comparison;
} comparisons[] = {
    {"==", CGRT_EQUAL},          {"!=", CGRT_NOT_EQUAL},
    {"<=", CGRT_LESS_OR_EQUAL},  {">=", CGRT_GREATER_OR_EQUAL},
    {"=", CGRT_EQUAL},           {"<", CGRT_LESS},
    {">", CGRT_GREATER},         {"in", CGRT_IN},
    {"all_bits", CGRT_ALL_BITS}, {"any_bits", CGRT_ANY_BITS},
    {"no_bits", CGRT_NO_BITS},
};

enum { COMPARISONS = sizeof comparisons / sizeof *comparisons, DEEPEST = 100 };

typedef struct parser {
    const char *text;
    const char *at;
    unsigned depth;
    const cgrt_index_schema *schema;
    condition_list *list;
} parser;

static _Noreturn void refuse(const parser *p, const char *wanted)
{
    if (*p->at)
        fail_usage("--where is \"%s\"; at \"%.24s\", expected %s", p->text, p->at, wanted);
    fail_usage("--where is \"%s\"; at its end, expected %s", p->text, wanted);
}

static bool is_word_character(char character)
{
    return isalnum((unsigned char)character) || character == '_';
}

static void skip_spaces(parser *p)
{
    while (isspace((unsigned char)*p->at))
        p->at++;
}

// Takes a sign, or a whole word in either case, if that comes next.
static bool take(parser *p, const char *token)
{
    const size_t length = strlen(token);
    skip_spaces(p);
    if (strncasecmp(p->at, token, length) != 0 ||
        (is_word_character(*token) && is_word_character(p->at[length])))
        return false;
    p->at += length;
    return true;
}

static bool is_next(parser p, const char *token)
{
    return take(&p, token);
}

static cgrt_condition *insert(parser *p, uint64_t position)
{
    condition_list *list = p->list;
    if (list->count == sizeof list->entries / sizeof *list->entries)
        fail_usage("--where has more than %d comparisons in all", CGRT_SEARCH_MAX_CONDITIONS);
    cgrt_condition *entry = &list->entries[position];
    memmove(entry + 1, entry, (list->count++ - position) * sizeof *entry);
    cgrt_condition_init(entry, sizeof *entry);
    return entry;
}

static bool take_comparison(parser *p, cgrt_condition *condition)
{
    const bool is_negated = take(p, "not");
    for (size_t i = 0; i < COMPARISONS; i++) {
        if (!take(p, comparisons[i].text))
            continue;
        condition->comparison = comparisons[i].comparison;
        condition->flags = is_negated ? CGRT_CONDITION_NOT : 0;
        return true;
    }
    return false;
}

// Takes the longest name that a comparison follows, and that comparison.
static bool take_attribute(parser *p, cgrt_condition *condition, cgrt_attribute_type *type)
{
    skip_spaces(p);
    const parser start = *p;
    for (uint64_t i = 0; i < p->schema->attribute_count; i++) {
        const char *name = p->schema->attributes[i];
        const size_t length = strlen(name);
        if (strncmp(start.at, name, length) != 0 ||
            (is_word_character(name[length - 1]) && is_word_character(start.at[length])) ||
            (condition->attribute && strlen(condition->attribute) > length))
            continue;
        parser rest = start;
        rest.at += length;
        if (!take_comparison(&rest, condition))
            continue;
        condition->attribute = name;
        *type = p->schema->attribute_types[i];
        *p = rest;
    }
    return condition->attribute != NULL;
}

static _Noreturn void refuse_attribute(const parser *p)
{
    char wanted[CGRT_INDEX_MAX_ATTRIBUTES * (CGRT_INDEX_MAX_NAME + 2) + 128];
    char *end = stpcpy(wanted, "an attribute (");
    for (uint64_t i = 0; i < p->schema->attribute_count; i++)
        end = stpcpy(stpcpy(end, i ? ", " : ""), p->schema->attributes[i]);
    stpcpy(stpcpy(end, p->schema->attribute_count ? "" : "there are none"),
           ") and one of == != < <= > >= in all_bits any_bits no_bits");
    refuse(p, wanted);
}

static uint64_t take_value(parser *p, cgrt_attribute_type type)
{
    char word[128];
    uint64_t value = 0;
    skip_spaces(p);
    const size_t length = strcspn(p->at, " \t\r\n,[]()");
    snprintf(word, sizeof word, "%.*s", (int)length, p->at);
    if (length >= sizeof word || !parse_value(word, type, &value))
        refuse(p, known_types[type].range);
    p->at += length;
    return value;
}

static bool list_goes_on(parser *p)
{
    while (take(p, ","))
        continue;
    return *p->at && !strchr("])", *p->at) && !is_next(*p, "and") && !is_next(*p, "or");
}

static void take_values(parser *p, cgrt_condition *condition, cgrt_attribute_type type)
{
    const char *closing = take(p, "[") ? "]" : take(p, "(") ? ")" : NULL;
    if (condition->comparison == CGRT_IN) {
        uint64_t *values = allocate(strlen(p->at) + 1, sizeof *values);
        condition->values = values;
        // Without brackets, an empty list is more likely a shell variable that was not set.
        if (!closing)
            values[condition->value_count++] = take_value(p, type);
        while (list_goes_on(p))
            values[condition->value_count++] = take_value(p, type);
    } else {
        condition->value = take_value(p, type);
    }
    if (closing && !take(p, closing))
        refuse(p, "a closing bracket");
}

static void take_joined(parser *p, cgrt_comparison junction);

// NOLINTNEXTLINE(misc-no-recursion)
static void take_one(parser *p)
{
    const uint64_t position = p->list->count;
    cgrt_condition condition;
    cgrt_condition_init(&condition, sizeof condition);
    cgrt_attribute_type type = 0;
    if (++p->depth > DEEPEST)
        refuse(p, "fewer brackets");
    if (take_attribute(p, &condition, &type)) {
        take_values(p, &condition, type);
        *insert(p, position) = condition;
    } else if (take(p, "not")) {
        take_one(p);
        p->list->entries[position].flags ^= CGRT_CONDITION_NOT;
    } else if (take(p, "(")) {
        take_joined(p, CGRT_OR);
        if (!take(p, ")"))
            refuse(p, "and, or, or a closing bracket");
    } else {
        refuse_attribute(p);
    }
    p->depth--;
}

// NOLINTNEXTLINE(misc-no-recursion)
static void take_joined(parser *p, cgrt_comparison junction)
{
    const uint64_t position = p->list->count;
    uint64_t operands = 0;
    do {
        if (junction == CGRT_OR)
            take_joined(p, CGRT_AND);
        else
            take_one(p);
        operands++;
    } while (take(p, junction == CGRT_OR ? "or" : "and"));
    if (operands == 1)
        return;
    cgrt_condition *entry = insert(p, position);
    entry->comparison = junction;
    entry->value = operands;
}

void condition_list_add(condition_list *list, const char *text, const cgrt_index_schema *schema)
{
    parser p = {text, text, 0, schema, list};
    take_joined(&p, CGRT_OR);
    if (*p.at)
        refuse(&p, "and, or, or the end");
}

void condition_list_free(condition_list *list)
{
    for (uint64_t i = 0; i < list->count; i++)
        free((void *)list->entries[i].values);
}
