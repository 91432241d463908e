// The public writes: checking a descriptor, and feeding a caller's arrays to a transaction.
#include "index/write_calls.h"

#include "index/merge.h"
#include "index/terms.h"
#include "index/upkeep.h"

#include <stdlib.h>

static const cgrt_space_rows default_rows = {.ld = CGRT_AUTO};
static const cg_layout rows_layout = {"cgrt_space_rows", sizeof default_rows, &default_rows};
static const cg_layout values_layout = {"cgrt_attribute_values", sizeof(cgrt_attribute_values),
                                        NULL};
static const cg_layout desc_layout = {"cgrt_write_desc", sizeof(cgrt_write_desc), NULL};

void cgrt_space_rows_init(cgrt_space_rows *rows, uint64_t size)
{
    cg_sized_init(&rows_layout, rows, size);
}

void cgrt_attribute_values_init(cgrt_attribute_values *values, uint64_t size)
{
    cg_sized_init(&values_layout, values, size);
}

void cgrt_write_desc_init(cgrt_write_desc *desc, uint64_t size)
{
    cg_sized_init(&desc_layout, desc, size);
}

// A descriptor with its names resolved. The arrays go by the schema's numbers.
typedef struct request {
    cgrt_write_desc desc;
    uint32_t given_spaces;
    uint32_t given_attributes;
    cg_array vectors[CG_MAX_SPACES];
    const uint64_t *token_offsets[CG_MAX_SPACES];
    const bool *present[CG_MAX_SPACES];
    cg_given_terms terms[CG_MAX_SPACES];
    const uint64_t *values[CG_MAX_ATTRIBUTES];
    uint64_t vectors_in_all;
} request;

static cgrt_error *read_presence(request *r, const cg_schema *schema, cgrt_stream *stream,
                                 uint32_t space, const bool *present, uint64_t *vectors)
{
    const cg_kind_traits *kind = cg_kind_traits_of(schema, space);
    if (kind->has_offsets)
        return cg_invalid("space \"%s\" holds %s, so its offsets say which rows have none, and it "
                          "takes no `present`",
                          schema->space_names[space], kind->holds);
    CG_TRY(cg_check_host_memory(stream->context, "present", present, r->desc.count));
    r->present[space] = present;
    const unsigned char *has_vector = (const unsigned char *)present;
    for (uint64_t row = 0; row < r->desc.count; row++)
        if (has_vector[row])
            return NULL;
    *vectors = 0;
    return NULL;
}

static cgrt_error *read_space(request *r, const cg_schema *schema, cgrt_stream *stream,
                              uint64_t number)
{
    cgrt_space_rows rows;
    uint32_t space = 0;
    uint64_t count = r->desc.count;
    CG_TRY(cg_sized_read_element(&rows_layout, "spaces", r->desc.spaces, number, &rows));
    CG_TRY(cg_find_space(schema, rows.space, &space));
    const char *name = schema->space_names[space];
    if (r->given_spaces >> space & 1)
        return cg_invalid("space \"%s\" is given twice", name);
    r->given_spaces |= 1U << space;
    const cg_kind_traits *kind = cg_kind_traits_of(schema, space);
    if (count && kind->has_offsets != (rows.token_offsets != NULL))
        return cg_invalid("space \"%s\" holds %s, so it %s token_offsets", name, kind->holds,
                          kind->has_offsets ? "needs" : "takes no");
    if (count && rows.token_offsets) {
        CG_TRY(cg_check_host_ids(stream->context, "token_offsets", rows.token_offsets, count + 1));
        r->vectors_in_all += rows.token_offsets[count] - rows.token_offsets[0];
        r->token_offsets[space] = rows.token_offsets;
        count = rows.token_offsets[count];
    } else {
        r->vectors_in_all += count;
    }
    if (r->desc.count && rows.present)
        CG_TRY(read_presence(r, schema, stream, space, rows.present, &count));
    if (cg_kind_of(schema, space) == CG_SPACE_SPARSE) {
        r->terms[space] = (cg_given_terms){rows.terms, rows.values};
        return cg_check_given_terms(stream->context, name, r->terms[space], rows.ld, count);
    }
    if (rows.terms)
        return cg_invalid("space \"%s\" holds %s, so it takes no terms", name, kind->holds);
    r->vectors[space] = (cg_array){.name = "vectors",
                                   .data = rows.values,
                                   .rows = count,
                                   .columns = schema->shapes[space].dim,
                                   .ld = rows.ld,
                                   .anywhere = true};
    return cg_check_arrays(stream, &r->vectors[space], 1);
}

