// The order of a search's launches on the GPU.
#include "index/cuda/plan.h"

#include "core/util.h"

static cudaError_t launch_scan(cg_launch on, const cg_batch *batch)
{
    if (batch->round == CG_OVER_ROWS)
        return cg_launch_scan_rows(on, batch);
    return batch->on_wgmma[CG_OVER_CODES] ? cg_launch_scan_codes_hopper(on, batch)
                                          : cg_launch_scan_codes(on, batch);
}

static cudaError_t raise_thresholds(cg_launch on, const cg_batch *batch)
{
    if (cg_round_guesses(batch) && batch->phase == 0)
        return cg_launch_guess(on, batch);
    const bool picks = batch->round == CG_OVER_CODES && batch->picks_probes;
    const cudaError_t status = picks ? cg_launch_pick_probes(on, batch) : cudaSuccess;
    return status == cudaSuccess ? cg_launch_tighten(on, batch) : status;
}

// The second round's last phase has most of the rows, so crowds are looked for before it.
static bool crowds_come_next(const cg_batch *batch)
{
    return batch->round == CG_OVER_ROWS && batch->scans_crowds &&
           batch->phase + 2 == cg_max(batch->phases[CG_OVER_ROWS], 2);
}

static cudaError_t run_round(cg_launch on, cg_batch batch, cg_round round)
{
    batch.round = round;
    if (round == CG_OVER_ROWS && batch.only_scans_crowds)
        return cg_launch_scan_crowds(on, &batch);
    const bool thins = round == CG_OVER_ROWS && batch.twins.most_rows;
    cudaError_t status = thins ? cg_launch_thin_twins(on, &batch) : cudaSuccess;
    for (batch.phase = 0; batch.phase < batch.phases[round] && !status; batch.phase++) {
        status = launch_scan(on, &batch);
        status = status ? status : raise_thresholds(on, &batch);
        if (!status && crowds_come_next(&batch))
            status = cg_launch_scan_crowds(on, &batch);
    }
    return status;
}

cudaError_t cg_prune_batch(cg_launch on, const cg_search_plan *plan, uint32_t first_query,
                           cg_batch *batch)
{
    *batch = plan->batch;
    batch->first_query = first_query;
    batch->queries = (uint32_t)cg_min(batch->queries, batch->all_queries - first_query);
    cudaError_t status = cg_launch_prepare_queries(on, batch, plan->job);
    for (cg_round round = CG_OVER_CODES; round < CG_ROUNDS && !status; round++)
        if (batch->runs[round])
            status = run_round(on, *batch, round);
    return status;
}
