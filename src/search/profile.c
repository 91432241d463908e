// What an index's searches have counted.
#include "index/index.h"

#include <cgrt/search.h>

static const cg_layout profile_layout = {"cgrt_search_profile", sizeof(cgrt_search_profile), NULL};

void cgrt_search_profile_init(cgrt_search_profile *profile, uint64_t size)
{
    cg_sized_init(&profile_layout, profile, size);
}

static void load_each(unsigned long long *to, const unsigned long long *from, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] = __atomic_load_n(&from[i], __ATOMIC_RELAXED);
}

static cgrt_error *read_counters(cgrt_index *index, cgrt_stream *stream,
                                 cg_search_counters *counters)
{
    CG_TRY(cg_index_begin(index, stream));
    CG_TRY(cg_index_wait_for_searches(index));
    if (!index->context->backend->shares_host_memory)
        return cg_copy(stream, counters, index->counters, sizeof *counters, true);
    // Newer searches may be adding to them.
    load_each(counters->queries, index->counters->queries, CG_COUNT(counters->queries));
    load_each(counters->rows, index->counters->rows, CG_COUNT(counters->rows));
    return NULL;
}

static cgrt_error *get_profile(cgrt_index *index, cgrt_stream *stream, cgrt_search_profile *profile)
{
    cg_search_counters counters;
    CG_TRY(read_counters(index, stream, &counters));
    const cgrt_search_profile ours = {.coarse_queries = counters.queries[CG_PLAN_COARSE],
                                      .fine_queries = counters.queries[CG_PLAN_FINE],
                                      .product_queries = counters.queries[CG_PLAN_PRODUCT],
                                      .direct_queries = counters.queries[CG_PLAN_DIRECT],
                                      .rows_searched = counters.rows[CG_STAGE_SEARCHED],
                                      .rows_kept = counters.rows[CG_STAGE_KEPT],
                                      .rows_read = counters.rows[CG_STAGE_READ],
                                      .rows_in_float64 = counters.rows[CG_STAGE_IN_FLOAT64]};
    return cg_sized_write(&profile_layout, &ours, profile);
}

cgrt_error *cgrt_index_get_search_profile(cgrt_index *index, cgrt_stream *stream,
                                          cgrt_search_profile *profile)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(profile);
    CG_RETURN_CALL(index->context, get_profile(index, stream, profile));
}
