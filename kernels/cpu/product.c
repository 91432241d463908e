// Products on the CPU. A few left rows are bound by memory, so each right row is read once, where
// it lies; more go to the tile core.
#include "cpu/kernels.h"
#include "numerics.h"

enum { FEW_ROWS = 4 };

typedef struct few_product {
    const cg_product *job;
    cg_row_scale left_scales[FEW_ROWS];
} few_product;

static bool is_few(const cg_product *job)
{
    return job->left.rows <= FEW_ROWS && job->kind != CG_WEIGHTED_SUMS;
}

static float wide_cosine(const cg_product *job, uint64_t left_row, uint64_t right_row)
{
    double dot = 0;
    double left_squares = 0;
    double right_squares = 0;
    for (uint64_t k = 0; k < job->depth; k++) {
        double left = job->left.data[left_row * job->left.ld + k];
        double right = job->right.data[right_row * job->right.ld + k];
        dot += left * right;
        left_squares += left * left;
        right_squares += right * right;
    }
    return cg_wide_cosine(job, left_row, right_row, dot, left_squares, right_squares);
}

static void score_right_row(const cg_cpu *cpu, const void *argument, uint64_t row)
{
    const few_product *few = argument;
    const cg_product *job = few->job;
    cg_row_scale right = {1, 0};
    if (job->kind == CG_COSINES)
        right = job->right.scales ? job->right.scales[row]
                                  : cpu->simd->measure(&job->right, row, job->depth);
    for (uint64_t i = 0; i < job->left.rows; i++) {
        float value = cpu->simd->dot(job->left.data + i * job->left.ld,
                                     job->right.data + row * job->right.ld, job->depth);
        cg_row_scale left = few->left_scales[i];
        // A scale other than 1 marks a row that is out of range for unscaled sums, or zero.
        bool trusted = (left.scale == 1 && right.scale == 1) ||
                       (value == 0 && (left.inverse_norm == 0 || right.inverse_norm == 0));
        if (job->kind == CG_COSINES)
            value = trusted ? cg_cosine(value, left, right, job->sqrt_epsilon)
                            : wide_cosine(job, i, row);
        job->out[i * job->out_ld + row] = value;
    }
}

uint64_t cg_cpu_product_scratch(const cg_cpu *cpu, const cg_product *job)
{
    cg_gemm gemm = cg_product_as_gemm(job);
    return is_few(job) ? 0 : cg_cpu_tiles_scratch(cpu, &gemm);
}

void cg_cpu_product(const cg_cpu *cpu, const cg_product *job)
{
    if (!is_few(job)) {
        cg_gemm gemm = cg_product_as_gemm(job);
        if (job->kind == CG_WEIGHTED_SUMS)
            gemm.alpha = 1 / CG_WEIGHT_GAIN;
        cg_cpu_tiles(cpu, &gemm, job);
        return;
    }
    few_product few = {.job = job};
    for (uint64_t i = 0; i < job->left.rows && job->kind == CG_COSINES; i++)
        few.left_scales[i] = cpu->simd->measure(&job->left, i, job->depth);
    cg_cpu_for_rows(cpu, job->right.rows, job->depth, score_right_row, &few);
}
