// The gates do not depend on the input, so they are folded into the weights, which are transposed
// on the way. Fusion is then one product of the packed input with the folded rows.
#include "compute/prepared.h"
#include "core/sized.h"

#include <cgrt/fusion.h>
#include <string.h>

struct cgrt_fusion {
    cg_prepared prepared;
    // Packed copies, so that either can be updated alone.
    cg_operand gates;
    cg_operand weights;
    cg_operand folded;
    cg_split_format split_format;
    uint64_t expert_dims[];
};

typedef struct shape {
    cgrt_fusion_desc desc;
    uint64_t depth;
    // 0 where packed.
    uint64_t input_stride;
    uint64_t weight_stride;
} shape;

static const cgrt_fusion_desc defaults = {.input_expert_stride = CGRT_AUTO,
                                          .weight_expert_stride = CGRT_AUTO,
                                          .input_ld = CGRT_AUTO,
                                          .gate_ld = CGRT_AUTO,
                                          .weight_ld = CGRT_AUTO,
                                          .output_ld = CGRT_AUTO};
static const cg_layout layout = {"cgrt_fusion_desc", sizeof defaults, &defaults};

void cgrt_fusion_desc_init(cgrt_fusion_desc *desc, uint64_t size)
{
    cg_sized_init(&layout, desc, size);
}

static cgrt_error *read_stride(const char *name, uint64_t given, uint64_t widest, uint64_t *stride)
{
    *stride = given == CGRT_AUTO ? 0 : given;
    if (given != CGRT_AUTO && (given < widest || given > UINT32_MAX))
        return cg_invalid("%s is %" PRIu64 "; it must be at least the widest expert's %" PRIu64
                          ", and below 2^32",
                          name, given, widest);
    return NULL;
}

static cgrt_error *read_shape(const cgrt_fusion_desc *theirs, const cgrt_fusion *handle, shape *s)
{
    const cgrt_fusion_desc *desc = &s->desc;
    CG_TRY(cg_sized_read(&layout, theirs, &s->desc));
    CG_TRY(cg_check_f32(desc->dtype, desc->flags));
    CG_TRY(cg_check_dim("expert_count", desc->expert_count));
    CG_TRY(cg_check_dim("output_dim", desc->output_dim));
    if (!desc->expert_dims)
        return cg_invalid("expert_dims is NULL");
    uint64_t widest = 0;
    s->depth = 0;
    for (uint64_t m = 0; m < desc->expert_count; m++) {
        widest = cg_max(widest, desc->expert_dims[m]);
        s->depth += desc->expert_dims[m];
    }
    CG_TRY(cg_check_dim("the largest of expert_dims", widest));
    CG_TRY(cg_check_dim("the sum of expert_dims", s->depth));
    if (handle &&
        (desc->expert_count != handle->gates.rows || desc->output_dim != handle->folded.rows ||
         memcmp(desc->expert_dims, handle->expert_dims, desc->expert_count * sizeof(uint64_t)) !=
             0))
        return cg_invalid("desc differs from the handle, which has %" PRIu64 " experts of %" PRIu64
                          " values in all, and %" PRIu64 " outputs",
                          handle->gates.rows, handle->weights.rows, handle->folded.rows);
    CG_TRY(read_stride("input_expert_stride", desc->input_expert_stride, widest, &s->input_stride));
    return read_stride("weight_expert_stride", desc->weight_expert_stride, widest,
                       &s->weight_stride);
}

// Up to the last value that is read.
static uint64_t padded_length(const shape *s, uint64_t stride)
{
    uint64_t last = s->desc.expert_count - 1;
    return stride ? last * stride + s->desc.expert_dims[last] : s->depth;
}

// A handle leaves out one pair or the other.
enum { INPUT, OUTPUT, GATES, WEIGHTS, ARRAYS };

static void describe(const shape *s, const void *input, const void *gates, const void *weights,
                     void *output, cg_array *arrays)
{
    const cgrt_fusion_desc *desc = &s->desc;
    uint64_t input_ld = desc->input_ld == CGRT_AUTO && s->input_stride
                            ? desc->expert_count * s->input_stride
                            : desc->input_ld;
    arrays[INPUT] = (cg_array){.name = "input",
                               .data = input,
                               .rows = desc->batch,
                               .columns = padded_length(s, s->input_stride),
                               .ld = input_ld};
    arrays[OUTPUT] = (cg_array){.name = "output",
                                .data = output,
                                .rows = desc->batch,
                                .columns = desc->output_dim,
                                .ld = desc->output_ld,
                                .written = true};
    arrays[GATES] = (cg_array){.name = "gates",
                               .data = gates,
                               .rows = desc->expert_count,
                               .columns = desc->output_dim,
                               .ld = desc->gate_ld};
    arrays[WEIGHTS] = (cg_array){.name = "weights",
                                 .data = weights,
                                 .rows = padded_length(s, s->weight_stride),
                                 .columns = desc->output_dim,
                                 .ld = desc->weight_ld};
}

