// The public calls that read back what an index holds.
#include "index/terms.h"

#include <cgrt/index_rows.h>
#include <stdlib.h>
#include <string.h>

typedef struct getting {
    uint64_t count;
    const uint64_t *ids;
    // A space or an attribute.
    uint32_t column;
    void *values;
    uint64_t ld;
    uint64_t capacity;
    uint64_t *token_offsets;
    uint32_t *terms;
    // Of the space that the call reads.
    cg_space_kind kind;

    cg_snapshot *snapshot;
    uint32_t *slots;
    cg_index_work work;
    cg_vector_list list;
} getting;

static cgrt_error *deliver_vectors(getting *g)
{
    cgrt_stream *stream = g->work.call.stream;
    CG_TRY(cg_vector_list_open(&g->list, g->snapshot, &g->work, g->column, g->count, g->slots));
    cg_vector_list_include_absent(&g->list, g->count);
    if (g->token_offsets) {
        memcpy(g->token_offsets, g->list.tokens.offsets, (g->count + 1) * sizeof *g->token_offsets);
        if (g->list.count > g->capacity)
            return NULL;
    }
    if (g->kind == CG_SPACE_SPARSE)
        return cg_deliver_terms((cg_stored_terms){&g->list, &g->work}, g->terms, g->values);
    cg_array array = {.name = g->token_offsets ? "tokens" : "vectors",
                      .data = g->values,
                      .rows = g->list.count,
                      .columns = g->list.vectors.shape.dim,
                      .ld = g->ld,
                      .anywhere = true};
    CG_TRY(cg_check_arrays(stream, &array, 1));
    for (uint64_t first = 0; first < array.rows; first += cg_vector_list_batch(&g->list, first)) {
        float *values = NULL;
        CG_TRY(cg_vector_list_fetch(&g->list, &g->work, first, &values));
        CG_TRY(
            cg_deliver_rows(stream, values, first, cg_vector_list_batch(&g->list, first), &array));
    }
    return NULL;
}

static cgrt_error *deliver_attribute(getting *g)
{
    return cg_read_attribute(g->snapshot, &g->work, g->column, g->count, g->slots, g->values);
}

static cgrt_error *get(cgrt_index *index, cgrt_stream *stream, getting g,
                       cgrt_error *(*deliver)(getting *g))
{
    CG_TRY(cg_index_begin(index, stream));
    CG_TRY(cg_check_host_ids(index->context, "ids", g.ids, g.count));
    g.slots = calloc(g.count + 1, sizeof *g.slots);
    if (!g.slots)
        return cg_error_no_host_memory();
    cgrt_error *error = cg_snapshot_take_with_slots(index, g.count, g.ids, g.slots, &g.snapshot);
    if (!error) {
        g.work = cg_work_begin(stream);
        error = cg_work_end(&g.work, deliver(&g));
    }
    cg_vector_list_close(&g.list);
    cg_snapshot_release(g.snapshot);
    free(g.slots);
    return error;
}

static cgrt_error *get_from_space(cgrt_index *index, cgrt_stream *stream, const char *space,
                                  getting g)
{
    CG_TRY(cg_find_space(cg_index_schema(index), space, &g.column));
    const cg_kind_traits *kind = cg_kind_traits_of(cg_index_schema(index), g.column);
    if (kind != cg_traits_of_kind(g.kind))
        return cg_invalid("space \"%s\" holds %s; use %s",
                          cg_index_schema(index)->space_names[g.column], kind->holds, kind->getter);
    if (g.token_offsets)
        CG_TRY(cg_check_host_ids(index->context, "token_offsets", g.token_offsets, g.count + 1));
    return get(index, stream, g, deliver_vectors);
}

cgrt_error *cgrt_index_get(cgrt_index *index, cgrt_stream *stream, uint64_t count,
                           const uint64_t *ids, void *vectors, uint64_t ld)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    const getting g = {count, ids, .values = vectors, .ld = ld};
    CG_RETURN_CALL(index->context, get_from_space(index, stream, NULL, g));
}

cgrt_error *cgrt_index_get_vectors(cgrt_index *index, cgrt_stream *stream, const char *space,
                                   uint64_t count, const uint64_t *ids, void *vectors, uint64_t ld)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    const getting g = {count, ids, .values = vectors, .ld = ld};
    CG_RETURN_CALL(index->context, get_from_space(index, stream, space, g));
}

