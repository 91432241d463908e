// Queries to put to both a model and its index. question.c makes them, question_keys.c answers them
// in float64, and question_check.c compares the answers.
#ifndef CG_TESTS_SUPPORT_QUESTION_H
#define CG_TESTS_SUPPORT_QUESTION_H

#include "model.h"

enum { MOST_CONDITIONS = 2 * CGRT_SEARCH_MAX_CONDITIONS };

// `desc` is the truth: the model reads it as the index does. It points into the question.
typedef struct question {
    cgrt_query_desc desc;
    cgrt_space_queries parts[MODEL_SPACES];
    uint64_t space_numbers[MODEL_SPACES];
    vector_list asked[MODEL_SPACES];
    cgrt_condition conditions[MOST_CONDITIONS];
    // What the descriptor's sets hold.
    const uint64_t *among_set_ids;
    uint64_t among_set_count;
    const uint64_t *exclude_set_ids;
    uint64_t exclude_set_count;
    // Every sum is exact in float64, whatever its order, so a score has no slack.
    bool exact;
    // It asks for the scores of listed ids, and so leaves no row out.
    bool is_scoring;
} question;

void question_init(question *q, uint64_t query_count, uint64_t k);

// One query with three ones, in the first space. It is exact if that holds small whole numbers.
void question_init_probe(question *q, const model *m, uint64_t k);
void question_free(question *q);

// Adds a space with random queries, of 0 to `most_tokens` tokens, or with none if that is STORED.
#define STORED UINT64_MAX
void question_add_space(question *q, model *m, uint64_t space, double weight, uint64_t most_tokens);
void question_add_condition(question *q, uint64_t attribute, cgrt_comparison comparison,
                            uint64_t value);

// Adds CGRT_AND or CGRT_OR, of the next so many expressions.
cgrt_condition *question_add_junction(question *q, cgrt_comparison junction, uint64_t operands);

// The numbers of an attribute, and of the space that a stored query has its vector from.
uint64_t attribute_named(const char *name);
uint64_t source_of(const model *m, const question *q, uint64_t part);

// Whether each row passes a query's filters. The caller frees them.
bool *passing_rows(const model *m, const question *q, uint64_t query);

// Whether a stored query lacks a vector that a sum of its spaces needs.
bool lacks_vector(const model *m, const question *q, uint64_t query);

// The model's score of a row, as the index would give it.
double retrieval_score(const model *m, const question *q, uint64_t query, uint64_t row);

// Higher is better, and minus infinity is no hit. The index's key may be `slack` away before it is
// rounded to a float.
typedef struct row_key {
    double value;
    double slack;
} row_key;

// A key for each row, after the filters. The caller frees them.
row_key *model_keys(const model *m, const question *q, uint64_t query);

// The weighted sum over the spaces, whatever the filters.
row_key summed_key(const model *m, const question *q, uint64_t query, uint64_t row);

// The same in one space, with no weight.
row_key part_key(const model *m, const question *q, uint64_t part, uint64_t query, uint64_t row);

// Turns a score into a key, and back.
double oriented(const model *m, const question *q, double value);

// Whether these are one query's k best hits, with their padding. If not, it says why.
bool hits_are_right(const model *m, const question *q, uint64_t query, const uint64_t *ids,
                    const float *scores, uint64_t count);

// Each runs an operation and compares a spread of its queries with the model. If they differ, it
// says how, and what was asked.
bool top_k_is_right(const model *m, const question *q);
bool top_k_is_right_every(const model *m, const question *q, uint64_t step);
bool range_is_right(const model *m, const question *q);
bool scores_are_right(const model *m, const question *q, uint64_t count, const uint64_t *ids);
bool graph_is_right(const model *m, const question *q);
bool selection_is_right(const model *m, const question *q);

#endif
