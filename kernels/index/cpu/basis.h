// The CPU's kernels for a basis.
#ifndef CG_KERNELS_INDEX_CPU_BASIS_H
#define CG_KERNELS_INDEX_CPU_BASIS_H

#include "cpu/kernels.h"
#include "index/basis.h"

void cg_cpu_centre_rows(const cg_cpu *cpu, const cg_centre_rows *job);
void cg_cpu_edit_axes(const cg_cpu *cpu, const cg_edit_axes *job);

#endif
