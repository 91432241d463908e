// A query's conditions, lists and sets, as tests.
#ifndef CG_SEARCH_CONDITIONS_H
#define CG_SEARCH_CONDITIONS_H

#include "search/query.h"

// The part of cg_query_check that fills in the filters.
cgrt_error *cg_query_check_filters(cg_checked_query *query);

// Adds a test that every hit must pass. Its list, if any, has been checked.
void cg_query_add_test(cg_checked_query *query, cg_query_test test);

// Adds the test that a row has a vector in each of these spaces, unless there are none.
void cg_add_presence_test(cg_test_list *tests, uint32_t spaces);

// The tests that all the queries share.
void cg_shared_tests(const cg_checked_query *query, cg_test_list *tests);

// One query's own tests, and perhaps the shared ones, each with just its value or its list.
void cg_own_tests(const cg_checked_query *query, uint64_t number, bool with_shared,
                  cg_test_list *tests);

static inline bool cg_lists_ids(const cg_query_test *test)
{
    return test->column == CG_ID_COLUMN && test->comparison == CGRT_IN && !test->id_set;
}

// The test as kernels take it. If cg_needs_set(), its set is still to be made from its list.
cg_test cg_kernel_test(const cg_query_test *test);

// Its list, as its column holds such values.
void cg_list_keys(const cg_query_test *test, uint64_t *keys);

static inline bool cg_needs_set(const cg_query_test *test)
{
    return test->list_count > 1;
}

#endif
