// The members' queries become one batch, in which each has its own filter. It is searched at the
// largest k and the lowest threshold, and each list is then cut to what its member asked for.
#include "search/rounds.h"

#include <stdlib.h>
#include <string.h>

static cgrt_error *run_on(cgrt_stream *stream, cg_checked_query *query, cg_outputs *outputs)
{
    query->stream = stream;
    query->desc.flags |= CGRT_QUERY_WAIT;
    // The thread may be the library's own.
    cg_thread_state saved;
    CG_TRY(cg_enter(stream->context, NULL, &saved));
    cgrt_error *error = cg_top_k_run(query, outputs);
    cg_leave(stream->context, &saved);
    return error;
}

static bool chooses_rows(const cg_checked_query *query)
{
    bool any = false;
    for (uint32_t i = 0; i < query->filters.count; i++)
        any |= !query->filters.tests[i].negated;
    return any;
}

// All of the joint query but its arrays.
static void join(const cg_member *members, cg_checked_query *joint)
{
    const cg_checked_query *first = members->query;
    *joint = (cg_checked_query){.index = first->index,
                                .order = first->order,
                                .desc = {.combination = first->desc.combination,
                                         .depth = first->desc.depth,
                                         .rrf_k = first->desc.rrf_k},
                                .as_distances = first->as_distances,
                                .least_key = INFINITY,
                                .part_count = first->part_count,
                                .has_own_choices = true,
                                .most_rows = UINT64_MAX};
    memcpy(joint->parts, first->parts, first->part_count * sizeof *first->parts);
    for (const cg_member *member = members; member; member = member->next) {
        const cg_checked_query *query = member->query;
        const uint64_t count = query->desc.query_count;
        joint->desc.query_count += count;
        joint->desc.k = cg_max(joint->desc.k, query->desc.k);
        joint->least_key = fminf(joint->least_key, query->least_key);
        joint->has_own_filters |= cg_query_is_filtered(query);
        joint->has_own_choices &= chooses_rows(query);
        joint->most_own_rows += count * cg_min(query->most_own_rows, UINT32_MAX);
        joint->own_listed += count * query->shared_listed + query->own_listed;
    }
    joint->most_own_rows = cg_div_ceil(joint->most_own_rows, joint->desc.query_count);
}

static void *next_array(const void *memory, uint64_t *used, uint64_t count, uint64_t size)
{
    return cg_pointer(cg_address(memory) + cg_place(used, count * size));
}

static uint64_t terms_of(const cg_checked_query *query, uint32_t part)
{
    const uint64_t *offsets = query->parts[part].token_offsets;
    return offsets[query->desc.query_count] - offsets[0];
}

bool cg_parts_can_join(const cg_checked_query *query)
{
    // A longer query would hold the others up.
    enum { MOST_TERMS = 2048 };
    bool all = true;
    for (uint32_t i = 0; i < query->part_count; i++) {
        const cg_space_kind kind = cg_part_kind(query, &query->parts[i]);
        all &=
            kind == CG_SPACE_DENSE || (kind == CG_SPACE_SPARSE && terms_of(query, i) <= MOST_TERMS);
    }
    return all;
}

// Points the joint query and its results into `memory`, and gives the bytes that they take.
static uint64_t lay_out(const cg_member *members, cg_checked_query *joint, cg_results *found,
                        const void *memory)
{
    const uint64_t count = joint->desc.query_count;
    uint64_t used = 0;
    joint->askers = next_array(memory, &used, count, sizeof *joint->askers);
    found->ids = next_array(memory, &used, count * joint->desc.k, sizeof *found->ids);
    found->scores = next_array(memory, &used, count * joint->desc.k, sizeof *found->scores);
    found->counts = next_array(memory, &used, count, sizeof *found->counts);
    for (uint32_t i = 0; i < joint->part_count; i++) {
        cg_query_part *part = &joint->parts[i];
        cg_array *vectors = &part->vectors;
        if (cg_part_kind(joint, part) == CG_SPACE_SPARSE) {
            uint64_t terms = 0;
            for (const cg_member *member = members; member; member = member->next)
                terms += terms_of(member->query, i);
            part->token_offsets = next_array(memory, &used, count + 1, sizeof *part->token_offsets);
            part->terms = next_array(memory, &used, terms, sizeof *part->terms);
            vectors->data = next_array(memory, &used, terms, sizeof(float));
            continue;
        }
        vectors->rows = count;
        vectors->ld = vectors->columns;
        vectors->data = next_array(memory, &used, count * vectors->ld, sizeof(float));
    }
    return used;
}

