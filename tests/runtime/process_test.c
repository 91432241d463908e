// What happens around a process: exit, fork, and a poisoned CUDA context. Each case that must
// begin clean runs this program again.
#include "support/driver.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const char FAULTING_KERNEL[] =
    ".version 7.0\n.target sm_80\n.address_size 64\n"
    ".visible .entry fault() { .reg .b64 p; mov.b64 p, 8; st.global.u32 [p], 1; ret; }";

static bool succeeded(pid_t child)
{
    int status = -1;
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static bool succeeds_alone(const rig *r, const char *scenario)
{
    pid_t child = fork();
    if (child == 0) {
        execl("/proc/self/exe", "process_test", scenario, r->gpu ? "cuda" : "cpu", (char *)NULL);
        _exit(EXIT_FAILURE);
    }
    return succeeded(child);
}

static bool is_fatal(cgrt_error *error)
{
    bool fatal = cgrt_error_is_fatal(error) && !cgrt_error_is_recoverable(error);
    if (!fatal)
        note("not fatal: %s", cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return fatal;
}

static void post(void *semaphore)
{
    sem_post(semaphore);
}

static int poison_and_clean_up(rig *r, void *block)
{
    static sem_t called;
    gate g;
    sem_init(&called, 0, 0);
    void *module = NULL;
    void *kernel = NULL;
    CU(cuModuleLoadData(&module, FAULTING_KERNEL));
    CU(cuModuleGetFunction(&kernel, module, "fault"));
    gate_close(&g, r->stream);
    CU(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, cgrt_stream_get_native(r->stream), NULL, NULL));
    MUST(cgrt_stream_add_callback(r->stream, post, &called));
    gate_open(&g);
    bool reported = sem_timedwait(&called, &(struct timespec){.tv_sec = time(NULL) + 30}) == 0 &&
                    is_fatal(cgrt_context_check_last_error_sync(r->context)) &&
                    is_fatal(cgrt_context_check_last_error(r->context)) &&
                    is_fatal(cgrt_memory_fill(r->stream, block, 0, 8));
    cgrt_pool_destroy(r->pool);
    cgrt_stream_destroy(r->stream);
    cgrt_context_destroy(r->context);
    return reported ? EXIT_SUCCESS : EXIT_FAILURE;
}

static int run_scenario(const char *scenario, const char *backend)
{
    // Static, so that a leak checker still sees the handles at exit.
    static rig r;
    setenv("CGRT_BACKEND", backend, 1);
    MUST(cgrt_context_create(NULL, &r.context));
    r.stream = role_stream(&r, CGRT_ROLE_GENERAL);
    r.pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, 64 * MIB));
    void *block = take(r.pool, r.stream, 32 * MIB);
    for (int i = 0; i < 20; i++)
        MUST(cgrt_memory_fill_async(r.stream, block, 1, 32 * MIB));
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.query_count = desc.corpus_count = desc.dim = 64;
    MUST(cgrt_similarity_compute(r.stream, &desc, block, NULL, block, NULL, (char *)block + MIB));
    return strcmp(scenario, "poison") == 0 ? poison_and_clean_up(&r, block) : EXIT_SUCCESS;
}

static void run(rig *r)
{
    void *block = take(r->pool, r->stream, 64);
    MUST(cgrt_memory_fill(r->stream, block, 3, 64));
    pid_t child = fork();
    if (child == 0) {
        void *other = NULL;
        bool refused =
            fails_with(cgrt_pool_alloc(r->pool, r->stream, 64, &other), CGRT_ERROR_FORKED,
                       "fork()") &&
            fails_with(cgrt_stream_synchronize(r->stream), CGRT_ERROR_FORKED, "new context");
        cgrt_pool_destroy(r->pool);
        cgrt_stream_destroy(r->stream);
        cgrt_context_destroy(r->context);
        _exit(refused ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    ok(succeeded(child) && holds_byte(r->stream, block, 3, 64),
       "a forked child gets a clear error, and its parent goes on");
    MUST(cgrt_pool_free(r->pool, r->stream, block));
    ok(succeeds_alone(r, "exit"), "exit with live handles and queued work is clean");
    if (r->gpu)
        ok(succeeds_alone(r, "poison"),
           "a fault is reported as fatal, callbacks still run, and everything can be destroyed");
}

int main(int count, char **words)
{
    if (count == 3)
        return run_scenario(words[1], words[2]);
    for_each_backend(run);
    return tap_done();
}
