// Storing, fetching and encoding the index's rows on the CPU.
#include "core/util.h"
#include "cpu/kernels.h"
#include "cpu/scan.h"
#include "index_numerics.h"

enum { CENTRE_COLUMNS = 64 };

static void note_fault(const cg_index_rows *job, unsigned long long fault)
{
    unsigned long long *lowest = &job->index.header->first_fault;
    unsigned long long seen = __atomic_load_n(lowest, __ATOMIC_RELAXED);
    while (fault < seen && !__atomic_compare_exchange_n(lowest, &seen, fault, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        continue;
}

static void each_row(const cg_cpu *cpu, const void *argument, uint64_t number)
{
    (void)cpu;
    const cg_index_rows *job = argument;
    const cg_index_view *index = &job->index;
    if (job->step == CG_ROWS_CHECK) {
        cg_row_fault fault = cg_check_row(job, number);
        if (fault != CG_ROW_FINE)
            note_fault(job, (job->first + number) * 4 + fault);
    } else if (job->step == CG_ROWS_STORE) {
        cg_store_row(job, number);
    } else if (job->step == CG_ROWS_FETCH) {
        cg_fetch_row(job, number);
    } else if (job->step == CG_ROWS_ENCODE) {
        uint64_t slot = cg_slot_of(job, number);
        int8_t *start = index->codes + cg_round_down(slot, CG_GROUP_ROWS) * index->code_ld +
                        slot % CG_GROUP_ROWS * 4;
        cg_encode_row(index, slot,
                      (cg_code_place){start,
                                      (uint64_t)CG_CODE_CHUNK * CG_GROUP_ROWS,
                                      {64 * CG_GROUP_ROWS, 16 * CG_GROUP_ROWS, 4 * CG_GROUP_ROWS},
                                      0,
                                      0x80808080U});
    } else {
        job->factors[number] = cg_unit_factor(index, cg_sample_row(job, number), index->half);
    }
}

static void centre_columns(const cg_cpu *cpu, const void *argument, uint64_t group)
{
    (void)cpu;
    const cg_index_rows *job = argument;
    uint64_t first = group * CENTRE_COLUMNS;
    uint64_t columns = cg_min(job->index.dim - first, CENTRE_COLUMNS);
    uint64_t sample = cg_sample_size(job->count);
    double sums[CENTRE_COLUMNS] = {0};
    for (uint64_t number = 0; number < sample; number++) {
        const void *row = cg_sample_row(job, number);
        for (uint64_t k = 0; k < columns; k++)
            sums[k] += job->factors[number] * cg_value_at(row, job->index.half, first + k);
    }
    for (uint64_t k = 0; k < columns; k++)
        job->index.mean[first + k] = (float)(sums[k] / (double)sample);
}

void cg_cpu_index_rows(const cg_cpu *cpu, const cg_index_rows *job)
{
    bool centres = job->step == CG_ROWS_CENTRE;
    uint64_t rows = centres ? cg_sample_size(job->count) : job->count;
    cg_cpu_for_rows(cpu, rows, job->index.dim, each_row, job);
    if (centres)
        cg_cpu_for_rows(cpu, cg_div_ceil(job->index.dim, CENTRE_COLUMNS), rows * CENTRE_COLUMNS,
                        centre_columns, job);
}
