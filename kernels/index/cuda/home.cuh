// A query that lies in a tight cluster is coded from that cluster's centre, its home. Its code's
// errors then shrink with its distance from there, as the rows' do. The rows of all other centres
// are left out, on the guess that they are too far away, which is checked like any other guess.
// docs/bound.md has the proof.
#ifndef CG_KERNELS_INDEX_CUDA_HOME_CUH
#define CG_KERNELS_INDEX_CUDA_HOME_CUH

#include "index/cuda/block.cuh"
#include "index/cuda/code.cuh"

namespace cgrt
{

// Only these metrics follow from the distance between two vectors.
DEVICE_INLINE bool may_have_home(const cg_batch &batch, const cg_part_state &part)
{
    return batch.finds_homes && cg_has_centres(&part.view.codes) &&
           part.part.shape.metric != CG_DOT;
}

DEVICE_INLINE double key_at_distance(uint32_t metric, double squared)
{
    return metric == CG_L2 ? -squared : 1 - squared / 2;
}

struct Home {
    // As cg_row_centre numbers them; 0 for none.
    uint32_t centre = 0;
    // How far its rows typically are from it.
    float radius = 0;

    Home() = default;

    // The whole block looks, for a query whose share of the mean is 1.
    DEVICE_INLINE Home(const Task &task, const cg_part_state &part, const cg_coded_query &coded)
    {
        const cg_space_shape &shape = part.part.shape;
        const cg_codes &codes = part.view.codes;
        const double squares =
            fmax(shape.metric == CG_L2
                     ? -coded.constant.value
                     : 1 - 2 * coded.constant.value + coded.mean_length * coded.mean_length,
                 0.0);
        const uint32_t own = threadIdx.x;
        double squared = own ? INFINITY : squares;
        if (own && own <= codes.basis_rows)
            squared = squares + codes.basis->centre_squares[own - 1] -
                      2.0 * product_with(task.batch, part, task.query, own - 1);
        const float distance = static_cast<float>(sqrt(fmax(squared, 0.0)));
        const auto least = [](uint64_t a, uint64_t b) { return smaller(a, b); };
        const uint64_t place = uint64_t{ordered(distance)} << 32 | own;
        const uint64_t nearest = block_reduce(place, least, UINT64_MAX);
        const uint64_t next =
            block_reduce(place == nearest ? UINT64_MAX : place, least, UINT64_MAX);
        const auto number = static_cast<uint32_t>(nearest);
        if (!number || coded.squares == 0)
            return;
        // For the rounding of both distances, and of those that chose each row's centre.
        const double blur =
            5 * sqrt(cg_basis_product_error(shape.dim)) * (sqrt(squares) + codes.basis->extent) +
            0x1p-40;
        const double from_home = unordered(nearest >> 32);
        const double from_others = (unordered(next >> 32) - from_home - blur) / 2;
        const double typical = codes.basis->centre_radii[number - 1];
        if (!(from_others > 1.1 * sqrt(from_home * from_home + typical * typical)))
            return;
        centre = number;
        radius = static_cast<float>(typical);
        const double key =
            key_at_distance(shape.metric, from_others * from_others * (1 - 0x1p-10)) +
            (shape.metric == CG_L2 ? 0 : 4 * sum_error_for(shape.dim));
        if (threadIdx.x == 0)
            task.state().guessed_key =
                nextafterf(static_cast<float>(key * part.part.weight), INFINITY);
    }

    // What the code stands for, in place of the centred query.
    DEVICE_INLINE float4 rest_of(float4 centred, const cg_part_state &part, uint32_t column) const
    {
        const float *vector =
            cg_basis_vector(part.view.codes.basis, part.part.shape.dim, centre - 1);
        return multiply_add(reinterpret_cast<const float4 *>(vector)[column / 4], -1, centred);
    }

    // The same for the query's measures. Taking the centre off has rounded it twice.
    static DEVICE_INLINE cg_query_measures measures_of(cg_query_measures query)
    {
        cg_measures &code = query.code;
        const double rounding = code.length * 0x1p-22;
        code.length = code.reach + rounding;
        code.fine_error += rounding;
        code.coarse_error += rounding;
        query.share = 0;
        return query;
    }

    // Minus a row's squared distance from home is below its tangent at the radius. This much of the
    // row's reach stands for that, which was rounded up to eight bits.
    DEVICE_INLINE float slope(uint32_t metric) const
    {
        return (metric == CG_L2 ? 2 : 1) * radius * (1 - 0x1.1p-7F);
    }

    // What the bounds of its rows add. `code` is as it was measured.
    DEVICE_INLINE float term(const cg_part_state &part, const cg_coded_query &coded,
                             const cg_measures &code) const
    {
        const double from_home = fmax(
            code.reach * (1 - code.sum_error - CG_ROTATION_ERROR) - code.length * 0x1p-22, 0.0);
        const double tangent =
            radius * (radius + 8 * CG_ROTATION_ERROR * part.view.codes.basis->extent);
        const double added =
            key_at_distance(part.part.shape.metric, from_home * from_home - tangent) -
            coded.constant.value;
        // The terms of a bound in one space are rounded less than 16 times.
        return static_cast<float>(added + fabs(added) * 0x1p-20 + CG_TURNING_UNDERFLOW);
    }
};

} // namespace cgrt

#endif
