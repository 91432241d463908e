#include "search/outputs.h"

#include <string.h>

// The rest of a mailbox is for the queries.
#define MOST_MAILED_BYTES (256 * CG_KIB)
#define MOST_WATCHED_BYTES (32 * CG_KIB)
// No score has these bits. An id that does only makes its search wait for the stream.
#define BLANK_WORD 0xFFC5A3E1U

cg_array *cg_outputs_add(cg_outputs *outputs, const cg_checked_query *query, const char *name,
                         void *data, uint64_t columns, unsigned element_bytes)
{
    cg_array *added = &outputs->arrays[outputs->count++];
    *added = (cg_array){.name = name,
                        .data = data,
                        .rows = query->desc.query_count,
                        .columns = columns,
                        .ld = CGRT_AUTO,
                        .element_bytes = element_bytes,
                        .written = true,
                        .anywhere = true};
    return added;
}

static uint64_t row_bytes(const cg_array *array)
{
    return array->columns * array->element_bytes;
}

void *cg_output_row(const cg_array *array, uint64_t row)
{
    return array->data ? cg_pointer(cg_address(array->data) + row * row_bytes(array)) : NULL;
}

uint64_t cg_outputs_staged_bytes(const cg_outputs *outputs)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < outputs->count; i++)
        bytes += outputs->arrays[i].pageable ? row_bytes(&outputs->arrays[i]) : 0;
    return bytes;
}

// Gives the bytes for so many rows, and points the stand-ins into them.
static uint64_t lay_out(cg_outputs *outputs, uint64_t rows, const void *memory)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < outputs->count; i++)
        if (outputs->arrays[i].pageable)
            outputs->stand_ins[i] = cg_pointer(
                cg_address(memory) + cg_place(&bytes, rows * row_bytes(&outputs->arrays[i])));
    return bytes;
}

cgrt_error *cg_outputs_prepare(cg_outputs *outputs, cg_kernel_call *call, cg_mailbox *mailbox,
                               uint64_t batch)
{
    const uint64_t rows = outputs->arrays[0].rows;
    const uint64_t bytes = lay_out(outputs, rows, NULL);
    if (!bytes)
        return NULL;
    void *memory = bytes <= MOST_MAILED_BYTES ? cg_mailbox_room(mailbox, bytes) : NULL;
    outputs->mailed = memory != NULL;
    if (!memory)
        CG_TRY(call->scratch.take(&call->scratch, lay_out(outputs, batch, NULL), &memory));
    lay_out(outputs, outputs->mailed ? rows : batch, memory);
    return NULL;
}

void *cg_outputs_target(const cg_outputs *outputs, unsigned number, uint64_t first)
{
    const cg_array *array = &outputs->arrays[number];
    if (!array->pageable)
        return cg_output_row(array, first);
    return (char *)outputs->stand_ins[number] + (outputs->mailed ? first * row_bytes(array) : 0);
}

cgrt_error *cg_outputs_deliver(const cg_outputs *outputs, cg_kernel_call *call, uint64_t first,
                               uint64_t count)
{
    cg_array_pair pairs[CG_MAX_OUTPUTS];
    unsigned pair_count = 0;
    for (unsigned i = 0; !outputs->mailed && i < outputs->count; i++) {
        const cg_array *array = &outputs->arrays[i];
        if (array->pageable)
            pairs[pair_count++] = (cg_array_pair){
                outputs->stand_ins[i], cg_output_row(array, first), count * row_bytes(array)};
    }
    if (!pair_count)
        return NULL;
    CG_TRY(cg_kernel_call_join(call));
    return cg_copy_all(call->stream, pairs, pair_count, false);
}

static uint64_t mailed_words(const cg_array *array)
{
    return array->pageable ? array->rows * row_bytes(array) / sizeof(uint32_t) : 0;
}

bool cg_outputs_blank(const cg_outputs *outputs)
{
    bool all_mailed = outputs->mailed;
    for (unsigned i = 0; i < outputs->count; i++)
        all_mailed &= outputs->arrays[i].pageable || !outputs->arrays[i].data;
    if (!all_mailed ||
        outputs->arrays[0].rows * cg_outputs_staged_bytes(outputs) > MOST_WATCHED_BYTES)
        return false;
    for (unsigned i = 0; i < outputs->count; i++) {
        uint32_t *words = outputs->stand_ins[i];
        for (uint64_t left = mailed_words(&outputs->arrays[i]); left; left--)
            *words++ = BLANK_WORD;
    }
    return true;
}

bool cg_outputs_watch(const cg_outputs *outputs, uint64_t deadline_ns)
{
    for (unsigned i = 0; i < outputs->count; i++) {
        const uint32_t *word = outputs->stand_ins[i];
        for (uint64_t left = mailed_words(&outputs->arrays[i]); left; left--, word++)
            for (; __atomic_load_n(word, __ATOMIC_ACQUIRE) == BLANK_WORD; cg_spin_pause())
                if (cg_monotonic_ns() > deadline_ns)
                    return false;
    }
    return true;
}

void cg_outputs_collect(const cg_outputs *outputs)
{
    for (unsigned i = 0; outputs->mailed && i < outputs->count; i++) {
        const cg_array *array = &outputs->arrays[i];
        if (array->pageable)
            memcpy(cg_output_row(array, 0), outputs->stand_ins[i], array->rows * row_bytes(array));
    }
}
