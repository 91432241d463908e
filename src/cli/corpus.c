// Getting an index: from a file of vectors with its ids and attributes, or from a saved one.
#include "cli/corpus.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

const char *const metric_names[] = {"cosine", "dot", "l2", NULL};
const char *const storage_names[] = {"f32", "f16", "bf16", NULL};
static const char *const placement_names[] = {"device", "host", NULL};

static uint32_t choice(const arguments *given, option_id option, const char *const *names,
                       const char *valid)
{
    const char *text = given->options[option];
    for (uint32_t i = 0; names[i]; i++)
        if (!text || strcasecmp(text, names[i]) == 0)
            return i;
    fail_usage("\"%s\" is not valid here; use %s", text, valid);
}

static cgrt_space_config space_from(const arguments *given)
{
    cgrt_space_config space;
    cgrt_space_config_init(&space, sizeof space);
    space.metric = choice(given, OPTION_METRIC, metric_names, "--metric cosine, dot or l2");
    space.storage = choice(given, OPTION_STORAGE, storage_names, "--storage f32, f16 or bf16");
    space.placement = choice(given, OPTION_ROWS, placement_names, "--rows device or host");
    return space;
}

static uint64_t *one_for_each_row(number_list list, const input *source)
{
    if (list.count != source->file.rows)
        fail("%s has %" PRIu64 " numbers but %s has %" PRIu64 " rows", list.name, list.count,
             source->name, source->file.rows);
    return list.values;
}

static int compare_ids(const void *one, const void *other)
{
    uint64_t first = *(const uint64_t *)one;
    uint64_t second = *(const uint64_t *)other;
    return (first > second) - (first < second);
}

// The library cannot see a repeat in another batch of an upsert, or in another process's part.
static void require_distinct(const char *path, const uint64_t *ids, uint64_t count)
{
    uint64_t *sorted = memcpy(allocate(count, sizeof *ids), ids, count * sizeof *ids);
    qsort(sorted, count, sizeof *sorted, compare_ids);
    for (uint64_t i = 1; i < count; i++)
        if (sorted[i] == sorted[i - 1])
            fail("%s has the id %" PRIu64 " twice", input_name(path), sorted[i]);
    free(sorted);
}

static uint64_t *ids_of_rows(const arguments *given, const input *source, uint64_t first_id)
{
    const char *path = given->options[OPTION_IDS] ? given->options[OPTION_IDS] : source->ids_path;
    uint64_t rows = source->file.rows;
    if (path) {
        const char *name = given->options[OPTION_IDS] ? path : source->name;
        uint64_t *ids = one_for_each_row(named_id_list_read(path, name), source);
        require_distinct(name, ids, rows);
        return ids;
    }
    if (rows > UINT64_MAX - first_id)
        fail("no ids are left after the largest that the index has held; give --ids");
    uint64_t *ids = allocate(rows, sizeof *ids);
    for (uint64_t i = 0; i < rows; i++)
        ids[i] = first_id + i;
    return ids;
}

static uint64_t first_row_of(uint64_t part, uint64_t parts, uint64_t rows)
{
    return rows / parts * part + rows % parts * part / parts;
}

// The library numbers rows within a batch, but the user knows them by their place in the file.
static void check_written(cgrt_error *error, const input *source, const cgrt_write_desc *batch,
                          uint64_t first_row)
{
    uint64_t refused = *batch->refused_row;
    if (!error)
        return;
    if (refused == UINT64_MAX)
        fail("%s: %s", source->name, error_cause(error));
    const float *row = (const float *)batch->spaces->values + refused * source->file.columns;
    for (uint64_t i = 0; i < source->file.columns; i++)
        if (!isfinite(row[i]))
            fail("%s: row %" PRIu64 " holds a NaN or an infinity", source->name,
                 first_row + refused);
    fail("%s: row %" PRIu64 " is refused: %s", source->name, first_row + refused,
         error_cause(error));
}

void corpus_write(const searcher *self, const session *work, const arguments *given, input *source,
                  cgrt_index *index, uint64_t first_id)
{
    uint64_t *ids = ids_of_rows(given, source, first_id);
    given_attribute named[CGRT_INDEX_MAX_ATTRIBUTES];
    const unsigned attribute_count = given_attributes(given, named);
    uint64_t *columns[CGRT_INDEX_MAX_ATTRIBUTES] = {0};
    cgrt_attribute_values attributes[CGRT_INDEX_MAX_ATTRIBUTES];
    for (unsigned i = 0; i < attribute_count; i++) {
        const cgrt_attribute_type type = attribute_type_in(index, work->stream, &named[i]);
        const char *list = named[i].path ? named[i].path : named[i].name;
        columns[i] = one_for_each_row(value_list_read(list, type), source);
        cgrt_attribute_values_init(&attributes[i], sizeof *attributes);
        attributes[i].attribute = named[i].name;
    }
    uint64_t start = first_row_of(self->part, self->parts, source->file.rows);
    uint64_t end = first_row_of(self->part + 1, self->parts, source->file.rows);
    uint64_t width = source->file.columns;
    float *values = allocate(host_batch_rows(end - start, width) * width, sizeof *values);
    uint64_t refused = UINT64_MAX;

    cgrt_space_rows rows;
    cgrt_space_rows_init(&rows, sizeof rows);
    rows.space = given->options[OPTION_SPACE];
    rows.values = values;
    cgrt_write_desc batch;
    cgrt_write_desc_init(&batch, sizeof batch);
    batch.mode = given->options[OPTION_UPSERT] ? CGRT_WRITE_UPSERT : CGRT_WRITE_ADD;
    batch.spaces = &rows;
    batch.space_count = 1;
    batch.attributes = attributes;
    batch.attribute_count = attribute_count;
    batch.refused_row = &refused;
    for (uint64_t first = start; first < end; first += batch.count) {
        batch.count = host_batch_rows(end - first, width);
        input_read(source, first, batch.count, values);
        batch.ids = ids + first;
        for (unsigned i = 0; i < attribute_count; i++)
            attributes[i].values = columns[i] + first;
        check_written(cgrt_index_write(index, work->stream, &batch, NULL), source, &batch, first);
        show_progress(first + batch.count - start, end - start, "indexing");
    }
    for (unsigned i = 0; i < attribute_count; i++)
        free(columns[i]);
    free(values);
    free(ids);
    vector_file_close(&source->file);
}

