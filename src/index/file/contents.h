// Turning what a file's sections or records hold into a schema, and into the rows of a write.
#ifndef CG_INDEX_FILE_CONTENTS_H
#define CG_INDEX_FILE_CONTENTS_H

#include "index/file/format.h"
#include "index/write.h"

typedef struct cg_saved_schema {
    uint32_t space_count;
    uint32_t attribute_count;
    cg_saved_space spaces[CG_MAX_SPACES];
    cgrt_placement placements[CG_MAX_SPACES];
    cg_saved_attribute attributes[CG_MAX_ATTRIBUTES];
} cg_saved_schema;

// Puts in place of `schema`, which may be NULL, one that has `saved` too, placed as `desc` asks.
// Whatever is left there is to be freed with the second call.
cgrt_error *cg_saved_schema_add(const cg_saved_schema *saved, const cgrt_load_desc *desc,
                                cg_schema **schema);
void cg_saved_schema_free(cg_schema *schema);

// Whether each of so many rows, given by one more offsets, has no more items than it may.
bool cg_offsets_fit(const uint64_t *offsets, uint64_t rows, const cg_item_layout *items);

// cg_write_open_space, with the offsets of a file. Only the vectors that rows have are to follow.
cgrt_error *cg_open_saved_space(cg_write *write, uint32_t space, const uint64_t *offsets);

// What would be the caller's mistake in any other write is damage in a load.
bool cg_means_damage(const cgrt_error *error);

#endif
