// Does a job from C, for callers.py, which loads this as a library and times it.
#include <cgrt/cgrt.h>

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum operation {
    SEARCH,
    SCORE,
    RANGE,
    SUM,
    RANKS,
    MAXSIM,
    GRAPH,
    KNN,
    SIMILARITY,
    HOPFIELD,
    FUSION,
    ADD,
    UPSERT,
    REMOVE,
    SPARSE,
    GROUPS,
    EXPRESSION,
    EACH
};
enum filter { NO_FILTER, EQUAL, UNEQUAL, AMONG, EXCLUDE };

// shapes.py and job.py explain the fields. A choice is its place in shapes.py's list.
typedef struct job {
    uint64_t operation, rows, dim, queries, k, metric, storage, arrays, filter, tenants, listed,
        own;
    uint64_t spaces, depth, row_tokens, query_tokens, handle, offset, real;
    uint64_t on_gpu, width;
    double threshold, beta;
    const float *stored, *asked, *gates;
    const double *ratings;
    const uint64_t *row_tenants, *lists;
    uint64_t *ids;
    float *scores;
} job;

// Some of the job's queries, ready to be asked.
typedef struct question {
    cgrt_query_desc desc;
    cgrt_space_queries spaces[CGRT_INDEX_MAX_SPACES];
    cgrt_condition conditions[4];
} question;

typedef struct caller {
    job job;
    cgrt_index *index;
    question all;
    char names[CGRT_INDEX_MAX_SPACES][2];
    uint64_t *token_offsets, *list_offsets;
    cgrt_hits *hits;
    uint64_t writes;
    cgrt_similarity_desc similarity_desc;
    cgrt_hopfield_desc hopfield_desc;
    cgrt_fusion_desc fusion_desc;
    uint64_t expert_dims[CGRT_INDEX_MAX_SPACES];
    cgrt_similarity *similarity;
    cgrt_hopfield *hopfield;
    cgrt_fusion *fusion;
} caller;

// A program keeps its context, so these last from job to job.
static cgrt_context *contexts[2];
static cgrt_stream *streams[2];
enum { TENANT, RATING };
static const char *const ATTRIBUTES[] = {"tenant", "rating"};
static const cgrt_metric METRICS[] = {CGRT_METRIC_COSINE, CGRT_METRIC_DOT, CGRT_METRIC_L2};

static cgrt_error *connect_to(uint64_t on_gpu)
{
    if (streams[on_gpu])
        return NULL;
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = on_gpu ? CGRT_BACKEND_CUDA : CGRT_BACKEND_CPU;
    CGRT_CHECK(cgrt_context_create(&config, &contexts[on_gpu]));
    return cgrt_stream_get(contexts[on_gpu], CGRT_ROLE_SIMILARITY, &streams[on_gpu]);
}

// The numbers 0, step, ... up to count x step.
static uint64_t *multiples(uint64_t count, uint64_t step)
{
    uint64_t *numbers = malloc((count + 1) * sizeof *numbers);
    if (!numbers)
        abort();
    for (uint64_t i = 0; i <= count; i++)
        numbers[i] = i * step;
    return numbers;
}

static uint64_t attribute_count(const job *job)
{
    return job->ratings ? 2 : job->row_tenants != NULL;
}

static cgrt_error *create_index(caller *self)
{
    static const cgrt_attribute_type TYPES[] = {CGRT_ATTRIBUTE_UINT64, CGRT_ATTRIBUTE_FLOAT64};
    static const cgrt_dtype STORAGES[] = {CGRT_DTYPE_F32, CGRT_DTYPE_F16, CGRT_DTYPE_BF16};
    const job *job = &self->job;
    cgrt_space_config spaces[CGRT_INDEX_MAX_SPACES];
    for (uint64_t i = 0; i < job->spaces; i++) {
        self->names[i][0] = (char)('A' + i);
        cgrt_space_config_init(&spaces[i], sizeof *spaces);
        spaces[i].name = self->names[i];
        spaces[i].dim = job->dim;
        spaces[i].metric = METRICS[job->metric];
        spaces[i].storage = STORAGES[job->storage];
        spaces[i].flags = job->operation == MAXSIM ? CGRT_SPACE_TOKENS : 0;
    }
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = spaces;
    schema.space_count = job->spaces;
    schema.attributes = ATTRIBUTES;
    schema.attribute_types = TYPES;
    schema.attribute_count = attribute_count(job);
    return cgrt_index_create_with_schema(contexts[job->on_gpu], &schema, &self->index);
}

