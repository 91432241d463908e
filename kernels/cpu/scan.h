// The inner loops of a search on the CPU, for each instruction set.
#ifndef CG_KERNELS_CPU_SCAN_H
#define CG_KERNELS_CPU_SCAN_H

#include "index_jobs.h"

// Codes lie in groups of this many rows, as [column / 4][row][4], with 128 added to each.
#define CG_GROUP_ROWS 16
// What one call multiplies.
#define CG_SCAN_ROWS 32
#define CG_SCAN_QUERIES 8

// dots[q][row] is the dot product of the two codes, for up to CG_SCAN_QUERIES queries.
typedef void (*cg_code_dots)(const int8_t *groups, const int8_t *queries, const cg_query *states,
                             uint32_t query_count, uint32_t code_ld, int32_t (*dots)[CG_SCAN_ROWS]);

// The best that this processor has for vectors of `lanes` floats.
cg_code_dots cg_code_dots_for(unsigned lanes);

#endif
