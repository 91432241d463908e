// What an index remembers of its writes, for saves that cost what changed.
#include "index/changes.h"
#include "support/changes.h"

#include <stdlib.h>
#include <string.h>

enum { DIM = 5 };

typedef enum touch { UNTOUCHED, RELABELLED, WRITTEN, REMOVED } touch;

static uint64_t version_of(cgrt_index *index)
{
    cg_snapshot *snapshot = cg_snapshot_take(index);
    const uint64_t version = snapshot->version;
    cg_snapshot_release(snapshot);
    return version;
}

static bool is_known(cgrt_index *index, uint64_t since)
{
    cg_snapshot *snapshot = cg_snapshot_take(index);
    cg_changes changes;
    MUST(cg_changes_open(&changes, snapshot, since));
    cg_changes_close(&changes);
    cg_snapshot_release(snapshot);
    return changes.is_known;
}

static void note_touches(const model *before, const change *c, touch *touches)
{
    for (uint64_t i = 0; i < c->count; i++) {
        const uint64_t row = row_of_id(c->ids[i]);
        if (!before->present[row] &&
            (c->mode == CGRT_WRITE_REPLACE || c->mode == CGRT_WRITE_REMOVE))
            continue;
        if (c->mode == CGRT_WRITE_REMOVE)
            touches[row] = REMOVED;
        else if (c->spaces || touches[row] != WRITTEN)
            touches[row] = c->spaces ? WRITTEN : RELABELLED;
    }
}

static bool lists_rows(const cg_snapshot *snapshot, cg_row_list list, touch kind, touch *found)
{
    bool right = true;
    for (uint64_t i = 0; i < list.count; i++) {
        uint32_t slot = 0;
        cg_snapshot_find(snapshot, 1, &list.ids[i], &slot);
        right &= found[row_of_id(list.ids[i])] == UNTOUCHED &&
                 slot == (list.slots ? list.slots[i] : CG_NO_SLOT);
        found[row_of_id(list.ids[i])] = kind;
    }
    return right;
}

static bool changes_are(cgrt_index *index, uint64_t since, const touch *touches)
{
    cg_snapshot *snapshot = cg_snapshot_take(index);
    cg_changes changes;
    MUST(cg_changes_open(&changes, snapshot, since));
    touch found[MODEL_ROWS] = {UNTOUCHED};
    const cg_row_list removed = {changes.removed_count, NULL, changes.removed};
    const bool right = changes.is_known && lists_rows(snapshot, removed, REMOVED, found) &&
                       lists_rows(snapshot, changes.written, WRITTEN, found) &&
                       lists_rows(snapshot, changes.relabelled, RELABELLED, found);
    cg_changes_close(&changes);
    cg_snapshot_release(snapshot);
    return right && memcmp(found, touches, sizeof found) == 0;
}

static void test_random_writes(rig *r)
{
    model m = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    cg_changes_track(m.index);
    uint64_t seed = 3;
    uint32_t stamp = 0;
    bool right = true;
    for (int round = 0; round < (is_quick() ? 10 : 60); round++) {
        const uint64_t since = version_of(m.index);
        touch touches[MODEL_ROWS] = {UNTOUCHED};
        for (int i = 0; i < round % 7; i++) {
            const change c = random_change(&m, 0, MODEL_ROWS, 150, ++stamp, &seed);
            note_touches(&m, &c, touches);
            change_both(&m, &c);
        }
        MUST(cgrt_index_optimize(m.index, r->stream));
        cgrt_index *frozen = NULL;
        MUST(cgrt_index_snapshot(m.index, &frozen));
        const change later = random_change(&m, 0, MODEL_ROWS, 50, ++stamp, &seed);
        change_both(&m, &later);
        right &= changes_are(frozen, since, touches);
        cgrt_index_destroy(frozen);
    }
    ok(right, "the changes are the rows that were written, but not those that moved or came later");
    model_free(&m);
}

static void test_forgetting(rig *r)
{
    model m = three_space_model(r, DIM, CGRT_PLACEMENT_DEVICE);
    change c = change_of(CGRT_WRITE_UPSERT, 0, MODEL_ROWS, 1, 1);
    change_both(&m, &c);
    const uint64_t first = version_of(m.index);
    ok(!m.index->changes.bytes && !is_known(m.index, 0) && is_known(m.index, first) &&
           !is_known(m.index, first + 1),
       "an index that has met no file remembers nothing, and says so");
    cg_changes_track(m.index);
    c.spaces = 0;
    uint64_t last = 0;
    for (int i = 0; i < 100; i++) {
        last = version_of(m.index);
        change_both(&m, &c);
    }
    ok(m.index->changes.bytes <= 64 * KIB + (uint64_t)16 * MODEL_ROWS &&
           !is_known(m.index, first) && is_known(m.index, last),
       "one that is never saved again forgets its oldest writes");
    model_free(&m);
}

int main(void)
{
    for_each_backend(test_random_writes);
    for_each_backend(test_forgetting);
    return tap_done();
}
