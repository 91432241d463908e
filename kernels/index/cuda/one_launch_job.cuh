// What a search of one launch is sent, and the memory in which its blocks work and meet.
#ifndef CG_KERNELS_INDEX_CUDA_ONE_LAUNCH_JOB_CUH
#define CG_KERNELS_INDEX_CUDA_ONE_LAUNCH_JOB_CUH

#include "index/cuda/query_code.cuh"

namespace cgrt::one_launch
{

constexpr unsigned THREADS = QUERY_THREADS;
constexpr uint32_t WARPS = THREADS / WARP_SIZE;
constexpr uint32_t MOST_K = 128;
constexpr uint32_t MOST_DIM = 4096;
// An H100's warps then take a million rows at once.
constexpr uint32_t MOST_WARP_ROWS = 640;
constexpr size_t STATIC_SHARED_BYTES = size_t{24} * 1024;
// A block waits so many cycles for the others, and half as long again as it has worked.
constexpr long long PATIENCE = 4000;
constexpr uint32_t LETTER_BYTES = 6656;
// A launch with the whole letter takes over a microsecond longer.
constexpr uint32_t SHORT_LETTER_BYTES = 1792;

// With a basis, the lowest rung says little of which rows are best, so there may be a second.
constexpr uint32_t MOST_PROBINGS = 2;

enum Count { SEARCHED, CLIMBED, KEPT, READ, IN_FLOAT64, SCANNING_BLOCKS, COUNTS };

// Where a query's blocks meet. It is all zeros before and after.
struct alignas(16) Meeting {
    // Each is the ordered key of a row that no other hand holds.
    uint32_t hands[THREADS];
    uint32_t counts[COUNTS];
    // The shares of the query's product with a basis that blocks have taken on, and finished.
    uint32_t shares_taken;
    uint32_t shares_done;
    uint32_t arrived[MOST_PROBINGS];
    uint32_t hits;
    uint32_t tickets;

    DEVICE_INLINE void clear()
    {
        for (uint32_t i = threadIdx.x; i < sizeof *this / sizeof(uint32_t); i += THREADS)
            reinterpret_cast<uint32_t *>(this)[i] = 0;
    }
};

struct alignas(16) Job {
    cg_part part;
    cg_view_cell view;
    cg_selection selection;
    const cg_own_filter *filters;
    const uint32_t *own_slots;
    cg_results results;
    cg_search_counters *counters;
    Meeting *meetings;
    cg_hit *lists;
    // [query][product_room], where its blocks gather a query's products with a basis.
    float *products;
    uint32_t product_room;
    float least_key;
    float kept_share;
    uint32_t k;
    bool as_distances;
    // For each warp: the room in its list, the most rows that it scores unscanned, and its probes.
    uint32_t warp_rows;
    uint32_t direct_rows;
    uint32_t probes;
    // A multiple of four.
    uint32_t hands;
    uint32_t run_shift;
    // A parameter reaches every block sooner than pinned memory does. So with no `part.queries`,
    // the letter begins with them. Unless `filter_at` is 0, the only query's filter follows there.
    uint32_t filter_at;

    DEVICE_INLINE const char *letter() const
    {
        return reinterpret_cast<const char *>(this + 1);
    }
};

template <uint32_t BYTES> struct Parcel {
    Job job;
    char letter[BYTES];
};

// The block's arrays, as offsets into its dynamic shared memory.
struct Layout {
    uint32_t digits;
    uint32_t products;
    uint32_t hits;
    uint32_t filter;
    uint32_t rows;

    __host__ __device__ explicit Layout(const Job &job)
        : digits(cg_code_length(job.part.shape.dim) * sizeof(float)), products(digits + digits / 2),
          hits(products +
               (job.product_room ? larger<uint32_t>(digits, job.product_room * sizeof(float)) : 0)),
          filter(hits + cg_hit_room(job.k, THREADS) * sizeof(cg_hit)),
          rows(filter + (job.filters ? CG_MAILED_FILTER_BYTES : 0))
    {
    }
};

} // namespace cgrt::one_launch

#endif
