// The key of every query with every row, from one product in float64 on the tensor cores. Bound by
// those from about 32 queries on, and by memory below.
//
// The product sums in another order than the one that defines a key. Both sums are so close to the
// true one that they nearly always round to the same float. Where they might not, the key is left
// in doubt, and is summed again in the defining order if it turns out to matter.
#ifndef CG_KERNELS_INDEX_CUDA_ALL_KEYS_CUH
#define CG_KERNELS_INDEX_CUDA_ALL_KEYS_CUH

#include "index/cuda/float64_product.cuh"
#include "index/cuda/pairs.cuh"

namespace cgrt::all_keys
{

constexpr uint32_t WARPS = 4;
constexpr unsigned THREADS = WARPS * WARP_SIZE;
// A warp multiplies so many rows by as many queries, in groups of 8.
constexpr uint32_t TILE = 32;

struct Batch {
    // Its parts' queries are aligned to 16 bytes, and begin with the batch's first.
    cg_search job;
    uint32_t first_query;
    uint32_t queries;
    uint32_t groups;
    uint32_t group_parts;
    // [query][part]
    Length *lengths;
    // [query][group][pitch], by place.
    float *keys;
    uint32_t pitch;
    // For scores: from one query's list of slots to the next.
    uint64_t slots_ld;
    // 0, or the pieces that each part's columns are cut into, where there are too few tiles to fill
    // the device. Their sums are [part][piece][query][pitch], with the rows' squares as one more
    // query.
    uint32_t pieces;
    double *piece_sums;

    __host__ __device__ uint64_t piece_line(uint32_t part, uint32_t piece, uint32_t query) const
    {
        return ((uint64_t{part} * pieces + piece) * (queries + 1) + query) * pitch;
    }

    DEVICE_INLINE Length &length(uint32_t query, uint32_t part) const
    {
        return lengths[query * job.scoring.part_count + part];
    }

    DEVICE_INLINE float *line(uint32_t group, uint32_t query) const
    {
        return keys + (uint64_t{query} * groups + group) * pitch;
    }

    DEVICE_INLINE double weight(uint32_t part) const
    {
        return job.separately ? 1 : job.scoring.parts[part].weight;
    }

    // With the zeros that pad it.
    DEVICE_INLINE Vector vector(uint32_t query, uint32_t part) const
    {
        const cg_part &own = job.scoring.parts[part];
        return {own.queries + query * own.query_ld, DIV_CEIL(own.shape.dim, 4) * 4, true};
    }
};

// A key in doubt is a NaN whose payload is the top of a bound on it. That of no hit has none.
constexpr uint32_t QUIET_NAN = 0x7FC00000;
constexpr uint32_t DROPPED_BITS = 10;

DEVICE_INLINE float no_hit()
{
    return __uint_as_float(QUIET_NAN);
}

DEVICE_INLINE float in_doubt(float bound)
{
    return __uint_as_float(QUIET_NAN | ordered(fminf(bound, INFINITY)) >> DROPPED_BITS);
}

// Or 0 for a key that is not in doubt.
DEVICE_INLINE uint32_t doubt_of(float key)
{
    const uint32_t payload = __float_as_uint(key) - QUIET_NAN;
    return payload <= ordered(INFINITY) >> DROPPED_BITS ? payload : 0;
}

uint32_t choose_pieces(const cg_gpu &gpu, const Batch &batch);

// Fills in the keys, once the queries have their lengths.
cudaError_t launch_product(cg_launch on, const Batch &batch);

} // namespace cgrt::all_keys

#endif
