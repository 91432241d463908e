// Names in files from before names had to be UTF-8 without control characters.
#ifndef CG_INDEX_FILE_NAMES_H
#define CG_INDEX_FILE_NAMES_H

#include <cgrt/index_schema.h>

// Makes each name valid, and unlike all the others. Valid ones stay as they are. Each has room for
// CGRT_INDEX_MAX_NAME bytes and a terminator.
void cg_repair_names(char *const *names, uint32_t count);

#endif
