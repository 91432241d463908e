// The settings, which devices they allow, and a context for each.
#include "layer.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_DEVICES = 64, UNSET = -1 };

typedef struct policy {
    // Why no device may be used, or NULL.
    const char *ban;
    cgrt_fallback fallback;
} policy;

// A failure is kept too, so that falling back costs nothing the second time.
typedef struct slot {
    cgrt_context *context;
    cgrt_error *failure;
} slot;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
// The host, the devices, and one for every ordinal past them.
static slot slots[MAX_DEVICES + 2];
static bool inherited;

int result_of(cgrt_error *error)
{
    static const int by_code[] = {
        [CGRT_ERROR_INVALID_ARGUMENT] = EINVAL, [CGRT_ERROR_OUT_OF_MEMORY] = ENOMEM,
        [CGRT_ERROR_NO_DEVICE] = ENODEV,        [CGRT_ERROR_UNSUPPORTED] = ENOTSUP,
        [CGRT_ERROR_WOULD_BLOCK] = EAGAIN,      [CGRT_ERROR_FORKED] = EINVAL};
    if (!error)
        return 0;
    cgrt_error_code code = cgrt_error_get_code(error);
    int number = code < sizeof by_code / sizeof *by_code ? by_code[code] : 0;
    if (cgrt_error_get_native_domain(error) == CGRT_DOMAIN_ERRNO)
        number = cgrt_error_get_native_code(error);
    cgrt_error_destroy(error);
    return number > 0 ? -number : -EIO;
}

// Gives the value's place among three names, or UNSET. A number is too little to explain a typing
// error in a variable, so that is also printed.
static int read_setting(const char *variable, const char *const *names, int *choice)
{
    const char *value = getenv(variable);
    *choice = UNSET;
    if (!value || !*value)
        return 0;
    for (*choice = 0; *choice < 3 && names[*choice]; ++*choice)
        if (strcasecmp(value, names[*choice]) == 0)
            return 0;
    fprintf(stderr, "cgrt-usrbio: %s is \"%.64s\"; use %s, %s or %s\n", variable, value, names[0],
            names[1], names[2] ? names[2] : "leave it unset");
    return -EINVAL;
}

static const char *const switches[] = {"0", "1", NULL};

int read_device_required(bool *required)
{
    int enabled = UNSET;
    TRY(read_setting("HF3FS_GDR_ENABLED", switches, &enabled));
    *required = enabled == 1;
    return 0;
}

static int read_policy(policy *chosen)
{
    static const char *const fallbacks[] = {"auto", "host", "fail"};
    static const char *const backends[] = {"auto", "cuda", "cpu"};
    int enabled = UNSET;
    int fallback = UNSET;
    int backend = UNSET;
    TRY(read_setting("HF3FS_GDR_ENABLED", switches, &enabled));
    if (enabled != UNSET) {
        *chosen = enabled ? (policy){NULL, CGRT_FALLBACK_FAIL}
                          : (policy){"HF3FS_GDR_ENABLED is 0", CGRT_FALLBACK_SILENT};
        return 0;
    }
    TRY(read_setting("HF3FS_GDR_FALLBACK", fallbacks, &fallback));
    TRY(read_setting("CGRT_BACKEND", backends, &backend));
    if (fallback == UNSET && backend <= CGRT_BACKEND_AUTO)
        TRY(read_setting("CGRT_FALLBACK", fallbacks, &fallback));
    chosen->ban = backend == CGRT_BACKEND_CPU ? "CGRT_BACKEND is cpu" : NULL;
    if (fallback != UNSET)
        chosen->fallback = CGRT_FALLBACK_SILENT + (cgrt_fallback)fallback;
    else
        chosen->fallback = backend == CGRT_BACKEND_CUDA ? CGRT_FALLBACK_FAIL : CGRT_FALLBACK_SILENT;
    return 0;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
}

static void after_fork_in_parent(void)
{
    pthread_mutex_unlock(&lock);
}

static void after_fork_in_child(void)
{
    inherited = true;
    pthread_mutex_unlock(&lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

// The failure stays the table's.
static slot open_slot(int device)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&lock);
    // A parent's contexts do not work in its child.
    if (inherited)
        memset(slots, 0, sizeof slots);
    inherited = false;
    slot *own = &slots[(device < MAX_DEVICES ? device : MAX_DEVICES) + 1];
    if (!own->context && (!own->failure || cgrt_error_is_recoverable(own->failure))) {
        cgrt_context_config config;
        cgrt_context_config_init(&config, sizeof config);
        config.backend = device == HOST ? CGRT_BACKEND_CPU : CGRT_BACKEND_CUDA;
        config.fallback = CGRT_FALLBACK_SILENT;
        config.device = device < MAX_DEVICES ? device : INT32_MAX;
        cgrt_error *error = cgrt_context_create(&config, &own->context);
        if (own->failure)
            cgrt_error_destroy(error);
        else
            own->failure = error;
    }
    slot found = *own;
    pthread_mutex_unlock(&lock);
    return found;
}

static int host_context(cgrt_context **context)
{
    slot host = open_slot(HOST);
    *context = host.context;
    if (host.context)
        return 0;
    return cgrt_error_is_recoverable(host.failure) ? -ENOMEM : -EINVAL;
}

int context_on(int device, cgrt_context **context)
{
    policy chosen;
    if (device == HOST)
        return host_context(context);
    TRY(read_policy(&chosen));
    *context = chosen.ban ? NULL : open_slot(device).context;
    return *context ? 0 : -ENODEV;
}

int context_for_request(int device, cgrt_context **context)
{
    policy chosen;
    TRY(read_policy(&chosen));
    slot found = chosen.ban ? (slot){0} : open_slot(device);
    *context = found.context;
    if (found.context)
        return 0;
    if (chosen.fallback == CGRT_FALLBACK_FAIL)
        return -ENODEV;
    if (chosen.fallback == CGRT_FALLBACK_HOST)
        fprintf(stderr, "cgrt-usrbio: a buffer for device %d falls back to host memory: %s\n",
                device, chosen.ban ? chosen.ban : cgrt_error_get_message(found.failure));
    return host_context(context);
}

int hf3fs_gdr_device_count(void)
{
    policy chosen;
    int32_t first = 0;
    if (read_policy(&chosen) || chosen.ban || result_of(cgrt_device_detect(&first)))
        return 0;
    return (int)cgrt_device_get_count();
}

bool hf3fs_gdr_available(void)
{
    return hf3fs_gdr_device_count() > 0;
}
