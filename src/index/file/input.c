#include "index/file/input.h"

#include "core/checksum.h"
#include "index/area.h"
#include "index/file/direct.h"
#include "memory/direct_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// So many bytes are still in the cache when they are summed.
#define SUMMED_BYTES (256 * CG_KIB)

// Without O_NONBLOCK, a named pipe would hang instead of being refused.
#define OPEN_FLAGS (O_CLOEXEC | O_NONBLOCK)

static cgrt_error *examine(cg_input *input)
{
    struct stat status;
    if (input->descriptor < 0 || fstat(input->descriptor, &status) != 0)
        return cg_error_errno(errno, "%s", input->name);
    input->size = (uint64_t)status.st_size;
    input->has_other_links = status.st_nlink > 1;
    return S_ISREG(status.st_mode)
               ? NULL
               : cg_error(CGRT_ERROR_IO, "%s is not a regular file", input->name);
}

cgrt_error *cg_input_open(cg_input *input, const cgrt_load_desc *desc)
{
    *input = (cg_input){desc, desc->path ? desc->path : "the data", .descriptor = -1,
                        .size = desc->memory ? desc->bytes : CG_UNKNOWN_SIZE};
    if (!desc->path)
        return NULL;
    input->descriptor = open(desc->path, O_RDONLY | OPEN_FLAGS);
    return examine(input);
}

cgrt_error *cg_input_open_place(cg_input *input, const cg_file_place *place, int access)
{
    static const cgrt_load_desc plain_file;
    *input = (cg_input){&plain_file, place->path,
                        .descriptor =
                            openat(place->folder, cg_file_place_name(place), access | OPEN_FLAGS)};
    return input->descriptor < 0 && errno == ENOENT ? NULL : examine(input);
}

void cg_input_close(cg_input *input)
{
    cg_direct_file_close(input->direct_file);
    cg_close(input->descriptor);
}

cgrt_error *cg_input_damaged(const cg_input *input, const char *how)
{
    return cg_error(CGRT_ERROR_IO, "%s is damaged: %s", input->name, how);
}

static cgrt_error *call_back(cg_input *input, void *bytes, uint64_t capacity, uint64_t *got)
{
    *got = 0;
    int32_t number = input->desc->read(bytes, capacity, got, input->desc->user_data);
    if (number)
        return cg_error_errno(number, "the read callback failed");
    if (*got > capacity)
        return cg_invalid("the read callback gave %" PRIu64 " bytes, with room for %" PRIu64, *got,
                          capacity);
    input->position += *got;
    return NULL;
}

// Gives 0 bytes only at the end.
static cgrt_error *read_once(cg_input *input, uint64_t offset, void *bytes, uint64_t count,
                             uint64_t *got)
{
    if (input->desc->read) {
        while (input->position < offset) {
            char skipped[8192];
            CG_TRY(
                call_back(input, skipped, cg_min(offset - input->position, sizeof skipped), got));
            if (!*got)
                return NULL;
        }
        return call_back(input, bytes, count, got);
    }
    if (input->desc->memory) {
        offset = cg_min(offset, input->size);
        *got = cg_min(count, input->size - offset);
        memcpy(bytes, (const char *)input->desc->memory + offset, *got);
        return NULL;
    }
    ssize_t result = TEMP_FAILURE_RETRY(pread(input->descriptor, bytes, count, (off_t)offset));
    *got = result > 0 ? (uint64_t)result : 0;
    return result < 0 ? cg_error_errno(errno, "%s", input->name) : NULL;
}

cgrt_error *cg_input_read_some(cg_input *input, uint64_t offset, void *bytes, uint64_t count,
                               uint64_t *got)
{
    *got = 0;
    for (uint64_t more = 1; *got < count && more; *got += more)
        CG_TRY(read_once(input, offset + *got, (char *)bytes + *got, count - *got, &more));
    return NULL;
}

cgrt_error *cg_input_read(cg_input *input, uint64_t offset, void *bytes, uint64_t count)
{
    uint64_t got = 0;
    CG_TRY(cg_input_read_some(input, offset, bytes, count, &got));
    return got == count ? NULL : cg_input_damaged(input, "it is truncated");
}

typedef struct upload {
    cg_feed feed;
    cgrt_context *context;
    cg_input *input;
    uint64_t offset;
    char *destination;
    uint64_t bytes;
    uint64_t piece_bytes;
    _Atomic uint64_t taken;
    _Atomic uint32_t checksum;
    cgrt_error *_Atomic error;
} upload;

