// Finding a space's mean, which every codebook starts with.
#ifndef CG_KERNELS_INDEX_CPU_MEAN_H
#define CG_KERNELS_INDEX_CPU_MEAN_H

#include "index/code.h"
#include "index/cpu/loops.h"

// Of the vector itself, not centred.
double cg_squares_of(const cg_index_loops *loops, cg_rest rest);
void cg_train_mean(const cg_index_loops *loops, const cg_train *job);

#endif
