#include "index/file/record_output.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static cg_record_summary summary_of(const cg_new_record *record)
{
    const cg_snapshot *snapshot = record->out.snapshot;
    const cg_schema *schema = cg_snapshot_schema(snapshot);
    return (cg_record_summary){snapshot->view.live_count,
                               snapshot->mark,
                               snapshot->next_id,
                               schema->space_count - record->before.space_count,
                               schema->attribute_count - record->before.attribute_count,
                               record->changes.removed_count,
                               record->changes.written.count,
                               record->changes.relabelled.count};
}

static cgrt_error *put_additions(cg_output *out, const cg_file_state *before)
{
    const cg_schema *schema = cg_snapshot_schema(out->snapshot);
    for (uint32_t i = before->space_count; i < schema->space_count; i++) {
        const cg_saved_space space = cg_saved_space_of(schema, i);
        CG_TRY(cg_put(out, &space, sizeof space));
        CG_TRY(cg_put(out, &schema->spaces[i].placement, sizeof(cgrt_placement)));
    }
    for (uint32_t i = before->attribute_count; i < schema->attribute_count; i++) {
        const cg_saved_attribute attribute = cg_saved_attribute_of(schema, i);
        CG_TRY(cg_put(out, &attribute, sizeof attribute));
    }
    return NULL;
}

static cgrt_error *put_body(cg_new_record *record)
{
    cg_output *out = &record->out;
    const cg_changes *changes = &record->changes;
    const cg_record_summary summary = summary_of(record);
    out->written = sizeof(cg_record_head);
    CG_TRY(cg_put(out, &summary, sizeof summary));
    CG_TRY(put_additions(out, &record->before));
    CG_TRY(cg_put(out, changes->removed, summary.removed * sizeof(uint64_t)));
    CG_TRY(cg_put_rows(out));
    CG_TRY(cg_put(out, changes->relabelled.ids, summary.relabelled * sizeof(uint64_t)));
    return cg_put_attributes(out, &changes->relabelled);
}

cgrt_error *cg_new_record_open(cg_new_record *record, const cg_file_state *before,
                               const cg_snapshot *snapshot, cg_index_work *work)
{
    *record = (cg_new_record){*before, .out = {snapshot, work, .is_record = true}};
    CG_TRY(cg_changes_open(&record->changes, snapshot, before->version));
    if (!record->changes.is_known)
        return NULL;
    const cg_record_summary summary = summary_of(record);
    if (summary.mark != before->mark || summary.next_id != before->next_id || summary.new_spaces ||
        summary.new_attributes || summary.removed || summary.written || summary.relabelled) {
        CG_TRY(cg_output_open(&record->out, &record->changes.written));
        CG_TRY(put_body(record));
        record->bytes = record->out.written + CG_CHECKSUM_BYTES;
    }
    record->is_possible = record->bytes <= CG_MOST_RECORD_BYTES;
    return NULL;
}

void cg_new_record_close(cg_new_record *record)
{
    free(record->out.memory);
    cg_output_close(&record->out);
    cg_changes_close(&record->changes);
}

static cgrt_error *assemble(cg_new_record *record, cg_file_extent *extent)
{
    char *bytes = record->out.memory = malloc(record->bytes);
    if (!bytes)
        return cg_error_no_host_memory();
    CG_TRY(put_body(record));
    cg_record_head head = {CG_TAG_RECORD, .length = record->out.written - sizeof head,
                           .previous = extent->fingerprint};
    head.checksum = cg_record_head_checksum(&head);
    memcpy(bytes, &head, sizeof head);
    const uint32_t checksum = cg_crc32(0, bytes + sizeof head, head.length);
    *extent = (cg_file_extent){cg_fingerprint_after(&head, checksum), extent->base_bytes,
                               extent->end, extent->end + record->bytes};
    return cg_put(&record->out, &checksum, sizeof checksum);
}

static bool write_at(int descriptor, const void *bytes, uint64_t count, uint64_t offset)
{
    for (uint64_t done = 0; done < count;) {
        ssize_t put =
            pwrite(descriptor, (const char *)bytes + done, count - done, (off_t)(offset + done));
        if (put < 0 && errno != EINTR)
            return false;
        done += put > 0 ? (uint64_t)put : 0;
    }
    return true;
}

cgrt_error *cg_new_record_append(cg_new_record *record, int descriptor, const char *path,
                                 cg_file_state *after)
{
    const cg_file_state before = record->before;
    *after = before;
    cg_file_state_describe(after, record->out.snapshot);
    if (record->bytes)
        CG_TRY(assemble(record, &after->extent));
    else if (before.is_synced)
        return NULL;
    after->announces_records = after->extent.last_record != 0;
    if (write_at(descriptor, record->out.memory, record->bytes, before.extent.end) &&
        (!after->announces_records || before.announces_records ||
         write_at(descriptor, &(uint8_t){CG_RECORDS_FOLLOW}, 1,
                  offsetof(cg_file_header, records_follow))) &&
        fdatasync(descriptor) == 0)
        return NULL;
    cgrt_error *error = cg_error_errno(errno, "%s", path);
    // If this fails too, what is left is torn, or else makes the next save conflict.
    if (ftruncate(descriptor, (off_t)before.extent.end) != 0)
        cg_log_and_drop(cg_error_errno(errno, "%s", path));
    return error;
}
