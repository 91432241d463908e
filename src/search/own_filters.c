// The host packs a batch's filters into one piece of memory, with ids turned into slots. A search
// of one launch tests rows against them itself. For any other, they become a bit for each query and
// row, and the rows that no query wants are not read.
#include "search/own_filters.h"

#include "core/workers.h"
#include "search/filters.h"
#include "search/sets.h"

#include <stdlib.h>
#include <string.h>

// A row costs the CPU about so many times less for each query of a batch than for one alone.
enum { CPU_BATCH_GAIN = 8 };
// On the CPU, a batch's queries can each read their own rows, but need masks of all the slots. A
// job of its own costs a query as much as so many of those, and more for each row that it lists.
enum { CPU_SLOTS_PER_JOB = 65536, CPU_SLOTS_PER_LISTED = 64 };

// So many listed ids are worth waking a thread for: to sort them, or only to copy their slots.
enum { SORTED_PER_THREAD = 1 << 12, COPIED_PER_THREAD = 1 << 15 };

// A query's list of ids, whose slots are filled in once the whole batch is laid out.
typedef struct id_list {
    const uint64_t *ids;
    uint32_t count;
    uint32_t *found;
    uint32_t *slots;
    uint32_t *slot_count;
} id_list;

typedef struct packer {
    cg_pass *pass;
    uint64_t queries;
    // Each query's among list, and then each one's exclude list. They have `listed` ids in all.
    id_list *lists;
    uint64_t listed;
    // Threads take so many lists at a time.
    uint64_t piece_lists;
    char *next;
    // From an address where the host writes to that where the device will read.
    uint64_t shift;
    bool mailed;
    // What the packed filters turned out to hold.
    uint64_t all_among;
    uint32_t longest_list;
    // The tests of this query and of the one before take turns; and the latest set of each test.
    cg_test_list tests[2];
    cg_set sets[CG_MAX_TESTS];
} packer;

uint64_t cg_own_filter_bytes(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    if (!query->has_own_filters)
        return 0;
    return (pass->packs_filters ? 0 : pass->view->slots / 8) +
           query->own_listed / pass->query_count * sizeof(uint64_t) + sizeof(cg_own_filter) +
           query->filters.count * sizeof(cg_test);
}

bool cg_own_filters_divide(const cg_pass *pass)
{
    const cg_checked_query *query = pass->query;
    if (!query->has_own_filters || query->most_own_rows > pass->selection.most / CPU_BATCH_GAIN)
        return false;
    if (query->index->context->backend->shares_host_memory)
        return cg_has_keyed_part(query) ||
               pass->selection.most >
                   CPU_SLOTS_PER_JOB + CPU_SLOTS_PER_LISTED * query->most_own_rows;
    // A GPU scores tokens only for the queries that want them.
    bool has_terms = false;
    for (uint32_t i = 0; i < query->part_count; i++)
        has_terms |= cg_part_kind(query, &query->parts[i]) == CG_SPACE_SPARSE;
    return has_terms;
}

// Reads the tests of a query, which is number `place` of its batch.
static const cg_test_list *read_tests(packer *p, uint64_t first, uint64_t place)
{
    const cg_pass *pass = p->pass;
    cg_test_list *tests = &p->tests[place % 2];
    cg_own_tests(pass->query, first + place, pass->packs_filters, tests);
    if (pass->packs_filters)
        cg_add_presence_test(tests, pass->needed_spaces);
    if (!place)
        p->tests[1].count = 0;
    return tests;
}

// Whether test `i` can use the set of the query before. A short one is quicker beside its filter.
static bool repeats_set(const packer *p, const cg_test_list *tests, uint32_t i)
{
    const cg_test_list *before = &p->tests[tests == p->tests];
    const cg_query_test *test = &tests->tests[i];
    return test->list_count > CG_MAILED_FILTER_BYTES / sizeof *test->list && i < before->count &&
           !cg_lists_ids(test) && before->tests[i].column == test->column &&
           before->tests[i].list == test->list && before->tests[i].list_count == test->list_count;
}

