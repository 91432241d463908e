// Runs the pipeline on made-up data, checks its best hits in float64, and prints the power metrics.
// Build: cc main.c pipeline.c $(pkg-config --cflags --libs cgrt) -lm
#include "pipeline.h"

#include <math.h>
#include <stdio.h>

enum { DIM = 128, BATCH = 32, BATCHES = 40, ROWS = BATCH * BATCHES, MEMORIES = 4000 };

static struct {
    float inputs[ROWS][2 * DIM];
    uint64_t ids[ROWS][PIPELINE_K];
    float relevance[ROWS][PIPELINE_K];
    float cosines[ROWS][PIPELINE_PROBES];
} pinned;
static float gates[2][DIM];
static float weights[2 * DIM][DIM];
static float memories[MEMORIES][DIM];

// Two equal experts that pass their input through, so that each row fuses into one memory.
static void make_data(void)
{
    uint32_t seed = 1;
    for (int i = 0; i < MEMORIES * DIM; i++)
        memories[i / DIM][i % DIM] =
            (float)((seed = seed * 1664525 + 1013904223) >> 16) / 65536 - 0.5F;
    for (int k = 0; k < 2 * DIM; k++) {
        weights[k][k % DIM] = 1;
        for (int row = 0; row < ROWS; row++)
            pinned.inputs[row][k] = memories[row][k % DIM] + (k < DIM ? 1.0F : -1.0F);
    }
}

static int count_right(void)
{
    int right = 0;
    for (int row = 0; row < ROWS; row++) {
        double dot = 0;
        double squares[2] = {0};
        for (int k = 0; k < DIM; k++) {
            dot += (double)memories[row][k] * memories[0][k];
            squares[0] += (double)memories[row][k] * memories[row][k];
            squares[1] += (double)memories[0][k] * memories[0][k];
        }
        right += pinned.ids[row][0] == (uint64_t)row &&
                 fabs(pinned.cosines[row][0] - dot / sqrt(squares[0] * squares[1])) <= 1e-5;
    }
    return right;
}

static cgrt_error *run(cgrt_context **context, pipeline **p)
{
    const pipeline_model model = {BATCH,       2,        (const uint64_t[]){DIM, DIM},
                                  DIM,         gates[0], weights[0],
                                  memories[0], MEMORIES, ROWS};
    CGRT_CHECK(cgrt_context_create(NULL, context));
    CGRT_CHECK(cgrt_memory_register(*context, &pinned, sizeof pinned));
    CGRT_CHECK(pipeline_create(*context, &model, p));
    CGRT_CHECK(
        pipeline_run(*p, pinned.inputs[0], BATCHES,
                     &(pipeline_results){pinned.ids[0], pinned.relevance[0], pinned.cosines[0]}));
    cgrt_power_metrics metrics;
    cgrt_power_metrics_init(&metrics, sizeof metrics);
    CGRT_CHECK(cgrt_power_get_metrics(*context, &metrics));
    printf("%d of %d rows found and recalled their memory on the %s backend; busy %.0f%% of the "
           "active time\n",
           count_right(), ROWS, cgrt_backend_get_name(cgrt_context_get_backend(*context)),
           metrics.efficiency * 100);
    return NULL;
}

int main(void)
{
    cgrt_context *context = NULL;
    pipeline *p = NULL;
    make_data();
    cgrt_error *error = run(&context, &p);
    if (error)
        fprintf(stderr, "%s\n", cgrt_error_get_message(error));
    pipeline_destroy(p);
    cgrt_context_destroy(context);
    cgrt_error_destroy(error);
    return count_right() != ROWS;
}