static cgrt_error *read_attribute(request *r, const cgrt_index *index, uint64_t number)
{
    cgrt_attribute_values given;
    uint32_t attribute = 0;
    CG_TRY(cg_sized_read_element(&values_layout, "attributes", r->desc.attributes, number, &given));
    CG_TRY(cg_find_attribute(cg_index_schema(index), given.attribute, &attribute));
    if (r->given_attributes >> attribute & 1)
        return cg_invalid("attribute \"%s\" is given twice", given.attribute);
    r->given_attributes |= 1U << attribute;
    r->values[attribute] = given.values;
    return cg_check_host_ids(index->context, "an attribute's values", given.values, r->desc.count);
}

static cgrt_error *check_mode(const cgrt_write_desc *desc)
{
    bool has_values = desc->space_count || desc->attribute_count;
    if (desc->mode > CGRT_WRITE_GROW)
        return cg_invalid(
            "mode is %u; use CGRT_WRITE_ADD, _REPLACE, _UPSERT, _REMOVE, _OPTIMIZE or _GROW",
            desc->mode);
    if (desc->flags & ~(uint32_t)(CGRT_WRITE_IGNORE_MISSING | CGRT_WRITE_SET_MARK |
                                  CGRT_WRITE_ASK_ONLY_WHILE_WAITING))
        return cg_invalid(
            "flags is %#x; use CGRT_WRITE_IGNORE_MISSING, _SET_MARK and _ASK_ONLY_WHILE_WAITING",
            desc->flags);
    if (desc->source && desc->mode != CGRT_WRITE_ADD && desc->mode != CGRT_WRITE_UPSERT)
        return cg_invalid("mode is %u; a merge takes CGRT_WRITE_ADD or _UPSERT", desc->mode);
    if (desc->source && (desc->count || has_values))
        return cg_invalid("a write with a source takes no ids, vectors or attributes");
    if (desc->mode == CGRT_WRITE_REMOVE && has_values)
        return cg_invalid("a removal takes no vectors and no attributes");
    if (desc->filter && (desc->mode != CGRT_WRITE_REMOVE || desc->count))
        return cg_invalid("a filter goes only with CGRT_WRITE_REMOVE, in place of ids; to remove "
                          "among some ids, list them in the filter");
    if ((desc->mode == CGRT_WRITE_GROW) != (desc->additions != NULL))
        return cg_invalid("CGRT_WRITE_GROW needs `additions`, and no other mode takes them");
    if (desc->additions && (desc->count || has_values))
        return cg_invalid("a write with additions takes no ids, vectors or attributes");
    if (desc->mode == CGRT_WRITE_OPTIMIZE &&
        (desc->count || has_values || desc->flags || desc->before_commit))
        return cg_invalid("optimizing takes no ids, vectors, attributes, flags or commit hook");
    return NULL;
}

static cgrt_error *read_request(request *r, const cgrt_index *index, cgrt_stream *stream)
{
    const cgrt_write_desc *desc = &r->desc;
    CG_TRY(cg_stream_check_context(stream, index->context));
    CG_TRY(check_mode(desc));
    CG_TRY(cg_check_host_ids(index->context, "ids", desc->ids, desc->count));
    // Too long a list ends at the first name that is unknown or repeated.
    for (uint64_t i = 0; i < desc->space_count; i++)
        CG_TRY(read_space(r, cg_index_schema(index), stream, i));
    for (uint64_t i = 0; i < desc->attribute_count; i++)
        CG_TRY(read_attribute(r, index, i));
    return NULL;
}

