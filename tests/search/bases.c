#include "bases.h"

#include "index/cpu/centring.h"
#include "index/index.h"
#include "index/snapshot.h"
#include "index/table.h"

#include <stdlib.h>

enum { CLUSTER_COUNT = 12, RANK = 20 };

const char *const basis_names[] = {"no basis", "axes", "centres"};

uint64_t enough_rows(const rig *r)
{
    const uint64_t most = r->gpu ? 40000 : 5000;
    return is_thorough(r) ? most : r->gpu && is_quick() ? most / 4 : most / 2;
}

bool is_thorough(const rig *r)
{
    return r->primary && !r->forced && !is_quick();
}

basis_kind basis_earned(cloud shape)
{
    return shape == ROUND ? NO_BASIS : shape >= CLUSTERS ? CENTRES : AXES;
}

static float sign_at(uint64_t pattern, uint64_t column)
{
    uint64_t mixed = (column + 1 + (pattern << 20)) * 0x9E3779B97F4A7C15U;
    mixed = (mixed ^ mixed >> 32) * 0xD6E8FEB86659FD93U;
    return mixed >> 63 ? 1 : -1;
}

// Each variant starts at another column. The reflection keeps the axes off the columns.
static void taper(const recipe *how, uint64_t dim, float *values)
{
    float along = 0;
    for (uint64_t k = 0, rank = how->variant * 131 % dim; k < dim; k++) {
        const float falling = 1 / (1 + (float)rank / 48);
        values[k] *= 0.22F * (how->shape == LOW_RANK ? (float)(rank < RANK) : falling * falling);
        along += values[k] * sign_at(0, k);
        rank = rank + 1 < dim ? rank + 1 : 0;
    }
    for (uint64_t k = 0; k < dim; k++)
        values[k] -= 2 * along / (float)dim * sign_at(0, k);
}

static void follow_recipe(model *m, uint64_t space, float *values)
{
    const recipe *how = &((shaped *)m)->recipes[space];
    const uint64_t dim = m->spaces[space].dim;
    const float unit = 1 / sqrtf((float)dim);
    const uint64_t pattern = 1 + how->variant * (CLUSTER_COUNT + 1);
    const uint64_t cluster = pattern + 1 + below(m, CLUSTER_COUNT);
    const float noise = how->shape == CROWDS ? 1e-5F : how->shape == TIGHT_CLUSTERS ? 0.02F : 0.25F;
    if (basis_earned(how->shape) == AXES)
        taper(how, dim, values);
    for (uint64_t k = 0; k < dim; k++) {
        if (how->shape >= CLUSTERS)
            values[k] = 0.85F * unit * (sign_at(cluster, k) + noise * values[k]);
        else if (how->shape == ROUND)
            values[k] *= 0.85F * unit;
        else if (how->shape == CONSTANT_COLUMNS && k % 3 == 0)
            values[k] = 0;
        values[k] = how->length * (values[k] + 0.4F * unit * sign_at(pattern, k));
    }
}

shaped shaped_new(const rig *r, const cgrt_space_config *spaces, const recipe *recipes,
                  uint64_t space_count, uint64_t rows)
{
    const char *seed = getenv("CGRT_TEST_SEED");
    shaped s = {.m = model_blank(r, spaces, space_count, rows)};
    memcpy(s.recipes, recipes, space_count * sizeof *recipes);
    s.m.reshape = follow_recipe;
    s.m.seed += 1000003 * (spaces[0].metric + 3 * (seed ? strtoull(seed, NULL, 10) : 0));
    return s;
}

void write_drawn(shaped *s, uint64_t first, uint64_t count)
{
    model_redraw(&s->m, first, count);
    model_write(&s->m, first, count);
}

void fix_bases(const shaped *s)
{
    static const cg_basis_choice choices[] = {CG_BASIS_NONE, CG_BASIS_AXES, CG_BASIS_CENTRES};
    for (uint64_t i = 0; i < s->m.space_count; i++)
        s->m.index->table->spaces[i].fixed_basis = choices[basis_earned(s->recipes[i].shape)];
}

static uint64_t basis_bytes(basis b)
{
    return sizeof *b.header + (uint64_t)b.rows * cg_code_length(b.dim) * sizeof(float);
}

static basis_kind kind_in(const cg_codes *codes)
{
    return cg_has_axes(codes) ? AXES : cg_has_centres(codes) ? CENTRES : NO_BASIS;
}

basis_kind kind_of_basis(const model *m, uint64_t space)
{
    cg_snapshot *snapshot = cg_snapshot_take(m->index);
    const basis_kind kind = kind_in(&cg_snapshot_view(snapshot)->spaces[space].codes);
    cg_snapshot_release(snapshot);
    return kind;
}

