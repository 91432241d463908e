// An index's life, and what it says about itself.
#include "index/file/known_files.h"
#include "index/table.h"

#include <cgrt/index_rows.h>
#include <stdlib.h>

static const cg_layout config_layout = {"cgrt_index_config", sizeof(cgrt_index_config), NULL};
static const cg_layout info_layout = {"cgrt_index_info", sizeof(cgrt_index_info), NULL};
static const cg_layout usage_layout = {"cgrt_index_usage", sizeof(cgrt_index_usage), NULL};

void cgrt_index_config_init(cgrt_index_config *config, uint64_t size)
{
    cg_sized_init(&config_layout, config, size);
}

void cgrt_index_info_init(cgrt_index_info *info, uint64_t size)
{
    cg_sized_init(&info_layout, info, size);
}

void cgrt_index_usage_init(cgrt_index_usage *usage, uint64_t size)
{
    cg_sized_init(&usage_layout, usage, size);
}

cgrt_error *cg_index_begin(const cgrt_index *index, cgrt_stream *stream)
{
    CG_TRY(cg_stream_check_context(stream, index->context));
    CG_TRY(cg_stream_refuse_capture(stream, "this call"));
    return cg_stream_synchronize(stream);
}

static void close_index(cgrt_index *index)
{
    cg_caretaker_stop(&index->caretaker);
    cg_history_close(index);
    cg_table_close(index->table);
    cg_known_files_free(index->known_files);
    cg_change_log_close(&index->changes);
    for (cg_schema *schema = index->schema, *older = NULL; schema; schema = older) {
        older = schema->older;
        cg_schema_destroy(schema);
    }
    free(index);
}

static cgrt_error *set_up(cgrt_index *index, const cgrt_index_schema *schema)
{
    cg_schema *copy = NULL;
    cgrt_error *error = cg_schema_create(NULL, schema, &copy);
    index->schema = copy;
    CG_TRY(error);
    if (!index->context->backend->device_pages)
        return cg_error(
            CGRT_ERROR_UNSUPPORTED,
            "an index grows in place, which needs the driver's virtual memory management");
    CG_TRY(cg_table_open(index));
    return cg_history_open(index);
}

