// The scores of given slots. A task is a piece of the slots and one query, or a team of queries if
// they share the list. Each thread takes a run of tasks.
#include "index/cpu/exact.h"

// A piece stays in the L2 cache while the teams take their turns.
enum { MOST_PIECE_VALUES = 1 << 18, LEAST_PIECE_ROWS = 32 };

typedef struct score_plan {
    const cg_score *job;
    cg_scorer scorer;
    uint64_t ld;
    uint64_t team_size;
    // A line is a team and a group of parts.
    uint64_t lines;
    uint64_t piece_slots;
    uint64_t pieces;
    uint64_t threads;
    double *scratch;
} score_plan;

static score_plan plan_scores(const cg_cpu *cpu, const cg_score *job)
{
    const uint64_t queries = job->scoring.query_count;
    score_plan plan = {.job = job, .scratch = cpu->scratch};
    plan.scorer = (cg_scorer){.loops = cg_index_loops_for(cpu->simd),
                              .parts = job->scoring.parts,
                              .part_count = job->scoring.part_count};
    plan.ld = cg_max(cg_scorer_ld(&plan.scorer), CG_ROW_ALIGNMENT);
    plan.team_size = job->slots_ld ? 1 : cg_min(queries, CG_TEAM_QUERIES);
    plan.lines = cg_div_ceil(queries, plan.team_size) * cg_score_groups(job);
    // Loading a query costs as much as some rows do.
    const uint64_t worthwhile = (job->count + 8) * queries * (plan.ld + 64) / CG_PIECE_VALUES / 2;
    plan.threads = cg_threads_for(cpu, worthwhile, plan.team_size * plan.ld * sizeof(double));
    const uint64_t for_threads = cg_div_ceil(job->count, cg_div_ceil(2 * plan.threads, plan.lines));
    plan.piece_slots = cg_max(cg_min(for_threads, MOST_PIECE_VALUES / plan.ld), LEAST_PIECE_ROWS);
    plan.pieces = cg_div_ceil(job->count, plan.piece_slots);
    return plan;
}

static bool has_vectors(const cg_scorer *scorer, uint32_t slot)
{
    bool all = slot != CG_NO_SLOT;
    for (const cg_part *part = scorer->parts; part < scorer->parts + scorer->part_count; part++)
        all =
            all && (!part->optional || cg_is_live(scorer->view->spaces[part->space].present, slot));
    return all;
}

// The lines of `keys` are `ld` apart.
static void score_listed(const cg_scorer *scorer, const cg_team *team, const uint32_t *slots,
                         uint64_t count, float *keys, uint64_t ld)
{
    for (uint64_t first = 0, end = 0; first < count; first = ++end) {
        while (end < count && has_vectors(scorer, slots[end]))
            end++;
        cg_team_keys(scorer, team, slots + first, end - first, keys + first, ld);
        for (uint64_t q = 0; end < count && q < team->count; q++)
            keys[q * ld + end] = NAN;
    }
}

static void score_share(void *argument, uint64_t share, unsigned thread)
{
    (void)thread;
    const score_plan *plan = argument;
    const cg_score *job = plan->job;
    const uint64_t groups = cg_score_groups(job);
    const uint64_t tasks = plan->pieces * plan->lines;
    double *values = plan->scratch + share * plan->team_size * plan->ld;
    cg_scorer scorer = plan->scorer;
    cg_exact_query queries[CG_TEAM_QUERIES] = {0};
    cg_team team = {0};
    uint64_t loaded = UINT64_MAX;
    for (uint64_t task = tasks * share / plan->threads; task < tasks * (share + 1) / plan->threads;
         task++) {
        const uint64_t line = job->slots_ld ? task / plan->pieces : task % plan->lines;
        const uint64_t piece = job->slots_ld ? task % plan->pieces : task / plan->lines;
        const uint64_t number = line / groups * plan->team_size;
        const uint64_t first = piece * plan->piece_slots;
        const uint64_t count = cg_min(job->count - first, plan->piece_slots);
        const cg_part *alone = job->separately ? &job->scoring.parts[line % groups] : NULL;
        if (alone)
            scorer = (cg_scorer){scorer.loops, scorer.view, alone, 1, true};
        team.count = (uint32_t)cg_min(job->scoring.query_count - number, plan->team_size);
        cg_exact_query *members[CG_TEAM_QUERIES];
        for (uint64_t q = 0; q < team.count; q++) {
            team.queries[q] = members[q] = &queries[q];
            queries[q].number = (uint32_t)(number + q);
            queries[q].values = values + q * plan->ld;
        }
        if (line != loaded)
            cg_load_queries(&scorer, members, team.count);
        loaded = line;
        const uint64_t ld = groups * job->count;
        float *scores = job->scores + number * ld + line % groups * job->count + first;
        score_listed(&scorer, &team, job->slots + number * job->slots_ld + first, count, scores,
                     ld);
        for (uint64_t q = 0; q < team.count; q++, scores += ld)
            for (uint64_t i = 0; i < count; i++)
                scores[i] = queries[q].finite
                                ? cg_listed_score(scores[i], alone, job->scoring.as_distances)
                                : NAN;
    }
}

uint64_t cg_cpu_score_scratch(const cg_cpu *cpu, const cg_score *job)
{
    const score_plan plan = plan_scores(cpu, job);
    return plan.threads * plan.team_size * plan.ld * sizeof(double);
}

void cg_cpu_score(const cg_cpu *cpu, const cg_score *job)
{
    score_plan plan = plan_scores(cpu, job);
    plan.scorer.view = *job->scoring.view;
    cg_workers_run(cpu->workers, plan.threads, score_share, &plan);
}
