// What the GPU's kernels ask of a code. Each row of CG_CODE_TABLE is a type with these:
//
//     layout(shape), train(on, job)            on the host
//     encode_row(dim, codes, slot, rest_at)    writes its own columns, and gives the measures
//     encode_query(dim, codebook, rest_at, emit)
//     source(codes, blocks)                    says where a scan finds its values
//
// A whole block encodes. `rest_at(column)` gives four centred values. `emit(column, values, exact)`
// stores four of the code's, and replaces each unrounded one by that of a second code, whose error
// is measured as `coarse_error`.
//
// All codes are read through a CodeSource, so one scan can sum spaces whose codes differ: by a
// CodeCursor and LoadedCodes in a scan, by dot_added_by in a search of one launch, and by
// refined_dot and prefetch_code for single rows.
#ifndef CG_KERNELS_INDEX_CUDA_CODE_CUH
#define CG_KERNELS_INDEX_CUDA_CODE_CUH

#include "index/cuda/rotated.cuh"

namespace cgrt
{

// Calls use(RotatedCode()) or its like, on the host or the device.
#pragma nv_exec_check_disable
template <typename Use> __host__ __device__ __forceinline__ auto with_code(cg_code code, Use use)
{
#define CG_CODE_CASE(CODE, Name, ...) \
    if (code == CG_CODE_##CODE)       \
        return use(Name##Code());
    CG_CODE_TABLE(CG_CODE_CASE)
#undef CG_CODE_CASE
    __builtin_unreachable();
}

// A part whose keys are given has no blocks.
DEVICE_INLINE CodeSource source_of(const cg_part_state &part)
{
    const uint32_t blocks = part.part.given_keys ? 0 : cg_code_blocks(part.part.shape.dim);
    return with_code(part.view.codes.code,
                     [&](auto code) { return code.source(part.view.codes, blocks); });
}

DEVICE_INLINE const cg_row_terms *terms_of(const cg_part_state &part)
{
    return static_cast<const cg_row_terms *>(part.view.codes.columns[CG_TERMS_COLUMN]);
}

DEVICE_INLINE cg_row_terms row_terms(const cg_part_state &part, uint32_t slot)
{
    return terms_of(part)[slot];
}

} // namespace cgrt

#endif
