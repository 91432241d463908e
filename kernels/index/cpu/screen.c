#include "index/cpu/screen.h"

#include "index/cpu/candidates.h"

// Where most rows pass, so many blocks are scored without trying.
enum { PAUSE_BLOCKS = 3 };
// With fewer rows for each hit, too many pass.
enum { LEAST_ROWS_PER_HIT = 16 };

static bool can_screen(const cg_slice *s, uint32_t lane)
{
    const double squares = s->queries[lane].exact.squares[0];
    return cg_best_is_full(&cg_findings_of(s, lane)->best) &&
           squares >= 1 / (double)CG_MOST_SCREENED_SQUARES &&
           squares <= (double)CG_MOST_SCREENED_SQUARES;
}

// Returns how many rows it scored.
static uint32_t screen_lane(const cg_slice *s, uint32_t lane, const uint32_t *slots, uint32_t count,
                            const float *dots, const float *squares)
{
    const cg_scorer *scorer = &s->batch->scorer;
    const cg_space_shape *shape = &scorer->parts[0].shape;
    cg_pruned_query *query = &s->queries[lane];
    cg_findings *findings = cg_findings_of(s, lane);
    const cg_screen screen = {shape->metric, (float)query->exact.squares[0],
                              findings->best.hits[0].key,
                              (float)(4 * cg_basis_product_error(shape->dim))};
    float verdicts[CG_BLOCK_ROWS];
    uint32_t left[CG_BLOCK_ROWS];
    scorer->loops->screen(&screen, dots, squares, count, verdicts);
    count = scorer->loops->list_reaching(verdicts, count, 0, left);
    for (uint32_t i = 0; i < count; i++)
        left[i] += slots[0];
    if (count) {
        cg_exact_keys(scorer, &query->exact, left, count, verdicts);
        cg_keep_hits(s->batch, query, findings, left, verdicts, count);
    }
    return count;
}

uint64_t cg_screen_rows(cg_slice *s, const uint32_t *slots, uint32_t count, uint64_t lanes)
{
    // One query waits for memory either way.
    if (s->chunk->count == 1 || s->batch->rows < LEAST_ROWS_PER_HIT * (uint64_t)s->batch->job->k)
        return lanes;
    if (s->pace.pause) {
        s->pace.pause--;
        return lanes;
    }
    uint64_t screened = 0;
    for (uint64_t bits = lanes; bits; bits &= bits - 1)
        screened |= can_screen(s, (uint32_t)__builtin_ctzll(bits)) ? bits & (0 - bits) : 0;
    if (!screened)
        return lanes;
    const cg_part *part = s->batch->scorer.parts;
    const cg_operand queries = {.data = part->queries + s->queries[0].exact.number * part->query_ld,
                                .rows = s->chunk->count,
                                .ld = part->query_ld};
    const cg_operand rows = {
        .data = cg_stored_row(s->batch->scorer.view->spaces[0].rows, &part->shape, slots[0]),
        .rows = count,
        .ld = part->shape.row_bytes / sizeof(float)};
    float *dots = s->memory->uppers[0];
    float squares[CG_BLOCK_ROWS];
    s->batch->cpu->simd->dots(&queries, &rows, part->shape.dim, dots, CG_BLOCK_ROWS, squares);
    uint64_t scored = 0;
    for (uint64_t bits = screened; bits; bits &= bits - 1) {
        const uint32_t lane = (uint32_t)__builtin_ctzll(bits);
        scored +=
            screen_lane(s, lane, slots, count, dots + (uint64_t)lane * CG_BLOCK_ROWS, squares);
    }
    if (3 * scored > (uint64_t)count * (uint64_t)__builtin_popcountll(screened))
        s->pace.pause = PAUSE_BLOCKS;
    return lanes & ~screened;
}
