#include "index/work.h"

#include "index/area.h"
#include "index/transport.h"
#include "stream/power.h"

#include <string.h>

// Other threads' copies get their turn after so many bytes.
#define DOWNLOAD_PIECE (2 * CG_MIB)
// Asking a hook waits for the device, which less work than this is not worth.
#define LEAST_SLICE (16 * CG_MIB)

cg_index_work cg_work_begin(cgrt_stream *stream)
{
    cg_power_launching(stream->context);
    return (cg_index_work){.call = cg_kernel_call_on(stream, 1)};
}

cgrt_error *cg_work_end(cg_index_work *work, cgrt_error *error)
{
    error = cg_work_release(work, error);
    cg_power_launched(work->call.stream);
    return cg_first_error(error, cg_work_wait(work));
}

static cgrt_error *free_buffer(cg_index_work *work, cg_buffer_use use)
{
    cgrt_stream *stream = work->call.stream;
    if (!work->buffers[use])
        return NULL;
    CG_TRY(cg_kernel_call_join(&work->call));
    CG_TRY(cg_pool_free(stream->context->memory->scratch, stream, work->buffers[use]));
    work->buffers[use] = NULL;
    work->sizes[use] = 0;
    return NULL;
}

cgrt_error *cg_work_release(cg_index_work *work, cgrt_error *error)
{
    for (cg_buffer_use use = 0; use < CG_BUFFER_USES; use++)
        error = cg_first_error(error, free_buffer(work, use));
    return error;
}

cgrt_error *cg_work_wait(cg_index_work *work)
{
    CG_TRY(cg_kernel_call_join(&work->call));
    return cg_stream_synchronize(work->call.stream);
}

cgrt_error *cg_pace_ask(const cg_pace *pace)
{
    uint64_t total = cg_max(pace->total, 1);
    double share = pace->stages ? pace->stages_done / pace->stages : 0;
    return cg_report(pace->hook, pace->user_data,
                     cg_min((uint64_t)(share * (double)total), total - 1), total);
}

cgrt_error *cg_pace_finish(const cg_pace *pace)
{
    return cg_report(pace->hook, pace->user_data, pace->total, pace->total);
}

cgrt_error *cg_work_step(cg_index_work *work, uint64_t bytes, double share)
{
    cg_pace *pace = &work->pace;
    pace->stages_done += share;
    pace->bytes_since_asking += bytes;
    if (!pace->hook || pace->bytes_since_asking < LEAST_SLICE)
        return NULL;
    pace->bytes_since_asking = 0;
    CG_TRY(cg_work_wait(work));
    return cg_pace_ask(pace);
}

cgrt_error *cg_work_edit(cg_index_work *work, cg_edit_rows job)
{
    return job.count ? work->call.ops->index.edit_rows(work->call.queue, &job) : NULL;
}

cgrt_error *cg_work_buffer(cg_index_work *work, cg_buffer_use use, uint64_t bytes, void **buffer)
{
    cgrt_stream *stream = work->call.stream;
    if (bytes > work->sizes[use]) {
        CG_TRY(free_buffer(work, use));
        uint64_t size = cg_round_up(bytes, 4 * CG_KIB);
        CG_TRY(cg_pool_alloc(stream->context->memory->scratch, stream, size, &work->buffers[use]));
        work->sizes[use] = size;
        CG_TRY(cg_kernel_call_fork(&work->call));
    }
    *buffer = work->buffers[use];
    return NULL;
}

cgrt_error *cg_work_upload(cg_index_work *work, cg_buffer_use use, const void *host, uint64_t bytes,
                           void **buffer)
{
    CG_TRY(cg_work_buffer(work, use, bytes, buffer));
    if (cg_is_gpu(work->call.stream->context))
        return work->call.ops->memory.copy(work->call.queue, *buffer, host, bytes);
    // The CPU backend's own copy would read the list later, when it may be gone.
    CG_TRY(cg_work_wait(work));
    memcpy(*buffer, host, bytes);
    return NULL;
}

// Whether each of at least one place follows the one before.
static bool is_run(const cg_places *places, uint64_t count)
{
    uint64_t first = cg_place_of(places, 0);
    uint64_t run = 0;
    while (first != CG_NO_PLACE && run < count && cg_place_of(places, run) == first + run)
        run++;
    return run == count;
}