static cgrt_error *fill_index(caller *self)
{
    const job *job = &self->job;
    uint64_t *ids = multiples(job->rows, 1);
    uint64_t *offsets = job->operation == MAXSIM ? multiples(job->rows, job->row_tokens) : NULL;
    cgrt_space_rows spaces[CGRT_INDEX_MAX_SPACES];
    for (uint64_t i = 0; i < job->spaces; i++) {
        cgrt_space_rows_init(&spaces[i], sizeof *spaces);
        spaces[i].space = self->names[i];
        spaces[i].values = job->stored + i * job->rows * job->row_tokens * job->dim;
        spaces[i].token_offsets = offsets;
    }
    cgrt_attribute_values attributes[2];
    for (int i = TENANT; i <= RATING; i++) {
        cgrt_attribute_values_init(&attributes[i], sizeof *attributes);
        attributes[i].attribute = ATTRIBUTES[i];
        attributes[i].values = i == TENANT ? job->row_tenants : (const void *)job->ratings;
    }
    cgrt_write_desc write;
    cgrt_write_desc_init(&write, sizeof write);
    write.count = job->rows;
    write.ids = ids;
    write.spaces = spaces;
    write.space_count = job->spaces;
    write.attributes = attributes;
    write.attribute_count = attribute_count(job);
    cgrt_error *error = cgrt_index_write(self->index, streams[job->on_gpu], &write, NULL);
    free(offsets);
    free(ids);
    // The CPU would otherwise train while it is timed.
    return error || !job->real ? error : cgrt_index_optimize(self->index, streams[job->on_gpu]);
}

static cgrt_condition *add_condition(question *asked, const char *attribute,
                                     cgrt_comparison comparison, uint64_t value)
{
    cgrt_condition *added = &asked->conditions[asked->desc.condition_count++];
    cgrt_condition_init(added, sizeof *added);
    added->attribute = attribute;
    added->comparison = comparison;
    added->value = value;
    asked->desc.conditions = asked->conditions;
    return added;
}

static uint64_t bits_of(double number)
{
    uint64_t bits = 0;
    memcpy(&bits, &number, sizeof bits);
    return bits;
}

// That of rich_queries.py.
static void describe_expression(question *asked)
{
    static const uint64_t tenants[] = {0, 1};
    add_condition(asked, NULL, CGRT_OR, 2);
    cgrt_condition *member = add_condition(asked, ATTRIBUTES[TENANT], CGRT_IN, 0);
    member->values = tenants;
    member->value_count = 2;
    add_condition(asked, ATTRIBUTES[RATING], CGRT_GREATER, bits_of(0.9));
    add_condition(asked, ATTRIBUTES[RATING], CGRT_LESS, bits_of(0.1))->flags = CGRT_CONDITION_NOT;
}

static void describe_filter(const caller *self, uint64_t first, uint64_t count, question *asked)
{
    const job *job = &self->job;
    cgrt_query_desc *desc = &asked->desc;
    const bool has_several = job->own && count > 1;
    const uint64_t *list = job->lists + job->own * first * job->listed;
    const uint64_t length = (has_several ? count : 1) * job->listed;
    const uint64_t *offsets = has_several ? self->list_offsets : NULL;
    if (job->filter == AMONG) {
        desc->among_ids = list;
        desc->among_count = length;
        desc->among_offsets = offsets;
    } else if (job->filter == EXCLUDE) {
        desc->exclude_ids = list;
        desc->exclude_count = length;
        desc->exclude_offsets = offsets;
    } else if (job->filter != NO_FILTER) {
        const cgrt_comparison comparison = job->filter == EQUAL ? CGRT_EQUAL : CGRT_NOT_EQUAL;
        add_condition(asked, ATTRIBUTES[TENANT], comparison, *list)->query_values =
            has_several ? list : NULL;
    } else if (job->operation == EXPRESSION) {
        describe_expression(asked);
    }
}