static void gather_terms(const cg_query_part *to, uint64_t place, const cg_query_part *from,
                         uint64_t number)
{
    uint64_t *offsets = (uint64_t *)to->token_offsets;
    uint64_t end = offsets[place] = place ? offsets[place] : 0;
    for (uint64_t i = from->token_offsets[number]; i < from->token_offsets[number + 1];
         i++, end++) {
        ((uint32_t *)to->terms)[end] = from->terms[i];
        ((float *)cg_array_output(&to->vectors))[end] = ((const float *)from->vectors.data)[i];
    }
    offsets[place + 1] = end;
}

static void gather(const cg_checked_query *joint, cg_asker asker, uint64_t place)
{
    ((cg_asker *)joint->askers)[place] = asker;
    for (uint32_t i = 0; i < joint->part_count; i++) {
        if (joint->parts[i].token_offsets) {
            gather_terms(&joint->parts[i], place, &asker.call->parts[i], asker.number);
            continue;
        }
        const cg_array *from = &asker.call->parts[i].vectors;
        memcpy((float *)cg_array_output(&joint->parts[i].vectors) + place * from->columns,
               (const float *)from->data + asker.number * from->ld, from->columns * sizeof(float));
    }
}

static void hand_out(const cg_member *member, uint64_t number, const uint64_t *ids,
                     const float *scores, uint64_t count)
{
    const cg_checked_query *query = member->query;
    const cg_array *arrays = member->outputs->arrays;
    uint64_t *own_ids = cg_output_row(&arrays[CG_HIT_IDS], number);
    float *own_scores = cg_output_row(&arrays[CG_HIT_SCORES], number);
    uint64_t *own_count = cg_output_row(&arrays[CG_HIT_COUNTS], number);
    const float padding =
        isnan(scores[0]) ? scores[0] : cg_score_of(-INFINITY, query->as_distances);
    uint64_t kept = 0;
    for (uint64_t rank = 0; rank < query->desc.k; rank++) {
        const bool is_hit =
            rank < count && cg_score_of(scores[rank], query->as_distances) >= query->least_key;
        own_ids[rank] = is_hit ? ids[rank] : CG_NO_ID;
        own_scores[rank] = is_hit ? scores[rank] : padding;
        kept += is_hit;
    }
    if (own_count)
        *own_count = kept;
}

static cgrt_error *run_together(const cg_member *members, cgrt_stream *stream)
{
    cg_checked_query joint;
    cg_results found;
    join(members, &joint);
    void *memory = malloc(lay_out(members, &joint, &found, NULL));
    if (!memory)
        return cg_error_no_host_memory();
    lay_out(members, &joint, &found, memory);
    uint64_t place = 0;
    for (const cg_member *member = members; member; member = member->next)
        for (uint64_t i = 0; i < member->query->desc.query_count; i++)
            gather(&joint, (cg_asker){member->query, i}, place++);
    cg_outputs outputs;
    cg_top_k_outputs(&outputs, &joint, found);
    for (unsigned i = 0; i < outputs.count; i++)
        outputs.arrays[i].pageable = members->outputs->arrays[CG_HIT_IDS].pageable;
    cgrt_error *error = run_on(stream, &joint, &outputs);
    place = 0;
    for (const cg_member *member = members; !error && member; member = member->next)
        for (uint64_t i = 0; i < member->query->desc.query_count; i++, place++)
            hand_out(member, i, found.ids + place * joint.desc.k,
                     found.scores + place * joint.desc.k, found.counts[place]);
    free(memory);
    return error;
}

void cg_run_round(cg_member *members, cgrt_stream *stream)
{
    if (members->next && !cg_log_and_drop(run_together(members, stream)))
        return;
    // Alone, a member may well fit where all did not; and otherwise it gets an error of its own.
    for (cg_member *member = members; member; member = member->next)
        member->error = run_on(stream, member->query, member->outputs);
}
