// A job's queries and rows as the routes without codes read them, and the key of one pair.
#ifndef CG_KERNELS_INDEX_CUDA_PAIRS_CUH
#define CG_KERNELS_INDEX_CUDA_PAIRS_CUH

#include "index/cuda/query_code.cuh"
#include "index/cuda/routes.h"
#include "index/cuda/row_keys.cuh"

#include <initializer_list>

namespace cgrt
{

// Values in fp32 that need be neither aligned nor padded.
struct Vector {
    const float *values;
    uint32_t dim;
    bool is_aligned;

    DEVICE_INLINE float4 at(uint32_t column) const
    {
        return load4(values, column, dim, is_aligned);
    }

    // A warp gets the bits that load_query() gives a block: its lanes stand in for each of that
    // block's warps in turn. `use(column, value)` sees each value once.
    template <typename Use> DEVICE_INLINE double squares(Use use) const
    {
        constexpr uint32_t WARPS = QUERY_THREADS / WARP_SIZE;
        double sums[16] = {};
#pragma unroll 1
        for (uint32_t first = lane_id(); first < dim; first += QUERY_THREADS) {
            float loaded[WARPS];
#pragma unroll
            for (uint32_t i = 0, column = first; i < WARPS; i++, column += WARP_SIZE)
                loaded[i] = column < dim ? values[column] : 0;
#pragma unroll
            for (uint32_t i = 0, column = first; i < WARPS && column < dim;
                 i++, column += WARP_SIZE) {
                sums[i] = fma(double{loaded[i]}, double{loaded[i]}, sums[i]);
                use(column, loaded[i]);
            }
        }
        double total = warp_sum_each<16, WARP_SIZE, 2>(sums);
#pragma unroll
        for (int offset = WARP_SIZE / 2; offset > 1; offset /= 2)
            total += __shfl_xor_sync(FULL_MASK, total, offset);
        return total;
    }
};

DEVICE_INLINE Vector query_of(const cg_part &part, uint32_t query)
{
    return {part.queries + query * part.query_ld, part.shape.dim,
            is_vectorisable(part.queries, part.query_ld, part.shape.dim)};
}

// The rows of a view or, with none, the caller's own. Those are all live, and their ids are their
// numbers.
struct Places {
    const cg_search &job;
    const cg_index_view *view;

    DEVICE_INLINE explicit Places(const cg_search &own_job)
        : job(own_job), view(job.scoring.view ? *job.scoring.view : nullptr)
    {
    }

    // A list of rows to score has no count on the device.
    DEVICE_INLINE uint32_t count() const
    {
        return job.selection.count ? cg_places_in(job.selection, job.slots) : cg_most_places(&job);
    }

    DEVICE_INLINE uint32_t live_count() const
    {
        return view && !job.selection.slots ? view->live_count : count();
    }

    // CG_NO_SLOT past the end. It need not be live.
    DEVICE_INLINE uint32_t slot(uint32_t place) const
    {
        return place < count() ? cg_slot_in(job.selection, place) : CG_NO_SLOT;
    }

    DEVICE_INLINE bool has_vector(const cg_part &part, uint32_t slot) const
    {
        return slot != CG_NO_SLOT && (!view || cg_is_live(view->spaces[part.space].present, slot));
    }

    DEVICE_INLINE const void *row(const cg_part &part, uint32_t slot) const
    {
        return cg_stored_row(view ? view->spaces[part.space].rows : job.callers_rows, &part.shape,
                             slot);
    }

    DEVICE_INLINE uint64_t id(uint32_t slot) const
    {
        return view ? view->ids[slot] : slot;
    }
};

// The caller's rows, where they cannot be loaded four values at a time.
struct LooseF32 : StoredF32 {
};

__host__ __device__ inline bool has_loose_rows(const cg_search &job)
{
    const cg_space_shape &shape = job.scoring.parts[0].shape;
    return !job.scoring.view &&
           !is_vectorisable(job.callers_rows, shape.row_bytes / sizeof(float), shape.dim);
}

// As with_storage().
template <typename Use>
DEVICE_INLINE auto with_rows(const cg_search &job, const cg_space_shape &shape, Use use)
{
    return has_loose_rows(job) ? use(LooseF32()) : with_storage(shape.storage, use);
}

template <typename Stored>
DEVICE_INLINE typename Stored::Four load_row(const void *row, uint32_t column, uint32_t length)
{
    if constexpr (std::is_same_v<Stored, LooseF32>)
        return load4<false>(static_cast<const float *>(row), column, length);
    else
        return load_stored<Stored>(row, column, length);
}

struct PairSums : RowSums<double> {
    // In another order than the one that defines them.
    double query_squares;
};

// A warp gets the sums that key_in_part() does, in the same order, with far fewer registers.
DEVICE_INLINE PairSums sum_pair(const cg_search &job, const cg_space_shape &shape, Vector query,
                                const void *row)
{
    PairSums sums = {};
    const auto add = [&](float4 asked, float4 stored) {
        add_four(sums, shape.metric == CG_L2, asked, stored);
        for (const double value : {asked.x, asked.y, asked.z, asked.w})
            sums.query_squares = fma(value, value, sums.query_squares);
    };
    with_rows(job, shape, [&](auto stored) {
#pragma unroll 1
        for (uint32_t first = 4 * lane_id(); first < shape.ld; first += 2 * LOAD_COLUMNS) {
            const uint32_t second = first + LOAD_COLUMNS;
            const auto early = load_row<decltype(stored)>(row, first, shape.ld);
            const auto late = load_row<decltype(stored)>(row, second, shape.ld);
            const float4 asked[] = {query.at(first), query.at(second)};
            add(asked[0], stored.widen(early));
            if (second < shape.ld)
                add(asked[1], stored.widen(late));
        }
    });
    double both[] = {sums.dot, sums.squares};
    const double total = warp_sum_each<2, WARP_SIZE, 16>(both);
    return {{__shfl_sync(FULL_MASK, total, 0), __shfl_sync(FULL_MASK, total, 16)},
            warp_reduce(sums.query_squares, Sum())};
}

// Tells the caller of a row of its own that an index would refuse.
DEVICE_INLINE void check_callers_row(const cg_search &job, uint32_t slot, double squares)
{
    const bool is_cosine = job.scoring.parts[0].shape.metric == CG_COSINE;
    if (!job.scoring.view && !(squares <= (is_cosine ? DBL_MAX : CG_LONGEST_SQUARED)))
        *job.bad_row = slot + 1;
}

// One thread counts these queries, of which each met every row.
DEVICE_INLINE void add_to_profile(const cg_search &job, cg_plan plan, uint64_t queries,
                                  uint64_t scored)
{
    if (!job.counters)
        return;
    atomicAdd(&job.counters->queries[plan], queries);
    atomicAdd(&job.counters->rows[CG_STAGE_SEARCHED], queries * Places(job).live_count());
    for (int stage = CG_STAGE_KEPT; stage <= CG_STAGE_IN_FLOAT64; stage++)
        atomicAdd(&job.counters->rows[stage], scored);
}

} // namespace cgrt

#endif
