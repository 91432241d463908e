// Four lanes, which the compiler maps to SSE, NEON or scalars.
#define CG_TARGET
#define LANES 4
#define TILE_ROWS 6
#define SIMD_TABLE cg_simd_generic
#define SIMD_NAME "generic"
#define MULTIPLY_ADD(a, b, sum) ((a) * (b) + (sum))
#include "cpu/simd_loops.h"
