#include "pipeline.h"

#include <stdlib.h>

enum { SLOTS = 2, MOST_BLOCKS = 32, CUDA_OUT_OF_MEMORY = 2 };

typedef struct slot {
    void *input, *fused, *recalled, *ids, *relevance, *cosines;
    cgrt_graph *compare;
    cgrt_event *consumed, *downloaded;
} slot;

struct pipeline {
    cgrt_stream *streams[CGRT_ROLE_COUNT];
    cgrt_pool *pool;
    void *blocks[MOST_BLOCKS];
    unsigned block_count;
    uint64_t batch;
    uint64_t input_dim;
    cgrt_fusion_desc fuse;
    cgrt_search_desc search;
    cgrt_softmax_desc softmax;
    cgrt_hopfield_desc recall;
    cgrt_fusion *fusion;
    cgrt_index *index;
    void *patterns;
    slot slots[SLOTS];
    uint64_t expert_dims[];
};

#define STREAM(role) p->streams[CGRT_ROLE_##role]

static cgrt_error *floats(pipeline *p, uint64_t count, const float *values, void **block)
{
    CGRT_CHECK(cgrt_pool_alloc(p->pool, NULL, count * sizeof(float), block));
    p->blocks[p->block_count++] = *block;
    return values ? cgrt_memory_copy(STREAM(GENERAL), *block, values, count * sizeof(float)) : NULL;
}

static void describe(pipeline *p, const pipeline_model *model)
{
    for (uint64_t m = 0; m < model->expert_count; m++)
        p->input_dim += p->expert_dims[m] = model->expert_dims[m];
    cgrt_fusion_desc_init(&p->fuse, sizeof p->fuse);
    cgrt_search_desc_init(&p->search, sizeof p->search);
    cgrt_softmax_desc_init(&p->softmax, sizeof p->softmax);
    cgrt_hopfield_desc_init(&p->recall, sizeof p->recall);
    p->batch = p->fuse.batch = p->search.query_count = p->softmax.rows = p->recall.query_count =
        model->batch;
    p->fuse.expert_count = model->expert_count;
    p->fuse.expert_dims = p->expert_dims;
    p->fuse.output_dim = p->recall.dim = model->dim;
    p->search.k = p->softmax.columns = PIPELINE_K;
    p->recall.pattern_count = model->pattern_count;
    p->recall.beta = PIPELINE_BETA;
}

static cgrt_error *load_model(pipeline *p, cgrt_context *context, const pipeline_model *model)
{
    void *gates = NULL;
    void *weights = NULL;
    CGRT_CHECK(floats(p, model->expert_count * model->dim, model->gates, &gates));
    CGRT_CHECK(floats(p, p->input_dim * model->dim, model->weights, &weights));
    CGRT_CHECK(floats(p, model->pattern_count * model->dim, model->memories, &p->patterns));
    CGRT_CHECK(cgrt_fusion_create(STREAM(EMBEDDING), &p->fuse, gates, weights, &p->fusion));
    cgrt_index_config config;
    cgrt_index_config_init(&config, sizeof config);
    config.dim = model->dim;
    CGRT_CHECK(cgrt_index_create(context, &config, &p->index));
    uint64_t ids[4096];
    for (uint64_t first = 0, count = 0; first < model->memory_count; first += count) {
        for (count = 0; count < sizeof ids / sizeof *ids && first + count < model->memory_count;
             count++)
            ids[count] = first + count;
        CGRT_CHECK(cgrt_index_add(p->index, STREAM(GENERAL), count, ids,
                                  model->memories + first * model->dim, CGRT_AUTO));
    }
    return NULL;
}

static cgrt_error *make_slot(pipeline *p, cgrt_context *context, slot *s)
{
    CGRT_CHECK(floats(p, p->batch * p->input_dim, NULL, &s->input));
    CGRT_CHECK(floats(p, p->batch * p->recall.dim, NULL, &s->fused));
    CGRT_CHECK(floats(p, p->batch * p->recall.dim, NULL, &s->recalled));
    CGRT_CHECK(floats(p, p->batch * PIPELINE_K * 2, NULL, &s->ids));
    CGRT_CHECK(floats(p, p->batch * PIPELINE_K, NULL, &s->relevance));
    CGRT_CHECK(floats(p, p->batch * PIPELINE_PROBES, NULL, &s->cosines));
    CGRT_CHECK(cgrt_event_create(context, 0, &s->consumed));
    CGRT_CHECK(cgrt_event_create(context, 0, &s->downloaded));
    cgrt_similarity_desc compare;
    cgrt_similarity_desc_init(&compare, sizeof compare);
    compare.query_count = p->batch;
    compare.corpus_count = PIPELINE_PROBES;
    compare.dim = p->recall.dim;
    CGRT_CHECK(cgrt_graph_begin(STREAM(GRAPH)));
    CGRT_CHECK(cgrt_similarity_compute(STREAM(GRAPH), &compare, s->recalled, NULL, p->patterns,
                                       NULL, s->cosines));
    return cgrt_graph_end(STREAM(GRAPH), &s->compare);
}

