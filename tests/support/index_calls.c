#include "index_calls.h"

#include <stdlib.h>

cgrt_search_desc search_desc(uint64_t queries, uint64_t k)
{
    cgrt_search_desc desc;
    cgrt_search_desc_init(&desc, sizeof desc);
    desc.query_count = queries;
    desc.k = k;
    return desc;
}

cgrt_index_usage usage_of(cgrt_index *index)
{
    cgrt_index_usage usage;
    cgrt_index_usage_init(&usage, sizeof usage);
    MUST(cgrt_index_get_usage(index, &usage));
    return usage;
}

uint64_t bytes_of(cgrt_index *index)
{
    cgrt_index_usage usage = usage_of(index);
    return usage.device_bytes + usage.host_bytes;
}

void *save_to_memory(cgrt_index *index, cgrt_stream *stream, uint64_t *bytes)
{
    cgrt_save_desc desc;
    cgrt_save_desc_init(&desc, sizeof desc);
    MUST(cgrt_index_save_to(index, stream, &desc, bytes));
    // Writers may make it grow in between.
    for (;;) {
        desc.capacity = *bytes + *bytes / 4;
        desc.memory = test_alloc(desc.capacity, 1);
        cgrt_error *error = cgrt_index_save_to(index, stream, &desc, bytes);
        if (*bytes <= desc.capacity) {
            MUST(error);
            return desc.memory;
        }
        cgrt_error_destroy(error);
        free(desc.memory);
    }
}

cgrt_load_desc load_desc_of(const void *memory, uint64_t bytes)
{
    cgrt_load_desc desc;
    cgrt_load_desc_init(&desc, sizeof desc);
    desc.memory = memory;
    desc.bytes = bytes;
    return desc;
}
