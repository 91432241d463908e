// The rows that pass a filter, with no query.
#ifndef CG_SEARCH_SELECT_H
#define CG_SEARCH_SELECT_H

#include <cgrt/search.h>

// Their ids rise, and the caller frees them. It returns when it is done.
cgrt_error *cg_list_passing(cgrt_index *index, cgrt_stream *stream, const cgrt_query_desc *filter,
                            uint64_t **ids, uint64_t *count);

#endif
