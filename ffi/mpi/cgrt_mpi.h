/*
 * Exact search over an index that is spread across the ranks of an MPI communicator.
 *
 * Every call is collective and blocking, and uses only collectives, so it cannot meet the caller's
 * own messages. If it fails on one rank it fails on all, with that rank's error. A
 * communicator may be in one call at a time, on a thread that MPI's thread level allows.
 */
#ifndef CGRT_MPI_H
#define CGRT_MPI_H

#include <cgrt/cgrt.h>
#include <mpi.h>

CGRT_BEGIN_DECLS

/**
 * Gives every rank the error of the lowest rank that has one, led by its number; NULL if none has.
 * It consumes `error`. Use it after a step of your own that may fail on some ranks only.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_agree(MPI_Comm communicator, cgrt_error *error);

/**
 * As cgrt_index_search() on one index of all the ranks' rows, but done on return.
 *
 * Every rank passes the same `desc` and queries, and gets the whole result. Other queries on one
 * rank give CGRT_ERROR_INVALID_ARGUMENT. Shards may have any size, none included, and be on either
 * backend. An id that is in several of them counts once, with its best score.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_search(MPI_Comm communicator, cgrt_index *shard,
                                                   cgrt_stream *stream,
                                                   const cgrt_search_desc *desc,
                                                   const void *queries, uint64_t *ids,
                                                   float *scores, uint64_t *counts);

/**
 * The same for cgrt_index_query(): filters, a threshold, and a weighted sum of spaces.
 *
 * Rank fusion, `query_ids` and `group_by` need every row in one place, and give
 * CGRT_ERROR_UNSUPPORTED. So does `on_done`. Each rank's filters apply to its own shard.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_query(MPI_Comm communicator, cgrt_index *shard,
                                                  cgrt_stream *stream, const cgrt_query_desc *desc,
                                                  uint64_t *ids, float *scores, uint64_t *counts);

/**
 * Each rank reads only its slice of the index saved at `path`, and gets it as `shard`. Damage
 * gives CGRT_ERROR_IO. If the ranks see different states of the file, they try again, and then give
 * CGRT_ERROR_CONFLICT. `progress` may be NULL.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_load(MPI_Comm communicator, cgrt_stream *stream,
                                                 const char *path, cgrt_progress_callback progress,
                                                 void *user_data, cgrt_index **shard);

/** The same with the choices of cgrt_index_load_from(). The ranks set `part` and `parts`. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_load_from(MPI_Comm communicator, cgrt_stream *stream,
                                                      const cgrt_load_desc *desc,
                                                      cgrt_index **shard);

CGRT_END_DECLS

#endif
