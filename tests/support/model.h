// An index beside a plain model of it. model.c makes one, model_write.c changes it, and
// model_contents.c compares it with an index. question.h puts queries to both.
#ifndef CG_TESTS_SUPPORT_MODEL_H
#define CG_TESTS_SUPPORT_MODEL_H

#include "index_calls.h"

// A model starts with MODEL_ATTRIBUTES, and may be given the others.
enum { MODEL_SPACES = 16, MODEL_ATTRIBUTES = 2, MODEL_MOST_ATTRIBUTES = 4 };

// The vectors of some rows or queries, in one space. Item i has those from offsets[i] on or, with
// no offsets, one. In a sparse space a "vector" is one weight, and the terms are in no order.
typedef struct vector_list {
    float *values;
    uint64_t *offsets;
    uint32_t *terms;
} vector_list;

// Row i has id corpus_id(i), and is in the index while present[i]. Its attributes are "session" and
// "time". Drawn at random, the first is below 10 and the second is any number. Then come
// "balance", an int64, and "rating", a float64, which are drawn near 0 or at their types' edges.
typedef struct model {
    const rig *r;
    cgrt_index *index;
    uint64_t space_count;
    cgrt_space_config spaces[MODEL_SPACES];
    uint64_t rows;
    vector_list stored[MODEL_SPACES];
    // By row. False only in an optional space, where `stored` then means nothing.
    bool *has_vector[MODEL_SPACES];
    uint64_t attribute_count;
    // The bytes of each one's type.
    uint64_t *attributes[MODEL_MOST_ATTRIBUTES];
    bool *present;
    uint64_t mark;
    // Random values are -1, 0 or 1, so that ties abound.
    bool whole_numbers;
    // If set, it is given each dense vector that is drawn, to change.
    void (*reshape)(struct model *m, uint64_t space, float *values);
    uint64_t seed;
} model;

extern const char *const attribute_names[MODEL_MOST_ATTRIBUTES];
extern const cgrt_attribute_type attribute_types[MODEL_MOST_ATTRIBUTES];

uint64_t bits_of_double(double value);
double double_of_bits(uint64_t bits);

// Negative, 0 or positive, by the type's own arithmetic.
int compare_values(cgrt_attribute_type type, uint64_t a, uint64_t b);

cgrt_space_config space_of(const char *name, uint64_t dim, cgrt_metric metric, cgrt_dtype storage,
                           uint32_t flags);

// With random values, and 0 to `most_tokens` tokens a row, or 8 times as many terms. No row is
// written yet.
model model_new(const rig *r, const cgrt_space_config *spaces, uint64_t space_count, uint64_t rows,
                uint64_t most_tokens, bool whole_numbers);

// The same with no values drawn, for a model that only model_apply changes.
model model_blank(const rig *r, const cgrt_space_config *spaces, uint64_t space_count,
                  uint64_t rows);
void model_free(model *m);
uint64_t below(model *m, uint64_t limit);

uint64_t random_attribute(model *m, uint64_t attribute);

// Random items for a space, of which the first has the most tokens; or zeros, with these offsets.
vector_list random_vectors(model *m, uint64_t space, uint64_t count, uint64_t most_tokens);
vector_list vector_list_with(const model *m, uint64_t space, uint64_t count, uint64_t *offsets);
void vector_list_free(vector_list list);

// New values and attributes for these rows, with as many tokens as before. A third of them get no
// vector in an optional space.
void model_redraw(model *m, uint64_t first, uint64_t count);

// To the nearest value that the storage holds. Ties go to even.
void round_as_stored(cgrt_dtype storage, float *values, uint64_t count);

// Does to the model alone what a valid write from host memory does to an index. Returns how many
// rows it changed.
uint64_t model_apply(model *m, const cgrt_write_desc *write);

// These change both. The first upserts the model's own rows, and then rounds them as stored.
void model_write(model *m, uint64_t first, uint64_t count);
void model_remove_every(model *m, uint64_t first, uint64_t step);
void model_save_and_load(model *m);

// These grow both: by the next of `attribute_names`, or by spaces in which no row has anything.
void model_add(model *m, cgrt_index_schema additions);
void model_add_attribute(model *m);
void model_add_space(model *m, cgrt_space_config space);

// The same to the model alone.
void model_grow(model *m, const cgrt_index_schema *additions);

// Reads everything back from an index, and searches its first space. The second says what differs.
bool index_is(const model *m, cgrt_index *index, cgrt_stream *stream);
bool index_matches(const model *m, cgrt_index *index, cgrt_stream *stream);

static inline bool holds_tokens(const model *m, uint64_t space)
{
    return m->spaces[space].flags & CGRT_SPACE_TOKENS;
}

static inline bool is_sparse(const model *m, uint64_t space)
{
    return m->spaces[space].flags & CGRT_SPACE_SPARSE;
}

static inline bool has_offsets(const model *m, uint64_t space)
{
    return holds_tokens(m, space) || is_sparse(m, space);
}

// The values in one "vector" of a list.
static inline uint64_t width_of(const model *m, uint64_t space)
{
    return is_sparse(m, space) ? 1 : m->spaces[space].dim;
}

static inline bool is_optional(const model *m, uint64_t space)
{
    return m->spaces[space].flags & CGRT_SPACE_OPTIONAL;
}

// Where an item's vectors start, which is where those of the one before end.
static inline uint64_t first_vector(vector_list list, uint64_t item)
{
    return list.offsets ? list.offsets[item] : item;
}

#endif