static void describe(const caller *self, uint64_t first, uint64_t count, question *asked)
{
    const job *job = &self->job;
    cgrt_query_desc *desc = &asked->desc;
    cgrt_query_desc_init(desc, sizeof *desc);
    desc->k = job->k;
    describe_filter(self, first, count, asked);
    if (job->operation == GRAPH)
        return;
    for (uint64_t i = 0; i < job->spaces; i++) {
        cgrt_space_queries *space = &asked->spaces[i];
        cgrt_space_queries_init(space, sizeof *space);
        space->space = self->names[i];
        space->values = job->asked + (i * job->queries + first) * job->query_tokens * job->dim;
        space->token_offsets = job->operation == MAXSIM ? self->token_offsets : NULL;
        space->weight = 1.0 / (double)(1 + i);
    }
    desc->query_count = count;
    desc->spaces = asked->spaces;
    desc->space_count = job->spaces;
    if (job->operation == RANGE)
        desc->threshold = (float)job->threshold;
    else
        desc->flags = CGRT_QUERY_WAIT;
    if (job->operation == SCORE && job->own)
        desc->flags |= CGRT_QUERY_OWN_IDS;
    if (job->operation == EACH)
        desc->flags |= CGRT_QUERY_EACH_SPACE;
    if (job->operation == GROUPS)
        desc->group_by = ATTRIBUTES[TENANT];
    if (job->operation == RANKS) {
        desc->combination = CGRT_COMBINE_RANKS;
        desc->depth = job->depth;
    }
}

static cgrt_error *prepare_kernel(caller *self)
{
    const job *job = &self->job;
    cgrt_stream *stream = streams[job->on_gpu];
    cgrt_similarity_desc *similarity = &self->similarity_desc;
    cgrt_hopfield_desc *hopfield = &self->hopfield_desc;
    cgrt_fusion_desc *fusion = &self->fusion_desc;
    cgrt_similarity_desc_init(similarity, sizeof *similarity);
    cgrt_hopfield_desc_init(hopfield, sizeof *hopfield);
    cgrt_fusion_desc_init(fusion, sizeof *fusion);
    similarity->query_count = hopfield->query_count = fusion->batch = job->queries;
    similarity->corpus_count = hopfield->pattern_count = fusion->output_dim = job->rows;
    similarity->dim = hopfield->dim = job->dim;
    hopfield->beta = job->beta;
    for (uint64_t i = 0; i < job->spaces; i++)
        self->expert_dims[i] = job->dim;
    fusion->expert_count = job->spaces;
    fusion->expert_dims = self->expert_dims;
    if (!job->handle)
        return NULL;
    if (job->operation == SIMILARITY)
        return cgrt_similarity_create(stream, similarity, job->stored, NULL, &self->similarity);
    if (job->operation == HOPFIELD)
        return cgrt_hopfield_create(stream, hopfield, job->stored, &self->hopfield);
    return cgrt_fusion_create(stream, fusion, job->gates, job->stored, &self->fusion);
}

static cgrt_error *queue_kernel(const caller *self, cgrt_stream *stream)
{
    const job *job = &self->job;
    const float *asked = job->asked;
    float *out = job->scores;
    if (self->similarity)
        return cgrt_similarity_run(self->similarity, stream, &self->similarity_desc, asked, NULL,
                                   out);
    if (self->hopfield)
        return cgrt_hopfield_run(self->hopfield, stream, &self->hopfield_desc, asked, out, NULL,
                                 NULL);
    if (self->fusion)
        return cgrt_fusion_run(self->fusion, stream, &self->fusion_desc, asked, out);
    if (job->operation == SIMILARITY)
        return cgrt_similarity_compute(stream, &self->similarity_desc, asked, NULL, job->stored,
                                       NULL, out);
    if (job->operation == HOPFIELD)
        return cgrt_hopfield_compute(stream, &self->hopfield_desc, asked, job->stored, out, NULL,
                                     NULL);
    return cgrt_fusion_compute(stream, &self->fusion_desc, asked, job->gates, job->stored, out);
}

static cgrt_error *write_next(caller *self, cgrt_stream *stream)
{
    const job *job = &self->job;
    cgrt_space_rows rows;
    cgrt_space_rows_init(&rows, sizeof rows);
    rows.values = job->asked;
    cgrt_write_desc write;
    cgrt_write_desc_init(&write, sizeof write);
    write.count = job->queries;
    write.ids = job->lists + self->writes++ * job->queries;
    write.mode = CGRT_WRITE_REMOVE;
    if (job->operation != REMOVE) {
        write.mode = job->operation == ADD ? CGRT_WRITE_ADD : CGRT_WRITE_UPSERT;
        write.spaces = &rows;
        write.space_count = 1;
    }
    return cgrt_index_write(self->index, stream, &write, NULL);
}

