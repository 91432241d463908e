// Scores the rows that a scan kept. They wait as long as they can, since the threshold only rises:
// most are dropped later without being read.
#include "index/cpu/pruning.h"

// Fewer values than this are not worth another thread.
enum { VALUES_PER_PIECE = 1 << 18 };

static void keep(const cg_wave *wave, const cg_pruned_query *query, cg_findings *findings,
                 uint32_t slot, float key)
{
    const cg_search *job = wave->job;
    const cg_best *best = &findings->best;
    const uint32_t number = query->exact.number;
    if (!(key >= job->least_key) || (job->own_slots && job->own_slots[number] == slot) ||
        (cg_best_is_full(best) && key < best->hits[0].key))
        return;
    const cg_hit hit = {wave->scorer.view->ids[slot], key, number};
    if (job->k) {
        cg_best_offer(&findings->best, hit);
        return;
    }
    const unsigned long long place = __atomic_fetch_add(job->pool.count, 1, __ATOMIC_RELAXED);
    if (place < job->pool.capacity)
        job->pool.hits[place] = hit;
}

static void tighten(const cg_wave *wave, cg_pruned_query *query, const cg_findings *findings)
{
    if (cg_best_is_full(&findings->best))
        cg_raise_threshold(wave, query, findings->best.hits[0].key);
}

void cg_trim_hits(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings)
{
    cg_best_trim(&findings->best);
    tighten(wave, query, findings);
}

void cg_keep_hits(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings,
                  const uint32_t *slots, const float *keys, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        keep(wave, query, findings, slots[i], keys[i]);
    findings->read += query->exact.reads_rows ? count : 0;
    tighten(wave, query, findings);
}

static float remembered_key(const cg_wave *wave, const cg_pruned_query *query,
                            cg_findings *findings, uint32_t original)
{
    const uint32_t cell = (original * 0x9E3779B9U >> 16) % CG_REMEMBERED_KEYS;
    if (findings->remembered[cell].slot != original) {
        findings->remembered[cell].slot = original;
        cg_exact_keys(&wave->scorer, &query->exact, &original, 1, &findings->remembered[cell].key);
        findings->read++;
    }
    return findings->remembered[cell].key;
}

// Scores at most a block of rows.
static void score_rows(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings,
                       cg_twins *twins, const uint32_t *slots, uint32_t count)
{
    uint32_t unread[CG_BLOCK_ROWS] = {0};
    float keys[CG_BLOCK_ROWS] = {0};
    if (twins && findings->eager && query->exact.reads_rows) {
        uint32_t left = 0;
        for (uint32_t i = 0; i < count; i++) {
            const uint32_t original = cg_original_of(&wave->scorer, twins, slots[i]);
            if (original == slots[i])
                unread[left++] = original;
            else
                keep(wave, query, findings, slots[i],
                     remembered_key(wave, query, findings, original));
        }
        slots = unread;
        count = left;
    }
    cg_exact_keys(&wave->scorer, &query->exact, slots, count, keys);
    cg_keep_hits(wave, query, findings, slots, keys, count);
}

// Copies the candidates that still reach the threshold, and returns their number.
static uint64_t sift(const cg_pruned_query *query, const cg_candidate *from, uint64_t count,
                     cg_candidate *to)
{
    const cg_candidate least = cg_candidate_of(cg_threshold_of(query), 0);
    uint64_t left = 0;
    for (uint64_t i = 0; i < count; i++) {
        const cg_candidate candidate = from[i];
        to[left] = candidate;
        left += candidate >= least;
    }
    return left;
}

