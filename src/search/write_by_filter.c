// The general write is in this layer because a removal may find its rows by a filter.
#include "index/index.h"
#include "index/write_calls.h"
#include "search/select.h"

cgrt_error *cgrt_index_write(cgrt_index *index, cgrt_stream *stream, const cgrt_write_desc *desc,
                             uint64_t *changed)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(desc);
    CG_RETURN_CALL(index->context, cg_index_write(index, stream, desc, cg_list_passing, changed));
}
