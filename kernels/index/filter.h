// Which slots a search may return: sets of numbers, and tests on ids and attributes.
#ifndef CG_KERNELS_INDEX_FILTER_H
#define CG_KERNELS_INDEX_FILTER_H

#include "index/view.h"

// The caller's conditions; among and exclude, each as a list and as a set; the groups that have
// been found; and the vectors that a row must have.
#define CG_MAX_TESTS 38
// Where a test names an attribute, these stand for the ids, and for a bit for each space that the
// row has a vector in. Only the spaces in the mask of the test's band are looked at.
#define CG_ID_COLUMN UINT32_MAX
#define CG_PRESENCE_COLUMN (UINT32_MAX - 1)

// Which fields are not 0 says what form a set has:
// - `span`: a bitmap of so many numbers from `first` on.
// - `bits`: a hash table with linear probing, of 2^bits cells and one more. An empty cell is all
//   ones, so the last cell is 0 if that number itself is in the set.
// - Neither: `sorted` rising numbers.
typedef struct cg_set {
    uint64_t *cells;
    uint64_t first;
    uint64_t span;
    uint64_t seed;
    uint32_t bits;
    uint32_t sorted;
} cg_set;

// A quarter full at most, since most numbers that are looked up are not there.
CG_INLINE uint32_t cg_set_bits(uint64_t count)
{
    uint32_t bits = 4;
    while ((uint64_t)1 << bits < 4 * count)
        bits++;
    return bits;
}

CG_INLINE uint64_t cg_set_cells(cg_set set)
{
    return set.span ? (set.span + 63) / 64 : ((uint64_t)1 << set.bits) + 1;
}

CG_INLINE uint64_t cg_set_bytes(cg_set set)
{
    return cg_set_cells(set) * sizeof(uint64_t);
}