basis basis_of(const model *m, uint64_t space)
{
    cg_snapshot *snapshot = cg_snapshot_take(m->index);
    const cg_codes *codes = &cg_snapshot_view(snapshot)->spaces[space].codes;
    const uint32_t dim = (uint32_t)m->spaces[space].dim;
    basis b = {kind_in(codes), dim, codes->basis_rows, test_alloc(dim, sizeof *b.mean), NULL};
    const void *mean =
        m->r->gpu ? codes->codebook
                  : cg_narrow_mean(codes->codebook, &cg_snapshot_schema(snapshot)->shapes[space]);
    MUST(cgrt_memory_copy(m->r->stream, b.mean, mean, dim * sizeof *b.mean));
    if (b.kind != NO_BASIS) {
        MUST_SYSTEM((b.header = aligned_alloc(_Alignof(cg_basis), basis_bytes(b))));
        MUST(cgrt_memory_copy(m->r->stream, b.header, codes->basis, basis_bytes(b)));
    }
    cg_snapshot_release(snapshot);
    return b;
}

void basis_free(basis b)
{
    free(b.mean);
    free(b.header);
}

bool is_same_basis(basis a, basis b)
{
    return a.rows == b.rows &&
           (!a.rows || memcmp(a.header + 1, b.header + 1, basis_bytes(a) - sizeof *a.header) == 0);
}

void shorten_axes(model *m, float factor)
{
    const basis b = basis_of(m, 0);
    if (!b.header)
        return;
    float *values = (float *)(b.header + 1);
    for (uint64_t i = 0; i < (uint64_t)b.rows * cg_code_length(b.dim); i++)
        values[i] *= factor;
    b.header->defect += 1.001F - factor * factor;
    cg_snapshot *snapshot = cg_snapshot_take(m->index);
    void *own = (void *)cg_snapshot_view(snapshot)->spaces[0].codes.basis;
    MUST(cgrt_memory_copy(m->r->stream, own, b.header, basis_bytes(b)));
    cg_snapshot_release(snapshot);
    // A write of all the rows would train the space again.
    model_write(m, 0, m->rows / 2);
    model_write(m, m->rows / 2, m->rows - m->rows / 2);
    const basis now = basis_of(m, 0);
    MUST_SYSTEM(is_same_basis(b, now));
    basis_free(now);
    basis_free(b);
}

// By power iteration, which can only fall short of it.
static double defect_of(basis b)
{
    double *vector = test_alloc(2 * (uint64_t)b.dim, sizeof *vector);
    double *next = vector + b.dim;
    double length = 0;
    for (uint32_t k = 0; k < b.dim; k++)
        vector[k] = (double)sign_at(1, k) / sqrt(b.dim);
    for (int round = 0; round < 8; round++) {
        for (uint32_t k = 0; k < b.dim; k++)
            next[k] = -vector[k];
        for (uint32_t i = 0; i < b.rows; i++) {
            const float *axis = cg_basis_vector(b.header, b.dim, i);
            double along = 0;
            for (uint32_t k = 0; k < b.dim; k++)
                along += (double)axis[k] * vector[k];
            for (uint32_t k = 0; k < b.dim; k++)
                next[k] += along * (double)axis[k];
        }
        length = 0;
        for (uint32_t k = 0; k < b.dim; k++)
            length = hypot(length, next[k]);
        for (uint32_t k = 0; k < b.dim && length > 0; k++)
            vector[k] = next[k] / length;
    }
    free(vector);
    return length;
}

static const char *fault_of_axes(basis b)
{
    const cg_basis *header = b.header;
    const uint32_t blocks = cg_code_blocks(b.dim);
    if (b.rows != b.dim || !(defect_of(b) <= (double)header->defect))
        return "are further from right angles than they say";
    if (header->lead_weight < 1 || header->lead_weight > CG_MOST_LEAD_WEIGHT)
        return "have a lead weight out of range";
    for (uint32_t block = 0; block < blocks; block++)
        if (!(header->spreads[block] >= CG_LEAST_SPREAD && header->spreads[block] <= 1))
            return "have a spread out of range";
    cg_rung last = {0, 0};
    for (uint32_t level = 0; level < CG_LEVELS; last = header->rungs[level++]) {
        const cg_rung rung = header->rungs[level];
        if (rung.low > rung.high || rung.high < last.high || rung.low < last.low)
            return "have a ladder that does not rise";
    }
    return last.low == blocks && last.high == blocks ? NULL : "have no rung for the whole code";
}

static const char *fault_of_centres(basis b)
{
    for (uint32_t i = 0; i < b.rows; i++) {
        const float *centre = cg_basis_vector(b.header, b.dim, i);
        double length = 0;
        for (uint32_t k = 0; k < b.dim; k++)
            length = hypot(length, centre[k]);
        if (!(length <= 1.001 * (double)b.header->extent))
            return "reach past their extent";
    }
    return NULL;
}

bool train(const shaped *s)
{
    MUST(cgrt_index_optimize(s->m.index, s->m.r->stream));
    bool right = true;
    for (uint64_t space = 0; space < s->m.space_count; space++) {
        const basis b = basis_of(&s->m, space);
        const char *fault = b.kind != basis_earned(s->recipes[space].shape)
                                ? "are not what it earns"
                            : b.kind == AXES    ? fault_of_axes(b)
                            : b.kind == CENTRES ? fault_of_centres(b)
                                                : NULL;
        if (fault)
            note("space %d, of dimension %u and cloud %d, has %s, which %s", (int)space, b.dim,
                 (int)s->recipes[space].shape, basis_names[b.kind], fault);
        right &= !fault;
        basis_free(b);
    }
    return right;
}
