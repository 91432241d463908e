/* One exact search of rows that are in no index. */
#ifndef CGRT_KNN_H
#define CGRT_KNN_H

#include <cgrt/index.h>

CGRT_BEGIN_DECLS

typedef struct cgrt_knn_desc {
    uint64_t struct_size;
    uint64_t query_count;
    /** Up to CGRT_INDEX_MAX_ROWS. */
    uint64_t row_count;
    /** 1 to CGRT_INDEX_MAX_DIM. */
    uint64_t dim;
    /** 1 to CGRT_SEARCH_MAX_K; 10 by default. */
    uint64_t k;
    /** Values from one row to the next; CGRT_AUTO, the default, for no padding. */
    uint64_t query_ld;
    uint64_t row_ld;
    /** NULL, or told how a long call goes: of the rows that it has coded, then of the queries. */
    cgrt_progress_hook progress;
    void *user_data;
    /** CGRT_METRIC_COSINE by default. */
    cgrt_metric metric;
    /** CGRT_DTYPE_F32. */
    cgrt_dtype dtype;
} cgrt_knn_desc;

/** Fills in the defaults. `size` is `sizeof *desc`. The counts start at 0, for you to set. */
CGRT_API void cgrt_knn_desc_init(cgrt_knn_desc *desc, uint64_t size);

/**
 * Gives the `ids` and `scores`, [query_count][k], that cgrt_index_search() would give on an index
 * of `rows`, whose ids are their numbers. Each array may be in any memory. It returns when it is
 * done.
 *
 * It reads the rows where they lie, unless the queries would repay the making of an index. Fails as
 * cgrt_index_add() and cgrt_index_search() do, and is refused during graph capture. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_knn(cgrt_stream *stream, const cgrt_knn_desc *desc,
                                            const void *queries, const void *rows, uint64_t *ids,
                                            float *scores);

CGRT_END_DECLS

#endif