// Moves the highest `wanted` to the front. No two are equal, since their slots differ.
static void select_highest(cg_candidate *list, uint64_t count, uint64_t wanted)
{
    for (uint64_t seed = count; wanted && wanted < count;) {
        seed = seed * 6364136223846793005U + 1442695040888963407U;
        const uint64_t chosen = (seed >> 33) % count;
        const cg_candidate pivot = list[chosen];
        list[chosen] = list[count - 1];
        uint64_t higher = 0;
        for (uint64_t i = 0; i + 1 < count; i++) {
            const cg_candidate candidate = list[i];
            list[i] = list[higher];
            list[higher] = candidate;
            higher += candidate > pivot;
        }
        list[count - 1] = list[higher];
        list[higher] = pivot;
        if (wanted <= higher) {
            count = higher;
        } else {
            list += higher + 1;
            count -= higher + 1;
            wanted -= higher + 1;
        }
    }
}

static void score_in_turn(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings,
                          cg_twins *twins, const cg_candidate *list, uint64_t count)
{
    const cg_best *best = &findings->best;
    for (uint64_t i = 0; i < count;) {
        const cg_candidate least = cg_candidate_of(cg_threshold_of(query), 0);
        // Near-duplicates tie once their keys are rounded, and then the ids decide unread.
        const cg_candidate least_to_win =
            findings->eager && cg_best_is_full(best)
                ? cg_candidate_of(cg_tie_threshold(wave, query, best->hits[0].key), 0)
                : 0;
        uint32_t slots[CG_BLOCK_ROWS];
        uint32_t taken = 0;
        for (; i < count && taken < CG_BLOCK_ROWS; i++) {
            slots[taken] = (uint32_t)list[i];
            taken += list[i] >= least && (list[i] >= least_to_win ||
                                          wave->scorer.view->ids[slots[taken]] < best->hits[0].id);
        }
        score_rows(wave, query, findings, twins, slots, taken);
    }
}

void cg_score_waiting(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings,
                      cg_twins *twins)
{
    score_in_turn(wave, query, findings, twins, findings->waiting, findings->waiting_count);
    findings->waiting_count = 0;
}

void cg_settle(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings, cg_twins *twins)
{
    if (!findings->eager) {
        cg_candidate *list = findings->waiting;
        uint64_t count = sift(query, list, findings->waiting_count, list);
        const uint64_t best = count > findings->limit / 2 ? cg_min(wave->job->k, count) : 0;
        select_highest(list, count, best);
        score_in_turn(wave, query, findings, twins, list, best);
        cg_trim_hits(wave, query, findings);
        count = sift(query, list + best, count - best, list);
        if (query->looks_again && count > wave->most_waiting / 2)
            count = cg_look_again(wave, query, list, count);
        findings->waiting_count = (uint32_t)count;
        findings->eager = count > wave->most_waiting / 2;
        findings->limit = (uint32_t)cg_min(cg_max(findings->limit, 3 * count), wave->most_waiting);
    }
    if (findings->eager) {
        cg_score_waiting(wave, query, findings, twins);
        findings->limit = 1;
    }
}

// A long list of one query's, whose bounds several threads replace by exact keys.
typedef struct shared_list {
    const cg_wave *wave;
    const cg_pruned_query *query;
    cg_candidate *list;
    uint64_t count;
} shared_list;

static void score_block(void *argument, uint64_t block, unsigned thread)
{
    (void)thread;
    const shared_list *shared = argument;
    cg_candidate *list = shared->list + block * CG_BLOCK_ROWS;
    const uint64_t count = cg_min(shared->count - block * CG_BLOCK_ROWS, CG_BLOCK_ROWS);
    uint32_t slots[CG_BLOCK_ROWS] = {0};
    float keys[CG_BLOCK_ROWS];
    for (uint64_t i = 0; i < count; i++)
        slots[i] = (uint32_t)list[i];
    cg_exact_keys(&shared->wave->scorer, &shared->query->exact, slots, count, keys);
    for (uint64_t i = 0; i < count; i++)
        list[i] = (uint64_t)cg_float_bits(keys[i]) << 32 | slots[i];
}

