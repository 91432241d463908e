/* Queries with filters, over several spaces: top k, ranges, scores and the neighbour graph. */
#ifndef CGRT_SEARCH_H
#define CGRT_SEARCH_H

#include <cgrt/index_schema.h>

CGRT_BEGIN_DECLS

/** The most comparisons in a query's conditions. As many CGRT_AND and CGRT_OR may join them. */
#define CGRT_SEARCH_MAX_CONDITIONS 32

/** Ids to search among or to exclude, kept on the device. It never changes, and fits any index. */
typedef struct cgrt_id_set cgrt_id_set;

/**
 * Makes a set from `count` ids in host memory, which may repeat, and returns when it is ready.
 *
 * The caller owns `*set`, which any threads may use on indexes of the stream's context. Fails with
 * CGRT_ERROR_OUT_OF_MEMORY if the device lacks room: up to 64 bytes an id. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_id_set_create(cgrt_stream *stream, uint64_t count,
                                                      const uint64_t *ids, cgrt_id_set **set);

/** Takes NULL. Queued searches that use the set still finish, but no call may be reading it. */
CGRT_API void cgrt_id_set_destroy(cgrt_id_set *set);

/** How an attribute must compare with a condition's `value`, as numbers of its type. */
typedef uint32_t cgrt_comparison;
#define CGRT_EQUAL 0
#define CGRT_NOT_EQUAL 1
#define CGRT_LESS 2
#define CGRT_LESS_OR_EQUAL 3
#define CGRT_GREATER 4
#define CGRT_GREATER_OR_EQUAL 5
/** The attribute is one of `values`. */
#define CGRT_IN 6
/** The attribute, which is no float64, has all, any or none of the bits of `value`. */
#define CGRT_ALL_BITS 7
#define CGRT_ANY_BITS 8
#define CGRT_NO_BITS 9
/**
 * All, or any, of the next `value` expressions hold. An expression is a comparison, or one of these
 * two followed by its own. They name no attribute.
 */
#define CGRT_AND 10
#define CGRT_OR 11

/** The condition is turned into its opposite. */
#define CGRT_CONDITION_NOT 1

/** A test on one attribute of a row. Each value is the 8 bytes of that one's type, and no NaN. */
typedef struct cgrt_condition {
    uint64_t struct_size;
    /** Its name in the index's schema. */
    const char *attribute;
    uint64_t value;
    /** For CGRT_IN, in host memory. With none, no row passes. */
    const uint64_t *values;
    uint64_t value_count;
    cgrt_comparison comparison;
    /** 0 or CGRT_CONDITION_NOT. */
    uint32_t flags;
    /** NULL, or a value for each query, in place of `value`. In host memory. */
    const uint64_t *query_values;
    /** For CGRT_IN: NULL, or which of `values` each query has, as with `among_offsets` below. */
    const uint64_t *value_offsets;
} cgrt_condition;

/** Fills in the defaults; `size` is sizeof *condition. */
CGRT_API void cgrt_condition_init(cgrt_condition *condition, uint64_t size);

/** The queries' fp32 vectors in one space. */
typedef struct cgrt_space_queries {
    uint64_t struct_size;
    /** NULL names the only space. */
    const char *space;
    /** A vector for each query, or all their tokens, in any memory. NULL for stored rows. */
    const void *values;
    /** Values from one vector to the next; CGRT_AUTO, the default, for no padding. */
    uint64_t ld;
    /** For a token space, query_count + 1 rising numbers in host memory. Otherwise NULL. */
    const uint64_t *token_offsets;
    /** Finite and not negative; 1 by default. With 0 the space is off, as if it were not listed. */
    double weight;
    /** For a sparse space, the terms, with `values` and `token_offsets` as in cgrt_space_rows. */
    const uint32_t *terms;
    /** NULL, or the space, of the same kind and dim, that stored rows give their vectors from. */
    const char *from_space;
} cgrt_space_queries;

/** Fills in the defaults; `size` is sizeof *queries. */
CGRT_API void cgrt_space_queries_init(cgrt_space_queries *queries, uint64_t size);

/** How the scores of several spaces become one. */
typedef uint32_t cgrt_combination;
/** For one space of weight 1, its metric's own scores. Otherwise a weighted sum. */
#define CGRT_COMBINE_AUTO 0
/** The sum of weight x score, where an L2 space counts as minus its distance. */
#define CGRT_COMBINE_SUM 1
/**
 * The sum of weight / (rrf_k + rank) over each space's best `depth`, with ranks from 1. A space
 * ranks no row for a query that has no tokens or, unless its metric is L2, is all zeros.
 */
#define CGRT_COMBINE_RANKS 2

