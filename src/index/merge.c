#include "index/merge.h"

#include "index/terms.h"

#include <stdlib.h>

typedef struct merging {
    const cg_snapshot *source;
    cg_row_list rows;
    // The source's number for each of the target's that it has, and a bit for each of those.
    uint32_t spaces[CG_MAX_SPACES];
    uint32_t attributes[CG_MAX_ATTRIBUTES];
    uint32_t given_spaces;
    uint32_t given_attributes;
} merging;

static cgrt_error *match(merging *m, const cg_schema *target, const cg_schema *source)
{
    if (target->space_count < source->space_count ||
        target->attribute_count < source->attribute_count)
        return cg_invalid("the index has %u spaces and %u attributes, but the source has %u and %u",
                          target->space_count, target->attribute_count, source->space_count,
                          source->attribute_count);
    for (uint32_t i = 0; i < source->space_count; i++) {
        uint32_t space = 0;
        CG_TRY(cg_find_space(target, source->space_names[i], &space));
        const cgrt_space_config *ours = &target->spaces[space];
        const cgrt_space_config *theirs = &source->spaces[i];
        if (ours->dim != theirs->dim)
            return cg_invalid("space \"%s\" has dimension %" PRIu64 ", but %" PRIu64
                              " in the source",
                              ours->name, ours->dim, theirs->dim);
        if (ours->metric != theirs->metric)
            return cg_invalid("space \"%s\" has another metric in the source", ours->name);
        if (cg_kind_of(target, space) != cg_kind_of(source, i))
            return cg_invalid("space \"%s\" holds %s, but %s in the source", ours->name,
                              cg_kind_traits_of(target, space)->holds,
                              cg_kind_traits_of(source, i)->holds);
        m->spaces[space] = i;
        m->given_spaces |= 1U << space;
    }
    for (uint32_t i = 0; i < source->attribute_count; i++) {
        uint32_t attribute = 0;
        CG_TRY(cg_find_attribute(target, source->attributes[i], &attribute));
        if (target->attribute_types[attribute] != source->attribute_types[i])
            return cg_invalid("attribute \"%s\" is %s, but %s in the source", source->attributes[i],
                              cg_attribute_type_name(target->attribute_types[attribute]),
                              cg_attribute_type_name(source->attribute_types[i]));
        m->attributes[attribute] = i;
        m->given_attributes |= 1U << attribute;
    }
    for (uint32_t i = 0; i < target->space_count; i++)
        if (!(m->given_spaces >> i & 1) && cg_is_required(target, i))
            return cg_invalid("the source has no space \"%s\", which is not optional",
                              target->space_names[i]);
    return NULL;
}

static cgrt_error *give_space(const merging *m, cg_write *write, uint32_t space,
                              cg_vector_list *list)
{
    CG_TRY(cg_vector_list_open(list, m->source, write->work, m->spaces[space], m->rows.count,
                               m->rows.slots));
    CG_TRY(cg_write_open_space(write, space, list->tokens.offsets));
    if (cg_kind_of(write->schema, space) == CG_SPACE_SPARSE) {
        CG_TRY(cg_write_terms(write, cg_read_stored_terms, &(cg_stored_terms){list, write->work}));
        return cg_write_close_space(write);
    }
    if (list->present)
        CG_TRY(cg_write_presence(write, list->present, true));
    for (uint64_t first = 0; first < list->count; first += cg_vector_list_batch(list, first)) {
        float *values = NULL;
        CG_TRY(cg_vector_list_fetch(list, write->work, first, &values));
        CG_TRY(cg_write_vectors(write, first, cg_vector_list_batch(list, first),
                                (cg_source){values, list->vectors.shape.dim, CG_STORAGE_F32}));
    }
    return cg_write_close_space(write);
}

static cgrt_error *give_attributes(const merging *m, cg_write *write)
{
    uint64_t *values = calloc(m->rows.count + 1, sizeof *values);
    cgrt_error *error = values ? NULL : cg_error_no_host_memory();
    for (uint32_t i = 0; i < write->schema->attribute_count && !error; i++) {
        if (!(m->given_attributes >> i & 1))
            continue;
        error = cg_read_attribute(m->source, write->work, m->attributes[i], m->rows.count,
                                  m->rows.slots, values);
        if (!error)
            error = cg_write_attribute(write, i, values);
    }
    free(values);
    return error;
}

static cgrt_error *prepare(merging *m, cg_write *write)
{
    CG_TRY(cg_row_list_open(&m->rows, m->source));
    write->count = write->work->pace.total = m->rows.count;
    write->ids = m->rows.ids;
    write->given_spaces = m->given_spaces;
    write->given_attributes = m->given_attributes;
    CG_TRY(cg_write_place(write));
    for (uint32_t i = 0; i < write->schema->space_count; i++) {
        if (!(m->given_spaces >> i & 1))
            continue;
        cg_vector_list list;
        cgrt_error *error = give_space(m, write, i, &list);
        cg_vector_list_close(&list);
        CG_TRY(error);
    }
    return give_attributes(m, write);
}

cgrt_error *cg_write_merge(cg_write *write, cgrt_index *source)
{
    if (source->context != write->index->context)
        return cg_write_end(
            write,
            cg_invalid("the source belongs to another context; save it, and load it in this one"));
    cg_snapshot *snapshot = cg_snapshot_take(source);
    merging m = {.source = snapshot};
    cgrt_error *error = match(&m, write->schema, snapshot->schema);
    error = cg_write_end(write, error ? error : prepare(&m, write));
    cg_row_list_close(&m.rows);
    cg_snapshot_release(snapshot);
    return error;
}
