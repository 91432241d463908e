// Hopper's barriers, bulk copies and warpgroup matrix instructions. Only for sm_90a code.
#ifndef CG_KERNELS_CUDA_HOPPER_CUH
#define CG_KERNELS_CUDA_HOPPER_CUH

#include "cuda/common.cuh"

namespace cgrt
{

constexpr int WARPGROUP = 4 * WARP_SIZE;
// The 128-byte swizzle repeats every 8 lines, and tiles must start where it does.
constexpr uint32_t SWIZZLE_BYTES = 1024;

// The address of the dynamic shared memory, which must have SWIZZLE_BYTES to spare.
DEVICE_INLINE uint32_t aligned_shared_memory()
{
    extern __shared__ uint8_t shared_bytes[];
    uint32_t address =
        DIV_CEIL(static_cast<uint32_t>(__cvta_generic_to_shared(shared_bytes)), SWIZZLE_BYTES) *
        SWIZZLE_BYTES;
    // Knowing the alignment, the compiler would turn free address offsets into OR instructions.
    asm volatile("" : "+r"(address));
    return address;
}

// The shuffles tell the compiler that the whole warp agrees.
template <typename T> DEVICE_INLINE T uniform(T value)
{
    uint32_t words[sizeof value / sizeof(uint32_t)];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint32_t &word : words)
        word = __shfl_sync(FULL_MASK, word, 0);
    memcpy(&value, words, sizeof value);
    return value;
}

DEVICE_INLINE int uniform_warp_id()
{
    return uniform(warp_id());
}

DEVICE_INLINE void barrier_init(uint32_t barrier, uint32_t arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

DEVICE_INLINE void barrier_wait(uint32_t barrier, uint32_t parity)
{
    asm volatile("{\n"
                 ".reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Stages of shared memory that one thread fills by bulk copies and CONSUMER_WARPS warps drain.
// Each of those threads keeps its own position.
template <uint32_t STAGES, uint32_t CONSUMER_WARPS> struct Ring {
    static constexpr uint32_t BARRIER_BYTES = STAGES * 16;
    uint32_t barriers;
    uint32_t stage = 0;
    uint32_t parity = 0;

    DEVICE_INLINE uint32_t filled() const
    {
        return barriers + stage * 16;
    }

    DEVICE_INLINE uint32_t drained() const
    {
        return filled() + 8;
    }

    // One thread calls this, ahead of a block-wide barrier.
    DEVICE_INLINE void init() const
    {
        for (uint32_t i = 0; i < STAGES; i++) {
            barrier_init(barriers + i * 16, 1);
            barrier_init(barriers + i * 16 + 8, CONSUMER_WARPS);
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE_INLINE void advance()
    {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }

    DEVICE_INLINE void begin_fill(uint32_t bytes) const
    {
        barrier_wait(drained(), parity ^ 1);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(filled()),
                     "r"(bytes)
                     : "memory");
    }

    DEVICE_INLINE void wait_filled() const
    {
        barrier_wait(filled(), parity);
    }

    DEVICE_INLINE void release()
    {
        __syncwarp();
        if (lane_id() == 0)
            asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(drained()) : "memory");
        advance();
    }
};

// Even a cache_policy() that keeps everything slows the copies of tiles that many blocks read, so
// these two use one only for a `kept_share` below 1.

// compute-sanitizer takes each 2 MiB page of a pool for an allocation, so no copy spans two.
DEVICE_INLINE void copy_bytes(uint32_t destination, const void *source, uint32_t bytes,
                              uint32_t barrier, float kept_share = 1)
{
    constexpr uint32_t PAGE_BYTES = 2 << 20;
    for (uint64_t address = reinterpret_cast<uintptr_t>(source); bytes;) {
        const uint32_t piece =
            smaller(bytes, PAGE_BYTES - static_cast<uint32_t>(address % PAGE_BYTES));
        if (kept_share < 1)
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                         ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(destination),
                         "l"(address), "r"(piece), "r"(barrier), "l"(cache_policy(kept_share))
                         : "memory");
        else
            asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
                         "[%1], %2, [%3];" ::"r"(destination),
                         "l"(address), "r"(piece), "r"(barrier)
                         : "memory");
        destination += piece;
        address += piece;
        bytes -= piece;
    }
}

DEVICE_INLINE void copy_box(uint32_t destination, const CUtensorMap &map, uint32_t column,
                            uint32_t row, uint32_t barrier, float kept_share)
{
    if (kept_share < 1)
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(destination),
                     "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(cache_policy(kept_share))
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3}], [%4];" ::"r"(destination),
                     "l"(&map), "r"(column), "r"(row), "r"(barrier)
                     : "memory");
}

