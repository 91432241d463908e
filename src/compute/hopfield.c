// A Hopfield update is one pass for a few queries. Otherwise it is two products around a softmax,
// over slabs of queries and patterns, so that the scores never need more than one scratch block.
// Each slab, or each long part of one pass, is an update of its own. Those are merged in float64,
// so the error does not grow with the number of patterns.
#include "compute/prepared.h"
#include "core/sized.h"

#include <cgrt/hopfield.h>
#include <float.h>
#include <math.h>

struct cgrt_hopfield {
    cg_prepared prepared;
    cg_operand patterns;
    uint64_t dim;
};

static const cgrt_hopfield_desc defaults = {.query_ld = CGRT_AUTO,
                                            .pattern_ld = CGRT_AUTO,
                                            .output_ld = CGRT_AUTO,
                                            .attention_ld = CGRT_AUTO,
                                            .steps = 1,
                                            .beta = 1};
static const cg_layout layout = {"cgrt_hopfield_desc", sizeof defaults, &defaults};

void cgrt_hopfield_desc_init(cgrt_hopfield_desc *desc, uint64_t size)
{
    cg_sized_init(&layout, desc, size);
}

static cgrt_error *read_desc(const cgrt_hopfield_desc *theirs, cgrt_hopfield_desc *desc)
{
    CG_TRY(cg_sized_read(&layout, theirs, desc));
    CG_TRY(cg_check_f32(desc->dtype, desc->flags));
    if (!desc->pattern_count)
        return cg_invalid("pattern_count is 0; there must be a pattern to retrieve");
    if (!(fabs(desc->beta) <= FLT_MAX))
        return cg_invalid("beta is %g; it must be finite as a float", desc->beta);
    if (desc->steps < 1 || desc->steps > CGRT_HOPFIELD_MAX_STEPS)
        return cg_invalid("steps is %" PRIu64 "; it must be 1 to %d", desc->steps,
                          CGRT_HOPFIELD_MAX_STEPS);
    return cg_check_dim("dim", desc->dim);
}

enum { ONE_PASS_PATTERNS = 1 << 20, SLAB_SCORES = 1 << 24 };

// Parts are alike in size, so that the last one does not leave the device half idle.
static uint64_t even_part(uint64_t patterns, uint64_t most)
{
    return cg_round_up(cg_div_ceil(patterns, cg_div_ceil(patterns, most)), 128);
}

static bool is_aligned(cg_operand rows)
{
    return cg_address(rows.data) % 16 == 0 && rows.ld % 4 == 0;
}

// A small batch takes longer slabs, or their launches would be most of its time. But the tensor
// cores' bound on their error grows with a slab, and rows that are not aligned are copied first.
static uint64_t pattern_slab(const cg_kernel_call *call, uint64_t queries, cg_operand patterns,
                             uint64_t dim)
{
    uint64_t most = cg_min(SLAB_SCORES / queries, call->ops->kernel.longest_slab(call->path));
    if (!is_aligned(patterns))
        most = cg_min(most, cg_rows_per_block(dim));
    return even_part(patterns.rows, cg_max(cg_round_down(most, 128), CG_WEIGHED_AT_ONCE));
}

static cg_recall part_of(const cg_recall *whole, uint64_t first, uint64_t most)
{
    cg_recall part = *whole;
    part.patterns = cg_operand_rows(whole->patterns, first, most);
    part.raw_scores = whole->raw_scores ? whole->raw_scores + first : NULL;
    return part;
}

// After the update of the part that starts at `first`. The first part takes `totals`.
static cgrt_error *merge(cg_kernel_call *call, const cg_recall *whole, uint64_t first,
                         uint64_t most, void **totals)
{
    if (most >= whole->patterns.rows)
        return NULL;
    if (!*totals)
        CG_TRY(call->scratch.take(&call->scratch, cg_merge_bytes(whole->queries.rows, whole->dim),
                                  totals));
    return call->ops->kernel.merge(call->queue,
                                   &(cg_merge){*whole, *totals, .is_first = first == 0,
                                               .is_last = first + most >= whole->patterns.rows});
}

