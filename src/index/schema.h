// What each row of an index holds. It never changes, so any thread may read it.
#ifndef CG_INDEX_SCHEMA_H
#define CG_INDEX_SCHEMA_H

#include "index/kind.h"
#include "index/view.h"

#include <cgrt/index_schema.h>

typedef struct cg_schema {
    uint32_t space_count;
    uint32_t attribute_count;
    // For each space. The unnamed one is called "".
    cgrt_space_config *spaces;
    cg_space_shape *shapes;
    cg_space_kind kinds[CG_MAX_SPACES];
    const char **space_names;
    const char **attributes;
} cg_schema;

// Checks a caller's schema, and copies it into a zeroed one, which is to be freed in any case.
cgrt_error *cg_schema_copy(cg_schema *schema, const cgrt_index_schema *theirs);
void cg_schema_free(cg_schema *schema);
cgrt_error *cg_schema_describe(const cg_schema *schema, cgrt_index_schema *theirs);

// The errors list the names that there are. For a space, NULL stands for the only one.
cgrt_error *cg_find_space(const cg_schema *schema, const char *name, uint32_t *space);
cgrt_error *cg_find_attribute(const cg_schema *schema, const char *name, uint32_t *attribute);

static inline cg_space_kind cg_kind_of(const cg_schema *schema, uint32_t space)
{
    return schema->kinds[space];
}

static inline const cg_kind_traits *cg_kind_traits_of(const cg_schema *schema, uint32_t space)
{
    return cg_traits_of_kind(schema->kinds[space]);
}

cgrt_error *cg_check_metric(cgrt_metric metric);
cgrt_error *cg_check_placement(cgrt_placement placement);

#endif
