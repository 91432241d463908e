// What the stages of training share.
//
// A survey of a small sample tells whether the rows lie in tight clusters, or spread unevenly over
// the directions. Centres or axes are then made, and judged on rows that had no part in them.
#ifndef CG_INDEX_TRAINING_STAGES_H
#define CG_INDEX_TRAINING_STAGES_H

#include "index/basis.h"
#include "index/bound.h"
#include "index/encoding.h"

enum { CG_SURVEYED_ROWS = 2048, CG_NO_CLUSTER = UINT16_MAX };

typedef struct cg_training cg_training;

// Each does some of its work, and says with cg_go_to() when that is all done.
typedef cgrt_error *cg_training_stage(cg_training *t);

// A row joins the cluster of the nearest leader that is close to it, or else leads a new one.
typedef struct cg_survey {
    float lengths[CG_SURVEYED_ROWS];
    uint16_t cluster_of[CG_SURVEYED_ROWS];
    uint16_t leaders[CG_SURVEYED_ROWS];
    uint16_t members[CG_SURVEYED_ROWS];
    uint32_t clusters;
    uint32_t joined;
    // The sums of 1, of the cosine and of its square, over the pairs of leaders.
    double pairs;
    double cosines;
    double squares;
    // For each cluster, as cg_row_centre() numbers them.
    uint8_t centre_of[CG_SURVEYED_ROWS];
    // The basis that the centres will be, on the host.
    cg_basis *centres;
} cg_survey;

// What a basis does for the rows that were held out, each at unit length.
typedef struct cg_verdict {
    double rows;
    // With centres: how many are close to one, and the squares that are left.
    double close;
    double left;
    // With axes: the squares in each block.
    double squares[CG_MOST_AXIS_BLOCKS];
} cg_verdict;

struct cg_training {
    // These are set for each turn.
    cg_space *space;
    cg_index_work *work;
    const cg_slots *slots;
    bool defers_axes;
    // The multiplications that the step may spend, and those that it has.
    uint64_t allowance;
    uint64_t spent;

    // NULL at the end.
    cg_training_stage *stage;
    // How far the stage is, and how many rows of the sample are in the workspace.
    uint32_t done;
    uint32_t gathered;
    uint32_t round;
    bool may_have_axes;
    cg_area *workspace;
    // For what a strip of rows gives.
    float *on_host;

    cg_survey survey;
    cg_verdict verdict;
    // Of the space's own basis: on today's rows, and when it was made. They are 1 and 0 for none.
    float residue_now;
    float residue_then;
    float defect;

    // Slots, of which the first are held out. Their rows may be removed between the steps.
    uint32_t held_out;
    uint32_t surveyed;
    uint32_t drawn;
    uint32_t sample[];
};

cg_training_stage cg_survey_rows, cg_average_clusters, cg_gather_for_axes, cg_judge_new_basis;

static inline cgrt_error *cg_go_to(cg_training *t, cg_training_stage *stage)
{
    t->stage = stage;
    t->done = 0;
    return NULL;
}

// Goes on as if there were no clusters.
cgrt_error *cg_go_on_without_centres(cg_training *t);

// So many rows make a short step.
static inline uint32_t cg_strip_rows(const cg_space_shape *shape)
{
    return (uint32_t)cg_min(cg_round_up(196608 / shape->ld, 16), 256);
}

// Centres the rows of this part of the sample that are still there, and gives their number.
cgrt_error *cg_centre_sample(cg_training *t, uint32_t first, uint32_t count, cg_centre_rows job,
                             uint32_t *found);

// Replaces the workspace, or the shadow's basis, with one whose contents are undefined.
cgrt_error *cg_make_workspace(cg_training *t, uint64_t bytes);
cgrt_error *cg_make_basis(cg_training *t, uint32_t rows);

// Two vectors are close if the square of their distance is below this share of their own squares.
// In few dimensions, chance alone brings many near each other.
static inline double cg_closeness(uint32_t dim)
{
    return 0.35 * exp2(-32.0 / dim);
}

// The share of the rows that must be close to a centre, for centres to be the better basis.
double cg_share_for_centres(const cg_training *t);

// Whether the survey found that some directions hold much more than others.
bool cg_is_uneven(const cg_training *t);

// Fills in what follows from the squares in each block. Returns whether the axes are a gain.
bool cg_describe_axes(uint32_t dim, const cg_verdict *verdict, cg_basis *basis);
bool cg_are_axes_steep(uint32_t dim, const cg_basis *basis);

#endif