static cgrt_error *update_in_one_pass(cg_kernel_call *call, const cg_recall *job, bool *taken)
{
    const uint64_t most = even_part(job->patterns.rows, ONE_PASS_PATTERNS);
    void *totals = NULL;
    for (uint64_t first = 0; first < job->patterns.rows; first += most) {
        const cg_recall part = part_of(job, first, most);
        const unsigned kept = call->taken_count;
        CG_TRY(cg_scratch_release(
            call, kept,
            call->ops->kernel.recall(call->queue, call->path, &part, &call->scratch, taken)));
        if (!*taken)
            break;
        CG_TRY(merge(call, job, first, most, &totals));
    }
    return NULL;
}

static cgrt_error *update_slab(cg_kernel_call *call, const cg_weigh *weigh, float harmless_error)
{
    const cg_recall *job = &weigh->recall;
    CG_TRY(cg_run_product(call, &(cg_product){.kind = CG_ATTENTION_SCORES,
                                              .left = job->queries,
                                              .right = job->patterns,
                                              .depth = job->dim,
                                              .out = weigh->scores,
                                              .out_ld = weigh->score_ld,
                                              .beta = job->beta,
                                              .harmless_error = harmless_error}));
    CG_TRY(call->ops->kernel.weigh(call->queue, weigh));
    const cg_product sum = {
        .kind = CG_WEIGHTED_SUMS,
        .left = {.data = weigh->scores,
                 .rows = job->queries.rows,
                 .ld = weigh->score_ld,
                 .split = weigh->split},
        .right = {.data = job->patterns.data, .rows = job->dim, .ld = job->patterns.ld},
        .depth = job->patterns.rows,
        .out = job->out,
        .out_ld = job->out_ld,
        .beta = job->beta,
        .states = job->states};
    return cg_run_product(call, &sum);
}

static cgrt_error *align_patterns(cg_kernel_call *call, cg_recall *job, float *room)
{
    const cg_copy_rows copy = {job->patterns, job->dim, .destination = room,
                               cg_stored_ld(job->dim)};
    job->patterns.data = room;
    job->patterns.ld = copy.destination_ld;
    return call->ops->kernel.copy_rows(call->queue, &copy);
}

static cgrt_error *update_in_slabs(cg_kernel_call *call, const cg_recall *job, bool with_energies)
{
    // An energy holds a score itself, however small beta is.
    const float harmless_error = with_energies ? 0 : 0x1p-20F / fmaxf(fabsf(job->beta), FLT_MIN);
    const uint64_t queries = job->queries.rows;
    const uint64_t slab = pattern_slab(call, queries, job->patterns, job->dim);
    const cg_split_plan split = call->ops->kernel.plan_split(call->path, queries, slab);
    cg_weigh weigh = {.score_ld = slab, .split_format = split.format};
    CG_TRY(cg_scratch_floats(call, queries * slab, &weigh.scores));
    if (split.bytes)
        CG_TRY(call->scratch.take(&call->scratch, split.bytes, &weigh.split));
    void *piece_states = NULL;
    if (slab > CG_WEIGHED_AT_ONCE)
        CG_TRY(call->scratch.take(&call->scratch,
                                  queries * cg_div_ceil(slab, CG_WEIGHED_AT_ONCE) *
                                      sizeof(cg_softmax_state),
                                  &piece_states));
    weigh.piece_states = piece_states;
    // Else each product on the tensor cores would make its own copy.
    float *aligned = NULL;
    if (split.bytes && !is_aligned(job->patterns) && slab <= cg_rows_per_block(job->dim))
        CG_TRY(cg_scratch_floats(call, slab * cg_stored_ld(job->dim), &aligned));
    void *totals = NULL;
    for (uint64_t first = 0; first < job->patterns.rows; first += slab) {
        weigh.recall = part_of(job, first, slab);
        if (aligned)
            CG_TRY(align_patterns(call, &weigh.recall, aligned));
        CG_TRY(update_slab(call, &weigh, harmless_error));
        CG_TRY(merge(call, job, first, slab, &totals));
    }
    return NULL;
}