cgrt_error *cg_work_upload_places(cg_index_work *work, cg_buffer_use use, uint64_t count,
                                  cg_places *places)
{
    if (!count || (!places->slots && !places->numbers))
        return NULL;
    if (is_run(places, count)) {
        *places = (cg_places){.first = cg_place_of(places, 0)};
        return NULL;
    }
    void *list = NULL;
    if (places->slots)
        CG_TRY(cg_work_upload(work, use, places->slots, count * sizeof *places->slots, &list));
    else
        CG_TRY(cg_work_upload(work, use, places->numbers, count * sizeof *places->numbers, &list));
    *places = places->slots ? (cg_places){.slots = list} : (cg_places){.numbers = list};
    return NULL;
}

// Not through the staging channels: a search would wait for the driver while they are pinned, and a
// save is bound by its file anyway.
cgrt_error *cg_work_download(cg_index_work *work, void *host, const void *device, uint64_t bytes)
{
    CG_TRY(cg_work_wait(work)); // a copy that waits holds up other threads; see cg_copy
    if (bytes <= DOWNLOAD_PIECE && !cg_is_gpu(work->call.stream->context)) {
        memcpy(host, device, bytes);
        return NULL;
    }
    for (uint64_t done = 0; done < bytes; done += DOWNLOAD_PIECE)
        CG_TRY(work->call.ops->memory.copy(work->call.queue, (char *)host + done,
                                           (const char *)device + done,
                                           cg_min(bytes - done, DOWNLOAD_PIECE)));
    return cg_work_wait(work);
}

cgrt_error *cg_work_copy(cg_index_work *work, uint64_t count, cg_copy_items job)
{
    for (uint64_t first = 0; first < count; first += CG_LIST_BATCH) {
        cg_edit_rows batch = {CG_COPY_ITEMS, cg_min(count - first, CG_LIST_BATCH), .copy = job};
        batch.copy.from_places = cg_places_from(job.from_places, first);
        batch.copy.to_places = cg_places_from(job.to_places, first);
        CG_TRY(cg_work_upload_places(work, CG_FOR_SOURCES, batch.count, &batch.copy.from_places));
        CG_TRY(
            cg_work_upload_places(work, CG_FOR_DESTINATIONS, batch.count, &batch.copy.to_places));
        CG_TRY(cg_work_edit(work, batch));
    }
    return NULL;
}

cgrt_error *cg_work_scatter(cg_index_work *work, uint64_t count, const void *host,
                            uint32_t item_bytes, void *column, cg_places places)
{
    uint64_t batch = cg_batch_of(item_bytes);
    for (uint64_t first = 0; first < count; first += batch) {
        uint64_t items = cg_min(count - first, batch);
        void *staged = NULL;
        CG_TRY(cg_work_upload(work, CG_FOR_STAGING, (const char *)host + first * item_bytes,
                              items * item_bytes, &staged));
        CG_TRY(cg_work_copy(
            work, items,
            (cg_copy_items){
                item_bytes, staged, {0}, column, .to_places = cg_places_from(places, first)}));
    }
    return NULL;
}

cgrt_error *cg_work_gather(cg_index_work *work, uint64_t count, const void *column,
                           cg_places places, uint32_t item_bytes, void *host)
{
    if (count && is_run(&places, count))
        return cg_work_download(work, host,
                                (const char *)column + cg_place_of(&places, 0) * item_bytes,
                                count * item_bytes);
    uint64_t batch = cg_batch_of(item_bytes);
    for (uint64_t first = 0; first < count; first += batch) {
        uint64_t items = cg_min(count - first, batch);
        void *staged = NULL;
        CG_TRY(cg_work_buffer(work, CG_FOR_STAGING, items * item_bytes, &staged));
        CG_TRY(cg_work_copy(
            work, items,
            (cg_copy_items){item_bytes, column, cg_places_from(places, first), .to = staged}));
        CG_TRY(
            cg_work_download(work, (char *)host + first * item_bytes, staged, items * item_bytes));
    }
    return NULL;
}
