// Writes of every kind, for a model with two dense spaces and a token space. A row's vectors follow
// from its id and the stamp of the write that gave them, and are small integers, so that every
// comparison is exact.
#ifndef CG_TESTS_SUPPORT_CHANGES_H
#define CG_TESTS_SUPPORT_CHANGES_H

#include "model.h"

enum { MAIN_SPACE, HALF_SPACE, TOKEN_SPACE, SPACES };
// Those that the model may grow by.
enum { OPTIONAL_SPACE = SPACES, LATE_TOKEN_SPACE, MOST_SPACES };
enum { GROWN_SPACES = 31, GROWN_ATTRIBUTES = 15 };
enum { ALL_SPACES = 7, ALL_ATTRIBUTES = 3, MODEL_ROWS = 400, MOST_TOKENS = 6 };

typedef struct change {
    cgrt_write_mode mode;
    uint32_t flags;
    // A bit for each that is given.
    uint32_t spaces;
    uint32_t attributes;
    // Not 0. It is also the mark.
    uint32_t stamp;
    uint64_t count;
    uint64_t ids[MODEL_ROWS];
} change;

// With an empty index. `dim` is that of the main space; a wide one outgrows the shared pool.
model three_space_model(const rig *r, uint64_t dim, cgrt_placement placement);

// What is left for it to grow by, but no more than so many of each. The spaces go in `room`.
cgrt_index_schema additions_for(const model *m, uint64_t spaces, uint64_t attributes,
                                cgrt_space_config room[MOST_SPACES]);
void grow_both_by(model *m, uint64_t spaces, uint64_t attributes);

// Gives all that a new model has, to `count` rows that lie `step` apart.
change change_of(cgrt_write_mode mode, uint64_t first, uint64_t count, uint64_t step,
                 uint32_t stamp);

// A valid change of any kind, to up to `most` of the rows from `first` up to `end`.
change random_change(const model *m, uint64_t first, uint64_t end, uint64_t most, uint32_t stamp,
                     uint64_t *seed);

// A change's descriptor, with all that it points to.
typedef struct described_change {
    cgrt_write_desc desc;
    cgrt_space_rows spaces[MOST_SPACES];
    cgrt_attribute_values attributes[MODEL_MOST_ATTRIBUTES];
    float *vectors[MOST_SPACES];
    uint64_t offsets[MODEL_ROWS + 1];
    bool present[MODEL_ROWS];
    uint64_t values[MODEL_MOST_ATTRIBUTES][MODEL_ROWS];
} described_change;

described_change *describe_change(const change *c, uint64_t dim);
void described_change_free(described_change *d);

// Makes the change in the model alone, or in its index too.
void change_model(model *m, const change *c);
void change_both(model *m, const change *c);

#endif
