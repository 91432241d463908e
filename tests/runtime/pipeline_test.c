// The example pipeline, end to end against float64: as it is, and throttled.
#include "../../docs/pipeline/pipeline.h"
#include "support/corpus.h"
#include "support/matrix.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    DIM = 40,
    DEPTH = 70,
    BATCH = 12,
    BATCHES = 7,
    ROWS = BATCH * BATCHES,
    MEMORIES = 600,
    PATTERNS = 90
};
static const uint64_t EXPERT_DIMS[] = {50, 20};

typedef struct data {
    float gates[2][DIM];
    float weights[DEPTH][DIM];
    float memories[MEMORIES][DIM];
    float inputs[ROWS][DEPTH];
    uint64_t ids[ROWS][PIPELINE_K];
    float relevance[ROWS][PIPELINE_K];
    float cosines[ROWS][PIPELINE_PROBES];
} data;

static double dot_with(const double *vector, const float *memory)
{
    double dot = 0;
    for (int k = 0; k < DIM; k++)
        dot += vector[k] * memory[k];
    return dot;
}

static double cosine_with(const double *vector, const float *memory)
{
    double squares = 0;
    for (int k = 0; k < DIM; k++)
        squares += vector[k] * vector[k];
    return dot_with(vector, memory) / sqrt(squares * dot64(memory, memory, DIM));
}

static double search_error(const data *d, int row, const double *fused)
{
    double scores[PIPELINE_K];
    double sum = 0;
    double error = 0;
    int better = 0;
    for (int rank = 0; rank < PIPELINE_K; rank++)
        sum += exp(scores[rank] = cosine_with(fused, d->memories[d->ids[row][rank] % MEMORIES]));
    for (int rank = 0; rank < PIPELINE_K; rank++)
        error = worse(error, d->relevance[row][rank], exp(scores[rank]) / sum, 1);
    for (int j = 0; j < MEMORIES; j++)
        better += cosine_with(fused, d->memories[j]) > scores[PIPELINE_K - 1] + 1e-5;
    return better < PIPELINE_K ? error : INFINITY;
}

static double error_of_row(const data *d, int row)
{
    double fused[DIM] = {0};
    double recalled[DIM] = {0};
    for (int o = 0; o < DIM; o++)
        for (int k = 0; k < DEPTH; k++)
            fused[o] += (double)d->inputs[row][k] * d->weights[k][o] *
                        exp((double)d->gates[k >= (int)EXPERT_DIMS[0]][o]) /
                        (exp((double)d->gates[0][o]) + exp((double)d->gates[1][o]));
    for (int j = 0; j < PATTERNS; j++)
        for (int k = 0; k < DIM; k++)
            recalled[k] += exp(PIPELINE_BETA * dot_with(fused, d->memories[j])) * d->memories[j][k];
    double error = search_error(d, row, fused);
    for (int j = 0; j < PIPELINE_PROBES; j++)
        error = worse(error, d->cosines[row][j], cosine_with(recalled, d->memories[j]), 1);
    return error;
}

static void run(rig *r)
{
    cgrt_pool *pinned = pool_from(r, pool_config(CGRT_MEMORY_PINNED, 4 * MIB));
    data *d = take(pinned, NULL, sizeof *d);
    random_rows(d->gates[0], 2, DIM, 0, 1);
    random_rows(d->weights[0], DEPTH, DIM, 0, 2);
    random_rows(d->memories[0], MEMORIES, DIM, 0.5F, 3);
    random_rows(d->inputs[0], ROWS, DEPTH, 0, 4);
    for (int i = 0; i < ROWS * DEPTH; i++)
        d->inputs[i / DEPTH][i % DEPTH] /= 150;
    pipeline *p = NULL;
    const pipeline_model model = {
        BATCH, 2, EXPERT_DIMS, DIM, d->gates[0], d->weights[0], d->memories[0], MEMORIES, PATTERNS};
    MUST(pipeline_create(r->context, &model, &p));
    for (cgrt_power_state state = CGRT_POWER_ACTIVE; state <= CGRT_POWER_THROTTLED; state++) {
        MUST(cgrt_power_transition(r->context, state));
        double error = 0;
        // Holding back each stream in turn shows any wait that is missing.
        for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++) {
            cgrt_stream *stream = role_stream(r, role);
            memset(d->relevance, 0, sizeof d->relevance);
            memset(d->cosines, 0, sizeof d->cosines);
            delay(stream, 10000);
            MUST(pipeline_run(p, d->inputs[0], BATCHES,
                              &(pipeline_results){d->ids[0], d->relevance[0], d->cosines[0]}));
            for (int row = (int)role % 3; row < ROWS; row += 3)
                error = fmax(error, error_of_row(d, row));
            cgrt_stream_destroy(stream);
        }
        ok(error <= 1e-5, "while %s, eight streams give the float64 results (%.1e)",
           cgrt_power_state_get_name(state), error);
    }
    pipeline_destroy(p);
    MUST(cgrt_pool_free(pinned, NULL, d));
    cgrt_pool_destroy(pinned);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
