// Expressions become a flat list of tests that jump. Each expression is compiled to fall through on
// one of its two outcomes, and the tests that leave it on the other learn their target later.
#include "search/conditions.h"

#include "search/sets.h"

static const cg_layout condition_layout = {"cgrt_condition", sizeof(cgrt_condition), NULL};

void cgrt_condition_init(cgrt_condition *condition, uint64_t size)
{
    cg_sized_init(&condition_layout, condition, size);
}

static cg_query_test test_for_query(cg_query_test test, uint64_t number)
{
    if (test.query_values)
        test.value = test.query_values[number];
    if (test.offsets) {
        test.list_count = test.offsets[number + 1] - test.offsets[number];
        test.list = test.list_count ? test.list + test.offsets[number] : NULL;
    }
    test.query_values = test.offsets = NULL;
    return test;
}

void cg_query_add_test(cg_checked_query *query, cg_query_test test)
{
    const uint64_t queries = query->desc.query_count;
    if (queries == 1)
        test = test_for_query(test, 0);
    test.is_own = test.query_values || test.offsets;
    query->filters.tests[query->filters.count++] = test;
    query->has_own_filters |= test.is_own;
    query->has_own_choices |= test.is_own && !test.negated;
    uint64_t listed = test.id_set ? test.id_set->count : test.list_count;
    if (test.offsets) {
        listed = test.offsets[queries] - test.offsets[0];
        query->own_listed += listed;
        listed = cg_div_ceil(listed, cg_max(queries, 1));
    } else {
        query->shared_listed += test.list_count;
    }
    if (test.column != CG_ID_COLUMN || test.comparison != CGRT_IN || test.negated)
        return;
    if (!test.id_set)
        query->most_own_rows = cg_min(query->most_own_rows, listed);
    if (!test.offsets)
        query->most_rows = cg_min(query->most_rows, listed);
}

static cgrt_error *check_offsets(const cg_checked_query *query, const char *name,
                                 const cg_query_test *test)
{
    const uint64_t queries = query->desc.query_count;
    CG_TRY(cg_query_check_list(query, name, test->offsets, cg_min(queries, UINT64_MAX - 1) + 1));
    for (uint64_t i = 0; i < queries; i++) {
        if (test->offsets[i + 1] < test->offsets[i])
            return cg_invalid("%s fall at query %" PRIu64, name, i);
        if (test->offsets[i + 1] - test->offsets[i] > CGRT_INDEX_MAX_ROWS)
            return cg_invalid("%s give query %" PRIu64 " more than 2^31 numbers", name, i);
    }
    if (test->offsets[queries] > test->list_count)
        return cg_invalid("%s end at %" PRIu64 ", but their list has %" PRIu64 " numbers", name,
                          test->offsets[queries], test->list_count);
    return NULL;
}

static cgrt_error *check_values(const cg_query_test *test, const uint64_t *values, uint64_t count,
                                const char *attribute)
{
    uint64_t key = 0;
    for (uint64_t i = 0; test->type == CGRT_ATTRIBUTE_FLOAT64 && i < count; i++)
        if (!cg_attribute_key(test->type, values[i], &key))
            return cg_invalid("attribute \"%s\" is compared with NaN", attribute);
    return NULL;
}

static cgrt_error *add_list(cg_checked_query *query, const char *name, const char *offsets_name,
                            cg_query_test test)
{
    CG_TRY(cg_check_list_length(name, test.list_count));
    CG_TRY(cg_query_check_list(query, name, test.list, test.list_count));
    if (test.offsets)
        CG_TRY(check_offsets(query, offsets_name, &test));
    test.comparison = CGRT_IN;
    cg_query_add_test(query, test);
    return NULL;
}

static bool has_among_list(const cgrt_query_desc *desc)
{
    return desc->among_ids || desc->among_count || desc->among_offsets;
}

static cgrt_error *add_id_set(cg_checked_query *query, const char *name, bool negated,
                              cgrt_id_set *set)
{
    if (set->prepared.context != query->index->context)
        return cg_invalid("%s belongs to another context than the index", name);
    // A query has one among list at most.
    const bool as_list = set->is_short && !negated && !has_among_list(&query->desc);
    cg_query_add_test(query, (cg_query_test){CG_ID_COLUMN, CGRT_IN, negated,
                                             .list = as_list ? set->ids : NULL,
                                             .list_count = as_list ? set->count : 0,
                                             .id_set = as_list ? NULL : set});
    return NULL;
}

