/* A resident index with exact top-k search. */
#ifndef CGRT_INDEX_H
#define CGRT_INDEX_H

#include <cgrt/base.h>

CGRT_BEGIN_DECLS

/**
 * Rows that stay on the context's device, by 64-bit id.
 *
 * Every call but cgrt_index_destroy() is thread-safe, and each search sees the index wholly before
 * or wholly after a write. Vectors are fp32, in any kind of memory; lists of ids that go in are in
 * host memory.
 *
 * A `stream` belongs to the index's context. Every call but a search runs after the work on it,
 * returns when it is done, and cannot be captured in a graph. A call that fails changes nothing.
 * Bad input gives CGRT_ERROR_INVALID_ARGUMENT, and a full device or host CGRT_ERROR_OUT_OF_MEMORY.
 */
typedef struct cgrt_index cgrt_index;

#define CGRT_INDEX_MAX_DIM 65536
#define CGRT_INDEX_MAX_ROWS 2147483648
#define CGRT_SEARCH_MAX_K 65536

typedef uint32_t cgrt_metric;
/** Higher is better. Rows may have any finite length; a zero vector scores 0. */
#define CGRT_METRIC_COSINE 0
/** Higher is better. Here and for L2, a row's length is 1e18 at most. */
#define CGRT_METRIC_DOT 1
/** The squared distance; lower is better. */
#define CGRT_METRIC_L2 2

typedef struct cgrt_index_config {
    uint64_t struct_size;
    /** 1 to CGRT_INDEX_MAX_DIM; it has no default. */
    uint64_t dim;
    cgrt_metric metric;
    /** CGRT_DTYPE_F32, the default, _F16 or _BF16. Searches are exact on the rounded rows. */
    cgrt_dtype storage;
} cgrt_index_config;

/** Fills in the defaults; `size` is sizeof *config. */
CGRT_API void cgrt_index_config_init(cgrt_index_config *config, uint64_t size);

/**
 * Makes an empty index with one unnamed space, and keeps the context alive for it. Fails with
 * CGRT_ERROR_INVALID_ARGUMENT for a config past a limit. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *
cgrt_index_create(cgrt_context *context, const cgrt_index_config *config, cgrt_index **index);

/**
 * Waits for queued searches, and frees the index. Takes NULL. No other call on this handle may be
 * running. Its snapshots, and graphs that captured a search, go on working, and its memory goes
 * back with the last of them. Destroying a snapshot waits for nothing unless it is that last one.
 */
CGRT_API void cgrt_index_destroy(cgrt_index *index);

/**
 * Gives a read-only handle that shows the index as it is now, for ever, so that several calls can
 * read one moment. It copies no rows, and waits for nothing.
 *
 * Every call that reads an index takes it, and a write gives CGRT_ERROR_INVALID_ARGUMENT. Rows that
 * are removed or replaced keep their memory while it shows them. Free it with cgrt_index_destroy(),
 * before or after its index. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_snapshot(cgrt_index *index, cgrt_index **snapshot);

/**
 * Adds `count` rows that lie `ld` values apart, or CGRT_AUTO for no padding.
 *
 * The ids must be new and distinct, and not UINT64_MAX. A row with a NaN, an infinity or a value
 * out of range is refused by number, with its whole batch.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_add(cgrt_index *index, cgrt_stream *stream,
                                                  uint64_t count, const uint64_t *ids,
                                                  const void *vectors, uint64_t ld);

/**
 * Gives new vectors, as in cgrt_index_add(), to ids that are listed once each. One that is not in
 * the index gives CGRT_ERROR_INVALID_ARGUMENT, with ENOENT as its native code.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_replace(cgrt_index *index, cgrt_stream *stream,
                                                      uint64_t count, const uint64_t *ids,
                                                      const void *vectors, uint64_t ld);

/** Removes ids that are listed once each. A missing one fails as in cgrt_index_replace(). */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_remove(cgrt_index *index, cgrt_stream *stream,
                                                     uint64_t count, const uint64_t *ids);

/**
 * Copies the ids' stored vectors, as fp32, to rows that lie `ld` values apart, or CGRT_AUTO. A
 * missing id fails as in cgrt_index_replace().
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get(cgrt_index *index, cgrt_stream *stream,
                                                  uint64_t count, const uint64_t *ids,
                                                  void *vectors, uint64_t ld);

/** Sets `found` to whether the id is in the index. It does not use the device. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_contains(cgrt_index *index, uint64_t id, bool *found);

typedef struct cgrt_search_desc {
    uint64_t struct_size;
    uint64_t query_count;
    /** 1 to CGRT_SEARCH_MAX_K; 10 by default. */
    uint64_t k;
    /** Values from one query to the next; CGRT_AUTO, the default, for no padding. */
    uint64_t query_ld;
    /** NULL, or the only ids to search, read during the call. Unknown ones are ignored. */
    const uint64_t *candidate_ids;
    uint64_t candidate_count;
    /** CGRT_DTYPE_F32. */
    cgrt_dtype dtype;
    /** None are defined: 0. */
    uint32_t flags;
} cgrt_search_desc;

