// What the kernels of both backends are asked to do. Arguments are checked before they get here,
// no count is zero, and everything is row-major fp32 unless a dtype says otherwise.
#ifndef CG_KERNELS_JOBS_H
#define CG_KERNELS_JOBS_H

#include <stdbool.h>
#include <stdint.h>

// Multiplying a row by `scale`, a power of two, brings it into a range where nothing overflows.
typedef struct cg_row_scale {
    float scale;
    // Of the scaled row; 0 for a zero row.
    float inverse_norm;
} cg_row_scale;

// A GPU with a display kills a launch that runs for 2 s. So no launch reads more than so many bytes
// of an operand, which may lie across PCIe, or sums more than so many terms.
#define CG_LAUNCH_BYTES ((uint64_t)6 << 30)
#define CG_LAUNCH_TERMS ((uint64_t)1 << 38)

// How rows are rewritten for the tensor cores; cuda/split.cuh has the details.
typedef enum cg_split_format {
    CG_SPLIT_NONE,
    CG_SPLIT_HALVES,
    CG_SPLIT_SMALL_HALVES
} cg_split_format;

// All but the first three fields are optional.
typedef struct cg_operand {
    const float *data;
    uint64_t rows;
    uint64_t ld;
    // The caller's, which replace computed ones.
    const float *norms;
    const cg_row_scale *scales;
    // The same rows in the cg_split_format of the product's path.
    const void *split;
} cg_operand;

static inline cg_operand cg_operand_rows(cg_operand whole, uint64_t first, uint64_t most)
{
    cg_operand part = whole;
    part.data += first * whole.ld;
    part.rows = whole.rows - first < most ? whole.rows - first : most;
    if (whole.norms)
        part.norms += first;
    if (whole.scales)
        part.scales += first;
    if (part.rows != whole.rows)
        part.split = 0;
    return part;
}

// A softmax over the scores seen so far: each weight is exp(|beta| (key - peak)) / sum, where the
// key is the score, negated if beta is negative.
typedef struct cg_softmax_state {
    float peak;
    float sum;
} cg_softmax_state;

// What a product's results are, which decides how accurate each must be.
typedef enum cg_product_kind {
    // Beside the largest magnitude in its row.
    CG_DOTS,
    // Beside 1.
    CG_COSINES,
    // Hopfield's scores: beside itself, or the score of its row that gets the most weight.
    CG_ATTENTION_SCORES,
    // Hopfield's output, as CG_DOTS. `left` is what cg_weigh wrote, and `right` is stored as
    // [depth][rows].
    CG_WEIGHTED_SUMS
} cg_product_kind;

// out[i][j] = left[i] . right[j], or their cosine. `left` is the batch, `right` what is stored.
typedef struct cg_product {
    cg_product_kind kind;
    cg_operand left;
    cg_operand right;
    uint64_t depth;
    float *out;
    uint64_t out_ld;
    // For cosines.
    float sqrt_epsilon;
    // For scores and weighted sums.
    float beta;
    // For scores: an error so small moves no weight.
    float harmless_error;
    // For weighted sums. If `left` is split, its `data` still holds the scores, and `states` turn
    // those into the weights.
    const cg_softmax_state *states;
    // No path was forced, so a small product may take another than its call's.
    bool may_change_path;
} cg_product;

// Up to `most` of the right rows from `first` on, with their results.
static inline cg_product cg_product_columns(const cg_product *whole, uint64_t first, uint64_t most)
{
    cg_product part = *whole;
    if (whole->kind == CG_WEIGHTED_SUMS)
        part.right.ld = 1;
    part.right = cg_operand_rows(part.right, first, most);
    part.right.ld = whole->right.ld;
    part.out += first;
    return part;
}

// The same for left rows.
static inline cg_product cg_product_rows(const cg_product *whole, uint64_t first, uint64_t most)
{
    cg_product part = *whole;
    part.left = cg_operand_rows(whole->left, first, most);
    if (whole->states)
        part.states += first;
    part.out += first * whole->out_ld;
    return part;
}

// One Hopfield update. `states` and `raw_scores` are for cg_summary, and may be NULL.
typedef struct cg_recall {
    cg_operand queries;
    cg_operand patterns;
    uint64_t dim;
    float beta;
    float *out;
    uint64_t out_ld;
    cg_softmax_state *states;
    float *raw_scores;
    uint64_t raw_ld;
} cg_recall;