static bool next_piece(cg_feed *feed, cg_piece *piece)
{
    upload *job = (upload *)feed;
    uint64_t start = atomic_fetch_add(&job->taken, job->piece_bytes);
    if (start >= job->bytes || job->error)
        return false;
    *piece = (cg_piece){job->destination + start, cg_min(job->bytes - start, job->piece_bytes),
                        true, .offset = start};
    return true;
}

static void note_result(cg_feed *feed, const cg_piece *piece, cgrt_error *error)
{
    (void)piece;
    cgrt_error *none = NULL;
    if (error && !atomic_compare_exchange_strong(&((upload *)feed)->error, &none, error))
        cgrt_error_destroy(error);
}

static uint64_t read_piece(cg_feed *feed, const cg_piece *piece, char *block)
{
    upload *job = (upload *)feed;
    uint32_t checksum = 0;
    for (uint64_t done = 0; done < piece->bytes; done += SUMMED_BYTES) {
        uint64_t count = cg_min(piece->bytes - done, SUMMED_BYTES);
        cgrt_error *error =
            cg_input_read(job->input, job->offset + piece->offset + done, block + done, count);
        if (error) {
            note_result(feed, piece, error);
            return done;
        }
        checksum = cg_crc32(checksum, block + done, count);
    }
    job->checksum ^= cg_crc32_share(checksum, job->bytes - piece->offset - piece->bytes);
    return piece->bytes;
}

static void read_in_place(void *argument, uint64_t item, unsigned slot)
{
    (void)item;
    (void)slot;
    for (cg_piece piece; next_piece(argument, &piece);)
        read_piece(argument, &piece, piece.device);
}

// A worker that gets no channel leaves its share to the others.
static void read_through_channel(void *argument, uint64_t item, unsigned slot)
{
    (void)item;
    (void)slot;
    upload *job = argument;
    cg_thread_state saved;
    cg_channel *channel = NULL;
    if (job->taken >= job->bytes || cg_log_and_drop(cg_enter(job->context, NULL, &saved)))
        return;
    if (!cg_log_and_drop(cg_staging_take(job->context, &channel))) {
        cg_channel_run(channel, &job->feed);
        cg_staging_give(job->context, channel);
    }
    cg_leave(job->context, &saved);
}

// The callback runs on the calling thread only.
static void run(upload *job, void (*body)(void *argument, uint64_t item, unsigned slot))
{
    cg_workers *workers = job->context->workers;
    uint64_t threads = cg_min(cg_workers_width(workers), CG_STAGING_CHANNELS);
    job->piece_bytes = cg_piece_bytes(job->bytes, threads);
    if (job->input->desc->read)
        body(job, 0, 0);
    else
        cg_workers_run(workers, cg_min(threads, cg_div_ceil(job->bytes, job->piece_bytes)), body,
                       job);
}

static cgrt_error *read_through_host(upload *job, cg_index_work *work, void *device)
{
    job->destination = malloc(job->bytes);
    if (!job->destination)
        return cg_error_no_host_memory();
    run(job, read_in_place);
    cgrt_error *error =
        job->error ? NULL : cg_copy(work->call.stream, device, job->destination, job->bytes, true);
    free(job->destination);
    return error;
}

cgrt_error *cg_input_upload(cg_input *input, cg_index_work *work, uint64_t offset, void *device,
                            uint64_t count, uint32_t *checksum)
{
    upload job = {.feed = {next_piece, read_piece, note_result},
                  .context = work->call.stream->context,
                  .input = input,
                  .offset = offset,
                  .destination = device,
                  .bytes = count};
    CG_TRY(cg_work_wait(work));
    bool direct = false;
    CG_TRY(cg_input_upload_direct(input, work, offset, device, count, checksum, &direct));
    if (direct) {
        input->route |= CGRT_ROUTE_CUFILE;
        return NULL;
    }
    input->route |= (input->desc->path ? CGRT_ROUTE_PAGE_CACHE : 0) |
                    (cg_device_has_own_memory(job.context) ? CGRT_ROUTE_STAGED : 0);
    // A callback may use the context, so no channel is held while it runs.
    if (!cg_device_has_own_memory(job.context))
        run(&job, read_in_place);
    else if (count >= CG_STAGING_BLOCK && !input->desc->read)
        run(&job, read_through_channel);
    if (!job.taken)
        CG_TRY(read_through_host(&job, work, device));
    *checksum = job.checksum;
    return job.error;
}
