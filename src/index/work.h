// A call's way to the device: its jobs, and the scratch memory that its lists and vectors pass
// through.
#ifndef CG_INDEX_WORK_H
#define CG_INDEX_WORK_H

#include "compute/kernel_call.h"
#include "index/edit.h"

#include <cgrt/index.h>

// The most items whose places go to the device at once.
#define CG_LIST_BATCH ((uint64_t)1 << 18)

typedef enum cg_buffer_use {
    CG_FOR_SOURCES,
    CG_FOR_DESTINATIONS,
    // What comes from the caller, or goes there.
    CG_FOR_VALUES,
    // Rows as they are stored, on their way to or from the host.
    CG_FOR_STAGING,
    CG_BUFFER_USES
} cg_buffer_use;

// Who is asked whether a call may go on, and how far that is. All zeros asks nobody.
typedef struct cg_pace {
    cgrt_progress_hook hook;
    void *user_data;
    uint64_t total;
    // A stage is one pass over the call's rows.
    double stages;
    double stages_done;
    uint64_t bytes_since_asking;
} cg_pace;

// The first never says that all is done, and the second does.
cgrt_error *cg_pace_ask(const cg_pace *pace);
cgrt_error *cg_pace_finish(const cg_pace *pace);

typedef struct cg_index_work {
    cg_kernel_call call;
    void *buffers[CG_BUFFER_USES];
    uint64_t sizes[CG_BUFFER_USES];
    cg_pace pace;
    // A space that might have a basis is left to await it.
    bool defers_training;
} cg_index_work;

// For a synchronous call. Ending waits for the stream, and passes `error` on.
cg_index_work cg_work_begin(cgrt_stream *stream);
cgrt_error *cg_work_end(cg_index_work *work, cgrt_error *error);

// Frees the buffers in stream order, and passes `error` on.
cgrt_error *cg_work_release(cg_index_work *work, cgrt_error *error);

cgrt_error *cg_work_wait(cg_index_work *work);

// After queueing work on so many bytes, which is this share of a stage. Once that makes a slice, it
// waits and asks the hook. The hook may read the index, so the slots' lock must not be held.
cgrt_error *cg_work_step(cg_index_work *work, uint64_t bytes, double share);

// Does nothing if the job has no items.
cgrt_error *cg_work_edit(cg_index_work *work, cg_edit_rows job);

// Device memory that is valid until the next call with this use.
cgrt_error *cg_work_buffer(cg_index_work *work, cg_buffer_use use, uint64_t bytes, void **buffer);

// The same, filled in stream order. Pageable memory has been read on return.
cgrt_error *cg_work_upload(cg_index_work *work, cg_buffer_use use, const void *host, uint64_t bytes,
                           void **buffer);

// Turns the host's lists into the device's, or into none if the places follow each other.
cgrt_error *cg_work_upload_places(cg_index_work *work, cg_buffer_use use, uint64_t count,
                                  cg_places *places);

// Returns when it is done.
cgrt_error *cg_work_download(cg_index_work *work, void *host, const void *device, uint64_t bytes);

// Any number of items within the device's reach, with their lists on the host.
cgrt_error *cg_work_copy(cg_index_work *work, uint64_t count, cg_copy_items job);

// The same for a column's items that come from the host, or go there, end to end.
cgrt_error *cg_work_scatter(cg_index_work *work, uint64_t count, const void *host,
                            uint32_t item_bytes, void *column, cg_places places);
cgrt_error *cg_work_gather(cg_index_work *work, uint64_t count, const void *column,
                           cg_places places, uint32_t item_bytes, void *host);

static inline cg_places cg_places_from(cg_places places, uint64_t item)
{
    return (cg_places){places.slots ? places.slots + item : NULL,
                       places.numbers ? places.numbers + item : NULL, places.first + item};
}

// How many items of this size to handle at a time.
static inline uint64_t cg_batch_of(uint64_t item_bytes)
{
    return cg_min(64 * CG_MIB / item_bytes, CG_LIST_BATCH);
}

#endif
