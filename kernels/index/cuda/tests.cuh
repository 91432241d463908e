// A thread's tests of several slots at once, so that their values are loaded together.
#ifndef CG_KERNELS_INDEX_CUDA_TESTS_CUH
#define CG_KERNELS_INDEX_CUDA_TESTS_CUH

#include "index/cuda/block.cuh"
#include "index/filter.h"

namespace cgrt
{

// It keeps the last column's values, since the next test is often of the same.
template <uint32_t COUNT> struct ColumnValues {
    static constexpr uint32_t NO_COLUMN = CG_MAX_ATTRIBUTES;
    uint32_t column = NO_COLUMN;
    uint64_t values[COUNT] = {};

    // Clears these bits of the words whose slots fail the tests. A slot may be CG_NO_SLOT.
    template <typename TestAt>
    DEVICE_INLINE void apply(uint32_t test_count, TestAt test_at, const cg_index_view &view,
                             const uint32_t (&slots)[COUNT], uint32_t bits,
                             uint32_t (&words)[COUNT])
    {
        // For each slot, the test that it has jumped to; and the furthest that any may have.
        uint64_t landings = 0;
        uint32_t horizon = 0;
#pragma unroll 1
        for (uint32_t t = 0; t < test_count; t++) {
            const cg_test &test = test_at(t);
            load(test, view, slots);
            const uint32_t jump = test.jump;
            if (!test.of_set && !jump && t >= horizon) {
                const bool negated = test.negated;
                const cg_band band = test.band;
#pragma unroll
                for (uint32_t i = 0; i < COUNT; i++)
                    words[i] &= cg_band_contains(band, values[i]) == negated ? ~bits : ~0U;
                continue;
            }
            const uint32_t failed = failures(test, bits, words);
            horizon = larger(horizon, t + jump);
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++) {
                const uint32_t landing = landings >> i * LANDING_BITS & ((1U << LANDING_BITS) - 1);
                const bool fails = failed >> i & 1 && landing <= t;
                words[i] &= fails && !jump ? ~bits : ~0U;
                landings += uint64_t{fails ? t + jump - landing : 0} << i * LANDING_BITS;
            }
        }
    }

    DEVICE_INLINE void apply(const cg_test *tests, uint32_t test_count, const cg_index_view &view,
                             const uint32_t (&slots)[COUNT], uint32_t (&passes)[COUNT])
    {
        apply(
            test_count, [&](uint32_t t) -> const cg_test & { return tests[t]; }, view, slots, 1,
            passes);
    }

    DEVICE_INLINE void load(const cg_test &test, const cg_index_view &view,
                            const uint32_t (&slots)[COUNT])
    {
        if (test.column == column)
            return;
        column = test.column;
        if (column != CG_PRESENCE_COLUMN) {
            const uint64_t *all = cg_tested_column(&view, column);
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                values[i] = slots[i] == CG_NO_SLOT ? 0 : all[slots[i]];
            return;
        }
#pragma unroll
        for (uint64_t &value : values)
            value = 0;
#pragma unroll 1
        for (auto spaces = static_cast<uint32_t>(test.band.mask); spaces;) {
            const int space = take_lowest(spaces);
            const uint32_t *present = view.spaces[space].present;
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                values[i] |= uint32_t{slots[i] != CG_NO_SLOT && cg_is_live(present, slots[i])}
                             << space;
        }
    }

  private:
    static constexpr uint32_t LANDING_BITS = 6;
    static_assert(CG_MAX_TESTS < 1U << LANDING_BITS && COUNT * LANDING_BITS <= 64);

    // A bit for each slot.
    DEVICE_INLINE uint32_t failures(const cg_test &test, uint32_t bits,
                                    const uint32_t (&words)[COUNT]) const
    {
        uint32_t inside = 0;
        if (test.of_set) {
            const cg_set set = test.set;
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                inside |= uint32_t{words[i] & bits && cg_set_contains(set, values[i])} << i;
        } else {
            const cg_band band = test.band;
#pragma unroll
            for (uint32_t i = 0; i < COUNT; i++)
                inside |= uint32_t{cg_band_contains(band, values[i])} << i;
        }
        return test.negated ? inside : ~inside;
    }
};

} // namespace cgrt

#endif