template <int REGISTERS> DEVICE_INLINE void give_up_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE_INLINE void claim_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Describes a swizzled tile with 128-byte lines whose groups of 8 are `group_bytes` apart.
DEVICE_INLINE uint64_t tile_descriptor(uint32_t address, uint32_t group_bytes)
{
    return (address & 0x3FFFF) >> 4 | uint64_t{1} << 16 | uint64_t{group_bytes >> 4} << 32 |
           uint64_t{1} << 62;
}

// Stops the compiler from moving a register's other uses across an asynchronous instruction.
template <int COUNT> DEVICE_INLINE void pin(float (&values)[COUNT])
{
#pragma unroll
    for (float &value : values)
        asm volatile("" : "+f"(value)::"memory");
}

template <int COUNT> DEVICE_INLINE void pin(uint32_t (&values)[COUNT])
{
#pragma unroll
    for (uint32_t &value : values)
        asm volatile("" : "+r"(value)::"memory");
}

DEVICE_INLINE void wgmma_begin()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE_INLINE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int STILL_RUNNING = 0> DEVICE_INLINE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory");
}

// clang-format off
#define SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SLOTS_32 SLOTS_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SLOTS_48 SLOTS_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define SLOTS_64 SLOTS_48 \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SLOTS_128 SLOTS_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71" \
    ", %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87" \
    ", %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103" \
    ", %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119" \
    ", %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_4(kind, d, i) kind(d[i]), kind(d[(i) + 1]), kind(d[(i) + 2]), kind(d[(i) + 3])
#define BIND_16_AT(kind, d, i) \
    BIND_4(kind, d, i), BIND_4(kind, d, (i) + 4), BIND_4(kind, d, (i) + 8), BIND_4(kind, d, (i) + 12)
#define BIND_16(kind, d) BIND_16_AT(kind, d, 0)
#define BIND_32(kind, d) BIND_16(kind, d), BIND_16_AT(kind, d, 16)
#define BIND_48(kind, d) BIND_32(kind, d), BIND_16_AT(kind, d, 32)
#define BIND_64(kind, d) BIND_48(kind, d), BIND_16_AT(kind, d, 48)
#define BIND_128(kind, d) BIND_64(kind, d), \
    BIND_16_AT(kind, d, 64), BIND_16_AT(kind, d, 80), BIND_16_AT(kind, d, 96), BIND_16_AT(kind, d, 112)

// d = a b, or d += a b: 64 rows by 16 of fp16 from registers, times a tile in shared memory.
#define DEFINE_WGMMA_F16(width, count, operands, add_slot)                                    \
    DEVICE_INLINE void wgmma_f16(float (&d)[count], const uint32_t *a, uint64_t b, bool add)  \
    {                                                                                         \
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add_slot ", 0;\n"                \
                     "wgmma.mma_async.sync.aligned.m64n" #width "k16.f32.f16.f16 "            \
                     "{" SLOTS_##count "}, " operands ", add, 1, 1, 0;\n}"                    \
                     : BIND_##count("+f", d)                                                  \
                     : BIND_4("r", a, 0), "l"(b), "r"(static_cast<uint32_t>(add)));           \
    }
DEFINE_WGMMA_F16(32, 16, "{%16, %17, %18, %19}, %20", "%21")
DEFINE_WGMMA_F16(64, 32, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_WGMMA_F16(96, 48, "{%48, %49, %50, %51}, %52", "%53")
DEFINE_WGMMA_F16(128, 64, "{%64, %65, %66, %67}, %68", "%69")

// The same for 64 rows by 32 of int8, with both tiles in shared memory. The sums are int32.
#define DEFINE_WGMMA_S8(width, count, operands, add_slot)                                     \
    DEVICE_INLINE void wgmma_s8(uint32_t (&d)[count], uint64_t a, uint64_t b, bool add)       \
    {                                                                                         \
        asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " add_slot ", 0;\n"                \
                     "wgmma.mma_async.sync.aligned.m64n" #width "k32.s32.s8.s8 "              \
                     "{" SLOTS_##count "}, " operands ", add;\n}"                             \
                     : BIND_##count("+r", d)                                                  \
                     : "l"(a), "l"(b), "r"(static_cast<uint32_t>(add)));                      \
    }
DEFINE_WGMMA_S8(64, 32, "%32, %33", "%34")
DEFINE_WGMMA_S8(128, 64, "%64, %65", "%66")
DEFINE_WGMMA_S8(256, 128, "%128, %129", "%130")
// clang-format on

} // namespace cgrt

#endif
