// The arrays that a call writes, and what kernels write in place of those that they cannot reach.
#ifndef CG_SEARCH_OUTPUTS_H
#define CG_SEARCH_OUTPUTS_H

#include "search/mailbox.h"
#include "search/query.h"

enum { CG_MAX_OUTPUTS = 3 };

// Each array has an unpadded row for each query.
typedef struct cg_outputs {
    unsigned count;
    cg_array arrays[CG_MAX_OUTPUTS];
    void *stand_ins[CG_MAX_OUTPUTS];
    // The stand-ins are in a mailbox, and hold every row. Otherwise they hold one batch.
    bool mailed;
} cg_outputs;

// Adds an array in any kind of memory. It is NULL only if it is optional.
cg_array *cg_outputs_add(cg_outputs *outputs, const cg_checked_query *query, const char *name,
                         void *data, uint64_t columns, unsigned element_bytes);

// What the stand-ins need for each query; 0 if kernels reach every array.
uint64_t cg_outputs_staged_bytes(const cg_outputs *outputs);

// Makes the stand-ins.
cgrt_error *cg_outputs_prepare(cg_outputs *outputs, cg_kernel_call *call, cg_mailbox *mailbox,
                               uint64_t batch);

// Fills small mailed stand-ins with a word that no result is likely to hold, or else returns false.
// The second then waits until kernels have replaced each, which spares them a fence and a signal.
bool cg_outputs_blank(const cg_outputs *outputs);
bool cg_outputs_watch(const cg_outputs *outputs, uint64_t deadline_ns);

// Where kernels write the batch that begins at this query.
void *cg_outputs_target(const cg_outputs *outputs, unsigned number, uint64_t first);

// Call it after queueing each batch, and the second once the kernels have ended.
cgrt_error *cg_outputs_deliver(const cg_outputs *outputs, cg_kernel_call *call, uint64_t first,
                               uint64_t count);
void cg_outputs_collect(const cg_outputs *outputs);

// A row of the caller's array, or NULL for an array that was left out.
void *cg_output_row(const cg_array *array, uint64_t row);

#endif
