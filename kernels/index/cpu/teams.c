#include "index/cpu/teams.h"

#include "index/cpu/candidates.h"
#include "index/cpu/queries.h"
#include "index/cpu/twins.h"

// A set of rows is a word, with a bit for each.
enum { SET_ROWS = CG_BLOCK_ROWS / 2 };
// A query that wants so few of them is not worth finding a team for, and one that wants so many
// gains from any.
enum { FEW_WANTED = 6, MANY_WANTED = SET_ROWS * 2 / 5 };

typedef struct lane_team {
    uint32_t lanes[CG_TEAM_QUERIES];
    uint32_t count;
    uint64_t rows;
} lane_team;

static int size_of(uint64_t set)
{
    return __builtin_popcountll(set);
}

// Rows that can at best tie are left to their ids. Returns how many queries are eager.
static uint32_t find_thresholds(const cg_slice *s, float *thresholds)
{
    uint32_t eager = 0;
    for (uint32_t lane = 0; lane < s->chunk->columns; lane++) {
        thresholds[lane] = NAN;
        if (lane >= s->chunk->count || !cg_findings_of(s, lane)->eager)
            continue;
        const cg_pruned_query *query = &s->queries[lane];
        const cg_best *best = &cg_findings_of(s, lane)->best;
        if (!query->prunable)
            continue;
        thresholds[lane] = cg_threshold_of(query);
        if (cg_best_is_full(best))
            thresholds[lane] =
                fmaxf(thresholds[lane], cg_tie_threshold(s->batch, query, best->hits[0].key));
        eager++;
    }
    return eager;
}

// Fills in the rows that each query wants along with another, and returns the queries with any.
static uint64_t find_wanted(const cg_slice *s, const uint32_t *slots, uint32_t count,
                            const float *uppers, const float *thresholds, uint64_t *wanted)
{
    uint64_t passed[SET_ROWS];
    uint64_t lanes = 0;
    s->batch->scorer.loops->sift_lanes(uppers, count, thresholds, s->chunk->columns, passed);
    for (uint32_t r = 0; r < count; r++) {
        // The key of a copy is remembered, which is cheaper still.
        if (!(passed[r] & (passed[r] - 1)) ||
            (s->twins && cg_original_of(&s->batch->scorer, s->twins, slots[r]) != slots[r]))
            continue;
        lanes |= passed[r];
        for (uint64_t bits = passed[r]; bits; bits &= bits - 1)
            wanted[__builtin_ctzll(bits)] |= (uint64_t)1 << r;
    }
    return lanes;
}

// Takes the first of `lanes`, and others for which the team would read most of their rows anyway.
static lane_team form_team(const uint64_t *wanted, uint64_t greedy, uint64_t *lanes)
{
    greedy = greedy >> __builtin_ctzll(*lanes) & 1 ? greedy : 0;
    lane_team team = {.rows = wanted[__builtin_ctzll(*lanes)]};
    for (uint64_t bits = *lanes; bits && team.count < CG_TEAM_QUERIES; bits &= bits - 1) {
        const uint32_t lane = (uint32_t)__builtin_ctzll(bits);
        if (!(greedy >> lane & 1) &&
            2 * size_of(wanted[lane] & team.rows) < size_of(wanted[lane] | team.rows))
            continue;
        team.lanes[team.count++] = lane;
        team.rows |= wanted[lane];
        *lanes &= ~((uint64_t)1 << lane);
    }
    return team;
}

static void score_team(const cg_slice *s, const lane_team *team, const uint64_t *wanted,
                       const uint32_t *slots, cg_lane_bounds *uppers)
{
    uint32_t rows[SET_ROWS];
    uint32_t listed[SET_ROWS] = {0};
    uint32_t count = 0;
    for (uint64_t bits = team->rows; bits; bits &= bits - 1, count++) {
        rows[count] = (uint32_t)__builtin_ctzll(bits);
        listed[count] = slots[rows[count]];
    }
    cg_team queries = {.count = team->count};
    for (uint32_t q = 0; q < team->count; q++)
        queries.queries[q] = &s->queries[team->lanes[q]].exact;
    float keys[CG_TEAM_QUERIES * SET_ROWS];
    cg_team_keys(&s->batch->scorer, &queries, listed, count, keys, count);
    for (uint32_t q = 0; q < team->count; q++) {
        const uint32_t lane = team->lanes[q];
        float *own_keys = keys + (uint64_t)q * count;
        uint32_t taken = 0;
        for (uint32_t i = 0; i < count; i++) {
            if (!(wanted[lane] >> rows[i] & 1))
                continue;
            uppers[rows[i]][lane] = NAN;
            listed[taken] = slots[rows[i]];
            own_keys[taken++] = own_keys[i];
        }
        cg_findings_of(s, lane)->kept += taken;
        cg_keep_hits(s->batch, &s->queries[lane], cg_findings_of(s, lane), listed, own_keys, taken);
    }
}

void cg_score_for_all(const cg_slice *s, const uint32_t *slots, uint32_t count, uint64_t lanes)
{
    while (lanes) {
        uint32_t members[CG_TEAM_QUERIES];
        cg_team team = {0};
        for (; lanes && team.count < CG_TEAM_QUERIES; lanes &= lanes - 1, team.count++) {
            members[team.count] = (uint32_t)__builtin_ctzll(lanes);
            team.queries[team.count] = &s->queries[members[team.count]].exact;
        }
        float keys[CG_TEAM_QUERIES * CG_BLOCK_ROWS];
        cg_team_keys(&s->batch->scorer, &team, slots, count, keys, count);
        for (uint64_t q = 0; q < team.count; q++)
            cg_keep_hits(s->batch, &s->queries[members[q]], cg_findings_of(s, members[q]), slots,
                         keys + q * count, count);
    }
}

uint64_t cg_score_in_teams(const cg_slice *s, const uint32_t *slots, uint32_t count,
                           cg_lane_bounds *uppers)
{
    _Alignas(64) cg_lane_bounds thresholds;
    uint64_t read = 0;
    if (find_thresholds(s, thresholds) < 2)
        return 0;
    for (uint32_t first = 0; first < count; first += SET_ROWS) {
        uint64_t wanted[CG_CHUNK_QUERIES] = {0};
        uint64_t lanes = find_wanted(s, slots + first, (uint32_t)cg_min(count - first, SET_ROWS),
                                     uppers[first], thresholds, wanted);
        uint64_t greedy = 0;
        for (uint64_t bits = lanes; bits; bits &= bits - 1) {
            const int lane = __builtin_ctzll(bits);
            const int size = size_of(wanted[lane]);
            lanes ^= (uint64_t)(size < FEW_WANTED) << lane;
            greedy |= (uint64_t)(size >= MANY_WANTED) << lane;
        }
        while (lanes) {
            const lane_team team = form_team(wanted, greedy, &lanes);
            if (team.count < 2)
                continue;
            score_team(s, &team, wanted, slots + first, uppers + first);
            read += (uint64_t)size_of(team.rows);
        }
    }
    return read;
}