cgrt_error *cgrt_index_get_tokens(cgrt_index *index, cgrt_stream *stream, const char *space,
                                  uint64_t count, const uint64_t *ids, uint64_t capacity,
                                  void *tokens, uint64_t *token_offsets)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(token_offsets);
    getting g = {count, ids, .values = tokens, .ld = CGRT_AUTO, .capacity = capacity};
    g.token_offsets = token_offsets;
    g.kind = CG_SPACE_TOKENS;
    CG_RETURN_CALL(index->context, get_from_space(index, stream, space, g));
}

cgrt_error *cgrt_index_get_terms(cgrt_index *index, cgrt_stream *stream, const char *space,
                                 uint64_t count, const uint64_t *ids, uint64_t capacity,
                                 uint32_t *terms, float *weights, uint64_t *offsets)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(offsets);
    getting g = {count, ids, .capacity = capacity, .kind = CG_SPACE_SPARSE};
    g.values = weights;
    g.terms = terms;
    g.token_offsets = offsets;
    CG_RETURN_CALL(index->context, get_from_space(index, stream, space, g));
}

static cgrt_error *get_attribute(cgrt_index *index, cgrt_stream *stream, const char *attribute,
                                 getting g)
{
    CG_TRY(cg_find_attribute(cg_index_schema(index), attribute, &g.column));
    CG_TRY(cg_check_host_ids(index->context, "values", g.values, g.count));
    return get(index, stream, g, deliver_attribute);
}

cgrt_error *cgrt_index_get_attribute(cgrt_index *index, cgrt_stream *stream, const char *attribute,
                                     uint64_t count, const uint64_t *ids, uint64_t *values)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    getting g = {.count = count, .ids = ids};
    g.values = values;
    CG_RETURN_CALL(index->context, get_attribute(index, stream, attribute, g));
}

static cgrt_error *deliver_ids(const cg_snapshot *snapshot, cgrt_stream *stream, uint64_t *ids)
{
    CG_TRY(cg_check_host_ids(stream->context, "ids", ids, snapshot->view.live_count));
    uint32_t *slots = calloc((size_t)snapshot->view.live_count + 1, sizeof *slots);
    cgrt_error *error =
        slots ? cg_snapshot_list(snapshot, stream, ids, slots) : cg_error_no_host_memory();
    free(slots);
    return error;
}

static cgrt_error *list_ids(cgrt_index *index, cgrt_stream *stream, uint64_t capacity,
                            uint64_t *ids, uint64_t *count)
{
    CG_TRY(cg_index_begin(index, stream));
    cg_snapshot *snapshot = cg_snapshot_take(index);
    *count = snapshot->view.live_count;
    cgrt_error *error = *count <= capacity ? deliver_ids(snapshot, stream, ids) : NULL;
    cg_snapshot_release(snapshot);
    return error;
}

cgrt_error *cgrt_index_list_ids(cgrt_index *index, cgrt_stream *stream, uint64_t capacity,
                                uint64_t *ids, uint64_t *count)
{
    CG_REQUIRE(index);
    CG_REQUIRE(stream);
    CG_REQUIRE(count);
    CG_RETURN_CALL(index->context, list_ids(index, stream, capacity, ids, count));
}

cgrt_error *cgrt_index_contains(cgrt_index *index, uint64_t id, bool *found)
{
    CG_REQUIRE(index);
    CG_REQUIRE(found);
    CG_TRY(cg_result_in(cg_context_check_process(index->context), __func__));
    uint32_t slot = CG_NO_SLOT;
    cg_snapshot *snapshot = cg_snapshot_take(index);
    cg_snapshot_find(snapshot, 1, &id, &slot);
    *found = slot != CG_NO_SLOT;
    cg_snapshot_release(snapshot);
    return NULL;
}

cgrt_error *cgrt_index_get_mark(cgrt_index *index, uint64_t *mark)
{
    CG_REQUIRE(index);
    CG_REQUIRE(mark);
    CG_TRY(cg_result_in(cg_context_check_process(index->context), __func__));
    cg_snapshot *snapshot = cg_snapshot_take(index);
    *mark = snapshot->mark;
    cg_snapshot_release(snapshot);
    return NULL;
}
