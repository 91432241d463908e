// The CPU's tile core. Bound by FMA throughput. A slab of left rows is packed once, by all
// workers. A task then owns a block of those by some right rows: it packs the right rows one
// panel at a time, and keeps that panel and its sums in the L2 cache. Where that gives too few
// tasks, each takes one run of a block's panels. No cut changes the order of a sum.
//
// In a small product, each task packs its own left panels. That is more copying, but no core then
// waits for lines that another has just written.
#include "core/util.h"
#include "cpu/elements.h"
#include "cpu/kernels.h"
#include "numerics.h"

#define PACKED_LEFT_BYTES (64 * CG_MIB)
#define PARTIAL_SUM_BYTES (8 * CG_MIB)
#define PANEL_FLOATS ((uint64_t)CG_PANEL_DEPTH * CG_BLOCK_COLUMNS)

// The slots bound the scratch memory on a machine with very many threads.
enum { MAX_BLOCK_ROWS = 516, GOOD_BLOCK_ROWS = 96, MAX_SLOTS = 512, TASKS_PER_THREAD = 4 };
// The sums of a longer product move into float64 this often, so their error does not grow.
enum { FP32_PANELS = 8 };
// For each thread, in the units of cg_product_cost: about half a millisecond.
enum { SMALL_COST = 1 << 20 };

typedef struct tiling {
    const cg_cpu *cpu;
    const cg_gemm *job;
    const cg_product *cosine;
    const cg_product *weighted;
    const cg_fold *fold;
    uint64_t panels;
    // At most FP32_PANELS, and so many that the runs are alike.
    uint64_t run_panels;
    uint64_t slab_rows;
    uint64_t block_rows;
    uint64_t block_columns;
    uint64_t column_blocks;
    // How many tasks share a block.
    uint64_t runs;
    bool tasks_pack_left;
    uint64_t slots;
    uint64_t slot_floats;
    // The slab in hand.
    uint64_t first_row;
    uint64_t rows;
    uint64_t row_blocks;
    // [panel][slab row][CG_PANEL_DEPTH], unless tasks pack their own.
    float *left;
    float *slot_memory;
    // [block][run], if tasks share blocks.
    float *partial_sums;
    cg_row_scale *left_scales;
} tiling;

typedef struct block {
    uint64_t first_row;
    uint64_t rows;
    uint64_t first_column;
    uint64_t columns;
    float factors[CG_BLOCK_COLUMNS];
    float inverse_norms[CG_BLOCK_COLUMNS];
} block;

static uint64_t block_floats(const tiling *t)
{
    return t->block_rows * CG_BLOCK_COLUMNS;
}

// A task's right panel, and then one tile of its left one.
static uint64_t panel_floats(const tiling *t)
{
    return PANEL_FLOATS +
           (t->tasks_pack_left ? (uint64_t)t->cpu->simd->tile_rows * CG_PANEL_DEPTH : 0);
}

static uint64_t block_count(const tiling *t)
{
    return t->row_blocks * t->column_blocks;
}

static void cut_rows(tiling *t, uint64_t blocks)
{
    t->block_rows = cg_round_up(cg_div_ceil(t->slab_rows, blocks), t->cpu->simd->tile_rows);
    t->row_blocks = cg_div_ceil(t->slab_rows, t->block_rows);
}

static void cut_columns(tiling *t, uint64_t columns)
{
    t->block_columns = columns;
    t->column_blocks = cg_div_ceil(t->job->n, columns);
}

// Makes the cuts that cost least first. Each row block packs the right rows again.
static void cut_into_tasks(tiling *t, uint64_t threads)
{
    const uint64_t worthwhile =
        cg_product_cost(cg_min(t->slab_rows, t->job->m), t->job->n, t->job->k) / CG_PIECE_VALUES +
        1;
    const uint64_t wanted = threads > 1 ? cg_min(threads * TASKS_PER_THREAD, worthwhile) : 1;
    cut_columns(t, CG_BLOCK_COLUMNS);
    cut_rows(t,
             cg_max(cg_div_ceil(t->slab_rows, MAX_BLOCK_ROWS),
                    cg_min(cg_div_ceil(wanted, t->column_blocks), t->slab_rows / GOOD_BLOCK_ROWS)));
    const uint64_t runs = cg_div_ceil(t->panels, t->run_panels);
    const uint64_t bytes = runs * block_count(t) * block_floats(t) * sizeof(float);
    t->runs = block_count(t) < wanted / 2 && bytes <= PARTIAL_SUM_BYTES ? runs : 1;
    while (block_count(t) * t->runs < wanted / 2 && t->block_columns > t->cpu->simd->tile_columns)
        cut_columns(t, t->block_columns / 2);
    const uint64_t busy = cg_min(threads, wanted);
    if (block_count(t) * t->runs < busy)
        cut_rows(t, busy / (t->column_blocks * t->runs));
}

