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

// A whole row, which is finite, as fp32: the row itself, or `buffer` filled from it.
static inline const float *cg_row_as_floats(const cg_space_shape *shape, const void *row,
                                            float *buffer)
{
    const uint16_t *bits = row;
    const uint64_t ld = shape->ld;
    switch (shape->storage) {
    case CG_STORAGE_F32:
        return row;
    case CG_STORAGE_F16:
        for (uint64_t i = 0; i < ld; i += CG_ROW_ALIGNMENT)
            for (uint64_t lane = 0; lane < CG_ROW_ALIGNMENT; lane++) {
                const uint32_t half = bits[i + lane];
                buffer[i + lane] =
                    cg_float_from_bits((half & 0x8000U) << 16 | (half & 0x7FFFU) << 13) * 0x1p112F;
            }
        break;
    case CG_STORAGE_BF16:
        for (uint64_t i = 0; i < ld; i += CG_ROW_ALIGNMENT)
            for (uint64_t lane = 0; lane < CG_ROW_ALIGNMENT; lane++)
                buffer[i + lane] = cg_float_from_bits((uint32_t)bits[i + lane] << 16);
        break;
    }
    return buffer;
}

#endif
