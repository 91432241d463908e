// A Hopfield update is one pass for a few queries. Otherwise it is two products around a softmax,
// over slabs of queries and patterns, so that the scores never need more than one scratch block.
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

// Slabs are alike in size, so that the last one does not leave the device half idle.
static uint64_t pattern_slab(uint64_t patterns)
{
    return cg_round_up(cg_div_ceil(patterns, cg_div_ceil(patterns, CG_MAX_SLAB)), 128);
}

static cgrt_error *update_in_slabs(cg_kernel_call *call, const cg_recall *job, bool with_energies)
{
    // An energy holds a score itself, however small beta is.
    const float harmless_error = with_energies ? 0 : 0x1p-20F / fmaxf(fabsf(job->beta), FLT_MIN);
    uint64_t slab = pattern_slab(job->patterns.rows);
    cg_split_plan split =
        call->ops->kernel.plan_split(call->path, CG_LEFT, job->queries.rows, slab);
    cg_weigh weigh = {.score_ld = slab, .split_format = split.format};
    CG_TRY(cg_scratch_floats(call, job->queries.rows * slab, &weigh.scores));
    if (split.bytes)
        CG_TRY(call->scratch.take(&call->scratch, split.bytes, &weigh.split));
    for (uint64_t first = 0; first < job->patterns.rows; first += slab) {
        cg_operand patterns = cg_operand_rows(job->patterns, first, slab);
        CG_TRY(cg_run_product(call, &(cg_product){.kind = CG_ATTENTION_SCORES,
                                                  .left = job->queries,
                                                  .right = patterns,
                                                  .depth = job->dim,
                                                  .out = weigh.scores,
                                                  .out_ld = slab,
                                                  .beta = job->beta,
                                                  .harmless_error = harmless_error}));
        weigh.recall = *job;
        weigh.recall.patterns = patterns;
        weigh.recall.raw_scores = job->raw_scores ? job->raw_scores + first : NULL;
        weigh.first_slab = first == 0;
        CG_TRY(call->ops->kernel.weigh(call->queue, &weigh));
        cg_product sum = {.kind = CG_WEIGHTED_SUMS,
                          .left = {.data = weigh.scores,
                                   .rows = job->queries.rows,
                                   .ld = slab,
                                   .split = weigh.split},
                          .right = {.data = patterns.data, .rows = job->dim, .ld = patterns.ld},
                          .depth = patterns.rows,
                          .out = job->out,
                          .out_ld = job->out_ld,
                          .beta = job->beta,
                          .accumulate = first > 0,
                          .states = job->states};
        CG_TRY(cg_run_product(call, &sum));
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
    CG_TRY(call->ops->kernel.recall(call->queue, call->path, job, &call->scratch, &done));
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

    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, count);
    // The scores, their split, the split queries and the other state share two blocks.
    uint64_t slab =
        cg_rows_per_block(cg_min(pattern_slab(desc.pattern_count) + desc.dim, CGRT_MAX_DIM));
    for (uint64_t first = 0; !error && first < count; first += slab) {
        cg_summary last = {
            .recall = {.queries = cg_operand_rows(cg_array_operand(&arrays[QUERIES]), first, slab),
                       .patterns = handle ? handle->patterns : cg_array_operand(&arrays[PATTERNS]),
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
