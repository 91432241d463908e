// Attacks on the bound of a space with a basis, where it is tightest. Rows and queries are built as
// codes, and taken backwards through the space's own basis.
//
// All of them follow one pattern of signs: the values, what the high plane misses, and the rounding
// errors of both sides. So Cauchy-Schwarz is an equality in each block, at every rung at once.
#include "bases.h"
#include "support/corpus.h"
#include "support/unrotate.h"

#include <stdlib.h>

// The codes of the first rate them too low, and those of the second too high.
enum { UNDERRATED = 4, OVERRATED = 28, PLANTED = UNDERRATED + OVERRATED, MOST_COLUMNS = 768 };

typedef struct attack {
    model *m;
    basis b;
    uint32_t columns;
    bool is_up[MOST_COLUMNS];
    // With centres, the one that the planted rows lie near.
    const float *centre;
    float query[MOST_COLUMNS];
} attack;

static double dot_of(const float *a, const float *b, uint32_t dim)
{
    double sum = 0;
    for (uint32_t k = 0; k < dim; k++)
        sum += (double)a[k] * (double)b[k];
    return sum;
}

// Gives the direction whose code has these values, at unit length.
static void decode(const attack *a, bool is_query, float *code, float *vector)
{
    const uint32_t dim = a->b.dim;
    memset(vector, 0, dim * sizeof *vector);
    if (a->b.kind == CENTRES) {
        unrotate(code, a->columns);
        memcpy(vector, code, dim * sizeof *vector);
    }
    for (uint32_t first = 0; a->b.kind == AXES && first < a->columns; first += CG_CODE_BLOCK) {
        const float spread = a->b.header->spreads[first / CG_CODE_BLOCK];
        const float weight = first ? 1 : (float)a->b.header->lead_weight;
        unrotate(code + first, CG_CODE_BLOCK);
        for (uint32_t i = first; i < first + CG_CODE_BLOCK; i++) {
            const float along = code[i] * (is_query ? weight / spread : spread);
            const float *axis = cg_basis_vector(a->b.header, dim, i);
            for (uint32_t k = 0; k < dim; k++)
                vector[k] += along * axis[k];
        }
    }
    const float length = (float)sqrt(dot_of(vector, vector, dim));
    for (uint32_t k = 0; k < dim; k++)
        vector[k] /= length;
}

// Each block has a size of its own, which may be none: a query then lies wholly in the others. A
// peak of 127 makes the step 1, so that 0.45 is lost.
static void aim_query(attack *a)
{
    model *m = a->m;
    const uint32_t blocks = a->columns / CG_CODE_BLOCK;
    const uint32_t peak = (uint32_t)below(m, blocks) * CG_CODE_BLOCK;
    enum { EVEN, UNEVEN, IN_ONE_BLOCK, WAYS };
    const uint64_t way = a->b.kind == CENTRES ? EVEN : below(m, WAYS);
    float code[MOST_COLUMNS];
    float size = 0;
    for (uint32_t k = 0; k < a->columns; k++) {
        if (way == IN_ONE_BLOCK)
            size = k / CG_CODE_BLOCK == peak / CG_CODE_BLOCK ? 120.45F : 0;
        else if (k == 0 || (way == UNEVEN && k % CG_CODE_BLOCK == 0))
            size = (float)PICK(m, 0, 3, 20, 100, 100) + 0.45F;
        const bool is_empty = way != EVEN && size < 1;
        code[k] = (a->is_up[k] ? 1.F : -1.F) * (k == peak ? 127 : is_empty ? 0 : size);
    }
    decode(a, true, code, a->query);
}

// 111 and -112 are as far out as the high plane's 104 and -104 can be, and 112 and -113 as far in
// as its 120 and -120.
static void aim_row(const attack *a, bool is_underrated, float *direction)
{
    float code[MOST_COLUMNS];
    for (uint32_t k = 0; k < a->columns; k++)
        code[k] = (a->is_up[k] ? 111.F : -112.F) +
                  (a->is_up[k] ? 1.F : -1.F) * (is_underrated ? 0.45F : 0.55F);
    code[0] = a->is_up[0] ? 127 : -127;
    decode(a, false, code, direction);
}

