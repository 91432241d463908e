// Memory and time that an index must not waste, whatever it is given.
#include "index/table.h"
#include "support/corpus.h"

#include <stdlib.h>
#include <unistd.h>

static cgrt_index *index_of(const rig *r, const cgrt_space_config *spaces, uint64_t count)
{
    const cgrt_index_schema schema = {sizeof schema, spaces, .space_count = count};
    cgrt_index *index = NULL;
    MUST(cgrt_index_create_with_schema(r->context, &schema, &index));
    return index;
}

static uint64_t *count_up(uint64_t count)
{
    uint64_t *ids = test_alloc(count, sizeof *ids);
    for (uint64_t i = 0; i < count; i++)
        ids[i] = i;
    return ids;
}

enum { TOKEN_DIM = 32 };

// Row i has `kept` tokens if i is a multiple of `every`, and otherwise `lost` and later none.
typedef struct token_layout {
    const char *name;
    uint64_t rows;
    uint64_t every;
    uint64_t kept;
    uint64_t lost;
    uint64_t last;
} token_layout;

static void test_lost_tokens(const rig *r, token_layout l)
{
    const cgrt_space_config space = {sizeof space, .dim = TOKEN_DIM, .flags = CGRT_SPACE_TOKENS};
    cgrt_index *index = index_of(r, &space, 1);
    uint64_t *ids = count_up(l.rows);
    uint64_t *offsets = test_alloc(l.rows + 1, sizeof *offsets);
    for (uint64_t i = 0; i < l.rows; i++)
        offsets[i + 1] = offsets[i] + (i == l.rows - 1 ? l.last : i % l.every ? l.lost : l.kept);
    float *values = test_alloc(offsets[l.rows] * TOKEN_DIM, sizeof *values);
    for (uint64_t i = 0; i < offsets[l.rows]; i++)
        values[i * TOKEN_DIM] = (float)i;
    cgrt_space_rows rows = {sizeof rows, NULL, values, TOKEN_DIM, .token_offsets = offsets};
    cgrt_write_desc desc = {sizeof desc, l.rows, ids, &rows, .space_count = 1};
    MUST(cgrt_index_write(index, r->stream, &desc, NULL));

    uint64_t *new_offsets = test_alloc(l.rows + 1, sizeof *new_offsets);
    uint64_t *losers = test_alloc(l.rows, sizeof *losers);
    desc = (cgrt_write_desc){sizeof desc, 0, losers, &rows, 1, .mode = CGRT_WRITE_REPLACE};
    for (uint64_t i = 0; i < l.rows - 1; i++)
        if (i % l.every)
            losers[desc.count++] = i;
    rows.token_offsets = new_offsets;
    MUST(cgrt_index_write(index, r->stream, &desc, NULL));
    MUST(cgrt_index_optimize(index, r->stream));

    MUST(cgrt_index_get_tokens(index, r->stream, NULL, l.rows, ids, offsets[l.rows], values,
                               new_offsets));
    bool right = new_offsets[l.rows] == offsets[l.rows] - desc.count * l.lost;
    for (uint64_t i = 0; i < l.rows; i++)
        for (uint64_t token = new_offsets[i]; token < new_offsets[i + 1]; token++)
            right &= values[token * TOKEN_DIM] == (float)(offsets[i] + token - new_offsets[i]);
    uint64_t needed = new_offsets[l.rows] * TOKEN_DIM * sizeof(float) + l.rows * 24;
    uint64_t held = usage_of(index).device_bytes;
    ok(right && held < needed + needed / 8 + 5 * MIB, "%s: %d MiB stay, for %d of tokens", l.name,
       (int)(held / MIB), (int)(needed / MIB));
    cgrt_index_destroy(index);
    free(losers);
    free(new_offsets);
    free(values);
    free(offsets);
    free(ids);
}

static void test_spaces_drift_at_once(const rig *r)
{
    enum { SPACES = 16, DIM = 64, ROWS = 3000, STEP = 20 };
    static const char names[] = "abcdefghijklmnop";
    cgrt_space_config spaces[SPACES];
    cgrt_space_rows rows[SPACES];
    float *values = test_alloc((size_t)ROWS * DIM, sizeof *values);
    for (size_t i = 0; i < SPACES; i++) {
        spaces[i] = (cgrt_space_config){sizeof *spaces, names + i, DIM, .metric = CGRT_METRIC_DOT};
        rows[i] = (cgrt_space_rows){sizeof *rows, names + i, values, .ld = DIM};
    }
    cgrt_index *index = index_of(r, spaces, SPACES);
    uint64_t *ids = count_up(ROWS);
    random_rows(values, ROWS, DIM, 0, 1);
    cgrt_write_desc desc = {sizeof desc, ROWS, ids, rows, SPACES, .mode = CGRT_WRITE_UPSERT};
    MUST(cgrt_index_write(index, r->stream, &desc, NULL));
    uint64_t most = 0;
    for (desc.count = STEP; desc.ids < ids + ROWS; desc.ids += STEP) {
        random_rows(values, STEP, DIM, 100, (uint64_t)(desc.ids - ids));
        MUST(cgrt_index_write(index, r->stream, &desc, NULL));
        uint64_t shadows = 0;
        for (size_t i = 0; i < SPACES; i++)
            shadows += index->table->spaces[i].shadow.codebook != NULL;
        most = cg_max(most, shadows);
    }
    bool all_recoded = true;
    for (size_t i = 0; i < SPACES; i++)
        all_recoded &= index->table->spaces[i].columns[CG_CODEBOOK_COLUMN].area->born > 1;
    ok(most == 1 && all_recoded, "16 spaces that drift together are recoded, %d at a time",
       (int)most);
    cgrt_index_destroy(index);
    free(ids);
    free(values);
}