// Steps a zeroed run through the experts, passing over runs that hold no values.
static bool next_run(const shape *s, cg_expert_run *run)
{
    do {
        run->starts[0] = run->starts[run->count];
        run->first += run->count;
        run->count = (uint32_t)cg_min(s->desc.expert_count - run->first, CG_RUN_EXPERTS);
        for (uint32_t i = 0; i < run->count; i++)
            run->starts[i + 1] = run->starts[i] + (uint32_t)s->desc.expert_dims[run->first + i];
    } while (run->count && run->starts[run->count] == run->starts[0]);
    return run->count > 0;
}

// The outputs that one block of folded rows, or of shares, holds.
static uint64_t output_slab(const shape *s)
{
    return cg_min(cg_rows_per_block(cg_max(s->depth, s->desc.expert_count)), s->desc.output_dim);
}

// Finds the shares of the slab of outputs from `first` on, in scratch memory, and describes its
// fold.
static cgrt_error *gate_slab(cg_kernel_call *call, const shape *s, cg_operand gates,
                             cg_operand weights, uint64_t first, cg_fold *fold)
{
    uint64_t outputs = cg_min(s->desc.output_dim - first, output_slab(s));
    float *shares = NULL;
    gates.data += first;
    CG_TRY(cg_scratch_floats(call, gates.rows * outputs, &shares));
    *fold = (cg_fold){.shares = shares,
                      .weights = weights.data + first,
                      .weight_ld = weights.ld,
                      .expert_stride = s->weight_stride,
                      .outputs = outputs,
                      .folded_ld = cg_stored_ld(s->depth)};
    return call->ops->kernel.gate(call->queue, &(cg_gate){gates, outputs, shares});
}

static cgrt_error *fold_slab(cg_kernel_call *call, const shape *s, cg_operand gates,
                             cg_operand weights, uint64_t first, float *folded)
{
    unsigned kept = call->taken_count;
    cg_fold fold;
    CG_TRY(gate_slab(call, s, gates, weights, first, &fold));
    fold.folded = folded;
    while (next_run(s, &fold.run))
        CG_TRY(call->ops->kernel.fold(call->queue, &fold));
    return cg_scratch_release(call, kept, NULL);
}

// With `fold`, the folded rows are only counted.
static cgrt_error *multiply(cg_kernel_call *call, const shape *s, const cg_array *arrays,
                            cg_operand folded, const cg_fold *fold, uint64_t first_output)
{
    cg_operand input = cg_array_operand(&arrays[INPUT]);
    uint64_t slab = cg_min(cg_rows_per_block(s->depth), input.rows);
    unsigned kept = call->taken_count;
    cg_gather gather = {.expert_stride = s->input_stride, .packed_ld = cg_stored_ld(s->depth)};
    if (s->input_stride)
        CG_TRY(cg_scratch_floats(call, slab * gather.packed_ld, &gather.packed));
    for (uint64_t first = 0; first < input.rows; first += slab) {
        cg_product job = {.left = cg_operand_rows(input, first, slab),
                          .right = folded,
                          .depth = s->depth,
                          .out = (float *)cg_array_output(&arrays[OUTPUT]) +
                                 first * arrays[OUTPUT].ld + first_output,
                          .out_ld = arrays[OUTPUT].ld};
        if (s->input_stride) {
            gather.padded = job.left;
            for (gather.run = (cg_expert_run){0}; next_run(s, &gather.run);)
                CG_TRY(call->ops->kernel.gather(call->queue, &gather));
            job.left.data = gather.packed;
            job.left.ld = gather.packed_ld;
        }
        unsigned with_input = call->taken_count;
        CG_TRY(cg_scratch_release(
            call, with_input,
            fold ? call->ops->kernel.fuse(call->queue, fold, &job, &call->scratch)
                 : cg_run_product(call, &job)));
    }
    return cg_scratch_release(call, kept, NULL);
}

