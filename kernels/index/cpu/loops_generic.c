// The loops in plain C, and the choice of a table.
#define CG_TARGET
#define MULTIPLY_ADD(a, b, sum) ((a) * (b) + (sum))
#define LOOPS_TABLE cg_index_loops_generic
#define ROWS_PER_HIT 64
#define FEW_QUERIES 3
#define TILE_FLIP 0x80
#include "index/cpu/loops_portable.h"

#ifdef __aarch64__
#include <sys/auxv.h>
#endif

typedef int16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t unsigned_shorts __attribute__((vector_size(VECTOR_BYTES)));

INLINE shorts even_bytes(words bytes)
{
    return (shorts)((unsigned_shorts)bytes << 8) >> 8;
}

// Two products of codes fit in 16 bits, since no code is -128.
INLINE shorts pair_dots(words rows, words query)
{
    return even_bytes(rows) * even_bytes(query) + ((shorts)rows >> 8) * ((shorts)query >> 8);
}

INLINE words add_pairs(words sum, shorts pairs)
{
    return sum + (words)((mask)((words)pairs << 16) >> 16) + (words)((mask)pairs >> 16);
}

INLINE words add_code_dots(words sum, words rows, words query)
{
    return add_pairs(sum, pair_dots(rows, query));
}

INLINE words add_nibble_dots(words sum, words a, words query_a, words b, words query_b)
{
    return add_pairs(sum, pair_dots(a, query_a) + pair_dots(b, query_b));
}

#include "index/cpu/loops_body.h"

const cg_index_loops *cg_index_loops_for(const cg_simd *simd)
{
#if defined(__x86_64__)
    if (simd == &cg_simd_avx512 && __builtin_cpu_supports("avx512bw"))
        return __builtin_cpu_supports("avx512vnni") ? &cg_index_loops_vnni : &cg_index_loops_avx512;
    if (simd == &cg_simd_avx_vnni)
        return &cg_index_loops_avx_vnni;
    if (simd != &cg_simd_generic)
        return &cg_index_loops_avx2;
#elif defined(__aarch64__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
        return &cg_index_loops_neon;
#endif
    (void)simd;
    return &cg_index_loops_generic;
}
