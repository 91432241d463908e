// A second look at a candidate's code, with both digits of the query's. It gives an interval.
#ifndef CG_KERNELS_INDEX_CUDA_REFINE_CUH
#define CG_KERNELS_INDEX_CUDA_REFINE_CUH

#include "index/cuda/code.cuh"

namespace cgrt
{

// Rounding keeps order, so the ends of an interval in float64 still hold a key once all are fp32.
struct Interval {
    float lower;
    float upper;
};

// The least key that a row with this upper bound can have, in one part.
DEVICE_INLINE double key_below(const cg_part_state &part, cg_constant constant, float bound,
                               cg_row_terms row, float row_error, cg_query_terms query)
{
    const cg_space_shape &shape = part.part.shape;
    return (bound > FLT_MAX ? FLT_MAX : bound) + constant.value - constant.slack -
           cg_bound_width(shape.metric, row, row_error, query, sum_error_for(shape.dim));
}

// The parts are read one after the other, so for a few rows all their codes are sent for first.
DEVICE_INLINE void prefetch_later_parts(const Task &task, uint32_t asking, uint32_t slot)
{
#pragma unroll 1
    for (uint32_t i = 1; i < task.batch.group_parts && __popc(asking) <= 8; i++) {
        const cg_part_state &part = task.part(i);
        if (part.part.given_keys)
            continue;
        prefetch(terms_of(part) + slot);
#pragma unroll 1
        for (uint32_t lanes = asking; lanes;)
            prefetch_code(source_of(part), __shfl_sync(FULL_MASK, slot, take_lowest(lanes)));
    }
}

// Each lane that asks gets the interval of its own slot. Both ends are NaN for the others, and for
// a row that is no hit.
DEVICE_INLINE Interval refine(const Task &task, bool asks, uint32_t slot)
{
    const uint32_t asking = __ballot_sync(FULL_MASK, asks);
    if (!asking)
        return {NAN, NAN};
    // The others repeat a row, so that every lane has one.
    slot = __shfl_sync(FULL_MASK, slot, asks ? lane_id() : __ffs(static_cast<int>(asking)) - 1);
    prefetch_later_parts(task, asking, slot);
    double lower = 0;
    double upper = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < task.batch.group_parts; i++) {
        const cg_part_state &part = task.part(i);
        const double weight = part.part.weight;
        if (part.part.given_keys) {
            const double key = weight * task.given_key(part.part, slot);
            lower += key - fabs(key) * CG_ALLOWANCE;
            upper += key + fabs(key) * CG_ALLOWANCE;
        } else if (weight > 0) {
            const cg_coded_query &coded = task.coded(i);
            const cg_row_terms row = row_terms(part, slot);
            const float dot = refined_dot(source_of(part), asking, slot,
                                          reinterpret_cast<const uint4 *>(task.batch.digits) +
                                              query_column(task.batch, part, task.query) / 8);
            const float error = cg_row_error(row, CG_LOW_PLANE);
            const float bound =
                cg_upper_bound(dot, row, error, coded.refined_terms) + centre_term(task, part, row);
            lower +=
                weight * (key_below(part, coded.constant, bound, row, error, coded.refined_terms) -
                          2.0 * coded.centre_slack);
            upper += weight * (bound + coded.constant.value + coded.constant.slack);
        }
    }
    return asks ? Interval{static_cast<float>(lower), static_cast<float>(upper)}
                : Interval{NAN, NAN};
}

} // namespace cgrt

#endif
