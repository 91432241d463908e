#include "index/cpu/loops.h"

#ifdef __x86_64__
#define CG_TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")))
#define LANES 16
#define LOOPS_TABLE cg_index_loops_avx512
#define ROWS_PER_HIT 48
#define FEW_QUERIES 8
#include "index/cpu/loops_x86.h"

#include "index/cpu/loops_body.h"
#endif
