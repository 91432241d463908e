// Which slot holds each id, in every version of the index that can still be read.
//
// A slot is live from the version that it was born in up to the one that it died in. A write
// therefore enters its rows here long before it commits, and no reader sees them. Only the writer
// changes the table, with the lock held; it reads without.
#ifndef CG_INDEX_SLOTS_H
#define CG_INDEX_SLOTS_H

#include "index/area.h"

#define CG_NEVER UINT64_MAX
// How many slots to handle before others get a turn at the lock.
#define CG_SLOTS_PER_TURN 1024

typedef struct cg_slot {
    uint64_t id;
    uint64_t born;
    uint64_t died;
    // In its bucket.
    uint32_t next;
    uint32_t previous;
} cg_slot;

// The hash table grows by splitting one bucket at a time, so it never pauses to rehash.
typedef struct cg_slots {
    cg_ledger *ledger;
    cg_turnstile lock;
    cg_area *entries;
    cg_area *buckets;
    uint64_t bucket_count;
    uint64_t seed;
    // A bit for each slot that some version shows, or that a write is filling.
    cg_area *taken;
    uint64_t taken_count;
    // Every taken slot is below `end`, and every one below `first_free` is taken.
    uint64_t end;
    uint64_t first_free;
    // NULL until there is an optional space. Then, for each slot, a bit for each such space that it
    // has a vector in. They do not change while a snapshot shows the slot.
    cg_area *presence;
} cg_slots;

void cg_slots_init(cg_slots *slots, cg_ledger *ledger);
void cg_slots_destroy(cg_slots *slots);

// Both take the lock themselves. The first makes room, so that `count` takes cannot fail. The
// second gives back spare memory, with about so much work at most.
cgrt_error *cg_slots_reserve(cg_slots *slots, uint64_t count);
void cg_slots_trim(cg_slots *slots, uint64_t effort);

// Begins to keep `presence`, with no bit set, unless it is kept already.
cgrt_error *cg_slots_keep_presence(cg_slots *slots);

// CG_NO_SLOT if the id is not in that version.
uint32_t cg_slots_find(const cg_slots *slots, uint64_t id, uint64_t version);

// Before finding ids[step] in a loop: starts to fetch what later steps will read.
void cg_slots_fetch_ahead(const cg_slots *slots, const uint64_t *ids, uint64_t count,
                          uint64_t step);

// Takes the lowest free slot.
uint32_t cg_slots_take(cg_slots *slots, uint64_t id, uint64_t version);

// Quicker, for many: takes the slots from `end` on, and returns how many. It takes none while a
// slot is free, and stops at CG_NO_ID or an id that any slot has. None has `next_id` or more, and
// it keeps that so.
uint64_t cg_slots_append(cg_slots *slots, const uint64_t *ids, uint64_t count, uint64_t version,
                         uint64_t *next_id);

void cg_slots_free(cg_slots *slots, uint32_t slot);

// The first free slot from this one on.
uint64_t cg_slots_next_free(const cg_slots *slots, uint64_t slot);

// One past the highest slot below `end` that is live in the latest version.
uint64_t cg_slots_live_end(const cg_slots *slots, uint64_t end);

static inline cg_slot *cg_slot_at(const cg_slots *slots, uint64_t slot)
{
    return (cg_slot *)slots->entries->start + slot;
}

static inline uint32_t *cg_presence_at(const cg_slots *slots, uint64_t slot)
{
    return (uint32_t *)slots->presence->start + slot;
}

// Whether a slot, which may be CG_NO_SLOT, has a vector in that optional space.
static inline bool cg_slot_has_vector(const cg_slots *slots, uint32_t slot, uint32_t space)
{
    return slot != CG_NO_SLOT && *cg_presence_at(slots, slot) >> space & 1;
}

// In the latest version, or in the one that the writer is making.
static inline bool cg_slot_is_live(const cg_slots *slots, uint64_t slot)
{
    return slot < slots->end && cg_slot_at(slots, slot)->died == CG_NEVER;
}

// Before each step of a long loop that holds the lock.
static inline void cg_slots_take_turns(cg_slots *slots, uint64_t step)
{
    if (step % CG_SLOTS_PER_TURN == CG_SLOTS_PER_TURN - 1)
        cg_turnstile_yield(&slots->lock);
}

#endif
