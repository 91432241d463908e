// The public softmax on the CPU: one pass for each row's peak and sum, and one for its results.
#include "core/util.h"
#include "cpu/elements.h"
#include "cpu/kernels.h"

enum { PIECE = 4096 };

static uint64_t read_piece(const cg_softmax *job, uint64_t row, uint64_t first, float *values)
{
    uint64_t count = cg_min(job->columns - first, PIECE);
    for (uint64_t i = 0; i < count; i++)
        values[i] = cg_element_get(job->input, row * job->input_ld + first + i, job->dtype);
    return count;
}

static void softmax_row(const cg_cpu *cpu, const void *argument, uint64_t row)
{
    const cg_softmax *job = argument;
    float values[PIECE];
    cg_wide_state whole = {(double)CG_NO_PEAK, 0};
    for (uint64_t first = 0; first < job->columns; first += PIECE) {
        cg_softmax_state piece = {CG_NO_PEAK, 0};
        cpu->simd->weigh(values, read_piece(job, row, first, values), 1, &piece);
        whole = cg_join_states(whole, piece, 1).state;
    }
    const cg_softmax_state state = {(float)whole.peak, (float)whole.sum};
    for (uint64_t first = 0; first < job->columns; first += PIECE) {
        uint64_t count = read_piece(job, row, first, values);
        cpu->simd->weigh(values, count, 1, &(cg_softmax_state){state.peak, 0});
        for (uint64_t i = 0; i < count; i++)
            cg_element_set(job->output, row * job->output_ld + first + i, job->dtype,
                           values[i] / (state.sum * CG_WEIGHT_GAIN));
    }
}

void cg_cpu_softmax(const cg_cpu *cpu, const cg_softmax *job)
{
    cg_cpu_for_rows(cpu, job->rows, job->columns * 4, softmax_row, job);
}
