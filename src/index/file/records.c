// A kill or a full disk cuts the last record short. A power cut can also leave some of its sectors
// blank. A record that is wrong in any other way was once acknowledged, so it is never dropped.
#include "index/file/records.h"

#include "index/file/sections.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum { SECTOR_BYTES = 512, FRAME_BYTES = sizeof(cg_record_head) + CG_CHECKSUM_BYTES };

static bool is_blank(const char *bytes, uint64_t count)
{
    return !bytes[0] && memcmp(bytes, bytes + 1, count - 1) == 0;
}

// The file's last `count` bytes start at `offset`. Is their end blank, or one of the sectors that
// the first `suspect` of them touch?
static bool has_unwritten_part(const char *bytes, uint64_t count, uint64_t offset, uint64_t suspect)
{
    for (uint64_t at = 0, end = 0; at < suspect; at = end) {
        end = cg_min(cg_round_up(offset + at + 1, SECTOR_BYTES) - offset, count);
        if (is_blank(bytes + at, end - at))
            return true;
    }
    return is_blank(bytes + count - CG_CHECKSUM_BYTES, CG_CHECKSUM_BYTES);
}

static bool has_tag(const cg_record_head *head)
{
    return memcmp(head->tag, CG_TAG_RECORD, sizeof head->tag) == 0;
}

static bool is_intact(const cg_record_head *head)
{
    return has_tag(head) && head->checksum == cg_record_head_checksum(head);
}

static bool holds_a_head(const char *bytes, uint64_t count)
{
    cg_record_head head;
    for (uint64_t at = 0; at + sizeof head <= count; at++) {
        memcpy(&head, bytes + at, sizeof head);
        if (is_intact(&head))
            return true;
    }
    return false;
}

// A path's records end where the file did when it was opened.
static cgrt_error *read_some(cg_input *input, uint64_t offset, void *bytes, uint64_t count,
                             uint64_t *got)
{
    return cg_input_read_some(input, offset, bytes,
                              cg_min(count, input->size - cg_min(offset, input->size)), got);
}

// With no length to go by, the rest of the file must show that this record is the last.
static cgrt_error *judge_broken_head(cg_input *input, const cg_file_extent *extent,
                                     const cg_record_head *head, cg_record *record)
{
    uint64_t count = sizeof *head;
    for (uint64_t room = count; count == room;) {
        if (count > CG_MOST_RECORD_BYTES + FRAME_BYTES)
            return NULL;
        char *grown = realloc(record->body, room *= 2);
        if (!grown)
            return cg_error_no_host_memory();
        record->body = grown;
        uint64_t got = 0;
        CG_TRY(read_some(input, extent->end + count, grown + count, room - count, &got));
        count += got;
    }
    memcpy(record->body, head, sizeof *head);
    bool was_written = (has_tag(head) || head->previous == extent->fingerprint) &&
                       !has_unwritten_part(record->body, count, extent->end, sizeof *head);
    if (!was_written && !holds_a_head(record->body, count))
        record->state = CG_RECORD_ABSENT;
    return NULL;
}

static cgrt_error *read_body(cg_input *input, cg_file_extent *extent, const cg_record_head *head,
                             cg_record *record)
{
    const uint64_t start = extent->end + sizeof *head;
    const uint64_t count = head->length + CG_CHECKSUM_BYTES;
    uint64_t got = 0;
    if (count <= input->size - start) {
        if (!(record->body = malloc(count)))
            return cg_error_no_host_memory();
        CG_TRY(read_some(input, start, record->body, count, &got));
    }
    if (got < count) {
        record->state = CG_RECORD_ABSENT;
        return NULL;
    }
    uint32_t checksum = 0;
    memcpy(&checksum, record->body + head->length, sizeof checksum);
    if (checksum == cg_crc32(0, record->body, head->length)) {
        record->state = CG_RECORD_WHOLE;
        record->length = head->length;
        *extent = (cg_file_extent){cg_fingerprint_after(head, checksum), extent->base_bytes,
                                   extent->end, start + count};
        return NULL;
    }
    CG_TRY(read_some(input, start + count, &(char){0}, 1, &got));
    if (!got && has_unwritten_part(record->body, count, start, count))
        record->state = CG_RECORD_ABSENT;
    return NULL;
}

static cgrt_error *read_once(cg_input *input, cg_file_extent *extent, cg_record *record)
{
    cg_record_head head;
    uint64_t got = 0;
    *record = (cg_record){.state = CG_RECORD_DAMAGED};
    CG_TRY(read_some(input, extent->end, &head, sizeof head, &got));
    if (got < sizeof head) {
        record->state = CG_RECORD_ABSENT;
        return NULL;
    }
    if (!is_intact(&head))
        return judge_broken_head(input, extent, &head, record);
    bool fits = head.previous == extent->fingerprint && head.length <= CG_MOST_RECORD_BYTES;
    return fits ? read_body(input, extent, &head, record) : NULL;
}

// A writer may be putting a new record in place of a torn one, so a reader can meet half of each.
cgrt_error *cg_record_read(cg_input *input, cg_file_extent *extent, cg_record *record)
{
    enum { TRIES = 3 };
    for (int tries = 1;; tries++) {
        CG_TRY(read_once(input, extent, record));
        struct stat status;
        if (record->state != CG_RECORD_DAMAGED || tries == TRIES || input->descriptor < 0 ||
            fstat(input->descriptor, &status) != 0)
            return NULL;
        input->size = (uint64_t)status.st_size;
        free(record->body);
    }
}

// A record's head holds the fingerprint of all before it, so the last one stands for the file.
static cgrt_error *read_fingerprint(cg_input *input, const cg_file_extent *extent,
                                    uint64_t *fingerprint)
{
    if (!extent->last_record)
        return cg_sections_fingerprint(input, extent->base_bytes, fingerprint);
    cg_record_head head;
    uint32_t checksum = 0;
    CG_TRY(cg_input_read(input, extent->last_record, &head, sizeof head));
    CG_TRY(cg_input_read(input, extent->end - sizeof checksum, &checksum, sizeof checksum));
    *fingerprint = cg_fingerprint_after(&head, checksum);
    return NULL;
}

cgrt_error *cg_file_matches(cg_input *input, const cg_file_extent *extent, bool *matches)
{
    uint64_t fingerprint = 0;
    *matches = false;
    if (input->size < extent->end)
        return NULL;
    CG_TRY(read_fingerprint(input, extent, &fingerprint));
    if (fingerprint != extent->fingerprint)
        return NULL;
    cg_file_extent further = *extent;
    cg_record next;
    cgrt_error *error = cg_record_read(input, &further, &next);
    *matches = next.state == CG_RECORD_ABSENT;
    free(next.body);
    return error;
}