static cgrt_error *give_space(request *r, cg_write *write, uint32_t space)
{
    const cg_array *array = &r->vectors[space];
    uint64_t start = r->token_offsets[space] ? r->token_offsets[space][0] : 0;
    uint64_t batch = cg_vector_batch(&write->schema->shapes[space]);
    CG_TRY(cg_write_open_space(write, space, r->token_offsets[space]));
    if (r->terms[space].terms) {
        cg_given_terms given = {r->terms[space].terms + start, r->terms[space].weights + start};
        CG_TRY(cg_write_terms(write, cg_read_given_terms, &given));
    }
    if (r->present[space])
        CG_TRY(cg_write_presence(write, r->present[space], false));
    for (uint64_t first = start; first < array->rows; first += batch) {
        uint64_t count = cg_min(array->rows - first, batch);
        void *buffer = NULL;
        if (array->pageable)
            CG_TRY(cg_work_buffer(write->work, CG_FOR_VALUES,
                                  count * array->columns * sizeof(float), &buffer));
        cg_operand rows;
        CG_TRY(cg_reachable_rows(write->work->call.stream, array, first, count, buffer, &rows));
        CG_TRY(cg_write_vectors(write, first - start, count,
                                (cg_source){rows.data, rows.ld, CG_STORAGE_F32}));
    }
    return cg_write_close_space(write);
}

static cgrt_error *prepare(request *r, cg_write *write)
{
    if (r->desc.additions)
        return cg_write_grow(write, r->desc.additions);
    write->count = r->desc.count;
    write->ids = r->desc.ids;
    write->ignores_missing = r->desc.flags & CGRT_WRITE_IGNORE_MISSING;
    write->given_spaces = r->given_spaces;
    write->given_attributes = r->given_attributes;
    CG_TRY(cg_write_place(write));
    if (!write->changed)
        return NULL;
    for (uint32_t i = 0; i < CG_MAX_SPACES; i++)
        if (r->given_spaces >> i & 1)
            CG_TRY(give_space(r, write, i));
    for (uint32_t i = 0; i < CG_MAX_ATTRIBUTES; i++)
        if (r->given_attributes >> i & 1)
            CG_TRY(cg_write_attribute(write, i, r->values[i]));
    return NULL;
}

static cg_pace pace_of(const request *r, const cg_schema *schema)
{
    cg_pace pace = {r->desc.progress, r->desc.user_data,
                    .total = r->vectors_in_all ? r->vectors_in_all : r->desc.count};
    // One to store each space that is given, and one to encode each that has codes.
    for (uint32_t i = 0; i < schema->space_count; i++)
        pace.stages +=
            (r->desc.source || r->given_spaces >> i & 1) + cg_kind_traits_of(schema, i)->has_codes;
    return pace;
}

static cgrt_error *transact(request *r, cg_writer *writer, uint64_t *changed)
{
    const cgrt_write_desc *desc = &r->desc;
    cg_reclaim_before_writing(writer, desc->count);
    cg_write write = cg_write_begin(writer);
    write.mode = desc->mode;
    write.before_commit = desc->before_commit;
    if (desc->flags & CGRT_WRITE_SET_MARK)
        write.mark = desc->mark;
    cgrt_error *error = desc->source ? cg_write_merge(&write, desc->source)
                                     : cg_write_end(&write, prepare(r, &write));
    if (desc->refused_row && !desc->source)
        *desc->refused_row = write.refused_row;
    CG_TRY(error);
    cg_maintain(writer, write.changed);
    *changed = write.changed;
    return NULL;
}

