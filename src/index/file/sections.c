#include "index/file/sections.h"

#include <stdlib.h>
#include <string.h>

#define SKIPPED_BYTES CG_MIB

cgrt_error *cg_section_read(cg_sections *file, void *bytes, uint64_t count)
{
    CG_TRY(cg_input_read(&file->input, file->offset, bytes, count));
    file->offset += count;
    file->checksum = cg_crc32(file->checksum, bytes, count);
    return NULL;
}

cgrt_error *cg_section_upload(cg_sections *file, cg_index_work *work, void *device, uint64_t count)
{
    uint32_t checksum = 0;
    CG_TRY(cg_input_upload(&file->input, work, file->offset, device, count, &checksum));
    file->offset += count;
    file->checksum = cg_crc32_share(file->checksum, count) ^ checksum;
    return NULL;
}

static cgrt_error *read_up_to(cg_sections *file, uint64_t end)
{
    if (file->offset == end)
        return NULL;
    void *block = malloc(cg_min(end - file->offset, SKIPPED_BYTES));
    cgrt_error *error = block ? NULL : cg_error_no_host_memory();
    while (file->offset < end && !error)
        error = cg_section_read(file, block, cg_min(end - file->offset, SKIPPED_BYTES));
    free(block);
    return error;
}

static cgrt_error *check_sum(cg_sections *file, uint32_t recorded)
{
    return recorded == file->checksum
               ? NULL
               : cg_input_damaged(&file->input, "its checksum does not match");
}

static cgrt_error *read_sum_after(cg_sections *file, uint64_t blocks, uint32_t *sum)
{
    const uint64_t sums = file->body_end + CG_CHECKSUM_BYTES + sizeof(cg_section_head);
    return cg_input_read(&file->input, sums + (blocks - 1) * sizeof *sum, sum, sizeof *sum);
}

cgrt_error *cg_section_skip(cg_sections *file, uint64_t count)
{
    const uint64_t body = file->body_end - file->head.length;
    const uint64_t end = file->offset + count;
    const uint64_t from = cg_div_ceil(file->offset - body, CG_SUMMED_BLOCK);
    const uint64_t to = cg_min((end - body) / CG_SUMMED_BLOCK, cg_sum_count(file->head.length));
    if (file->may_jump && from < to) {
        CG_TRY(read_up_to(file, body + from * CG_SUMMED_BLOCK));
        uint32_t recorded = file->checksum;
        if (from)
            CG_TRY(read_sum_after(file, from, &recorded));
        CG_TRY(check_sum(file, recorded));
        CG_TRY(read_sum_after(file, to, &file->checksum));
        file->offset = body + to * CG_SUMMED_BLOCK;
    }
    return read_up_to(file, end);
}

static cgrt_error *leave_section(cg_sections *file)
{
    uint32_t recorded = 0;
    CG_TRY(cg_section_skip(file, file->body_end - file->offset));
    CG_TRY(cg_input_read(&file->input, file->offset, &recorded, sizeof recorded));
    file->offset += sizeof recorded;
    file->extent.fingerprint =
        cg_fingerprint_add(file->extent.fingerprint, &recorded, sizeof recorded);
    return check_sum(file, recorded);
}

static void enter_body(cg_sections *file, const void *head, uint64_t head_bytes)
{
    file->offset += head_bytes;
    file->body_end = file->offset + file->head.length;
    file->checksum = cg_crc32(0, head, head_bytes);
    file->may_jump = false;
}

static bool are_sums(const cg_sections *file, const cg_section_head *head)
{
    return file->header.version > 2 && memcmp(head->tag, CG_TAG_SUMS, sizeof head->tag) == 0;
}

// A callback gives every byte anyway, and cannot come back from looking ahead.
static cgrt_error *look_for_sums(cg_sections *file)
{
    const uint64_t sums = cg_sum_count(file->head.length);
    if (!sums || file->input.desc->parts == 1 || file->input.desc->read)
        return NULL;
    cg_section_head next = {0};
    uint64_t got = 0;
    CG_TRY(cg_input_read_some(&file->input, file->body_end + CG_CHECKSUM_BYTES, &next, sizeof next,
                              &got));
    file->may_jump = are_sums(file, &next) && next.length == sums * CG_CHECKSUM_BYTES;
    return NULL;
}

