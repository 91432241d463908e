#include "support/driver.h"

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *const VARIABLES[] = {"CGRT_BACKEND", "CGRT_FALLBACK", "CGRT_KERNEL_PATH",
                                        "CGRT_LOG",     "CGRT_THREADS",  "CGRT_CPU_ISA"};

// No machine has this GPU, so the fallback rules are tested with and without a real one.
enum { MISSING_DEVICE = 9999 };

static cgrt_context_config defaults(void)
{
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    return config;
}

static void clear_environment(void)
{
    for (size_t i = 0; i < COUNT(VARIABLES); i++)
        unsetenv(VARIABLES[i]);
}

static void keep_warning(cgrt_log_level level, const char *message, void *kept)
{
    if (level == CGRT_LOG_WARN)
        snprintf(kept, 256, "%s", message);
}

// "cuda" or "cpu", then "+reason" and "+log" for a fallback that has them; or "error".
static const char *outcome(cgrt_context_config config, const char *backend, const char *fallback)
{
    static char text[32];
    char warning[256] = "";
    setenv("CGRT_BACKEND", backend, 1);
    setenv("CGRT_FALLBACK", fallback, 1);
    cgrt_log_set_callback(CGRT_LOG_WARN, keep_warning, warning);
    cgrt_context *context = NULL;
    cgrt_error *error = cgrt_context_create(&config, &context);
    cgrt_log_set_callback(CGRT_LOG_OFF, NULL, NULL);
    const char *reason = cgrt_context_get_fallback_reason(context);
    snprintf(text, sizeof text, "%s%s%s",
             error ? "error" : cgrt_backend_get_name(cgrt_context_get_backend(context)),
             reason && *reason ? "+reason" : "", reason && strstr(warning, reason) ? "+log" : "");
    cgrt_error_destroy(error);
    cgrt_context_destroy(context);
    clear_environment();
    return text;
}

static void test_backend_choice(void)
{
    static const char *const cases[][3] = {
        {"", "", "cpu+reason"}, {"", "auto", "cpu+reason"}, {"", "host", "cpu+reason+log"},
        {"", "fail", "error"},  {"cuda", "auto", "error"},  {"cuda", "host", "error"},
        {"cpu", "fail", "cpu"}, {"CPU", "host", "cpu"},
    };
    cgrt_context_config config = defaults();
    config.device = MISSING_DEVICE;
    for (size_t i = 0; i < COUNT(cases); i++)
        ok(strcmp(outcome(config, cases[i][0], cases[i][1]), cases[i][2]) == 0,
           "with no GPU, backend \"%s\" and fallback \"%s\" give %s", cases[i][0], cases[i][1],
           cases[i][2]);
    config.fallback = CGRT_FALLBACK_SILENT;
    ok(strcmp(outcome(config, "", "fail"), "cpu+reason") == 0,
       "a configured fallback wins over the environment");
    config.backend = CGRT_BACKEND_CPU;
    setenv("CGRT_KERNEL_PATH", "hopper", 1);
    ok(strcmp(outcome(config, "cuda", ""), "cpu") == 0, "so does a configured backend");
    setenv("CGRT_KERNEL_PATH", "cpu", 1);
    ok(strcmp(outcome(defaults(), "", ""), "cpu") == 0, "forcing the cpu path forces its backend");
}

static void test_bad_settings(void)
{
    static const char *const good[] = {"auto, cuda or cpu",
                                       "auto, host or fail",
                                       "auto, hopper, portable, library, cpu or mma",
                                       "off, error, warn, info or debug",
                                       "1 to 1024",
                                       "auto, avx512, avx-vnni, avx2 or generic"};
    cgrt_context *context = NULL;
    for (size_t i = 0; i < COUNT(VARIABLES); i++) {
        setenv("CGRT_BACKEND", "cpu", 1);
        setenv(VARIABLES[i], "banana", 1);
        ok(is_invalid(cgrt_context_create(NULL, &context), good[i]) && !context,
           "a bad %s is an error that lists the good values", VARIABLES[i]);
        clear_environment();
    }
}