static uint64_t longest_chain(const cg_slots *slots, uint64_t *ids)
{
    uint64_t longest = 0;
    for (uint64_t bucket = 0; bucket < slots->bucket_count; bucket++) {
        uint64_t length = 0;
        const uint32_t head = ((const uint32_t *)slots->buckets->start)[bucket];
        for (uint32_t slot = head; slot != CG_NO_SLOT; slot = cg_slot_at(slots, slot)->next)
            length++;
        if (length <= longest)
            continue;
        longest = 0;
        for (uint32_t slot = head; slot != CG_NO_SLOT; slot = cg_slot_at(slots, slot)->next)
            ids[longest++] = cg_slot_at(slots, slot)->id;
    }
    return longest;
}

// Somebody who has seen which ids collide in one index learns nothing about the next.
static void test_colliding_ids(const rig *r)
{
    enum { ROWS = 40000 };
    const cgrt_space_config space = {sizeof space, .dim = 1};
    uint64_t *ids = test_alloc((size_t)3 * ROWS, sizeof *ids);
    float *values = test_alloc(ROWS, sizeof *values);
    for (uint64_t i = 0; i < ROWS; i++)
        ids[i] = i << 32 | i << 6;
    uint64_t longest = 0;
    for (size_t i = 1; i <= 2; i++) {
        cgrt_index *index = index_of(r, &space, 1);
        MUST(cgrt_index_add(index, r->stream, ROWS, ids, values, CGRT_AUTO));
        longest = cg_max(longest, longest_chain(&index->table->slots, ids + i * ROWS));
        cgrt_index_destroy(index);
    }
    const uint64_t *first = ids + ROWS;
    const uint64_t *second = first + ROWS;
    ok(longest < 32 && (first[0] != second[0] || first[1] != second[1]),
       "each index hashes its ids in its own way");
    free(values);
    free(ids);
}

static bool shrinks_by_itself(cgrt_index *index, uint64_t bytes)
{
    for (int tries = 0; tries < 600 && bytes_of(index) >= bytes; tries++)
        usleep(50000);
    return bytes_of(index) < bytes;
}

static void test_no_more_writes(const rig *r)
{
    enum { ROWS = 6000, DIM = 1024, KEPT = 300 };
    corpus c = corpus_new(r, CGRT_METRIC_DOT, CGRT_DTYPE_F32, ROWS, DIM, 0);
    corpus_add(&c, 0, ROWS);
    const uint64_t full = bytes_of(c.index);
    uint64_t ids[ROWS - KEPT];
    for (uint64_t row = 0; row < COUNT(ids); row++) {
        ids[row] = corpus_id(row);
        c.present[row] = false;
    }
    cgrt_index *snapshot = NULL;
    MUST(cgrt_index_snapshot(c.index, &snapshot));
    MUST(cgrt_index_remove(c.index, r->stream, COUNT(ids), ids));
    usleep(1300000); // so that the index has looked once, and found the rows held
    bool was_held = bytes_of(c.index) >= full;
    cgrt_index_destroy(snapshot);
    ok(was_held && shrinks_by_itself(c.index, full / 5) &&
           search_is_exact(&c, c.values, search_desc(4, 5)),
       "what a reader held during the last write goes back with no further call");
    corpus_free(&c);
}

static void run(rig *r)
{
    if (!r->primary)
        return;
    test_lost_tokens(r, (token_layout){"95% lose their tokens", 12000, 20, 30, 30, 4096});
    test_lost_tokens(r, (token_layout){"no hole takes any row", 201, 2, 2000, 1999, 2000});
    if (!is_quick())
        test_lost_tokens(r, (token_layout){"many small holes", 30001, 2, 32, 31, 33});
    test_spaces_drift_at_once(r);
    test_colliding_ids(r);
    test_no_more_writes(r);
}

int main(void)
{
    for_each_backend(run);
    return tap_done();
}
