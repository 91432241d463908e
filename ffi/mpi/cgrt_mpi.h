/*
 * Exact search over an index that is spread across the ranks of an MPI communicator.
 *
 * Every call is collective and blocking, and uses only collectives, so it cannot meet the caller's
 * own messages. If it fails on one rank it fails on all, with that rank's error.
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
 * Every rank passes the same `desc` and queries, and gets the whole result. Shards may have any
 * size, none included, and be on either backend; a row's id must be unique among them all.
 */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_search(MPI_Comm communicator, cgrt_index *shard,
                                                   cgrt_stream *stream,
                                                   const cgrt_search_desc *desc,
                                                   const void *queries, uint64_t *ids,
                                                   float *scores, uint64_t *counts);

/** Each rank reads only its slice of a saved index, and together they verify its checksum. */
CGRT_API CGRT_MUST_USE cgrt_error *cgrt_mpi_load(MPI_Comm communicator, cgrt_stream *stream,
                                                 const char *path, cgrt_progress_callback progress,
                                                 void *user_data, cgrt_index **shard);

CGRT_END_DECLS

#endif
