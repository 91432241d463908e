// Editing an index's columns on the GPU. Bound by memory: a warp owns a vector, and reads it once.
// Copies go by 16 bytes a thread, so that rows on the host cross the bus in whole packets.
#include "index/cuda/launch.h"
#include "index/cuda/storage.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 256;
constexpr unsigned WARPS = THREADS / WARP_SIZE;
constexpr uint64_t MOST_BLOCKS = 1 << 20;

DEVICE_INLINE uint64_t thread_number()
{
    return uint64_t{blockIdx.x} * THREADS + threadIdx.x;
}

__global__ void __launch_bounds__(THREADS)
    store_rows(const __grid_constant__ cg_store_rows job, const uint64_t count)
{
    wait_for_previous_kernel();
    const uint64_t item = thread_number() / WARP_SIZE;
    const uint64_t place = item < count ? cg_place_of(&job.places, item) : CG_NO_PLACE;
    if (place == CG_NO_PLACE)
        return;
    const uint64_t start = item * job.source_ld;
    void *row = static_cast<char *>(job.rows) + place * job.shape.row_bytes;
    float squares = 0;
    uint32_t largest = 0;
#pragma unroll 4
    for (uint32_t k = lane_id(); k < job.shape.ld; k += WARP_SIZE) {
        const float value =
            k < job.shape.dim ? load_value(job.source_storage, job.source, start + k) : 0;
        squares += value * value;
        largest = larger(largest, __float_as_uint(value) & 0x7FFFFFFFU);
        store_value(job.shape.storage, row, k, value);
    }
    squares = warp_reduce(squares, Sum{});
    largest = warp_reduce(largest, [](uint32_t a, uint32_t b) { return larger(a, b); });
    double settled = squares;
    if (cg_length_is_doubtful(squares)) {
        settled = 0;
        for (uint32_t k = lane_id(); k < job.shape.dim; k += WARP_SIZE) {
            const double value = load_value(job.shape.storage, row, k);
            settled += value * value;
        }
        settled = warp_reduce(settled, Sum{});
    }
    if (lane_id() != 0)
        return;
    const cg_row_fault fault = cg_fault_of(&job.shape, largest, settled);
    if (fault != CG_ROW_FINE)
        atomicMin(job.first_fault, cg_fault_word(&job, item, fault));
}

__global__ void __launch_bounds__(THREADS)
    fetch_rows(const __grid_constant__ cg_fetch_rows job, const uint64_t count)
{
    wait_for_previous_kernel();
    const uint64_t item = thread_number() / WARP_SIZE;
    if (item >= count)
        return;
    const uint64_t place = cg_place_of(&job.places, item);
    const void *row = cg_stored_row(job.rows, &job.shape, place);
#pragma unroll 4
    for (uint32_t k = lane_id(); k < job.shape.dim; k += WARP_SIZE)
        job.vectors[item * job.shape.dim + k] =
            place == CG_NO_PLACE ? NAN : load_value(job.shape.storage, row, k);
}

template <typename Unit>
__global__ void __launch_bounds__(THREADS)
    copy_items(const __grid_constant__ cg_copy_items job, const uint64_t count)
{
    wait_for_previous_kernel();
    const uint32_t units = job.item_bytes / sizeof(Unit);
    for (uint64_t i = thread_number(); i < count * units; i += uint64_t{gridDim.x} * THREADS) {
        const uint64_t item = i / units;
        const uint64_t unit = i - item * units;
        const uint64_t from = job.from ? cg_place_of(&job.from_places, item) : CG_NO_PLACE;
        const uint64_t to = cg_place_of(&job.to_places, item);
        if (to != CG_NO_PLACE)
            static_cast<Unit *>(job.to)[to * units + unit] =
                from == CG_NO_PLACE ? Unit{unit ? 0 : job.blank}
                                    : static_cast<const Unit *>(job.from)[from * units + unit];
    }
}

__global__ void __launch_bounds__(THREADS) carry_bits(const cg_carry_bits job, const uint64_t count)
{
    wait_for_previous_kernel();
    const uint64_t word = thread_number();
    if (word < count)
        job.to[word] = word < job.from_words ? job.from[word] : 0;
}

__global__ void __launch_bounds__(THREADS) flip_bits(const cg_flip_bits job, const uint64_t count)
{
    wait_for_previous_kernel();
    const uint32_t slot = thread_number() < count ? job.slots[thread_number()] : CG_NO_SLOT;
    if (slot / 32 < job.words)
        atomicXor(&job.bits[slot / 32], 1U << slot % 32);
}

using ViewPointer = const cg_index_view *volatile;

__global__ void __launch_bounds__(THREADS)
    publish_view(const __grid_constant__ cg_index_view view, ViewPointer *latest)
{
    wait_for_previous_kernel();
    auto *to = reinterpret_cast<uint64_t *>(const_cast<cg_index_view *>(view.self));
    for (unsigned i = threadIdx.x; i < sizeof view / sizeof *to; i += THREADS)
        to[i] = reinterpret_cast<const uint64_t *>(&view)[i];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0)
        *latest = view.self;
}

__global__ void follow_view(ViewPointer *latest, ViewPointer *cell)
{
    wait_for_previous_kernel();
    const cg_index_view *view = nullptr;
    do {
        view = *latest;
        *cell = view;
        __threadfence();
    } while (view != *latest);
}

dim3 blocks_for(uint64_t count, unsigned per_block)
{
    return dim3(static_cast<unsigned>(DIV_CEIL(count, per_block)));
}

template <typename Unit> cudaError_t launch_copy(cg_launch on, const cg_edit_rows &job)
{
    const uint64_t units = job.count * (job.copy.item_bytes / sizeof(Unit));
    return launch<copy_items<Unit>>(on, blocks_for(smaller(units, MOST_BLOCKS * THREADS), THREADS),
                                    THREADS, job.copy, job.count);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

cudaError_t cg_launch_edit_rows(cg_launch on, const cg_edit_rows *job)
{
    const uint64_t count = job->count;
    switch (job->step) {
    case CG_STORE_ROWS:
        return launch<store_rows>(on, blocks_for(count, WARPS), THREADS, job->store, count);
    case CG_FETCH_ROWS:
        return launch<fetch_rows>(on, blocks_for(count, WARPS), THREADS, job->fetch, count);
    case CG_COPY_ITEMS:
        return job->copy.item_bytes == sizeof(uint64_t) ? launch_copy<uint64_t>(on, *job)
                                                        : launch_copy<ulonglong2>(on, *job);
    case CG_CARRY_BITS:
        return launch<carry_bits>(on, blocks_for(count, THREADS), THREADS, job->carry, count);
    case CG_FLIP_BITS:
        return launch<flip_bits>(on, blocks_for(count, THREADS), THREADS, job->flip, count);
    case CG_PUBLISH_VIEW:
        return launch<publish_view>(on, dim3(1), THREADS, *job->publish.view, job->publish.latest);
    case CG_FOLLOW_VIEW:
        return launch<follow_view>(on, dim3(1), 1, job->follow.latest, job->follow.cell);
    }
    return cudaErrorInvalidValue;
}
