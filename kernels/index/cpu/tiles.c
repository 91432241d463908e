// Bounds for a batch, from tiles of whole codes or of the centred rows themselves.
#include "index/cpu/scan.h"

// What half of an L2 cache holds.
enum { CACHED_VALUES = 1 << 17 };

// Lays out `depth` words of each row, from word `first` on.
static void pack_rows(const cg_scan *s, const cg_row_list *rows, bool of_codes, uint64_t first,
                      uint64_t depth)
{
    const cg_index_loops *loops = s->wave->scorer.loops;
    const cg_codes *codes = &rows->space->codes;
    const uint64_t bytes = cg_plane_bytes(rows->shape);
    const double *factors = codes->columns[CG_UNIT_FACTORS];
    for (uint32_t r = 0; r < rows->count; r++) {
        const uint32_t slot = rows->slots[r];
        void *words = s->memory->rows.words[r];
        if (of_codes) {
            loops->unpack(cg_plane_of(codes, CG_HIGH_PLANE, bytes, slot) + 2 * first,
                          cg_plane_of(codes, CG_LOW_PLANE, bytes, slot) + 2 * first, 2 * depth,
                          loops->tile_flip, words);
            continue;
        }
        const cg_rest rest =
            cg_rest_of_row(rows->shape, cg_stored_row(rows->space->rows, rows->shape, slot),
                           rows->shape->metric == CG_COSINE ? factors[slot] : 1, codes->codebook);
        if (rest.storage == CG_STORAGE_F32 && isnormal((float)rest.factor))
            loops->centre_in_fp32((const float *)rest.values + first, (float)rest.factor,
                                  cg_narrow_mean(codes->codebook, rows->shape) + first, depth,
                                  words);
        else
            loops->centre(&rest, first, depth, 1, words);
    }
    for (uint32_t r = rows->count; r < loops->tile_rows; r++)
        memset(s->memory->rows.words[r], 0, depth * sizeof(uint32_t));
}

// Lists what pack_rows() will read of the next tile's rows.
static void list_next_reads(const cg_scan *s, const cg_row_list *rows, bool of_codes,
                            uint64_t first, uint64_t depth, cg_next_reads *next)
{
    const uint32_t tile_rows = s->wave->scorer.loops->tile_rows;
    const uint64_t value_bytes = cg_traits_of(rows->shape->storage).value_bytes;
    const uint64_t bytes = cg_plane_bytes(rows->shape);
    next->count = next->piece = next->offset = 0;
    next->bytes = depth * (of_codes ? 2 : value_bytes);
    for (uint32_t r = 0; r < rows->count; r++) {
        const uint32_t slot = rows->slots[r + tile_rows];
        for (int plane = CG_HIGH_PLANE; of_codes && plane <= CG_LOW_PLANE; plane++)
            next->starts[next->count++] =
                cg_plane_of(&rows->space->codes, plane, bytes, slot) + 2 * first;
        if (!of_codes)
            next->starts[next->count++] =
                (const uint8_t *)cg_stored_row(rows->space->rows, rows->shape, slot) +
                first * value_bytes;
    }
}

static void bound_part_in_tiles(const cg_scan *s, uint32_t p, bool of_codes, const uint32_t *slots,
                                uint32_t count, cg_lane_bounds *uppers)
{
    const cg_index_loops *loops = s->wave->scorer.loops;
    const cg_row_list rows = cg_part_rows(s, p, slots, count);
    const cg_lanes *lanes = of_codes ? &s->chunk->code_lanes[p] : &s->chunk->value_lanes[p];
    const uint64_t words = of_codes ? cg_plane_bytes(rows.shape) / 2 : rows.shape->ld;
    for (uint64_t first = 0; first < words; first += CG_TILE_DEPTH) {
        const uint64_t depth = cg_min(words - first, CG_TILE_DEPTH);
        cg_next_reads next;
        pack_rows(s, &rows, of_codes, first, depth);
        list_next_reads(s, &rows, of_codes, first, depth, &next);
        for (uint64_t column = 0; column < s->chunk->columns; column += loops->tile_columns) {
            const uint32_t *queries =
                lanes->words +
                cg_lane_words(s->chunk, of_codes, column * words + first * loops->tile_columns);
            if (of_codes && s->chunk->in_runs)
                loops->tile_in_runs(&s->memory->rows, queries, depth, first > 0, &s->memory->sums,
                                    column, &next);
            else
                loops->tile(&s->memory->rows, queries, depth, of_codes, first > 0, &s->memory->sums,
                            column, &next);
        }
    }
    loops->bound_tile(&rows, &s->memory->sums, of_codes, &lanes->terms, s->chunk->columns,
                      s->wave->weights[p], p > 0, uppers);
}

