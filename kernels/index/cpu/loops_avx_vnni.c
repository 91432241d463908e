// The loops for processors that have VNNI's products of bytes, but not AVX-512.
#include "index/cpu/loops.h"

#ifdef __x86_64__
#define CG_TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define LOOPS_TABLE cg_index_loops_avx_vnni
#define ROWS_PER_HIT 24
#define FEW_QUERIES 4
#define HAS_VNNI
#include "index/cpu/loops_x86.h"

#include "index/cpu/loops_body.h"
#endif