static tiling plan(const cg_cpu *cpu, const cg_gemm *job)
{
    uint64_t threads = cg_workers_width(cpu->workers);
    tiling t = {.cpu = cpu, .job = job};
    t.panels = cg_max(cg_div_ceil(job->k, CG_PANEL_DEPTH), 1);
    t.run_panels = cg_div_ceil(t.panels, cg_div_ceil(t.panels, FP32_PANELS));
    // A slab stays in the caches, unless its blocks would then be short.
    const uint64_t row_bytes = t.panels * CG_PANEL_DEPTH * sizeof(float);
    const uint64_t cached =
        threads * cg_max(CG_MIB / (cg_max(job->k, 64) * sizeof(float)), MAX_BLOCK_ROWS);
    const uint64_t most = cg_min(cached, PACKED_LEFT_BYTES / row_bytes + 1);
    t.slab_rows = cg_round_up(cg_div_ceil(job->m, cg_div_ceil(job->m, most)), cpu->simd->tile_rows);
    cut_into_tasks(&t, threads);
    t.slots = cg_min(cg_min(threads, MAX_SLOTS), block_count(&t) * t.runs);
    t.tasks_pack_left = job->dtype == CGRT_DTYPE_F32 && !job->a_transposed &&
                        (t.column_blocks <= 2 ||
                         cg_product_cost(job->m, job->n, job->k) <= (threads - 1) * SMALL_COST);
    t.slot_floats = panel_floats(&t) + block_floats(&t) * (t.panels > FP32_PANELS ? 3 : 1);
    return t;
}

static uint64_t partial_floats(const tiling *t)
{
    return t->runs > 1 ? t->runs * block_count(t) * block_floats(t) : 0;
}

static uint64_t left_floats(const tiling *t)
{
    return t->tasks_pack_left ? 0 : t->panels * t->slab_rows * CG_PANEL_DEPTH;
}

uint64_t cg_cpu_tiles_scratch(const cg_cpu *cpu, const cg_gemm *job)
{
    tiling t = plan(cpu, job);
    return (left_floats(&t) + t.slots * t.slot_floats + partial_floats(&t)) * sizeof(float) +
           t.slab_rows * sizeof(cg_row_scale);
}

static uint64_t panel_depth(const tiling *t, uint64_t panel)
{
    return cg_min(t->job->k - panel * CG_PANEL_DEPTH, CG_PANEL_DEPTH);
}

static void pack_left_row(const tiling *t, uint64_t slab_row, uint64_t panel, float *packed)
{
    const cg_gemm *job = t->job;
    const uint64_t row = t->first_row + slab_row;
    const uint64_t first = panel * CG_PANEL_DEPTH;
    const uint64_t depth = panel_depth(t, panel);
    if (slab_row >= t->rows || depth == 0)
        memset(packed, 0, CG_PANEL_DEPTH * sizeof(float));
    else if (job->dtype == CGRT_DTYPE_F32 && !job->a_transposed)
        t->cpu->simd->scale((const float *)job->a + row * job->a_ld + first, depth,
                            t->cosine ? t->left_scales[slab_row].scale : 1, packed);
    else
        for (uint64_t k = first; k < first + depth; k++)
            packed[k - first] = cg_element_get(
                job->a, job->a_transposed ? k * job->a_ld + row : row * job->a_ld + k, job->dtype);
}

static void prepare_left_tile(const cg_cpu *cpu, const void *argument, uint64_t tile)
{
    const tiling *t = argument;
    const uint64_t first = tile * cpu->simd->tile_rows;
    if (t->cosine) {
        const cg_operand rows = cg_operand_rows(t->cosine->left, t->first_row + first,
                                                cg_min(cpu->simd->tile_rows, t->rows - first));
        cg_row_scale *scales = t->left_scales + first;
        memmove(scales, cg_cpu_scales(cpu, &rows, t->job->k, scales), rows.rows * sizeof *scales);
    }
    for (uint64_t row = first; !t->tasks_pack_left && row < first + cpu->simd->tile_rows; row++)
        for (uint64_t panel = 0; panel < t->panels; panel++)
            pack_left_row(t, row, panel, t->left + (panel * t->slab_rows + row) * CG_PANEL_DEPTH);
}