/** Fills in the defaults; `size` is sizeof *desc. */
CGRT_API void cgrt_search_desc_init(cgrt_search_desc *desc, uint64_t size);

/**
 * Finds each query's best k rows, in stream order: best first, ties to the lower id.
 *
 * `ids` and `scores` are [query_count][k]. `counts`, which may be NULL, gets each query's number
 * of hits; the rest is padded with id UINT64_MAX and the metric's worst infinity. A query with a
 * NaN or an infinity has no hits and NaN scores.
 *
 * The arrays may be any kind of memory, under the rules of cgrt_memory_copy_async(). With no
 * pageable array and no candidate list, the call can be captured in a graph. A replay searches the
 * index as it is then, and sees each write wholly or not at all.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_search(cgrt_index *index, cgrt_stream *stream,
                                                     const cgrt_search_desc *desc,
                                                     const void *queries, uint64_t *ids,
                                                     float *scores, uint64_t *counts);

typedef struct cgrt_merge_desc {
    uint64_t struct_size;
    /** At least 1. */
    uint64_t list_count;
    uint64_t query_count;
    /** Of each list and of the result: 1 to CGRT_SEARCH_MAX_K, and 10 by default. */
    uint64_t k;
    cgrt_metric metric;
    /** None are defined: 0. */
    uint32_t flags;
} cgrt_merge_desc;

/** Fills in the defaults; `size` is sizeof *desc. */
CGRT_API void cgrt_merge_desc_init(cgrt_merge_desc *desc, uint64_t size);

/**
 * Merges what searches of several indexes found, [list_count][query_count][k], into what one index
 * of all their rows would: ties, padding and `counts` are as in cgrt_index_search().
 *
 * All arrays are in host memory. An id that is in several lists counts once, with its best score.
 * A list that is not in the metric's order gives CGRT_ERROR_INVALID_ARGUMENT. Thread-safe.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_search_merge(const cgrt_merge_desc *desc,
                                                     const uint64_t *list_ids,
                                                     const float *list_scores, uint64_t *ids,
                                                     float *scores, uint64_t *counts);

typedef struct cgrt_index_info {
    uint64_t struct_size;
    /** The number of rows. */
    uint64_t count;
    /** Of the first space, as are `metric` and `storage`. */
    uint64_t dim;
    /** What the index holds on its device and on the host; for a file, its size. */
    uint64_t bytes;
    cgrt_metric metric;
    cgrt_dtype storage;
    /** One more than the largest id that the index has ever held, or 0. It is saved. */
    uint64_t next_id;
} cgrt_index_info;

/** Fills in the defaults; `size` is sizeof *info. */
CGRT_API void cgrt_index_info_init(cgrt_index_info *info, uint64_t size);

/** Describes the index, and its first space. Never waits for a write or a save. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_get_info(cgrt_index *index, cgrt_index_info *info);

/** Told how many of `total` rows are done, on the calling thread. It may use the index. */
typedef void (*cgrt_progress_callback)(uint64_t done, uint64_t total, void *user_data);

/** The same, but returning false stops the call, with CGRT_ERROR_CANCELLED. */
typedef bool (*cgrt_progress_hook)(uint64_t done, uint64_t total, void *user_data);

/**
 * cgrt_index_save_to() with a `path` and no flags. A failure, with CGRT_ERROR_IO, or a kill leaves
 * the old file. So does CGRT_ERROR_CONFLICT, if another writer has changed a file that the index
 * was loaded from or saved to. `progress`, which may be NULL, is called with `user_data`.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_save(cgrt_index *index, cgrt_stream *stream,
                                                   const char *path,
                                                   cgrt_progress_callback progress,
                                                   void *user_data);

/**
 * Opens a saved index on the stream's context, whichever backend saved it. The caller destroys it.
 *
 * A missing or damaged file gives CGRT_ERROR_IO, and a later version CGRT_ERROR_UNSUPPORTED.
 * `progress` is as in cgrt_index_save(). It is cgrt_index_load_from() with only a `path`.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_load(cgrt_stream *stream, const char *path,
                                                   cgrt_progress_callback progress, void *user_data,
                                                   cgrt_index **index);

/**
 * The same for slice `part`, from 0, of `parts` even slices of the rows, which it verifies.
 *
 * `residue` may be NULL. If a writer changes the file between the loads of two parts, the exclusive
 * or of all the parts' residues is not 0.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_load_part(cgrt_stream *stream, const char *path,
                                                        uint64_t part, uint64_t parts,
                                                        cgrt_progress_callback progress,
                                                        void *user_data, uint32_t *residue,
                                                        cgrt_index **index);

/**
 * Describes a saved index, and verifies its checksums, without loading it or using a device.
 * `progress` and the errors are as in cgrt_index_load().
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_index_inspect(const char *path,
                                                      cgrt_progress_callback progress,
                                                      void *user_data, cgrt_index_info *info);

CGRT_END_DECLS

#endif
