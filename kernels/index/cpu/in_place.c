// Searches a caller's rows where they lie, through a view that has no codes and a mean of zero.
#include "index/cpu/in_place.h"

#include "index/cpu/exact.h"

enum { MEASURED_ROWS = 32 };

typedef struct uncoded {
    const cg_in_place *job;
    cg_index_view view;
    cg_codebook *codebook;
    cg_row_terms *terms;
    double *factors;
    void *search_scratch;
} uncoded;

static uint64_t lay_out(uncoded *u, const cg_cpu *cpu, void *scratch)
{
    const cg_search *search = &u->job->search;
    const uint64_t measured = cg_in_place_multiplies(search) ? search->slots : 0;
    const cg_cpu planner = {cpu->simd, cpu->workers, NULL};
    cg_arena arena = cg_arena_at(scratch, CG_CACHE_LINE);
    u->codebook = cg_arena_take(&arena, cg_mean_bytes(&search->scoring.parts[0].shape));
    CG_TAKE(&arena, u->terms, measured);
    CG_TAKE(&arena, u->factors, measured);
    u->search_scratch = cg_arena_take(&arena, cg_uncoded_search(&planner, search, u->job->doubt));
    return arena.used;
}

// A row's squares are its distance from the mean.
static void measure_rows(const cg_cpu *cpu, const void *argument, uint64_t group)
{
    const uncoded *u = argument;
    cg_space_shape shape = u->job->search.scoring.parts[0].shape;
    const uint32_t metric = shape.metric;
    const uint32_t first = (uint32_t)group * MEASURED_ROWS;
    const uint32_t count = (uint32_t)cg_min(u->view.slots - first, MEASURED_ROWS);
    uint32_t slots[MEASURED_ROWS + CG_LOOK_AHEAD];
    for (uint32_t i = 0; i < MEASURED_ROWS + CG_LOOK_AHEAD; i++)
        slots[i] = (uint32_t)cg_min(first + i, u->view.slots - 1);
    double squares[MEASURED_ROWS] = {0};
    const double *zeros = u->codebook->mean;
    shape.metric = CG_L2;
    cg_index_loops_for(cpu->simd)->add_keys(
        &(cg_key_task){.rows = {u->view.spaces, &shape, slots, count},
                       .query_count = 1,
                       .queries = &zeros,
                       .query_squares = zeros,
                       .weight = -1,
                       .totals = squares});
    for (uint32_t i = 0; i < count; i++) {
        const double factor = u->factors[first + i] =
            squares[i] == 0 ? 1 : cg_unit_factor(metric, squares[i]);
        const cg_measures measures = {.length = sqrt(squares[i]) * factor,
                                      .sum_error = CG_WIDE_ERROR};
        u->terms[first + i] = cg_row_terms_of(metric, &measures, &(cg_codes){0});
        if (!(squares[i] <= CG_LONGEST_SQUARED) || !isnormal((float)factor))
            __atomic_store_n(u->job->doubt, 1, __ATOMIC_RELAXED);
    }
}

uint64_t cg_cpu_in_place_scratch(const cg_cpu *cpu, const cg_in_place *job)
{
    uncoded u = {.job = job};
    return lay_out(&u, cpu, NULL);
}

void cg_cpu_in_place(const cg_cpu *cpu, const cg_in_place *job)
{
    cg_search search = job->search;
    const cg_space_shape *shape = &search.scoring.parts[0].shape;
    uncoded u = {.job = job, .view = {.slots = search.slots, .live_count = search.slots}};
    lay_out(&u, cpu, cpu->scratch);
    memset(u.codebook, 0, cg_mean_bytes(shape));
    u.view.spaces[0] = (cg_space_view){
        .rows = job->rows,
        .codes = {.columns = {[CG_TERMS_COLUMN] = u.terms, [CG_FACTORS_COLUMN] = u.factors},
                  .codebook = u.codebook}};
    u.view.self = &u.view;
    search.scoring.view = &u.view.self;
    if (cg_in_place_multiplies(&search))
        cg_cpu_for_rows(cpu, cg_div_ceil(search.slots, MEASURED_ROWS),
                        (uint64_t)MEASURED_ROWS * shape->ld, measure_rows, &u);
    if (!*job->doubt)
        cg_uncoded_search(&(cg_cpu){cpu->simd, cpu->workers, u.search_scratch}, &search,
                          job->doubt);
}
