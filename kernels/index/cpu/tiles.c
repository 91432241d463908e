#include "index/cpu/tiles.h"

#include "index/cpu/candidates.h"

// What half of an L2 cache holds.
enum { CACHED_VALUES = 1 << 17 };

// The counterpart of decode_tile, for the stored rows.
static void centre_tile(const cg_index_loops *loops, const cg_row_list *rows, uint64_t first,
                        uint64_t depth, cg_tile_rows *tile, cg_next_reads *next)
{
    const cg_space_shape *shape = rows->shape;
    const cg_codes *codes = &rows->space->codes;
    const double *factors = codes->columns[CG_FACTORS_COLUMN];
    const uint64_t value_bytes = cg_traits_of(shape->storage).value_bytes;
    const uint8_t **line = next->lines;
    for (uint32_t r = 0; r < rows->count; r++) {
        const uint32_t slot = rows->slots[r];
        void *words = tile->words[r];
        const cg_rest rest =
            cg_rest_of_row(shape, cg_stored_row(rows->space->rows, shape, slot),
                           shape->metric == CG_COSINE ? factors[slot] : 1, codes->codebook);
        // Rows that are floats already have a shorter way.
        if (rest.storage == CG_STORAGE_F32 && isnormal((float)rest.factor)) {
            // A caller's rows are not padded.
            memset(tile->words[r] + depth - CG_ROW_ALIGNMENT, 0, CG_ROW_ALIGNMENT * sizeof(float));
            loops->centre_in_fp32((const float *)rest.values + first, (float)rest.factor,
                                  cg_narrow_mean(codes->codebook, shape) + first,
                                  cg_min(depth, shape->dim - first), words);
        } else {
            loops->centre(&rest, first, depth, 1, words);
        }
        const uint8_t *later =
            cg_stored_row(rows->space->rows, shape, rows->slots[r + loops->tile_rows]);
        for (uint64_t at = 0; at < depth * value_bytes; at += CG_CACHE_LINE)
            *line++ = later + first * value_bytes + at;
    }
    next->count = (uint64_t)(line - next->lines);
}

static void fill_tile(const cg_slice *s, const cg_row_list *rows, bool of_codes, uint64_t first,
                      uint64_t depth, cg_next_reads *next)
{
    const cg_index_loops *loops = s->batch->scorer.loops;
    cg_tile_rows *tile = &s->memory->rows;
    tile->columns = s->chunk->columns;
    if (of_codes)
        loops->decode_tile(rows, first, depth, tile, next);
    else
        centre_tile(loops, rows, first, depth, tile, next);
    for (next->done = 0; next->count % CG_LINES_AT_ONCE; next->count++)
        next->lines[next->count] = next->lines[0];
    for (uint32_t r = rows->count; r < loops->tile_rows; r++)
        memset(tile->words[r], 0, depth * sizeof(uint32_t));
}

