// Fusion from weights that have not been folded. A few inputs are bound by memory: a task owns a
// slice of the weights' rows, and reads each from end to end. More go to the tile core.
#include "core/util.h"
#include "cpu/kernels.h"

enum { FEW_INPUTS = 4, MOST_SLICES = 64, GROUP_ROWS = 8, MOST_GROUPS = 64 };

typedef struct slices {
    const cg_cpu *cpu;
    const cg_fuse *job;
    uint64_t rows_each;
    uint64_t count;
    uint64_t ld;
} slices;

cg_operand cg_expert_rows(const cg_fold *fold, uint64_t first, uint64_t end, const float **shares)
{
    const uint32_t expert = cg_expert_at(&fold->run, (uint32_t)first);
    const uint64_t row =
        cg_padded_position(&fold->run, expert, (uint32_t)first, fold->expert_stride);
    *shares = fold->shares + expert * fold->outputs;
    return (cg_operand){.data = fold->weights + row * fold->weight_ld,
                        .rows = cg_min(end, fold->run.starts[expert + 1]) - first,
                        .ld = fold->weight_ld};
}

static slices plan(const cg_cpu *cpu, const cg_fuse *job)
{
    const uint64_t depth = job->product.depth;
    const uint64_t length = cg_max(job->fold.outputs * job->product.left.rows, CG_BLOCK_COLUMNS);
    const uint64_t rows_each = cg_slice_rows(depth, length, MOST_SLICES);
    return (slices){cpu, job, rows_each, cg_div_ceil(depth, rows_each),
                    cg_round_up(job->fold.outputs, 16)};
}

static uint64_t sums_bytes(const slices *s)
{
    return s->count * s->job->product.left.rows * s->ld * sizeof(float);
}

// The tile core also takes sums that would be too long for fp32, or too many to keep.
static bool is_few(const slices *s)
{
    return s->job->product.left.rows <= FEW_INPUTS &&
           s->rows_each <= (uint64_t)MOST_GROUPS * GROUP_ROWS && sums_bytes(s) <= 16 * CG_MIB;
}

static float *sums_of(const slices *s, uint64_t slice, uint64_t input)
{
    return (float *)s->cpu->scratch + (slice * s->job->product.left.rows + input) * s->ld;
}

static void sum_slice(void *argument, uint64_t slice, unsigned slot)
{
    (void)slot;
    const slices *s = argument;
    const cg_operand *inputs = &s->job->product.left;
    const uint64_t end = cg_min((slice + 1) * s->rows_each, s->job->product.depth);
    memset(sums_of(s, slice, 0), 0, inputs->rows * s->ld * sizeof(float));
    for (uint64_t k = slice * s->rows_each; k < end;) {
        const float *shares = NULL;
        const cg_operand rows =
            cg_expert_rows(&s->job->fold, k, cg_min(k + GROUP_ROWS, end), &shares);
        for (uint64_t i = 0; i < inputs->rows; i++)
            s->cpu->simd->add_weighted(sums_of(s, slice, i), 1, inputs->data + i * inputs->ld + k,
                                       &rows, shares, s->job->fold.outputs);
        k += rows.rows;
    }
}

static void join_slices(const cg_cpu *cpu, const void *argument, uint64_t piece)
{
    const slices *s = argument;
    const cg_product *job = &s->job->product;
    const uint64_t input = piece % job->left.rows;
    const uint64_t first = piece / job->left.rows * CG_BLOCK_COLUMNS;
    const uint64_t columns = cg_min(job->right.rows - first, CG_BLOCK_COLUMNS);
    float *out = job->out + input * job->out_ld + first;
    float ones[MOST_SLICES];
    for (uint64_t slice = 0; slice < s->count; slice++)
        ones[slice] = 1;
    memset(out, 0, columns * sizeof *out);
    const cg_operand sums = {
        .data = sums_of(s, 0, input) + first, .rows = s->count, .ld = job->left.rows * s->ld};
    cpu->simd->add_weighted(out, 1, ones, &sums, NULL, columns);
}

uint64_t cg_cpu_fuse_scratch(const cg_cpu *cpu, const cg_fuse *job)
{
    const slices s = plan(cpu, job);
    const cg_gemm gemm = cg_product_as_gemm(&job->product);
    return is_few(&s) ? sums_bytes(&s) : cg_cpu_tiles_scratch(cpu, &gemm);
}

void cg_cpu_fuse(const cg_cpu *cpu, const cg_fuse *job)
{
    slices s = plan(cpu, job);
    if (!is_few(&s)) {
        const cg_gemm gemm = cg_product_as_gemm(&job->product);
        cg_cpu_tiles(cpu, &gemm, &job->product, &job->fold);
        return;
    }
    cg_workers_run(cpu->workers, s.count, sum_slice, &s);
    cg_cpu_for_rows(cpu, job->product.left.rows * cg_div_ceil(s.ld, CG_BLOCK_COLUMNS),
                    4 * s.count * CG_BLOCK_COLUMNS, join_slices, &s);
}