static cgrt_error *remove_passing(request *r, cg_writer *writer, cg_row_finder find,
                                  uint64_t *changed)
{
    uint64_t *ids = NULL;
    CG_TRY(find(writer->index, writer->work.call.stream, r->desc.filter, &ids, &r->desc.count));
    r->desc.ids = ids;
    writer->work.pace.total = r->desc.count;
    cgrt_error *error = transact(r, writer, changed);
    free(ids);
    return error;
}

static cgrt_error *use_turn(request *r, cg_writer *writer, cg_row_finder find, uint64_t *changed)
{
    if (r->desc.flags & CGRT_WRITE_ASK_ONLY_WHILE_WAITING)
        writer->work.pace.hook = NULL;
    if (r->desc.mode == CGRT_WRITE_OPTIMIZE)
        return cg_optimize(writer);
    return find && r->desc.filter ? remove_passing(r, writer, find, changed)
                                  : transact(r, writer, changed);
}

cgrt_error *cg_index_write(cgrt_index *index, cgrt_stream *stream, const cgrt_write_desc *desc,
                           cg_row_finder find, uint64_t *changed)
{
    request r = {.given_spaces = 0};
    CG_TRY(cg_sized_read(&desc_layout, desc, &r.desc));
    if (r.desc.refused_row)
        *r.desc.refused_row = UINT64_MAX;
    CG_TRY(read_request(&r, index, stream));
    cg_writer writer;
    uint64_t rows = 0;
    CG_TRY(cg_writer_enter_paced(&writer, index, stream, pace_of(&r, cg_index_schema(index))));
    CG_TRY(cg_writer_leave(&writer, use_turn(&r, &writer, find, &rows)));
    if (changed)
        *changed = rows;
    return NULL;
}

static cgrt_error *write_only_space(cgrt_index *index, cgrt_stream *stream, cgrt_write_mode mode,
                                    uint64_t count, const uint64_t *ids, const void *vectors,
                                    uint64_t ld)
{
    const cgrt_space_rows rows = {sizeof rows, .values = vectors, .ld = ld};
    const cgrt_write_desc desc = {sizeof desc, count, ids, &rows, mode != CGRT_WRITE_REMOVE,
                                  .mode = mode};
    return cg_index_write(index, stream, &desc, NULL, NULL);
}

cgrt_error *cgrt_index_add(cgrt_index *index, cgrt_stream *stream, uint64_t count,
                           const uint64_t *ids, const void *vectors, uint64_t ld)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_RETURN_CALL(index->context,
                   write_only_space(index, stream, CGRT_WRITE_ADD, count, ids, vectors, ld));
}

cgrt_error *cgrt_index_replace(cgrt_index *index, cgrt_stream *stream, uint64_t count,
                               const uint64_t *ids, const void *vectors, uint64_t ld)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_RETURN_CALL(index->context,
                   write_only_space(index, stream, CGRT_WRITE_REPLACE, count, ids, vectors, ld));
}

cgrt_error *cgrt_index_remove(cgrt_index *index, cgrt_stream *stream, uint64_t count,
                              const uint64_t *ids)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_RETURN_CALL(index->context,
                   write_only_space(index, stream, CGRT_WRITE_REMOVE, count, ids, NULL, CGRT_AUTO));
}

cgrt_error *cgrt_index_merge(cgrt_index *index, cgrt_stream *stream, cgrt_index *source,
                             cgrt_write_mode mode)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(source);
    const cgrt_write_desc desc = {sizeof desc, .mode = mode, .source = source};
    CG_RETURN_CALL(index->context, cg_index_write(index, stream, &desc, NULL, NULL));
}

cgrt_error *cgrt_index_optimize(cgrt_index *index, cgrt_stream *stream)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    const cgrt_write_desc desc = {sizeof desc, .mode = CGRT_WRITE_OPTIMIZE};
    CG_RETURN_CALL(index->context, cg_index_write(index, stream, &desc, NULL, NULL));
}
