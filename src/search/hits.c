#include "search/hits.h"

#include "core/sized.h"
#include "core/system.h"

#include <stdlib.h>
#include <sys/mman.h>

#define HIT_BYTES (sizeof(uint64_t) + sizeof(float))

static const cg_layout info_layout = {"cgrt_hits_info", sizeof(cgrt_hits_info), NULL};

void cgrt_hits_info_init(cgrt_hits_info *info, uint64_t size)
{
    cg_sized_init(&info_layout, info, size);
}

cgrt_error *cgrt_hits_get_info(const cgrt_hits *hits, cgrt_hits_info *info)
{
    CG_REQUIRE(hits);
    CG_REQUIRE(info);
    const cgrt_hits_info ours = {.query_count = hits->query_count,
                                 .limits = hits->limits,
                                 .ids = hits->ids,
                                 .scores = hits->scores,
                                 .query_ids = hits->query_ids};
    return cg_result_in(cg_sized_write(&info_layout, &ours, info), __func__);
}

void cgrt_hits_destroy(cgrt_hits *hits)
{
    if (!hits)
        return;
    free(hits->query_ids);
    free(hits->scores);
    free(hits->ids);
    free(hits->limits);
    free(hits);
}

// Faulting small pages in would take longer than a GPU takes to find the hits.
static void *resize_array(void *array, uint64_t bytes)
{
    void *resized = realloc(array, bytes);
    if (resized && bytes >= 4 * CG_MIB) {
        const uint64_t start = cg_round_down(cg_address(resized), cg_host_page_bytes());
        (void)madvise(cg_pointer(start), cg_address(resized) + bytes - start, MADV_HUGEPAGE);
    }
    return resized;
}

// Never leaves an array NULL, even for no hits.
static bool resize(cgrt_hits *hits, uint64_t capacity)
{
    uint64_t *ids = resize_array(hits->ids, (capacity + 1) * sizeof *ids);
    if (ids)
        hits->ids = ids;
    float *scores = ids ? resize_array(hits->scores, (capacity + 1) * sizeof *scores) : NULL;
    if (!scores)
        return false;
    hits->scores = scores;
    hits->capacity = capacity;
    return true;
}

cgrt_error *cg_hits_create(uint64_t query_count, cgrt_hits **hits)
{
    cgrt_hits *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->query_count = query_count;
    made->limits = calloc(query_count + 1, sizeof *made->limits);
    return cg_hits_finish(made, made->limits && resize(made, 0) ? NULL : cg_error_no_host_memory(),
                          hits);
}

cgrt_error *cg_error_too_many_hits(uint64_t count)
{
    return cg_error(CGRT_ERROR_OUT_OF_MEMORY,
                    "%" PRIu64 " hits or more need %s, which is too much of the host's memory; "
                    "tighten the threshold or the filter, or ask for fewer at a time",
                    count, CG_SIZE(count * HIT_BYTES));
}

uint64_t cg_most_hits(void)
{
    return cg_host_memory_bytes() / 2 / HIT_BYTES;
}

bool cg_hits_fit(double count)
{
    // Asking the system takes longer than a search of fewer pairs does.
    return count * HIT_BYTES <= 16 * CG_MIB || count <= (double)cg_most_hits();
}

cgrt_error *cg_hits_check_room(uint64_t count)
{
    return cg_hits_fit((double)count) ? NULL : cg_error_too_many_hits(count);
}

cgrt_error *cg_hits_reserve(cgrt_hits *hits, uint64_t count)
{
    if (count <= hits->capacity)
        return NULL;
    CG_TRY(cg_hits_check_room(count));
    return resize(hits, cg_max(count, hits->capacity + hits->capacity / 2)) || resize(hits, count)
               ? NULL
               : cg_error_too_many_hits(count);
}

cgrt_error *cg_hits_finish(cgrt_hits *hits, cgrt_error *error, cgrt_hits **out)
{
    if (error) {
        cgrt_hits_destroy(hits);
        return error;
    }
    // If shrinking fails, the larger arrays serve.
    if (hits->capacity > hits->limits[hits->query_count])
        (void)resize(hits, hits->limits[hits->query_count]);
    *out = hits;
    return NULL;
}
