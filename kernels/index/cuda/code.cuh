// Where a part's codes and terms are, for the GPU's kernels.
#ifndef CG_KERNELS_INDEX_CUDA_CODE_CUH
#define CG_KERNELS_INDEX_CUDA_CODE_CUH

#include "index/cuda/planes.cuh"
#include "index/cuda/task.cuh"

namespace cgrt
{

// A part whose keys are given has no blocks.
DEVICE_INLINE CodeSource source_of(const cg_part_state &part)
{
    const cg_codes &codes = part.view.codes;
    return {static_cast<const uint8_t *>(codes.columns[CG_HIGH_PLANE]),
            static_cast<const uint8_t *>(codes.columns[CG_LOW_PLANE]),
            part.part.given_keys ? 0 : cg_code_blocks(part.part.shape.dim), part.lead_weight};
}

// One thread fills in what a part's state keeps of its basis.
DEVICE_INLINE void read_ladder(cg_part_state &part, uint32_t queries)
{
    const cg_codes &codes = part.view.codes;
    const uint32_t dim = part.part.given_keys ? 0 : part.part.shape.dim;
    part.lead_weight = cg_lead_weight(&codes);
#pragma unroll
    for (uint32_t level = 0; level < CG_LEVELS; level++) {
        const cg_rung rung = cg_rung_at(&codes, dim, level);
        const auto whole = static_cast<uint16_t>(
            cg_has_axes(&codes) ? DIV_CEIL(cg_code_blocks(dim) * (level + 1), CG_LEVELS)
                                : rung.high);
        part.rungs[level] = cg_reads_whole_blocks(queries) ? cg_rung{whole, whole} : rung;
    }
}

DEVICE_INLINE uint32_t half_blocks_of(cg_rung rung)
{
    return rung.high + rung.low;
}

DEVICE_INLINE const cg_row_terms *terms_of(const cg_part_state &part)
{
    return static_cast<const cg_row_terms *>(part.view.codes.columns[CG_TERMS_COLUMN]);
}

DEVICE_INLINE cg_row_terms row_terms(const cg_part_state &part, uint32_t slot)
{
    return terms_of(part)[slot];
}

// The queries' products with the part's basis. They are [query][column] for axes. For centres they
// are [centre][query], and once a query is encoded, what its bounds add for a row of that centre.
DEVICE_INLINE float *products_of(const cg_batch &batch, const cg_part_state &part)
{
    return batch.products + uint64_t{part.first_product} * batch.padded_queries;
}

// Where a query's product with a vector of the basis goes.
DEVICE_INLINE float &product_with(const cg_batch &batch, const cg_part_state &part, uint32_t query,
                                  uint32_t vector)
{
    return products_of(
        batch,
        part)[cg_has_axes(&part.view.codes) ? query * cg_code_length(part.part.shape.dim) + vector
                                            : (vector + 1) * batch.padded_queries + query];
}

DEVICE_INLINE float &centre_term(const Task &task, const cg_part_state &part, uint32_t centre)
{
    return products_of(task.batch, part)[centre * task.batch.padded_queries + task.query];
}

DEVICE_INLINE float centre_term(const Task &task, const cg_part_state &part, cg_row_terms row)
{
    return cg_has_centres(&part.view.codes) ? centre_term(task, part, cg_row_centre(row)) : 0;
}

} // namespace cgrt

#endif
