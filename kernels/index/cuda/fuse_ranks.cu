// Rank fusion. Bound by latency. A block owns a query, and an entry is a place in one of its lists.
// The first entry of an id to reach a hash table owns that id, and the others join its chain. The
// owner adds their terms in the order of the lists, so that the sums repeat.
#include "index/arena.h"
#include "index/cuda/best.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = CG_LARGE_BLOCK;

constexpr uint32_t NO_ENTRY = UINT32_MAX;

// One query's scratch: room for the best, a key for each entry, and then the links, which are the
// table's cells, each owner's chain, and each entry's next.
struct Room {
    uint32_t entries;
    uint32_t bits;
    uint32_t link_count;
    cg_hit *hits;
    float *keys;
    uint32_t *links;
    uint64_t bytes;

    __host__ __device__ Room(const cg_fuse_ranks &job, void *start)
        : entries(job.list_count * job.depth), bits(cg_set_bits(DIV_CEIL(entries, 2))),
          link_count((1U << bits) + 2 * entries)
    {
        cg_arena arena = cg_arena_at(start, sizeof(cg_hit));
        CG_TAKE(&arena, hits, cg_hit_room(job.k, THREADS));
        CG_TAKE(&arena, keys, entries);
        CG_TAKE(&arena, links, link_count);
        bytes = arena.used;
    }
};

struct Entries {
    const cg_fuse_ranks &job;
    uint32_t query;
    uint32_t bits;
    uint32_t *cells;
    uint32_t *chains;
    uint32_t *next;

    DEVICE_INLINE uint64_t place(uint32_t entry) const
    {
        return (uint64_t{entry / job.depth} * job.query_count + query) * job.depth +
               entry % job.depth;
    }

    DEVICE_INLINE uint64_t id(uint32_t entry) const
    {
        return job.lists.ids[place(entry)];
    }

    DEVICE_INLINE void enter(uint32_t entry) const
    {
        const uint64_t own = id(entry);
        if (own == CG_NO_ID)
            return;
        for (uint64_t cell = cg_set_home(job.seed, bits, own);;
             cell = (cell + 1) & ((1U << bits) - 1)) {
            const uint32_t held = atomicCAS(&cells[cell], NO_ENTRY, entry);
            if (held == NO_ENTRY || id(held) == own) {
                next[entry] = atomicExch(&chains[held == NO_ENTRY ? entry : held], entry);
                return;
            }
        }
    }

    // NaN for an entry that is no owner. A chain has one entry from each list at most.
    DEVICE_INLINE float key(uint32_t owner) const
    {
        double sum = chains[owner] == NO_ENTRY ? NAN : 0;
        for (uint32_t from = 0;;) {
            uint32_t first = NO_ENTRY;
            for (uint32_t entry = chains[owner]; entry != NO_ENTRY; entry = next[entry])
                first = entry >= from ? smaller(first, entry) : first;
            if (first == NO_ENTRY)
                return static_cast<float>(sum);
            sum += job.weights[first / job.depth] / (job.rrf_k + (first % job.depth + 1));
            from = first + 1;
        }
    }
};

__global__ void __launch_bounds__(THREADS, 1)
    fuse(const __grid_constant__ cg_fuse_ranks job, const uint32_t first_query,
         uint8_t *const scratch)
{
    // For the links where they fit, and later for the best.
    __shared__ cg_hit shared_hits[CG_LARGE_BLOCK_HITS];
    wait_for_previous_kernel();
    const Room room(job, scratch + blockIdx.x * Room(job, nullptr).bytes);
    float *keys = room.keys;
    uint32_t *links = room.link_count * sizeof(uint32_t) <= sizeof shared_hits
                          ? reinterpret_cast<uint32_t *>(shared_hits)
                          : room.links;
    uint32_t *chains = links + (1U << room.bits);
    const Entries entries = {job,    first_query + blockIdx.x, room.bits, links,
                             chains, chains + room.entries};
    for (uint32_t i = threadIdx.x; i < room.link_count - room.entries; i += THREADS)
        links[i] = NO_ENTRY;
    // All the scores of such a query are NaN.
    const bool faulty =
        __syncthreads_or(threadIdx.x < job.list_count && !job.skips_faulty_lists &&
                         isnan(job.lists.scores[entries.place(threadIdx.x * job.depth)]));
    const uint32_t count = faulty ? 0 : room.entries;
    for (uint32_t entry = threadIdx.x; entry < count; entry += THREADS)
        entries.enter(entry);
    __syncthreads();
    for (uint32_t entry = threadIdx.x; entry < count; entry += THREADS)
        keys[entry] = entries.key(entry);
    __syncthreads();

    const float kth = kth_largest(count, job.k, [&](uint32_t entry) { return keys[entry]; });
    const bool fits = cg_hit_room(job.k, THREADS) <= CG_LARGE_BLOCK_HITS;
    Best best(fits ? shared_hits : room.hits, job.k, fmaxf(job.least_key, kth));
    best.offer_each(count, [&](uint32_t entry) { return cg_hit{entries.id(entry), keys[entry]}; });
    best.write(job.results, entries.query, !faulty, false);
}

} // namespace
} // namespace cgrt

using namespace cgrt;

uint64_t cg_fuse_ranks_scratch(const cg_fuse_ranks *job, uint32_t queries)
{
    return Room(*job, nullptr).bytes * queries;
}

cudaError_t cg_launch_fuse_ranks(cg_launch on, const cg_fuse_ranks *job, uint32_t first_query,
                                 uint32_t queries, void *scratch)
{
    return launch<fuse>(on, dim3(queries), THREADS, *job, first_query,
                        static_cast<uint8_t *>(scratch));
}
