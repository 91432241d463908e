// Queries to put to both a model and its index. question.c makes them, question_keys.c answers them
// in float64, and question_check.c compares the answers.
#ifndef CG_TESTS_SUPPORT_QUESTION_H
#define CG_TESTS_SUPPORT_QUESTION_H

#include "model.h"

enum { MOST_CONDITIONS = 3 };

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

// Turns a score into a key, and back.
double oriented(const model *m, const question *q, double value);

// Whether these are one query's k best hits, with their padding. If not, it says why.
bool hits_are_right(const model *m, const question *q, uint64_t query, const uint64_t *ids,
                    const float *scores, uint64_t count);

// Each runs an operation and compares a spread of its queries with the model. If they differ, it
// says how, and what was asked.
bool top_k_is_right(const model *m, const question *q);
bool range_is_right(const model *m, const question *q);
bool scores_are_right(const model *m, const question *q, uint64_t count, const uint64_t *ids);
bool graph_is_right(const model *m, const question *q);

#endif