// Another program may have used the same tag, so anything that does not fit is merely unknown.
static cgrt_error *read_optional(cg_sections *file)
{
    const cg_section_head *head = &file->head;
    if (!file->has_reached_ids && cg_section_is(file, CG_TAG_NEXT_ID) && !head->number &&
        head->length == sizeof file->next_id)
        return cg_section_read(file, &file->next_id, sizeof file->next_id);
    if (!file->has_reached_ids && cg_section_is(file, CG_TAG_ON_HOST) &&
        head->number < CG_MAX_SPACES && !head->length)
        file->is_on_host[head->number] = true;
    else if (!are_sums(file, head))
        file->has_unknown_section = true;
    return NULL;
}

static cgrt_error *enter_section(cg_sections *file)
{
    cg_section_head *head = &file->head;
    for (;;) {
        *head = (cg_section_head){0};
        uint64_t left = file->extent.base_bytes - file->offset;
        if (!left)
            return NULL;
        if (left >= sizeof *head + CG_CHECKSUM_BYTES)
            CG_TRY(cg_input_read(&file->input, file->offset, head, sizeof *head));
        if (!head->tag[0] || head->length > left - sizeof *head - CG_CHECKSUM_BYTES)
            return cg_input_damaged(&file->input, "a section's head is out of range");
        enter_body(file, head, sizeof *head);
        file->extent.fingerprint = cg_fingerprint_add(file->extent.fingerprint, head, sizeof *head);
        bool optional = head->tag[0] >= 'a' && head->tag[0] <= 'z';
        file->has_reached_ids |= cg_section_is(file, CG_TAG_IDS);
        if (!optional)
            return look_for_sums(file);
        CG_TRY(read_optional(file));
        CG_TRY(leave_section(file));
    }
}

cgrt_error *cg_sections_next(cg_sections *file)
{
    CG_TRY(leave_section(file));
    return enter_section(file);
}

bool cg_section_is(const cg_sections *file, const char *tag)
{
    return memcmp(file->head.tag, tag, sizeof file->head.tag) == 0;
}

cgrt_error *cg_section_refuse(cg_sections *file, const char *how)
{
    cgrt_error *error = file->offset <= file->body_end ? leave_section(file) : NULL;
    return error ? error : cg_input_damaged(&file->input, how);
}

cgrt_error *cg_section_unexpected(cg_sections *file)
{
    static const char *const known[] = {CG_TAG_SPACE,   CG_TAG_ATTRIBUTE, CG_TAG_MARK,  CG_TAG_IDS,
                                        CG_TAG_OFFSETS, CG_TAG_VECTORS,   CG_TAG_VALUES};
    bool is_new = file->head.tag[0];
    for (size_t i = 0; i < CG_COUNT(known); i++)
        is_new &= !cg_section_is(file, known[i]);
    if (!is_new)
        return cg_section_refuse(file, "a section is missing or out of place");
    cgrt_error *error = leave_section(file);
    return error ? error
                 : cg_error(CGRT_ERROR_UNSUPPORTED,
                            "%s has a section that cgrt %s does not know; upgrade the library",
                            file->input.name, cgrt_version());
}

cgrt_error *cg_section_expect(cg_sections *file, const char *tag, uint32_t number, uint64_t least,
                              uint64_t most)
{
    if (!cg_section_is(file, tag) || file->head.number != number)
        return cg_section_unexpected(file);
    if (file->head.length < least || file->head.length > most)
        return cg_section_refuse(file, "a section has the wrong length");
    return NULL;
}

