#include "index/slots.h"

#include "core/workers.h"
#include "index/view.h"

#include <cgrt/index.h>
#include <string.h>

static uint32_t *heads(const cg_slots *slots)
{
    return (uint32_t *)slots->buckets->start;
}

static uint64_t *taken_words(const cg_slots *slots)
{
    return (uint64_t *)slots->taken->start;
}

// Most callers count their ids up, so neighbours get neighbouring buckets, and share cache lines.
static inline uint64_t bucket_of(const cg_slots *slots, uint64_t id)
{
    enum { NEIGHBOURS = 64 };
    uint64_t hash = cg_mix(id / NEIGHBOURS ^ slots->seed) + id % NEIGHBOURS;
    uint64_t half = (uint64_t)1 << cg_log2(slots->bucket_count);
    uint64_t bucket = hash & (2 * half - 1);
    return bucket < slots->bucket_count ? bucket : bucket - half;
}

static inline void link_at(cg_slots *slots, uint32_t *head, uint32_t slot)
{
    cg_slot *entry = cg_slot_at(slots, slot);
    entry->next = *head;
    entry->previous = CG_NO_SLOT;
    if (*head != CG_NO_SLOT)
        cg_slot_at(slots, *head)->previous = slot;
    *head = slot;
}

static void link_slot(cg_slots *slots, uint32_t slot)
{
    link_at(slots, &heads(slots)[bucket_of(slots, cg_slot_at(slots, slot)->id)], slot);
}

// Puts a bucket's slots where they belong, now that the number of buckets has changed by one.
static void spread(cg_slots *slots, uint64_t bucket)
{
    uint32_t slot = heads(slots)[bucket];
    heads(slots)[bucket] = CG_NO_SLOT;
    while (slot != CG_NO_SLOT) {
        uint32_t next = cg_slot_at(slots, slot)->next;
        link_slot(slots, slot);
        slot = next;
    }
}

static void resize_buckets(cg_slots *slots, uint64_t count)
{
    cg_turnstile_enter(&slots->lock);
    while (slots->bucket_count < count) {
        uint64_t added = slots->bucket_count++;
        heads(slots)[added] = CG_NO_SLOT;
        if (added && slots->taken_count)
            spread(slots, added - ((uint64_t)1 << cg_log2(added)));
        cg_slots_take_turns(slots, added);
    }
    while (slots->bucket_count > count) {
        spread(slots, --slots->bucket_count);
        cg_slots_take_turns(slots, slots->bucket_count);
    }
    cg_turnstile_leave(&slots->lock);
}

void cg_slots_init(cg_slots *slots, cg_ledger *ledger)
{
    *slots =
        (cg_slots){.ledger = ledger, .lock = CG_TURNSTILE_INITIALIZER, .seed = cg_random_seed()};
}

void cg_slots_destroy(cg_slots *slots)
{
    cg_area_destroy(slots->entries);
    cg_area_destroy(slots->buckets);
    cg_area_destroy(slots->taken);
    cg_area_destroy(slots->presence);
}

cgrt_error *cg_slots_keep_presence(cg_slots *slots)
{
    if (slots->presence)
        return NULL;
    uint64_t bytes = slots->end * sizeof(uint32_t);
    CG_TRY(cg_host_array_fit(slots->ledger, &slots->presence, bytes, 0, &slots->lock));
    memset(slots->presence->start, 0, bytes);
    return NULL;
}

static cgrt_error *fit(cg_slots *slots, uint64_t end, uint64_t buckets)
{
    CG_TRY(cg_host_array_fit(slots->ledger, &slots->entries, end * sizeof(cg_slot),
                             slots->end * sizeof(cg_slot), &slots->lock));
    CG_TRY(cg_host_array_fit(slots->ledger, &slots->buckets, buckets * sizeof(uint32_t),
                             slots->bucket_count * sizeof(uint32_t), &slots->lock));
    if (slots->presence)
        CG_TRY(cg_host_array_fit(slots->ledger, &slots->presence, end * sizeof(uint32_t),
                                 slots->end * sizeof(uint32_t), &slots->lock));
    return cg_host_array_fit(slots->ledger, &slots->taken, cg_div_ceil(end, 64) * sizeof(uint64_t),
                             cg_div_ceil(slots->end, 64) * sizeof(uint64_t), NULL);
}

static void touch_page(void *first, uint64_t page, unsigned slot)
{
    (void)slot;
    for (uint64_t at = 0, step = cg_host_page_bytes(); at < CG_PAGE_BYTES; at += step)
        ((volatile char *)first)[page * CG_PAGE_BYTES + at] = 0;
}

// The system takes longer to supply fresh entries than one thread does to fill them.
static void touch_entries(const cg_slots *slots, uint64_t end)
{
    enum { LEAST_PAGES = 4 };
    const uint64_t first = cg_div_ceil(slots->end * sizeof(cg_slot), CG_PAGE_BYTES);
    const uint64_t last = end * sizeof(cg_slot) / CG_PAGE_BYTES;
    if (last >= first + LEAST_PAGES)
        cg_workers_run(slots->ledger->context->workers, last - first, touch_page,
                       slots->entries->start + first * CG_PAGE_BYTES);
}

cgrt_error *cg_slots_reserve(cg_slots *slots, uint64_t count)
{
    if (count > CGRT_INDEX_MAX_ROWS - slots->taken_count)
        return cg_error(CGRT_ERROR_OUT_OF_MEMORY,
                        "%" PRIu64 " rows do not fit beside %" PRIu64
                        ": an index holds 2^31 at most, counting those that a write replaces",
                        count, slots->taken_count);
    uint64_t buckets = cg_max(slots->bucket_count, slots->taken_count + count);
    CG_TRY(fit(slots, cg_max(slots->end, slots->taken_count + count), buckets));
    touch_entries(slots, slots->taken_count + count);
    resize_buckets(slots, buckets);
    return NULL;
}