static cgrt_error *add_comparison(cg_checked_query *query, const cgrt_condition *theirs,
                                  uint64_t number, bool negated)
{
    const cg_schema *schema = cg_index_schema(query->index);
    const char *name = theirs->attribute;
    if (!name)
        return cg_invalid("condition %" PRIu64 " names no attribute", number);
    if (theirs->comparison == CGRT_IN ? theirs->query_values : theirs->value_offsets)
        return cg_invalid("in condition %" PRIu64 ", value_offsets is for CGRT_IN, and "
                          "query_values for the other comparisons",
                          number);
    cg_query_test test = {.comparison = theirs->comparison, .negated = negated};
    CG_TRY(cg_find_attribute(schema, name, &test.column));
    test.type = schema->attribute_types[test.column];
    if (test.comparison > CGRT_IN && test.type == CGRT_ATTRIBUTE_FLOAT64)
        return cg_invalid("attribute \"%s\" is a float64, so it has no bits to test", name);
    if (test.comparison == CGRT_IN) {
        test.list = theirs->values;
        test.list_count = theirs->value_count;
        test.offsets = theirs->value_offsets;
        CG_TRY(add_list(query, "a condition's values", "value_offsets", test));
        return check_values(&test, test.list, test.list_count, name);
    }
    test.value = theirs->value;
    test.query_values = theirs->query_values;
    const uint64_t queries = query->desc.query_count;
    if (test.query_values)
        CG_TRY(cg_query_check_list(query, "query_values", test.query_values, queries));
    cg_query_add_test(query, test);
    return test.query_values ? check_values(&test, test.query_values, queries, name)
                             : check_values(&test, &test.value, 1, name);
}

static cgrt_error *read_condition(const cg_checked_query *query, uint64_t number,
                                  cgrt_condition *theirs)
{
    CG_TRY(cg_sized_read_element(&condition_layout, "conditions", query->desc.conditions, number,
                                 theirs));
    if (theirs->comparison > CGRT_OR)
        return cg_invalid("the comparison of condition %" PRIu64
                          " is %u, which is no cgrt_comparison",
                          number, theirs->comparison);
    if (theirs->flags & ~(uint32_t)CGRT_CONDITION_NOT)
        return cg_invalid("flags is %#x; a condition takes 0 or CGRT_CONDITION_NOT", theirs->flags);
    if (theirs->comparison >= CGRT_AND &&
        (theirs->attribute || theirs->value_count || theirs->query_values || theirs->value_offsets))
        return cg_invalid("condition %" PRIu64 " joins others, so it takes no attribute or values",
                          number);
    return NULL;
}

// Compiles the expression at entry `*next`, so that a row falls through if that comes to `wanted`.
// `exits` gets a bit for each test that any other row leaves it by.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than there are conditions
static cgrt_error *add_expression(cg_checked_query *query, uint64_t *next, bool wanted,
                                  uint64_t *exits)
{
    cg_test_list *list = &query->filters;
    const uint64_t number = (*next)++;
    cgrt_condition theirs;
    CG_TRY(read_condition(query, number, &theirs));
    wanted ^= theirs.flags & CGRT_CONDITION_NOT;
    const bool joins = theirs.comparison >= CGRT_AND;
    if (!joins || !theirs.value) {
        if (list->count == CGRT_SEARCH_MAX_CONDITIONS)
            return cg_invalid("the conditions hold too many comparisons; the most is %d",
                              CGRT_SEARCH_MAX_CONDITIONS);
        *exits |= (uint64_t)1 << list->count;
        if (!joins)
            return add_comparison(query, &theirs, number, !wanted);
        // Every id is at least 0.
        cg_query_add_test(query,
                          (cg_query_test){CG_ID_COLUMN, CGRT_GREATER_OR_EQUAL,
                                          .negated = wanted == (theirs.comparison == CGRT_OR)});
        return NULL;
    }
    const bool one_decides = wanted == (theirs.comparison == CGRT_OR);
    uint64_t deciding = 0;
    for (uint64_t left = theirs.value; left > 0; left--) {
        if (*next == query->desc.condition_count)
            return cg_invalid("condition %" PRIu64 " joins %" PRIu64 " expressions, but %" PRIu64
                              " follow it",
                              number, theirs.value, theirs.value - left);
        CG_TRY(one_decides && left > 1 ? add_expression(query, next, !wanted, &deciding)
                                       : add_expression(query, next, wanted, exits));
    }
    for (uint32_t i = 0; i < list->count; i++)
        if (deciding >> i & 1)
            list->tests[i].jump = (uint8_t)(list->count - i);
    return NULL;
}

// Tests that jumps tie together are either all shared or all each query's own.
static void spread_ownership(cg_test_list *list)
{
    for (uint32_t first = 0, end = 1; first < list->count; first = end++) {
        bool is_own = false;
        for (uint32_t i = first; i < end; i++) {
            end = (uint32_t)cg_max(end, i + list->tests[i].jump);
            is_own |= list->tests[i].is_own;
        }
        for (uint32_t i = first; i < end; i++)
            list->tests[i].is_own = is_own;
    }
}

