#include "cpu/simd.h"

#ifdef __x86_64__
#include <immintrin.h>

#define CG_TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define TILE_ROWS 6
#define SIMD_TABLE cg_simd_avx2
#define SIMD_NAME "avx2"
#define MULTIPLY_ADD _mm256_fmadd_ps
#include "cpu/simd_loops.h"

// Only the index's products of bytes differ.
const cg_simd cg_simd_avx_vnni = {"avx-vnni", SIMD_LOOPS};
#endif
