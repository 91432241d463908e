// cgrt index info.
#include "cli/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// One of so many parts has the file's schema and mark, and at most one of its rows.
static cgrt_index *load_without_rows(const void *file, uint64_t bytes)
{
    cgrt_context *context = NULL;
    cgrt_context_config config;
    cgrt_context_config_init(&config, sizeof config);
    config.backend = CGRT_BACKEND_CPU;
    config.kernel_path = CGRT_KERNEL_PATH_CPU;
    cgrt_stream *stream = NULL;
    cgrt_index *index = NULL;
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.memory = file;
    desc.bytes = bytes;
    desc.parts = CGRT_INDEX_MAX_ROWS;
    check(cgrt_context_create(&config, &context));
    check(cgrt_stream_get(context, CGRT_ROLE_GENERAL, &stream));
    check(cgrt_index_load_from(stream, &desc, NULL, &index));
    cgrt_stream_destroy(stream);
    cgrt_context_destroy(context);
    return index;
}

static void report_spaces(report *out, const cgrt_index_schema *schema)
{
    enum { NAMES, KINDS, METRICS, STORAGES, LISTS };
    static const char *const keys[LISTS] = {"spaces", "space_kinds", "space_metrics",
                                            "space_storages"};
    const char *lists[LISTS][CGRT_INDEX_MAX_SPACES];
    uint64_t dims[CGRT_INDEX_MAX_SPACES];
    for (uint64_t i = 0; i < schema->space_count; i++) {
        const cgrt_space_config *space = &schema->spaces[i];
        lists[NAMES][i] = space->name;
        lists[KINDS][i] = space_kind_name(space);
        lists[METRICS][i] = metric_names[space->metric];
        lists[STORAGES][i] = storage_names[space->storage];
        dims[i] = space->dim;
    }
    for (int list = 0; list < LISTS; list++)
        report_list(out, keys[list], schema->space_count, lists[list]);
    report_counts(out, "space_dims", schema->space_count, dims);
}

// Each line is left out where it has nothing to say, as for every file of version 1.
static void report_schema(report *out, cgrt_index *index)
{
    const cgrt_index_schema schema = schema_of(index);
    if (schema.space_count > 1 || *schema.spaces->name || schema.spaces->flags)
        report_spaces(out, &schema);
    const char *types[CGRT_INDEX_MAX_ATTRIBUTES];
    for (uint64_t i = 0; i < schema.attribute_count; i++)
        types[i] = known_types[schema.attribute_types[i]].name;
    if (schema.attribute_count) {
        report_list(out, "attributes", schema.attribute_count, schema.attributes);
        report_list(out, "attribute_types", schema.attribute_count, types);
    }
    uint64_t mark = 0;
    check(cgrt_index_get_mark(index, &mark));
    if (mark)
        report_count(out, "mark", mark);
}

// The file is read twice, so this gives NULL if a save has replaced it meanwhile. Keeping it open
// stops the new file from getting its inode, and mapping it leaves out later records.
static cgrt_index *inspect(const char *path, cgrt_index_info *info)
{
    int held = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    check(cgrt_index_inspect(path, show_progress, "checking", info));
    struct stat before;
    struct stat after;
    cgrt_index *index = NULL;
    if (held >= 0 && fstat(held, &before) == 0 && stat(path, &after) == 0 &&
        before.st_ino == after.st_ino) {
        void *file = mmap(NULL, info->bytes, PROT_READ, MAP_PRIVATE, held, 0);
        if (file == MAP_FAILED)
            fail("%s: %s", path, strerror(errno));
        index = load_without_rows(file, info->bytes);
        munmap(file, info->bytes);
    }
    if (held >= 0)
        close(held);
    return index;
}

void command_index_info(const arguments *given)
{
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    cgrt_index *index = NULL;
    while (!index)
        index = inspect(input_as_file(given->files[0]), &info);
    report out = {.json = given->options[OPTION_JSON] != NULL};
    report_count(&out, "count", info.count);
    report_count(&out, "dim", info.dim);
    report_text(&out, "metric", metric_names[info.metric]);
    report_text(&out, "storage", storage_names[info.storage]);
    report_count(&out, "file_bytes", info.bytes);
    report_schema(&out, index);
    report_end(&out);
    cgrt_index_destroy(index);
}