static cgrt_error *multiply_unfolded(cg_kernel_call *call, const shape *s, const cg_array *arrays)
{
    for (uint64_t first = 0; first < s->desc.output_dim; first += output_slab(s)) {
        cg_fold fold;
        CG_TRY(gate_slab(call, s, cg_array_operand(&arrays[GATES]),
                         cg_array_operand(&arrays[WEIGHTS]), first, &fold));
        next_run(s, &fold.run);
        CG_TRY(cg_scratch_release(
            call, 0, multiply(call, s, arrays, (cg_operand){.rows = fold.outputs}, &fold, first)));
    }
    return NULL;
}

enum { UNFOLDED_BATCH = 48, UNFOLDED_TERMS = 1 << 28 };

// On a GPU, folding pays once the tensor cores are needed. A forced path gets its own product.
static bool is_worth_folding(const cg_kernel_call *call, const shape *s)
{
    if (s->desc.expert_count > CG_RUN_EXPERTS)
        return true;
    if (call->path == CGRT_KERNEL_PATH_CPU)
        return false;
    const uint64_t small = UNFOLDED_TERMS / (s->depth * s->desc.output_dim);
    return call->is_forced || s->desc.batch > cg_max(UNFOLDED_BATCH, small);
}

static cgrt_error *fold_and_multiply(cg_kernel_call *call, const shape *s, const cg_array *arrays)
{
    if (!is_worth_folding(call, s))
        return multiply_unfolded(call, s, arrays);
    uint64_t slab = output_slab(s);
    uint64_t ld = cg_stored_ld(s->depth);
    float *folded = NULL;
    CG_TRY(cg_scratch_floats(call, slab * ld, &folded));
    for (uint64_t first = 0; first < s->desc.output_dim; first += slab) {
        CG_TRY(fold_slab(call, s, cg_array_operand(&arrays[GATES]),
                         cg_array_operand(&arrays[WEIGHTS]), first, folded));
        CG_TRY(multiply(call, s, arrays,
                        (cg_operand){.data = folded,
                                     .rows = cg_min(s->desc.output_dim - first, slab),
                                     .ld = ld},
                        NULL, first));
    }
    return NULL;
}

// With a handle, `gates` and `weights` are not used.
static cgrt_error *fuse(cgrt_fusion *handle, cgrt_stream *stream, const cgrt_fusion_desc *desc,
                        const void *input, const void *gates, const void *weights, void *output)
{
    shape s;
    cg_array arrays[ARRAYS];
    CG_TRY(read_shape(desc, handle, &s));
    if (!s.desc.batch)
        return NULL;
    describe(&s, input, gates, weights, output, arrays);
    CG_TRY(cg_check_arrays(stream, arrays, handle ? GATES : ARRAYS));
    if (handle)
        CG_TRY(cg_prepared_use(&handle->prepared, stream));
    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, s.desc.batch);
    return cg_kernel_call_finish(
        &call, error ? error
                     : (handle ? multiply(&call, &s, arrays, handle->folded, NULL, 0)
                               : fold_and_multiply(&call, &s, arrays)));
}

cgrt_error *cgrt_fusion_compute(cgrt_stream *stream, const cgrt_fusion_desc *desc,
                                const void *input, const void *gates, const void *weights,
                                void *output)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context, fuse(NULL, stream, desc, input, gates, weights, output));
}

cgrt_error *cgrt_fusion_run(cgrt_fusion *fusion, cgrt_stream *stream, const cgrt_fusion_desc *desc,
                            const void *input, void *output)
{
    CG_REQUIRE(fusion);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context, fuse(fusion, stream, desc, input, NULL, NULL, output));
}

static float *writable(const void *stored)
{
    return cg_pointer(cg_address(stored));
}

static cgrt_error *store_weights(cgrt_fusion *handle, cgrt_stream *stream, const shape *s,
                                 cg_array part)
{
    const float *weights = part.data;
    float *destination = writable(handle->weights.data);
    for (uint64_t m = 0; m < (s->weight_stride ? s->desc.expert_count : 1); m++) {
        cg_operand stored;
        part.data = weights + m * s->weight_stride * part.ld;
        part.rows = s->weight_stride ? s->desc.expert_dims[m] : s->depth;
        CG_TRY(cg_store_rows(stream, &part, destination, &stored));
        destination += part.rows * stored.ld;
    }
    return NULL;
}

