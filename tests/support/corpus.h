// The model of model.h for one dense space, written and searched through the short calls.
#ifndef CG_TESTS_SUPPORT_CORPUS_H
#define CG_TESTS_SUPPORT_CORPUS_H

#include "index_calls.h"

typedef struct corpus {
    const rig *r;
    cgrt_index *index;
    cgrt_metric metric;
    cgrt_dtype storage;
    uint64_t dim;
    // Row i has id corpus_id(i), and is in the index while present[i].
    uint64_t rows;
    float *values;
    bool *present;
} corpus;

// Room for `rows` normal rows, plus `offset` times a common direction. None is added yet.
corpus corpus_new(const rig *r, cgrt_metric metric, cgrt_dtype storage, uint64_t rows, uint64_t dim,
                  float offset);
corpus corpus_placed(const rig *r, cgrt_metric metric, cgrt_dtype storage, cgrt_placement placement,
                     uint64_t rows, uint64_t dim, float offset);
void corpus_free(corpus *c);
void random_rows(float *values, uint64_t rows, uint64_t dim, float offset, uint64_t seed);

// Afterwards `values` holds what the index should have stored.
void corpus_add(corpus *c, uint64_t first, uint64_t count);
void corpus_remove(corpus *c, uint64_t row);

// In float64. Higher is better, so a distance is negated.
double corpus_key(const corpus *c, const float *query, uint64_t row);

// What the searches since `before` added to the profile, or with NULL, all of them.
cgrt_search_profile search_profile(const corpus *c, const cgrt_search_profile *before);
void note_profile(cgrt_search_profile profile);

// Whether these are the hits of a float64 search over the present rows. If not, it says why.
bool hits_are_exact(const corpus *c, const float *query, uint64_t k, const uint64_t *ids,
                    const float *scores, uint64_t count);

// Searches from host memory, and checks a spread of the queries.
bool search_is_exact(const corpus *c, const float *queries, cgrt_search_desc desc);

// The same for every query, unless the run is quick.
bool all_hits_are_exact(const corpus *c, const float *queries, cgrt_search_desc desc);

#endif