/** Only hits at least as good as `threshold` are found. */
#define CGRT_QUERY_THRESHOLD 1
/** With `query_ids`, a row is no hit of its own query. */
#define CGRT_QUERY_EXCLUDE_SELF 2
/** For cgrt_index_score(): each query has ids of its own. */
#define CGRT_QUERY_OWN_IDS 4
/** The call returns only when its results are there. */
#define CGRT_QUERY_WAIT 8
/** For cgrt_index_score(): the spaces' scores are given one by one. */
#define CGRT_QUERY_EACH_SPACE 16
/**
 * For threads that share a lock, such as Python's. Small searches on a GPU return one at a time,
 * each when the one before has called again or has had 100 microseconds.
 */
#define CGRT_QUERY_TAKE_TURNS 32
/**
 * The caller vouches that every array of the call is whole, and in host memory. Without it the call
 * asks the system about each, which a small search feels.
 */
#define CGRT_QUERY_HOST_ARRAYS 64

/** Told that a search has ended. It owns `error`, which is NULL on success, and must not block. */
typedef void (*cgrt_done_callback)(cgrt_error *error, void *user_data);

/** Everything that it points to, except the vectors, is in host memory and read during the call. */
typedef struct cgrt_query_desc {
    uint64_t struct_size;
    uint64_t query_count;
    /** 1 to CGRT_SEARCH_MAX_K; 10 by default. */
    uint64_t k;
    /** At least one, each for another space. */
    const cgrt_space_queries *spaces;
    uint64_t space_count;
    /** NULL, or the ids of stored rows that are the queries. With no `spaces`, in the only one. */
    const uint64_t *query_ids;
    /** Expressions, one after the other, which must all hold. The count is of their entries. */
    const cgrt_condition *conditions;
    uint64_t condition_count;
    /** Unless NULL, only these ids are searched. Here and below, unknown ids are ignored. */
    const uint64_t *among_ids;
    uint64_t among_count;
    /** Unless NULL, a row must be in this set too. */
    cgrt_id_set *among_set;
    /** Rows in this list or in this set, which may each be NULL, are left out. */
    const uint64_t *exclude_ids;
    uint64_t exclude_count;
    cgrt_id_set *exclude_set;
    /** For CGRT_COMBINE_RANKS: 1 to CGRT_SEARCH_MAX_K. CGRT_AUTO, the default, is k or 1,000 if
     * that is more. */
    uint64_t depth;
    /** Finite and not negative; 60 by default. */
    double rrf_k;
    /** The least score or, for an L2 space's own scores, the largest distance. */
    float threshold;
    cgrt_combination combination;
    /** Of the vectors: CGRT_DTYPE_F32. */
    cgrt_dtype dtype;
    /** Any of the CGRT_QUERY_ flags; none by default. */
    uint32_t flags;
    /**
     * NULL if the queries share `among_ids`. Otherwise query_count + 1 rising numbers, up to
     * `among_count`: query i has the ids from among_offsets[i] up to among_offsets[i + 1].
     */
    const uint64_t *among_offsets;
    /** The same for `exclude_ids`. */
    const uint64_t *exclude_offsets;
    /**
     * NULL, or told how many queries are done, between the slices of a long call. Such a call then
     * waits for all but its last slices. One that is stopped leaves nothing queued.
     */
    cgrt_progress_hook progress;
    /**
     * NULL, or cgrt_index_query() only checks its arguments and queues the search, which does not
     * follow the work on its stream. Its arrays must be in host memory. They, the index, the stream
     * and all that the descriptor points to must last until this is called: once, on any thread,
     * unless the call itself fails. `progress` is also asked just before the search starts.
     */
    cgrt_done_callback on_done;
    /** For both callbacks. */
    void *user_data;
    /**
     * NULL, or an attribute, whose equal values make rows a group. cgrt_index_query() then finds
     * the best row of each of the best k groups, and returns when it is done.
     */
    const char *group_by;
} cgrt_query_desc;

/** Fills in the defaults; `size` is sizeof *desc. */
CGRT_API void cgrt_query_desc_init(cgrt_query_desc *desc, uint64_t size);

