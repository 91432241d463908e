// cgrt index build, add, remove, ids and info.
#include "cli/corpus.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *destination(const arguments *given)
{
    const char *path = given->options[OPTION_OUTPUT];
    return output_path(path ? path : given->files[0]);
}

static void save_and_close(cgrt_index *index, session *work, const arguments *given, uint64_t flags)
{
    cgrt_save_desc desc;
    cgrt_save_desc_init(&desc, sizeof desc);
    desc.path = destination(given);
    desc.progress = progress_hook;
    desc.user_data = "saving";
    desc.flags = flags;
    cgrt_error *error = cgrt_index_save_to(index, work->stream, &desc, NULL);
    if (error)
        fail("%s", error_cause(error));
    output_unlock();
    cgrt_index_destroy(index);
    session_close(work);
}

// The turn lasts until the save. A pipe may be slow, so it is read first.
static cgrt_index *load_to_change(const session *work, const arguments *given)
{
    input_as_file(given->files[0]);
    output_lock(destination(given));
    return corpus_load(&searcher_alone, work, given);
}

static number_list ids_of(cgrt_index *index, const session *work)
{
    number_list ids = {0};
    check(cgrt_index_list_ids(index, work->stream, 0, NULL, &ids.count));
    ids.values = allocate(ids.count, sizeof *ids.values);
    check(cgrt_index_list_ids(index, work->stream, ids.count, ids.values, &ids.count));
    return ids;
}

void command_index_build(const arguments *given)
{
    input source = input_open(given, given->files[0]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    save_and_close(corpus_build(&searcher_alone, &work, given, &source), &work, given, 0);
}

void command_index_add(const arguments *given)
{
    if (given->options[OPTION_UPSERT] && !given->options[OPTION_IDS])
        fail_usage("--upsert needs --ids, to say which rows are replaced");
    input source = input_open(given, given->files[1]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = load_to_change(&work, given);
    const input saved = {input_name(given->files[0]), {.columns = corpus_space(index, given)->dim}};
    input_require_columns(&source, &saved);
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    check(cgrt_index_get_info(index, &info));
    corpus_write(&searcher_alone, &work, given, &source, index, info.next_id);
    // Rows that are replaced must not linger in the file.
    save_and_close(index, &work, given, given->options[OPTION_UPSERT] ? 0 : CGRT_SAVE_CHANGES);
}

void command_index_remove(const arguments *given)
{
    number_list ids = number_list_read(given->options[OPTION_IDS]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = load_to_change(&work, given);
    cgrt_write_desc desc;
    cgrt_write_desc_init(&desc, sizeof desc);
    desc.mode = CGRT_WRITE_REMOVE;
    desc.flags = given->options[OPTION_MISSING_OK] ? CGRT_WRITE_IGNORE_MISSING : 0;
    desc.count = ids.count;
    desc.ids = ids.values;
    cgrt_error *error = cgrt_index_write(index, work.stream, &desc, NULL);
    if (error)
        fail("%s: %s%s", ids.name, error_cause(error),
             cgrt_error_get_native_code(error) == ENOENT ? "; --missing-ok skips such ids" : "");
    free(ids.values);
    save_and_close(index, &work, given, 0);
}

void command_index_ids(const arguments *given)
{
    output out = output_open(given->options[OPTION_OUTPUT]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = corpus_load(&searcher_alone, &work, given);
    number_list ids = ids_of(index, &work);
    bool json = given->options[OPTION_JSON] != NULL;
    fputs(json ? "[" : "", out.stream);
    for (uint64_t i = 0; i < ids.count; i++)
        fprintf(out.stream, "%s%" PRIu64 "%s", json && i ? ", " : "", ids.values[i],
                json ? "" : "\n");
    fputs(json ? "]\n" : "", out.stream);
    output_commit(&out);
    free(ids.values);
    cgrt_index_destroy(index);
    session_close(&work);
}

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

// Each line is left out where it has nothing to say, as for every file of version 1.
static void report_schema(report *out, cgrt_index *index)
{
    cgrt_index_schema schema;
    cgrt_index_schema_init(&schema, sizeof schema);
    check(cgrt_index_get_schema(index, &schema));
    const char *names[CGRT_INDEX_MAX_SPACES] = {""};
    for (uint64_t i = 0; i < schema.space_count; i++)
        names[i] = schema.spaces[i].name ? schema.spaces[i].name : "";
    if (schema.space_count > 1 || *names[0])
        report_list(out, "spaces", schema.space_count, names);
    if (schema.attribute_count)
        report_list(out, "attributes", schema.attribute_count, schema.attributes);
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
