// Kernels that treat each row alone and only measure or move it.
#include "core/util.h"
#include "cpu/kernels.h"
#include "numerics.h"

enum { MEASURED_ROWS = 16, FOLD_OUTPUTS = 16 };

typedef struct row_loop {
    const cg_cpu *cpu;
    const void *job;
    cg_row_work work;
    uint64_t rows;
    uint64_t piece_rows;
} row_loop;

static void run_piece(void *argument, uint64_t piece, unsigned slot)
{
    (void)slot;
    const row_loop *loop = argument;
    uint64_t end = cg_min((piece + 1) * loop->piece_rows, loop->rows);
    for (uint64_t row = piece * loop->piece_rows; row < end; row++)
        loop->work(loop->cpu, loop->job, row);
}

void cg_cpu_for_rows(const cg_cpu *cpu, uint64_t rows, uint64_t length, cg_row_work work,
                     const void *job)
{
    row_loop loop = {cpu, job, work, rows, cg_div_ceil(CG_PIECE_VALUES, cg_max(length, 1))};
    cg_workers_run(cpu->workers, cg_div_ceil(rows, loop.piece_rows), run_piece, &loop);
}

const cg_row_scale *cg_cpu_scales(const cg_cpu *cpu, const cg_operand *rows, uint64_t depth,
                                  cg_row_scale *room)
{
    if (rows->scales)
        return rows->scales;
    float squares[CG_BLOCK_COLUMNS];
    cpu->simd->dots(&(cg_operand){0}, rows, depth, NULL, 0, squares);
    cpu->simd->measure(rows, depth, squares, room);
    return room;
}

static void measure_rows(const cg_cpu *cpu, const void *argument, uint64_t group)
{
    const cg_prepare *job = argument;
    const uint64_t first = group * MEASURED_ROWS;
    cg_operand rows = cg_operand_rows(job->source, first, MEASURED_ROWS);
    rows.scales = NULL;
    cg_cpu_scales(cpu, &rows, job->depth, job->scales + first);
}

void cg_cpu_prepare(const cg_cpu *cpu, const cg_prepare *job)
{
    cg_cpu_for_rows(cpu, cg_div_ceil(job->source.rows, MEASURED_ROWS), MEASURED_ROWS * job->depth,
                    measure_rows, job);
}

static void copy_row(const cg_cpu *cpu, const void *argument, uint64_t row)
{
    (void)cpu;
    const cg_copy_rows *job = argument;
    memcpy(job->destination + row * job->destination_ld, job->source.data + row * job->source.ld,
           job->columns * sizeof(float));
}

void cg_cpu_copy_rows(const cg_cpu *cpu, const cg_copy_rows *job)
{
    cg_cpu_for_rows(cpu, job->source.rows, job->columns, copy_row, job);
}

static void gather_row(const cg_cpu *cpu, const void *argument, uint64_t row)
{
    (void)cpu;
    const cg_gather *job = argument;
    const uint32_t *starts = job->run.starts;
    for (uint32_t m = 0; m < job->run.count; m++)
        memcpy(job->packed + row * job->packed_ld + starts[m],
               job->padded.data + row * job->padded.ld +
                   cg_padded_position(&job->run, m, starts[m], job->expert_stride),
               (starts[m + 1] - starts[m]) * sizeof(float));
}

void cg_cpu_gather(const cg_cpu *cpu, const cg_gather *job)
{
    cg_cpu_for_rows(cpu, job->padded.rows, job->packed_ld, gather_row, job);
}

static void gate_columns(const cg_cpu *cpu, const void *argument, uint64_t group)
{
    const cg_gate *job = argument;
    const uint64_t first = group * CG_BLOCK_COLUMNS;
    const uint64_t count = cg_min(job->outputs - first, CG_BLOCK_COLUMNS);
    if (job->gates.rows <= CG_RUN_EXPERTS)
        cpu->simd->gate(job, first, count);
    else
        for (uint64_t column = first; column < first + count; column++)
            cg_gate_column(job, column);
}

void cg_cpu_gate(const cg_cpu *cpu, const cg_gate *job)
{
    cg_cpu_for_rows(cpu, cg_div_ceil(job->outputs, CG_BLOCK_COLUMNS),
                    4 * job->gates.rows * CG_BLOCK_COLUMNS, gate_columns, job);
}

// One cache line's worth of outputs, in squares so that the transposition stays in the L1 cache.
static void fold_outputs(const cg_cpu *cpu, const void *argument, uint64_t group)
{
    (void)cpu;
    const cg_fold *job = argument;
    uint64_t end_output = cg_min((group + 1) * FOLD_OUTPUTS, job->outputs);
    for (uint32_t m = 0; m < job->run.count; m++) {
        uint32_t start = job->run.starts[m];
        uint64_t length = job->run.starts[m + 1] - start;
        const float *shares = job->shares + (job->run.first + m) * job->outputs;
        const float *weights =
            job->weights +
            cg_padded_position(&job->run, m, start, job->expert_stride) * job->weight_ld;
        for (uint64_t first = 0; first < length; first += FOLD_OUTPUTS)
            for (uint64_t o = group * FOLD_OUTPUTS; o < end_output; o++)
                for (uint64_t k = first; k < cg_min(first + FOLD_OUTPUTS, length); k++)
                    job->folded[o * job->folded_ld + start + k] =
                        shares[o] * weights[k * job->weight_ld + o];
    }
}

void cg_cpu_fold(const cg_cpu *cpu, const cg_fold *job)
{
    cg_cpu_for_rows(cpu, cg_div_ceil(job->outputs, FOLD_OUTPUTS), FOLD_OUTPUTS * job->folded_ld,
                    fold_outputs, job);
}
