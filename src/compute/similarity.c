#include "compute/prepared.h"
#include "core/sized.h"

#include <cgrt/similarity.h>
#include <float.h>
#include <math.h>

struct cgrt_similarity {
    cg_prepared prepared;
    cg_operand corpus;
    uint64_t dim;
};

static const cgrt_similarity_desc defaults = {
    .query_ld = CGRT_AUTO, .corpus_ld = CGRT_AUTO, .score_ld = CGRT_AUTO};
static const cg_layout layout = {"cgrt_similarity_desc", sizeof defaults, &defaults};

void cgrt_similarity_desc_init(cgrt_similarity_desc *desc, uint64_t size)
{
    cg_sized_init(&layout, desc, size);
}

static cgrt_error *read_desc(const cgrt_similarity_desc *theirs, cgrt_similarity_desc *desc)
{
    CG_TRY(cg_sized_read(&layout, theirs, desc));
    CG_TRY(cg_check_f32(desc->dtype, desc->flags));
    if (!(desc->epsilon >= 0 && desc->epsilon <= FLT_MAX))
        return cg_invalid("epsilon is %g; it must be finite and not negative", desc->epsilon);
    return cg_check_dim("dim", desc->dim);
}

// The corpus comes last, so that a handle can leave it out.
enum { QUERIES, QUERY_NORMS, SCORES, CORPUS, CORPUS_NORMS, ARRAYS };

static void describe_corpus(const cgrt_similarity_desc *desc, const void *corpus,
                            const float *norms, cg_array *arrays)
{
    arrays[CORPUS] = (cg_array){.name = "corpus",
                                .data = corpus,
                                .rows = desc->corpus_count,
                                .columns = desc->dim,
                                .ld = desc->corpus_ld};
    arrays[CORPUS_NORMS] = (cg_array){.name = "corpus_norms",
                                      .data = norms,
                                      .rows = desc->corpus_count,
                                      .columns = 1,
                                      .ld = 1,
                                      .optional = true};
}

// With a handle, `corpus` and its norms are not used.
static cgrt_error *score(cgrt_similarity *handle, cgrt_stream *stream,
                         const cgrt_similarity_desc *theirs, const void *queries,
                         const float *query_norms, const void *corpus, const float *corpus_norms,
                         void *scores)
{
    cgrt_similarity_desc desc;
    CG_TRY(read_desc(theirs, &desc));
    if (handle && (desc.corpus_count != handle->corpus.rows || desc.dim != handle->dim))
        return cg_invalid("desc gives a corpus of %" PRIu64 " x %" PRIu64
                          ", but the handle's is %" PRIu64 " x %" PRIu64,
                          desc.corpus_count, desc.dim, handle->corpus.rows, handle->dim);
    if (!desc.query_count || !desc.corpus_count)
        return NULL;
    cg_array arrays[ARRAYS] = {
        [QUERIES] = {.name = "queries",
                     .data = queries,
                     .rows = desc.query_count,
                     .columns = desc.dim,
                     .ld = desc.query_ld},
        [QUERY_NORMS] = {.name = "query_norms",
                         .data = query_norms,
                         .rows = desc.query_count,
                         .columns = 1,
                         .ld = 1,
                         .optional = true},
        [SCORES] = {.name = "scores",
                    .data = scores,
                    .rows = desc.query_count,
                    .columns = desc.corpus_count,
                    .ld = desc.score_ld,
                    .written = true},
    };
    describe_corpus(&desc, corpus, corpus_norms, arrays);
    CG_TRY(cg_check_arrays(stream, arrays, handle ? CORPUS : ARRAYS));
    cg_product job = {.left = cg_array_operand(&arrays[QUERIES]),
                      .right = cg_array_operand(&arrays[CORPUS]),
                      .depth = desc.dim,
                      .out = cg_array_output(&arrays[SCORES]),
                      .out_ld = arrays[SCORES].ld,
                      .sqrt_epsilon = (float)sqrt(desc.epsilon),
                      .kind = CG_COSINES};
    job.left.norms = arrays[QUERY_NORMS].data;
    job.right.norms = arrays[CORPUS_NORMS].data;
    if (handle) {
        CG_TRY(cg_prepared_use(&handle->prepared, stream));
        job.right = handle->corpus;
    }
    cg_kernel_call call;
    cgrt_error *error = cg_kernel_call_start(&call, stream, desc.query_count);
    return cg_kernel_call_finish(&call, error ? error : cg_run_product(&call, &job));
}

