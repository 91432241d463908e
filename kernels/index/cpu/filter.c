// Filling hash tables, listing the slots that pass a search's tests, and making masks.
#include "index/cpu/kernels.h"

enum {
    PIECE_VALUES = 1 << 15,
    PIECE_SLOTS = 1 << 12,
    BLOCK_SLOTS = 512,
    // So many cells are asked for before the first is needed.
    LOOK_AHEAD = 16,
    // A larger table does not stay in a core's cache.
    MOST_CACHED_BITS = 15,
};

// Plain x86-64 cannot compare 64-bit numbers in vectors. The sanitizers run before a clone is
// chosen.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define CG_CLONED __attribute__((target_clones("avx2", "default"), optimize("O3")))
#else
#define CG_CLONED
#endif

static void prefetch_cell(cg_set set, uint64_t value)
{
    __builtin_prefetch(&set.cells[cg_set_home(set.seed, set.bits, value)]);
}

static void empty_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    const cg_set set = ((const cg_fill_set *)argument)->set;
    const uint64_t first = piece * PIECE_VALUES;
    memset(set.cells + first, 0xFF,
           cg_min(cg_set_cells(set) - first, PIECE_VALUES) * sizeof *set.cells);
}

static void insert(cg_set set, uint64_t value)
{
    const uint64_t mask = ((uint64_t)1 << set.bits) - 1;
    if (value == UINT64_MAX) {
        __atomic_store_n(&set.cells[mask + 1], 0, __ATOMIC_RELAXED);
        return;
    }
    for (uint64_t cell = cg_set_home(set.seed, set.bits, value);; cell = (cell + 1) & mask) {
        uint64_t held = UINT64_MAX;
        if (__atomic_compare_exchange_n(&set.cells[cell], &held, value, false, __ATOMIC_RELAXED,
                                        __ATOMIC_RELAXED) ||
            held == value)
            return;
    }
}

static void insert_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    const cg_fill_set *job = argument;
    const uint64_t end = cg_min((piece + 1) * PIECE_VALUES, job->count);
    for (uint64_t i = piece * PIECE_VALUES; i < end; i++) {
        prefetch_cell(job->set, job->values[cg_min(i + LOOK_AHEAD, end - 1)]);
        insert(job->set, job->values[i]);
    }
}

void cg_cpu_fill_set(const cg_cpu *cpu, const cg_fill_set *job)
{
    cg_fill_set shared = *job;
    cg_workers_run(cpu->workers, cg_div_ceil(cg_set_cells(job->set), PIECE_VALUES), empty_piece,
                   &shared);
    cg_workers_run(cpu->workers, cg_div_ceil(job->count, PIECE_VALUES), insert_piece, &shared);
}

// Slots that are tested together: a run of neighbours, or a part of a list.
typedef struct block {
    const cg_index_view *view;
    const uint32_t *listed;
    uint32_t first;
    uint32_t count;
    // The column that was last read, whose values lie side by side.
    const uint64_t *column;
    const uint64_t *values;
    uint64_t gathered[BLOCK_SLOTS];
} block;

static void start_block(block *b, const cg_index_view *view, cg_selection within, uint64_t first,
                        uint64_t end)
{
    b->view = view;
    b->listed = within.slots ? within.slots + first : NULL;
    b->first = (uint32_t)first;
    b->count = (uint32_t)cg_min(end - first, BLOCK_SLOTS);
    b->column = b->values = NULL;
}

static uint32_t slot_at(const block *b, uint32_t place)
{
    return b->listed ? b->listed[place] : b->first + place;
}

// A slot that is not live may be written meanwhile, so it is not read.
static const uint64_t *values_of(block *b, const cg_test *test, const uint32_t *live)
{
    if (test->column == CG_PRESENCE_COLUMN) {
        for (uint32_t i = 0; i < b->count; i++)
            b->gathered[i] = live[i] ? cg_tested_value(test, b->view, slot_at(b, i)) : 0;
        b->column = NULL;
        return b->gathered;
    }
    const uint64_t *column = cg_tested_column(b->view, test->column);
    if (column == b->column)
        return b->values;
    b->column = column;
    bool whole = !b->listed;
    for (uint32_t i = 0; i < b->count; i++)
        whole &= live[i] != 0;
    for (uint32_t i = 0; !whole && i < b->count; i++)
        b->gathered[i] = live[i] ? column[slot_at(b, i)] : 0;
    return b->values = whole ? column + b->first : b->gathered;
}

// Clears these bits of the words whose values fail. The loop for a band vectorises.
CG_CLONED static void apply(const cg_test *test, const uint64_t *values, uint32_t count,
                            uint32_t bits, uint32_t *words)
{
    if (!test->of_set) {
        const cg_band band = test->band;
        const uint32_t flipped = test->negated ? 0 : bits;
        for (uint32_t i = 0; i < count; i++)
            words[i] &= ~((cg_band_contains(band, values[i]) ? bits : 0) ^ flipped);
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (test->set.bits > MOST_CACHED_BITS)
            prefetch_cell(test->set, values[cg_min(i + LOOK_AHEAD, count - 1)]);
        if (words[i] & bits && !cg_test_holds(test, values[i]))
            words[i] &= ~bits;
    }
}

// The same for test `number` of a list, which may jump or be jumped over. `landings` has the test
// that each slot has jumped to.
CG_CLONED static void apply_nested(const cg_test *test, uint32_t number, const uint64_t *values,
                                   uint32_t count, uint32_t bits, uint32_t *words,
                                   uint32_t *landings)
{
    uint32_t holds[BLOCK_SLOTS];
    for (uint32_t i = 0; i < count; i++)
        holds[i] = landings[i] <= number && words[i] & bits;
    apply(test, values, count, 1, holds);
    const uint32_t jump = test->jump;
    for (uint32_t i = 0; i < count; i++) {
        const bool fails = landings[i] <= number && !holds[i];
        words[i] &= fails && !jump ? ~bits : ~0U;
        landings[i] = fails ? number + jump : landings[i];
    }
}

