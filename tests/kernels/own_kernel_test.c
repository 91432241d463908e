#include "support/driver.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LENGTH = 1000, MOST_SMS = 1024 };

// axpy adds a x to y. visit marks its SM, and stays there for some nanoseconds. reverse writes
// count - 1 down to 0, by way of dynamic shared memory.
static const char ptx[] =
    ".version 7.0\n.target sm_80\n.address_size 64\n"
    ".visible .entry axpy(.param .f32 a, .param .u64 x, .param .u64 y, .param .u32 n) {\n"
    "  .reg .pred %over; .reg .u32 %i, %j, %k; .reg .u64 %x, %y; .reg .f32 %a, %b, %c;\n"
    "  mov.u32 %i, %ctaid.x; mov.u32 %j, %ntid.x; mov.u32 %k, %tid.x; mad.lo.u32 %i, %i, %j, %k;\n"
    "  ld.param.u32 %j, [n]; setp.ge.u32 %over, %i, %j; @%over ret;\n"
    "  ld.param.u64 %x, [x]; mad.wide.u32 %x, %i, 4, %x; ld.f32 %b, [%x];\n"
    "  ld.param.u64 %y, [y]; mad.wide.u32 %y, %i, 4, %y; ld.f32 %c, [%y];\n"
    "  ld.param.f32 %a, [a]; fma.rn.f32 %c, %a, %b, %c; st.f32 [%y], %c; ret;\n"
    "}\n"
    ".visible .entry visit(.param .u64 marks, .param .u64 stay) {\n"
    "  .reg .pred %early; .reg .u32 %sm; .reg .u64 %at, %now, %end;\n"
    "  ld.param.u64 %at, [marks]; mov.u32 %sm, %smid; mad.wide.u32 %at, %sm, 1, %at;\n"
    "  ld.param.u64 %end, [stay]; mov.u64 %now, %globaltimer; add.u64 %end, %end, %now;\n"
    "  AGAIN: mov.u64 %now, %globaltimer; setp.lt.u64 %early, %now, %end; @%early bra AGAIN;\n"
    "  st.u8 [%at], 1; ret;\n"
    "}\n"
    ".extern .shared .align 4 .b8 words[];\n"
    ".visible .entry reverse(.param .u64 out, .param .u32 count) {\n"
    "  .reg .pred %more; .reg .u32 %i, %n, %base, %at, %value; .reg .u64 %out;\n"
    "  ld.param.u64 %out, [out]; ld.param.u32 %n, [count];\n"
    "  mov.u32 %base, words; mov.u32 %i, 0;\n"
    "  FILL: mad.lo.u32 %at, %i, 4, %base; st.volatile.shared.u32 [%at], %i;\n"
    "  add.u32 %i, %i, 1; setp.lt.u32 %more, %i, %n; @%more bra FILL;\n"
    "  READ: sub.u32 %i, %i, 1; mad.lo.u32 %at, %i, 4, %base;\n"
    "  ld.volatile.shared.u32 %value, [%at]; st.u32 [%out], %value; add.u64 %out, %out, 4;\n"
    "  setp.gt.u32 %more, %i, 0; @%more bra READ; ret;\n"
    "}\n";

// With no final NUL, as from a file.
static cgrt_kernel *load(cgrt_context *context, const char *name)
{
    cgrt_kernel *kernel = NULL;
    MUST(cgrt_kernel_create(context, ptx, strlen(ptx), name, &kernel));
    return kernel;
}

static cgrt_launch_desc describe(uint64_t blocks, uint64_t threads, uint64_t count,
                                 const void *const *arguments, const uint64_t *sizes)
{
    cgrt_launch_desc desc;
    cgrt_launch_desc_init(&desc, sizeof desc);
    desc.blocks[0] = blocks;
    desc.threads[0] = threads;
    desc.argument_count = count;
    desc.arguments = arguments;
    desc.argument_sizes = sizes;
    return desc;
}

static const uint64_t axpy_sizes[] = {4, CGRT_ARGUMENT_ARRAY, CGRT_ARGUMENT_ARRAY, 4};

static cgrt_error *axpy(cgrt_kernel *kernel, cgrt_stream *stream, float a, const void *x, void *y)
{
    const uint32_t length = LENGTH;
    const void *arguments[] = {&a, x, y, &length};
    const cgrt_launch_desc desc = describe(8, 128, 4, arguments, axpy_sizes);
    return cgrt_kernel_launch(kernel, stream, &desc);
}

