#include "index/cpu/loops.h"

#ifdef __x86_64__
#define CG_TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define LOOPS_TABLE cg_index_loops_avx2
#define ROWS_PER_HIT 48
#define SHORT_ROWS_PER_HIT 24
#define FEW_QUERIES 6
#define HAS_RUNS
#include "index/cpu/loops_x86.h"

#include "index/cpu/loops_body.h"
#endif