static void pack_folded(const tiling *t, const block *b, uint64_t first, uint64_t end,
                        float *packed)
{
    for (uint64_t k = first; k < end;) {
        const float *shares = NULL;
        cg_operand rows = cg_expert_rows(t->fold, k, end, &shares);
        rows.data += b->first_column;
        t->cpu->simd->pack(&rows, shares + b->first_column, b->columns,
                           packed + (k - first) * t->cpu->simd->tile_columns);
        k += rows.rows;
    }
}

static void pack_halves(const tiling *t, const block *b, uint64_t first, uint64_t depth,
                        float *packed)
{
    const cg_gemm *job = t->job;
    const uint64_t width = t->cpu->simd->tile_columns;
    const uint64_t column_step = job->b_transposed ? job->b_ld : 1;
    const uint64_t depth_step = job->b_transposed ? 1 : job->b_ld;
    for (uint64_t j = 0; j < cg_round_up(b->columns, width); j++) {
        float *column = packed + (j - j % width) * CG_PANEL_DEPTH + j % width;
        const uint64_t start = (b->first_column + j) * column_step + first * depth_step;
        for (uint64_t k = 0; k < depth; k++)
            column[k * width] =
                j < b->columns ? cg_element_get(job->b, start + k * depth_step, job->dtype) : 0;
    }
}