static void score_last(const cg_wave *wave, cg_pruned_query *query, cg_findings *findings,
                       cg_candidate *list, uint64_t count)
{
    if (wave->query_count >= wave->shares ||
        count * cg_scorer_ld(&wave->scorer) < VALUES_PER_PIECE || !query->exact.reads_rows) {
        score_in_turn(wave, query, findings, NULL, list, count);
        return;
    }
    shared_list shared = {wave, query, list, count};
    cg_workers_run(wave->cpu->workers, cg_div_ceil(count, CG_BLOCK_ROWS), score_block, &shared);
    for (uint64_t i = 0; i < count; i++)
        keep(wave, query, findings, (uint32_t)list[i],
             cg_float_from_bits((uint32_t)(list[i] >> 32)));
    findings->read += count;
}

static void absorb(cg_findings *all, const cg_findings *share)
{
    for (uint32_t i = 0; i < share->best.count; i++)
        cg_best_offer(&all->best, share->best.hits[i]);
    for (int plan = 0; plan <= CG_PLAN_DIRECT; plan++)
        all->rows_by_plan[plan] += share->rows_by_plan[plan];
    all->refined += share->refined;
    all->kept += share->kept;
    all->read += share->read;
    all->eager |= share->eager;
}

// A query's plan is the one that most of its rows went through.
static void count_query(const cg_wave *wave, const cg_chunk *chunk, const cg_pruned_query *query,
                        cg_findings *all, cg_search_counters *counters)
{
    const uint64_t rows = query->exact.finite ? wave->rows : 0;
    uint64_t *by_plan = all->rows_by_plan;
    if (all->refined > by_plan[CG_PLAN_COARSE] / 2) {
        by_plan[CG_PLAN_FINE] += by_plan[CG_PLAN_COARSE];
        by_plan[CG_PLAN_COARSE] = 0;
    }
    cg_plan plan = chunk->plan;
    for (cg_plan other = CG_PLAN_COARSE; other <= CG_PLAN_DIRECT; other++)
        plan = by_plan[other] > by_plan[plan] ? other : plan;
    const uint64_t kept = all->kept + by_plan[CG_PLAN_DIRECT];
    const bool failed = chunk->plan != CG_PLAN_DIRECT && wave->job->k &&
                        (all->eager || !query->prunable) && kept > rows / 2;
    counters->queries[failed ? CG_PLAN_DIRECT : plan]++;
    counters->rows[CG_STAGE_SEARCHED] += rows;
    counters->rows[CG_STAGE_KEPT] += plan == CG_PLAN_COARSE ? cg_max(all->refined, kept) : kept;
    counters->rows[CG_STAGE_READ] += cg_min(all->read + by_plan[CG_PLAN_PRODUCT], rows);
    counters->rows[CG_STAGE_IN_FLOAT64] += cg_min(all->read, rows);
}

void cg_finish_query(const cg_wave *wave, uint32_t number, cg_search_counters *counters)
{
    const cg_search *job = wave->job;
    cg_pruned_query *query = &wave->queries[number];
    cg_findings *all = &wave->findings[(uint64_t)number * wave->shares];
    for (uint32_t share = 1; share < wave->shares; share++)
        absorb(all, &all[share]);
    cg_trim_hits(wave, query, all);
    // The shares' lists lie end to end, so the first can take them all.
    cg_candidate *list = all->waiting;
    uint64_t count = 0;
    for (uint32_t share = 0; share < wave->shares; share++)
        count += sift(query, all[share].waiting, all[share].waiting_count, list + count);
    const uint64_t best = cg_min(job->k, count);
    select_highest(list, count, best);
    score_last(wave, query, all, list, best);
    cg_trim_hits(wave, query, all);
    count = sift(query, list + best, count - best, list);
    if (query->looks_again && !all->eager)
        count = cg_look_again(wave, query, list, count);
    score_last(wave, query, all, list, count);
    // The list is done with, and is longer than the hits.
    if (job->k)
        cg_best_write(&all->best, (cg_hit *)list, &job->results,
                      wave->first_line + query->exact.number, query->exact.finite,
                      job->scoring.as_distances);
    count_query(wave, &wave->chunks[number / wave->chunk_queries], query, all, counters);
}