// A GPU's block weighs so many scores of a query at once.
#define CG_WEIGHED_AT_ONCE 16384
#define CG_MAX_SLAB (8 * CG_WEIGHED_AT_ONCE)

// Turns the scores of one slab of patterns into weights, in place or into `split`, and sets
// `recall.states`.
typedef struct cg_weigh {
    cg_recall recall;
    float *scores;
    // A multiple of 4.
    uint64_t score_ld;
    void *split;
    cg_split_format split_format;
    // Room for a state for each query and each CG_WEIGHED_AT_ONCE scores, if there are more.
    cg_softmax_state *piece_states;
} cg_weigh;

// Adds the update that one part of the patterns gave, in `recall.out` and `recall.states`, to the
// float64 totals of the parts before it. After the last part, both hold the whole update.
typedef struct cg_merge {
    cg_recall recall;
    // For each query, a cg_wide_state and then the weighted sums.
    double *totals;
    bool is_first;
    bool is_last;
} cg_merge;

// A cg_softmax_state whose error does not grow with the number of parts that it joins.
typedef struct cg_wide_state {
    double peak;
    double sum;
} cg_wide_state;

static inline uint64_t cg_merge_bytes(uint64_t queries, uint64_t dim)
{
    return queries * (sizeof(cg_wide_state) + dim * sizeof(double));
}

// Turns the raw scores of an update into attention weights, in place, and gives its energies.
typedef struct cg_summary {
    cg_recall recall;
    float *energies;
    uint64_t energy_stride;
} cg_summary;

#define CG_RUN_EXPERTS 64

// Consecutive experts, few enough to pass by value. Expert i has the packed positions from
// starts[i] up to starts[i + 1].
typedef struct cg_expert_run {
    uint32_t first;
    uint32_t count;
    uint32_t starts[CG_RUN_EXPERTS + 1];
} cg_expert_run;

// Packs the run's part of padded input rows.
typedef struct cg_gather {
    cg_expert_run run;
    cg_operand padded;
    uint64_t expert_stride;
    float *packed;
    uint64_t packed_ld;
} cg_gather;

// shares[m][o] = softmax over m of gates[m][o]; `shares` has no padding.
typedef struct cg_gate {
    cg_operand gates;
    uint64_t outputs;
    float *shares;
} cg_gate;

// folded[o][k] = shares[expert of k][o] x weights[k][o], for the run's k.
typedef struct cg_fold {
    cg_expert_run run;
    const float *shares;
    const float *weights;
    uint64_t weight_ld;
    // Rows from one expert's weights to the next; 0 if they are packed.
    uint64_t expert_stride;
    uint64_t outputs;
    float *folded;
    uint64_t folded_ld;
} cg_fold;

typedef struct cg_copy_rows {
    cg_operand source;
    uint64_t columns;
    float *destination;
    uint64_t destination_ld;
} cg_copy_rows;

// Measures rows into `scales`. If asked, also writes them scaled, or split.
typedef struct cg_prepare {
    cg_operand source;
    uint64_t depth;
    cg_row_scale *scales;
    float *scaled;
    uint64_t scaled_ld;
    // Holds its own scales, so `scales` is then not used.
    void *split;
    cg_split_format split_format;
} cg_prepare;

// c[m][n] = alpha a[m][k] b[k][n] + beta c. Here alone, k may be zero.
typedef struct cg_gemm {
    const void *a;
    const void *b;
    void *c;
    uint64_t m, n, k;
    uint64_t a_ld, b_ld, c_ld;
    float alpha;
    float beta;
    uint32_t dtype;
    bool a_transposed;
    bool b_transposed;
} cg_gemm;

typedef struct cg_softmax {
    const void *input;
    void *output;
    uint64_t rows;
    uint64_t columns;
    uint64_t input_ld;
    uint64_t output_ld;
    uint32_t dtype;
} cg_softmax;

static inline cg_gemm cg_product_as_gemm(const cg_product *job)
{
    cg_gemm gemm = {job->left.data,
                    job->right.data,
                    job->out,
                    job->left.rows,
                    job->right.rows,
                    job->depth,
                    job->left.ld,
                    job->right.ld,
                    job->out_ld,
                    1.0F,
                    0.0F,
                    0,
                    false,
                    job->kind != CG_WEIGHTED_SUMS};
    return gemm;
}

#endif
