// Rank fusion. Bound by latency. A thread owns an entry, which is a place in one of a query's
// lists. The first entry of an id to reach a hash table owns that id, and the others join its
// chain. The owner adds their terms in the order of the lists, so that the sums repeat.
#include "index/cuda/pick.cuh"

namespace cgrt
{
namespace
{

constexpr unsigned THREADS = 256;

constexpr uint32_t NO_ENTRY = UINT32_MAX;

struct Batch {
    cg_fuse_ranks job;
    uint32_t first_query;
    uint32_t entries;
    uint32_t bits;
    // For each query: the table's cells and each owner's chain; each entry's next; and its key.
    uint32_t *heads;
    uint32_t *next;
    float *keys;

    __host__ __device__ uint64_t head_count() const
    {
        return (uint64_t{1} << bits) + entries;
    }
};

struct Entries : SureKeys {
    const cg_fuse_ranks &job;
    uint32_t query;
    uint32_t bits;
    uint32_t *cells;
    uint32_t *chains;
    uint32_t *next;
    float *keys;

    DEVICE_INLINE Entries(const Batch &batch, uint64_t in_batch)
        : job(batch.job), query(batch.first_query + in_batch), bits(batch.bits),
          cells(batch.heads + in_batch * batch.head_count()), chains(cells + (1U << bits)),
          next(batch.next + in_batch * batch.entries), keys(batch.keys + in_batch * batch.entries)
    {
    }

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
    DEVICE_INLINE float summed(uint32_t owner) const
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

struct FusedKeys : Entries {
    uint32_t count;
    bool is_finite;

    // All the scores of a query that is not finite are NaN.
    DEVICE_INLINE FusedKeys(const Batch &batch, uint32_t, uint32_t in_batch)
        : Entries(batch, in_batch)
    {
        is_finite = !__syncthreads_or(threadIdx.x < job.list_count && !job.skips_faulty_lists &&
                                      isnan(job.lists.scores[place(threadIdx.x * job.depth)]));
        count = is_finite ? batch.entries : 0;
    }

    DEVICE_INLINE float key(uint32_t entry) const
    {
        return keys[entry];
    }
};

enum class Step { CLEAR, ENTER, SUM };

// Queries go by blockIdx.x.
template <Step STEP>
__global__ void __launch_bounds__(THREADS) visit_entries(const __grid_constant__ Batch batch)
{
    wait_for_previous_kernel();
    const Entries entries(batch, blockIdx.x);
    const uint32_t entry = blockIdx.y * THREADS + threadIdx.x;
    if (STEP == Step::CLEAR)
        for (uint32_t i = entry; i < batch.head_count(); i += gridDim.y * THREADS)
            entries.cells[i] = NO_ENTRY;
    if (STEP == Step::ENTER && entry < batch.entries)
        entries.enter(entry);
    if (STEP == Step::SUM && entry < batch.entries)
        entries.keys[entry] = entries.summed(entry);
}

struct Plan {
    Batch batch;
    Pick pick = {};

    Plan(const cg_gpu &gpu, const cg_fuse_ranks &job, cg_route_memory &memory)
        : batch{job, 0, job.list_count * job.depth, 0, nullptr, nullptr, nullptr}
    {
        batch.bits = cg_set_bits(DIV_CEIL(batch.entries, 2));
        const uint64_t bytes = (batch.head_count() + 2 * batch.entries) * sizeof(uint32_t);
        // The tables should stay in the L2 cache.
        const uint64_t fitting = gpu.l2_bytes / 2 / (bytes + pick_bytes_for(job.k)) + 1;
        const auto queries = static_cast<uint32_t>(smaller<uint64_t>(job.query_count, fitting));
        pick.lists = {nullptr,         nullptr, 0,     1,     queries,
                      job.query_count, 0,       job.k, false, job.results};
        pick.least_key = job.least_key;
        pick.plan(gpu, batch.entries);
        cg_arena arena = cg_arena_at(memory.scratch, sizeof(cg_hit));
        CG_TAKE(&arena, batch.heads, queries * batch.head_count());
        CG_TAKE(&arena, batch.next, uint64_t{queries} * batch.entries);
        CG_TAKE(&arena, batch.keys, uint64_t{queries} * batch.entries);
        memory.zeroed_bytes = pick.lay_out(arena, memory.zeroed);
        memory.scratch_bytes = arena.used;
    }
};

} // namespace
} // namespace cgrt

using namespace cgrt;

cg_route_memory cg_fuse_ranks_needs(const cg_gpu *gpu, const cg_fuse_ranks *job)
{
    cg_route_memory memory = {};
    [[maybe_unused]] const Plan plan(*gpu, *job, memory);
    return memory;
}

cudaError_t cg_launch_fuse_ranks(cg_launch on, const cg_fuse_ranks *job, cg_route_memory memory)
{
    auto [batch, pick] = Plan(*on.gpu, *job, memory);
    cudaError_t status = cudaSuccess;
    for (; batch.first_query < job->query_count && !status;
         batch.first_query += pick.lists.queries) {
        const dim3 grid(smaller(pick.lists.queries, job->query_count - batch.first_query),
                        DIV_CEIL(batch.entries, THREADS));
        status = launch<visit_entries<Step::CLEAR>>(on, grid, THREADS, batch);
        status = status ? status : launch<visit_entries<Step::ENTER>>(on, grid, THREADS, batch);
        status = status ? status : launch<visit_entries<Step::SUM>>(on, grid, THREADS, batch);
        status =
            status ? status : launch_pick<FusedKeys>(on, pick, batch.first_query, grid.x, batch);
    }
    return status;
}