static uint64_t room_for(packer *p, const cg_test_list *tests)
{
    uint64_t bytes = tests->count * sizeof(cg_test);
    for (uint32_t i = 0; i < tests->count; i++) {
        const uint64_t count = tests->tests[i].list_count;
        if (cg_lists_ids(&tests->tests[i])) {
            bytes += cg_round_up(count * sizeof(uint32_t), sizeof(uint64_t));
            p->listed += count;
        } else if (!repeats_set(p, tests, i)) {
            bytes += count * sizeof(uint64_t);
        }
    }
    return bytes;
}

// Keeps what has been written from `next` on, and gives its address on the device.
static void *keep(packer *p, uint64_t bytes)
{
    void *kept = cg_pointer(cg_address(p->next) + p->shift);
    p->next += cg_round_up(bytes, sizeof(uint64_t));
    return kept;
}

static cg_set pack_values(packer *p, const cg_query_test *test)
{
    const uint64_t bytes = test->list_count * sizeof *test->list;
    cg_list_keys(test, (uint64_t *)p->next);
    cg_sort_numbers((uint64_t *)p->next, test->list_count);
    return (cg_set){.cells = keep(p, bytes), .sorted = (uint32_t)test->list_count};
}

static const uint32_t *reserve_slots(packer *p, const cg_query_test *test, uint64_t place,
                                     uint32_t *count)
{
    p->lists[test->negated * p->queries + place] = (id_list){
        test->list, (uint32_t)test->list_count, .slots = (uint32_t *)p->next, .slot_count = count};
    return keep(p, test->list_count * sizeof(uint32_t));
}

static void keep_piece(void *argument, uint64_t piece, unsigned thread)
{
    (void)thread;
    const packer *p = argument;
    const id_list *end = p->lists + cg_min((piece + 1) * p->piece_lists, 2 * p->queries);
    for (const id_list *list = p->lists + piece * p->piece_lists; list < end; list++)
        if (list->count)
            *list->slot_count =
                cg_keep_slots(list->found, list->count, p->pass->packs_filters, list->slots);
}

// Lists that lie end to end are looked up as one.
static void fill_lists(packer *p)
{
    id_list *end = p->lists + 2 * p->queries;
    uint32_t *found = (uint32_t *)end;
    for (id_list *first = p->lists, *list = first; first < end; first = list) {
        uint64_t count = 0;
        for (; list < end && (list == first || (count && list->ids == first->ids + count));
             list++) {
            list->found = found + count;
            count += list->count;
        }
        if (count)
            cg_snapshot_find(p->pass->snapshot, count, first->ids, found);
        found += count;
    }
    const uint64_t pieces =
        p->listed / (p->pass->packs_filters ? SORTED_PER_THREAD : COPIED_PER_THREAD);
    p->piece_lists = pieces > 1 ? cg_div_ceil(p->queries, pieces) : 2 * p->queries;
    cg_workers_run(p->pass->query->index->context->workers,
                   cg_div_ceil(2 * p->queries, p->piece_lists), keep_piece, p);
}

static cgrt_error *pack_filter(packer *p, const cg_test_list *given, uint64_t place,
                               cg_own_filter *filter)
{
    cg_test *tests = (cg_test *)p->next;
    *filter = (cg_own_filter){.tests = keep(p, given->count * sizeof *tests)};
    for (const cg_query_test *test = given->tests; test < given->tests + given->count; test++) {
        if (cg_lists_ids(test) && test->negated) {
            filter->excluded = reserve_slots(p, test, place, &filter->excluded_count);
        } else if (cg_lists_ids(test)) {
            filter->among = reserve_slots(p, test, place, &filter->among_count);
        } else {
            cg_test *made = &tests[filter->test_count++];
            *made = cg_kernel_test(test);
            const uint32_t i = (uint32_t)(test - given->tests);
            if (cg_needs_set(test))
                made->set = p->sets[i] =
                    repeats_set(p, given, i) ? p->sets[i] : pack_values(p, test);
            if (test->id_set)
                CG_TRY(cg_prepared_use(&test->id_set->prepared, p->pass->call.stream));
        }
    }
    filter->bytes = (uint64_t)(p->next - (char *)tests);
    return NULL;
}