static cgrt_error *add_conditions(cg_checked_query *query)
{
    const uint64_t count = query->desc.condition_count;
    if (count > 2 * (uint64_t)CGRT_SEARCH_MAX_CONDITIONS)
        return cg_invalid("condition_count is %" PRIu64 "; the most is %d comparisons, and as "
                          "many of CGRT_AND and CGRT_OR",
                          count, CGRT_SEARCH_MAX_CONDITIONS);
    uint64_t exits = 0;
    for (uint64_t next = 0; next < count;)
        CG_TRY(add_expression(query, &next, true, &exits));
    spread_ownership(&query->filters);
    return NULL;
}

cgrt_error *cg_query_check_filters(cg_checked_query *query)
{
    const cgrt_query_desc *desc = &query->desc;
    query->askers = NULL;
    query->filters.count = 0;
    query->has_own_filters = query->has_own_choices = false;
    query->most_rows = query->most_own_rows = UINT64_MAX;
    query->shared_listed = query->own_listed = 0;
    CG_TRY(add_conditions(query));
    if (has_among_list(desc))
        CG_TRY(add_list(query, "among_ids", "among_offsets",
                        (cg_query_test){CG_ID_COLUMN, .list = desc->among_ids,
                                        .list_count = desc->among_count,
                                        .offsets = desc->among_offsets}));
    if (desc->among_set)
        CG_TRY(add_id_set(query, "among_set", false, desc->among_set));
    if (desc->exclude_count || desc->exclude_offsets)
        CG_TRY(add_list(query, "exclude_ids", "exclude_offsets",
                        (cg_query_test){CG_ID_COLUMN, .negated = true, .list = desc->exclude_ids,
                                        .list_count = desc->exclude_count,
                                        .offsets = desc->exclude_offsets}));
    return desc->exclude_set ? add_id_set(query, "exclude_set", true, desc->exclude_set) : NULL;
}

void cg_add_presence_test(cg_test_list *tests, uint32_t spaces)
{
    if (spaces)
        tests->tests[tests->count++] =
            (cg_query_test){CG_PRESENCE_COLUMN, CGRT_ALL_BITS, .value = spaces};
}

void cg_shared_tests(const cg_checked_query *query, cg_test_list *tests)
{
    tests->count = 0;
    for (uint32_t i = 0; i < query->filters.count; i++)
        if (!query->filters.tests[i].is_own)
            tests->tests[tests->count++] = query->filters.tests[i];
}

void cg_own_tests(const cg_checked_query *query, uint64_t number, bool with_shared,
                  cg_test_list *tests)
{
    const cg_asker asker = query->askers ? query->askers[number] : (cg_asker){query, number};
    const cg_test_list *given = &asker.call->filters;
    tests->count = 0;
    for (uint32_t i = 0; i < given->count; i++)
        if (with_shared || query->askers || given->tests[i].is_own)
            tests->tests[tests->count++] = test_for_query(given->tests[i], asker.number);
}

void cg_list_keys(const cg_query_test *test, uint64_t *keys)
{
    for (uint64_t i = 0; i < test->list_count; i++)
        cg_attribute_key(test->type, test->list[i], &keys[i]);
}

static cg_test compared(cgrt_comparison comparison, cgrt_attribute_type type, uint64_t value)
{
    uint64_t key = 0;
    cg_attribute_key(type, value, &key);
    const cg_band equal = {UINT64_MAX, key, 0};
    const cg_band up_to = {UINT64_MAX, 0, key};
    const cg_band from = {UINT64_MAX, key, UINT64_MAX - key};
    const cg_band no_bits = {value, cg_key_of_zero(type) & value, 0};
    const cg_test tests[] = {[CGRT_EQUAL] = {.band = equal},
                             [CGRT_NOT_EQUAL] = {.negated = true, .band = equal},
                             [CGRT_LESS] = {.negated = true, .band = from},
                             [CGRT_LESS_OR_EQUAL] = {.band = up_to},
                             [CGRT_GREATER] = {.negated = true, .band = up_to},
                             [CGRT_GREATER_OR_EQUAL] = {.band = from},
                             [CGRT_ALL_BITS] = {.band = {value, key & value, 0}},
                             [CGRT_ANY_BITS] = {.negated = true, .band = no_bits},
                             [CGRT_NO_BITS] = {.band = no_bits}};
    return tests[comparison];
}

cg_test cg_kernel_test(const cg_query_test *test)
{
    cg_test made = {.of_set = true, .set = test->id_set ? test->id_set->set : (cg_set){0}};
    if (test->comparison != CGRT_IN)
        made = compared(test->comparison, test->type, test->value);
    else if (!test->id_set && !cg_needs_set(test)) // no number is below 0
        made = test->list_count ? compared(CGRT_EQUAL, test->type, test->list[0])
                                : compared(CGRT_LESS, CGRT_ATTRIBUTE_UINT64, 0);
    made.column = test->column;
    made.jump = test->jump;
    made.negated ^= test->negated;
    return made;
}
