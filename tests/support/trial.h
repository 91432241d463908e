// Questions with random filters.
#ifndef CG_TESTS_SUPPORT_TRIAL_H
#define CG_TESTS_SUPPORT_TRIAL_H

#include "question.h"

#define PICK(m, ...) \
    ((const uint64_t[]){__VA_ARGS__})[below(m, COUNT(((const uint64_t[]){__VA_ARGS__})))]

// A question, with the lists and sets that it owns.
typedef struct trial {
    question q;
    uint64_t *lists[8 + MOST_CONDITIONS];
    uint64_t list_count;
} trial;

uint64_t *trial_present_ids(model *m, trial *t, uint64_t count);

// Perhaps none, and few enough conditions that one more fits. With `own`, most of them differ from
// query to query.
void trial_add_filters(model *m, trial *t, bool own);
void trial_free(trial *t);

typedef enum operation {
    TOP_K,
    SUM,
    RANKS,
    RANGE,
    SCORES,
    EACH_SCORE,
    GROUPS,
    SELECT,
    GRAPH,
    OPERATIONS
} operation;

extern const char *const operation_names[OPERATIONS];

// With random spaces, weights, queries and filters.
bool trial_is_right(model *m, operation kind, uint64_t query_count, uint64_t k);

#endif