static void apply_all(const cg_test *tests, uint32_t test_count, block *b, const uint32_t *live,
                      uint32_t bits, uint32_t *words)
{
    uint32_t landings[BLOCK_SLOTS];
    uint32_t horizon = 0;
    for (uint32_t t = 0; t < test_count; t++) {
        const uint64_t *values = values_of(b, &tests[t], live);
        if (!tests[t].jump && t >= horizon) {
            apply(&tests[t], values, b->count, bits, words);
            continue;
        }
        if (!horizon)
            memset(landings, 0, sizeof landings);
        horizon = (uint32_t)cg_max(horizon, t + tests[t].jump);
        apply_nested(&tests[t], t, values, b->count, bits, words, landings);
    }
}

static void find_live(const block *b, uint32_t *live)
{
    for (uint32_t i = 0; i < b->count; i++)
        live[i] = b->listed || cg_is_live(b->view->live, b->first + i);
}

typedef struct filtering {
    const cg_filter *job;
    uint64_t places;
    atomic_uint listed;
} filtering;

static uint32_t list_passing(const cg_filter *job, block *b, uint32_t *slots)
{
    uint32_t passes[BLOCK_SLOTS];
    find_live(b, passes);
    for (uint32_t i = 0; job->masks.words && i < b->count; i++)
        passes[i] = passes[i] && cg_is_wanted_by_any(job->masks, slot_at(b, i));
    // A later test reads no value that an earlier one did not.
    apply_all(job->tests, job->test_count, b, passes, 1, passes);
    uint32_t count = 0;
    for (uint32_t i = 0; i < b->count; i++) {
        slots[count] = slot_at(b, i);
        count += passes[i];
    }
    return count;
}

static void filter_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    filtering *shared = argument;
    const cg_filter *job = shared->job;
    const uint64_t end = cg_min((piece + 1) * PIECE_SLOTS, shared->places);
    uint32_t slots[PIECE_SLOTS];
    uint32_t count = 0;
    block b;
    for (uint64_t first = piece * PIECE_SLOTS; first < end; first += BLOCK_SLOTS) {
        start_block(&b, *job->view, job->within, first, end);
        count += list_passing(job, &b, slots + count);
    }
    memcpy(job->selection.slots + atomic_fetch_add(&shared->listed, count), slots,
           count * sizeof *slots);
}

void cg_cpu_filter(const cg_cpu *cpu, const cg_filter *job)
{
    filtering shared = {job, cg_places_in(job->within, job->slots), 0};
    cg_workers_run(cpu->workers, cg_div_ceil(shared.places, PIECE_SLOTS), filter_piece, &shared);
    *job->selection.count = shared.listed;
}

// A query with a list of the only slots gets its bits later.
static void mask_block(const cg_make_masks *job, block *b)
{
    uint32_t live[BLOCK_SLOTS];
    uint32_t words[BLOCK_SLOTS];
    find_live(b, live);
    for (uint32_t first = 0; first < job->masks.queries; first += 32) {
        const cg_own_filter *filters = job->filters + first;
        const uint64_t count = cg_min(job->masks.queries - first, 32);
        uint32_t unlisted = 0;
        for (uint32_t bit = 0; bit < count; bit++)
            unlisted |= (uint32_t)!filters[bit].among << bit;
        for (uint32_t i = 0; i < b->count; i++)
            words[i] = unlisted;
        for (uint32_t bit = 0; bit < count; bit++)
            if (!filters[bit].among)
                apply_all(filters[bit].tests, filters[bit].test_count, b, live, 1U << bit, words);
        for (uint32_t i = 0; i < b->count; i++)
            *cg_mask_word(job->masks, first, slot_at(b, i)) = words[i];
    }
}

static void mask_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    const cg_make_masks *job = argument;
    const uint64_t end =
        cg_min((piece + 1) * PIECE_SLOTS, cg_places_in(job->within, job->masks.slots));
    block b;
    for (uint64_t first = piece * PIECE_SLOTS; first < end; first += BLOCK_SLOTS) {
        start_block(&b, *job->view, job->within, first, end);
        mask_block(job, &b);
    }
}

// The queries of one word of the masks.
static void mask_listed(void *argument, uint64_t word, unsigned thread)
{
    (void)thread;
    const cg_make_masks *job = argument;
    for (uint32_t query = (uint32_t)word * 32; query < cg_min(word * 32 + 32, job->masks.queries);
         query++) {
        const cg_own_filter *filter = &job->filters[query];
        const uint32_t bit = 1U << query % 32;
        for (uint32_t i = 0; i < filter->among_count; i++)
            if (cg_passes_tests(filter, *job->view, filter->among[i]))
                *cg_mask_word(job->masks, query, filter->among[i]) |= bit;
        for (uint32_t i = 0; i < filter->excluded_count; i++)
            *cg_mask_word(job->masks, query, filter->excluded[i]) &= ~bit;
    }
}

void cg_cpu_make_masks(const cg_cpu *cpu, const cg_make_masks *job)
{
    cg_make_masks shared = *job;
    cg_workers_run(cpu->workers,
                   cg_div_ceil(cg_places_in(job->within, job->masks.slots), PIECE_SLOTS),
                   mask_piece, &shared);
    if (job->longest_list)
        cg_workers_run(cpu->workers, cg_div_ceil(job->masks.queries, 32), mask_listed, &shared);
}
