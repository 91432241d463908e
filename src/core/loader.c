#include "core/loader.h"

#include "core/error.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static cgrt_error *open_file(const cg_library *library, const char *path, void **handle)
{
    *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (*handle)
        return NULL;
    // The loader starts its message with the file that it missed, which may be a dependency.
    const char *reason = dlerror();
    if (strncmp(reason, path, strlen(path)) == 0 && strstr(reason, "cannot open shared object"))
        return cg_error_native(
            CGRT_ERROR_LIBRARY_ABSENT, library->domain, 0,
            "%s (%s) was not found; install it or add its folder to LD_LIBRARY_PATH",
            library->title, library->file);
    return cg_error_native(CGRT_ERROR_LIBRARY_BROKEN, library->domain, 0, "%s does not load: %s",
                           library->title, reason);
}

static cgrt_error *load(cg_library *library)
{
    void *handle = NULL;
    cgrt_error *error = open_file(library, library->file, &handle);
    if (library->folder && cgrt_error_get_code(error) == CGRT_ERROR_LIBRARY_ABSENT) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%s", library->folder, library->file);
        cgrt_error_destroy(error);
        error = open_file(library, path, &handle);
    }
    if (error)
        return error;
    for (const cg_symbol *symbol = library->symbols; symbol->name; symbol++) {
        void *address = dlsym(handle, symbol->name);
        if (!address) {
            dlclose(handle);
            return cg_error_native(CGRT_ERROR_LIBRARY_BROKEN, library->domain, 0,
                                   "%s (%s) has no %s; reinstall it", library->title, library->file,
                                   symbol->name);
        }
        memcpy(symbol->function_pointer, &address, sizeof address);
    }
    atomic_store(&library->loaded, true);
    return NULL;
}

cgrt_error *cg_library_load(cg_library *library)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (atomic_load(&library->loaded))
        return NULL;
    pthread_mutex_lock(&lock);
    cgrt_error *error = atomic_load(&library->loaded) ? NULL : load(library);
    pthread_mutex_unlock(&lock);
    return error;
}
