// Lists of hits that are too long for a block's shared memory. Blocks leave them in no order, and
// the whole device then sorts them.
#ifndef CG_KERNELS_INDEX_CUDA_LONG_LISTS_CUH
#define CG_KERNELS_INDEX_CUDA_LONG_LISTS_CUH

#include "cuda/common.cuh"
#include "index/cuda/launch.h"

namespace cgrt
{

struct LongLists {
    // In place of the count of a query that is not finite.
    static constexpr uint32_t FAULTY = UINT32_MAX;

    // [list][stride], from cg_long_list_room(). A list is one of [group][query].
    cg_hit *hits;
    uint32_t *counts;
    uint32_t stride;
    uint32_t groups;
    uint32_t queries;
    // The results are for so many, of which the lists are for those from this one on.
    uint32_t all_queries;
    uint32_t first_query;
    uint32_t k;
    bool as_distances;
    cg_results results;

    DEVICE_INLINE uint64_t number_in_results(uint32_t list) const
    {
        return uint64_t{list / queries} * all_queries + first_query + list % queries;
    }
};

// Writes the best k of each list to the results. It may be launched again on the same lists.
cudaError_t launch_sort(cg_launch on, const LongLists &lists);

} // namespace cgrt

#endif
