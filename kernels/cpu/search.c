// The steps of a search on the CPU. A scan is shared out by tiles, and the rest by queries.
#include "core/util.h"
#include "cpu/kernels.h"
#include "cpu/scan.h"
#include "index_numerics.h"

#define ADD(counter, amount) __atomic_fetch_add(&(counter), amount, __ATOMIC_RELAXED)

enum { WORTH_A_THREAD = 65536 };

// The best hits so far, as a heap with the worst on top.
typedef struct best_hits {
    uint32_t count;
    uint32_t wanted;
    cg_hit hits[CG_PROMISING(CG_MAX_K)];
} best_hits;

static void sink(best_hits *best, cg_hit hit)
{
    uint32_t place = 0;
    for (uint32_t child = 1; child < best->count; child = 2 * place + 1) {
        child += child + 1 < best->count && cg_is_better(best->hits[child], best->hits[child + 1]);
        if (!cg_is_better(hit, best->hits[child]))
            break;
        best->hits[place] = best->hits[child];
        place = child;
    }
    best->hits[place] = hit;
}

static void offer(best_hits *best, cg_hit hit)
{
    if (best->count == best->wanted) {
        if (cg_is_better(hit, best->hits[0]))
            sink(best, hit);
        return;
    }
    uint32_t place = best->count++;
    for (; place && cg_is_better(best->hits[(place - 1) / 2], hit); place = (place - 1) / 2)
        best->hits[place] = best->hits[(place - 1) / 2];
    best->hits[place] = hit;
}

static void start(best_hits *best, uint32_t wanted)
{
    best->count = 0;
    best->wanted = wanted;
    best->hits[0] = (cg_hit){CG_NO_ID, -INFINITY};
}

static float key_of(const cg_cpu *cpu, const cg_search *job, uint64_t query, uint64_t slot)
{
    const cg_index_view *index = &job->index;
    double sums[2];
    cpu->simd->wide_sums(job->values + query * index->ld, cg_stored_row(index, slot), index->half,
                         index->metric == CG_L2, index->ld, sums);
    return cg_key(index->metric, sums[index->metric == CG_L2], job->queries[query].squares,
                  sums[1]);
}

static void encode_query(const cg_cpu *cpu, const void *argument, uint64_t query)
{
    (void)cpu;
    const cg_search *job = argument;
    cg_encode_query(
        job, (uint32_t)query,
        (cg_code_place){job->codes + query * job->index.code_ld, CG_CODE_CHUNK, {64, 16, 4}, 0, 0});
}

static void sift(const cg_search *job, uint64_t number, uint32_t first_slot, uint64_t place,
                 const float *bounds, bool any_passed)
{
    cg_query *query = &job->queries[number];
    cg_candidate *candidates = job->candidates + number * job->capacity;
    for (uint32_t row = 0; !job->growth && place < job->capacity && row < CG_SCAN_ROWS; row++)
        candidates[place + row] = (cg_candidate){bounds[row], first_slot + row};
    for (uint32_t row = 0; job->growth && any_passed && row < CG_SCAN_ROWS; row++)
        if (bounds[row] >= query->threshold && (place = ADD(query->candidates, 1)) < job->capacity)
            candidates[place] = (cg_candidate){bounds[row], first_slot + row};
}

static void scan_tile(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    const cg_search *job = argument;
    const cg_index_view *index = &job->index;
    const cg_code_dots multiply = cg_code_dots_for(cpu->simd->tile_columns / 2);
    for (uint32_t offset = 0; offset < CG_TILE_ROWS; offset += CG_SCAN_ROWS) {
        uint32_t first = cg_phase_tile(job, (uint32_t)number) * CG_TILE_ROWS + offset;
        float terms[4][CG_SCAN_ROWS];
        for (uint32_t row = 0; row < CG_SCAN_ROWS; row++) {
            cg_bound_terms own = cg_is_searched(job, first + row, job->queries[0].rows)
                                     ? index->terms[first + row]
                                     : (cg_bound_terms){NAN, 0, 0, 0};
            terms[0][row] = own.scale;
            terms[1][row] = own.offset;
            terms[2][row] = own.error;
            terms[3][row] = own.length;
        }
        for (uint64_t q = 0; q < job->query_count; q += CG_SCAN_QUERIES) {
            uint32_t count = (uint32_t)cg_min(job->query_count - q, CG_SCAN_QUERIES);
            int32_t dots[CG_SCAN_QUERIES][CG_SCAN_ROWS];
            multiply(index->codes + (uint64_t)first * index->code_ld,
                     job->codes + q * index->code_ld, job->queries + q, count, index->code_ld,
                     dots);
            for (uint32_t i = 0; i < count; i++) {
                float bounds[CG_SCAN_ROWS];
                bool any_passed = cpu->simd->bounds(dots[i], terms[0], CG_SCAN_ROWS,
                                                    &job->queries[q + i], bounds);
                sift(job, q + i, first, number * CG_TILE_ROWS + offset, bounds, any_passed);
            }
        }
    }
}

