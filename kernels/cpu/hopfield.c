// Hopfield's softmax on the CPU, and a whole update for a few queries. That one is bound by memory:
// a task owns a slice of the patterns, and scores and sums them in groups that stay in cache.
#include "core/util.h"
#include "cpu/kernels.h"
#include "numerics.h"

enum {
    FEW_QUERIES = 16,
    MAX_FEW_DIM = 16384,
    MAX_SLICES = 64,
    // A group has about so many values, and a whole number of vectors of scores.
    GROUP_VALUES = 8192,
    LEAST_GROUP_ROWS = 16,
    MOST_GROUP_ROWS = 64,
    STRIP_COLUMNS = 128,
    MAX_RUN_ROWS = 512
};

typedef struct slices {
    const cg_cpu *cpu;
    const cg_recall *job;
    uint64_t rows_each;
    uint64_t count;
    // Both are [slice][query]; `rows` has a second, temporary row for each.
    float *rows;
    cg_softmax_state *states;
} slices;

static slices plan(const cg_recall *job)
{
    const uint64_t rows_each =
        cg_slice_rows(job->patterns.rows, job->dim * job->queries.rows, MAX_SLICES);
    return (slices){
        .job = job, .rows_each = rows_each, .count = cg_div_ceil(job->patterns.rows, rows_each)};
}

uint64_t cg_cpu_recall_scratch(const cg_recall *job)
{
    // Each score has to cross lanes, which short patterns repay for fewer queries.
    if (job->queries.rows > cg_min(cg_max(job->dim / 8, 2), FEW_QUERIES) || job->dim > MAX_FEW_DIM)
        return 0;
    return plan(job).count * job->queries.rows *
           (2 * job->dim * sizeof(float) + sizeof(cg_softmax_state));
}

// Adds another state and its weighted row into `state` and `row`.
static void merge(const slices *s, cg_softmax_state *state, float *row, cg_softmax_state other,
                  const float *other_row)
{
    float peak = fmaxf(state->peak, other.peak);
    float kept = cg_softmax_weight(state->peak, peak, s->job->beta);
    float added = cg_softmax_weight(other.peak, peak, s->job->beta);
    s->cpu->simd->add_weighted(row, kept, &added, &(cg_operand){.data = other_row, .rows = 1}, NULL,
                               s->job->dim);
    *state = (cg_softmax_state){peak, state->sum * kept + other.sum * added};
}

static float *row_of(const slices *s, uint64_t slice, uint64_t query)
{
    return s->rows + (slice * s->job->queries.rows + query) * 2 * s->job->dim;
}

// A run is summed apart and then merged, which keeps sequential fp32 sums short.
static void recall_run(const slices *s, uint64_t slice, uint64_t begin, uint64_t end)
{
    const cg_recall *job = s->job;
    const cg_simd *simd = s->cpu->simd;
    cg_softmax_state states[FEW_QUERIES];
    for (uint64_t q = 0; q < job->queries.rows; q++) {
        states[q] = (cg_softmax_state){CG_NO_PEAK, 0};
        memset(row_of(s, slice, q) + job->dim, 0, job->dim * sizeof(float));
    }
    const uint64_t group_rows =
        cg_min(cg_round_up(cg_div_ceil(GROUP_VALUES, job->dim), LEAST_GROUP_ROWS), MOST_GROUP_ROWS);
    // Several queries take turns at a strip of the group that stays in the L1 cache.
    const uint64_t strip = job->queries.rows > 1 ? STRIP_COLUMNS : job->dim;
    for (uint64_t first = begin; first < end; first += group_rows) {
        cg_operand group = cg_operand_rows(job->patterns, first, cg_min(group_rows, end - first));
        float all_scores[FEW_QUERIES * MOST_GROUP_ROWS];
        float kept[FEW_QUERIES];
        simd->dots(&job->queries, &group, job->dim, all_scores, MOST_GROUP_ROWS, NULL);
        for (uint64_t q = 0; q < job->queries.rows; q++) {
            float *scores = all_scores + q * MOST_GROUP_ROWS;
            if (job->raw_scores)
                memcpy(job->raw_scores + q * job->raw_ld + first, scores,
                       group.rows * sizeof(float));
            kept[q] = simd->weigh(scores, group.rows, job->beta, &states[q]);
        }
        for (uint64_t k = 0; k < job->dim; k += strip) {
            const cg_operand columns = {.data = group.data + k, .rows = group.rows, .ld = group.ld};
            for (uint64_t q = 0; q < job->queries.rows; q++)
                simd->add_weighted(row_of(s, slice, q) + job->dim + k, kept[q],
                                   all_scores + q * MOST_GROUP_ROWS, &columns, NULL,
                                   cg_min(strip, job->dim - k));
        }
    }
    for (uint64_t q = 0; q < job->queries.rows; q++)
        merge(s, &s->states[slice * job->queries.rows + q], row_of(s, slice, q), states[q],
              row_of(s, slice, q) + job->dim);
}

static void recall_slice(void *argument, uint64_t slice, unsigned slot)
{
    (void)slot;
    const slices *s = argument;
    for (uint64_t q = 0; q < s->job->queries.rows; q++) {
        s->states[slice * s->job->queries.rows + q] = (cg_softmax_state){CG_NO_PEAK, 0};
        memset(row_of(s, slice, q), 0, s->job->dim * sizeof(float));
    }
    uint64_t end = cg_min((slice + 1) * s->rows_each, s->job->patterns.rows);
    for (uint64_t begin = slice * s->rows_each; begin < end; begin += MAX_RUN_ROWS)
        recall_run(s, slice, begin, cg_min(begin + MAX_RUN_ROWS, end));
}