void cg_slots_trim(cg_slots *slots, uint64_t effort)
{
    if (!slots->bucket_count)
        return;
    uint64_t enough = slots->taken_count + slots->taken_count / 2 + 64;
    if (slots->bucket_count > enough)
        resize_buckets(slots, slots->bucket_count - cg_min(slots->bucket_count - enough, effort));
    cg_log_and_drop(fit(slots, slots->end, slots->bucket_count));
}

uint32_t cg_slots_find(const cg_slots *slots, uint64_t id, uint64_t version)
{
    uint32_t slot = slots->bucket_count ? heads(slots)[bucket_of(slots, id)] : CG_NO_SLOT;
    while (slot != CG_NO_SLOT) {
        const cg_slot *entry = cg_slot_at(slots, slot);
        if (entry->id == id && entry->born <= version && version < entry->died)
            break;
        slot = entry->next;
    }
    return slot;
}

void cg_slots_fetch_ahead(const cg_slots *slots, const uint64_t *ids, uint64_t count, uint64_t step)
{
    enum { ENTRIES_AHEAD = 16, BUCKETS_AHEAD = 32 };
    if (!slots->bucket_count || step + BUCKETS_AHEAD >= count)
        return;
    __builtin_prefetch(&heads(slots)[bucket_of(slots, ids[step + BUCKETS_AHEAD])]);
    uint32_t slot = heads(slots)[bucket_of(slots, ids[step + ENTRIES_AHEAD])];
    if (slot != CG_NO_SLOT)
        __builtin_prefetch(cg_slot_at(slots, slot));
}

uint64_t cg_slots_next_free(const cg_slots *slots, uint64_t slot)
{
    if (slots->taken_count == slots->end)
        return cg_max(slot, slots->end);
    for (slot = cg_max(slot, slots->first_free); slot < slots->end;
         slot = cg_round_down(slot, 64) + 64) {
        uint64_t free_bits = ~taken_words(slots)[slot / 64] >> slot % 64;
        if (free_bits)
            return slot + (uint64_t)__builtin_ctzll(free_bits);
    }
    return slot;
}

uint32_t cg_slots_take(cg_slots *slots, uint64_t id, uint64_t version)
{
    uint64_t slot = cg_slots_next_free(slots, 0);
    if (slot == slots->end && slot % 64 == 0)
        taken_words(slots)[slot / 64] = 0;
    taken_words(slots)[slot / 64] |= (uint64_t)1 << slot % 64;
    slots->taken_count++;
    slots->first_free = slot + 1;
    slots->end = cg_max(slots->end, slot + 1);
    *cg_slot_at(slots, slot) = (cg_slot){.id = id, .born = version, .died = CG_NEVER};
    link_slot(slots, (uint32_t)slot);
    return (uint32_t)slot;
}

uint64_t cg_slots_append(cg_slots *slots, const uint64_t *ids, uint64_t count, uint64_t version,
                         uint64_t *next_id)
{
    // A copy, which the stores cannot change.
    cg_slots own = {.entries = slots->entries,
                    .buckets = slots->buckets,
                    .bucket_count = slots->bucket_count,
                    .seed = slots->seed};
    const uint64_t first = slots->end;
    uint64_t end = first;
    uint64_t unused_id = *next_id;
    for (uint64_t i = 0; slots->taken_count == first && i < count; i++, end++) {
        // Ids that count up need no help.
        if (i && ids[i] != ids[i - 1] + 1)
            cg_slots_fetch_ahead(&own, ids, count, i);
        uint32_t *head = &heads(&own)[bucket_of(&own, ids[i])];
        uint32_t other = ids[i] < unused_id ? *head : CG_NO_SLOT;
        while (other != CG_NO_SLOT && cg_slot_at(&own, other)->id != ids[i])
            other = cg_slot_at(&own, other)->next;
        if (other != CG_NO_SLOT || ids[i] == CG_NO_ID)
            break;
        unused_id = cg_max(unused_id, ids[i] + 1);
        *cg_slot_at(&own, end) = (cg_slot){.id = ids[i], .born = version, .died = CG_NEVER};
        link_at(&own, head, (uint32_t)end);
        taken_words(slots)[end / 64] = UINT64_MAX >> (63 - end % 64);
    }
    *next_id = unused_id;
    if (end > first)
        slots->first_free = slots->taken_count = slots->end = end;
    return end - first;
}

void cg_slots_free(cg_slots *slots, uint32_t slot)
{
    cg_slot *entry = cg_slot_at(slots, slot);
    if (entry->previous == CG_NO_SLOT)
        heads(slots)[bucket_of(slots, entry->id)] = entry->next;
    else
        cg_slot_at(slots, entry->previous)->next = entry->next;
    if (entry->next != CG_NO_SLOT)
        cg_slot_at(slots, entry->next)->previous = entry->previous;
    entry->died = 0;
    taken_words(slots)[slot / 64] &= ~((uint64_t)1 << slot % 64);
    slots->taken_count--;
    slots->first_free = cg_min(slots->first_free, slot);
    while (slots->end) {
        uint64_t word = (slots->end - 1) / 64;
        uint64_t bits = taken_words(slots)[word];
        slots->end = word * 64 + (bits ? cg_log2(bits) + 1 : 0);
        if (bits)
            break;
    }
}

uint64_t cg_slots_live_end(const cg_slots *slots, uint64_t end)
{
    end = cg_min(end, slots->end);
    while (end && !cg_slot_is_live(slots, end - 1))
        end = taken_words(slots)[(end - 1) / 64] ? end - 1 : cg_round_down(end - 1, 64);
    return end;
}
