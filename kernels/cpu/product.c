// Products on the CPU. A few left rows are bound by memory, so each right row is read once, where
// it lies; more go to the tile core.
#include "core/util.h"
#include "cpu/kernels.h"
#include "numerics.h"

enum { MOST_FEW_ROWS = 16 };

typedef struct few_product {
    const cg_product *job;
    uint64_t piece_rows;
    const cg_row_scale *left_scales;
} few_product;

// Each of these sums has to cross lanes, where the tile core transposes each right row once.
static bool is_few(const cg_product *job)
{
    return job->left.rows <= cg_min(4 + job->depth / 32, MOST_FEW_ROWS) &&
           job->kind != CG_WEIGHTED_SUMS;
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

// A scale other than 1 marks a row that is out of range for unscaled sums, or zero.
static float cosine_of(const cg_product *job, float dot, cg_row_scale left, cg_row_scale right,
                       uint64_t left_row, uint64_t right_row)
{
    const bool trusted = (left.scale == 1 && right.scale == 1) ||
                         (dot == 0 && (left.inverse_norm == 0 || right.inverse_norm == 0));
    return trusted ? cg_cosine(dot, left, right, job->sqrt_epsilon)
                   : wide_cosine(job, left_row, right_row);
}

static void score_piece(const cg_cpu *cpu, const void *argument, uint64_t piece)
{
    const few_product *few = argument;
    const cg_product *job = few->job;
    const uint64_t first = piece * few->piece_rows;
    const cg_operand rows = cg_operand_rows(job->right, first, few->piece_rows);
    const bool measures = job->kind == CG_COSINES && !rows.scales;
    float squares[CG_BLOCK_COLUMNS];
    cpu->simd->dots(&job->left, &rows, job->depth, job->out + first, job->out_ld,
                    measures ? squares : NULL);
    if (job->kind != CG_COSINES)
        return;
    cg_row_scale measured[CG_BLOCK_COLUMNS];
    if (measures)
        cpu->simd->measure(&rows, job->depth, squares, measured);
    const cg_row_scale *scales = measures ? measured : rows.scales;
    float inverse_norms[CG_BLOCK_COLUMNS];
    const bool is_plain =
        cpu->simd->inverse_norms(scales, rows.rows, inverse_norms) && job->sqrt_epsilon == 0;
    for (uint64_t i = 0; i < job->left.rows; i++) {
        float *out = job->out + i * job->out_ld + first;
        const cg_row_scale left = few->left_scales[i];
        if (is_plain && left.scale == 1)
            cpu->simd->cosines(out, rows.rows, left.inverse_norm, inverse_norms);
        else
            for (uint64_t j = 0; j < rows.rows; j++)
                out[j] = cosine_of(job, out[j], left, scales[j], i, first + j);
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
        cg_cpu_tiles(cpu, &gemm, job, NULL);
        return;
    }
    const uint64_t row_cost = job->depth * cg_div_ceil(job->left.rows, 4);
    const uint64_t piece_rows = cg_round_up(cg_div_ceil(CG_PIECE_VALUES, row_cost), 4);
    cg_row_scale left_scales[MOST_FEW_ROWS];
    few_product few = {job, cg_min(piece_rows, CG_BLOCK_COLUMNS), NULL};
    if (job->kind == CG_COSINES)
        few.left_scales = cg_cpu_scales(cpu, &job->left, job->depth, left_scales);
    cg_cpu_for_rows(cpu, cg_div_ceil(job->right.rows, few.piece_rows), few.piece_rows * row_cost,
                    score_piece, &few);
}