// For patterns so large that a sum with CG_WEIGHT_GAIN has overflowed. The query's state is final.
static void recall_in_float64(const slices *s, uint64_t query, float *out)
{
    const cg_recall *job = s->job;
    const cg_softmax_state state = s->states[query];
    const cg_operand asked = cg_operand_rows(job->queries, query, 1);
    double *sums = (void *)row_of(s, 0, query);
    for (uint64_t k = 0; k < job->dim; k++)
        sums[k] = 0;
    for (uint64_t row = 0; row < job->patterns.rows; row++) {
        const cg_operand pattern = cg_operand_rows(job->patterns, row, 1);
        float score = 0;
        s->cpu->simd->dots(&asked, &pattern, job->dim, &score, 1, NULL);
        const double weight =
            cg_softmax_weight(cg_softmax_key(score, job->beta), state.peak, job->beta);
        for (uint64_t k = 0; k < job->dim; k++)
            sums[k] += weight * (double)pattern.data[k];
    }
    for (uint64_t k = 0; k < job->dim; k++)
        out[k] = (float)(sums[k] / (double)state.sum);
}

static void finish_query(const cg_cpu *cpu, const void *argument, uint64_t query)
{
    const slices *s = argument;
    const cg_recall *job = s->job;
    // In pairs, so that no sum takes more than a few roundings.
    for (uint64_t apart = 1; apart < s->count; apart *= 2)
        for (uint64_t slice = 0; slice + apart < s->count; slice += 2 * apart)
            merge(s, &s->states[slice * job->queries.rows + query], row_of(s, slice, query),
                  s->states[(slice + apart) * job->queries.rows + query],
                  row_of(s, slice + apart, query));
    const cg_softmax_state state = s->states[query];
    float *out = job->out + query * job->out_ld;
    cpu->simd->scale(row_of(s, 0, query), job->dim, 1 / (state.sum * CG_WEIGHT_GAIN), out);
    if (state.sum > 0 && !cg_all_finite(out, job->dim))
        recall_in_float64(s, query, out);
    if (job->states)
        job->states[query] = state;
}

void cg_cpu_recall(const cg_cpu *cpu, const cg_recall *job)
{
    slices s = plan(job);
    s.cpu = cpu;
    s.rows = cpu->scratch;
    s.states = (cg_softmax_state *)row_of(&s, s.count, 0);
    cg_workers_run(cpu->workers, s.count, recall_slice, &s);
    cg_cpu_for_rows(cpu, job->queries.rows, 4 * s.count * job->dim, finish_query, &s);
}

static void weigh_row(const cg_cpu *cpu, const void *argument, uint64_t row)
{
    const cg_weigh *job = argument;
    const cg_recall *recall = &job->recall;
    float *scores = job->scores + row * job->score_ld;
    cg_softmax_state *state = &recall->states[row];
    if (recall->raw_scores)
        memcpy(recall->raw_scores + row * recall->raw_ld, scores,
               recall->patterns.rows * sizeof(float));
    *state = (cg_softmax_state){CG_NO_PEAK, 0};
    cpu->simd->weigh(scores, recall->patterns.rows, recall->beta, state);
    cpu->simd->scale(scores, recall->patterns.rows, 1 / state->sum, scores);
}

void cg_cpu_weigh(const cg_cpu *cpu, const cg_weigh *job)
{
    cg_cpu_for_rows(cpu, job->recall.queries.rows, 4 * job->recall.patterns.rows, weigh_row, job);
}

static void merge_row(const cg_cpu *cpu, const void *job, uint64_t row)
{
    (void)cpu;
    cg_end_merge(job, row, cg_merge_columns(job, row, 0, 1));
}

void cg_cpu_merge(const cg_cpu *cpu, const cg_merge *job)
{
    cg_cpu_for_rows(cpu, job->recall.queries.rows, 4 * job->recall.dim, merge_row, job);
}

static void summarise_row(const cg_cpu *cpu, const void *argument, uint64_t row)
{
    const cg_summary *job = argument;
    const cg_recall *recall = &job->recall;
    cg_softmax_state state = recall->states[row];
    if (recall->raw_scores) {
        float *scores = recall->raw_scores + row * recall->raw_ld;
        cpu->simd->weigh(scores, recall->patterns.rows, recall->beta,
                         &(cg_softmax_state){state.peak, 0});
        cpu->simd->scale(scores, recall->patterns.rows, 1 / (state.sum * CG_WEIGHT_GAIN), scores);
    }
    if (job->energies) {
        double squares = 0;
        for (uint64_t k = 0; k < recall->dim; k++) {
            double value = recall->queries.data[row * recall->queries.ld + k];
            squares += value * value;
        }
        job->energies[row * job->energy_stride] = cg_energy(state, recall->beta, squares);
    }
}

void cg_cpu_summary(const cg_cpu *cpu, const cg_summary *job)
{
    const cg_recall *recall = &job->recall;
    cg_cpu_for_rows(cpu, recall->queries.rows,
                    recall->dim + (recall->raw_scores ? recall->patterns.rows : 0), summarise_row,
                    job);
}
