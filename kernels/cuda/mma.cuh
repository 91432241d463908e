// The asynchronous copies and warp-wide matrix instructions that every GPU from sm_80 on has.
//
// In a fragment, lane 4 g + t holds rows g and g + 8 of `a`, row g of `b`, and rows g and g + 8 by
// columns 2 t and 2 t + 1 of the result. A step covers 32 bytes of each row: a[0], a[1] and b[0]
// are word t of its first 16 bytes, and a[2], a[3] and b[1] of its second.
#ifndef CG_KERNELS_CUDA_MMA_CUH
#define CG_KERNELS_CUDA_MMA_CUH

#include "cuda/common.cuh"

namespace cgrt
{

constexpr uint32_t ASYNC_COPY_BYTES = 16;

// The address of the dynamic shared memory.
DEVICE_INLINE uint32_t shared_memory_address()
{
    extern __shared__ uint4 shared_vectors[];
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared_vectors));
}

// Starts to copy 16 aligned bytes to shared memory.
DEVICE_INLINE void copy_async(uint32_t destination, const void *source)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source)
                 : "memory");
}

// The same, reading only the first `bytes` and filling the rest with zeros.
DEVICE_INLINE void copy_async(uint32_t destination, const void *source, uint32_t bytes)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source),
                 "r"(bytes)
                 : "memory");
}

// Closes a group of copies.
DEVICE_INLINE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this thread's groups of copies, except the newest STILL_RUNNING.
template <int STILL_RUNNING = 0> DEVICE_INLINE void wait_for_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_RUNNING) : "memory");
}

// Loads four blocks of 8 rows by 16 bytes. Lane 8 i + r gives the address of block i's row r.
DEVICE_INLINE void load_matrices(uint32_t *words, uint32_t address)
{
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
}

// sums += a b, in fp16 with fp32 sums.
DEVICE_INLINE void mma_f16(float (&sums)[4], const uint32_t *a, const uint32_t *b)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same with fp16 sums, two to a word. A GeForce runs this twice as fast.
DEVICE_INLINE void mma_f16(uint32_t (&sums)[2], const uint32_t *a, const uint32_t *b)
{
    asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, "
        "{%0, %1};"
        : "+r"(sums[0]), "+r"(sums[1])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The same in tf32, which is fp32 less its lowest 13 bits, with fp32 sums.
DEVICE_INLINE void mma_tf32(float (&sums)[4], const uint32_t *a, const uint32_t *b)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// The nearest, for a finite value.
DEVICE_INLINE uint32_t as_tf32(float value)
{
    return (cg_float_bits(value) + 0x1000U) & ~0x1FFFU;
}

// sums += a b, in int8 with int32 sums. A GeForce runs this four times as fast for each value.
DEVICE_INLINE void mma_s8(int32_t (&sums)[4], const uint32_t *a, const uint32_t *b)
{
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

} // namespace cgrt

#endif
