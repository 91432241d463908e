#include "index/cpu/query_code.h"

typedef struct encoded {
    int8_t *values;
    cg_query_measures measures;
    cg_block_measures blocks[CG_MOST_AXIS_BLOCKS];
    // Of the weighted values in so many blocks. The last is of all, however many there are.
    uint32_t sums[CG_MOST_AXIS_BLOCKS + 1];
} encoded;

static void encode_on_axes(const cg_coding *from, uint32_t limit, cg_code_lines lines, encoded *to)
{
    const cg_basis *basis = from->codes->basis;
    const uint32_t count = cg_code_blocks(from->shape->dim);
    cg_turned turned = {from->products, from->shape->dim, .unit = from->measures.code.length};
    for (uint32_t b = 0; b < count; b++)
        turned.gains[b] = (double)basis->spreads[b] / (b ? 1 : basis->lead_weight);
    cg_block_sizes sizes[CG_MOST_AXIS_BLOCKS];
    to->measures.code.scale = from->loops->encode_turned(&turned, limit, lines, sizes);
    for (uint32_t b = 0; b < count; b++) {
        const double weight = b ? 1 : basis->lead_weight;
        to->blocks[b] = (cg_block_measures){cg_rounded_up(sizes[b].length * weight),
                                            cg_rounded_up(sizes[b].fine_error * weight)};
    }
}

static void encode(const cg_coding *from, uint32_t limit, int8_t *values, encoded *to)
{
    const uint64_t blocks = cg_code_blocks(from->shape->dim);
    uint8_t *planes = (uint8_t *)from->scratch;
    const cg_code_lines lines = {planes, planes + blocks * CG_PLANE_BLOCK, CG_PLANE_BLOCK};
    to->values = values;
    to->measures = from->measures;
    if (cg_has_axes(from->codes))
        encode_on_axes(from, limit, lines, to);
    else
        from->loops->encode(&from->rest, limit, 0, lines, &to->measures.code);
    from->loops->unpack(lines, blocks, 0x80, values);
    uint32_t sum = 0;
    memset(to->sums, 0, sizeof to->sums);
    for (uint64_t b = 0; b < blocks; b++, values += CG_CODE_BLOCK) {
        int16_t own = 0;
        for (uint64_t i = 0; i < CG_CODE_BLOCK; i++)
            own = (int16_t)(own + values[i]);
        sum += (uint32_t)(own * (b ? 1 : cg_lead_weight(from->codes)));
        to->sums[cg_min(b + 1, CG_MOST_AXIS_BLOCKS)] = sum;
    }
}

static void find_rungs(const cg_coding *from, const encoded *code, bool for_tiles,
                       cg_query_rung *at)
{
    for (uint32_t level = 0; level < CG_LEVELS; level++) {
        const cg_rung rung =
            (for_tiles ? cg_tile_rung : cg_rung_at)(from->codes, from->shape->dim, level);
        if (level && rung.high == at[level - 1].rung.high && rung.low == at[level - 1].rung.low) {
            at[level] = at[level - 1];
            continue;
        }
        // A stored value has 128 added, and a low nibble that is not read counts as 8.
        at[level] = (cg_query_rung){
            cg_query_terms_at(from->shape, from->codes, &code->measures, code->blocks, rung), rung,
            120 * code->sums[cg_min(rung.high, CG_MOST_AXIS_BLOCKS)] +
                8 * code->sums[cg_min(rung.low, CG_MOST_AXIS_BLOCKS)]};
    }
}

static void rate_centres(const cg_coding *from, float *centres)
{
    const double slack = cg_centre_slack(from->shape, from->codes, &from->measures);
    const double unit = (from->shape->metric == CG_L2 ? 2 : 1) * from->measures.code.length;
    centres[0] = (float)slack;
    for (uint32_t i = 0; i < from->codes->basis_rows; i++)
        centres[i + 1] = (float)((double)from->products[i] * unit + slack);
}

void cg_fill_lane(const cg_index_loops *loops, cg_lanes *lanes, uint64_t lane, const void *words,
                  uint64_t depth)
{
    const uint64_t width = loops->tile_columns;
    const uint64_t given = words ? depth : 0;
    uint32_t *place = lanes->words + lane / width * depth * width + lane % width;
    for (uint64_t k = given; k < depth; k++)
        place[k * width] = 0;
#pragma GCC unroll 4
    for (uint64_t k = 0; k < given; k++)
        memcpy(place + k * width, (const char *)words + k * sizeof *place, sizeof *place);
}

// Goes from the finest code to one whose runs are light enough.
static void encode_for_runs(const cg_coding *from, int8_t *values, encoded *code)
{
    const uint64_t words = cg_code_words(from->shape);
    uint64_t limit = CG_CODE_LIMIT;
    uint64_t heaviest = cg_max(cg_heaviest_run(code->values, words), 1);
    do {
        limit = cg_min(limit * CG_RUN_WEIGHT / heaviest, from->loops->tile_code_limit);
        encode(from, (uint32_t)limit, values, code);
        heaviest = cg_heaviest_run(values, words);
    } while (heaviest > CG_RUN_WEIGHT);
}

static void fill_code_lane(const cg_coding *from, const cg_chunk *chunk, cg_lanes *lanes,
                           uint32_t lane, encoded *code)
{
    const cg_index_loops *loops = from->loops;
    const uint64_t words = cg_code_words(from->shape);
    int8_t *coarser = from->scratch + 4 * words;
    int8_t *runs = coarser + 4 * words;
    if (chunk->in_runs) {
        encode_for_runs(from, coarser, code);
        cg_lay_out_runs(coarser, words, runs);
    } else if (chunk->refines) {
        encode(from, loops->tile_code_limit, coarser, code);
    }
    cg_fill_lane(loops, lanes, lane, chunk->in_runs ? runs : code->values,
                 cg_lane_words(chunk, true, words));
    cg_query_rung at[CG_LEVELS];
    find_rungs(from, code, true, at);
    const bool has_excess = !chunk->in_runs && !loops->tile_flip;
    for (uint32_t level = 0; level < CG_LEVELS; level++)
        cg_set_lane_terms(&lanes->terms[level], lane, at[level].terms,
                          has_excess ? at[level].excess : 0);
}

void cg_code_query(const cg_coding *from, const cg_chunk *chunk, uint32_t p, uint32_t lane,
                   int8_t *values, float *centres, cg_query_code *code)
{
    const bool shared = chunk->code_lanes && !chunk->refines;
    encoded finest;
    encode(from, shared ? from->loops->tile_code_limit : CG_CODE_LIMIT, values, &finest);
    code->codes = values;
    code->centres = cg_has_centres(from->codes) ? centres : NULL;
    code->lead_weight = (uint32_t)cg_lead_weight(from->codes);
    find_rungs(from, &finest, false, code->at);
    if (code->centres)
        rate_centres(from, centres);
    if (!chunk->code_lanes)
        return;
    fill_code_lane(from, chunk, &chunk->code_lanes[p], lane, &finest);
    for (uint32_t centre = 0; code->centres && centre <= from->codes->basis_rows; centre++)
        chunk->code_lanes[p].centres[centre][lane] = centres[centre];
}
