// Picks the best k of each list of keys that are all known. Bound by latency, or for many lists by
// memory. The keys are dealt into hands, and the k-th best hand is a floor that little more than k
// keys reach. A long list is cut into slices, and the last of their blocks to end picks from what
// the others picked.
//
// A kind of Keys is made from its job, a group and a query. It has `count`, `is_finite`, id(place),
// and key(place), which is NaN for no hit. may_reach(key, floor) and settled(place, key) let it put
// a key off until that matters; whole warps call the second.
#ifndef CG_KERNELS_INDEX_CUDA_PICK_CUH
#define CG_KERNELS_INDEX_CUDA_PICK_CUH

#include "index/arena.h"
#include "index/cuda/best.cuh"
#include "index/cuda/digits.cuh"
#include "index/cuda/long_lists.cuh"
#include "index/cuda/routes.h"

namespace cgrt
{

constexpr uint32_t MOST_PICKING_THREADS = 512;
// A larger room is in global memory.
constexpr uint32_t MOST_SHARED_HITS = 3200;

// For Keys that put nothing off.
struct SureKeys {
    static DEVICE_INLINE bool may_reach(float key, float floor)
    {
        return key >= floor;
    }

    static DEVICE_INLINE float settled(uint32_t, float key)
    {
        return key;
    }
};

struct Pick {
    struct Meeting {
        uint32_t hits;
        uint32_t tickets;
    };

    // Its hits are [slice][list], and there are none if a block's room is in shared memory.
    LongLists lists;
    float least_key;
    uint32_t threads;
    uint32_t slices;
    // For each list: what its slices picked, and where they meet.
    cg_hit *picked;
    Meeting *meetings;

    // For lists of at most `count` keys. The caller fills in the rest of `lists` first.
    void plan(const cg_gpu &gpu, uint32_t count)
    {
        const uint32_t k = lists.k;
        const uint32_t list_count = lists.groups * lists.queries;
        // A slice should have many more keys than the last block gets.
        const auto balanced = static_cast<uint32_t>(sqrtf(static_cast<float>(count / k)));
        slices = larger(smaller(smaller(gpu.sm_count / list_count, balanced),
                                count / (VALUES_AT_ONCE * MOST_PICKING_THREADS)),
                        1U);
        // Small blocks wait less for one another, where there are enough to fill the device.
        const bool many = list_count >= 4 * static_cast<uint32_t>(gpu.sm_count);
        const uint32_t wanted = many ? larger(smaller(count / 32, 255U), k / 4)
                                     : larger(count / slices / 4, smaller(k, count));
        threads = smaller(wanted / WARP_SIZE * WARP_SIZE + WARP_SIZE, MOST_PICKING_THREADS);
        lists.stride = is_long() ? cg_long_list_room(k, threads) : 0;
    }

    __host__ __device__ uint32_t room() const
    {
        return cg_hit_room(lists.k, threads);
    }

    __host__ __device__ bool is_long() const
    {
        return room() > MOST_SHARED_HITS;
    }

