// The index's CPU kernels. As with the others, none can fail, and one that needs memory says how
// much beforehand.
#ifndef CG_KERNELS_INDEX_CPU_KERNELS_H
#define CG_KERNELS_INDEX_CPU_KERNELS_H

#include "core/util.h"
#include "cpu/kernels.h"
#include "index/arena.h"
#include "index/code.h"
#include "index/edit.h"
#include "index/max_sim.h"
#include "index/sparse.h"

// What a kernel plans its scratch within.
#define CG_CPU_INDEX_SCRATCH (96 * CG_MIB)
// Arrays in scratch start on one, so that no two threads write the same.
#define CG_CACHE_LINE 64

void cg_cpu_edit_rows(const cg_cpu *cpu, const cg_edit_rows *job);

cg_code_layout cg_cpu_code_layout(const cg_space_shape *shape);
void cg_cpu_train(const cg_cpu *cpu, const cg_train *job);
void cg_cpu_encode(const cg_cpu *cpu, const cg_encode *job);

void cg_cpu_fill_set(const cg_cpu *cpu, const cg_fill_set *job);
void cg_cpu_make_masks(const cg_cpu *cpu, const cg_make_masks *job);
void cg_cpu_filter(const cg_cpu *cpu, const cg_filter *job);

uint64_t cg_cpu_search_scratch(const cg_cpu *cpu, const cg_search *job);
// In the units of cg_product_cost().
uint64_t cg_cpu_search_cost(const cg_cpu *cpu, const cg_search *job);
void cg_cpu_search(const cg_cpu *cpu, const cg_search *job);

// A search of rows that are no index's, as src/backend/index_ops.h describes it.
typedef struct cg_in_place {
    cg_search search;
    const void *rows;
    uint32_t *doubt;
} cg_in_place;

uint64_t cg_cpu_in_place_scratch(const cg_cpu *cpu, const cg_in_place *job);
void cg_cpu_in_place(const cg_cpu *cpu, const cg_in_place *job);

uint64_t cg_cpu_score_scratch(const cg_cpu *cpu, const cg_score *job);
void cg_cpu_score(const cg_cpu *cpu, const cg_score *job);
uint64_t cg_cpu_fuse_ranks_scratch(const cg_cpu *cpu, const cg_fuse_ranks *job);
void cg_cpu_fuse_ranks(const cg_cpu *cpu, const cg_fuse_ranks *job);
uint64_t cg_cpu_max_sim_scratch(const cg_cpu *cpu, const cg_max_sim *job);
uint64_t cg_cpu_max_sim_cost(const cg_max_sim *job);
void cg_cpu_max_sim(const cg_cpu *cpu, const cg_max_sim *job);
void cg_cpu_build_postings(const cg_cpu *cpu, const cg_build_postings *job);
void cg_cpu_score_terms(const cg_cpu *cpu, const cg_score_terms *job);

// How many threads can each have so many bytes of scratch, and one of so many tasks. At least 1.
static inline uint64_t cg_threads_for(const cg_cpu *cpu, uint64_t tasks, uint64_t bytes)
{
    const uint64_t most = cg_min(tasks, CG_CPU_INDEX_SCRATCH / cg_max(bytes, 1));
    return cg_max(cg_min(cg_workers_width(cpu->workers), most), 1);
}

#endif
