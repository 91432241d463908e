// The mean that a space's vectors are centred on, before any code stands for them.
#ifndef CG_KERNELS_INDEX_CUDA_CENTRING_CUH
#define CG_KERNELS_INDEX_CUDA_CENTRING_CUH

#include "index/cuda/launch.h"
#include "index/cuda/storage.cuh"

namespace cgrt
{

// A row at unit length is row x power_of_two x rest; one float could not hold their product.
struct __attribute__((aligned(8))) UnitFactor {
    float power_of_two;
    float rest;
};

DEVICE_INLINE float4 centred(float4 row, UnitFactor unit, float4 mean)
{
    return multiply_add(row * unit.power_of_two, unit.rest, mean * -1.0F);
}

// A codebook starts with the mean, padded with zeros to whole blocks.
DEVICE_INLINE float4 mean_at(const void *codebook, uint32_t column)
{
    return static_cast<const float4 *>(codebook)[column / 4];
}

DEVICE_INLINE double sum_error_for(uint32_t dim)
{
    return cg_sum_error(cg_code_blocks(dim) + 16);
}

} // namespace cgrt

#endif