static cgrt_metric own_metric(const input *source)
{
    for (cgrt_metric metric = 0; metric_names[metric]; metric++)
        if (strcmp(source->metric, metric_names[metric]) == 0)
            return metric;
    fail("%s is made for %s; choose --metric cosine, dot or l2", source->name, source->metric);
}

cgrt_index *corpus_build(const searcher *self, const session *work, const arguments *given,
                         input *source)
{
    cgrt_space_config space = space_from(given);
    if (*source->metric && !given->options[OPTION_METRIC])
        space.metric = own_metric(source);
    space.name = given->options[OPTION_SPACE];
    space.dim = source->file.columns;
    given_attribute named[CGRT_INDEX_MAX_ATTRIBUTES];
    const unsigned attribute_count = given_attributes(given, named);
    const char *attributes[CGRT_INDEX_MAX_ATTRIBUTES];
    cgrt_attribute_type types[CGRT_INDEX_MAX_ATTRIBUTES];
    for (unsigned i = 0; i < attribute_count; i++) {
        attributes[i] = named[i].name;
        types[i] = named[i].type;
    }
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    schema.spaces = &space;
    schema.space_count = 1;
    schema.attributes = attributes;
    schema.attribute_types = types;
    schema.attribute_count = attribute_count;
    cgrt_index *index = NULL;
    cgrt_error *error = cgrt_index_create_with_schema(work->context, &schema, &index);
    if (error)
        fail("%s: %s", source->name, error_cause(error));
    corpus_write(self, work, given, source, index, 0);
    return index;
}

cgrt_index *corpus_load(const searcher *self, const session *work, const arguments *given)
{
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.path = input_as_file(given->files[0]);
    if (given->options[OPTION_ROWS])
        desc.placement = space_from(given).placement;
    desc.progress = self->part == 0 ? progress_hook : NULL;
    desc.user_data = "loading";
    return self->load(work->stream, &desc);
}

cgrt_index_schema schema_of(cgrt_index *index)
{
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    check(cgrt_index_get_schema(index, &schema));
    return schema;
}

const char *space_kind_name(const cgrt_space_config *space)
{
    if (space->flags & CGRT_SPACE_SPARSE)
        return "sparse";
    if (space->flags & CGRT_SPACE_TOKENS)
        return "tokens";
    return space->flags & CGRT_SPACE_OPTIONAL ? "optional" : "dense";
}

void corpus_require_fit(const cgrt_space_config *space, const arguments *given,
                        const input *vectors)
{
    const char *name = input_name(given->files[0]);
    if (space->flags & ~(uint32_t)CGRT_SPACE_OPTIONAL)
        fail("the space \"%s\" of %s is of the kind %s, but %s holds one vector a row; use it from "
             "C, Rust or Python",
             space->name, name, space_kind_name(space), vectors->name);
    input_require_columns(vectors, &(input){.name = name, .file.columns = space->dim});
}

const cgrt_space_config *corpus_space(cgrt_index *index, const arguments *given)
{
    const char *wanted = given->options[OPTION_SPACE];
    const cgrt_index_schema schema = schema_of(index);
    char names[CGRT_INDEX_MAX_SPACES * (CGRT_INDEX_MAX_NAME + 5)] = "";
    for (uint64_t i = 0; i < schema.space_count; i++) {
        const char *name = schema.spaces[i].name ? schema.spaces[i].name : "";
        if (wanted ? strcmp(wanted, name) == 0 : schema.space_count == 1 || !*name)
            return &schema.spaces[i];
        sprintf(names + strlen(names), "%s\"%s\"", i ? ", " : "", name);
    }
    fail("%s has the spaces %s; name one with --space", input_name(given->files[0]), names);
}

static bool is_saved_index(const char *path)
{
    char magic[8] = "";
    struct stat status;
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "rb") : NULL;
    bool matches = file && fread(magic, sizeof magic, 1, file) == 1 &&
                   memcmp(magic, "CGRTINDX", sizeof magic) == 0;
    if (file)
        fclose(file);
    return matches;
}

cgrt_index *corpus_open(const searcher *self, const session *work, const arguments *given,
                        const input *queries)
{
    const char *name = input_name(given->files[0]);
    if (!is_saved_index(input_as_file(given->files[0]))) {
        input corpus = input_open_rows(given, given->files[0]);
        if (queries)
            input_require_columns(queries, &corpus);
        return corpus_build(self, work, given, &corpus);
    }
    if (given->options[OPTION_IDS] || given->options[OPTION_ATTRIBUTE])
        fail("%s is an index, which has its own ids and attributes; leave out --ids and "
             "--attribute",
             name);
    cgrt_index *index = corpus_load(self, work, given);
    const cgrt_space_config *space = corpus_space(index, given);
    if (queries)
        corpus_require_fit(space, given, queries);
    cgrt_metric metric = space_from(given).metric;
    if (given->options[OPTION_METRIC] && metric != space->metric)
        fail("%s was built for %s, not %s; leave out --metric, or build it again", name,
             metric_names[space->metric], metric_names[metric]);
    return index;
}
