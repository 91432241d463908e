// The `cgrt-mpi` command: `cgrt search`, with the corpus spread over the ranks.
#include "cgrt_mpi.h"
#include "cli/corpus.h"

#include <stdlib.h>
#include <sys/stat.h>

static _Noreturn void end_with(cgrt_error *agreed, int status)
{
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0)
        complain("%s", cgrt_error_get_message(agreed));
    MPI_Finalize();
    _Exit(status);
}

// Every collective call here starts with an agreement, so a failing rank joins the next one.
static void fail_together(int status, const char *line)
{
    end_with(cgrt_mpi_agree(MPI_COMM_WORLD, cgrt_error_create(CGRT_ERROR_UNKNOWN, CGRT_DOMAIN_NONE,
                                                              status, NULL, line)),
             status);
}

static void wait_for_all(void)
{
    cgrt_error *agreed = cgrt_mpi_agree(MPI_COMM_WORLD, NULL);
    if (agreed)
        end_with(agreed, cgrt_error_get_native_code(agreed));
}

// The error of a collective call is on every rank already.
static void check_collective(cgrt_error *error)
{
    if (error)
        end_with(error, 1);
}

static cgrt_index *load(cgrt_stream *stream, const cgrt_load_desc *desc)
{
    cgrt_index *shard = NULL;
    check_collective(cgrt_mpi_load_from(MPI_COMM_WORLD, stream, desc, &shard));
    return shard;
}

static void search(cgrt_index *shard, cgrt_stream *stream, const cgrt_query_desc *desc,
                   uint64_t *ids, float *scores)
{
    check_collective(cgrt_mpi_query(MPI_COMM_WORLD, shard, stream, desc, ids, scores, NULL));
}

// The ranks of a machine take its GPUs in turn.
static int32_t choose_device(void)
{
    MPI_Comm machine = MPI_COMM_NULL;
    int place = 0;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_rank(machine, &place);
    MPI_Comm_free(&machine);
    uint64_t devices = cgrt_device_get_count();
    return devices > 1 ? (int32_t)((uint64_t)place % devices) : CGRT_DEVICE_AUTO;
}

static searcher this_rank = {.load = load, .search = search, .wait_for_all = wait_for_all};

// Ranks on other machines may find something else under the name.
static void require_same_size(const char *path)
{
    struct stat status;
    int64_t size = stat(path, &status) == 0 ? status.st_size : -1;
    if (is_standard_stream(path) || (size >= 0 && S_ISFIFO(status.st_mode)))
        fail_usage("%s is a pipe, which only one rank could read; name a file", input_name(path));
    int64_t first_size = size;
    wait_for_all();
    MPI_Bcast(&first_size, 1, MPI_INT64_T, 0, MPI_COMM_WORLD);
    if (size != first_size)
        fail("%s is not the file that rank 0 sees; every rank needs the same one", path);
}

static void command_sharded_search(const arguments *given)
{
    require_same_size(given->files[0]);
    require_same_size(given->files[1]);
    for (const option_use *use = given->uses; use < given->uses + given->use_count; use++)
        if (option_input_path(use))
            require_same_size(option_input_path(use));
    search_as(&this_rank, given);
}

int main(int count, char **words)
{
    static const command commands[] = {SEARCH_COMMAND(command_sharded_search), {0}};
    int level = 0;
    int rank = 0;
    int ranks = 0;
    MPI_Init_thread(&count, &words, MPI_THREAD_FUNNELED, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    this_rank.part = (uint64_t)rank;
    this_rank.parts = (uint64_t)ranks;
    this_rank.device = choose_device();
    program_name = "cgrt-mpi";
    on_failure = fail_together;
    if (rank > 0 && !freopen("/dev/null", "w", stdout))
        fail("/dev/null cannot be opened");
    run_command(program_name, commands, count, words);
    wait_for_all();
    MPI_Finalize();
    return 0;
}