// So far from its centre that it wins. A cosine's row must have unit length instead.
static void place_row(const attack *a, const float *direction, double distance, float *row)
{
    const uint32_t dim = a->b.dim;
    for (uint32_t k = 0; k < dim; k++)
        row[k] = a->b.mean[k] + (a->centre ? a->centre[k] : 0);
    const double along = dot_of(row, direction, dim);
    if (a->m->spaces[0].metric == CGRT_METRIC_COSINE)
        distance = sqrt(along * along + fmax(1 - dot_of(row, row, dim), 0.01)) - along;
    for (uint32_t k = 0; k < dim; k++)
        row[k] += (float)distance * direction[k];
}

// The overrated rows score a hair less. They raise the threshold, and a false lower bound would
// take it past the others.
static void plant(attack *a, float length)
{
    model *m = a->m;
    const uint32_t dim = a->b.dim;
    float directions[2][MOST_COLUMNS];
    aim_row(a, false, directions[0]);
    aim_row(a, true, directions[1]);
    const double distance = (a->centre ? 0.5 : 0.8) * (double)length;
    const double even = dot_of(a->query, directions[1], dim) / dot_of(a->query, directions[0], dim);
    for (uint64_t i = 0; i < PLANTED; i++) {
        const bool is_underrated = i >= OVERRATED;
        const double share = (is_underrated ? 1 : even * (1 - 1e-4)) * (1 + 1e-6 * (double)i);
        place_row(a, directions[is_underrated], distance * share,
                  m->stored[0].values + (m->rows - PLANTED + i) * dim);
    }
    model_write(m, m->rows - PLANTED, PLANTED);
    const bool is_distance = m->spaces[0].metric == CGRT_METRIC_L2;
    for (uint32_t k = 0; k < dim; k++)
        a->query[k] = is_distance ? a->b.mean[k] + 3 * length * a->query[k] : length * a->query[k];
}

// With `has_threshold`, it is a hair below the best row's score from the start.
static bool finds_planted(const attack *a, uint64_t query_count, bool has_threshold)
{
    const model *m = a->m;
    question q;
    question_init(&q, query_count, UNDERRATED);
    question_add_space(&q, a->m, 0, 1, STORED);
    q.parts[0].values = q.asked[0].values = test_alloc(query_count * a->b.dim, sizeof(float));
    for (uint64_t i = 0; i < query_count; i++)
        memcpy(q.asked[0].values + i * a->b.dim, a->query, a->b.dim * sizeof(float));
    const double key = summed_key(m, &q, 0, m->rows - UNDERRATED).value;
    q.desc.flags = has_threshold ? CGRT_QUERY_THRESHOLD : 0;
    q.desc.threshold = has_threshold ? (float)oriented(m, &q, key - 1e-6 * fabs(key)) : 0;
    uint64_t(*ids)[UNDERRATED] = test_alloc(query_count, sizeof *ids);
    float(*scores)[UNDERRATED] = test_alloc(query_count, sizeof *scores);
    uint64_t *counts = test_alloc(query_count, sizeof *counts);
    MUST(cgrt_index_query(m->index, m->r->stream, &q.desc, ids[0], scores[0], counts));
    MUST(cgrt_stream_synchronize(m->r->stream));
    bool right = hits_are_right(m, &q, 0, ids[0], scores[0], counts[0]);
    for (uint64_t i = 1; right && i < query_count; i++)
        if (!(right = memcmp(ids[i], ids[0], sizeof *ids) == 0))
            note("query %d of %d is the first again, but has other hits", (int)i, (int)query_count);
    free(counts);
    free(scores);
    free(ids);
    question_free(&q);
    return right;
}

