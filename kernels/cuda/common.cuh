// Sizes, loads, reductions and launching, for all CUDA kernels.
#ifndef CG_KERNELS_CUDA_COMMON_CUH
#define CG_KERNELS_CUDA_COMMON_CUH

#include "cuda/launch.h"
#include "numerics.h"

#include <atomic>

#define DIV_CEIL(value, divisor) (((value) + (divisor)-1) / (divisor))
#define DEVICE_INLINE __device__ __forceinline__

namespace cgrt
{

constexpr int WARP_SIZE = 32;
constexpr unsigned FULL_MASK = 0xFFFFFFFFU;
constexpr int MAX_WARPS = 32;
constexpr int MAX_DEVICES = 64;
constexpr uint64_t MAX_GRID_Y = 65535;
// As __CUDA_ARCH__, or 0 for the host. Launch bounds that fill one GPU's SM make another's spill.
#ifdef __CUDA_ARCH__
constexpr int COMPILED_ARCH = __CUDA_ARCH__;
#else
constexpr int COMPILED_ARCH = 0;
#endif
constexpr bool COMPILING_FOR_HOPPER = COMPILED_ARCH == 900;
// GeForce's limit, which kernels that run on every GPU keep to.
constexpr size_t PORTABLE_SHARED_BYTES = size_t{99} * 1024;

template <typename T> __host__ __device__ constexpr T smaller(T a, T b)
{
    return a < b ? a : b;
}

template <typename T> __host__ __device__ constexpr T larger(T a, T b)
{
    return a > b ? a : b;
}

DEVICE_INLINE int lane_id()
{
    return static_cast<int>(threadIdx.x % WARP_SIZE);
}

DEVICE_INLINE int warp_id()
{
    return static_cast<int>(threadIdx.x / WARP_SIZE);
}

// Hides where a value came from, so that what follows from it is computed here, not kept in
// registers from earlier.
DEVICE_INLINE uint32_t opaque(uint32_t value)
{
    asm volatile("" : "+r"(value));
    return value;
}

// Every kernel calls this before it touches global memory: its launch overlaps the end of the
// kernel before it, which hides about 2 us a launch.
DEVICE_INLINE void wait_for_previous_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Reading a stored operand that is larger than the L2 cache evicts each line before the next pass
// comes back to it. So only a share that fits is cached as usual, and the rest goes first. The
// cache is two halves that may each hold a line, which leaves room for about 40% of its size.
inline float kept_share(const cg_gpu &gpu, uint64_t rows, uint64_t depth)
{
    const uint64_t bytes = rows * depth * sizeof(float);
    return smaller(0.4F * static_cast<float>(gpu.l2_bytes) / static_cast<float>(bytes), 1.0F);
}

// The share goes by address, so it is the same lines in every kernel.
DEVICE_INLINE uint64_t cache_policy(float kept_share)
{
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.L2::evict_first.b64 %0, %1;"
        : "=l"(policy)
        : "f"(kept_share));
    return policy;
}

struct Sum {
    template <typename T> DEVICE_INLINE T operator()(T a, T b) const
    {
        return a + b;
    }
};

// Adds `term` to `total`, and leaves in it what the rounding lost.
DEVICE_INLINE void add_exactly(float &total, float &term)
{
    const float next = total + term;
    term = fabsf(next) <= FLT_MAX ? term - (next - total) : 0;
    total = next;
}

DEVICE_INLINE void add_exactly(float4 &total, float4 &term)
{
    add_exactly(total.x, term.x);
    add_exactly(total.y, term.y);
    add_exactly(total.z, term.z);
    add_exactly(total.w, term.w);
}

// A sum whose error does not grow with its length. It stands in for float64, which a GeForce runs
// at 1/64 of the speed.
struct CompensatedSum {
    float total = 0;
    float excess = 0;

    DEVICE_INLINE void add_product(float a, float b)
    {
        const float term = fmaf(a, b, -excess);
        const float next = total + term;
        excess = next - total - term;
        total = next;
    }

    // The same for a term that may be infinite.
    DEVICE_INLINE void add(float value)
    {
        float term = value - excess;
        add_exactly(total, term);
        excess = -term;
    }
};

