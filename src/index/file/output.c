#include "index/file/output.h"

#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES (16 * CG_MIB)

cgrt_error *cg_output_open(cg_output *out, const cg_row_list *rows)
{
    out->rows = rows;
    for (uint32_t i = 0; i < cg_snapshot_schema(out->snapshot)->space_count; i++) {
        cg_vector_list *list = &out->vectors[i];
        CG_TRY(cg_vector_list_open(list, out->snapshot, out->work, i, rows->count, rows->slots));
        list->batch = cg_min(list->batch, BLOCK_BYTES / list->vectors.shape.row_bytes);
    }
    return NULL;
}

void cg_output_close(cg_output *out)
{
    for (uint32_t i = 0; i < CG_MAX_SPACES; i++)
        cg_vector_list_close(&out->vectors[i]);
    free(out->block);
    free(out->sums);
}

static bool only_counts(const cg_output *out)
{
    return !out->file && !out->memory && !out->write;
}

static cgrt_error *reserve_block(cg_output *out, uint64_t bytes)
{
    if (bytes <= out->block_bytes)
        return NULL;
    free(out->block);
    out->block = malloc(bytes);
    out->block_bytes = out->block ? bytes : 0;
    return out->block ? NULL : cg_error_no_host_memory();
}

cgrt_error *cg_put(cg_output *out, const void *bytes, uint64_t count)
{
    uint64_t offset = out->written;
    out->written += count;
    if (only_counts(out) || !count)
        return NULL;
    if (out->file)
        return cg_file_append(out->file, bytes, count);
    if (out->memory) {
        memcpy(out->memory + offset, bytes, count);
        return NULL;
    }
    int32_t number = out->write(bytes, count, out->user_data);
    return number ? cg_error_errno(number, "the write callback failed") : NULL;
}

static cgrt_error *put_body(cg_output *out, const void *bytes, uint64_t count)
{
    for (uint64_t done = 0; done < count && !out->is_record && !only_counts(out);) {
        uint64_t blocks = out->body_done / CG_SUMMED_BLOCK;
        uint64_t piece = cg_min(count - done, (blocks + 1) * CG_SUMMED_BLOCK - out->body_done);
        out->checksum = cg_crc32(out->checksum, (const char *)bytes + done, piece);
        if (blocks < cg_sum_count(out->length))
            out->sums[blocks] = out->checksum;
        out->body_done += piece;
        done += piece;
    }
    return cg_put(out, bytes, count);
}

static cgrt_error *put_framing(cg_output *out, const void *bytes, uint64_t count)
{
    out->fingerprint = cg_fingerprint_add(out->fingerprint, bytes, count);
    return cg_put(out, bytes, count);
}

static cgrt_error *put_head(cg_output *out, const char *tag, uint32_t number, uint64_t length)
{
    cg_section_head head = {.number = number, .length = length};
    memcpy(head.tag, tag, sizeof head.tag);
    out->checksum = cg_crc32(0, &head, sizeof head);
    return put_framing(out, &head, sizeof head);
}

static cgrt_error *begin_section(cg_output *out, const char *tag, uint32_t number, uint64_t length)
{
    if (out->is_record)
        return NULL;
    out->length = length;
    out->body_done = 0;
    if (cg_sum_count(length) && !(out->sums = calloc(cg_sum_count(length), sizeof *out->sums)))
        return cg_error_no_host_memory();
    return put_head(out, tag, number, length);
}

static cgrt_error *end_section(cg_output *out)
{
    if (out->is_record)
        return NULL;
    CG_TRY(put_framing(out, &out->checksum, sizeof out->checksum));
    if (!out->sums)
        return NULL;
    const uint64_t bytes = cg_sum_count(out->length) * sizeof *out->sums;
    CG_TRY(put_head(out, CG_TAG_SUMS, 0, bytes));
    CG_TRY(cg_put(out, out->sums, bytes));
    out->checksum = cg_crc32(out->checksum, out->sums, bytes);
    free(out->sums);
    out->sums = NULL;
    return put_framing(out, &out->checksum, sizeof out->checksum);
}

cgrt_error *cg_put_section(cg_output *out, const char *tag, uint32_t number, const void *body,
                           uint64_t length)
{
    CG_TRY(begin_section(out, tag, number, length));
    CG_TRY(put_body(out, body, length));
    return end_section(out);
}

