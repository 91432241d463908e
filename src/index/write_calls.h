#ifndef CG_INDEX_WRITE_CALLS_H
#define CG_INDEX_WRITE_CALLS_H

#include <cgrt/index_rows.h>

// Lists the ids that pass a filter, for the caller to free. Filters belong to the layer above.
typedef cgrt_error *(*cg_row_finder)(cgrt_index *index, cgrt_stream *stream,
                                     const struct cgrt_query_desc *filter, uint64_t **ids,
                                     uint64_t *count);

// cgrt_index_write, between `enter` and `leave`. `find` is called in the writer's turn, and may be
// NULL if the descriptor has no filter.
cgrt_error *cg_index_write(cgrt_index *index, cgrt_stream *stream, const cgrt_write_desc *desc,
                           cg_row_finder find, uint64_t *changed);

#endif
