// Filling hash tables, listing the slots that pass a search's tests, and making masks.
#include "index/cpu/kernels.h"

enum {
    PIECE_VALUES = 1 << 15,
    PIECE_SLOTS = 1 << 12,
    BLOCK_SLOTS = 512,
    BLOCK_WORDS = BLOCK_SLOTS / 32,
    // So many cells are asked for before the first is needed.
    LOOK_AHEAD = 16,
    // A larger table does not stay in a core's cache.
    MOST_CACHED_BITS = 15,
    // Whether a cell is empty cannot be predicted. So a table of up to so many bits gets a sieve: a
    // far emptier bitmap, which rules out most values with no branch.
    MOST_SIEVED_BITS = 11,
    SIEVE_BITS = 15,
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

// A bit for each place of a block.
typedef struct places {
    uint32_t words[BLOCK_WORDS];
} places;

// Slots that are tested together: a run of neighbours, or a part of a list.
typedef struct block {
    const cg_index_view *view;
    const uint32_t *listed;
    uint32_t first;
    uint32_t count;
    uint32_t word_count;
    // Any other slot may be written meanwhile, so it is not read.
    places live;
    // The column that was last read, whose values lie side by side, up to a whole word.
    const uint64_t *column;
    const uint64_t *values;
    uint64_t gathered[BLOCK_SLOTS];
    // These last for a piece. The sieve is of the first table that wanted one, if any.
    const uint64_t *sieved;
    uint32_t sieve[(1 << SIEVE_BITS) / 32];
} block;

static void start_block(block *b, const cg_index_view *view, cg_selection within, uint64_t first,
                        uint64_t end)
{
    b->view = view;
    b->listed = within.slots ? within.slots + first : NULL;
    b->first = (uint32_t)first;
    b->count = (uint32_t)cg_min(end - first, BLOCK_SLOTS);
    b->word_count = (b->count + 31) / 32;
    b->column = b->values = NULL;
    b->live = (places){0};
    for (uint32_t w = 0; w < b->word_count; w++)
        b->live.words[w] = (b->listed ? UINT32_MAX : view->live[first / 32 + w]) &
                           UINT32_MAX >> (32 - cg_min(b->count - w * 32, 32));
}

static uint32_t slot_at(const block *b, uint32_t place)
{
    return b->listed ? b->listed[place] : b->first + place;
}

static uint32_t lowest_place(uint32_t word, uint32_t bits)
{
    return word * 32 + (uint32_t)__builtin_ctz(bits);
}

static const uint64_t *values_of(block *b, const cg_test *test)
{
    const uint64_t *column =
        test->column == CG_PRESENCE_COLUMN ? NULL : cg_tested_column(b->view, test->column);
    if (column && column == b->column)
        return b->values;
    b->column = column;
    bool whole = column && !b->listed;
    for (uint32_t w = 0; w < b->word_count; w++)
        whole &= b->live.words[w] == UINT32_MAX;
    if (whole)
        return b->values = column + b->first;
    memset(b->gathered, 0, (size_t)b->word_count * 32 * sizeof *b->gathered);
    for (uint32_t w = 0; w < b->word_count; w++) {
        for (uint32_t bits = b->live.words[w]; bits; bits &= bits - 1) {
            const uint32_t slot = slot_at(b, lowest_place(w, bits));
            b->gathered[lowest_place(w, bits)] =
                column ? column[slot] : cg_tested_value(test, b->view, slot);
        }
    }
    return b->values = b->gathered;
}

CG_CLONED static void find_in_band(cg_band band, const uint64_t *values, uint32_t word_count,
                                   places *found)
{
    for (uint32_t w = 0; w < word_count; w++, values += 32) {
        uint64_t bits = 0;
        for (uint64_t i = 0; i < 32; i++)
            bits |= (uint64_t)cg_band_contains(band, values[i]) << i;
        found->words[w] = (uint32_t)bits;
    }
}

static uint64_t sieve_place(uint64_t value)
{
    return value * 0x9E3779B97F4A7C15U >> (64 - SIEVE_BITS);
}

static bool has_sieve(block *b, cg_set set)
{
    if (b->sieved || set.span || !set.bits || set.bits > MOST_SIEVED_BITS || b->count < BLOCK_SLOTS)
        return b->sieved && b->sieved == set.cells;
    b->sieved = set.cells;
    memset(b->sieve, 0, sizeof b->sieve);
    // An empty cell lets its own number through, which may be in the set too.
    for (uint64_t cell = 0; cell < (uint64_t)1 << set.bits; cell++) {
        const uint64_t place = sieve_place(set.cells[cell]);
        b->sieve[place / 32] |= 1U << place % 32;
    }
    return true;
}

static uint32_t sift_word(const uint32_t *sieve, const uint64_t *values)
{
    uint32_t bits = 0;
#pragma GCC unroll 8
    for (uint32_t i = 32; i-- > 0;)
        bits = 2 * bits + cg_is_live(sieve, (uint32_t)sieve_place(values[i]));
    return bits;
}

static void find_in_set(cg_set set, const uint64_t *values, block *b, const places *asked,
                        places *found)
{
    const bool sieves = has_sieve(b, set);
    for (uint32_t w = 0; w < b->word_count; w++) {
        uint32_t inside = 0;
        uint32_t bits = asked->words[w];
        if (sieves && bits)
            bits &= sift_word(b->sieve, values + (uint64_t)w * 32);
        for (; bits; bits &= bits - 1) {
            const uint32_t place = lowest_place(w, bits);
            if (set.bits > MOST_CACHED_BITS)
                prefetch_cell(set, values[cg_min(place + LOOK_AHEAD, b->count - 1)]);
            inside |= cg_set_contains(set, values[place]) ? bits & (0 - bits) : 0;
        }
        found->words[w] = inside;
    }
}

// Returns those of the places that reach the end of the tests.
static places apply_all(const cg_test *tests, uint32_t test_count, block *b, places going)
{
    // Those that have jumped to each test, up to the furthest jump.
    places landing[CG_MAX_TESTS + 1];
    uint32_t horizon = 0;
    for (uint32_t t = 0; t < test_count; t++) {
        const cg_test *test = &tests[t];
        places found = {0};
        if (test->of_set)
            find_in_set(test->set, values_of(b, test), b, &going, &found);
        else
            find_in_band(test->band, values_of(b, test), b->word_count, &found);
        for (; horizon < t + cg_max(test->jump, 1); horizon++)
            landing[horizon + 1] = (places){0};
        const uint32_t flip = test->negated ? UINT32_MAX : 0;
        for (uint32_t w = 0; test->jump && w < BLOCK_WORDS; w++)
            landing[t + test->jump].words[w] |= going.words[w] & ~(found.words[w] ^ flip);
        for (uint32_t w = 0; w < BLOCK_WORDS; w++)
            going.words[w] = (going.words[w] & (found.words[w] ^ flip)) | landing[t + 1].words[w];
    }
    return going;
}

typedef struct filtering {
    const cg_filter *job;
    uint64_t places;
    atomic_uint listed;
} filtering;

static uint32_t list_passing(const cg_filter *job, block *b, uint32_t *slots)
{
    places passing = b->live;
    for (uint32_t w = 0; job->masks.words && w < b->word_count; w++)
        for (uint32_t bits = passing.words[w]; bits; bits &= bits - 1)
            if (!cg_is_wanted_by_any(job->masks, slot_at(b, lowest_place(w, bits))))
                passing.words[w] ^= bits & (0 - bits);
    passing = apply_all(job->tests, job->test_count, b, passing);
    uint32_t count = 0;
    for (uint32_t w = 0; w < b->word_count; w++) {
        if (passing.words[w] == UINT32_MAX && !b->listed) {
            uint32_t *run = slots + count;
            const uint32_t first = b->first + w * 32;
            for (uint32_t i = 0; i < 32; i++)
                run[i] = first + i;
            count += 32;
            continue;
        }
        for (uint32_t bits = passing.words[w]; bits; bits &= bits - 1)
            slots[count++] = slot_at(b, lowest_place(w, bits));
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
    b.sieved = NULL;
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

// Each word's column of bits, from 32 sets, changes places with that word's bit in each set.
CG_CLONED static void transpose_bits(places *sets)
{
    uint32_t low = 0xFFFF;
    for (uint32_t step = 16; step; step /= 2, low ^= low << step) {
        for (uint32_t pair = 0; pair < 16; pair++) {
            places *a = &sets[pair + (pair & ~(step - 1))];
            const places upper = *a;
            const places lower = a[step];
            places swapped;
            for (uint32_t w = 0; w < BLOCK_WORDS; w++)
                swapped.words[w] = (upper.words[w] >> step ^ lower.words[w]) & low;
            for (uint32_t w = 0; w < BLOCK_WORDS; w++)
                a->words[w] = upper.words[w] ^ swapped.words[w] << step;
            for (uint32_t w = 0; w < BLOCK_WORDS; w++)
                a[step].words[w] = lower.words[w] ^ swapped.words[w];
        }
    }
}

// A query with a list of the only slots gets its bits later.
static void mask_block(const cg_make_masks *job, block *b)
{
    for (uint32_t first = 0; first < job->masks.queries; first += 32) {
        const cg_own_filter *filters = job->filters + first;
        places sets[32] = {0};
        for (uint32_t bit = 0; bit < cg_min(job->masks.queries - first, 32); bit++)
            if (!filters[bit].among)
                sets[bit] = apply_all(filters[bit].tests, filters[bit].test_count, b, b->live);
        transpose_bits(sets);
        for (uint32_t i = 0; i < b->count; i++)
            *cg_mask_word(job->masks, first, slot_at(b, i)) = sets[i % 32].words[i / 32];
    }
}

static void mask_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    const cg_make_masks *job = argument;
    const uint64_t end =
        cg_min((piece + 1) * PIECE_SLOTS, cg_places_in(job->within, job->masks.slots));
    block b;
    b.sieved = NULL;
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
