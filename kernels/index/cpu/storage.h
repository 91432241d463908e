// Each storage type's load and store on the CPU. The loops' load in vectors is in loops_storage.h.
#ifndef CG_KERNELS_INDEX_CPU_STORAGE_H
#define CG_KERNELS_INDEX_CPU_STORAGE_H

#include "cpu/elements.h"
#include "index/view.h"

// So many values of a row, from `first` on.
static inline void cg_load_values(cg_storage storage, const void *row, uint64_t first,
                                  uint64_t count, float *values)
{
    switch (storage) {
    case CG_STORAGE_F32:
        memcpy(values, (const float *)row + first, count * sizeof *values);
        break;
    case CG_STORAGE_F16:
        for (uint64_t k = 0; k < count; k++)
            values[k] = cg_element_get(row, first + k, CGRT_DTYPE_F16);
        break;
    case CG_STORAGE_BF16:
        for (uint64_t k = 0; k < count; k++)
            values[k] = cg_element_get(row, first + k, CGRT_DTYPE_BF16);
        break;
    }
}

// Rounds to nearest, ties to even.
static inline void cg_store_values(cg_storage storage, void *row, uint64_t first, uint64_t count,
                                   const float *values)
{
    switch (storage) {
    case CG_STORAGE_F32:
        memcpy((float *)row + first, values, count * sizeof *values);
        break;
    case CG_STORAGE_F16:
        for (uint64_t k = 0; k < count; k++)
            cg_element_set(row, first + k, CGRT_DTYPE_F16, values[k]);
        break;
    case CG_STORAGE_BF16:
        for (uint64_t k = 0; k < count; k++)
            cg_element_set(row, first + k, CGRT_DTYPE_BF16, values[k]);
        break;
    }
}

#endif
