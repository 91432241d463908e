// A thread's tests of several slots at once, so that their values are loaded together.
#ifndef CG_KERNELS_INDEX_CUDA_TESTS_CUH
#define CG_KERNELS_INDEX_CUDA_TESTS_CUH

#include "cuda/common.cuh"
#include "index/filter.h"

namespace cgrt
{

// It keeps the last column's values, since the next test is often of the same.
template <uint32_t COUNT> struct ColumnValues {
    static constexpr uint32_t NO_COLUMN = CG_MAX_ATTRIBUTES;
    uint32_t column = NO_COLUMN;
    uint64_t values[COUNT] = {};

    // Clears these bits of the words whose slots fail. A slot may be CG_NO_SLOT.
    DEVICE_INLINE void apply(const cg_test &test, const cg_index_view &view,
                             const uint32_t (&slots)[COUNT], uint32_t bits,
                             uint32_t (&words)[COUNT])
    {
        if (test.column != column) {
            column = test.column;
            const uint64_t *all = cg_tested_column(&view, column);
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                values[i] = slots[i] == CG_NO_SLOT ? 0 : all[slots[i]];
        }
        const bool negated = test.negated;
        if (test.of_set) {
            const cg_set set = test.set;
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                if (words[i] & bits && cg_set_contains(set, values[i]) == negated)
                    words[i] &= ~bits;
            return;
        }
        const cg_band band = test.band;
#pragma unroll
        for (uint32_t i = 0; i < COUNT; i++)
            words[i] &= cg_band_contains(band, values[i]) == negated ? ~bits : ~0U;
    }
};

} // namespace cgrt

#endif