cgrt_error *pipeline_create(cgrt_context *context, const pipeline_model *model, pipeline **made)
{
    pipeline *p = *made = calloc(1, sizeof *p + model->expert_count * sizeof(uint64_t));
    if (!p)
        return cgrt_error_from_cuda(CUDA_OUT_OF_MEMORY, __func__);
    describe(p, model);
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++)
        CGRT_CHECK(cgrt_stream_get(context, role, &p->streams[role]));
    CGRT_CHECK(cgrt_pool_create(context, NULL, &p->pool));
    CGRT_CHECK(load_model(p, context, model));
    for (int i = 0; i < SLOTS; i++)
        CGRT_CHECK(make_slot(p, context, &p->slots[i]));
    return NULL;
}

static cgrt_error *compute(pipeline *p, slot *s, const float *input)
{
    // The input may be replaced once it was fused, and the rest once it was downloaded.
    CGRT_CHECK(cgrt_stream_wait_event(STREAM(TRANSFER_H2D), s->consumed));
    CGRT_CHECK(cgrt_memory_copy_async(STREAM(TRANSFER_H2D), s->input, input,
                                      p->batch * p->input_dim * sizeof(float)));
    CGRT_CHECK(cgrt_stream_wait_event(STREAM(GENERAL), s->downloaded));
    CGRT_CHECK(cgrt_memory_fill_async(STREAM(GENERAL), s->cosines, 0xFF,
                                      p->batch * PIPELINE_PROBES * sizeof(float)));

    CGRT_CHECK(cgrt_stream_wait_stream(STREAM(EMBEDDING), STREAM(TRANSFER_H2D)));
    CGRT_CHECK(cgrt_stream_wait_stream(STREAM(EMBEDDING), STREAM(GENERAL)));
    CGRT_CHECK(cgrt_fusion_run(p->fusion, STREAM(EMBEDDING), &p->fuse, s->input, s->fused));
    CGRT_CHECK(cgrt_event_record(s->consumed, STREAM(EMBEDDING)));

    CGRT_CHECK(cgrt_stream_wait_event(STREAM(SIMILARITY), s->consumed));
    CGRT_CHECK(cgrt_index_search(p->index, STREAM(SIMILARITY), &p->search, s->fused, s->ids,
                                 s->relevance, NULL));
    CGRT_CHECK(cgrt_stream_wait_stream(STREAM(CUDNN), STREAM(SIMILARITY)));
    CGRT_CHECK(cgrt_softmax_compute(STREAM(CUDNN), &p->softmax, s->relevance, s->relevance));

    CGRT_CHECK(cgrt_stream_wait_event(STREAM(HOPFIELD), s->consumed));
    CGRT_CHECK(cgrt_hopfield_compute(STREAM(HOPFIELD), &p->recall, s->fused, p->patterns,
                                     s->recalled, NULL, NULL));
    CGRT_CHECK(cgrt_stream_wait_stream(STREAM(GRAPH), STREAM(HOPFIELD)));
    return cgrt_graph_launch(s->compare, STREAM(GRAPH));
}

static cgrt_error *download(pipeline *p, slot *s, uint64_t first_row,
                            const pipeline_results *results)
{
    cgrt_stream *stream = STREAM(TRANSFER_D2H);
    uint64_t hits = p->batch * PIPELINE_K;
    CGRT_CHECK(cgrt_stream_wait_stream(stream, STREAM(CUDNN)));
    CGRT_CHECK(cgrt_stream_wait_stream(stream, STREAM(GRAPH)));
    CGRT_CHECK(cgrt_memory_copy_async(stream, results->ids + first_row * PIPELINE_K, s->ids,
                                      hits * sizeof(uint64_t)));
    CGRT_CHECK(cgrt_memory_copy_async(stream, results->relevance + first_row * PIPELINE_K,
                                      s->relevance, hits * sizeof(float)));
    CGRT_CHECK(cgrt_memory_copy_async(stream, results->cosines + first_row * PIPELINE_PROBES,
                                      s->cosines, p->batch * PIPELINE_PROBES * sizeof(float)));
    return cgrt_event_record(s->downloaded, stream);
}

cgrt_error *pipeline_run(pipeline *p, const float *inputs, uint64_t batches,
                         const pipeline_results *results)
{
    for (uint64_t i = 0; i < batches; i++) {
        CGRT_CHECK(compute(p, &p->slots[i % SLOTS], inputs + i * p->batch * p->input_dim));
        CGRT_CHECK(download(p, &p->slots[i % SLOTS], i * p->batch, results));
    }
    return cgrt_stream_synchronize(STREAM(TRANSFER_D2H));
}

void pipeline_destroy(pipeline *p)
{
    if (!p)
        return;
    for (cgrt_role role = 0; role < CGRT_ROLE_COUNT; role++) {
        cgrt_error_destroy(cgrt_stream_synchronize(p->streams[role]));
        cgrt_stream_destroy(p->streams[role]);
    }
    for (slot *s = p->slots; s < p->slots + SLOTS; s++) {
        cgrt_graph_destroy(s->compare);
        cgrt_event_destroy(s->consumed);
        cgrt_event_destroy(s->downloaded);
    }
    while (p->block_count)
        cgrt_error_destroy(cgrt_pool_free(p->pool, NULL, p->blocks[--p->block_count]));
    cgrt_fusion_destroy(p->fusion);
    cgrt_index_destroy(p->index);
    cgrt_pool_destroy(p->pool);
    free(p);
}
