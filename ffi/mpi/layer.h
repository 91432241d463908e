// What the files of libcgrt-mpi share.
#ifndef CG_MPI_LAYER_H
#define CG_MPI_LAYER_H

#include "cgrt_mpi.h"

typedef struct team {
    MPI_Comm communicator;
    // The public function at work.
    const char *caller;
    int rank;
    int size;
} team;

// Fails on this rank alone, since it then has no way to reach the others.
cgrt_error *team_open(MPI_Comm communicator, const char *caller, team *all);
cgrt_error *team_agree(const team *all, cgrt_error *error);

// Takes what an MPI call returned.
cgrt_error *team_result(const team *all, int status);

__attribute__((format(printf, 3, 4), returns_nonnull)) cgrt_error *
team_error(const team *all, cgrt_error_code code, const char *format, ...);

#endif