cgrt_error *cg_index_open(cgrt_context *context, const cgrt_index_schema *schema,
                          cgrt_index **index)
{
    cgrt_index *made = calloc(1, sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    made->context = made->ledger.context = context;
    made->live = made;
    made->handles = 1;
    cg_caretaker_init(&made->caretaker);
    cg_change_log_init(&made->changes, &made->ledger);
    cgrt_error *error = set_up(made, schema);
    if (error) {
        close_index(made);
        return error;
    }
    if (cg_is_gpu(context))
        cg_watch_exit();
    cg_context_retain(context);
    *index = made;
    return NULL;
}

cgrt_error *cgrt_index_create_with_schema(cgrt_context *context, const cgrt_index_schema *schema,
                                          cgrt_index **index)
{
    CG_REQUIRE(context);
    CG_REQUIRE(schema);
    CG_REQUIRE(index);
    CG_RETURN_CALL(context, cg_index_open(context, schema, index));
}

static cgrt_error *create(cgrt_context *context, const cgrt_index_config *theirs,
                          cgrt_index **index)
{
    cgrt_index_config config;
    CG_TRY(cg_sized_read(&config_layout, theirs, &config));
    const cgrt_space_config space = {sizeof space, .dim = config.dim, .metric = config.metric,
                                     .storage = config.storage};
    const cgrt_index_schema schema = {sizeof schema, .spaces = &space, .space_count = 1};
    return cg_index_open(context, &schema, index);
}

cgrt_error *cgrt_index_create(cgrt_context *context, const cgrt_index_config *config,
                              cgrt_index **index)
{
    CG_REQUIRE(context);
    CG_REQUIRE(config);
    CG_REQUIRE(index);
    CG_RETURN_CALL(context, create(context, config, index));
}

cgrt_error *cgrt_index_snapshot(cgrt_index *index, cgrt_index **snapshot)
{
    CG_REQUIRE(index);
    CG_REQUIRE(snapshot);
    CG_TRY(cg_result_in(cg_context_check_process(index->context), __func__));
    struct {
        cgrt_index handle;
        cg_snapshot copy;
    } *made = malloc(sizeof *made);
    if (!made)
        return cg_error_no_host_memory();
    cg_snapshot_freeze(index, &made->copy);
    made->handle = (cgrt_index){.context = index->context,
                                .schema = made->copy.schema,
                                .counters = index->counters,
                                .history = index->history,
                                .table = index->table,
                                .live = index->live,
                                .frozen = &made->copy};
    index->live->handles++;
    *snapshot = &made->handle;
    return NULL;
}

static void close_with_context(cgrt_index *index)
{
    cgrt_context *context = index->context;
    CG_CLEAN_UP(context, close_index(index));
    cg_context_release(context);
}

static void *close_unless_exiting(void *index)
{
    if (cg_exit_hold()) {
        close_with_context(index);
        cg_exit_release();
    }
    return NULL;
}

void cg_index_release_from_graph(cgrt_index *index)
{
    pthread_t thread;
    if (!--index->handles &&
        !cg_log_and_drop(cg_thread_start("cgrt-closing", close_unless_exiting, index, &thread)))
        pthread_detach(thread);
}

void cgrt_index_destroy(cgrt_index *index)
{
    if (!index || cg_context_forked(index->context))
        return;
    cgrt_index *live = index->live;
    if (index->frozen) {
        cg_snapshot_thaw(index->frozen);
        free(index);
    } else if (live->handles > 1) {
        CG_CLEAN_UP(live->context, cg_history_await_searches(live));
    }
    if (!--live->handles)
        close_with_context(live);
}

cgrt_error *cgrt_index_get_schema(cgrt_index *index, cgrt_index_schema *schema)
{
    CG_REQUIRE(index);
    CG_REQUIRE(schema);
    return cg_result_in(cg_schema_describe(cg_index_schema(index), schema), __func__);
}

cgrt_error *cg_index_write_info(const cgrt_index_info *ours, cgrt_index_info *theirs)
{
    return cg_sized_write(&info_layout, ours, theirs);
}

static cgrt_error *get_info(cgrt_index *index, cgrt_index_info *info)
{
    const cg_space_shape *first = cg_index_schema(index)->shapes;
    cg_snapshot *snapshot = cg_snapshot_take(index);
    const cgrt_index_info ours = {.count = snapshot->view.live_count,
                                  .dim = first->dim,
                                  .bytes = cg_ledger_bytes(&index->live->ledger),
                                  .metric = first->metric,
                                  .storage = first->storage,
                                  .next_id = snapshot->next_id};
    cg_snapshot_release(snapshot);
    return cg_index_write_info(&ours, info);
}

cgrt_error *cgrt_index_get_info(cgrt_index *index, cgrt_index_info *info)
{
    CG_REQUIRE(index);
    CG_REQUIRE(info);
    CG_RETURN_CALL(index->context, get_info(index, info));
}

static cgrt_error *get_usage(cgrt_index *index, cgrt_index_usage *usage)
{
    const cg_ledger *ledger = &index->live->ledger;
    // Read before the snapshot, which then shows the result of any training that has ended.
    cgrt_index_usage ours = {0, ledger->device_bytes, ledger->host_bytes, ledger->address_bytes,
                             .spaces_in_training = index->spaces_in_training};
    cg_snapshot *snapshot = cg_snapshot_take(index);
    for (uint32_t i = 0; i < snapshot->schema->space_count; i++) {
        const cg_codes *codes = &snapshot->view.spaces[i].codes;
        ours.spaces_with_axes |= (uint64_t)cg_has_axes(codes) << i;
        ours.spaces_with_centres |= (uint64_t)cg_has_centres(codes) << i;
    }
    cg_snapshot_release(snapshot);
    return cg_sized_write(&usage_layout, &ours, usage);
}

cgrt_error *cgrt_index_get_usage(cgrt_index *index, cgrt_index_usage *usage)
{
    CG_REQUIRE(index);
    CG_REQUIRE(usage);
    CG_RETURN_CALL(index->context, get_usage(index, usage));
}