static cgrt_error *update(cg_kernel_call *call, cg_summary step)
{
    cg_recall *job = &step.recall;
    bool summarised = job->raw_scores || step.energies;
    bool done = false;
    void *states = NULL;
    CG_TRY(
        call->scratch.take(&call->scratch, job->queries.rows * sizeof(cg_softmax_state), &states));
    job->states = states;
    CG_TRY(update_in_one_pass(call, job, &done));
    if (!done)
        CG_TRY(update_in_slabs(call, job, step.energies != NULL));
    return summarised ? call->ops->kernel.summary(call->queue, &step) : NULL;
}

// States alternate between the output and a scratch block, so that the last lands in the output.
static cgrt_error *run_steps(cg_kernel_call *call, const cg_summary *last, uint64_t steps)
{
    float *other = NULL;
    uint64_t other_ld = cg_stored_ld(last->recall.dim);
    if (steps > 1)
        CG_TRY(cg_scratch_floats(call, last->recall.queries.rows * other_ld, &other));
    cg_operand state = last->recall.queries;
    for (uint64_t i = 0; i < steps; i++) {
        cg_summary step = *last;
        step.recall.queries = state;
        step.energies = last->energies ? last->energies + i : NULL;
        if (i + 1 < steps)
            step.recall.raw_scores = NULL;
        if ((steps - i) % 2 == 0) {
            step.recall.out = other;
            step.recall.out_ld = other_ld;
        }
        unsigned kept = call->taken_count;
        CG_TRY(cg_scratch_release(call, kept, update(call, step)));
        state.data = step.recall.out;
        state.ld = step.recall.out_ld;
    }
    return NULL;
}

// The patterns come last, so that a handle can leave them out.
enum { QUERIES, OUTPUT, ATTENTION, ENERGIES, PATTERNS, ARRAYS };

static cg_array describe_patterns(const cgrt_hopfield_desc *desc, const void *patterns)
{
    return (cg_array){.name = "patterns",
                      .data = patterns,
                      .rows = desc->pattern_count,
                      .columns = desc->dim,
                      .ld = desc->pattern_ld};
}

static float *rows_from(const cg_array *array, uint64_t first)
{
    return array->data ? (float *)cg_array_output(array) + first * array->ld : NULL;
}

