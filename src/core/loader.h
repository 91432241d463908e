// Optional shared libraries, opened on first use and never closed.
#ifndef CG_CORE_LOADER_H
#define CG_CORE_LOADER_H

#include <cgrt/error.h>
#include <stdatomic.h>

// NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator
#define CG_FUNCTION_POINTER(name) __typeof__(name) *name;

typedef struct cg_symbol {
    const char *name;
    void *function_pointer; // where the address goes
} cg_symbol;

typedef struct cg_library {
    const char *title;
    const char *file;
    // A folder to try after the loader's own path, or NULL.
    const char *folder;
    cgrt_domain domain;
    // Ends with a NULL name.
    const cg_symbol *symbols;
    atomic_bool loaded;
} cg_library;

// Thread-safe. A failure is not remembered, so each caller gets the reason.
cgrt_error *cg_library_load(cg_library *library);

#endif
