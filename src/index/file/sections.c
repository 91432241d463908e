#include "index/file/sections.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define SKIPPED_BYTES CG_MIB

static void note_bytes(cg_sections *file, uint32_t checksum, uint64_t count)
{
    file->offset += count;
    file->body_share ^= cg_crc32_share(checksum, file->body_end - file->offset);
}

cgrt_error *cg_section_read(cg_sections *file, void *bytes, uint64_t count, bool owned)
{
    CG_TRY(cg_input_read(&file->input, file->offset, bytes, count));
    note_bytes(file, owned ? cg_crc32(0, bytes, count) : 0, count);
    return NULL;
}

cgrt_error *cg_section_upload(cg_sections *file, cg_index_work *work, void *device, uint64_t count)
{
    uint32_t checksum = 0;
    CG_TRY(cg_input_upload(&file->input, work, file->offset, device, count, &checksum));
    note_bytes(file, checksum, count);
    return NULL;
}

cgrt_error *cg_section_skip(cg_sections *file, uint64_t count)
{
    if (file->sliced || !count) {
        file->offset += count;
        return NULL;
    }
    void *block = malloc(cg_min(count, SKIPPED_BYTES));
    cgrt_error *error = block ? NULL : cg_error_no_host_memory();
    for (uint64_t done = 0; done < count && !error; done += SKIPPED_BYTES)
        error = cg_section_read(file, block, cg_min(count - done, SKIPPED_BYTES), true);
    free(block);
    return error;
}

static cgrt_error *leave_section(cg_sections *file)
{
    uint32_t recorded = 0;
    CG_TRY(cg_section_skip(file, file->body_end - file->offset));
    CG_TRY(cg_input_read(&file->input, file->offset, &recorded, sizeof recorded));
    file->offset += sizeof recorded;
    uint32_t residue = file->body_share;
    if (!file->sliced || file->input.desc->part == 0)
        residue ^= file->head_share ^ recorded;
    if (!file->sliced && residue)
        return cg_input_damaged(&file->input, "its checksum does not match");
    // Weighed by its place, so that the same damage in two sections does not cancel.
    file->residue ^= cg_crc32_share(residue, file->file_bytes - file->offset);
    return NULL;
}

static void enter_body(cg_sections *file, const void *head, uint64_t head_bytes)
{
    file->offset += head_bytes;
    file->body_end = file->offset + file->head.length;
    file->head_share = cg_crc32_share(cg_crc32(0, head, head_bytes), file->head.length);
    file->body_share = 0;
    file->sliced = false;
}

// Another program may have used the same tag, so anything that does not fit is merely unknown.
static cgrt_error *read_optional(cg_sections *file)
{
    const cg_section_head *head = &file->head;
    if (!file->has_reached_ids && cg_section_is(file, CG_TAG_NEXT_ID) && !head->number &&
        head->length == sizeof file->next_id)
        return cg_section_read(file, &file->next_id, sizeof file->next_id, true);
    if (!file->has_reached_ids && cg_section_is(file, CG_TAG_ON_HOST) &&
        head->number < CG_MAX_SPACES && !head->length)
        file->is_on_host[head->number] = true;
    else
        file->has_unknown_section = true;
    return NULL;
}

static cgrt_error *enter_section(cg_sections *file)
{
    cg_section_head *head = &file->head;
    for (;;) {
        *head = (cg_section_head){0};
        uint64_t left = file->file_bytes - file->offset;
        if (!left)
            return NULL;
        if (left >= sizeof *head + CG_CHECKSUM_BYTES)
            CG_TRY(cg_input_read(&file->input, file->offset, head, sizeof *head));
        if (!head->tag[0] || head->length > left - sizeof *head - CG_CHECKSUM_BYTES)
            return cg_input_damaged(&file->input, "a section's head is out of range");
        enter_body(file, head, sizeof *head);
        bool optional = head->tag[0] >= 'a' && head->tag[0] <= 'z';
        file->has_reached_ids |= cg_section_is(file, CG_TAG_IDS);
        if (!optional)
            return NULL;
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
    if (!header->version || header->count > CGRT_INDEX_MAX_ROWS || header->reserved)
        return 0;
    if (header->version > 1)
        return header->metric || header->file_bytes <= sizeof *header ||
                       header->file_bytes > INT64_MAX
                   ? 0
                   : header->file_bytes;
    const cg_space_shape shape = {.dim = header->first_version.dim,
                                  .storage = header->first_version.storage};
    if (header->metric > CGRT_METRIC_L2 || shape.storage >= CG_STORAGE_TYPES || shape.dim < 1 ||
        shape.dim > CGRT_INDEX_MAX_DIM)
        return 0;
    return sizeof *header + header->count * (sizeof(uint64_t) + cg_file_vector_bytes(&shape)) +
           CG_CHECKSUM_BYTES;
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
    if (header->checksum != cg_header_checksum(header))
        return cg_input_damaged(input, "its header's checksum does not match");
    if (!(file->file_bytes = claimed_size(header)))
        return cg_input_damaged(input, "its header is out of range");
    if (input->size != CG_UNKNOWN_SIZE && input->size != file->file_bytes)
        return cg_input_damaged(input, file->file_bytes > input->size
                                           ? "it is truncated"
                                           : "it is longer than its header says");
    if (header->version > 1) {
        file->offset = sizeof *header;
        return enter_section(file);
    }
    file->head.length = file->file_bytes - sizeof *header - CG_CHECKSUM_BYTES;
    enter_body(file, header, sizeof *header);
    return NULL;
}

// FNV-1a. A CRC would not do: that of a header with its own CRC is always the same.
static cgrt_error *read_and_hash(cg_input *input, uint64_t offset, void *bytes, uint64_t count,
                                 uint64_t *hash)
{
    uint64_t got = 0;
    CG_TRY(cg_input_read_some(input, offset, bytes, count, &got));
    for (uint64_t i = 0; i < got; i++)
        *hash = (*hash ^ ((const uint8_t *)bytes)[i]) * 0x100000001B3;
    return NULL;
}

cgrt_error *cg_file_fingerprint(int descriptor, const char *name, uint64_t *fingerprint)
{
    struct stat status;
    if (fstat(descriptor, &status) != 0)
        return cg_error_errno(errno, "%s", name);
    const uint64_t size = (uint64_t)status.st_size;
    cg_input input = {&(cgrt_load_desc){0}, name, descriptor, .size = size};
    cg_file_header header = {0};
    uint32_t checksum = 0;
    *fingerprint = 0xCBF29CE484222325 ^ size;
    CG_TRY(read_and_hash(&input, 0, &header, sizeof header, fingerprint));
    for (uint64_t offset = sizeof header; header.version > 1 && offset < size;) {
        cg_section_head head = {0};
        CG_TRY(read_and_hash(&input, offset, &head, sizeof head, fingerprint));
        if (!head.tag[0] || head.length > size)
            break;
        offset += sizeof head + head.length + sizeof checksum;
        CG_TRY(read_and_hash(&input, offset - sizeof checksum, &checksum, sizeof checksum,
                             fingerprint));
    }
    // A version 1 file has its one checksum there.
    return read_and_hash(&input, size - cg_min(size, sizeof checksum), &checksum, sizeof checksum,
                         fingerprint);
}
