#include "index/file/replay.h"

#include "index/file/record_batch.h"
#include "index/file/records.h"

#include <stdlib.h>
#include <string.h>

#define BATCH_BYTES (32 * CG_MIB)

// What is left of a record's body.
typedef struct cursor {
    const char *at;
    uint64_t left;
} cursor;

static cgrt_error *take_array(cursor *body, uint64_t count, uint64_t item_bytes, const char **array)
{
    if (item_bytes && count > body->left / item_bytes)
        return cg_invalid("a record is too short for its contents");
    *array = body->at;
    body->at += count * item_bytes;
    body->left -= count * item_bytes;
    return NULL;
}

static cgrt_error *take_copy(cursor *body, void *copy, uint64_t bytes)
{
    const char *start = body->at;
    CG_TRY(take_array(body, 1, bytes, &start));
    memcpy(copy, start, bytes);
    return NULL;
}

static cgrt_error *take_additions(cursor *body, cg_saved_schema *saved)
{
    if (saved->space_count > CG_MAX_SPACES || saved->attribute_count > CG_MAX_ATTRIBUTES)
        return cg_invalid("a record adds too many spaces or attributes");
    for (uint32_t i = 0; i < saved->space_count; i++) {
        CG_TRY(take_copy(body, &saved->spaces[i], sizeof *saved->spaces));
        CG_TRY(take_copy(body, &saved->placements[i], sizeof *saved->placements));
    }
    return take_copy(body, saved->attributes, saved->attribute_count * sizeof *saved->attributes);
}

static cgrt_error *grow(cg_record_batch *batch, cursor *body, const cg_record_summary *summary,
                        cg_schema **schema)
{
    cg_saved_schema saved = {summary->new_spaces, .attribute_count = summary->new_attributes};
    CG_TRY(take_additions(body, &saved));
    CG_TRY(cg_record_batch_apply(batch));
    CG_TRY(cg_saved_schema_add(&saved, batch->desc, schema));
    if (!batch->writer)
        return NULL;
    const cg_schema *grown = *schema;
    const cgrt_index_schema additions = {
        sizeof additions,      grown->spaces + grown->older->space_count,
        saved.space_count,     grown->attributes + grown->older->attribute_count,
        saved.attribute_count, grown->attribute_types + grown->older->attribute_count};
    cg_write write = cg_write_begin(batch->writer);
    return cg_write_end(&write, cg_write_grow(&write, &additions));
}

// Gives the number of items.
static cgrt_error *take_offsets(cursor *body, uint64_t rows, const cg_item_layout *items,
                                const char **offsets, uint64_t *count)
{
    CG_TRY(take_array(body, rows + 1, sizeof(uint64_t), offsets));
    uint64_t pair[2] = {0};
    memcpy(pair, *offsets, sizeof *pair);
    bool fit = !pair[0];
    for (uint64_t row = 0; row < rows; row++) {
        memcpy(pair, *offsets + row * sizeof *pair, sizeof pair);
        fit &= cg_offsets_fit(pair, 1, items);
    }
    *count = pair[1];
    return fit ? NULL : cg_invalid("a record's offsets are out of range");
}

static cgrt_error *take_arrays(cursor *body, const cg_schema *schema, cg_record_arrays *arrays)
{
    const cg_record_summary *summary = &arrays->summary;
    const uint64_t values_bytes = schema->attribute_count * sizeof(uint64_t);
    CG_TRY(take_array(body, summary->removed, sizeof(uint64_t), &arrays->removed));
    CG_TRY(take_array(body, summary->written, sizeof(uint64_t), &arrays->written));
    for (uint32_t i = 0; i < schema->space_count; i++) {
        const cg_item_layout items = cg_item_layout_of(schema, i);
        uint64_t count = summary->written;
        if (items.has_offsets)
            CG_TRY(
                take_offsets(body, summary->written, &items, &arrays->spaces[i].offsets, &count));
        CG_TRY(take_array(body, count, items.bytes, &arrays->spaces[i].items));
    }
    CG_TRY(take_array(body, summary->written, values_bytes, &arrays->written_values));
    CG_TRY(take_array(body, summary->relabelled, sizeof(uint64_t), &arrays->relabelled));
    CG_TRY(take_array(body, summary->relabelled, values_bytes, &arrays->relabelled_values));
    return body->left ? cg_invalid("a record is longer than its contents") : NULL;
}

// The batch takes over the record's body, unless that is left in `record`.
static cgrt_error *add_record(cg_record_batch *batch, cg_record *record, cg_schema **schema,
                              cg_record_summary *summary)
{
    cursor body = {record->body, record->length};
    CG_TRY(take_copy(&body, summary, sizeof *summary));
    if (summary->new_spaces || summary->new_attributes)
        CG_TRY(grow(batch, &body, summary, schema));
    cg_record_arrays *arrays = NULL;
    const uint64_t bytes = sizeof *arrays + (*schema)->space_count * sizeof *arrays->spaces;
    if (!(arrays = calloc(1, bytes)))
        return cg_error_no_host_memory();
    arrays->older = batch->newest;
    arrays->body = record->body;
    arrays->summary = *summary;
    record->body = NULL;
    batch->newest = arrays;
    batch->bytes += bytes + record->length;
    return take_arrays(&body, *schema, arrays);
}

static cgrt_error *replay(cg_sections *file, const cg_progress *progress, cg_record_batch *batch,
                          cg_schema **schema, cg_record_summary *summary)
{
    for (;;) {
        cg_record record;
        cgrt_error *error = cg_record_read(&file->input, &file->extent, &record);
        if (!error && record.state == CG_RECORD_WHOLE)
            error = add_record(batch, &record, schema, summary);
        free(record.body);
        CG_TRY(error);
        if (record.state == CG_RECORD_DAMAGED)
            return cg_invalid("the checksum of the changes at byte %" PRIu64 " does not match",
                              file->extent.end);
        if (record.state == CG_RECORD_ABSENT)
            return cg_record_batch_apply(batch);
        if (batch->bytes < BATCH_BYTES)
            continue;
        CG_TRY(cg_record_batch_apply(batch));
        CG_TRY(cg_report(progress->hook, progress->user_data, progress->rows, progress->rows));
    }
}

cgrt_error *cg_replay_records(cg_sections *file, const cg_progress *progress, cg_writer *writer,
                              cg_schema **schema, cg_record_summary *summary)
{
    const cgrt_load_desc *desc = file->input.desc;
    // A callback's stream may stay open, or go on with something else.
    if (desc->read && !file->header.records_follow)
        return NULL;
    cg_record_batch batch = {writer, .desc = desc};
    cgrt_error *error = replay(file, progress, &batch, schema, summary);
    cg_record_batch_clear(&batch);
    if (!error && writer && desc->parts == 1 &&
        summary->count != writer->index->history->latest->view.live_count)
        error = cg_invalid("its records do not leave as many rows as they say");
    if (!cg_means_damage(error))
        return error;
    cgrt_error *damage = cg_input_damaged(&file->input, cgrt_error_get_message(error));
    cgrt_error_destroy(error);
    return damage;
}