cgrt_error *cgrt_similarity_compute(cgrt_stream *stream, const cgrt_similarity_desc *desc,
                                    const void *queries, const float *query_norms,
                                    const void *corpus, const float *corpus_norms, void *scores)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context,
                   score(NULL, stream, desc, queries, query_norms, corpus, corpus_norms, scores));
}

cgrt_error *cgrt_similarity_run(cgrt_similarity *similarity, cgrt_stream *stream,
                                const cgrt_similarity_desc *desc, const void *queries,
                                const float *query_norms, void *scores)
{
    CG_REQUIRE(similarity);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(stream->context,
                   score(similarity, stream, desc, queries, query_norms, NULL, NULL, scores));
}

static cgrt_error *store_corpus(cgrt_similarity *handle, cgrt_stream *stream,
                                const cg_array *arrays, cg_row_scale *scales, float *norms)
{
    const cg_backend_ops *ops = cg_ops(stream->context);
    cg_operand *corpus = &handle->corpus;
    CG_TRY(cg_store_rows(stream, &arrays[CORPUS], handle->prepared.memory, corpus));
    if (arrays[CORPUS_NORMS].data && corpus->rows) {
        CG_TRY(ops->memory.copy(stream->queue, norms, arrays[CORPUS_NORMS].data,
                                corpus->rows * sizeof(float)));
        corpus->norms = norms;
    }
    for (uint64_t first = 0; first < corpus->rows; first += CG_MAX_RIGHT_ROWS)
        CG_TRY(ops->kernel.prepare(
            stream->queue,
            &(cg_prepare){.source = cg_operand_rows(*corpus, first, CG_MAX_RIGHT_ROWS),
                          .depth = handle->dim,
                          .scales = scales + first}));
    corpus->scales = scales;
    return NULL;
}

static cgrt_error *create(cgrt_stream *stream, const cgrt_similarity_desc *theirs,
                          const void *corpus, const float *corpus_norms,
                          cgrt_similarity **similarity)
{
    cgrt_similarity_desc desc;
    cg_array arrays[ARRAYS];
    CG_TRY(read_desc(theirs, &desc));
    describe_corpus(&desc, corpus, corpus_norms, arrays);
    CG_TRY(cg_check_arrays(stream, arrays + CORPUS, ARRAYS - CORPUS));
    uint64_t bytes = 0;
    cg_place(&bytes, desc.corpus_count * cg_stored_ld(desc.dim) * sizeof(float));
    uint64_t scales = cg_place(&bytes, desc.corpus_count * sizeof(cg_row_scale));
    uint64_t norms = cg_place(&bytes, corpus_norms ? desc.corpus_count * sizeof(float) : 0);
    void *made = NULL;
    CG_TRY(cg_prepared_create(stream, sizeof(cgrt_similarity), bytes, &made));
    cgrt_similarity *handle = made;
    char *memory = handle->prepared.memory;
    handle->dim = desc.dim;
    CG_TRY(
        cg_prepared_finish(made, stream,
                           store_corpus(handle, stream, arrays, (cg_row_scale *)(memory + scales),
                                        (float *)(memory + norms))));
    *similarity = handle;
    return NULL;
}

cgrt_error *cgrt_similarity_create(cgrt_stream *stream, const cgrt_similarity_desc *desc,
                                   const void *corpus, const float *corpus_norms,
                                   cgrt_similarity **similarity)
{
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_REQUIRE(similarity);
    CG_RETURN_CALL(stream->context, create(stream, desc, corpus, corpus_norms, similarity));
}

void cgrt_similarity_destroy(cgrt_similarity *similarity)
{
    cg_prepared_destroy((cg_prepared *)similarity);
}
