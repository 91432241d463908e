// What each row of an index holds. A schema never changes, so any thread may read it. An index that
// grows gets a new one, in which every space and attribute keeps its number.
#ifndef CG_INDEX_SCHEMA_H
#define CG_INDEX_SCHEMA_H

#include "index/attribute.h"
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
    cgrt_attribute_type *attribute_types;
    // A bit for each dense space in which a row may have no vector.
    uint32_t optional_spaces;
    // The one that it grew from. Callers may still hold that, so it lasts as long as the index.
    struct cg_schema *older;
} cg_schema;

// Checks a caller's schema, and copies it into a zeroed one, which is to be freed in any case.
cgrt_error *cg_schema_copy(cg_schema *schema, const cgrt_index_schema *theirs);
void cg_schema_free(cg_schema *schema);

// The same on the heap: what `older`, which may be NULL, has and then what the caller adds. It is
// to be destroyed in any case, which takes NULL and leaves `older` alone.
cgrt_error *cg_schema_create(cg_schema *older, const cgrt_index_schema *theirs, cg_schema **schema);
void cg_schema_destroy(cg_schema *schema);

cgrt_error *cg_schema_describe(const cg_schema *schema, cgrt_index_schema *theirs);

// The errors list the names that there are. For a space, NULL stands for the only one, or else
// for the unnamed one.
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

static inline bool cg_is_optional(const cg_schema *schema, uint32_t space)
{
    return schema->optional_spaces >> space & 1;
}

// Whether every row must be given something in the space.
static inline bool cg_is_required(const cg_schema *schema, uint32_t space)
{
    return !cg_is_optional(schema, space) && !cg_kind_traits_of(schema, space)->is_optional;
}

cgrt_error *cg_check_metric(cgrt_metric metric);
cgrt_error *cg_check_placement(cgrt_placement placement);

#endif