// 0 for a header that is out of range.
static uint64_t claimed_size(const cg_file_header *header)
{
    if (!header->version || header->count > CGRT_INDEX_MAX_ROWS || header->reserved[0] ||
        header->reserved[1] || header->reserved[2] ||
        (header->records_follow &&
         (header->records_follow != CG_RECORDS_FOLLOW || header->version < 3)))
        return 0;
    if (header->version > 1)
        return header->metric || header->base_bytes <= sizeof *header ||
                       header->base_bytes > INT64_MAX
                   ? 0
                   : header->base_bytes;
    const uint64_t dim = header->first_version.dim;
    const uint32_t storage = header->first_version.storage;
    if (header->metric > CGRT_METRIC_L2 || storage >= CG_STORAGE_TYPES || dim < 1 ||
        dim > CGRT_INDEX_MAX_DIM)
        return 0;
    return sizeof *header + CG_CHECKSUM_BYTES +
           header->count * (sizeof(uint64_t) + dim * cg_traits_of(storage).value_bytes);
}

// Nothing is allocated for a count that the file's size does not bear out.
cgrt_error *cg_sections_open(cg_sections *file, const cgrt_load_desc *desc)
{
    cg_input *input = &file->input;
    cg_file_header *header = &file->header;
    uint64_t got = 0;
    *file = (cg_sections){.offset = 0};
    CG_TRY(cg_input_open(input, desc));
    CG_TRY(cg_input_read_some(input, 0, header, sizeof *header, &got));
    if (memcmp(header->magic, CG_INDEX_MAGIC, sizeof header->magic) != 0)
        return cg_error(CGRT_ERROR_IO, "%s is not a cgrt index", input->name);
    if (header->version > CG_FORMAT_VERSION)
        return cg_error(
            CGRT_ERROR_UNSUPPORTED,
            "%s has format version %u, but cgrt %s reads up to version %d; upgrade the library",
            input->name, header->version, cgrt_version(), CG_FORMAT_VERSION);
    if (got < sizeof *header)
        return cg_input_damaged(input, "it is truncated");
    if (header->checksum != cg_header_checksum(*header))
        return cg_input_damaged(input, "its header's checksum does not match");
    const uint64_t size = claimed_size(header);
    if (!size)
        return cg_input_damaged(input, "its header is out of range");
    if (size > input->size)
        return cg_input_damaged(input, "it is truncated");
    if (input->size != CG_UNKNOWN_SIZE && size < input->size && header->version < 3)
        return cg_input_damaged(input, "it is longer than its header says");
    file->extent = (cg_file_extent){cg_fingerprint_begin(*header), size, .end = size};
    if (header->version > 1) {
        file->offset = sizeof *header;
        return enter_section(file);
    }
    file->head.length = size - sizeof *header - CG_CHECKSUM_BYTES;
    enter_body(file, header, sizeof *header);
    return NULL;
}

static cgrt_error *read_and_hash(cg_input *input, uint64_t offset, void *bytes, uint64_t count,
                                 uint64_t *hash)
{
    uint64_t got = 0;
    CG_TRY(cg_input_read_some(input, offset, bytes, count, &got));
    *hash = cg_fingerprint_add(*hash, bytes, got);
    return NULL;
}

cgrt_error *cg_sections_fingerprint(cg_input *input, uint64_t base_bytes, uint64_t *fingerprint)
{
    cg_file_header header = {0};
    uint32_t checksum = 0;
    uint64_t got = 0;
    CG_TRY(cg_input_read_some(input, 0, &header, sizeof header, &got));
    *fingerprint = cg_fingerprint_begin(header);
    if (header.version == 1)
        return read_and_hash(input, base_bytes - sizeof checksum, &checksum, sizeof checksum,
                             fingerprint);
    for (uint64_t offset = sizeof header; offset < base_bytes;) {
        cg_section_head head = {0};
        CG_TRY(read_and_hash(input, offset, &head, sizeof head, fingerprint));
        if (!head.tag[0] || head.length > base_bytes)
            break;
        offset += sizeof head + head.length + sizeof checksum;
        CG_TRY(read_and_hash(input, offset - sizeof checksum, &checksum, sizeof checksum,
                             fingerprint));
    }
    return NULL;
}
