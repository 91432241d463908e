// One transaction. It places its rows, is given what they hold, and ends. Until then it changes
// only what no snapshot shows, so any step may fail.
#ifndef CG_INDEX_WRITE_H
#define CG_INDEX_WRITE_H

#include "index/table.h"
#include "index/token_list.h"

#include <cgrt/index_rows.h>

// The turn of one writer, which may make several transactions.
typedef struct cg_writer {
    cgrt_index *index;
    cg_index_work work;
    cg_ticket ticket;
} cg_writer;

// The first waits for the turn, and refuses a frozen handle. The second also asks the hook of
// `pace` while it waits, and gives that to the work. The last takes the turn only if nobody is
// writing.
cgrt_error *cg_writer_enter(cg_writer *writer, cgrt_index *index, cgrt_stream *stream);
cgrt_error *cg_writer_enter_paced(cg_writer *writer, cgrt_index *index, cgrt_stream *stream,
                                  cg_pace pace);
bool cg_writer_try(cg_writer *writer, cgrt_index *index, cgrt_stream *stream);

// Lets waiting writers go first, and meanwhile asks the hook of `pace`. This one's work must be
// done.
cgrt_error *cg_writer_yield(cg_writer *writer, const cg_pace *pace);

// Passes `error` on.
cgrt_error *cg_writer_leave(cg_writer *writer, cgrt_error *error);

typedef struct cg_write {
    cgrt_index *index;
    cg_table *table;
    cg_index_work *work;
    uint64_t version;
    uint64_t mark;
    // Placing the rows raises it.
    uint64_t next_id;
    // The index's, unless the write grows it.
    cg_schema *schema;
    // NULL, or called with the `user_data` of the work's pace.
    cgrt_commit_hook before_commit;

    // The caller sets these before placing the rows.
    uint64_t count;
    const uint64_t *ids;
    cgrt_write_mode mode;
    bool ignores_missing;
    // The rows only move to other slots.
    bool relocates;
    // NULL, or the space whose vectors are to move too, though they do not lie at their slots.
    const cg_space *compacted_space;
    // A bit for each that will be given.
    uint32_t given_spaces;
    uint32_t given_attributes;
    // Errors number the rows from here.
    uint64_t first_number;

    // For each row, or CG_NO_SLOT. With `keeps_slots`, a row that is there already stays put.
    uint32_t *new_slots;
    uint32_t *old_slots;
    // As long as each of those, for a list that is needed for a moment.
    uint32_t *spare_slots;
    bool keeps_slots;
    uint64_t new_count;
    uint64_t old_count;
    // The rows that were not skipped.
    uint64_t changed;
    uint64_t refused_row;

    // The space that is being given.
    uint32_t space;
    cg_token_list tokens;
    // Where each of its vectors goes, if they lie at their slots.
    const uint32_t *vector_slots;
    uint64_t vector_count;
    bool has_unchecked_vectors;
    // One space has two sets of codes until the commit, so no other may.
    bool has_recoded;
} cg_write;

static inline cg_places cg_new_places(const cg_write *write)
{
    return (cg_places){.slots = write->new_slots};
}

static inline cg_places cg_old_places(const cg_write *write)
{
    return (cg_places){.slots = write->old_slots};
}

static inline bool cg_is_skipped(const cg_write *write, uint64_t row)
{
    return write->new_slots[row] == CG_NO_SLOT && write->old_slots[row] == CG_NO_SLOT;
}

static inline uint64_t cg_dying_count(const cg_write *write)
{
    return write->keeps_slots ? 0 : write->old_count;
}

// Vectors that the device can read. They may lie in the very slots that they go to.
typedef struct cg_source {
    const void *values;
    uint64_t ld;
    uint32_t storage;
} cg_source;

cg_write cg_write_begin(cg_writer *writer);

// Adds spaces and attributes to the index: once at most, and before the rows are placed.
cgrt_error *cg_write_grow(cg_write *write, const cgrt_index_schema *additions);

// Checks the ids, and takes the slots and the room that they need.
cgrt_error *cg_write_place(cg_write *write);

// Makes every column reach every slot that is taken.
cgrt_error *cg_write_reserve_columns(cg_write *write);

// A space's vectors are given between these two, a batch at a time, and are numbered from 0.
// `token_offsets`, for a token space, are as in cgrt_space_rows.
cgrt_error *cg_write_open_space(cg_write *write, uint32_t space, const uint64_t *token_offsets);
cgrt_error *cg_write_vectors(cg_write *write, uint64_t first, uint64_t count, cg_source source);
cgrt_error *cg_write_close_space(cg_write *write);

// Between opening a dense space and giving its vectors, unless every row has one. With `is_packed`,
// only the rows that have one are counted among the vectors.
cgrt_error *cg_write_presence(cg_write *write, const bool *present, bool is_packed);

// Takes values of the attribute's type, not keys.
// Names the row, and then its `fault` in that space. `part` is empty, or like "token 2 of ".
cgrt_error *cg_write_refuse_row(cg_write *write, uint32_t space, uint64_t row, const char *part,
                                const char *fault);

cgrt_error *cg_write_attribute(cg_write *write, uint32_t attribute, const uint64_t *values);

// Fills in what was not given, checks the vectors, and encodes them.
cgrt_error *cg_write_complete(cg_write *write);

// Completes and commits the write or, with an error, undoes it. The work's hook is asked a last
// time before the commit, and never again.
cgrt_error *cg_write_end(cg_write *write, cgrt_error *error);

#endif