// Packs each of the block's tiles as [depth][tile_columns].
static void pack_right(const tiling *t, const block *b, uint64_t panel, float *packed)
{
    const cg_gemm *job = t->job;
    const cg_simd *simd = t->cpu->simd;
    const float *values = job->b;
    const uint64_t first = panel * CG_PANEL_DEPTH;
    const uint64_t depth = panel_depth(t, panel);
    if (t->fold) {
        pack_folded(t, b, first, first + depth, packed);
    } else if (job->dtype != CGRT_DTYPE_F32 || !depth) {
        pack_halves(t, b, first, depth, packed);
    } else if (!job->b_transposed) {
        simd->pack(&(cg_operand){.data = values + first * job->b_ld + b->first_column,
                                 .rows = depth,
                                 .ld = job->b_ld},
                   b->factors, b->columns, packed);
    } else {
        for (uint64_t j = 0; j < b->columns; j += simd->tile_columns)
            simd->transpose(
                &(cg_operand){.data = values + (b->first_column + j) * job->b_ld + first,
                              .rows = cg_min(b->columns - j, simd->tile_columns),
                              .ld = job->b_ld},
                b->factors + j, depth, packed + j * CG_PANEL_DEPTH);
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
    if (job->dtype == CGRT_DTYPE_F32) {
        t->cpu->simd->add_weighted((float *)job->c + start, job->beta, &alpha,
                                   &(cg_operand){.data = sums, .rows = 1}, NULL, b->columns);
        return;
    }
    for (uint64_t j = 0; j < b->columns; j++) {
        float before =
            job->beta == 0 ? 0 : job->beta * cg_element_get(job->c, start + j, job->dtype);
        cg_element_set(job->c, start + j, job->dtype, alpha * sums[j] + before);
    }
}

// Adds a run's sums into their totals, and replaces them by those.
static void add_to_totals(const block *b, bool is_first, float *sums, double *totals)
{
    if (is_first)
        memset(totals, 0, b->rows * CG_BLOCK_COLUMNS * sizeof *totals);
    for (uint64_t i = 0; i < b->rows * CG_BLOCK_COLUMNS; i += CG_BLOCK_COLUMNS)
        for (uint64_t j = 0; j < b->columns; j += 8)
            for (uint64_t lane = 0; lane < 8; lane++) {
                totals[i + j + lane] += (double)sums[i + j + lane];
                sums[i + j + lane] = (float)totals[i + j + lane];
            }
}

// Neighbouring blocks go to one thread, so they share rows of the longer side.
static void find_block(const tiling *t, uint64_t number, block *b)
{
    const bool by_rows = t->rows > t->job->n;
    b->first_row = (by_rows ? number / t->column_blocks : number % t->row_blocks) * t->block_rows;
    b->rows = cg_min(t->rows - b->first_row, t->block_rows);
    b->first_column =
        (by_rows ? number % t->column_blocks : number / t->row_blocks) * t->block_columns;
    b->columns = cg_min(t->job->n - b->first_column, t->block_columns);
    cg_row_scale measured[CG_BLOCK_COLUMNS];
    const cg_row_scale *scales = NULL;
    if (t->cosine) {
        const cg_operand rows = cg_operand_rows(t->cosine->right, b->first_column, b->columns);
        scales = cg_cpu_scales(t->cpu, &rows, t->job->k, measured);
    }
    for (uint64_t j = 0; j < b->columns; j++) {
        b->factors[j] = scales ? scales[j].scale : 1;
        b->inverse_norms[j] = scales ? scales[j].inverse_norm : 0;
    }
}

static const float *left_tile(const tiling *t, uint64_t slab_row, uint64_t panel, float *room)
{
    if (!t->tasks_pack_left)
        return t->left + (panel * t->slab_rows + slab_row) * CG_PANEL_DEPTH;
    for (uint64_t i = 0; i < t->cpu->simd->tile_rows; i++)
        pack_left_row(t, slab_row + i, panel, room + i * CG_PANEL_DEPTH);
    return room;
}

static void multiply_run(const tiling *t, const block *b, uint64_t run, float *right, float *sums)
{
    const cg_simd *simd = t->cpu->simd;
    const uint64_t first = run * t->run_panels;
    for (uint64_t panel = first; panel < cg_min(first + t->run_panels, t->panels); panel++) {
        pack_right(t, b, panel, right);
        for (uint64_t i = 0; i < b->rows; i += simd->tile_rows) {
            const float *left = left_tile(t, b->first_row + i, panel, right + PANEL_FLOATS);
            for (uint64_t j = 0; j < b->columns; j += simd->tile_columns)
                simd->tile(left, b->rows - i, right + j * CG_PANEL_DEPTH, panel_depth(t, panel),
                           sums + i * CG_BLOCK_COLUMNS + j, panel > first);
        }
    }
}

static void multiply_shared_run(const tiling *t, uint64_t task, float *memory)
{
    block b;
    find_block(t, task / t->runs, &b);
    multiply_run(t, &b, task % t->runs, memory, t->partial_sums + task * block_floats(t));
}

static void finish_block(const tiling *t, uint64_t number, float *memory)
{
    block b;
    find_block(t, number, &b);
    float *sums = memory + panel_floats(t);
    double *totals = (void *)(sums + block_floats(t));
    for (uint64_t run = 0; run * t->run_panels < t->panels; run++) {
        if (t->runs > 1)
            sums = t->partial_sums + (number * t->runs + run) * block_floats(t);
        else
            multiply_run(t, &b, run, memory, sums);
        if (t->panels > FP32_PANELS)
            add_to_totals(&b, run == 0, sums, totals);
    }
    for (uint64_t i = 0; i < b.rows; i++)
        store_row(t, &b, b.first_row + i, sums + i * CG_BLOCK_COLUMNS);
}

typedef struct task_list {
    const tiling *tiling;
    void (*run)(const tiling *t, uint64_t task, float *memory);
    uint64_t count;
    uint64_t items;
} task_list;

static void run_item(void *argument, uint64_t item, unsigned slot)
{
    const task_list *tasks = argument;
    const tiling *t = tasks->tiling;
    for (uint64_t task = item; task < tasks->count; task += tasks->items)
        tasks->run(t, task, t->slot_memory + slot * t->slot_floats);
}

static void run_tasks(task_list tasks)
{
    cg_workers *workers = tasks.tiling->cpu->workers;
    tasks.items =
        cg_min(tasks.count, cg_workers_width(workers) > MAX_SLOTS ? MAX_SLOTS : UINT64_MAX);
    cg_workers_run(workers, tasks.items, run_item, &tasks);
}

void cg_cpu_tiles(const cg_cpu *cpu, const cg_gemm *job, const cg_product *product,
                  const cg_fold *fold)
{
    tiling t = plan(cpu, job);
    t.cosine = product && product->kind == CG_COSINES ? product : NULL;
    t.weighted = product && product->kind == CG_WEIGHTED_SUMS ? product : NULL;
    t.fold = fold;
    t.left = cpu->scratch;
    t.slot_memory = t.left + left_floats(&t);
    t.partial_sums = t.slot_memory + t.slots * t.slot_floats;
    t.left_scales = (cg_row_scale *)(t.partial_sums + partial_floats(&t));
    for (; t.first_row < job->m; t.first_row += t.slab_rows) {
        t.rows = cg_min(job->m - t.first_row, t.slab_rows);
        t.row_blocks = cg_div_ceil(t.rows, t.block_rows);
        if (t.cosine || !t.tasks_pack_left)
            cg_cpu_for_rows(cpu, cg_div_ceil(t.rows, cpu->simd->tile_rows),
                            cpu->simd->tile_rows * job->k, prepare_left_tile, &t);
        if (t.runs > 1)
            run_tasks((task_list){&t, multiply_shared_run, .count = block_count(&t) * t.runs});
        run_tasks((task_list){&t, finish_block, .count = block_count(&t)});
    }
}
