// Each storage type's load and store on the GPU.
#ifndef CG_KERNELS_INDEX_CUDA_STORAGE_CUH
#define CG_KERNELS_INDEX_CUDA_STORAGE_CUH

#include "cuda/common.cuh"
#include "index/view.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace cgrt
{

// A type has a `Value`, which converts to and from float, to nearest and ties to even; and `Four`
// of them, as they are loaded.
struct StoredF32 {
    using Value = float;
    using Four = float4;
    static DEVICE_INLINE float4 widen(Four four)
    {
        return four;
    }
};

struct StoredF16 {
    using Value = __half;
    using Four = uint2;
    static DEVICE_INLINE float4 widen(Four four)
    {
        __half2 pairs[2];
        memcpy(pairs, &four, sizeof four);
        return {__low2float(pairs[0]), __high2float(pairs[0]), __low2float(pairs[1]),
                __high2float(pairs[1])};
    }
};

struct StoredBF16 {
    using Value = __nv_bfloat16;
    using Four = uint2;
    static DEVICE_INLINE float4 widen(Four four)
    {
        return {__uint_as_float(four.x << 16), __uint_as_float(four.x & 0xFFFF0000U),
                __uint_as_float(four.y << 16), __uint_as_float(four.y & 0xFFFF0000U)};
    }
};

// Calls use(StoredF32()) or its like, on the host or the device. Each type gets a copy of `use`, so
// wrap a whole loop only where a choice at each load would cost time.
#pragma nv_exec_check_disable
template <typename Use>
__host__ __device__ __forceinline__ auto with_storage(cg_storage storage, Use use)
{
#define CG_STORAGE_CASE(TYPE, ...)    \
    if (storage == CG_STORAGE_##TYPE) \
        return use(Stored##TYPE());
    CG_STORAGE_TABLE(CG_STORAGE_CASE)
#undef CG_STORAGE_CASE
    __builtin_unreachable();
}

// Zeros from `length` on.
template <typename Stored>
DEVICE_INLINE typename Stored::Four load_stored(const void *row, uint32_t column, uint32_t length)
{
    using Four = typename Stored::Four;
    return column < length ? static_cast<const Four *>(row)[column / 4] : Four{};
}

DEVICE_INLINE float4 stored_values(const cg_space_shape &shape, const void *row, uint32_t column)
{
    return with_storage(shape.storage, [&](auto stored) {
        return stored.widen(load_stored<decltype(stored)>(row, column, shape.ld));
    });
}

DEVICE_INLINE float load_value(cg_storage storage, const void *values, uint64_t index)
{
    return with_storage(storage, [&](auto stored) {
        return static_cast<float>(
            static_cast<const typename decltype(stored)::Value *>(values)[index]);
    });
}

DEVICE_INLINE void store_value(cg_storage storage, void *values, uint64_t index, float value)
{
    with_storage(storage, [&](auto stored) {
        using Value = typename decltype(stored)::Value;
        static_cast<Value *>(values)[index] = static_cast<Value>(value);
    });
}

} // namespace cgrt

#endif