static cgrt_error *refold(cgrt_fusion *handle, cg_kernel_call *call, shape s,
                          const cg_array *arrays)
{
    cgrt_stream *stream = call->stream;
    cg_operand stored;
    if (arrays[GATES].data)
        CG_TRY(cg_store_rows(stream, &arrays[GATES], writable(handle->gates.data), &stored));
    if (arrays[WEIGHTS].data)
        CG_TRY(store_weights(handle, stream, &s, arrays[WEIGHTS]));
    s.weight_stride = 0;
    const cg_operand *folded = &handle->folded;
    CG_TRY(cg_kernel_call_fork(call));
    for (uint64_t first = 0; first < folded->rows; first += output_slab(&s))
        CG_TRY(cg_scratch_release(call, 0,
                                  fold_slab(call, &s, handle->gates, handle->weights, first,
                                            writable(folded->data) + first * folded->ld)));
    return folded->split ? call->ops->kernel.prepare(
                               call->queue, &(cg_prepare){.source = *folded,
                                                          .depth = s.depth,
                                                          .split = writable(folded->split),
                                                          .split_format = handle->split_format})
                         : NULL;
}

static cgrt_error *run_refold(cgrt_fusion *handle, cgrt_stream *stream, const shape *s,
                              const cg_array *arrays)
{
    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, 1);
    return cg_kernel_call_finish(&call, error ? error : refold(handle, &call, *s, arrays));
}

static cgrt_error *create(cgrt_stream *stream, const cgrt_fusion_desc *desc, const void *gates,
                          const void *weights, cgrt_fusion **fusion)
{
    shape s;
    cg_array arrays[ARRAYS];
    CG_TRY(read_shape(desc, NULL, &s));
    describe(&s, NULL, gates, weights, NULL, arrays);
    CG_TRY(cg_check_arrays(stream, arrays + GATES, ARRAYS - GATES));
    uint64_t experts = s.desc.expert_count;
    uint64_t outputs = s.desc.output_dim;
    cg_split_plan split =
        cg_ops(stream->context)
            ->kernel.plan_split(cg_kernel_call_on(stream, UINT64_MAX).path, outputs, s.depth);
    uint64_t bytes = 0;
    cg_place(&bytes, experts * cg_stored_ld(outputs) * sizeof(float));
    uint64_t weights_at = cg_place(&bytes, s.depth * cg_stored_ld(outputs) * sizeof(float));
    uint64_t folded_at = cg_place(&bytes, outputs * cg_stored_ld(s.depth) * sizeof(float));
    uint64_t split_at = cg_place(&bytes, split.bytes);
    void *made = NULL;
    CG_TRY(
        cg_prepared_create(stream, sizeof(cgrt_fusion) + experts * sizeof(uint64_t), bytes, &made));
    cgrt_fusion *handle = made;
    char *memory = handle->prepared.memory;
    memcpy(handle->expert_dims, s.desc.expert_dims, experts * sizeof(uint64_t));
    handle->split_format = split.format;
    handle->gates =
        (cg_operand){.data = (float *)memory, .rows = experts, .ld = cg_stored_ld(outputs)};
    handle->weights = (cg_operand){
        .data = (float *)(memory + weights_at), .rows = s.depth, .ld = cg_stored_ld(outputs)};
    handle->folded = (cg_operand){.data = (float *)(memory + folded_at),
                                  .rows = outputs,
                                  .ld = cg_stored_ld(s.depth),
                                  .split = split.bytes ? memory + split_at : NULL};
    CG_TRY(cg_prepared_finish(made, stream, run_refold(handle, stream, &s, arrays)));
    *fusion = handle;
    return NULL;
}

cgrt_error *cgrt_fusion_create(cgrt_stream *stream, const cgrt_fusion_desc *desc, const void *gates,
                               const void *weights, cgrt_fusion **fusion)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_REQUIRE(fusion);
    CG_RETURN_CALL(stream->context, create(stream, desc, gates, weights, fusion));
}

static cgrt_error *update(cgrt_fusion *handle, cgrt_stream *stream, const cgrt_fusion_desc *desc,
                          const void *gates, const void *weights)
{
    shape s;
    cg_array arrays[ARRAYS];
    CG_TRY(read_shape(desc, handle, &s));
    describe(&s, NULL, gates, weights, NULL, arrays);
    arrays[GATES].optional = arrays[WEIGHTS].optional = true;
    CG_TRY(cg_check_arrays(stream, arrays + GATES, ARRAYS - GATES));
    CG_TRY(cg_prepared_use(&handle->prepared, stream));
    return run_refold(handle, stream, &s, arrays);
}

cgrt_error *cgrt_fusion_update(cgrt_fusion *fusion, cgrt_stream *stream,
                               const cgrt_fusion_desc *desc, const void *gates, const void *weights)
{
    CG_REQUIRE(fusion);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context, update(fusion, stream, desc, gates, weights));
}

void cgrt_fusion_destroy(cgrt_fusion *fusion)
{
    cg_prepared_destroy((cg_prepared *)fusion);
}