struct Max {
    DEVICE_INLINE float operator()(float a, float b) const
    {
        return fmaxf(a, b);
    }
};

// Every lane of each aligned group of LANES gets the group's result.
template <int LANES = WARP_SIZE, typename T, typename Op>
DEVICE_INLINE T warp_reduce(T value, Op op)
{
#pragma unroll
    for (int offset = LANES / 2; offset > 0; offset /= 2)
        value = op(value, __shfl_xor_sync(FULL_MASK, value, offset));
    return value;
}

// Every thread gets the result. The block has a whole number of warps.
template <typename T, typename Op> DEVICE_INLINE T block_reduce(T value, Op op, T identity)
{
    __shared__ T of_warp[MAX_WARPS];
    value = warp_reduce(value, op);
    __syncthreads();
    if (lane_id() == 0)
        of_warp[warp_id()] = value;
    __syncthreads();
    return warp_reduce(
        lane_id() < static_cast<int>(blockDim.x / WARP_SIZE) ? of_warp[lane_id()] : identity, op);
}

// Sums COUNT values over each group of LANES in about COUNT shuffles, and gives each lane the total
// of values[lane / STRIDE % COUNT]. Every total is added in the same order. All are powers of two.
template <int COUNT, int LANES = WARP_SIZE, int STRIDE = 1, typename T>
DEVICE_INLINE T warp_sum_each(T (&values)[COUNT])
{
#pragma unroll
    for (int half = COUNT / 2; half > 0; half /= 2) {
        const bool upper = lane_id() & half * STRIDE;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) {
            if (i < half) {
                const T kept = upper ? values[i + half] : values[i];
                const T sent = upper ? values[i] : values[i + half];
                values[i] = kept + __shfl_xor_sync(FULL_MASK, sent, half * STRIDE);
            }
        }
    }
    values[0] = warp_reduce<STRIDE>(values[0], Sum());
#pragma unroll
    for (int offset = COUNT * STRIDE; offset < LANES; offset *= 2)
        values[0] += __shfl_xor_sync(FULL_MASK, values[0], offset);
    return values[0];
}

// Whether rows can be moved as whole float4s.
__host__ __device__ inline bool is_vectorisable(const void *data, uint64_t ld, uint64_t length)
{
    return reinterpret_cast<uintptr_t>(data) % sizeof(float4) == 0 && ld % 4 == 0 &&
           length % 4 == 0;
}

// row[at] to row[at + 3], with zeros from `length` on. ONCE keeps the data out of the L1 cache.
template <bool VECTOR, bool ONCE = false>
DEVICE_INLINE float4 load4(const float *row, uint32_t at, uint32_t length)
{
    float4 value = {0, 0, 0, 0};
    if (!VECTOR) {
        value.x = at < length ? row[at] : 0;
        value.y = at + 1 < length ? row[at + 1] : 0;
        value.z = at + 2 < length ? row[at + 2] : 0;
        value.w = at + 3 < length ? row[at + 3] : 0;
    } else if (at < length && ONCE) {
        asm volatile("ld.global.L1::no_allocate.v4.f32 {%0, %1, %2, %3}, [%4];"
                     : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                     : "l"(row + at));
    } else if (at < length) {
        value = *reinterpret_cast<const float4 *>(row + at);
    }
    return value;
}

// The same with ONCE, under a cache_policy().
template <bool VECTOR>
DEVICE_INLINE float4 stream4(const float *row, uint32_t at, uint32_t length, uint64_t policy)
{
    if (!VECTOR)
        return load4<false>(row, at, length);
    float4 value = {0, 0, 0, 0};
    if (at < length)
        asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                     : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
                     : "l"(row + at), "l"(policy));
    return value;
}

DEVICE_INLINE float4 load4(const float *row, uint32_t at, uint32_t length, bool vector)
{
    return vector ? load4<true>(row, at, length) : load4<false>(row, at, length);
}

DEVICE_INLINE void store4(float *row, uint32_t at, uint32_t length, bool vector, float4 value)
{
    if (vector && at < length) {
        *reinterpret_cast<float4 *>(row + at) = value;
        return;
    }
    const float each[] = {value.x, value.y, value.z, value.w};
#pragma unroll
    for (uint32_t i = 0; i < 4; i++)
        if (at + i < length)
            row[at + i] = each[i];
}