static bool survives_round(shaped *s, uint64_t round)
{
    static const uint64_t batches[] = {8, 64, 200, 3, 20, 1030};
    model *m = &s->m;
    attack a = {.m = m, .b = basis_of(m, 0)};
    // A last block that is not whole cannot be given any code, so it stays empty.
    a.columns = a.b.dim / CG_CODE_BLOCK * CG_CODE_BLOCK;
    for (uint32_t k = 0; k < a.columns; k++)
        a.is_up[k] = below(m, 2);
    if (a.b.kind == CENTRES)
        a.centre = cg_basis_vector(a.b.header, a.b.dim, (uint32_t)below(m, a.b.rows));
    bool right = a.b.kind == basis_earned(s->recipes[0].shape);
    if (right) {
        const uint64_t batch = batches[round % (COUNT(batches) - !m->r->gpu)];
        aim_query(&a);
        plant(&a, s->recipes[0].length);
        right = finds_planted(&a, 1, round % 2) && finds_planted(&a, batch, round / 2 % 2);
    }
    if (!right)
        note("in round %d, with %s", (int)round, basis_names[a.b.kind]);
    basis_free(a.b);
    return right;
}

// A search that left the codes out would prove nothing.
static bool survives_rounds(shaped *s, uint64_t rounds)
{
    const corpus searched = {.r = s->m.r, .index = s->m.index};
    const cgrt_search_profile before = search_profile(&searched, NULL);
    bool right = true;
    for (uint64_t round = 0; right && round < rounds; round++)
        right = survives_round(s, round);
    const cgrt_search_profile profile = search_profile(&searched, &before);
    const bool has_pruned = profile.coarse_queries + profile.fine_queries >= rounds;
    if (!right || !has_pruned)
        note_profile(profile);
    return right && has_pruned;
}

static void test_attacks(const rig *r, cloud shape, cgrt_metric metric, uint64_t dim, float length)
{
    // The reference takes most of the time.
    const uint64_t rows = enough_rows(r) / (r->gpu && metric != CGRT_METRIC_L2 ? 2 : 1);
    cgrt_space_config space = space_of("text", dim, metric, CGRT_DTYPE_F32, 0);
    // With rows on the host, a GPU takes its threshold from lower bounds.
    space.placement = metric == CGRT_METRIC_DOT ? CGRT_PLACEMENT_HOST : CGRT_PLACEMENT_DEVICE;
    shaped s = shaped_new(r, &space, &(recipe){shape, 0, length}, 1, rows);
    const basis_kind kind = basis_earned(shape);
    const uint64_t rounds = is_quick() ? 6 : kind == AXES && !r->gpu ? 24 : 12;
    fix_bases(&s);
    write_drawn(&s, 0, s.m.rows);
    const bool right =
        ok(train(&s) && survives_rounds(&s, rounds),
           "with %s, the bound covers the worst errors: metric %d, dimension %d, length %g",
           basis_names[kind], (int)metric, (int)dim, (double)length);
    if (right && kind == AXES && metric == CGRT_METRIC_L2) {
        shorten_axes(&s.m, 0.97F);
        ok(survives_rounds(&s, 4), "it allows for axes that are far from unit length");
    }
    model_free(&s.m);
}

static void run(rig *r)
{
    test_attacks(r, TAPERING, CGRT_METRIC_L2, 384, 1);
    test_attacks(r, CLUSTERS, CGRT_METRIC_L2, 256, 1);
    if (!is_thorough(r))
        return;
    test_attacks(r, TAPERING, CGRT_METRIC_COSINE, MOST_COLUMNS, 1);
    test_attacks(r, LOW_RANK, CGRT_METRIC_DOT, 389, 1e12F);
    test_attacks(r, CLUSTERS, CGRT_METRIC_COSINE, 384, 1);
    test_attacks(r, CLUSTERS, CGRT_METRIC_DOT, 128, 1e-12F);
}

int main(void)
{
    for_each_path(run);
    return tap_done();
}
