// Surveying a sample, by the cosines of its rows with each other; and the centres of its clusters.
#include "index/training_stages.h"

#include <stdlib.h>
#include <string.h>

enum {
    // Rows with no clusters show it by then.
    PROBED_ROWS = 512,
    // Every bound allows for the rounding of the longest centre, so none may be so many times as
    // far from the mean as the median row.
    ABSURD = 128,
};
// How many times the variance of cosines must exceed that of rows with no favoured direction.
#define UNEVEN 1.4

bool cg_is_uneven(const cg_training *t)
{
    const cg_survey *s = &t->survey;
    if (t->space->fixed_basis || !s->pairs)
        return t->space->fixed_basis == CG_BASIS_AXES;
    const double mean = s->cosines / s->pairs;
    return (s->squares / s->pairs - mean * mean) * t->space->shape.dim > UNEVEN;
}

double cg_share_for_centres(const cg_training *t)
{
    return t->may_have_axes && cg_is_uneven(t) ? 0.5 : 0.08;
}

static void place_in_cluster(cg_survey *s, uint32_t row, const float *cosines, double closeness)
{
    const double length = (double)s->lengths[row];
    s->cluster_of[row] = CG_NO_CLUSTER;
    if (!(length > 0))
        return;
    double best = 1 - closeness;
    double sum = 0;
    double squares = 0;
    for (uint32_t i = 0; i < s->clusters; i++) {
        const double cosine = (double)cosines[s->leaders[i]];
        sum += cosine;
        squares += cosine * cosine;
        if (cosine <= best)
            continue;
        const double other = (double)s->lengths[s->leaders[i]];
        const double likeness = cosine * 2 * length * other / (length * length + other * other);
        if (likeness > best) {
            best = likeness;
            s->cluster_of[row] = (uint16_t)i;
        }
    }
    if (s->cluster_of[row] == CG_NO_CLUSTER) {
        s->pairs += s->clusters;
        s->cosines += sum;
        s->squares += squares;
        s->leaders[s->clusters] = (uint16_t)row;
        s->cluster_of[row] = (uint16_t)s->clusters++;
    } else {
        s->joined++;
    }
    s->members[s->cluster_of[row]]++;
}

static float *surveyed_row(const cg_training *t, uint64_t row)
{
    return (float *)t->workspace->start + row * t->space->shape.ld;
}

static cgrt_error *survey_strip(cg_training *t, uint32_t strip)
{
    const cg_space_shape *shape = &t->space->shape;
    const uint32_t first = t->gathered;
    const uint64_t ld = cg_round_up(first + strip, CG_ROW_ALIGNMENT);
    const uint64_t bytes = strip * (ld + 1) * sizeof(float);
    void *cosines = NULL;
    CG_TRY(cg_work_buffer(t->work, CG_FOR_VALUES, bytes, &cosines));
    uint32_t found = 0;
    CG_TRY(cg_centre_sample(t, t->held_out + t->done, strip,
                            (cg_centre_rows){.codebook = t->space->shadow.codebook->start,
                                             surveyed_row(t, first),
                                             shape->ld,
                                             1,
                                             (float *)cosines + strip * ld},
                            &found));
    t->done += strip;
    t->gathered += found;
    t->spent = (uint64_t)found * t->gathered * shape->dim;
    CG_TRY(cg_multiply(t->work, cg_matrix(surveyed_row(t, first), found, shape->ld),
                       cg_matrix(surveyed_row(t, 0), t->gathered, shape->ld), shape->dim, cosines,
                       ld));
    CG_TRY(cg_work_download(t->work, t->on_host, cosines, bytes));
    memcpy(t->survey.lengths + first, t->on_host + strip * ld, found * sizeof(float));
    for (uint32_t i = 0; i < found; i++)
        place_in_cluster(&t->survey, first + i, t->on_host + i * ld, cg_closeness(shape->dim));
    return NULL;
}

static bool is_absurd(const cg_training *t, uint32_t cluster)
{
    const cg_survey *s = &t->survey;
    const float least = s->lengths[s->leaders[cluster]] / ABSURD;
    uint32_t far_shorter = 0;
    for (uint32_t row = 0; row < t->gathered; row++)
        far_shorter += s->lengths[row] < least;
    return far_shorter > t->gathered / 2;
}

