// The CPU's tile core. Bound by FMA throughput. A slab of left rows is packed once, by all
// workers. A task then owns a block of those by CG_BLOCK_COLUMNS right rows: it packs the right
// rows one panel at a time, and keeps that panel and its sums in the L2 cache.
#include "core/util.h"
#include "cpu/elements.h"
#include "cpu/kernels.h"

#define PACKED_LEFT_BYTES (64 * CG_MIB)
#define PANEL_FLOATS ((uint64_t)CG_PANEL_DEPTH * CG_BLOCK_COLUMNS)

// The slots bound the scratch memory on a machine with very many threads.
enum { MAX_BLOCK_ROWS = 516, MAX_SLOTS = 512, TASKS_PER_THREAD = 4 };
// The sums of a longer product move into float64 this often, so their error does not grow.
enum { FP32_PANELS = 8 };

typedef struct tiling {
    const cg_cpu *cpu;
    const cg_gemm *job;
    const cg_product *cosine;
    const cg_product *weighted;
    uint64_t panels;
    uint64_t slab_rows;
    uint64_t block_rows;
    uint64_t column_blocks;
    uint64_t slots;
    uint64_t slot_floats;
    // The slab in hand.
    uint64_t first_row;
    uint64_t rows;
    // [panel][slab row][CG_PANEL_DEPTH]
    float *left;
    float *slot_memory;
    cg_row_scale *left_scales;
} tiling;

typedef struct block {
    uint64_t first_column;
    uint64_t columns;
    float factors[CG_BLOCK_COLUMNS];
    float inverse_norms[CG_BLOCK_COLUMNS];
} block;

static tiling plan(const cg_cpu *cpu, const cg_gemm *job)
{
    uint64_t tile_rows = cpu->simd->tile_rows;
    uint64_t threads = cg_workers_width(cpu->workers);
    tiling t = {.cpu = cpu, .job = job};
    t.panels = cg_max(cg_div_ceil(job->k, CG_PANEL_DEPTH), 1);
    t.slab_rows = cg_round_up(
        cg_min(job->m, PACKED_LEFT_BYTES / (t.panels * CG_PANEL_DEPTH * sizeof(float)) + 1),
        tile_rows);
    t.column_blocks = cg_div_ceil(job->n, CG_BLOCK_COLUMNS);
    // Each row block packs the right rows again, so more are made only to keep threads busy.
    uint64_t for_threads =
        cg_min(cg_div_ceil(threads * TASKS_PER_THREAD, t.column_blocks), t.slab_rows / 96);
    uint64_t row_blocks = cg_max(cg_div_ceil(t.slab_rows, MAX_BLOCK_ROWS), for_threads);
    t.block_rows = cg_round_up(cg_div_ceil(t.slab_rows, row_blocks), tile_rows);
    t.slots = cg_min(cg_min(threads, MAX_SLOTS), row_blocks * t.column_blocks);
    t.slot_floats =
        PANEL_FLOATS + t.block_rows * CG_BLOCK_COLUMNS * (t.panels > FP32_PANELS ? 3 : 1);
    return t;
}

static uint64_t left_floats(const tiling *t)
{
    return t->panels * t->slab_rows * CG_PANEL_DEPTH;
}

uint64_t cg_cpu_tiles_scratch(const cg_cpu *cpu, const cg_gemm *job)
{
    tiling t = plan(cpu, job);
    return (left_floats(&t) + t.slots * t.slot_floats) * sizeof(float) +
           t.slab_rows * sizeof(cg_row_scale);
}

static uint64_t panel_depth(const tiling *t, uint64_t panel)
{
    return cg_min(t->job->k - panel * CG_PANEL_DEPTH, CG_PANEL_DEPTH);
}

static cg_row_scale scale_of(const tiling *t, const cg_operand *operand, uint64_t row)
{
    return operand->scales ? operand->scales[row] : t->cpu->simd->measure(operand, row, t->job->k);
}

