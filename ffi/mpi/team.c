// Errors that all ranks share, and loading together.
#include "index/file/plain_progress.h"
#include "layer.h"

#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

// Room for a path and a sentence about it.
enum { LONGEST_CAUSE = 5120 };

typedef struct failure {
    cgrt_error_code code;
    cgrt_domain domain;
    int32_t native;
    char context[64];
    char cause[LONGEST_CAUSE];
} failure;

cgrt_error *team_error(const team *all, cgrt_error_code code, const char *format, ...)
{
    char cause[LONGEST_CAUSE];
    va_list values;
    va_start(values, format);
    vsnprintf(cause, sizeof cause, format, values);
    va_end(values);
    return cgrt_error_create(code, CGRT_DOMAIN_NONE, 0, all->caller, cause);
}

cgrt_error *team_result(const team *all, int status)
{
    char cause[MPI_MAX_ERROR_STRING] = "an MPI call failed";
    int length = 0;
    if (status == MPI_SUCCESS)
        return NULL;
    MPI_Error_string(status, cause, &length);
    return cgrt_error_create(CGRT_ERROR_IO, CGRT_DOMAIN_MPI, status, all->caller, cause);
}

cgrt_error *team_open(MPI_Comm communicator, const char *caller, team *all)
{
    int started = 0;
    int ended = 0;
    int joins_two_groups = 0;
    *all = (team){communicator, caller, 0, 1};
    MPI_Initialized(&started);
    MPI_Finalized(&ended);
    if (!started || ended)
        return team_error(all, CGRT_ERROR_INVALID_ARGUMENT,
                          "MPI is not running; call this between MPI_Init and MPI_Finalize");
    if (communicator != MPI_COMM_NULL)
        CGRT_CHECK(team_result(all, MPI_Comm_test_inter(communicator, &joins_two_groups)));
    if (communicator == MPI_COMM_NULL || joins_two_groups)
        return team_error(all, CGRT_ERROR_INVALID_ARGUMENT,
                          "communicator is MPI_COMM_NULL or an intercommunicator");
    CGRT_CHECK(team_result(all, MPI_Comm_rank(communicator, &all->rank)));
    return team_result(all, MPI_Comm_size(communicator, &all->size));
}

static void describe(const team *all, const cgrt_error *error, failure *told)
{
    const char *context = cgrt_error_get_context(error);
    *told = (failure){.code = cgrt_error_get_code(error),
                      .domain = cgrt_error_get_native_domain(error),
                      .native = cgrt_error_get_native_code(error)};
    snprintf(told->context, sizeof told->context, "%s", context);
    snprintf(told->cause, sizeof told->cause, "rank %d: %s", all->rank,
             cgrt_error_get_message(error) + (*context ? strlen(context) + strlen(": ") : 0));
}

cgrt_error *team_agree(const team *all, cgrt_error *error)
{
    int first = error ? all->rank : all->size;
    failure told;
    if (error)
        describe(all, error, &told);
    cgrt_error_destroy(error);
    CGRT_CHECK(team_result(
        all, MPI_Allreduce(MPI_IN_PLACE, &first, 1, MPI_INT, MPI_MIN, all->communicator)));
    if (first == all->size)
        return NULL;
    CGRT_CHECK(team_result(all, MPI_Bcast(&told, sizeof told, MPI_BYTE, first, all->communicator)));
    return cgrt_error_create(told.code, told.domain, told.native, told.context, told.cause);
}

cgrt_error *cgrt_mpi_agree(MPI_Comm communicator, cgrt_error *error)
{
    team all;
    cgrt_error *unusable = team_open(communicator, __func__, &all);
    if (!unusable)
        return team_agree(&all, error);
    cgrt_error_destroy(error);
    return unusable;
}

enum { MOST_LOADS = 3 };

static cgrt_error *load(MPI_Comm communicator, const char *caller, cgrt_stream *stream,
                        const cgrt_load_desc *desc, cgrt_index **shard)
{
    team all;
    CGRT_CHECK(team_open(communicator, caller, &all));
    cgrt_load_desc own;
    cgrt_load_desc_init(&own, sizeof own);
    if (!desc || desc->struct_size < offsetof(cgrt_load_desc, part) ||
        desc->struct_size > sizeof own)
        return team_agree(&all, team_error(&all, CGRT_ERROR_INVALID_ARGUMENT,
                                           "desc is NULL, or not of this version's size"));
    memcpy(&own, desc, desc->struct_size);
    own.struct_size = sizeof own;
    own.part = (uint64_t)all.rank;
    own.parts = (uint64_t)all.size;
    // A writer may change the file between two ranks' opening it.
    for (int tries = 1;; tries++) {
        cgrt_index *made = NULL;
        uint32_t residue = 0;
        cgrt_error *error =
            team_agree(&all, cgrt_index_load_from(stream, &own, &residue, shard ? &made : NULL));
        if (!error)
            error = team_result(&all, MPI_Allreduce(MPI_IN_PLACE, &residue, 1, MPI_UINT32_T,
                                                    MPI_BXOR, communicator));
        if (!error && !residue && shard) {
            *shard = made;
            return NULL;
        }
        cgrt_index_destroy(made);
        CGRT_CHECK(error);
        cgrt_error *last =
            tries < MOST_LOADS && own.path
                ? NULL
                : team_error(&all, CGRT_ERROR_CONFLICT,
                             "the ranks read different states of %s; give all the same file, and "
                             "hold its lock if it keeps changing",
                             own.path ? own.path : "the index");
        CGRT_CHECK(team_agree(&all, last));
    }
}

cgrt_error *cgrt_mpi_load_from(MPI_Comm communicator, cgrt_stream *stream,
                               const cgrt_load_desc *desc, cgrt_index **shard)
{
    return load(communicator, __func__, stream, desc, shard);
}

cgrt_error *cgrt_mpi_load(MPI_Comm communicator, cgrt_stream *stream, const char *path,
                          cgrt_progress_callback progress, void *user_data, cgrt_index **shard)
{
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.path = path;
    desc.progress = progress ? cg_plain_progress_hook : NULL;
    desc.user_data = &(cg_plain_progress){progress, user_data};
    return load(communicator, __func__, stream, &desc, shard);
}
