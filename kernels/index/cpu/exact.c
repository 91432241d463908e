#include "index/cpu/exact.h"

enum { ROWS_AT_ONCE = 96 };

uint64_t cg_scorer_ld(const cg_scorer *scorer)
{
    uint64_t ld = 0;
    for (uint32_t p = 0; p < scorer->part_count; p++)
        ld += cg_part_ld(&scorer->parts[p]);
    return ld;
}

static bool scores_all_zero(const cg_part *part, double query_squares)
{
    return query_squares == 0 && part->shape.metric != CG_L2;
}

static void widen_values(const float *restrict source, const cg_space_shape *shape,
                         double *restrict values)
{
    uint64_t k = 0;
    for (; k + CG_ROW_ALIGNMENT <= shape->dim; k += CG_ROW_ALIGNMENT)
        for (uint64_t lane = 0; lane < CG_ROW_ALIGNMENT; lane++)
            values[k + lane] = (double)source[k + lane];
    for (; k < shape->ld; k++)
        values[k] = k < shape->dim ? (double)source[k] : 0;
}

// Scores depend on the order of these sums, so it is the queries that go side by side.
static void sum_squares(cg_exact_query *const *queries, uint32_t count, uint32_t p,
                        uint64_t first_value, uint64_t ld)
{
    const double *values[CG_TEAM_QUERIES];
    double squares[CG_TEAM_QUERIES] = {0};
    for (uint32_t q = 0; q < CG_TEAM_QUERIES; q++)
        values[q] = queries[q < count ? q : 0]->values + first_value;
    for (uint64_t k = 0; count == 1 && k < ld; k++)
        squares[0] += values[0][k] * values[0][k];
    for (uint64_t k = 0; count > 1 && k < ld; k++) {
#pragma GCC unroll 4
        for (uint32_t q = 0; q < CG_TEAM_QUERIES; q++)
            squares[q] += values[q][k] * values[q][k];
    }
#pragma GCC unroll 4
    for (uint32_t q = 0; q < CG_TEAM_QUERIES; q++)
        if (q < count)
            queries[q]->squares[p] = squares[q];
}

static void judge_query(const cg_scorer *scorer, cg_exact_query *query)
{
    bool blank = true;
    query->finite = true;
    query->reads_rows = false;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        const cg_part *part = &scorer->parts[p];
        if (part->given_keys) {
            query->finite &= cg_given_status(part, query->number) != CG_QUERY_FAULTY;
            blank &= cg_given_status(part, query->number) == CG_QUERY_BLANK;
        } else {
            query->finite &= query->squares[p] <= DBL_MAX;
            query->reads_rows |= !scores_all_zero(part, query->squares[p]);
        }
    }
    query->has_hits = query->finite && !(scorer->unweighted && blank && !query->reads_rows);
}

void cg_load_queries(const cg_scorer *scorer, cg_exact_query *const *queries, uint32_t count)
{
    uint64_t first_value = 0;
    for (uint32_t p = 0; p < scorer->part_count; first_value += cg_part_ld(&scorer->parts[p++])) {
        const cg_part *part = &scorer->parts[p];
        for (uint32_t q = 0; !part->given_keys && q < count; q++)
            widen_values(part->queries + queries[q]->number * part->query_ld, &part->shape,
                         queries[q]->values + first_value);
        sum_squares(queries, count, p, first_value, cg_part_ld(part));
    }
    for (uint32_t q = 0; q < count; q++)
        judge_query(scorer, queries[q]);
}

static void add_given_keys(const float *given, double weight, const cg_row_list *rows,
                           double *totals)
{
    for (uint32_t i = 0; i < rows->count; i++) {
        const float key = given[rows->slots[i]];
        if (key < -FLT_MAX)
            totals[i] = (double)NAN;
        else if (weight != 0)
            totals[i] += weight * (double)key;
    }
}

// `first_value` is where the part begins in a query.
static void add_part(const cg_scorer *scorer, uint32_t p, uint64_t first_value, const cg_team *team,
                     cg_row_list rows, double (*totals)[ROWS_AT_ONCE])
{
    const cg_part *part = &scorer->parts[p];
    const double weight = cg_weight_of(scorer, p);
    const double *values[CG_TEAM_QUERIES];
    double squares[CG_TEAM_QUERIES];
    bool reads_rows = false;
    for (uint32_t q = 0; q < CG_TEAM_QUERIES; q++) {
        const cg_exact_query *query = team->queries[q < team->count ? q : 0];
        values[q] = query->values + first_value;
        squares[q] = query->squares[p];
        reads_rows |= !scores_all_zero(part, squares[q]);
    }
    if (weight == 0 || !reads_rows)
        return;
    rows.space = &scorer->view->spaces[part->space];
    rows.shape = &part->shape;
    scorer->loops->add_keys(&(cg_key_task){.rows = rows,
                                           .query_count = team->count == 1 ? 1 : CG_TEAM_QUERIES,
                                           .queries = values,
                                           .query_squares = squares,
                                           .weight = weight,
                                           .totals = totals[0],
                                           .total_ld = ROWS_AT_ONCE});
}

static void sum_parts(const cg_scorer *scorer, const cg_team *team, cg_row_list rows, float *keys,
                      uint64_t key_ld)
{
    double totals[CG_TEAM_QUERIES][ROWS_AT_ONCE];
    for (uint32_t q = 0; q < (team->count == 1 ? 1 : CG_TEAM_QUERIES); q++)
        memset(totals[q], 0, cg_round_up(rows.count, CG_KEYS_ABREAST) * sizeof(double));
    uint64_t first_value = 0;
    for (uint32_t p = 0; p < scorer->part_count; first_value += cg_part_ld(&scorer->parts[p++])) {
        const float *given = scorer->parts[p].given_keys;
        if (!given)
            add_part(scorer, p, first_value, team, rows, totals);
        for (uint32_t q = 0; given && q < team->count; q++)
            add_given_keys(given + (uint64_t)team->queries[q]->number * scorer->view->slots,
                           cg_weight_of(scorer, p), &rows, totals[q]);
    }
    for (uint32_t q = 0; q < team->count; q++, keys += key_ld) {
        uint64_t i = 0;
        for (; i + CG_KEYS_ABREAST <= rows.count; i += CG_KEYS_ABREAST)
            for (uint64_t lane = 0; lane < CG_KEYS_ABREAST; lane++)
                keys[i + lane] = (float)totals[q][i + lane];
        for (; i < rows.count; i++)
            keys[i] = (float)totals[q][i];
    }
}

void cg_team_keys(const cg_scorer *scorer, const cg_team *team, const uint32_t *slots,
                  uint64_t count, float *keys, uint64_t key_ld)
{
    uint32_t padded[ROWS_AT_ONCE + CG_LOOK_AHEAD];
    for (uint64_t first = 0; first < count; first += ROWS_AT_ONCE) {
        cg_row_list rows = {.slots = slots + first,
                            .count = (uint32_t)cg_min(count - first, ROWS_AT_ONCE)};
        if (first + rows.count + CG_LOOK_AHEAD > count) {
            memcpy(padded, rows.slots, rows.count * sizeof *padded);
            cg_pad_slots(padded, rows.count);
            rows.slots = padded;
        }
        sum_parts(scorer, team, rows, keys + first, key_ld);
    }
}

void cg_exact_keys(const cg_scorer *scorer, const cg_exact_query *query, const uint32_t *slots,
                   uint64_t count, float *keys)
{
    const cg_team alone = {{query}, 1};
    cg_team_keys(scorer, &alone, slots, count, keys, count);
}
