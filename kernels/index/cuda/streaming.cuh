// Loads of what a scan reads once. They leave the L1 cache to the queries.
#ifndef CG_KERNELS_INDEX_CUDA_STREAMING_CUH
#define CG_KERNELS_INDEX_CUDA_STREAMING_CUH

#include "cuda/common.cuh"

namespace cgrt
{

DEVICE_INLINE void stream(uint4 &words, const void *address)
{
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(address));
}

// Without `wanted` the registers keep their values, and no branch or copy waits for a load.
DEVICE_INLINE void stream_if(bool wanted, uint4 &words, const void *address)
{
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n"
                 "@wanted ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
                 : "l"(address), "r"(static_cast<uint32_t>(wanted)));
}

// The same under a cache_policy().
DEVICE_INLINE void stream_if(bool wanted, uint4 &words, const void *address, uint64_t policy)
{
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n"
        "@wanted ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %6;\n}"
        : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
        : "l"(address), "r"(static_cast<uint32_t>(wanted)), "l"(policy));
}

// The copy is made here, so that the registers are free for the next load.
DEVICE_INLINE uint4 moved_aside(uint4 words)
{
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
    return words;
}

DEVICE_INLINE void prefetch(const void *address)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

DEVICE_INLINE void prefetch_near(const void *address)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Keeps the compiler from holding what one stretch of code loaded for the next.
DEVICE_INLINE void forget_loads()
{
    asm volatile("" ::: "memory");
}

// A row's next values are fetched into the L2 cache with these.
DEVICE_INLINE void stream(float4 &values, const void *address)
{
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
                 : "l"(address));
}

DEVICE_INLINE void stream(uint2 &words, const void *address)
{
    asm volatile("ld.global.L1::no_allocate.L2::256B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "l"(address));
}

} // namespace cgrt

#endif
