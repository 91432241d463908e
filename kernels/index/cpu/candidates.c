#include "index/cpu/candidates.h"

#include "index/cpu/ladder.h"
#include "index/cpu/queries.h"
#include "index/cpu/twins.h"

static float least_key_of(const cg_batch *batch, const cg_findings *findings)
{
    return cg_best_is_full(&findings->best) ? findings->best.hits[0].key : batch->job->least_key;
}

static void add_to_pool(const cg_batch *batch, uint32_t number, const uint32_t *slots,
                        const float *keys, uint32_t count)
{
    const cg_hit_pool pool = batch->job->pool;
    const unsigned long long first = __atomic_fetch_add(pool.count, count, __ATOMIC_RELAXED);
    for (uint32_t i = 0; i < count && first + i < pool.capacity; i++)
        pool.hits[first + i] = (cg_hit){batch->scorer.view->ids[slots[i]], keys[i], number};
}

static void share(const cg_batch *batch, cg_pruned_query *query, const uint32_t *slots,
                  const float *keys, uint32_t count)
{
    cg_best *best = &query->shared;
    if (atomic_flag_test_and_set_explicit(&query->sharing, memory_order_acquire))
        return;
    cg_best_offer_rows(best, NULL, slots, keys, count);
    if (best->count > best->wanted + best->wanted / 4)
        cg_best_trim(best);
    if (cg_best_is_full(best))
        cg_raise_threshold(batch, query, best->hits[0].key);
    atomic_flag_clear_explicit(&query->sharing, memory_order_release);
}

// Of at most a block of rows.
static void keep(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                 const uint32_t *slots, const float *keys, uint32_t count)
{
    const cg_search *job = batch->job;
    const uint32_t number = query->exact.number;
    if (batch->doubt && !cg_all_finite(keys, count))
        __atomic_store_n(batch->doubt, 1, __ATOMIC_RELAXED);
    uint32_t places[CG_BLOCK_ROWS];
    float kept_keys[CG_BLOCK_ROWS];
    uint32_t kept =
        batch->scorer.loops->list_reaching(keys, count, least_key_of(batch, findings), places);
    if (kept < count || job->own_slots || job->masks.words) {
        const uint32_t own = job->own_slots ? job->own_slots[number] : CG_NO_SLOT;
        count = 0;
        for (uint32_t i = 0; i < kept; i++) {
            const uint32_t slot = slots[places[i]];
            kept_keys[count] = keys[places[i]];
            places[count] = slot;
            count += slot != own && cg_is_wanted(job->masks, number, slot);
        }
        slots = places;
        keys = kept_keys;
    }
    if (count && findings->shares)
        share(batch, query, slots, keys, count);
    if (job->k)
        cg_best_offer_rows(&findings->best, batch->scorer.view->ids, slots, keys, count);
    else if (count)
        add_to_pool(batch, number, slots, keys, count);
}

static uint64_t id_of(const cg_batch *batch, uint32_t slot)
{
    return batch->doubt ? slot : batch->scorer.view->ids[slot];
}

static void tighten(const cg_batch *batch, cg_pruned_query *query, const cg_findings *findings)
{
    if (cg_best_is_full(&findings->best))
        cg_raise_threshold(batch, query, findings->best.hits[0].key);
}

void cg_trim_hits(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings)
{
    cg_best_trim(&findings->best);
    tighten(batch, query, findings);
}

void cg_keep_hits(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                  const uint32_t *slots, const float *keys, uint32_t count)
{
    keep(batch, query, findings, slots, keys, count);
    findings->read += query->exact.reads_rows ? count : 0;
    tighten(batch, query, findings);
}

static float remembered_key(const cg_batch *batch, const cg_pruned_query *query,
                            cg_findings *findings, uint32_t original)
{
    const uint32_t cell = (original * 0x9E3779B9U >> 16) % CG_REMEMBERED_KEYS;
    if (findings->remembered[cell].slot != original) {
        findings->remembered[cell].slot = original;
        cg_exact_keys(&batch->scorer, &query->exact, &original, 1, &findings->remembered[cell].key);
        findings->read++;
    }
    return findings->remembered[cell].key;
}