static void tighten(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    const cg_search *job = argument;
    cg_query *query = &job->queries[number];
    cg_candidate *candidates = job->candidates + number * job->capacity;
    uint32_t count = query->candidates;
    if (query->mode == CG_QUERY_FILTERED && count > job->capacity) {
        query->mode = CG_QUERY_FULL_SCAN;
        query->threshold = NAN;
    }
    if (query->mode != CG_QUERY_FILTERED)
        return;
    best_hits promising;
    best_hits scored;
    start(&promising, CG_PROMISING(job->k));
    start(&scored, job->k);
    for (uint32_t i = 0; i < count; i++)
        if (candidates[i].bound >= query->threshold)
            offer(&promising, (cg_hit){candidates[i].slot, candidates[i].bound});
    for (uint32_t i = 0; i < promising.count; i++)
        offer(&scored, (cg_hit){i, key_of(cpu, job, number, promising.hits[i].id)});
    if (scored.count == job->k)
        query->threshold = fmaxf(query->threshold, cg_threshold_for(scored.hits[0].key, query));
    query->candidates = 0;
    for (uint32_t i = 0; i < count; i++)
        if (candidates[i].bound >= query->threshold)
            candidates[query->candidates++] = candidates[i];
}

static void score_part(const cg_cpu *cpu, const void *argument, uint64_t task)
{
    const cg_search *job = argument;
    uint64_t number = task % job->query_count;
    uint64_t part = task / job->query_count;
    cg_query *query = &job->queries[number];
    uint64_t count = cg_rows_to_score(job, query);
    best_hits best;
    start(&best, job->k);
    for (uint64_t i = count * part / job->parts; i < count * (part + 1) / job->parts; i++) {
        uint32_t slot = cg_slot_to_score(job, (uint32_t)number, (uint32_t)i);
        offer(&best, (cg_hit){job->index.ids[slot], key_of(cpu, job, number, slot)});
    }
    memcpy(job->hits + number * job->parts * job->k + ADD(query->hits, best.count), best.hits,
           best.count * sizeof(cg_hit));
}

static void select_best(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    (void)cpu;
    const cg_search *job = argument;
    const cg_query *query = &job->queries[number];
    best_hits best;
    start(&best, job->k);
    for (uint32_t i = 0; i < query->hits; i++)
        offer(&best, job->hits[number * job->parts * job->k + i]);
    if (job->counts)
        job->counts[number] = best.count;
    for (uint32_t rank = job->k; rank-- > 0;) {
        cg_write_result(job, (uint32_t)number, rank, rank < best.count ? &best.hits[0] : NULL);
        if (rank < best.count)
            sink(&best, best.hits[--best.count]);
    }
    cg_index_header *header = job->index.header;
    ADD(header->queries, 1);
    ADD(header->survivors, cg_rows_to_score(job, query));
    ADD(header->full_scans, query->mode == CG_QUERY_FULL_SCAN && !job->unfiltered);
}

void cg_cpu_search(const cg_cpu *cpu, const cg_search *job)
{
    uint64_t queries = job->query_count;
    if (job->step == CG_SEARCH_ENCODE)
        cg_cpu_for_rows(cpu, queries, (uint64_t)job->index.dim * 8, encode_query, job);
    else if (job->step == CG_SEARCH_SCAN)
        cg_cpu_for_rows(cpu, cg_phase_tiles(job, job->queries[0].rows),
                        job->index.code_ld * queries * 4, scan_tile, job);
    else if (job->step == CG_SEARCH_TIGHTEN)
        cg_cpu_for_rows(cpu, queries, WORTH_A_THREAD, tighten, job);
    else if (job->step == CG_SEARCH_SCORE)
        cg_cpu_for_rows(cpu, queries * job->parts, WORTH_A_THREAD, score_part, job);
    else
        cg_cpu_for_rows(cpu, queries, (uint64_t)job->k * 100, select_best, job);
}