DEVICE_INLINE float2 load_shared_pair(uint32_t address)
{
    float2 pair;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                 : "=f"(pair.x), "=f"(pair.y)
                 : "r"(address)
                 : "memory");
    return pair;
}

DEVICE_INLINE float4 operator+(float4 a, float4 b)
{
    return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

DEVICE_INLINE float4 operator*(float4 a, float factor)
{
    return {a.x * factor, a.y * factor, a.z * factor, a.w * factor};
}

DEVICE_INLINE float4 multiply_add(float4 a, float factor, float4 sum)
{
    return {fmaf(a.x, factor, sum.x), fmaf(a.y, factor, sum.y), fmaf(a.z, factor, sum.z),
            fmaf(a.w, factor, sum.w)};
}

DEVICE_INLINE float dot_add(float4 a, float4 b, float sum)
{
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE_INLINE float largest_of(float4 value, float largest)
{
    return fmaxf(
        fmaxf(fmaxf(fabsf(value.x), fabsf(value.y)), fmaxf(fabsf(value.z), fabsf(value.w))),
        largest);
}

// For a kernel that strides over rows by blockIdx.y and covers columns by blockIdx.x.
inline dim3 grid_over(uint64_t rows, uint64_t columns, uint64_t columns_per_block)
{
    return {static_cast<unsigned>(DIV_CEIL(columns, columns_per_block)),
            static_cast<unsigned>(smaller(rows, MAX_GRID_Y))};
}

// Lets a kernel have so much dynamic shared memory. Asking costs as much as a launch, so each
// device is asked once.
template <auto KERNEL> cudaError_t allow_shared_bytes(const cg_gpu &gpu, size_t bytes)
{
    static std::atomic<size_t> allowed[MAX_DEVICES];
    const bool remembered = gpu.ordinal < MAX_DEVICES;
    if (bytes > gpu.shared_per_block)
        return cudaErrorLaunchOutOfResources;
    if (bytes == 0 || (remembered && bytes <= allowed[gpu.ordinal]))
        return cudaSuccess;
    const cudaError_t status = cudaFuncSetAttribute(
        KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes));
    if (status == cudaSuccess && remembered)
        allowed[gpu.ordinal] = bytes;
    return status;
}

// For a kernel whose dynamic shared memory varies from launch to launch, up to MOST_BYTES.
template <auto KERNEL, size_t MOST_BYTES, typename... Arguments>
cudaError_t launch_sized(cg_launch on, dim3 grid, unsigned threads, size_t shared_bytes,
                         const Arguments &...arguments)
{
    const cudaError_t status = allow_shared_bytes<KERNEL>(
        *on.gpu, larger(smaller(MOST_BYTES, on.gpu->shared_per_block), shared_bytes));
    if (status != cudaSuccess)
        return status;
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {grid,         dim3(threads),
                                       shared_bytes, on.stream,
                                       &overlap,     on.gpu->overlaps_launches ? 1U : 0U};
    return cudaLaunchKernelEx(&config, KERNEL, arguments...);
}

// Blocks::SPREAD keeps a small grid to one block an SM, by asking for over half of its shared
// memory. A launch that overlaps the kernel before it finds the idle SMs still taken by that one,
// and would otherwise settle beside another stream's blocks, at half speed for as long as it runs.
enum class Blocks { PACKED, SPREAD };

template <auto KERNEL, size_t SHARED_BYTES = 0, Blocks BLOCKS = Blocks::PACKED,
          typename... Arguments>
cudaError_t launch(cg_launch on, dim3 grid, unsigned threads, const Arguments &...arguments)
{
    const bool spread = BLOCKS == Blocks::SPREAD &&
                        uint64_t{grid.x} * grid.y <= static_cast<uint64_t>(on.gpu->sm_count);
    return launch_sized<KERNEL, SHARED_BYTES>(
        on, grid, threads, larger(SHARED_BYTES, spread ? on.gpu->shared_per_sm / 2 + 1 : 0),
        arguments...);
}

} // namespace cgrt

#endif
