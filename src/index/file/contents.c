#include "index/file/contents.h"

#include <stdlib.h>
#include <string.h>

static cgrt_placement placement_of(const cgrt_load_desc *desc, const char *space,
                                   cgrt_placement saved)
{
    cgrt_placement wanted = desc->placement;
    for (uint64_t i = 0; i < desc->placement_count; i++)
        if (strcmp(desc->placed_spaces[i], space) == 0)
            wanted = desc->placements[i];
    return wanted == CGRT_PLACEMENT_SAVED ? saved : wanted;
}

cgrt_error *cg_saved_schema_add(const cg_saved_schema *saved, const cgrt_load_desc *desc,
                                cg_schema **schema)
{
    cgrt_space_config spaces[CG_MAX_SPACES];
    const char *attributes[CG_MAX_ATTRIBUTES];
    cgrt_attribute_type types[CG_MAX_ATTRIBUTES];
    for (uint32_t i = 0; i < saved->space_count; i++) {
        const cg_saved_space *space = &saved->spaces[i];
        if (space->name[CGRT_INDEX_MAX_NAME])
            return cg_invalid("a space's name has no end");
        spaces[i] = (cgrt_space_config){
            sizeof *spaces, space->name,    space->dim,
            space->metric,  space->storage, placement_of(desc, space->name, saved->placements[i]),
            space->flags};
    }
    for (uint32_t i = 0; i < saved->attribute_count; i++) {
        attributes[i] = saved->attributes[i].name;
        types[i] = saved->attributes[i].type;
    }
    const cgrt_index_schema additions = {
        sizeof additions, spaces, saved->space_count, attributes, saved->attribute_count, types};
    cg_schema *grown = NULL;
    cgrt_error *error = cg_schema_create(*schema, &additions, &grown);
    if (error)
        cg_schema_destroy(grown);
    else
        *schema = grown;
    return error;
}

void cg_saved_schema_free(cg_schema *schema)
{
    for (cg_schema *older = NULL; schema; schema = older) {
        older = schema->older;
        cg_schema_destroy(schema);
    }
}

bool cg_offsets_fit(const uint64_t *offsets, uint64_t rows, const cg_item_layout *items)
{
    bool fit = true;
    for (uint64_t row = 0; row < rows; row++)
        fit &= offsets[row] <= offsets[row + 1] &&
               offsets[row + 1] - offsets[row] <= items->most_in_a_row;
    return fit;
}

cgrt_error *cg_open_saved_space(cg_write *write, uint32_t space, const uint64_t *offsets)
{
    CG_TRY(cg_write_open_space(write, space, offsets));
    if (!cg_is_optional(write->schema, space) || !write->count)
        return NULL;
    bool *present = malloc(write->count * sizeof *present);
    if (!present)
        return cg_error_no_host_memory();
    for (uint64_t row = 0; row < write->count; row++)
        present[row] = offsets[row] < offsets[row + 1];
    cgrt_error *error = cg_write_presence(write, present, true);
    free(present);
    return error;
}

bool cg_means_damage(const cgrt_error *error)
{
    cgrt_error_code code = cgrt_error_get_code(error);
    return code == CGRT_ERROR_INVALID_ARGUMENT || code == CGRT_ERROR_UNSUPPORTED;
}
