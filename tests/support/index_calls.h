// The ids that tests give to rows, and short forms of common calls on an index.
#ifndef CG_TESTS_SUPPORT_INDEX_CALLS_H
#define CG_TESTS_SUPPORT_INDEX_CALLS_H

#include "rig.h"

// Ids are large, and fall as rows are added, so that neither can be taken for the other.
static inline uint64_t corpus_id(uint64_t row)
{
    return (UINT64_MAX - 1) - row * 3;
}

static inline uint64_t row_of_id(uint64_t id)
{
    return (corpus_id(0) - id) / 3;
}

cgrt_search_desc search_desc(uint64_t queries, uint64_t k);

cgrt_index_usage usage_of(cgrt_index *index);

// On the device and on the host.
uint64_t bytes_of(cgrt_index *index);

// The caller frees it.
void *save_to_memory(cgrt_index *index, cgrt_stream *stream, uint64_t *bytes);
cgrt_load_desc load_desc_of(const void *memory, uint64_t bytes);

#endif