static cgrt_error *search_without_index(const job *job, cgrt_stream *stream)
{
    cgrt_knn_desc desc;
    cgrt_knn_desc_init(&desc, sizeof desc);
    desc.query_count = job->queries;
    desc.row_count = job->rows;
    desc.dim = job->dim;
    desc.k = job->k;
    desc.metric = METRICS[job->metric];
    return cgrt_knn(stream, &desc, job->asked, job->stored, job->ids, job->scores);
}

static bool is_write(const job *job)
{
    return job->operation >= ADD && job->operation <= REMOVE;
}

static bool is_kernel(const job *job)
{
    return job->operation >= SIMILARITY && job->operation <= FUSION;
}

// `*made` is set even on failure, and must be closed.
cgrt_error *caller_open(const job *job, caller **made)
{
    caller *self = *made = calloc(1, sizeof *self);
    if (!self || job->spaces > CGRT_INDEX_MAX_SPACES)
        abort();
    self->job = *job;
    CGRT_CHECK(connect_to(job->on_gpu));
    if (is_kernel(job))
        return prepare_kernel(self);
    if (job->operation == KNN)
        return NULL;
    self->token_offsets = multiples(job->queries, job->query_tokens);
    self->list_offsets = multiples(job->queries, job->listed);
    CGRT_CHECK(create_index(self));
    describe(self, 0, job->queries, &self->all);
    return fill_index(self);
}

cgrt_error *caller_call(caller *self)
{
    const job *job = &self->job;
    cgrt_stream *stream = streams[job->on_gpu];
    const cgrt_query_desc *desc = &self->all.desc;
    if (is_kernel(job)) {
        CGRT_CHECK(queue_kernel(self, stream));
        return cgrt_stream_synchronize(stream);
    }
    if (is_write(job))
        return write_next(self, stream);
    cgrt_hits_destroy(self->hits);
    self->hits = NULL;
    switch (job->operation) {
    case KNN:
        return search_without_index(job, stream);
    case SCORE:
    case EACH:
        return cgrt_index_score(self->index, stream, desc, job->listed, job->lists, job->scores);
    case RANGE:
        return cgrt_index_range_query(self->index, stream, desc, &self->hits);
    case GRAPH:
        return cgrt_index_neighbour_graph(self->index, stream, desc, NULL, NULL, &self->hits);
    default:
        return cgrt_index_query(self->index, stream, desc, job->ids, job->scores, NULL);
    }
}

// Leaves the last call's hits in the job's arrays or, after writes, the number of rows in ids[0].
cgrt_error *caller_report(caller *self)
{
    const job *job = &self->job;
    if (is_write(job)) {
        cgrt_index_info info;
        cgrt_index_info_init(&info, sizeof info);
        CGRT_CHECK(cgrt_index_get_info(self->index, &info));
        job->ids[0] = info.count;
    }
    if (!self->hits)
        return NULL;
    cgrt_hits_info hits;
    cgrt_hits_info_init(&hits, sizeof hits);
    CGRT_CHECK(cgrt_hits_get_info(self->hits, &hits));
    for (uint64_t line = 0; line < hits.query_count; line++) {
        const uint64_t first = hits.limits[line];
        const uint64_t found = hits.limits[line + 1] - first;
        const uint64_t count = found < job->width ? found : job->width;
        memcpy(job->ids + line * job->width, hits.ids + first, count * sizeof *hits.ids);
        memcpy(job->scores + line * job->width, hits.scores + first, count * sizeof *hits.scores);
    }
    return NULL;
}

void caller_close(caller *self)
{
    cgrt_hits_destroy(self->hits);
    cgrt_index_destroy(self->index);
    cgrt_similarity_destroy(self->similarity);
    cgrt_hopfield_destroy(self->hopfield);
    cgrt_fusion_destroy(self->fusion);
    free(self->list_offsets);
    free(self->token_offsets);
    free(self);
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

// Asks one query alone, again and again, until the monotonic clock shows `until`. Each of the
// `room` places of `ends` that it reaches gets the time of an answer. For any thread.
cgrt_error *caller_keep_asking(const caller *self, uint64_t query, const double *until,
                               uint64_t room, double *ends)
{
    const job *job = &self->job;
    question asked;
    describe(self, query, 1, &asked);
    for (uint64_t i = 0; i < room && (i == 0 || ends[i - 1] < *until); i++) {
        CGRT_CHECK(cgrt_index_query(self->index, streams[job->on_gpu], &asked.desc,
                                    job->ids + query * job->k, job->scores + query * job->k, NULL));
        ends[i] = now();
    }
    return NULL;
}

const char *caller_explain(const cgrt_error *error)
{
    return cgrt_error_get_message(error);
}
