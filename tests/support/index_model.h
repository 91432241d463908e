// A plain model of an index with two dense spaces, a token space and two attributes. A row's
// vectors follow from its id and the stamp of the write that gave them, and are small integers, so
// that every comparison is exact.
#ifndef CG_TESTS_INDEX_MODEL_H
#define CG_TESTS_INDEX_MODEL_H

#include "support/rig.h"

enum { MAIN_SPACE, HALF_SPACE, TOKEN_SPACE, SPACES };
enum { ATTRIBUTES = 2, ALL_SPACES = 7, ALL_ATTRIBUTES = 3, MODEL_ROWS = 400, MOST_TOKENS = 6 };

typedef struct model_row {
    bool present;
    // 0 for tokens that were never given.
    uint32_t stamps[SPACES];
    uint64_t attributes[ATTRIBUTES];
} model_row;

typedef struct model {
    // Of the main space; a wide one outgrows the shared pool.
    uint64_t dim;
    uint64_t mark;
    model_row rows[MODEL_ROWS];
} model;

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

// Row i has id model_id(i).
static inline uint64_t model_id(uint64_t row)
{
    return row << 40 | row;
}

cgrt_error *model_index_create(cgrt_context *context, uint64_t dim, cgrt_placement placement,
                               cgrt_index **index);
cgrt_index *model_index(const rig *r, uint64_t dim, cgrt_placement placement);

// Gives everything, to `count` rows that lie `step` apart.
change change_of(cgrt_write_mode mode, uint64_t first, uint64_t count, uint64_t step,
                 uint32_t stamp);

// A valid change of any kind, to up to `most` of the rows from `first` up to `end`.
change random_change(const model *m, uint64_t first, uint64_t end, uint64_t most, uint32_t stamp,
                     uint64_t *seed);

// A change's descriptor, with all that it points to.
typedef struct described_change {
    cgrt_write_desc desc;
    cgrt_space_rows spaces[SPACES];
    cgrt_attribute_values attributes[ATTRIBUTES];
    float *vectors[SPACES];
    uint64_t offsets[MODEL_ROWS + 1];
    uint64_t values[ATTRIBUTES][MODEL_ROWS];
} described_change;

described_change *describe_change(const change *c, uint64_t dim);
void described_change_free(described_change *d);

// Returns how many rows it changed.
uint64_t model_apply(model *m, const change *c);

// Makes the change in both.
void change_both(model *m, cgrt_index *index, cgrt_stream *stream, const change *c);

// Reads everything back, and searches. The second also says what differs.
bool index_is(const model *m, cgrt_index *index, cgrt_stream *stream);
bool index_matches(const model *m, cgrt_index *index, cgrt_stream *stream);

// One search of the main space for all rows: each one's score, or minus infinity if it is no hit.
void search_all_rows(cgrt_index *index, cgrt_stream *stream, uint64_t dim, float *scores);
float model_score(const model *m, uint64_t row);

cgrt_index_usage usage_of(cgrt_index *index);

// On the device and on the host.
uint64_t bytes_of(cgrt_index *index);

// The caller frees it.
void *save_to_memory(cgrt_index *index, cgrt_stream *stream, uint64_t *bytes);
cgrt_load_desc load_desc_of(const void *memory, uint64_t bytes);

#endif
