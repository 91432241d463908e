#include "search/conditions.h"

#include "search/sets.h"

static const cg_layout condition_layout = {"cgrt_condition", sizeof(cgrt_condition), NULL};

void cgrt_condition_init(cgrt_condition *condition, uint64_t size)
{
    cg_sized_init(&condition_layout, condition, size);
}

static bool is_own(const cg_query_test *test)
{
    return test->query_values || test->offsets;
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

static void add_test(cg_checked_query *query, cg_query_test test)
{
    const uint64_t queries = query->desc.query_count;
    if (queries == 1)
        test = test_for_query(test, 0);
    query->filters.tests[query->filters.count++] = test;
    query->has_own_filters |= is_own(&test);
    query->has_own_choices |= is_own(&test) && !test.negated;
    uint64_t listed = test.id_set ? test.id_set->count : test.list_count;
    if (test.offsets) {
        listed = test.offsets[queries] - test.offsets[0];
        query->own_listed += listed;
        listed = cg_div_ceil(listed, cg_max(queries, 1));
    } else {
        query->shared_listed += test.list_count;
    }
    if (test.column != CG_ID_COLUMN || test.negated)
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
    CG_TRY(cg_check_host_ids(query->index->context, name, test->offsets,
                             cg_min(queries, UINT64_MAX - 1) + 1));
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

static cgrt_error *add_list(cg_checked_query *query, const char *name, const char *offsets_name,
                            cg_query_test test)
{
    CG_TRY(cg_check_list(query->index->context, name, test.list, test.list_count));
    if (test.offsets)
        CG_TRY(check_offsets(query, offsets_name, &test));
    test.comparison = CGRT_IN;
    add_test(query, test);
    return NULL;
}

static cgrt_error *add_id_set(cg_checked_query *query, const char *name, bool negated,
                              cgrt_id_set *set)
{
    if (set->prepared.context != query->index->context)
        return cg_invalid("%s belongs to another context than the index", name);
    add_test(query, (cg_query_test){CG_ID_COLUMN, CGRT_IN, negated, .id_set = set});
    return NULL;
}

static cgrt_error *add_condition(cg_checked_query *query, uint64_t number)
{
    cgrt_condition theirs;
    CG_TRY(cg_sized_read_element(&condition_layout, "conditions", query->desc.conditions, number,
                                 &theirs));
    if (!theirs.attribute)
        return cg_invalid("condition %" PRIu64 " names no attribute", number);
    if (theirs.comparison > CGRT_NO_BITS)
        return cg_invalid("the comparison of condition %" PRIu64
                          " is %u, which is no cgrt_comparison",
                          number, theirs.comparison);
    if (theirs.flags)
        return cg_invalid("flags is %#x, but a condition has none", theirs.flags);
    if (theirs.comparison == CGRT_IN ? theirs.query_values : theirs.value_offsets)
        return cg_invalid("in condition %" PRIu64 ", value_offsets is for CGRT_IN, and "
                          "query_values for the other comparisons",
                          number);
    uint32_t column = 0;
    CG_TRY(cg_find_attribute(cg_index_schema(query->index), theirs.attribute, &column));
    if (theirs.comparison == CGRT_IN)
        return add_list(query, "a condition's values", "value_offsets",
                        (cg_query_test){column, .list = theirs.values,
                                        .list_count = theirs.value_count,
                                        .offsets = theirs.value_offsets});
    if (theirs.query_values)
        CG_TRY(cg_check_host_ids(query->index->context, "query_values", theirs.query_values,
                                 query->desc.query_count));
    add_test(query, (cg_query_test){column, theirs.comparison, .value = theirs.value,
                                    .query_values = theirs.query_values});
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
    if (desc->condition_count > CGRT_SEARCH_MAX_CONDITIONS)
        return cg_invalid("condition_count is %" PRIu64 "; the most is %d", desc->condition_count,
                          CGRT_SEARCH_MAX_CONDITIONS);
    for (uint64_t i = 0; i < desc->condition_count; i++)
        CG_TRY(add_condition(query, i));
    if (desc->among_ids || desc->among_count || desc->among_offsets)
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

void cg_shared_tests(const cg_checked_query *query, cg_test_list *tests)
{
    tests->count = 0;
    for (uint32_t i = 0; i < query->filters.count; i++)
        if (!is_own(&query->filters.tests[i]))
            tests->tests[tests->count++] = query->filters.tests[i];
}

void cg_own_tests(const cg_checked_query *query, uint64_t number, bool with_shared,
                  cg_test_list *tests)
{
    const cg_asker asker = query->askers ? query->askers[number] : (cg_asker){query, number};
    const cg_test_list *given = &asker.call->filters;
    tests->count = 0;
    for (uint32_t i = 0; i < given->count; i++)
        if (with_shared || query->askers || is_own(&given->tests[i]))
            tests->tests[tests->count++] = test_for_query(given->tests[i], asker.number);
}

static cg_test compared(cgrt_comparison comparison, uint64_t value)
{
    const cg_band equal = {UINT64_MAX, value, 0};
    const cg_band up_to = {UINT64_MAX, 0, value};
    const cg_band from = {UINT64_MAX, value, UINT64_MAX - value};
    const cg_band no_bits = {value, 0, 0};
    const cg_test tests[] = {[CGRT_EQUAL] = {.band = equal},
                             [CGRT_NOT_EQUAL] = {.negated = true, .band = equal},
                             [CGRT_LESS] = {.negated = true, .band = from},
                             [CGRT_LESS_OR_EQUAL] = {.band = up_to},
                             [CGRT_GREATER] = {.negated = true, .band = up_to},
                             [CGRT_GREATER_OR_EQUAL] = {.band = from},
                             [CGRT_ALL_BITS] = {.band = {value, value, 0}},
                             [CGRT_ANY_BITS] = {.negated = true, .band = no_bits},
                             [CGRT_NO_BITS] = {.band = no_bits}};
    return tests[comparison];
}

cg_test cg_kernel_test(const cg_query_test *test)
{
    cg_test made = {.of_set = true, .set = test->id_set ? test->id_set->set : (cg_set){0}};
    if (test->comparison != CGRT_IN)
        made = compared(test->comparison, test->value);
    else if (!test->id_set && !cg_needs_set(test)) // no number is below 0
        made = test->list_count ? compared(CGRT_EQUAL, test->list[0]) : compared(CGRT_LESS, 0);
    made.column = test->column;
    made.negated ^= test->negated;
    return made;
}
