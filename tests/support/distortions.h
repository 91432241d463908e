// Changes to random vectors that make them awkward for a product in fp16.
#ifndef CG_TESTS_SUPPORT_DISTORTIONS_H
#define CG_TESTS_SUPPORT_DISTORTIONS_H

#include "model.h"

typedef struct distortion {
    const char *name;
    void (*change)(const model *m, float *values, uint64_t row);
} distortion;

enum { DISTORTIONS = 4 };
extern const distortion distortions[DISTORTIONS];

// For rows or queries of the model's first space. With no kind, nothing changes.
void distort(const model *m, const distortion *kind, float *vectors, uint64_t count);

#endif