static void bound_part_in_tiles(const cg_slice *s, uint32_t p, bool of_codes, const uint32_t *slots,
                                uint32_t count, cg_lane_bounds *uppers)
{
    const cg_index_loops *loops = s->batch->scorer.loops;
    const cg_row_list rows = cg_part_rows(s->batch, p, slots, count);
    const cg_lanes *lanes = of_codes ? &s->chunk->code_lanes[p] : &s->chunk->value_lanes[p];
    const uint64_t words = of_codes ? cg_code_words(rows.shape) : rows.shape->ld;
    const cg_codes *codes = &rows.space->codes;
    const uint32_t level = of_codes ? s->pace.level : CG_TOP_LEVEL;
    const uint64_t read =
        of_codes ? (uint64_t)cg_tile_rung(codes, rows.shape->dim, level).high * CG_BLOCK_WORDS
                 : words;
    if (!read)
        memset(&s->memory->sums, 0, count * sizeof s->memory->sums.whole[0]);
    for (uint64_t first = 0; first < read; first += CG_TILE_DEPTH) {
        const uint64_t depth = cg_min(read - first, CG_TILE_DEPTH);
        cg_next_reads next;
        fill_tile(s, &rows, of_codes, first, depth, &next);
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
    const cg_tile_terms terms = {.queries = &lanes->terms[level],
                                 .centres =
                                     of_codes && cg_has_centres(codes) ? lanes->centres : NULL,
                                 .columns = s->chunk->columns,
                                 .of_codes = of_codes,
                                 .weight = s->batch->weight_shares[p],
                                 .add = p > 0};
    loops->bound_tile(&rows, &s->memory->sums, &terms, uppers);
}

static void bound_one_tile(const cg_slice *s, bool of_codes, const uint32_t *slots, uint32_t count,
                           cg_lane_bounds *uppers)
{
    for (uint32_t p = 0; p < s->batch->scorer.part_count; p++) {
        if (!s->batch->scorer.parts[p].given_keys) {
            bound_part_in_tiles(s, p, of_codes, slots, count, uppers);
            continue;
        }
        if (p == 0)
            memset(uppers, 0, count * sizeof *uppers);
        for (uint32_t lane = 0; lane < s->chunk->count; lane++)
            for (uint32_t r = 0; s->queries[lane].prunable && r < count; r++)
                uppers[r][lane] += cg_given_bound(s->batch, p, &s->queries[lane], slots[r]);
    }
}

// A bound of NaN passes no threshold.
static void strike_unwanted(const cg_slice *s, uint32_t slot, float *uppers)
{
    const uint64_t all = UINT64_MAX >> (CG_CHUNK_QUERIES - s->chunk->count);
    for (uint64_t lanes = all ^ cg_lanes_wanting(s->batch, s->chunk, slot); lanes;
         lanes &= lanes - 1)
        uppers[__builtin_ctzll(lanes)] = NAN;
}

void cg_bound_in_tiles(const cg_slice *s, cg_plan plan, const uint32_t *slots, uint32_t count,
                       cg_lane_bounds *uppers)
{
    const uint32_t tile_rows = s->batch->scorer.loops->tile_rows;
    for (uint32_t first = 0; first < count; first += tile_rows)
        bound_one_tile(s, plan == CG_PLAN_FINE, slots + first,
                       (uint32_t)cg_min(count - first, tile_rows), uppers + first);
    for (uint32_t r = 0; s->batch->job->masks.words && r < count; r++)
        strike_unwanted(s, slots[r], uppers[r]);
}

// With `cutoffs`, a row must reach those as well.
static void sift(const cg_slice *s, uint32_t count, cg_lane_bounds *uppers, const float *cutoffs,
                 uint64_t *passed)
{
    _Alignas(64) cg_lane_bounds thresholds;
    for (uint32_t lane = 0; lane < CG_CHUNK_QUERIES; lane++) {
        const bool pruned = lane < s->chunk->count && s->queries[lane].prunable;
        thresholds[lane] = pruned ? cg_threshold_of(&s->queries[lane]) : NAN;
        if (pruned && cutoffs && cutoffs[lane] > thresholds[lane])
            thresholds[lane] = cutoffs[lane];
    }
    s->batch->scorer.loops->sift_lanes(uppers[0], count, thresholds, s->chunk->columns, passed);
}

static uint64_t collect(const cg_slice *s, const uint32_t *slots, uint32_t count,
                        cg_lane_bounds *uppers, const float *cutoffs)
{
    uint64_t passed[CG_BLOCK_ROWS];
    uint64_t pairs = 0;
    sift(s, count, uppers, cutoffs, passed);
    for (uint32_t r = 0; r < count; r++) {
        for (uint64_t bits = passed[r]; bits; bits &= bits - 1, pairs++) {
            const uint32_t lane = (uint32_t)__builtin_ctzll(bits);
            cg_findings *findings = cg_findings_of(s, lane);
            findings->waiting[findings->waiting_count++] =
                cg_candidate_of(uppers[r][lane], slots[r]);
            findings->kept++;
            uppers[r][lane] = NAN;
        }
    }
    return pairs;
}

uint64_t cg_collect(const cg_slice *s, const uint32_t *slots, uint32_t count,
                    cg_lane_bounds *uppers)
{
    return collect(s, slots, count, uppers, NULL);
}

uint64_t cg_collect_climbers(const cg_slice *s, const uint32_t *slots, uint32_t count,
                             cg_lane_bounds *uppers)
{
    uint64_t passed[CG_BLOCK_ROWS];
    uint64_t pairs = 0;
    sift(s, count, uppers, NULL, passed);
    for (uint32_t r = 0; r < count; r++) {
        for (uint64_t bits = passed[r]; bits; bits &= bits - 1, pairs++) {
            cg_findings *findings = cg_findings_of(s, (uint64_t)__builtin_ctzll(bits));
            findings->climbers[findings->climber_count++] = slots[r];
        }
    }
    return pairs;
}

void cg_score_promising(const cg_slice *s, const uint32_t *slots, uint32_t count,
                        cg_lane_bounds *uppers)
{
    const cg_batch *batch = s->batch;
    const uint64_t hands = cg_min(CG_HANDS_PER_HIT * (uint64_t)batch->job->k, count / 2);
    _Alignas(64) cg_lane_bounds cutoffs;
    // Codes leave well over k rows to read. If these are all the rows, that is cheapest now.
    const bool is_all = s->chunk->plan == CG_PLAN_FINE && count == batch->rows;
    const uint32_t rank = batch->job->k + (is_all ? batch->job->k / 2 : 0);
    if (hands < rank)
        return;
    batch->scorer.loops->rank_lanes(uppers[0], count, s->chunk->columns, rank, hands, uppers[count],
                                    cutoffs);
    // Where queries want the same rows, they read them while the cache holds them.
    const uint64_t blocks =
        (uint64_t)batch->job->k * s->chunk->count < count
            ? count
            : cg_div_ceil(CACHED_VALUES / CG_BLOCK_ROWS, cg_scorer_ld(&batch->scorer));
    for (uint32_t first = 0; first < count; first += CG_BLOCK_ROWS) {
        const uint32_t rows = (uint32_t)cg_min(count - first, CG_BLOCK_ROWS);
        collect(s, slots + first, rows, uppers + first, cutoffs);
        const bool now = first + rows == count || (first / CG_BLOCK_ROWS + 1) % blocks == 0;
        for (uint32_t lane = 0; lane < s->chunk->count; lane++)
            if (now || cg_findings_of(s, lane)->waiting_count >= batch->most_waiting)
                cg_score_waiting(batch, &s->queries[lane], cg_findings_of(s, lane), s->twins);
    }
    for (uint32_t lane = 0; lane < s->chunk->count; lane++)
        cg_trim_hits(batch, &s->queries[lane], cg_findings_of(s, lane));
}