static void pack_left_row(const cg_cpu *cpu, const void *argument, uint64_t slab_row)
{
    const tiling *t = argument;
    const cg_gemm *job = t->job;
    uint64_t row = t->first_row + slab_row;
    float factor = 1;
    if (t->cosine && slab_row < t->rows) {
        t->left_scales[slab_row] = scale_of(t, &t->cosine->left, row);
        factor = t->left_scales[slab_row].scale;
    }
    for (uint64_t panel = 0; panel < t->panels; panel++) {
        float *packed = t->left + (panel * t->slab_rows + slab_row) * CG_PANEL_DEPTH;
        uint64_t first = panel * CG_PANEL_DEPTH;
        uint64_t depth = panel_depth(t, panel);
        if (slab_row >= t->rows || depth == 0)
            memset(packed, 0, CG_PANEL_DEPTH * sizeof(float));
        else if (job->dtype == CGRT_DTYPE_F32 && !job->a_transposed)
            cpu->simd->scale((const float *)job->a + row * job->a_ld + first, depth, factor,
                             packed);
        else
            for (uint64_t k = first; k < first + depth; k++)
                packed[k - first] = cg_element_get(
                    job->a, job->a_transposed ? k * job->a_ld + row : row * job->a_ld + k,
                    job->dtype);
    }
}

// Packs the tile that starts at the block's column `offset` as [depth][tile_columns].
static void pack_right_tile(const tiling *t, const block *b, uint64_t panel, uint64_t offset,
                            float *packed)
{
    const cg_gemm *job = t->job;
    uint64_t width = t->cpu->simd->tile_columns;
    uint64_t column = b->first_column + offset;
    uint64_t first = panel * CG_PANEL_DEPTH;
    uint64_t depth = panel_depth(t, panel);
    uint64_t column_step = job->b_transposed ? job->b_ld : 1;
    uint64_t depth_step = job->b_transposed ? 1 : job->b_ld;
    uint64_t start = column * column_step + first * depth_step;
    bool whole = job->dtype == CGRT_DTYPE_F32 && offset + width <= b->columns && depth;
    if (whole && job->b_transposed) {
        t->cpu->simd->transpose((const float *)job->b + start, job->b_ld, b->factors + offset,
                                depth, packed);
    } else if (whole) {
        for (uint64_t k = 0; k < depth; k++)
            t->cpu->simd->scale((const float *)job->b + start + k * depth_step, width, 1,
                                packed + k * width);
    } else {
        memset(packed, 0, depth * width * sizeof(float));
        for (uint64_t j = 0; j < cg_min(width, b->columns - offset); j++)
            for (uint64_t k = 0; k < depth; k++)
                packed[k * width + j] =
                    b->factors[offset + j] *
                    cg_element_get(job->b, start + j * column_step + k * depth_step, job->dtype);
    }
}

// For a pattern so large that a sum with CG_WEIGHT_GAIN has overflowed.
static float weighted_sum_in_float64(const cg_product *job, uint64_t row, uint64_t column)
{
    double sum = 0;
    for (uint64_t k = 0; k < job->depth && isfinite(sum); k++)
        sum += (double)job->left.data[row * job->left.ld + k] *
               (double)job->right.data[k * job->right.ld + column];
    return (float)(sum / (double)CG_WEIGHT_GAIN);
}

static void store_row(const tiling *t, const block *b, uint64_t slab_row, float *sums)
{
    const cg_gemm *job = t->job;
    uint64_t start = (t->first_row + slab_row) * job->c_ld + b->first_column;
    if (t->cosine && t->cosine->sqrt_epsilon == 0)
        t->cpu->simd->cosines(sums, b->columns, t->left_scales[slab_row].inverse_norm,
                              b->inverse_norms);
    else if (t->cosine)
        for (uint64_t j = 0; j < b->columns; j++)
            sums[j] = cg_cosine(sums[j], t->left_scales[slab_row],
                                (cg_row_scale){b->factors[j], b->inverse_norms[j]},
                                t->cosine->sqrt_epsilon);
    float alpha = job->alpha;
    if (t->weighted && !cg_all_finite(sums, b->columns)) {
        for (uint64_t j = 0; j < b->columns; j++)
            sums[j] = isfinite(sums[j])
                          ? sums[j] * alpha
                          : weighted_sum_in_float64(t->weighted, t->first_row + slab_row,
                                                    b->first_column + j);
        alpha = 1;
    }
    if (job->dtype == CGRT_DTYPE_F32 && job->beta == 0) {
        t->cpu->simd->scale(sums, b->columns, alpha, (float *)job->c + start);
        return;
    }
    for (uint64_t j = 0; j < b->columns; j++) {
        float before =
            job->beta == 0 ? 0 : job->beta * cg_element_get(job->c, start + j, job->dtype);
        cg_element_set(job->c, start + j, job->dtype, alpha * sums[j] + before);
    }
}