static void bound_one_tile(const cg_scan *s, bool of_codes, const uint32_t *slots, uint32_t count,
                           cg_lane_bounds *uppers)
{
    for (uint32_t p = 0; p < s->wave->scorer.part_count; p++) {
        if (!s->wave->scorer.parts[p].given_keys) {
            bound_part_in_tiles(s, p, of_codes, slots, count, uppers);
            continue;
        }
        if (p == 0)
            memset(uppers, 0, count * sizeof *uppers);
        for (uint32_t lane = 0; lane < s->chunk->count; lane++)
            for (uint32_t r = 0; s->queries[lane].prunable && r < count; r++)
                uppers[r][lane] += cg_given_bound(s, p, lane, slots[r]);
    }
}

void cg_bound_in_tiles(const cg_scan *s, cg_plan plan, const uint32_t *slots, uint32_t count,
                       cg_lane_bounds *uppers)
{
    const uint32_t tile_rows = s->wave->scorer.loops->tile_rows;
    for (uint32_t first = 0; first < count; first += tile_rows)
        bound_one_tile(s, plan == CG_PLAN_FINE, slots + first,
                       (uint32_t)cg_min(count - first, tile_rows), uppers + first);
}

// With `cutoffs`, a row must reach those as well.
static void collect(const cg_scan *s, const uint32_t *slots, uint32_t count, cg_lane_bounds *uppers,
                    const float *cutoffs)
{
    _Alignas(64) cg_lane_bounds thresholds;
    uint64_t passed[CG_BLOCK_ROWS];
    for (uint32_t lane = 0; lane < CG_CHUNK_QUERIES; lane++) {
        const bool pruned = lane < s->chunk->count && s->queries[lane].prunable;
        thresholds[lane] = pruned ? cg_threshold_of(&s->queries[lane]) : NAN;
        if (pruned && cutoffs && cutoffs[lane] > thresholds[lane])
            thresholds[lane] = cutoffs[lane];
    }
    s->wave->scorer.loops->sift_lanes(uppers[0], count, thresholds, s->chunk->columns, passed);
    for (uint32_t r = 0; r < count; r++) {
        for (uint64_t bits = passed[r]; bits; bits &= bits - 1) {
            const uint32_t lane = (uint32_t)__builtin_ctzll(bits);
            cg_findings *findings = cg_findings_of(s, lane);
            findings->waiting[findings->waiting_count++] =
                cg_candidate_of(uppers[r][lane], slots[r]);
            findings->kept++;
            uppers[r][lane] = NAN;
        }
    }
}

void cg_collect(const cg_scan *s, const uint32_t *slots, uint32_t count, cg_lane_bounds *uppers)
{
    collect(s, slots, count, uppers, NULL);
}

void cg_score_promising(const cg_scan *s, const uint32_t *slots, uint32_t count,
                        cg_lane_bounds *uppers)
{
    const cg_wave *wave = s->wave;
    const uint64_t groups = cg_min(CG_GROUPS_PER_HIT * (uint64_t)wave->job->k, count / 2);
    _Alignas(64) cg_lane_bounds cutoffs;
    // Codes leave well over k rows to read. If these are all the rows, that is cheapest now.
    const bool is_all = s->chunk->plan == CG_PLAN_FINE && count == wave->rows;
    const uint32_t rank = wave->job->k + (is_all ? wave->job->k / 2 : 0);
    if (groups < rank)
        return;
    wave->scorer.loops->rank_lanes(uppers[0], count, s->chunk->columns, rank, groups, uppers[count],
                                   cutoffs);
    // Where queries want the same rows, they read them while the cache holds them.
    const uint64_t blocks =
        (uint64_t)wave->job->k * s->chunk->count < count
            ? count
            : cg_div_ceil(CACHED_VALUES / CG_BLOCK_ROWS, cg_scorer_ld(&wave->scorer));
    for (uint32_t first = 0; first < count; first += CG_BLOCK_ROWS) {
        const uint32_t rows = (uint32_t)cg_min(count - first, CG_BLOCK_ROWS);
        collect(s, slots + first, rows, uppers + first, cutoffs);
        const bool now = first + rows == count || (first / CG_BLOCK_ROWS + 1) % blocks == 0;
        for (uint32_t lane = 0; lane < s->chunk->count; lane++)
            if (now || cg_findings_of(s, lane)->waiting_count >= wave->most_waiting)
                cg_score_waiting(wave, &s->queries[lane], cg_findings_of(s, lane), s->twins);
    }
    for (uint32_t lane = 0; lane < s->chunk->count; lane++)
        cg_trim_hits(wave, &s->queries[lane], cg_findings_of(s, lane));
}