// Writes the filters at `host`, for the device to read at `device`.
static cgrt_error *pack_at(packer *p, uint64_t first, void *host, void *device)
{
    cg_own_filter *filters = host;
    p->next = (char *)(filters + p->queries);
    p->shift = cg_address(device) - cg_address(host);
    memset(p->lists, 0, 2 * p->queries * sizeof *p->lists);
    for (uint64_t i = 0; i < p->queries; i++)
        CG_TRY(pack_filter(p, read_tests(p, first, i), i, &filters[i]));
    if (p->listed)
        fill_lists(p);
    for (const cg_own_filter *filter = filters; filter < filters + p->queries; filter++) {
        p->all_among += filter->among ? filter->among_count : UINT32_MAX;
        p->longest_list =
            (uint32_t)cg_max(p->longest_list, cg_max(filter->among_count, filter->excluded_count));
    }
    return NULL;
}

// `host` has room for the filters' `bytes`.
static cgrt_error *deliver(packer *p, uint64_t first, void *host, uint64_t bytes,
                           const cg_own_filter **filters)
{
    cg_pass *pass = p->pass;
    void *device = pass->packs_filters && p->queries == 1 && bytes <= CG_MAILED_FILTER_BYTES
                       ? cg_mailbox_room(&pass->mailbox, bytes)
                       : NULL;
    p->mailed = device != NULL;
    if (!p->mailed)
        CG_TRY(cg_pass_take(pass, bytes, &device));
    *filters = device;
    CG_TRY(pack_at(p, first, p->mailed ? device : host, device));
    return p->mailed ? NULL : cg_pass_send(pass, device, host, (uint64_t)(p->next - (char *)host));
}

static cgrt_error *pack(packer *p, uint64_t first, const cg_own_filter **filters)
{
    uint64_t bytes = p->queries * sizeof **filters;
    for (uint64_t i = 0; i < p->queries; i++)
        bytes += room_for(p, read_tests(p, first, i));
    char *host =
        malloc(bytes + 2 * p->queries * sizeof *p->lists + (p->listed + 1) * sizeof(uint32_t));
    if (!host)
        return cg_error_no_host_memory();
    p->lists = (id_list *)(host + bytes);
    cgrt_error *error = deliver(p, first, host, bytes, filters);
    free(host);
    return error;
}

static cgrt_error *make_masks(packer *p, uint64_t first, cg_masks masks)
{
    cg_pass *pass = p->pass;
    cg_make_masks job = {.view = pass->cell, .within = pass->selection, .masks = masks};
    CG_TRY(pack(p, first, &job.filters));
    job.longest_list = p->longest_list;
    return pass->call.ops->index.make_masks(pass->call.queue, &job);
}

cgrt_error *cg_apply_own_filters(cg_pass *pass, uint64_t first, uint64_t count, cg_search *job)
{
    const cg_checked_query *query = pass->query;
    if (!pass->packs_filters && (!query->has_own_filters || !pass->view->live_count))
        return NULL;
    packer p = {.pass = pass, .queries = count};
    if (pass->packs_filters) {
        CG_TRY(pack(&p, first, &job->own_filters));
        job->filters_mailed = p.mailed;
        return NULL;
    }
    cg_test_list tests;
    tests.count = 0;
    if (count == 1) {
        cg_own_tests(query, first, false, &tests);
        return cg_narrow(pass, &tests, job->masks, UINT64_MAX, &job->selection);
    }
    void *words = NULL;
    CG_TRY(
        cg_pass_take(pass, cg_div_ceil(count, 32) * pass->view->slots * sizeof(uint32_t), &words));
    job->masks = (cg_masks){words, pass->view->slots, (uint32_t)count};
    const unsigned kept = pass->call.taken_count;
    CG_TRY(cg_scratch_release(&pass->call, kept, make_masks(&p, first, job->masks)));
    return query->has_own_choices
               ? cg_narrow(pass, &tests, job->masks, p.all_among, &job->selection)
               : NULL;
}
