// Builds vectors from the codes that they are to have.
#ifndef CG_TESTS_SUPPORT_UNROTATE_H
#define CG_TESTS_SUPPORT_UNROTATE_H

#include <stdint.h>

// Undoes the codes' rotation of one segment, which has whole blocks. It keeps lengths.
void unrotate(float *values, uint32_t dim);

#endif