static void test_sized_config(void)
{
    struct {
        cgrt_context_config config;
        uint64_t later_field;
    } longer;
    cgrt_context *context = NULL;
    cgrt_context_config_init(&longer.config, sizeof longer);
    longer.config.backend = CGRT_BACKEND_CPU;
    longer.config.worker_threads = 3;
    MUST(cgrt_context_create(&longer.config, &context));
    cgrt_device_info info;
    cgrt_device_info_init(&info, sizeof info);
    MUST(cgrt_context_get_device_info(context, &info));
    ok(info.sm_count == 3 && info.ordinal == -1 && info.struct_size == sizeof info,
       "a longer config with a zero tail is accepted");
    cgrt_context_destroy(context);
    longer.later_field = 1;
    ok(is_invalid(cgrt_context_create(&longer.config, &context), "does not know"),
       "one that sets an unknown field is refused");
    ok(is_invalid(cgrt_context_create(&(cgrt_context_config){0}, &context),
                  "cgrt_context_config_init") &&
           is_invalid(cgrt_context_create(&(cgrt_context_config){.struct_size = 12}, &context),
                      "struct_size is 12"),
       "so is one that was never initialised, or that ends inside a field");
}

static void test_shorter_structs(void)
{
    enum { CONFIG_BYTES = offsetof(cgrt_context_config, kernel_path) };
    enum { INFO_BYTES = offsetof(cgrt_device_info, ordinal) };
    cgrt_context_config config;
    cgrt_device_info info;
    memset(&config, 0x5A, sizeof config);
    memset(&info, 0x5A, sizeof info);
    cgrt_context_config_init(&config, CONFIG_BYTES);
    cgrt_device_info_init(&info, INFO_BYTES);
    config.backend = CGRT_BACKEND_CPU;
    config.worker_threads = 3;
    cgrt_context *context = NULL;
    MUST(cgrt_context_create(&config, &context));
    MUST(cgrt_context_get_device_info(context, &info));
    ok(info.sm_count == 3 && config.kernel_path == 0x5A5A5A5A && info.ordinal == 0x5A5A5A5A,
       "nothing is read or written past the end of a shorter struct");
    cgrt_context_destroy(context);
}

static void test_gpu(rig *r)
{
    int32_t ordinal = -1;
    cgrt_device_info info;
    cgrt_device_info_init(&info, sizeof info);
    MUST(cgrt_device_detect(&ordinal));
    MUST(cgrt_device_initialize(ordinal));
    MUST(cgrt_device_get_info(ordinal, &info));
    static const uint8_t no_uuid[16];
    ok(cgrt_device_get_count() >= 1 && *info.name && info.total_memory > GIB && info.sm_count > 0 &&
           info.vendor == CGRT_VENDOR_NVIDIA && memcmp(info.uuid, no_uuid, 16) != 0,
       "%s is found and described", info.name);
    MUST(cgrt_device_require_capability(ordinal, info.capability_major, info.capability_minor));
    ok(fails_with(cgrt_device_require_capability(ordinal, info.capability_major,
                                                 info.capability_minor + 1),
                  CGRT_ERROR_UNSUPPORTED, "is needed"),
       "a higher capability than it has is refused");
    ok(strcmp(outcome(defaults(), "", "fail"), "cuda") == 0, "it is used by default");

    const cuda_driver *cuda = driver();
    void *current = NULL;
    cuda->cuCtxSetCurrent(NULL);
    void *block = take(r->pool, r->stream, 64);
    MUST(cgrt_memory_fill(r->stream, block, 1, 64));
    MUST(cgrt_pool_free(r->pool, r->stream, block));
    cgrt_context_destroy(context_like(r));
    ok(cuda->cuCtxGetCurrent(&current) == 0 && !current,
       "calls leave a thread without a CUDA context as it was");
}

static void test_destroy_order(rig *r)
{
    cgrt_context *context = context_like(r);
    cgrt_pool_config config = pool_config(CGRT_MEMORY_DEVICE, 8 * MIB);
    cgrt_pool *pool = NULL;
    cgrt_stream *stream = NULL;
    MUST(cgrt_pool_create(context, &config, &pool));
    MUST(cgrt_stream_get(context, CGRT_ROLE_GRAPH, &stream));
    MUST(cgrt_context_check_last_error(context));
    cgrt_context_destroy(context);
    void *block = take(pool, stream, 100);
    MUST(cgrt_memory_fill_async(stream, block, 7, 100));
    ok(holds_byte(stream, block, 7, 100), "children work after their context is destroyed");
    ok(is_invalid(cgrt_pool_free(pool, r->stream, block), "another context"),
       "a stream of another context is refused");
    MUST(cgrt_pool_free(pool, stream, block));
    cgrt_stream_destroy(stream);
    cgrt_pool_destroy(pool);
}

int main(void)
{
    clear_environment();
    test_backend_choice();
    test_bad_settings();
    test_sized_config();
    test_shorter_structs();
    ok(fails_with(cgrt_device_initialize(MISSING_DEVICE), CGRT_ERROR_NO_DEVICE, ""),
       "a missing device cannot be initialised");
    on_gpu(test_gpu);
    for_each_backend(test_destroy_order);
    return tap_done();
}
