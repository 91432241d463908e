// cgrt similarity, cgrt hopfield and cgrt fuse. Every input is read before any result is written,
// and results are computed a batch at a time, so they need not fit in memory.
#include "cli/cli.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

void command_similarity(const arguments *given)
{
    cgrt_similarity_desc desc;
    cgrt_similarity_desc_init(&desc, sizeof desc);
    desc.epsilon = option_number(given, OPTION_EPSILON, 0);
    input queries = input_open(given, given->files[0]);
    input corpus = input_open(given, given->files[1]);
    input_require_columns(&queries, &corpus);
    uint64_t rows = queries.file.rows;
    desc.corpus_count = corpus.file.rows;
    desc.dim = corpus.file.columns;

    session work = session_open(given, CGRT_DEVICE_AUTO);
    const float *query_values = input_upload(&queries, &work);
    const float *corpus_values = input_upload(&corpus, &work);
    float *scores = session_floats(&work, batch_rows(rows, desc.corpus_count) * desc.corpus_count);
    output out = matrix_open(given->options[OPTION_OUTPUT], rows, desc.corpus_count);
    for (uint64_t first = 0; first < rows; first += desc.query_count) {
        desc.query_count = batch_rows(rows - first, desc.corpus_count);
        check(cgrt_similarity_compute(work.stream, &desc, query_values + first * desc.dim, NULL,
                                      corpus_values, NULL, scores));
        matrix_append(&out, &work, scores, desc.query_count, desc.corpus_count);
    }
    output_commit(&out);
    session_close(&work);
}

void command_hopfield(const arguments *given)
{
    const char *output_path = given->options[OPTION_OUTPUT];
    const char *attention_path = given->options[OPTION_ATTENTION];
    if (attention_path && is_same_output(output_path ? output_path : "-", attention_path))
        fail_usage("-o and --attention both name %s", attention_path);
    cgrt_hopfield_desc desc;
    cgrt_hopfield_desc_init(&desc, sizeof desc);
    desc.beta = option_number(given, OPTION_BETA, 1);
    desc.steps = option_count(given, OPTION_STEPS, CGRT_HOPFIELD_MAX_STEPS, 1);
    input patterns = input_open(given, given->files[0]);
    input queries = input_open(given, given->files[1]);
    input_require_columns(&queries, &patterns);
    if (!patterns.file.rows)
        fail("%s has no rows; there must be a pattern to retrieve", patterns.name);
    uint64_t rows = queries.file.rows;
    desc.pattern_count = patterns.file.rows;
    desc.dim = patterns.file.columns;
    uint64_t width = desc.dim + (attention_path ? desc.pattern_count : 0);

    session work = session_open(given, CGRT_DEVICE_AUTO);
    const float *pattern_values = input_upload(&patterns, &work);
    const float *query_values = input_upload(&queries, &work);
    float *states = session_floats(&work, batch_rows(rows, width) * desc.dim);
    float *attention =
        attention_path ? session_floats(&work, batch_rows(rows, width) * desc.pattern_count) : NULL;
    output attention_out =
        attention_path ? matrix_open(attention_path, rows, desc.pattern_count) : output_open(NULL);
    output out = matrix_open(output_path, rows, desc.dim);
    for (uint64_t first = 0; first < rows; first += desc.query_count) {
        desc.query_count = batch_rows(rows - first, width);
        check(cgrt_hopfield_compute(work.stream, &desc, query_values + first * desc.dim,
                                    pattern_values, states, attention, NULL));
        if (attention)
            matrix_append(&attention_out, &work, attention, desc.query_count, desc.pattern_count);
        matrix_append(&out, &work, states, desc.query_count, desc.dim);
    }
    output_commit(&attention_out);
    output_commit(&out);
    session_close(&work);
}

static uint64_t *parse_dims(const char *text, uint64_t *count, uint64_t *sum)
{
    uint64_t *dims = allocate(strlen(text), sizeof *dims);
    for (const char *at = text;; at++) {
        char *end = NULL;
        at += strspn(at, " ");
        uint64_t dim = strtoull(at, &end, 10);
        end += strspn(end, " ");
        if (!isdigit((unsigned char)*at) || (*end && *end != ',') || dim > CGRT_MAX_DIM)
            fail_usage("--dims is \"%s\"; use sizes up to %d with commas between, such as 1024,512",
                       text, CGRT_MAX_DIM);
        dims[(*count)++] = dim;
        *sum += dim;
        if (!*end)
            return dims;
        at = end;
    }
}

void command_fuse(const arguments *given)
{
    cgrt_fusion_desc desc;
    cgrt_fusion_desc_init(&desc, sizeof desc);
    uint64_t depth = 0;
    uint64_t *dims = parse_dims(given->options[OPTION_DIMS], &desc.expert_count, &depth);
    input source = input_open(given, given->files[0]);
    input gates = input_open(given, given->options[OPTION_GATES]);
    input weights = input_open(given, given->options[OPTION_WEIGHTS]);
    if (source.file.columns != depth)
        fail("%s has %" PRIu64 " columns but --dims adds up to %" PRIu64, source.name,
             source.file.columns, depth);
    if (weights.file.rows != depth)
        fail("%s has %" PRIu64 " rows but --dims adds up to %" PRIu64, weights.name,
             weights.file.rows, depth);
    if (gates.file.rows != desc.expert_count)
        fail("%s has %" PRIu64 " rows but --dims lists %" PRIu64 " experts", gates.name,
             gates.file.rows, desc.expert_count);
    input_require_columns(&gates, &weights);
    uint64_t rows = source.file.rows;
    desc.expert_dims = dims;
    desc.output_dim = weights.file.columns;

    session work = session_open(given, CGRT_DEVICE_AUTO);
    const float *input_values = input_upload(&source, &work);
    const float *gate_values = input_upload(&gates, &work);
    const float *weight_values = input_upload(&weights, &work);
    float *fused = session_floats(&work, batch_rows(rows, desc.output_dim) * desc.output_dim);
    output out = matrix_open(given->options[OPTION_OUTPUT], rows, desc.output_dim);
    for (uint64_t first = 0; first < rows; first += desc.batch) {
        desc.batch = batch_rows(rows - first, desc.output_dim);
        check(cgrt_fusion_compute(work.stream, &desc, input_values + first * depth, gate_values,
                                  weight_values, fused));
        matrix_append(&out, &work, fused, desc.batch, desc.output_dim);
    }
    output_commit(&out);
    session_close(&work);
    free(dims);
}