// Scores at most a block of rows.
static void score_rows(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                       cg_twins *twins, const uint32_t *slots, uint32_t count)
{
    if (!count)
        return;
    uint32_t unread[CG_BLOCK_ROWS];
    float keys[CG_BLOCK_ROWS];
    if (twins && findings->eager && query->exact.reads_rows) {
        uint32_t copies[CG_BLOCK_ROWS];
        uint32_t left = 0;
        for (uint32_t i = 0; i < count; i++) {
            const uint32_t original = cg_original_of(&batch->scorer, twins, slots[i]);
            if (original == slots[i]) {
                unread[left++] = original;
                continue;
            }
            copies[i - left] = slots[i];
            keys[i - left] = remembered_key(batch, query, findings, original);
        }
        if (left < count)
            keep(batch, query, findings, copies, keys, count - left);
        slots = unread;
        count = left;
    }
    cg_exact_keys(&batch->scorer, &query->exact, slots, count, keys);
    cg_keep_hits(batch, query, findings, slots, keys, count);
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

static void score_in_turn(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                          cg_twins *twins, const cg_candidate *list, uint64_t count)
{
    const cg_best *best = &findings->best;
    for (uint64_t i = 0; i < count;) {
        const cg_candidate least = cg_candidate_of(cg_threshold_of(query), 0);
        // Near-duplicates tie once their keys are rounded, and then the ids decide unread.
        const cg_candidate least_to_win =
            findings->eager && cg_best_is_full(best)
                ? cg_candidate_of(cg_tie_threshold(batch, query, best->hits[0].key), 0)
                : 0;
        uint32_t slots[CG_BLOCK_ROWS];
        uint32_t taken = 0;
        for (; i < count && taken < CG_BLOCK_ROWS; i++) {
            slots[taken] = (uint32_t)list[i];
            taken += list[i] >= least &&
                     (list[i] >= least_to_win || id_of(batch, slots[taken]) < best->hits[0].id);
        }
        score_rows(batch, query, findings, twins, slots, taken);
    }
}

void cg_screen_given_keys(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                          const uint32_t *slots, uint32_t count, bool in_a_row)
{
    const cg_scorer *scorer = &batch->scorer;
    const float *given =
        scorer->parts[0].given_keys + (uint64_t)query->exact.number * scorer->view->slots;
    float gathered[CG_BLOCK_ROWS];
    for (uint32_t i = 0; !in_a_row && i < count; i++)
        gathered[i] = given[slots[i]];
    uint32_t left[CG_BLOCK_ROWS];
    const float least = least_key_of(batch, findings);
    const uint32_t reaching = scorer->loops->list_reaching(
        in_a_row ? given + slots[0] : gathered, count, least > -FLT_MAX ? least : -FLT_MAX, left);
    for (uint32_t i = 0; i < reaching; i++) {
        left[i] = slots[left[i]];
        gathered[i] = given[left[i]];
    }
    if (reaching)
        keep(batch, query, findings, left, gathered, reaching);
}

void cg_score_waiting(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                      cg_twins *twins)
{
    score_in_turn(batch, query, findings, twins, findings->waiting, findings->waiting_count);
    findings->waiting_count = 0;
}

void cg_settle(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
               cg_twins *twins)
{
    if (!findings->eager) {
        cg_candidate *list = findings->waiting;
        uint64_t count = sift(query, list, findings->waiting_count, list);
        const uint64_t best = count > findings->limit / 2 ? cg_min(batch->job->k, count) : 0;
        select_highest(list, count, best);
        score_in_turn(batch, query, findings, twins, list, best);
        cg_trim_hits(batch, query, findings);
        count = sift(query, list + best, count - best, list);
        if (query->refines && count > batch->most_waiting / 2)
            count = cg_refine(batch, query, list, count);
        findings->waiting_count = (uint32_t)count;
        findings->eager = count > batch->most_waiting / 2;
        findings->limit = (uint32_t)cg_min(cg_max(findings->limit, 3 * count), batch->most_waiting);
    }
    if (findings->eager) {
        cg_score_waiting(batch, query, findings, twins);
        findings->limit = 1;
    }
}

// A long list of one query's, whose bounds several threads replace by exact keys.
typedef struct shared_list {
    const cg_batch *batch;
    const cg_pruned_query *query;
    cg_candidate *list;
    uint64_t count;
    uint64_t piece_rows;
} shared_list;

static void score_block(void *argument, uint64_t block, unsigned thread)
{
    (void)thread;
    const shared_list *shared = argument;
    cg_candidate *list = shared->list + block * shared->piece_rows;
    const uint64_t count = cg_min(shared->count - block * shared->piece_rows, shared->piece_rows);
    uint32_t slots[CG_BLOCK_ROWS] = {0};
    float keys[CG_BLOCK_ROWS];
    for (uint64_t i = 0; i < count; i++)
        slots[i] = (uint32_t)list[i];
    cg_exact_keys(&shared->batch->scorer, &shared->query->exact, slots, count, keys);
    for (uint64_t i = 0; i < count; i++)
        list[i] = (uint64_t)cg_float_bits(keys[i]) << 32 | slots[i];
}

static void score_last(const cg_batch *batch, cg_pruned_query *query, cg_findings *findings,
                       cg_candidate *list, uint64_t count)
{
    const uint64_t ld = cg_scorer_ld(&batch->scorer);
    if (2 * (uint64_t)batch->query_count > batch->threads ||
        count * ld < 2 * (uint64_t)CG_PIECE_VALUES || !query->exact.reads_rows) {
        score_in_turn(batch, query, findings, NULL, list, count);
        return;
    }
    const uint64_t piece_rows = cg_round_up(CG_PIECE_VALUES / 2 / ld + 1, CG_KEYS_ABREAST);
    shared_list shared = {batch, query, list, count, cg_min(piece_rows, CG_BLOCK_ROWS)};
    cg_workers_run(batch->cpu->workers, cg_div_ceil(count, shared.piece_rows), score_block,
                   &shared);
    for (uint64_t first = 0; first < count; first += CG_BLOCK_ROWS) {
        const uint32_t rows = (uint32_t)cg_min(count - first, CG_BLOCK_ROWS);
        uint32_t slots[CG_BLOCK_ROWS];
        float keys[CG_BLOCK_ROWS];
        for (uint32_t i = 0; i < rows; i++) {
            slots[i] = (uint32_t)list[first + i];
            keys[i] = cg_float_from_bits((uint32_t)(list[first + i] >> 32));
        }
        keep(batch, query, findings, slots, keys, rows);
    }
    findings->read += count;
}

static void absorb(cg_findings *all, const cg_findings *slice)
{
    for (uint32_t i = 0; i < slice->best.count; i++)
        cg_best_offer(&all->best, slice->best.hits[i]);
    for (int plan = 0; plan <= CG_PLAN_DIRECT; plan++)
        all->rows_by_plan[plan] += slice->rows_by_plan[plan];
    all->refined += slice->refined;
    all->kept += slice->kept;
    all->read += slice->read;
    all->eager |= slice->eager;
}

// A query's plan is the one that most of its rows went through.
static void count_query(const cg_batch *batch, const cg_chunk *chunk, const cg_pruned_query *query,
                        cg_findings *all, cg_search_counters *counters)
{
    const uint64_t rows = query->exact.has_hits ? batch->rows : 0;
    uint64_t *by_plan = all->rows_by_plan;
    if (all->refined > by_plan[CG_PLAN_COARSE] / 2) {
        by_plan[CG_PLAN_FINE] += by_plan[CG_PLAN_COARSE];
        by_plan[CG_PLAN_COARSE] = 0;
    }
    cg_plan plan = chunk->plan;
    for (cg_plan other = CG_PLAN_COARSE; other <= CG_PLAN_DIRECT; other++)
        plan = by_plan[other] > by_plan[plan] ? other : plan;
    const uint64_t kept = all->kept + by_plan[CG_PLAN_DIRECT];
    const bool failed = chunk->plan != CG_PLAN_DIRECT && batch->job->k &&
                        (all->eager || !query->prunable) && kept > rows / 2;
    counters->queries[failed ? CG_PLAN_DIRECT : plan]++;
    counters->rows[CG_STAGE_SEARCHED] += rows;
    counters->rows[CG_STAGE_KEPT] += plan == CG_PLAN_COARSE ? cg_max(all->refined, kept) : kept;
    counters->rows[CG_STAGE_READ] += cg_min(all->read + by_plan[CG_PLAN_PRODUCT], rows);
    counters->rows[CG_STAGE_IN_FLOAT64] += cg_min(all->read, rows);
}

static void score_survivors(const cg_batch *batch, cg_pruned_query *query, cg_findings *all)
{
    cg_trim_hits(batch, query, all);
    // The slices' lists lie end to end, so the first can take them all.
    cg_candidate *list = all->waiting;
    uint64_t count = 0;
    for (uint32_t slice = 0; slice < batch->slices; slice++)
        count += sift(query, all[slice].waiting, all[slice].waiting_count, list + count);
    if (!count)
        return;
    const uint64_t best = cg_min(batch->job->k, count);
    select_highest(list, count, best);
    score_last(batch, query, all, list, best);
    cg_trim_hits(batch, query, all);
    count = sift(query, list + best, count - best, list);
    if (query->refines && !all->eager)
        count = cg_refine(batch, query, list, count);
    score_last(batch, query, all, list, count);
}

void cg_finish_query(const cg_batch *batch, uint32_t number, cg_search_counters *counters)
{
    const cg_search *job = batch->job;
    cg_pruned_query *query = &batch->queries[number];
    cg_findings *all = &batch->findings[(uint64_t)number * batch->slices];
    all->shares = false;
    for (uint32_t slice = 1; slice < batch->slices; slice++)
        absorb(all, &all[slice]);
    if (query->prunable)
        score_survivors(batch, query, all);
    if (batch->doubt && !(query->exact.finite && query->exact.reads_rows))
        __atomic_store_n(batch->doubt, 1, __ATOMIC_RELAXED);
    // The list is done with, and is longer than the hits.
    if (job->k)
        cg_best_write(&all->best, (cg_hit *)all->waiting, &job->results,
                      batch->first_line + query->exact.number, query->exact.finite,
                      job->scoring.as_distances);
    count_query(batch, &batch->chunks[number / batch->chunk_queries], query, all, counters);
}
