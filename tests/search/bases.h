// Rows that earn a space a basis, and a look at the one that it has.
#ifndef CG_TESTS_SEARCH_BASES_H
#define CG_TESTS_SEARCH_BASES_H

#include "index/codes.h"
#include "support/trial.h"

typedef enum basis_kind { NO_BASIS, AXES, CENTRES } basis_kind;
extern const char *const basis_names[];

// CROWDS are clusters whose rows fp32 can barely tell apart.
typedef enum cloud {
    ROUND,
    TAPERING,
    LOW_RANK,
    CONSTANT_COLUMNS,
    CLUSTERS,
    TIGHT_CLUSTERS,
    CROWDS
} cloud;

// How a space's rows and queries are drawn.
typedef struct recipe {
    cloud shape;
    // Each has axes, centres and a mean of its own.
    uint64_t variant;
    // About the length of a vector.
    float length;
} recipe;

// A model whose vectors follow recipes, which may change at any time.
typedef struct shaped {
    model m;
    recipe recipes[MODEL_SPACES];
} shaped;

// Enough for a search to take each of its plans.
uint64_t enough_rows(const rig *r);

// No row is drawn or written yet. CGRT_TEST_SEED changes all that is drawn.
shaped shaped_new(const rig *r, const cgrt_space_config *spaces, const recipe *recipes,
                  uint64_t space_count, uint64_t rows);
void write_drawn(shaped *s, uint64_t first, uint64_t count);

// From now on each space gets the basis that its recipe earns, however few its rows are, and only
// when it is told to train.
void fix_bases(const shaped *s);

// Trains every space. Returns whether each then has the basis that its recipe earns, and whether
// that keeps the promises of codes.h. If not, it says why.
bool train(const shaped *s);

// Multiplies the axes of the first space, which are fixed, and codes its rows again.
void shorten_axes(model *m, float factor);

// The host's copy. `header` is followed by the vectors, or NULL with no basis.
typedef struct basis {
    basis_kind kind;
    uint32_t dim;
    uint32_t rows;
    float *mean;
    cg_basis *header;
} basis;

basis basis_of(const model *m, uint64_t space);
void basis_free(basis b);
basis_kind kind_of_basis(const model *m, uint64_t space);
basis_kind basis_earned(cloud shape);
bool is_same_basis(basis a, basis b);

// Only each backend's own choice of path tries every case.
bool is_thorough(const rig *r);

#endif
