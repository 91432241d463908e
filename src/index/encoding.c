#include "index/encoding.h"

#include "index/basis.h"

#include <stdlib.h>

static cg_kernel_call call_for_product(const cg_index_work *work, uint64_t rows)
{
    cg_kernel_call call = cg_kernel_call_on(work->call.stream, rows);
    call.queue = work->call.queue;
    call.path = call.ops->kernel.choose_path(call.stream->context->backend, rows);
    return call;
}

cgrt_error *cg_multiply(cg_index_work *work, cg_operand left, cg_operand right, uint64_t depth,
                        float *out, uint64_t out_ld)
{
    cg_kernel_call call = call_for_product(work, left.rows);
    cg_product job = {CG_DOTS, left, right, depth, .out_ld = out_ld};
    job.out = out;
    return left.rows ? cg_run_product(&call, &job) : NULL;
}

// Where the tensor cores can take the basis split, the rows then need no pass of their own.
static cgrt_error *split_basis(cg_kernel_call *call, uint32_t dim, cg_operand *basis)
{
    const cg_split_plan plan = call->ops->kernel.plan_split(call->path, basis->rows, dim);
    if (!plan.bytes)
        return NULL;
    cg_prepare job = {*basis, dim, .split_format = plan.format};
    CG_TRY(call->scratch.take(&call->scratch, plan.bytes, &job.split));
    basis->split = job.split;
    return call->ops->kernel.prepare(call->queue, &job);
}

static cg_row_batch part_of(cg_row_batch batch, uint32_t first, uint64_t most)
{
    batch.count = (uint32_t)cg_min(batch.count - first, most);
    batch.slots = batch.slots ? batch.slots + first : NULL;
    batch.first_slot += first;
    if (!batch.by_slot)
        batch.rows = cg_stored_row(batch.rows, &batch.shape, first);
    return batch;
}

static cgrt_error *encode_in_slices(cg_index_work *work, const cg_encode *whole, cg_operand basis)
{
    const cg_space_shape *shape = &whole->batch.shape;
    const cg_index_ops *ops = &work->call.ops->index;
    const uint32_t products_ld = (uint32_t)cg_round_up(basis.rows, CG_ROW_ALIGNMENT);
    const uint64_t row_bytes = (shape->ld + products_ld) * sizeof(float);
    const uint64_t room = (cg_is_gpu(work->call.stream->context) ? 64 : 16) * CG_MIB;
    const uint64_t slice = cg_min(whole->batch.count, cg_round_down(room / row_bytes, 32));
    void *rests = NULL;
    CG_TRY(cg_work_buffer(work, CG_FOR_VALUES, slice * row_bytes, &rests));
    float *products = (float *)rests + slice * shape->ld;
    for (uint32_t first = 0; first < whole->batch.count; first += (uint32_t)slice) {
        const cg_encode job = {part_of(whole->batch, first, slice), whole->codes, products,
                               products_ld};
        CG_TRY(ops->centre_rows(work->call.queue, &(cg_centre_rows){job.batch, job.codes.codebook,
                                                                    rests, shape->ld, 1, NULL}));
        CG_TRY(cg_multiply(work, cg_matrix(rests, job.batch.count, shape->ld), basis, shape->dim,
                           products, products_ld));
        CG_TRY(ops->encode(work->call.queue, &job));
    }
    return NULL;
}

static cgrt_error *encode_batch(cg_index_work *work, const cg_encode *job)
{
    if (!job->codes.basis_rows)
        return work->call.ops->index.encode(work->call.queue, job);
    const uint32_t dim = job->batch.shape.dim;
    cg_operand basis = cg_basis_operand(&job->codes, dim);
    cg_kernel_call call = call_for_product(work, job->batch.count);
    cgrt_error *error = job->batch.count > basis.rows ? split_basis(&call, dim, &basis) : NULL;
    return cg_scratch_release(&call, 0, error ? error : encode_in_slices(work, job, basis));
}

cgrt_error *cg_encode_slots(const cg_space *space, cg_index_work *work,
                            const cg_slot_source *source, uint64_t first, uint64_t limit,
                            cg_codes codes)
{
    const cg_vectors vectors = cg_space_vectors(space);
    const uint64_t end = source->items;
    uint64_t batch = cg_vector_slice(work, &vectors);
    double items = (double)(end - first);
    uint32_t *slots = malloc(cg_min(end - first + 1, batch) * sizeof *slots);
    cgrt_error *error = slots ? NULL : cg_error_no_host_memory();
    while (first < end && !error) {
        uint64_t count = 0;
        for (; first < end && count < batch; first++)
            if ((slots[count] = cg_slot_from(space, source, first)) < limit)
                count++;
        cg_encode job = {.codes = codes};
        if (count && !(error = cg_vectors_batch(work, &vectors, count, slots, &job.batch)))
            error = encode_batch(work, &job);
        if (!error)
            error = cg_work_step(work, count * space->shape.row_bytes, (double)count / items);
    }
    free(slots);
    return error;
}