// The seed is random, so that nobody can choose numbers that collide.
CG_INLINE uint64_t cg_set_home(uint64_t seed, uint32_t bits, uint64_t value)
{
    uint64_t mixed = value ^ seed;
    mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15U + seed;
    return (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9U >> (64 - bits);
}

// Defines a search among `count` rising numbers.
#define CG_DEFINE_IS_AMONG(name, type)                                   \
    CG_INLINE bool name(const type *numbers, uint32_t count, type value) \
    {                                                                    \
        for (; count > 1; count -= count / 2)                            \
            numbers += numbers[count / 2] <= value ? count / 2 : 0;      \
        return count && *numbers == value;                               \
    }

CG_DEFINE_IS_AMONG(cg_is_among_values, uint64_t)
CG_DEFINE_IS_AMONG(cg_is_among_slots, uint32_t)

CG_INLINE bool cg_set_contains(cg_set set, uint64_t value)
{
    const uint64_t offset = value - set.first;
    if (set.span)
        return offset < set.span && set.cells[offset / 64] >> offset % 64 & 1;
    if (!set.bits)
        return cg_is_among_values(set.cells, set.sorted, value);
    const uint64_t mask = ((uint64_t)1 << set.bits) - 1;
    if (value == UINT64_MAX)
        return set.cells[mask + 1] == 0;
    uint64_t cell = cg_set_home(set.seed, set.bits, value);
    while (set.cells[cell] != value && set.cells[cell] != UINT64_MAX)
        cell = (cell + 1) & mask;
    return set.cells[cell] == value;
}

// Empties a hash table, and puts in `count` values, which may be none.
typedef struct cg_fill_set {
    cg_set set;
    const uint64_t *values;
    uint64_t count;
} cg_fill_set;

// The numbers whose bits under `mask` come to `least`, or to at most `spread` more. Every
// comparison with one value is such a band or its opposite, so a test of many rows has no branch.
typedef struct cg_band {
    uint64_t mask;
    uint64_t least;
    uint64_t spread;
} cg_band;

CG_INLINE bool cg_band_contains(cg_band band, uint64_t value)
{
    return (value & band.mask) - band.least <= band.spread;
}

// A row goes through a list of tests in order, and passes if it reaches the end. Any nesting of
// and, or and not comes to such a list, with no stack.
typedef struct cg_test {
    uint32_t column;
    bool of_set;
    bool negated;
    // A row that fails goes on so many tests later. With 0 it is out.
    uint8_t jump;
    union {
        cg_band band;
        cg_set set;
    };
} cg_test;

CG_INLINE bool cg_test_holds(const cg_test *test, uint64_t value)
{
    return test->negated !=
           (test->of_set ? cg_set_contains(test->set, value) : cg_band_contains(test->band, value));
}

CG_INLINE const uint64_t *cg_tested_column(const cg_index_view *view, uint32_t column)
{
    return column == CG_ID_COLUMN ? view->ids : view->attributes[column];
}

CG_INLINE uint64_t cg_tested_value(const cg_test *test, const cg_index_view *view, uint32_t slot)
{
    if (test->column != CG_PRESENCE_COLUMN)
        return cg_tested_column(view, test->column)[slot];
    uint64_t spaces = 0;
    for (uint32_t space = 0; test->band.mask >> space; space++)
        if (test->band.mask >> space & 1)
            spaces |= (uint64_t)cg_is_live(view->spaces[space].present, slot) << space;
    return spaces;
}

// Distinct live slots, in runs that rise. With no list, all of them.
typedef struct cg_selection {
    uint32_t *slots;
    uint32_t *count;
    // What the host knows the count not to exceed. The list has room for so many.
    uint32_t most;
} cg_selection;

// How many places a selection has; and the slot in one, which without a list need not be live.
CG_INLINE uint32_t cg_places_in(cg_selection selection, uint32_t slots)
{
    return selection.slots ? *selection.count : slots;
}

CG_INLINE uint32_t cg_slot_in(cg_selection selection, uint32_t place)
{
    return selection.slots ? selection.slots[place] : place;
}

// What one query asks of a row, beside what its whole job asks.
typedef struct cg_own_filter {
    // The tests, their sorted sets and both lists lie together, in `bytes` from `tests` on.
    const cg_test *tests;
    // Live slots. `among` is NULL for no such list.
    const uint32_t *among;
    const uint32_t *excluded;
    uint64_t bytes;
    uint32_t test_count;
    uint32_t among_count;
    uint32_t excluded_count;
} cg_own_filter;

CG_INLINE bool cg_passes_tests(const cg_own_filter *filter, const cg_index_view *view,
                               uint32_t slot)
{
    for (const cg_test *test = filter->tests; test < filter->tests + filter->test_count;) {
        const bool holds = cg_test_holds(test, cg_tested_value(test, view, slot));
        if (!holds && !test->jump)
            return false;
        test += holds ? 1 : test->jump;
    }
    return true;
}

// Which queries want each slot: a bit for each, in words that are [query / 32][slot]. A scan has a
// row at hand for many queries at once, so one load serves 32.
typedef struct cg_masks {
    // NULL if every query wants every slot.
    uint32_t *words;
    uint32_t slots;
    uint32_t queries;
} cg_masks;

CG_INLINE uint32_t *cg_mask_word(cg_masks masks, uint32_t query, uint32_t slot)
{
    return masks.words + (uint64_t)(query / 32) * masks.slots + slot;
}

CG_INLINE bool cg_is_wanted(cg_masks masks, uint32_t query, uint32_t slot)
{
    return !masks.words || *cg_mask_word(masks, query, slot) >> query % 32 & 1;
}

CG_INLINE bool cg_is_wanted_by_any(cg_masks masks, uint32_t slot)
{
    uint32_t any = 0;
    for (uint32_t query = 0; query < masks.queries; query += 32)
        any |= *cg_mask_word(masks, query, slot);
    return any != 0;
}

// Fills in the masks of the slots `within`, from each query's filter.
typedef struct cg_make_masks {
    cg_view_cell view;
    cg_selection within;
    // The lists may be in any order, and repeat a slot.
    const cg_own_filter *filters;
    // Of the queries' lists of slots.
    uint32_t longest_list;
    cg_masks masks;
} cg_make_masks;

// Lists the live slots `within` that pass every test, and that some query wants.
typedef struct cg_filter {
    cg_view_cell view;
    uint32_t slots;
    cg_selection within;
    cg_masks masks;
    cg_selection selection;
    uint32_t test_count;
    cg_test tests[CG_MAX_TESTS];
} cg_filter;

#endif
