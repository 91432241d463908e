#include "cpu/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define CG_TARGET __attribute__((target("avx512f,avx512dq,avx512vl,avx2,fma")))
#define LANES 16
#define TILE_ROWS 12
#define SIMD_TABLE cg_simd_avx512
#define SIMD_NAME "avx512"
#define MULTIPLY_ADD _mm512_fmadd_ps
#include "cpu/simd_loops.h"
#endif
