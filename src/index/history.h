// The versions of an index that somebody may still be reading, and what only they keep alive.
//
// Only the writer adds or retires a snapshot. A slot or an area that the latest one has dropped
// belongs to the last that showed it. When that is retired, it passes to the next older one if that
// shows it too, and is otherwise unused. So a long save holds on to its own rows, and no others.
#ifndef CG_INDEX_HISTORY_H
#define CG_INDEX_HISTORY_H

#include "index/index.h"
#include "index/work.h"

typedef struct cg_dead_slots {
    struct cg_dead_slots *next;
    uint64_t count;
    uint32_t slots[];
} cg_dead_slots;

// The slots below `length` are live, and their ids count up from `first`. Many callers number their
// rows so, and those ids are then found without the table.
typedef struct cg_id_run {
    uint64_t first;
    uint64_t length;
} cg_id_run;

struct cg_snapshot {
    cgrt_index *index;
    cg_schema *schema;
    uint64_t version;
    uint64_t mark;
    uint64_t next_id;
    cg_id_run id_run;
    cg_index_view view;
    cg_row_home homes[CG_MAX_SPACES];
    char *host_rows[CG_MAX_SPACES];
    uint64_t vector_counts[CG_MAX_SPACES];
    // The device's copy of the view, then the live bits, and then each optional space's.
    cg_area *memory;
    uint64_t live_words;
    // Set in the copy that a frozen handle gives its readers. That has none of the fields below.
    cg_snapshot *original;

    // Under the history's lock.
    cg_snapshot *older;
    uint64_t references;
    // How many of those are frozen handles' and their graphs', which may stay for long.
    uint64_t freezes;
    struct cg_reader *readers;

    // The writer's.
    cg_dead_slots *dead;
    cg_area *areas;
    bool replayed;
};

// An index's few words that keep their place on the device.
typedef struct cg_fixed_words {
    cg_search_counters counters;
    const cg_index_view *latest;
    unsigned long long first_fault;
} cg_fixed_words;

typedef struct cg_history {
    // Held only briefly. The writer reads `latest` without it.
    pthread_mutex_t lock;
    cg_snapshot *latest;
    struct cg_replay *replays;

    cg_area *fixed_memory;
    cg_fixed_words *fixed;

    // What nobody can read any more, which the writer gives back a slice at a time.
    cg_dead_slots *unused_slots;
    cg_area *unused_areas;
} cg_history;

// Sets the index's `history` and `counters`, with a snapshot of its empty table. It is to be closed
// in any case, which waits for queued searches.
cgrt_error *cg_history_open(cgrt_index *index);
void cg_history_close(cgrt_index *index);

// A snapshot of the table's columns as they are now, with its bitmaps still undefined.
cgrt_error *cg_snapshot_make(cgrt_index *index, cg_schema *schema, uint64_t version, uint64_t slots,
                             cg_snapshot **snapshot);
void cg_snapshot_discard(cg_snapshot *snapshot);

// Holds the snapshot that `index` shows now, and fills in a copy for a frozen handle.
void cg_snapshot_freeze(cgrt_index *index, cg_snapshot *copy);
void cg_snapshot_thaw(cg_snapshot *copy);

// Whether there are snapshots before the latest, and frozen handles or their graphs hold them all.
// Waiting is then of no use.
bool cg_history_is_frozen(cg_history *history);

// Waits for the searches that are queued, and for those that a graph may have queued.
void cg_history_await_searches(cgrt_index *index);

// Refuses a snapshot that a captured search could not read.
cgrt_error *cg_history_check_replays(cg_history *history, const cg_snapshot *snapshot);

// The commit. `dead` and `areas`, which may be NULL, are what the snapshot before it showed.
void cg_history_append(cg_history *history, cg_snapshot *snapshot, cg_dead_slots *dead,
                       cg_area *areas);

// Right after a commit: one more area that the snapshot before it showed.
void cg_history_leave_area(cg_history *history, cg_area *area);

// Retires the snapshots that nobody reads, and waits for nobody.
void cg_history_collect(cgrt_index *index, cg_index_work *work);

#endif
