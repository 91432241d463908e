#include "index/vectors.h"

#include "index/area.h"

#include <stdlib.h>
#include <string.h>

// The host's twin of cg_work_copy, for rows that kernels cannot reach. One with no source gets
// every bit set, which is a NaN in each type of storage.
static cgrt_error *copy_on_host(cg_index_work *work, uint64_t count, cg_copy_items job)
{
    CG_TRY(cg_work_wait(work));
    for (uint64_t i = 0; i < count; i++) {
        uint64_t from = cg_place_of(&job.from_places, i);
        uint64_t to = cg_place_of(&job.to_places, i);
        if (to == CG_NO_PLACE)
            continue;
        char *row = (char *)job.to + to * job.item_bytes;
        if (from == CG_NO_PLACE)
            memset(row, UINT8_MAX, job.item_bytes);
        else
            memcpy(row, (const char *)job.from + from * job.item_bytes, job.item_bytes);
    }
    return NULL;
}

uint64_t cg_vector_slice(const cg_index_work *work, const cg_vectors *vectors)
{
    bool is_quick = vectors->home == CG_ROWS_ON_DEVICE && cg_is_gpu(work->call.stream->context);
    return is_quick ? cg_min(CG_GIB / vectors->shape.row_bytes, CG_LIST_BATCH)
                    : cg_vector_batch(&vectors->shape);
}

cgrt_error *cg_vectors_copy(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                            cg_places from, cg_places to)
{
    uint32_t row_bytes = vectors->shape.row_bytes;
    for (uint64_t first = 0, slice = cg_vector_slice(work, vectors); first < count;
         first += slice) {
        uint64_t items = cg_min(count - first, slice);
        const cg_copy_items job = {row_bytes, vectors->rows, cg_places_from(from, first),
                                   vectors->rows, .to_places = cg_places_from(to, first)};
        CG_TRY((vectors->home == CG_ROWS_PAGEABLE ? copy_on_host : cg_work_copy)(work, items, job));
        CG_TRY(cg_work_step(work, items * row_bytes, 0));
    }
    return NULL;
}

cgrt_error *cg_vectors_download(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                                cg_places places, void *host)
{
    uint32_t row_bytes = vectors->shape.row_bytes;
    if (vectors->home == CG_ROWS_ON_DEVICE && cg_device_has_own_memory(work->call.stream->context))
        return cg_work_gather(work, count, vectors->rows, places, row_bytes, host);
    return copy_on_host(work, count,
                        (cg_copy_items){row_bytes, vectors->host_rows, places, .to = host});
}

// Brings rows from the host to the device, end to end.
static cgrt_error *stage(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                         cg_places places, void **staged)
{
    uint32_t row_bytes = vectors->shape.row_bytes;
    if (vectors->home == CG_ROWS_PINNED) {
        CG_TRY(cg_work_buffer(work, CG_FOR_STAGING, count * row_bytes, staged));
        return cg_work_copy(work, count,
                            (cg_copy_items){row_bytes, vectors->rows, places, .to = *staged});
    }
    void *packed = malloc(count * row_bytes);
    if (!packed)
        return cg_error_no_host_memory();
    cgrt_error *error = cg_vectors_download(work, vectors, count, places, packed);
    if (!error)
        error = cg_work_upload(work, CG_FOR_STAGING, packed, count * row_bytes, staged);
    free(packed);
    return error;
}

static cgrt_error *store_pageable(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                                  cg_store_rows job)
{
    uint32_t row_bytes = vectors->shape.row_bytes;
    const cg_places places = job.places;
    // Each vector is staged at its own number, unless it is to be skipped.
    uint32_t *own = malloc(count * (sizeof *own + row_bytes));
    if (!own)
        return cg_error_no_host_memory();
    for (uint32_t i = 0; i < count; i++)
        own[i] = cg_place_of(&places, i) == CG_NO_PLACE ? CG_NO_SLOT : i;
    job.places = (cg_places){.slots = own};
    cgrt_error *error = cg_work_buffer(work, CG_FOR_STAGING, count * row_bytes, &job.rows);
    if (!error)
        error = cg_work_upload_places(work, CG_FOR_DESTINATIONS, count, &job.places);
    if (!error)
        error = cg_work_edit(work, (cg_edit_rows){CG_STORE_ROWS, count, .store = job});
    if (!error)
        error = cg_work_download(work, own + count, job.rows, count * row_bytes);
    if (!error)
        error = copy_on_host(
            work, count,
            (cg_copy_items){row_bytes, own + count, {0}, vectors->rows, .to_places = places});
    free(own);
    return error;
}

cgrt_error *cg_vectors_store(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                             cg_store_rows job)
{
    job.shape = vectors->shape;
    job.rows = vectors->rows;
    if (vectors->home == CG_ROWS_PAGEABLE)
        return store_pageable(work, vectors, count, job);
    CG_TRY(cg_work_upload_places(work, CG_FOR_DESTINATIONS, count, &job.places));
    return cg_work_edit(work, (cg_edit_rows){CG_STORE_ROWS, count, .store = job});
}

cgrt_error *cg_vectors_fetch(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                             cg_places places, float *values)
{
    void *rows = vectors->rows;
    if (vectors->home == CG_ROWS_PAGEABLE) {
        CG_TRY(stage(work, vectors, count, places, &rows));
        places = (cg_places){0};
    }
    CG_TRY(cg_work_upload_places(work, CG_FOR_SOURCES, count, &places));
    return cg_work_edit(work, (cg_edit_rows){CG_FETCH_ROWS, count,
                                             .fetch = {vectors->shape, rows, places, values}});
}

cgrt_error *cg_vectors_batch(cg_index_work *work, const cg_vectors *vectors, uint64_t count,
                             const uint32_t *slots, cg_row_batch *batch)
{
    cg_places places = {.slots = slots};
    void *rows = vectors->rows;
    bool in_place = vectors->home == CG_ROWS_ON_DEVICE;
    if (!in_place)
        CG_TRY(stage(work, vectors, count, places, &rows));
    CG_TRY(cg_work_upload_places(work, CG_FOR_DESTINATIONS, count, &places));
    *batch = (cg_row_batch){vectors->shape,         (uint32_t)count, places.slots,
                            (uint32_t)places.first, in_place,        rows};
    return NULL;
}