/**
 * Finds each query's best k rows among those that pass the filters, in stream order.
 *
 * `ids` and `scores` are [query_count][k], and `counts`, which may be NULL, is [query_count]. Their
 * padding, the kinds of memory and queries that are not finite are as in cgrt_index_search(). A
 * call can be captured in a graph unless it has a pageable array, a filter, `query_ids`, groups, or
 * a space that is optional or not dense. With a list of ids or values, it may wait for the stream's
 * earlier work.
 *
 * A row that has no vector in a space is no hit of it, nor of a sum that weights it. As a stored
 * query it is like one that is not finite, but in rank fusion only that space ranks no row.
 *
 * Calls of a few queries from several threads share their passes over the rows, if their arrays are
 * in host memory and, on the CPU, their streams idle. Such a call may return only when it is done.
 *
 * An unknown space or attribute, a bad weight, a NaN threshold or a field past its limit gives
 * CGRT_ERROR_INVALID_ARGUMENT, and nothing is written. So does a query id that is not in the index,
 * with ENOENT as the native code. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_query(cgrt_index *index, cgrt_stream *stream,
                                                    const cgrt_query_desc *desc, uint64_t *ids,
                                                    float *scores, uint64_t *counts);

/**
 * Scores `count` stored ids, in the order given, into `scores`, [query_count][count], in stream
 * order.
 *
 * `ids` is in host memory and may repeat; with CGRT_QUERY_OWN_IDS it is [query_count][count].
 * `scores` is in any kind. The descriptor has no filter, threshold or rank fusion, and `k` is not
 * used. A row with no vector scores minus infinity, or for its own L2 scores, infinity. So does the
 * id UINT64_MAX, which pads a search's results. Fails as cgrt_index_query() does, also for a
 * missing id, and cannot be captured. Thread-safe.
 *
 * With CGRT_QUERY_EACH_SPACE, `scores` is [query_count][space_count][count], and holds each space's
 * own scores, whatever its weight. They are NaN where the id or its vector is missing.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_score(cgrt_index *index, cgrt_stream *stream,
                                                    const cgrt_query_desc *desc, uint64_t count,
                                                    const uint64_t *ids, float *scores);

/**
 * Lists the ids that pass a filter, as cgrt_index_list_ids() does. A `capacity` of 0 counts them.
 *
 * The filter is the descriptor's conditions, and its lists and sets of ids. One with queries, a
 * threshold or groups gives CGRT_ERROR_INVALID_ARGUMENT. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_select(cgrt_index *index, cgrt_stream *stream,
                                                     const cgrt_query_desc *filter,
                                                     uint64_t capacity, uint64_t *ids,
                                                     uint64_t *count);

/** Lists of hits of any length, in host memory. Any threads may read it. */
typedef struct cgrt_hits cgrt_hits;

/** The arrays of a cgrt_hits, which owns them. */
typedef struct cgrt_hits_info {
    uint64_t struct_size;
    uint64_t query_count;
    /** Query i's hits, best first, are those from limits[i] up to limits[i + 1]. */
    const uint64_t *limits;
    const uint64_t *ids;
    const float *scores;
    /** For a neighbour graph, the id that each list belongs to. Otherwise NULL. */
    const uint64_t *query_ids;
} cgrt_hits_info;

/** Fills in the defaults; `size` is sizeof *info. */
CGRT_API void cgrt_hits_info_init(cgrt_hits_info *info, uint64_t size);

/** Points `info` at the arrays, which last until `hits` is destroyed. Thread-safe. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_hits_get_info(const cgrt_hits *hits, cgrt_hits_info *info);

/** Frees the arrays too. Takes NULL. */
CGRT_API void cgrt_hits_destroy(cgrt_hits *hits);

/**
 * Finds every hit within the descriptor's threshold, and returns when it is done.
 *
 * The caller owns `*hits`. CGRT_QUERY_THRESHOLD is implied, `k` is not used, and there is no rank
 * fusion. Fails as cgrt_index_query() does, and with CGRT_ERROR_OUT_OF_MEMORY if the hits would
 * fill over half of the host's memory. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_range_query(cgrt_index *index, cgrt_stream *stream,
                                                          const cgrt_query_desc *desc,
                                                          cgrt_hits **hits);

/**
 * Finds each row's best k among the others that pass the filters, and returns when it is done.
 *
 * `*hits`, which the caller owns, has a list for every row that the index held when the call began,
 * by rising id. The descriptor has no vectors and no `query_ids`; with no `spaces`, the only one is
 * used, and its rows share their filters. `progress`, or with NULL the descriptor's, is told of the
 * rows done. Fails as cgrt_index_range_query() does. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *
cgrt_index_neighbour_graph(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *desc,
                           cgrt_progress_hook progress, void *user_data, cgrt_hits **hits);

/** How searches have run, over the life of the index. Rank fusion counts a query for each space. */
typedef struct cgrt_search_profile {
    uint64_t struct_size;
    /** The queries that took each plan: a scan of part of each code, of most or all, ... */
    uint64_t coarse_queries;
    uint64_t fine_queries;
    /** ... a product with the stored rows that the batch shared, or every row scored in turn. */
    uint64_t product_queries;
    uint64_t direct_queries;
    /** The rows that reached each stage, summed over queries: those that passed the filters, ... */
    uint64_t rows_searched;
    /** ... those that the scan kept, those then read in full, and those scored in float64. */
    uint64_t rows_kept;
    uint64_t rows_read;
    uint64_t rows_in_float64;
} cgrt_search_profile;

/** Fills in the defaults; `size` is sizeof *profile. */
CGRT_API void cgrt_search_profile_init(cgrt_search_profile *profile, uint64_t size);

/**
 * Waits for the queued searches, on every stream, and fills in `profile`. Fails with
 * CGRT_ERROR_WOULD_BLOCK if one of those streams is being captured. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *
cgrt_index_get_search_profile(cgrt_index *index, cgrt_stream *stream, cgrt_search_profile *profile);

CGRT_END_DECLS

#endif