// Whether y has become `times` x.
static bool is_multiple(matrix *y, const matrix *x, double times)
{
    bool is_close = matrix_pull(y);
    for (unsigned i = 0; i < LENGTH; i++)
        is_close &= fabs(y->host[i] - times * x->host[i]) <= 1e-5;
    return is_close;
}

static void test_launch_and_graph(const rig *r)
{
    matrix x = matrix_random(r, 1, LENGTH, PACKED, 1, 0, 1);
    matrix y = matrix_random(r, 1, LENGTH, PACKED, 1, 0, 1);
    cgrt_kernel *kernel = load(r->context, "axpy");
    MUST(axpy(kernel, r->stream, 2, x.device, y.device));
    ok(is_multiple(&y, &x, 3), "a kernel from PTX takes arrays and values");

    cgrt_graph *graph = NULL;
    MUST(cgrt_graph_begin(r->stream));
    MUST(axpy(kernel, r->stream, -1, x.device, y.device));
    cgrt_kernel_destroy(load(r->context, "visit"));
    usleep(50000);
    MUST(cgrt_graph_end(r->stream, &graph));
    ok(is_multiple(&y, &x, 3), "capturing runs nothing, and outlasts the unloading of a kernel");

    delay(r->stream, 50000);
    MUST(axpy(kernel, r->stream, 4, x.device, y.device));
    cgrt_kernel_destroy(kernel);
    ok(is_multiple(&y, &x, 7), "a queued launch outlives its handle");
    usleep(50000);
    MUST(cgrt_graph_launch(graph, r->stream));
    delay(r->stream, 50000);
    MUST(cgrt_graph_launch(graph, r->stream));
    cgrt_graph_destroy(graph);
    ok(is_multiple(&y, &x, 5), "so does a graph, and its queued launch outlives both");

    foreign_stream foreign = foreign_stream_create(r);
    cgrt_stream *borrowed = borrow(r, foreign.native);
    kernel = load(r->context, "axpy");
    delay(borrowed, 50000);
    MUST(axpy(kernel, borrowed, 1, x.device, y.device));
    cgrt_stream_destroy(borrowed);
    cgrt_kernel_destroy(kernel);
    MUST(cgrt_context_check_last_error_sync(r->context));
    ok(is_multiple(&y, &x, 6), "and a launch outlives the wrapper of a borrowed stream");
    foreign_stream_destroy(&foreign);
    matrix_free(&x);
    matrix_free(&y);
}

static void test_cubin(const rig *r)
{
    enum { INPUT_PTX = 1 };
    void *linker = NULL;
    void *cubin = NULL;
    size_t bytes = 0;
    CU(cuLinkCreate_v2(0, NULL, NULL, &linker));
    CU(cuLinkAddData_v2(linker, INPUT_PTX, ptx, sizeof ptx, "test", 0, NULL, NULL));
    CU(cuLinkComplete(linker, &cubin, &bytes));
    cgrt_kernel *kernel = NULL;
    bool is_refused = true;
    for (size_t cut = 4; cut < bytes; cut += 97)
        is_refused &= is_invalid(cgrt_kernel_create(r->context, cubin, cut, "axpy", &kernel),
                                 "cubin is cut short");
    ok(is_refused && !kernel, "a cubin that is cut short anywhere is refused");
    MUST(cgrt_kernel_create(r->context, cubin, bytes, "axpy", &kernel));
    CU(cuLinkDestroy(linker));
    matrix x = matrix_random(r, 1, LENGTH, PACKED, 2, 0, 1);
    matrix y = matrix_random(r, 1, LENGTH, PACKED, 2, 0, 1);
    MUST(axpy(kernel, r->stream, 1, x.device, y.device));
    ok(is_multiple(&y, &x, 2), "a whole one runs, after its bytes are freed");
    cgrt_kernel_destroy(kernel);
    matrix_free(&x);
    matrix_free(&y);
}

static bool is_refused_image(const rig *r, const char *image, size_t bytes, const char *text)
{
    cgrt_kernel *kernel = NULL;
    return is_invalid(cgrt_kernel_create(r->context, image, bytes, "axpy", &kernel), text);
}

