// Hopper's matrix instructions for a scan of codes, with the rows in registers. Only for sm_90a
// code.
#ifndef CG_KERNELS_INDEX_CUDA_WGMMA_CUH
#define CG_KERNELS_INDEX_CUDA_WGMMA_CUH

#include "cuda/hopper.cuh"

namespace cgrt
{

// clang-format off
// d += a b: 64 rows by 32 of int8, times a tile in shared memory. The sums are int32.
#define DEFINE_WGMMA_CODES(width, count, operands)                                            \
    DEVICE_INLINE void wgmma_codes(uint32_t (&d)[count], const uint32_t *a, uint64_t b)       \
    {                                                                                         \
        asm volatile("{\n.reg .pred add;\nsetp.eq.b32 add, 0, 0;\n"                           \
                     "wgmma.mma_async.sync.aligned.m64n" #width "k32.s32.s8.s8 "              \
                     "{" SLOTS_##count "}, " operands ", add;\n}"                             \
                     : BIND_##count("+r", d)                                                  \
                     : BIND_4("r", a, 0), "l"(b));                                            \
    }
DEFINE_WGMMA_CODES(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_WGMMA_CODES(128, 64, "{%64, %65, %66, %67}, %68")
DEFINE_WGMMA_CODES(256, 128, "{%128, %129, %130, %131}, %132")

// d = a b: 64 rows by 8 of tf32, times a tile in shared memory. The sums are fp32.
#define DEFINE_WGMMA_STARTS(width, count, operands)                                           \
    DEVICE_INLINE void wgmma_starts(float (&d)[count], const uint32_t *a, uint64_t b)         \
    {                                                                                         \
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, 0, 0;\n"                           \
                     "wgmma.mma_async.sync.aligned.m64n" #width "k8.f32.tf32.tf32 "           \
                     "{" SLOTS_##count "}, " operands ", add, 1, 1;\n}"                       \
                     : BIND_##count("=f", d)                                                  \
                     : BIND_4("r", a, 0), "l"(b));                                            \
    }
DEFINE_WGMMA_STARTS(128, 64, "{%64, %65, %66, %67}, %68")
DEFINE_WGMMA_STARTS(256, 128, "{%128, %129, %130, %131}, %132")
// clang-format on

} // namespace cgrt

#endif