    // Gives the bytes that must be zero.
    uint64_t lay_out(cg_arena &arena, void *zeroed)
    {
        const uint64_t list_count = uint64_t{lists.groups} * lists.queries;
        CG_TAKE(&arena, lists.hits, list_count * slices * lists.stride);
        CG_TAKE(&arena, lists.counts, is_long() ? list_count : 0);
        CG_TAKE(&arena, picked, slices > 1 ? list_count * slices * room() : 0);
        meetings = static_cast<Meeting *>(zeroed);
        return slices > 1 ? list_count * sizeof(Meeting) : 0;
    }
};

// The most scratch that one list of a large batch needs.
inline uint64_t pick_bytes_for(uint32_t k)
{
    return cg_hit_room(k, MOST_PICKING_THREADS) > MOST_SHARED_HITS
               ? cg_long_list_room(k, MOST_PICKING_THREADS) * sizeof(cg_hit)
               : 0;
}

// The pick for a batch of a search.
inline Pick pick_for(const cg_gpu &gpu, const cg_search &job, uint32_t queries)
{
    Pick pick = {};
    pick.lists.groups = job.separately ? job.scoring.part_count : 1;
    pick.lists.queries = queries;
    pick.lists.all_queries = job.scoring.query_count;
    pick.lists.k = job.k;
    pick.lists.as_distances = job.scoring.as_distances;
    pick.lists.results = job.results;
    pick.least_key = job.least_key;
    if (job.k)
        pick.plan(gpu, cg_most_places(&job));
    return pick;
}

// A key that k of these reach, and not many more; or NaN.
template <typename Key> DEVICE_INLINE float floor_of_best(uint32_t count, uint32_t k, Key key_at)
{
    const uint32_t spare = k / 16 + 4;
    if (count <= k + spare)
        return NAN;
    if (count > VALUES_AT_ONCE * blockDim.x && 2 * k > VALUES_AT_ONCE * blockDim.x)
        return kth_of_many(count, k, spare, key_at);
    float hands[VALUES_AT_ONCE];
#pragma unroll
    for (float &hand : hands)
        hand = NAN;
    float best = NAN;
    for_values(count, key_at, [&](const auto &keys, uint32_t) {
#pragma unroll
        for (uint32_t i = 0; i < VALUES_AT_ONCE; i++) {
            hands[i] = fmaxf(hands[i], keys[i]);
            best = fmaxf(best, keys[i]);
        }
    });
    return kth_by_digits(k, spare, [&](auto use) {
        if (4 * k <= blockDim.x)
            return use(best);
#pragma unroll
        for (const float hand : hands)
            use(hand);
    });
}

// Calls take(reaches, place, key) with whole warps, at least for each key that reaches the floor.
template <typename Keys, typename Take>
DEVICE_INLINE void for_reaching(const Keys &keys, uint32_t start, uint32_t count, float floor,
                                Take take)
{
    const auto key_at = [&](uint32_t i) { return keys.key(start + i); };
    for_values(count, key_at, [&](const auto &loaded, uint32_t first) {
        uint32_t open = 0;
#pragma unroll
        for (uint32_t i = 0; i < VALUES_AT_ONCE; i++)
            open |= uint32_t{Keys::may_reach(loaded[i], floor)} << i;
        while (__any_sync(FULL_MASK, open)) {
            const bool has_one = open;
            const uint32_t place = start + first + take_lowest(open) * blockDim.x;
            const float key = keys.settled(place, has_one ? keys.key(place) : NAN);
            take(key >= floor, place, key);
        }
    });
}

// Leaves the best of `count` keys from `start` on in an empty Best, among others and in no order.
template <typename Keys>
DEVICE_INLINE void gather_best(Best &best, const Keys &keys, uint32_t start, uint32_t count)
{
    __shared__ uint32_t reaching;
    const uint32_t room = cg_hit_room(best.wanted, blockDim.x);
    __syncthreads();
    if (threadIdx.x == 0)
        reaching = 0;
    best.floor.key =
        fmaxf(best.floor.key,
              floor_of_best(count, best.wanted, [&](uint32_t i) { return keys.key(start + i); }));
    __syncthreads();
    for_reaching(keys, start, count, best.floor.key, [&](bool reaches, uint32_t place, float key) {
        if (const uint32_t at = take_place(&reaching, reaches); reaches && at < room)
            best.hits[at] = {place, key};
    });
    __syncthreads();
    if (reaching <= room) {
        best.count = reaching;
#pragma unroll 2
        for (uint32_t i = threadIdx.x; i < best.count; i += blockDim.x)
            best.hits[i].id = keys.id(static_cast<uint32_t>(best.hits[i].id));
    } else {
        // Many keys tie.
        best.offer_each(count, [&](uint32_t i) {
            const float key = keys.key(start + i);
            return cg_hit{key >= best.floor.key ? keys.id(start + i) : 0, key};
        });
    }
    __syncthreads();
}

// What other blocks of this kernel picked.
struct PickedKeys : SureKeys {
    const cg_hit *hits;

    DEVICE_INLINE float key(uint32_t place) const
    {
        return __ldcg(&hits[place].key);
    }

    DEVICE_INLINE uint64_t id(uint32_t place) const
    {
        return load_fresh(hits + place).id;
    }
};

// Lists go by blockIdx.x, and slices by y.
template <typename Keys, typename Job>
__global__ void __launch_bounds__(MOST_PICKING_THREADS, 1)
    pick_best(const __grid_constant__ Pick pick, const __grid_constant__ Job job)
{
    extern __shared__ cg_hit shared_hits[];
    __shared__ uint32_t first_hit;
    wait_for_previous_kernel();
    const LongLists &lists = pick.lists;
    const uint32_t list = blockIdx.x;
    const auto best_in = [&](uint64_t slice, float floor) {
        return Best(lists.stride ? lists.hits + (slice * gridDim.x + list) * lists.stride
                                 : shared_hits,
                    lists.k, floor);
    };
    const Keys keys(job, list / lists.queries, list % lists.queries);
    const uint32_t share = keys.count / gridDim.y + 1;
    const uint32_t start = smaller(blockIdx.y * share, keys.count);
    Best best = best_in(blockIdx.y, pick.least_key);
    gather_best(best, keys, start, smaller(share, keys.count - start));
    if (gridDim.y > 1) {
        Pick::Meeting &meeting = pick.meetings[list];
        cg_hit *picked = pick.picked + uint64_t{list} * gridDim.y * pick.room();
        if (threadIdx.x == 0)
            first_hit = atomicAdd(&meeting.hits, best.count);
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < best.count; i += blockDim.x)
            picked[first_hit + i] = best.hits[i];
        if (!is_last_block(&meeting.tickets, gridDim.y))
            return;
        best = best_in(0, best.floor.key);
        gather_best(best, PickedKeys{{}, picked}, 0, __ldcg(&meeting.hits));
        if (threadIdx.x == 0)
            meeting.hits = 0;
    }
    if (!lists.stride)
        best.write(lists.results, lists.number_in_results(list), keys.is_finite,
                   lists.as_distances);
    else if (threadIdx.x == 0)
        lists.counts[list] = keys.is_finite ? best.count : LongLists::FAULTY;
}

// For so many of the queries that it was planned for, from this one on.
template <typename Keys, typename Job>
cudaError_t launch_pick(cg_launch on, Pick pick, uint32_t first_query, uint32_t queries,
                        const Job &job)
{
    pick.lists.first_query = first_query;
    pick.lists.queries = queries;
    const cudaError_t status =
        launch_sized<pick_best<Keys, Job>, MOST_SHARED_HITS * sizeof(cg_hit)>(
            on, dim3(pick.lists.groups * queries, pick.slices), pick.threads,
            pick.is_long() ? 0 : pick.room() * sizeof(cg_hit), pick, job);
    return status || !pick.is_long() ? status : launch_sort(on, pick.lists);
}

} // namespace cgrt

#endif
