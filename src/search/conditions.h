// A query's conditions, lists and sets, as tests.
#ifndef CG_SEARCH_CONDITIONS_H
#define CG_SEARCH_CONDITIONS_H

#include "search/query.h"

// The part of cg_query_check that fills in the filters.
cgrt_error *cg_query_check_filters(cg_checked_query *query);

// The tests that all the queries share.
void cg_shared_tests(const cg_checked_query *query, cg_test_list *tests);

// One query's own tests, and perhaps the shared ones, each with just its value or its list.
void cg_own_tests(const cg_checked_query *query, uint64_t number, bool with_shared,
                  cg_test_list *tests);

static inline bool cg_lists_ids(const cg_query_test *test)
{
    return test->column == CG_ID_COLUMN && !test->id_set;
}

// The test as kernels take it. If cg_needs_set(), its set is still to be made from its list.
cg_test cg_kernel_test(const cg_query_test *test);

static inline bool cg_needs_set(const cg_query_test *test)
{
    return test->list_count > 1;
}

#endif