// Adds the sums into their totals, and replaces them by those.
static void add_to_totals(const tiling *t, uint64_t panel, uint64_t rows, uint64_t columns,
                          float *sums)
{
    double *totals = (void *)(sums + t->block_rows * CG_BLOCK_COLUMNS);
    if (panel < FP32_PANELS)
        memset(totals, 0, rows * CG_BLOCK_COLUMNS * sizeof *totals);
    for (uint64_t i = 0; i < rows * CG_BLOCK_COLUMNS; i += CG_BLOCK_COLUMNS)
        for (uint64_t j = 0; j < columns; j += 8)
            for (uint64_t lane = 0; lane < 8; lane++) {
                totals[i + j + lane] += (double)sums[i + j + lane];
                sums[i + j + lane] = (float)totals[i + j + lane];
            }
}

static void run_task(const tiling *t, uint64_t task, float *right)
{
    const cg_simd *simd = t->cpu->simd;
    float *sums = right + PANEL_FLOATS;
    uint64_t row_blocks = cg_div_ceil(t->rows, t->block_rows);
    uint64_t first_row = task % row_blocks * t->block_rows;
    uint64_t rows = cg_min(t->rows - first_row, t->block_rows);
    block b = {.first_column = task / row_blocks * CG_BLOCK_COLUMNS};
    b.columns = cg_min(t->job->n - b.first_column, CG_BLOCK_COLUMNS);
    for (uint64_t j = 0; j < b.columns; j++) {
        cg_row_scale scale =
            t->cosine ? scale_of(t, &t->cosine->right, b.first_column + j) : (cg_row_scale){1, 0};
        b.factors[j] = scale.scale;
        b.inverse_norms[j] = scale.inverse_norm;
    }
    for (uint64_t panel = 0; panel < t->panels; panel++) {
        const float *left = t->left + (panel * t->slab_rows + first_row) * CG_PANEL_DEPTH;
        for (uint64_t j = 0; j < b.columns; j += simd->tile_columns)
            pack_right_tile(t, &b, panel, j, right + j * CG_PANEL_DEPTH);
        for (uint64_t i = 0; i < rows; i += simd->tile_rows)
            for (uint64_t j = 0; j < b.columns; j += simd->tile_columns)
                simd->tile(left + i * CG_PANEL_DEPTH, right + j * CG_PANEL_DEPTH,
                           panel_depth(t, panel), sums + i * CG_BLOCK_COLUMNS + j,
                           panel % FP32_PANELS > 0);
        if (t->panels > FP32_PANELS && ((panel + 1) % FP32_PANELS == 0 || panel + 1 == t->panels))
            add_to_totals(t, panel, rows, b.columns, sums);
    }
    for (uint64_t i = 0; i < rows; i++)
        store_row(t, &b, first_row + i, sums + i * CG_BLOCK_COLUMNS);
}

typedef struct task_queue {
    const tiling *tiling;
    uint64_t count;
    _Atomic uint64_t next;
} task_queue;

static void drain_tasks(void *argument, uint64_t item, unsigned slot)
{
    (void)slot;
    task_queue *tasks = argument;
    const tiling *t = tasks->tiling;
    for (uint64_t task = tasks->next++; task < tasks->count; task = tasks->next++)
        run_task(t, task, t->slot_memory + item * t->slot_floats);
}

void cg_cpu_tiles(const cg_cpu *cpu, const cg_gemm *job, const cg_product *product)
{
    tiling t = plan(cpu, job);
    t.cosine = product && product->kind == CG_COSINES ? product : NULL;
    t.weighted = product && product->kind == CG_WEIGHTED_SUMS ? product : NULL;
    t.left = cpu->scratch;
    t.slot_memory = t.left + left_floats(&t);
    t.left_scales = (cg_row_scale *)(t.slot_memory + t.slots * t.slot_floats);
    for (; t.first_row < job->m; t.first_row += t.slab_rows) {
        t.rows = cg_min(job->m - t.first_row, t.slab_rows);
        cg_cpu_for_rows(cpu, cg_round_up(t.rows, cpu->simd->tile_rows), job->k, pack_left_row, &t);
        task_queue tasks = {&t, cg_div_ceil(t.rows, t.block_rows) * t.column_blocks, 0};
        cg_workers_run(cpu->workers, t.slots, drain_tasks, &tasks);
    }
}
