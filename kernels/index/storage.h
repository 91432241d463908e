// The types that rows are stored in. Each is a row of this table. A backend gives it a load and a
// store, in cpu/storage.h and cuda/storage.cuh, and does not compile until it has.
#ifndef CG_KERNELS_INDEX_STORAGE_H
#define CG_KERNELS_INDEX_STORAGE_H

#include "numerics.h"

#include <cgrt/base.h>

// X(TYPE, name, bytes of a value, the least magnitude that would be stored as infinity)
#define CG_STORAGE_TABLE(X)     \
    X(F32, "fp32", 4, INFINITY) \
    X(F16, "fp16", 2, 65520.0F) \
    X(BF16, "bf16", 2, 0x1.ffp127F)

// The numbers are those of cgrt_dtype, and leave no gaps.
#define CG_STORAGE_CONSTANT(TYPE, ...) CG_STORAGE_##TYPE = CGRT_DTYPE_##TYPE,
typedef enum cg_storage { CG_STORAGE_TABLE(CG_STORAGE_CONSTANT) } cg_storage;

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define CG_STORAGE_COUNTED(...) +1
#define CG_STORAGE_TYPES (0 CG_STORAGE_TABLE(CG_STORAGE_COUNTED))

typedef struct cg_storage_traits {
    const char *name;
    uint32_t value_bytes;
    float overflow;
} cg_storage_traits;

CG_INLINE cg_storage_traits cg_traits_of(cg_storage storage)
{
#define CG_STORAGE_TRAITS(TYPE, ...) {__VA_ARGS__},
    const cg_storage_traits table[] = {CG_STORAGE_TABLE(CG_STORAGE_TRAITS)};
    return table[storage];
}

#endif
