// An index of several spaces beside a plain float64 model of it, and queries to put to both.
#ifndef CG_TESTS_RETRIEVAL_MODEL_H
#define CG_TESTS_RETRIEVAL_MODEL_H

#include "support/corpus.h"

enum { MODEL_SPACES = 16, MODEL_ATTRIBUTES = 2, MOST_CONDITIONS = 3 };

// The vectors of some rows or queries, in one space. Item i has those from offsets[i] on.
typedef struct vectors {
    float *values;
    uint64_t *offsets;
} vectors;

// Row i has id corpus_id(i). Its attributes are "session", below 10, and "time", which is any
// number.
typedef struct model {
    const rig *r;
    cgrt_index *index;
    uint64_t space_count;
    cgrt_space_config spaces[MODEL_SPACES];
    uint64_t rows;
    vectors stored[MODEL_SPACES];
    uint64_t *attributes[MODEL_ATTRIBUTES];
    bool *present;
    // Values are -1, 0 or 1, so that ties abound.
    bool whole_numbers;
    uint64_t seed;
} model;

extern const char *const attribute_names[MODEL_ATTRIBUTES];

cgrt_space_config space_of(const char *name, uint64_t dim, cgrt_metric metric, cgrt_dtype storage,
                           uint32_t flags);

// With random values, and 0 to `most_tokens` tokens a row. No row is written yet.
model model_new(const rig *r, const cgrt_space_config *spaces, uint64_t space_count, uint64_t rows,
                uint64_t most_tokens, bool whole_numbers);
void model_free(model *m);
uint64_t below(model *m, uint64_t limit);

// New values and attributes for these rows, with as many tokens as before.
void model_redraw(model *m, uint64_t first, uint64_t count);

// Upserts rows. Afterwards the model holds the values as they were rounded.
void model_write(model *m, uint64_t first, uint64_t count);
void model_remove_every(model *m, uint64_t first, uint64_t step);
void model_save_and_load(model *m);

// `desc` is the truth: the model reads it as the index does. It points into the question.
typedef struct question {
    cgrt_query_desc desc;
    cgrt_space_queries parts[MODEL_SPACES];
    uint64_t space_numbers[MODEL_SPACES];
    vectors asked[MODEL_SPACES];
    cgrt_condition conditions[MOST_CONDITIONS];
    // What the descriptor's sets hold.
    const uint64_t *among_set_ids;
    uint64_t among_set_count;
    const uint64_t *exclude_set_ids;
    uint64_t exclude_set_count;
} question;

void question_init(question *q, uint64_t query_count, uint64_t k);
void question_free(question *q);

// Adds a space with random queries, of 0 to `most_tokens` tokens, or with none if that is STORED.
#define STORED UINT64_MAX
void question_add_space(question *q, model *m, uint64_t space, double weight, uint64_t most_tokens);
void question_add_condition(question *q, uint64_t attribute, cgrt_comparison comparison,
                            uint64_t value);

// The model's score of a row, as the index would give it.
double retrieval_score(const model *m, const question *q, uint64_t query, uint64_t row);

// Each runs an operation and compares a spread of its queries with the model. If they differ, it
// says how, and what was asked.
bool top_k_is_right(const model *m, const question *q);
bool range_is_right(const model *m, const question *q);
bool scores_are_right(const model *m, const question *q, uint64_t count, const uint64_t *ids);
bool graph_is_right(const model *m, const question *q);

static inline uint64_t row_of_id(uint64_t id)
{
    return (corpus_id(0) - id) / 3;
}

static inline bool holds_tokens(const model *m, uint64_t space)
{
    return m->spaces[space].flags & CGRT_SPACE_TOKENS;
}

#endif