static cgrt_error *put_items(cg_output *out, uint32_t space, uint64_t item_bytes)
{
    const cg_vector_list *list = &out->vectors[space];
    uint64_t stored_bytes = list->vectors.shape.row_bytes;
    if (only_counts(out))
        return cg_put(out, NULL, list->count * item_bytes);
    for (uint64_t first = 0; first < list->count; first += list->batch) {
        uint64_t count = cg_vector_list_batch(list, first);
        CG_TRY(reserve_block(out, count * stored_bytes));
        CG_TRY(cg_vectors_download(out->work, &list->vectors, count,
                                   cg_vector_list_places(list, first), out->block));
        for (uint64_t i = 1; i < count && item_bytes < stored_bytes; i++)
            memmove(out->block + i * item_bytes, out->block + i * stored_bytes, item_bytes);
        CG_TRY(put_body(out, out->block, count * item_bytes));
        CG_TRY(cg_progress_report(&out->progress, space, first + count, list->count));
    }
    return list->count ? NULL : cg_progress_report(&out->progress, space, 0, 0);
}

static cgrt_error *put_offsets(cg_output *out, uint32_t space)
{
    const cg_vector_list *list = &out->vectors[space];
    const uint64_t bytes = (out->rows->count + 1) * sizeof(uint64_t);
    if (list->tokens.offsets)
        return cg_put_section(out, CG_TAG_OFFSETS, space, list->tokens.offsets, bytes);
    CG_TRY(reserve_block(out, bytes));
    uint64_t *offsets = (uint64_t *)out->block;
    offsets[0] = 0;
    for (uint64_t row = 0; row < out->rows->count; row++)
        offsets[row + 1] = offsets[row] + list->present[row];
    return cg_put_section(out, CG_TAG_OFFSETS, space, offsets, bytes);
}

static cgrt_error *put_attribute(cg_output *out, uint32_t attribute, const cg_row_list *rows)
{
    const uint64_t batch = BLOCK_BYTES / sizeof(uint64_t);
    CG_TRY(begin_section(out, CG_TAG_VALUES, attribute, rows->count * sizeof(uint64_t)));
    for (uint64_t first = 0; first < rows->count; first += batch) {
        uint64_t count = cg_min(rows->count - first, batch);
        if (!only_counts(out)) {
            CG_TRY(reserve_block(out, count * sizeof(uint64_t)));
            CG_TRY(cg_read_attribute(out->snapshot, out->work, attribute, count,
                                     rows->slots + first, (uint64_t *)out->block));
        }
        CG_TRY(put_body(out, out->block, count * sizeof(uint64_t)));
    }
    return end_section(out);
}

cgrt_error *cg_put_attributes(cg_output *out, const cg_row_list *rows)
{
    for (uint32_t i = 0; i < cg_snapshot_schema(out->snapshot)->attribute_count; i++)
        CG_TRY(put_attribute(out, i, rows));
    return NULL;
}

cgrt_error *cg_put_rows(cg_output *out)
{
    const cg_schema *schema = cg_snapshot_schema(out->snapshot);
    CG_TRY(cg_put_section(out, CG_TAG_IDS, 0, out->rows->ids, out->rows->count * sizeof(uint64_t)));
    for (uint32_t i = 0; i < schema->space_count; i++) {
        const cg_item_layout items = cg_item_layout_of(schema, i);
        if (items.has_offsets)
            CG_TRY(put_offsets(out, i));
        CG_TRY(begin_section(out, CG_TAG_VECTORS, i, out->vectors[i].count * items.bytes));
        CG_TRY(put_items(out, i, items.bytes));
        CG_TRY(end_section(out));
    }
    return cg_put_attributes(out, out->rows);
}

cg_saved_space cg_saved_space_of(const cg_schema *schema, uint32_t space)
{
    const cgrt_space_config *config = &schema->spaces[space];
    cg_saved_space saved = {(uint32_t)config->dim, config->metric, config->storage, config->flags,
                            ""};
    memcpy(saved.name, config->name, strlen(config->name));
    return saved;
}

cg_saved_attribute cg_saved_attribute_of(const cg_schema *schema, uint32_t attribute)
{
    cg_saved_attribute saved = {schema->attribute_types[attribute], ""};
    memcpy(saved.name, schema->attributes[attribute], strlen(schema->attributes[attribute]));
    return saved;
}
