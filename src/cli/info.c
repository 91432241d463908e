// cgrt info
#include "cli/cli.h"

typedef struct report {
    bool json;
    bool started;
} report;

static void print_key(report *out, const char *key)
{
    if (out->json)
        printf("%s\"%s\": ", out->started ? ", " : "{", key);
    else
        printf("%-20s", key);
    out->started = true;
}

// Plain text leaves out a value that is NULL.
static void print_text(report *out, const char *key, const char *value)
{
    if (out->json || value)
        print_key(out, key);
    if (out->json)
        print_json_string(value);
    else if (value)
        puts(value);
}

static void print_count(report *out, const char *key, uint64_t value)
{
    print_key(out, key);
    printf("%" PRIu64 "%s", value, out->json ? "" : "\n");
}

static const char *path_name(cgrt_context *context, uint64_t batch)
{
    cgrt_kernel_path path = CGRT_KERNEL_PATH_AUTO;
    check(cgrt_context_get_kernel_path(context, batch, &path));
    return cgrt_kernel_path_get_name(path);
}

void command_info(const arguments *given)
{
    cgrt_context *context = open_context(given);
    cgrt_device_info device;
    cgrt_device_info_init(&device, sizeof device);
    check(cgrt_context_get_device_info(context, &device));
    bool gpu = cgrt_context_get_backend(context) == CGRT_BACKEND_CUDA;
    char capability[32];
    snprintf(capability, sizeof capability, "%u.%u", device.capability_major, device.capability_minor);
    char uuid[48] = "GPU";
    for (int i = 0, length = 3; i < 16; i++)
        length += sprintf(uuid + length, "%s%02x", i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "", device.uuid[i]);

    report out = {.json = given->options[OPTION_JSON] != NULL};
    print_text(&out, "version", cgrt_version());
    print_text(&out, "backend", cgrt_backend_get_name(cgrt_context_get_backend(context)));
    print_text(&out, "fallback_reason", cgrt_context_get_fallback_reason(context));
    print_text(&out, "device", device.name);
    print_text(&out, "uuid", gpu ? uuid : NULL);
    print_text(&out, "compute_capability", gpu ? capability : NULL);
    print_count(&out, gpu ? "sm_count" : "threads", device.sm_count);
    print_count(&out, "memory_bytes", device.total_memory);
    print_count(&out, "gpu_count", cgrt_device_count());
    print_text(&out, "path_for_one_row", path_name(context, 1));
    print_text(&out, "path_for_batches", path_name(context, 1024));
    if (out.json)
        puts("}");
    cgrt_context_destroy(context);
}