static void test_bad_images(const rig *r)
{
    static const char source[] = "__global__ void axpy() {}";
    static const char fatbin[24] = "\x50\xed\x55\xba\x01\x00\x10\x00\x09";
    ok(is_refused_image(r, source, sizeof source, "not PTX") &&
           is_refused_image(r, "", 0, "not PTX"),
       "source code is refused, and so is nothing");
    ok(is_refused_image(r, fatbin, sizeof fatbin, "fatbin is cut short"), "so is half a fatbin");
    static const char object[64] = "\177ELF";
    ok(is_refused_image(r, object, sizeof object, "of the host"), "and an object file");
    ok(is_refused_image(r, ptx, 200, "line"), "PTX that does not compile is refused by its line");
    cgrt_kernel *kernel = NULL;
    ok(is_invalid(cgrt_kernel_create(r->context, ptx, sizeof ptx, "saxpy", &kernel), "reverse"),
       "a name that the image lacks is refused, with those that it has");
    char marked[sizeof ptx + 3] = "\xEF\xBB\xBF";
    memcpy(marked + 3, ptx, sizeof ptx);
    ok(!cgrt_kernel_create(r->context, marked, sizeof marked, "axpy", &kernel),
       "PTX that an editor gave a byte order mark loads");
    cgrt_kernel_destroy(kernel);
}

static void test_bad_launches(const rig *r)
{
    cgrt_kernel *kernel = load(r->context, "axpy");
    float *array = take(r->pool, r->stream, LENGTH * sizeof *array);
    const uint32_t zero = 0;
    const void *arguments[] = {&zero, NULL, NULL, &zero};
    const cgrt_launch_desc good = describe(1, 32, 4, arguments, axpy_sizes);
    struct {
        cgrt_launch_desc desc;
        const char *text;
    } bad[] = {
        {describe(1, 32, 3, arguments, axpy_sizes), "axpy takes 4 arguments, but was given 3"},
        {describe(1, 32, 4, arguments, (const uint64_t[]){8, 0, 0, 4}), "argument 0 is a value"},
        {describe(1, 32, 4, arguments, (const uint64_t[]){4, 0, 0, 0}), "argument 3 is an address"},
        {describe(1, 32, 4, arguments, (const uint64_t[]){4, 8, 0, 4}), "of argument 1 is NULL"},
        {describe(1, 32, 4, NULL, axpy_sizes), "arguments or argument_sizes is NULL"},
        {describe(0, 32, 4, arguments, axpy_sizes), "0 blocks along x"},
        {describe(4 * GIB + 1, 32, 4, arguments, axpy_sizes), "4294967297 blocks along x"},
        {describe(1, 1025, 4, arguments, axpy_sizes), "1025 threads along x"},
        {good, "65536 blocks along y"},
        {good, "a block has 2048 threads"},
        {good, "shared_bytes is 1048576"},
    };
    bad[COUNT(bad) - 3].desc.blocks[1] = 65536;
    bad[COUNT(bad) - 2].desc.threads[2] = 64;
    bad[COUNT(bad) - 1].desc.shared_bytes = MIB;
    for (size_t i = 0; i < COUNT(bad); i++)
        ok(is_invalid(cgrt_kernel_launch(kernel, r->stream, &bad[i].desc), bad[i].text),
           "refused: %s", bad[i].text);
    float pageable[LENGTH] = {0};
    ok(is_invalid(axpy(kernel, r->stream, 1, array, pageable), "argument 2: the array"),
       "so is pageable memory");
    MUST(cgrt_pool_free(r->pool, r->stream, array));
    ok(is_invalid(axpy(kernel, r->stream, 1, array, NULL), "no live block"), "and a freed block");
    MUST(cgrt_kernel_launch(kernel, r->stream, &good));
    ok(!cgrt_stream_synchronize(r->stream), "the kernel still runs, with arrays that are NULL");
    cgrt_kernel_destroy(kernel);
}

static void test_shared_memory(const rig *r)
{
    const uint32_t count = 96 * KIB / sizeof(uint32_t);
    uint32_t *words = test_alloc(count, sizeof *words);
    MUST(cgrt_memory_register(r->context, words, count * sizeof *words));
    cgrt_kernel *kernel = load(r->context, "reverse");
    const void *arguments[] = {words, &count};
    const uint64_t sizes[] = {CGRT_ARGUMENT_ARRAY, sizeof count};
    cgrt_launch_desc desc = describe(1, 1, 2, arguments, sizes);
    desc.shared_bytes = count * sizeof *words;
    MUST(cgrt_kernel_launch(kernel, r->stream, &desc));
    MUST(cgrt_stream_synchronize(r->stream));
    bool is_reversed = true;
    for (uint32_t i = 0; i < count; i++)
        is_reversed &= words[i] == count - 1 - i;
    ok(is_reversed, "a block can have 96 KiB of shared memory, and write registered host memory");
    cgrt_kernel_destroy(kernel);
    MUST(cgrt_memory_unregister(r->context, words));
    free(words);
}