// Gives centres to the largest clusters, and returns their number.
static uint32_t choose_clusters(cg_training *t)
{
    cg_survey *s = &t->survey;
    const uint32_t least_members = t->space->fixed_basis ? 1 : 3;
    uint32_t centres = 0;
    for (uint32_t size = t->gathered, smaller = 0; size >= least_members; size = smaller) {
        smaller = 0;
        for (uint32_t i = 0; i < s->clusters && centres < CG_MOST_CENTRES; i++) {
            if (s->members[i] == size && !is_absurd(t, i))
                s->centre_of[i] = (uint8_t)++centres;
            else if (s->members[i] < size)
                smaller = (uint32_t)cg_max(smaller, s->members[i]);
        }
    }
    return centres;
}

static cgrt_error *begin_centres(cg_training *t)
{
    const uint32_t centres = choose_clusters(t);
    // The mean is the centre of a cluster that has every row.
    if (!centres || (t->survey.clusters == 1 && !t->space->fixed_basis))
        return cg_go_on_without_centres(t);
    CG_TRY(cg_make_basis(t, centres));
    if (!(t->survey.centres = aligned_alloc(_Alignof(cg_basis), t->space->shadow.basis.bytes)))
        return cg_error_no_host_memory();
    memset(t->survey.centres, 0, t->space->shadow.basis.bytes);
    memset(t->survey.members, 0, sizeof t->survey.members);
    return cg_go_to(t, cg_average_clusters);
}

cgrt_error *cg_survey_rows(cg_training *t)
{
    const cg_space *space = t->space;
    if (!t->surveyed || space->fixed_basis == CG_BASIS_AXES)
        return cg_go_on_without_centres(t);
    if (!t->workspace)
        CG_TRY(cg_make_workspace(t, (uint64_t)t->surveyed * space->shape.ld * sizeof(float)));
    CG_TRY(survey_strip(t, (uint32_t)cg_min(cg_strip_rows(&space->shape), t->surveyed - t->done)));
    // The first rows of a cluster have nobody to join, so only half of the share is asked for.
    if (t->done >= PROBED_ROWS && !space->fixed_basis &&
        t->survey.joined < cg_share_for_centres(t) / 2 * t->gathered)
        return cg_go_on_without_centres(t);
    return t->done < t->surveyed ? NULL : begin_centres(t);
}

static float *centre_on_host(const cg_training *t, uint32_t number)
{
    return (float *)(t->survey.centres + 1) +
           (uint64_t)number * cg_code_length(t->space->shape.dim);
}

static cgrt_error *upload_centres(cg_training *t)
{
    const cg_column *column = &t->space->shadow.basis;
    const uint32_t centres = cg_shadow_codes(t->space).basis_rows;
    cg_basis *head = t->survey.centres;
    for (uint32_t i = 0; i < centres; i++) {
        const float *centre = centre_on_host(t, i);
        double squares = 0;
        for (uint32_t k = 0; k < t->space->shape.dim; k++)
            squares += (double)centre[k] * (double)centre[k];
        head->centre_squares[i] = (float)squares;
        head->extent = fmaxf(head->extent, cg_rounded_up(sqrt(squares)));
    }
    return cg_area_fill(column->area, t->survey.centres, column->bytes);
}

cgrt_error *cg_average_clusters(cg_training *t)
{
    const cg_space_shape *shape = &t->space->shape;
    cg_survey *s = &t->survey;
    const uint32_t strip = (uint32_t)cg_min(cg_strip_rows(shape), t->gathered - t->done);
    CG_TRY(cg_work_download(t->work, t->on_host, surveyed_row(t, t->done),
                            (uint64_t)strip * shape->ld * sizeof(float)));
    for (uint64_t i = 0; i < strip; i++, t->done++) {
        const uint32_t cluster = s->cluster_of[t->done];
        if (cluster == CG_NO_CLUSTER || !s->centre_of[cluster])
            continue;
        // A running mean, whose rounding stays small beside even the tightest cluster.
        float *centre = centre_on_host(t, s->centre_of[cluster] - 1U);
        const float *row = t->on_host + i * shape->ld;
        const float length = s->lengths[t->done];
        const float share = 1 / (float)++s->members[cluster];
        double squares = 0;
        for (uint32_t k = 0; k < shape->dim; k++) {
            const float away = row[k] * length - centre[k];
            squares += (double)away * (double)away;
            centre[k] += away * share;
        }
        // A radius is a running mean too, of how far each row was from the centre so far.
        float *radius = &s->centres->centre_radii[s->centre_of[cluster] - 1U];
        if (share < 1)
            *radius += ((float)sqrt(squares) - *radius) * share / (1 - share);
    }
    if (t->done < t->gathered)
        return NULL;
    CG_TRY(upload_centres(t));
    return cg_go_to(t, cg_judge_new_basis);
}
