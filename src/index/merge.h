// Writing one index's rows into another.
#ifndef CG_INDEX_MERGE_H
#define CG_INDEX_MERGE_H

#include "index/write.h"

// Gives every row of `source` to a write that has its mode and no rows yet, and ends the write.
cgrt_error *cg_write_merge(cg_write *write, cgrt_index *source);

#endif
