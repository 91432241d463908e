// Each storage type's load of LANES / 2 values as doubles, for loops_body.h.
#ifndef CG_KERNELS_INDEX_CPU_LOOPS_STORAGE_H
#define CG_KERNELS_INDEX_CPU_LOOPS_STORAGE_H

#include "index/cpu/loops_types.h"

INLINE wide load_stored(const void *row, cg_storage storage, uint64_t k)
{
    switch (storage) {
    case CG_STORAGE_F32:
        return widen((const float *)row + k);
    case CG_STORAGE_F16:
        return widen_halves((const uint16_t *)row + k);
    case CG_STORAGE_BF16:
        return widen_bfloats((const uint16_t *)row + k);
    }
    __builtin_unreachable();
}

#endif
