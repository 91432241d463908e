// One thread's slice of a pass over the rows, for a chunk of queries.
#ifndef CG_KERNELS_INDEX_CPU_SCAN_H
#define CG_KERNELS_INDEX_CPU_SCAN_H

#include "index/cpu/batch.h"

void cg_scan_slice(const cg_batch *batch, uint32_t chunk_number, uint32_t slice);

#endif
