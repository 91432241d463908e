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

void cg_load_query(const cg_scorer *scorer, uint32_t number, double *values, cg_exact_query *query)
{
    *query = (cg_exact_query){.number = number, .finite = true, .values = values};
    bool blank = true;
    for (uint32_t p = 0; p < scorer->part_count; p++) {
        const cg_part *part = &scorer->parts[p];
        if (part->given_keys) {
            query->finite &= cg_given_status(part, number) != CG_QUERY_FAULTY;
            blank &= cg_given_status(part, number) == CG_QUERY_BLANK;
            continue;
        }
        const float *source = part->queries + number * part->query_ld;
        double squares = 0;
        for (uint32_t k = 0; k < part->shape.ld; k++) {
            values[k] = k < part->shape.dim ? (double)source[k] : 0;
            squares += values[k] * values[k];
        }
        values += part->shape.ld;
        query->squares[p] = squares;
        query->finite &= squares <= DBL_MAX;
        query->reads_rows |= !scores_all_zero(part, squares);
    }
    query->has_hits = query->finite && !(scorer->unweighted && blank && !query->reads_rows);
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
    for (uint32_t q = 0; q < team->count; q++)
        for (uint32_t i = 0; i < rows.count; i++)
            keys[q * key_ld + i] = (float)totals[q][i];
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
