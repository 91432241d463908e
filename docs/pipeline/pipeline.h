// Batches of expert embeddings flow through all eight role streams, two batches at a time:
//
//     upload -> fuse -+-> search -> softmax of the scores -+-> download
//                     +-> Hopfield -> cosines, by a graph -+
//
// while the General stream clears each slot's results for its next batch.
#ifndef PIPELINE_H
#define PIPELINE_H

#include <cgrt/cgrt.h>

enum { PIPELINE_K = 10, PIPELINE_PROBES = 16, PIPELINE_BETA = 8 };

// Host memory, read only while the pipeline is made.
typedef struct pipeline_model {
    uint64_t batch;
    uint64_t expert_count;
    const uint64_t *expert_dims;
    uint64_t dim;
    const float *gates;
    const float *weights;
    // All are searched, with their row numbers as ids; the first ones are the Hopfield patterns.
    const float *memories;
    uint64_t memory_count;
    uint64_t pattern_count;
} pipeline_model;

// A row's results, with its recalled state's cosines against the first memories.
typedef struct pipeline_results {
    uint64_t *ids;
    float *relevance;
    float *cosines;
} pipeline_results;

typedef struct pipeline pipeline;

// Sets `made` even if it fails, for pipeline_destroy.
cgrt_error *pipeline_create(cgrt_context *context, const pipeline_model *model, pipeline **made);

// With pinned arrays, nothing waits until every batch is queued.
cgrt_error *pipeline_run(pipeline *p, const float *inputs, uint64_t batches,
                         const pipeline_results *results);

void pipeline_destroy(pipeline *p);

#endif
