// cgrt index build, add, remove, ids and count.
#include "cli/corpus.h"

#include <errno.h>
#include <stdlib.h>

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

static uint64_t count_passing(cgrt_index *index, const session *work, const arguments *given,
                              query_options *filter)
{
    uint64_t count = 0;
    query_options_read_conditions(filter, given, index);
    check(cgrt_index_select(index, work->stream, &filter->desc, 0, NULL, &count));
    return count;
}

static number_list list_passing(cgrt_index *index, const session *work, const arguments *given,
                                query_options *filter)
{
    number_list ids = {.count = count_passing(index, work, given, filter)};
    ids.values = allocate(ids.count, sizeof *ids.values);
    check(cgrt_index_select(index, work->stream, &filter->desc, ids.count, ids.values, &ids.count));
    return ids;
}

void command_index_build(const arguments *given)
{
    input source = input_open_rows(given, given->files[0]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    save_and_close(corpus_build(&searcher_alone, &work, given, &source), &work, given, 0);
}

void command_index_add(const arguments *given)
{
    input source = input_open_rows(given, given->files[1]);
    if (given->options[OPTION_UPSERT] && !given->options[OPTION_IDS] && !source.ids_path)
        fail_usage("--upsert needs --ids, to say which rows are replaced");
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = load_to_change(&work, given);
    corpus_require_fit(corpus_space(index, given), given, &source);
    cgrt_index_info info;
    cgrt_index_info_init(&info, sizeof info);
    check(cgrt_index_get_info(index, &info));
    corpus_write(&searcher_alone, &work, given, &source, index, info.next_id);
    // Rows that are replaced must not linger in the file.
    save_and_close(index, &work, given, given->options[OPTION_UPSERT] ? 0 : CGRT_SAVE_CHANGES);
}

void command_index_remove(const arguments *given)
{
    const char *const *options = given->options;
    const bool has_filter =
        options[OPTION_WHERE] || options[OPTION_AMONG] || options[OPTION_EXCLUDE];
    if (has_filter == (options[OPTION_IDS] != NULL))
        fail_usage("index remove needs either --ids or filters, such as --where");
    query_options filter;
    query_options_read(&filter, given);
    number_list ids = has_filter ? (number_list){0} : id_list_read(options[OPTION_IDS]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = load_to_change(&work, given);
    if (has_filter)
        ids = list_passing(index, &work, given, &filter);
    query_options_free(&filter);
    cgrt_write_desc desc;
    cgrt_write_desc_init(&desc, sizeof desc);
    desc.mode = CGRT_WRITE_REMOVE;
    desc.flags = options[OPTION_MISSING_OK] ? CGRT_WRITE_IGNORE_MISSING : 0;
    desc.count = ids.count;
    desc.ids = ids.values;
    cgrt_error *error = cgrt_index_write(index, work.stream, &desc, NULL);
    if (error)
        fail("%s: %s%s", has_filter ? input_name(given->files[0]) : ids.name, error_cause(error),
             cgrt_error_get_native_code(error) == ENOENT ? "; --missing-ok skips such ids" : "");
    free(ids.values);
    save_and_close(index, &work, given, 0);
}

void command_index_ids(const arguments *given)
{
    query_options filter;
    query_options_read(&filter, given);
    output out = output_open(given->options[OPTION_OUTPUT]);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = corpus_load(&searcher_alone, &work, given);
    number_list ids = list_passing(index, &work, given, &filter);
    query_options_free(&filter);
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

void command_index_count(const arguments *given)
{
    query_options filter;
    query_options_read(&filter, given);
    session work = session_open(given, CGRT_DEVICE_AUTO);
    cgrt_index *index = corpus_load(&searcher_alone, &work, given);
    // A bare number is JSON too.
    printf("%" PRIu64 "\n", count_passing(index, &work, given, &filter));
    query_options_free(&filter);
    cgrt_index_destroy(index);
    session_close(&work);
}