static void visit(cgrt_kernel *kernel, cgrt_stream *stream, void *marks, uint64_t blocks,
                  uint64_t nanoseconds)
{
    const void *arguments[] = {marks, &nanoseconds};
    const uint64_t sizes[] = {CGRT_ARGUMENT_ARRAY, sizeof nanoseconds};
    cgrt_launch_desc desc = describe(blocks, 256, 2, arguments, sizes);
    desc.shared_bytes = 64 * KIB;
    MUST(cgrt_kernel_launch(kernel, stream, &desc));
}

// Whether the kernel runs on just as many SMs as the stream has.
static bool keeps_to_sms(cgrt_kernel *kernel, cgrt_stream *stream, void *marks, bool is_captured)
{
    cgrt_graph *graph = NULL;
    MUST(cgrt_memory_fill(stream, marks, 0, MOST_SMS));
    if (is_captured)
        MUST(cgrt_graph_begin(stream));
    visit(kernel, stream, marks, MOST_SMS, 50000);
    if (is_captured) {
        MUST(cgrt_graph_end(stream, &graph));
        MUST(cgrt_graph_launch(graph, stream));
    }
    uint8_t seen[MOST_SMS];
    uint64_t used = 0;
    uint64_t granted = 0;
    MUST(cgrt_memory_copy(stream, seen, marks, sizeof seen));
    for (unsigned sm = 0; sm < MOST_SMS; sm++)
        used += seen[sm];
    MUST(cgrt_stream_get_sm_count(stream, &granted));
    note("it ran on %d SMs of %d", (int)used, (int)granted);
    cgrt_graph_destroy(graph);
    return used == granted;
}

static void test_partition_and_power(const rig *outer)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = cgrt_context_get_backend(outer->context);
    config.partition_count = 1;
    config.partition_fractions = (const double[]){0.125};
    config.role_partitions[CGRT_ROLE_SIMILARITY] = 0;
    rig r = {0};
    MUST(cgrt_context_create(&config, &r.context));
    cgrt_stream *part = role_stream(&r, CGRT_ROLE_SIMILARITY);
    cgrt_stream *whole = role_stream(&r, CGRT_ROLE_GENERAL);
    cgrt_pool *pool = pool_from(&r, pool_config(CGRT_MEMORY_DEVICE, 8 * MIB));
    void *marks = take(pool, NULL, MOST_SMS);
    cgrt_kernel *kernel = load(r.context, "visit");

    MUST(cgrt_power_transition(r.context, CGRT_POWER_IDLE));
    visit(kernel, whole, marks, 1, 200000000);
    ok(cgrt_power_get_state(r.context) == CGRT_POWER_ACTIVE &&
           fails_with(cgrt_power_transition(r.context, CGRT_POWER_IDLE), CGRT_ERROR_WOULD_BLOCK,
                      ""),
       "a launch wakes the context, and keeps it from resting");
    MUST(cgrt_stream_synchronize(whole));
    cgrt_power_metrics metrics;
    cgrt_power_metrics_init(&metrics, sizeof metrics);
    MUST(cgrt_power_get_metrics(r.context, &metrics));
    ok(metrics.busy_seconds >= 0.19 && !cgrt_power_transition(r.context, CGRT_POWER_IDLE),
       "its time counts as busy, until it ends");

    ok(keeps_to_sms(kernel, part, marks, false) && keeps_to_sms(kernel, whole, marks, false),
       "it keeps to the partition of its stream");
    ok(keeps_to_sms(kernel, part, marks, true), "in a graph too");
    MUST(cgrt_power_transition(r.context, CGRT_POWER_THROTTLED));
    ok(keeps_to_sms(kernel, whole, marks, false), "and to the SMs that Throttled leaves");
    cgrt_kernel *foreign = load(outer->context, "axpy");
    ok(is_invalid(axpy(foreign, whole, 1, NULL, NULL), "another context"),
       "a stream of another context is refused");
    cgrt_kernel_destroy(foreign);
    MUST(cgrt_pool_free(pool, NULL, marks));
    cgrt_pool_destroy(pool);
    cgrt_stream_destroy(part);
    cgrt_stream_destroy(whole);
    cgrt_context_destroy(r.context);
    cgrt_kernel_destroy(kernel);
}

static void run(rig *r)
{
    if (!r->gpu) {
        cgrt_kernel *kernel = NULL;
        ok(fails_with(cgrt_kernel_create(r->context, ptx, sizeof ptx, "axpy", &kernel),
                      CGRT_ERROR_UNSUPPORTED, "CPU backend"),
           "a kernel of one's own is unsupported");
        return;
    }
    test_launch_and_graph(r);
    test_cubin(r);
    test_bad_images(r);
    test_bad_launches(r);
    test_shared_memory(r);
    test_partition_and_power(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