// With a handle, `patterns` is not used.
static cgrt_error *retrieve(cgrt_hopfield *handle, cgrt_stream *stream,
                            const cgrt_hopfield_desc *theirs, const void *queries,
                            const void *patterns, void *output, void *attention, float *energies)
{
    cgrt_hopfield_desc desc;
    CG_TRY(read_desc(theirs, &desc));
    if (handle && (desc.pattern_count != handle->patterns.rows || desc.dim != handle->dim))
        return cg_invalid("desc gives %" PRIu64 " x %" PRIu64
                          " patterns, but the handle has %" PRIu64 " x %" PRIu64,
                          desc.pattern_count, desc.dim, handle->patterns.rows, handle->dim);
    if (energies && (float)desc.beta == 0)
        return cg_invalid("the energy is not defined for a beta of 0");
    if (!desc.query_count)
        return NULL;
    uint64_t count = desc.query_count;
    cg_array arrays[ARRAYS] = {
        [QUERIES] = {.name = "queries",
                     .data = queries,
                     .rows = count,
                     .columns = desc.dim,
                     .ld = desc.query_ld},
        [OUTPUT] = {.name = "output",
                    .data = output,
                    .rows = count,
                    .columns = desc.dim,
                    .ld = desc.output_ld,
                    .written = true},
        [ATTENTION] = {.name = "attention",
                       .data = attention,
                       .rows = count,
                       .columns = desc.pattern_count,
                       .ld = desc.attention_ld,
                       .optional = true,
                       .written = true},
        [ENERGIES] = {.name = "energies",
                      .data = energies,
                      .rows = count,
                      .columns = desc.steps,
                      .ld = desc.steps,
                      .optional = true,
                      .written = true},
        [PATTERNS] = describe_patterns(&desc, patterns),
    };
    CG_TRY(cg_check_arrays(stream, arrays, handle ? PATTERNS : ARRAYS));
    if (handle)
        CG_TRY(cg_prepared_use(&handle->prepared, stream));

    const cg_operand stored = handle ? handle->patterns : cg_array_operand(&arrays[PATTERNS]);
    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, count);
    // The scores, their split, the split queries, the other state and the totals share two blocks.
    const uint64_t scores = pattern_slab(&call, count, stored, desc.dim);
    const uint64_t slab =
        cg_rows_per_block(scores + desc.dim * (scores < desc.pattern_count ? 2 : 1));
    for (uint64_t first = 0; !error && first < count; first += slab) {
        cg_summary last = {
            .recall = {.queries = cg_operand_rows(cg_array_operand(&arrays[QUERIES]), first, slab),
                       .patterns = stored,
                       .dim = desc.dim,
                       .beta = (float)desc.beta,
                       .out = rows_from(&arrays[OUTPUT], first),
                       .out_ld = arrays[OUTPUT].ld,
                       .raw_scores = rows_from(&arrays[ATTENTION], first),
                       .raw_ld = arrays[ATTENTION].ld},
            .energies = rows_from(&arrays[ENERGIES], first),
            .energy_stride = desc.steps};
        error = cg_scratch_release(&call, 0, run_steps(&call, &last, desc.steps));
    }
    return cg_kernel_call_finish(&call, error);
}

cgrt_error *cgrt_hopfield_compute(cgrt_stream *stream, const cgrt_hopfield_desc *desc,
                                  const void *queries, const void *patterns, void *output,
                                  void *attention, float *energies)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context,
                   retrieve(NULL, stream, desc, queries, patterns, output, attention, energies));
}

cgrt_error *cgrt_hopfield_run(cgrt_hopfield *hopfield, cgrt_stream *stream,
                              const cgrt_hopfield_desc *desc, const void *queries, void *output,
                              void *attention, float *energies)
{
    CG_REQUIRE(hopfield);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context,
                   retrieve(hopfield, stream, desc, queries, NULL, output, attention, energies));
}

static cgrt_error *create(cgrt_stream *stream, const cgrt_hopfield_desc *theirs,
                          const void *patterns, cgrt_hopfield **hopfield)
{
    cgrt_hopfield_desc desc;
    CG_TRY(read_desc(theirs, &desc));
    cg_array array = describe_patterns(&desc, patterns);
    CG_TRY(cg_check_arrays(stream, &array, 1));
    void *made = NULL;
    CG_TRY(cg_prepared_create(stream, sizeof(cgrt_hopfield),
                              desc.pattern_count * cg_stored_ld(desc.dim) * sizeof(float), &made));
    cgrt_hopfield *handle = made;
    handle->dim = desc.dim;
    CG_TRY(cg_prepared_finish(
        made, stream, cg_store_rows(stream, &array, handle->prepared.memory, &handle->patterns)));
    *hopfield = handle;
    return NULL;
}

cgrt_error *cgrt_hopfield_create(cgrt_stream *stream, const cgrt_hopfield_desc *desc,
                                 const void *patterns, cgrt_hopfield **hopfield)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_REQUIRE(hopfield);
    CG_RETURN_CALL(stream->context, create(stream, desc, patterns, hopfield));
}

void cgrt_hopfield_destroy(cgrt_hopfield *hopfield)
{
    cg_prepared_destroy((cg_prepared *)hopfield);
}
