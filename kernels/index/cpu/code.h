// What the CPU's kernels ask of a code.
#ifndef CG_KERNELS_INDEX_CPU_CODE_H
#define CG_KERNELS_INDEX_CPU_CODE_H

#include "index/code.h"
#include "index/cpu/loops.h"

typedef struct cg_cpu_code {
    cg_code_layout (*layout)(const cg_space_shape *shape);
    void (*train)(const cg_index_loops *loops, const cg_train *job);

    // These two take measures with the length and `along_mean`, and fill in the others. The first
    // writes the code's own columns.
    void (*encode_row)(const cg_index_loops *loops, const cg_rest *rest, const cg_codes *codes,
                       uint64_t slot, cg_measures *measures);
    // The second gives values up to `limit`, in the order of decode_tile's. `scratch` is as long.
    void (*encode_query)(const cg_index_loops *loops, const cg_rest *rest, uint32_t limit,
                         cg_measures *measures, int8_t *values, void *scratch);

    // For one query: bounds the rows at a rung, once they have been through those below it.
    void (*climb)(const cg_index_loops *loops, const cg_row_list *rows, cg_plane rung,
                  const cg_climb *climb);
    // For a batch: lays out `depth` words of each row's whole code, from word `first` on, and lists
    // what it will read for the next tile.
    void (*decode_tile)(const cg_index_loops *loops, const cg_row_list *rows, uint64_t first,
                        uint64_t depth, cg_tile_rows *tile, cg_next_reads *next);
} cg_cpu_code;

extern const cg_cpu_code cg_cpu_rotated_code;

static inline const cg_cpu_code *cg_code_of(const cg_space_view *space)
{
    (void)space;
    return &cg_cpu_rotated_code;
}

#endif
