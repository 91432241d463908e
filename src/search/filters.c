#include "search/filters.h"

#include "search/sets.h"

#include <stdlib.h>
#include <string.h>

enum {
    // A thread of the CPU tests about so many slots in the time that one id takes to look up.
    SLOTS_PER_LOOKUP = 16,
    // A GPU makes a set and tests a million slots in the time of so many.
    MOST_LOOKUPS_FOR_GPU = 1024,
    DIGIT_BITS = 8,
    MOST_INSERTED = 32,
};

static void sort_by_insertion(uint32_t *slots, uint32_t count)
{
    for (uint32_t i = 1; i < count; i++) {
        const uint32_t slot = slots[i];
        uint32_t place = i;
        for (; place && slots[place - 1] > slot; place--)
            slots[place] = slots[place - 1];
        slots[place] = slot;
    }
}

// By radix, since qsort would take longer than the search that the list is for. Gives whichever of
// the two arrays holds the result.
static const uint32_t *sort_in_either(uint32_t *slots, uint32_t count, uint32_t *spare)
{
    if (count <= MOST_INSERTED) {
        sort_by_insertion(slots, count);
        return slots;
    }
    bool rising = true;
    uint32_t varying = 0;
    for (uint32_t i = 1; i < count; i++) {
        rising &= slots[i - 1] <= slots[i];
        varying |= slots[i - 1] ^ slots[i];
    }
    for (unsigned shift = 0; !rising && shift < 32 && varying >> shift; shift += DIGIT_BITS) {
        uint32_t starts[(1 << DIGIT_BITS) + 1] = {0};
        for (uint32_t i = 0; i < count; i++)
            starts[(uint8_t)(slots[i] >> shift) + 1]++;
        for (size_t digit = 1; digit < CG_COUNT(starts); digit++)
            starts[digit] += starts[digit - 1];
        for (uint32_t i = 0; i < count; i++)
            spare[starts[(uint8_t)(slots[i] >> shift)]++] = slots[i];
        uint32_t *sorted = spare;
        spare = slots;
        slots = sorted;
    }
    return slots;
}

void cg_sort_slots(uint32_t *slots, uint32_t count, uint32_t *spare)
{
    memmove(slots, sort_in_either(slots, count, spare), count * sizeof *slots);
}

static int by_size(const void *a, const void *b)
{
    const uint64_t *first = a;
    const uint64_t *second = b;
    return (*first > *second) - (*first < *second);
}

void cg_sort_numbers(uint64_t *numbers, uint64_t count)
{
    uint64_t rising = 1;
    while (rising < count && numbers[rising - 1] <= numbers[rising])
        rising++;
    if (rising < count)
        qsort(numbers, count, sizeof *numbers, by_size);
}

uint32_t cg_keep_slots(uint32_t *found, uint32_t count, bool sorts, uint32_t *kept)
{
    const uint32_t *slots = sorts ? sort_in_either(found, count, kept) : found;
    uint32_t length = 0;
    for (uint32_t i = 0, last = CG_NO_SLOT; i < count; i++) {
        const uint32_t slot = kept[length] = slots[i];
        length += slot != CG_NO_SLOT && slot != last;
        last = slot;
    }
    return length;
}

cgrt_error *cg_select_listed(cg_pass *pass, uint32_t *slots, uint32_t count,
                             cg_selection *selection)
{
    const uint64_t bytes = ((uint64_t)count + 1) * sizeof *slots;
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, bytes + sizeof *slots, &memory));
    *selection = (cg_selection){(uint32_t *)memory + 1, memory, (uint32_t)cg_max(count, 1)};
    slots[-1] = count;
    return cg_pass_send(pass, memory, slots - 1, bytes);
}

// A list of the only ids to search, if looking them up costs less than testing every slot.
static const cg_query_test *short_list_in(const cg_pass *pass, const cg_test_list *tests)
{
    const cgrt_context *context = pass->call.stream->context;
    const uint64_t longest =
        context->backend->shares_host_memory
            ? pass->view->slots / SLOTS_PER_LOOKUP / cg_workers_width(context->workers)
            : MOST_LOOKUPS_FOR_GPU;
    for (const cg_query_test *test = tests->tests; test < tests->tests + tests->count; test++)
        if (cg_lists_ids(test) && !test->negated && test->list_count <= longest)
            return test;
    return NULL;
}

static cgrt_error *look_up(cg_pass *pass, const cg_query_test *test, cg_selection *selection)
{
    uint32_t *words = malloc((2 * test->list_count + 1) * sizeof *words);
    if (!words)
        return cg_error_no_host_memory();
    uint32_t *slots = words + 1;
    uint32_t *found = slots + test->list_count;
    cg_snapshot_find(pass->snapshot, test->list_count, test->list, found);
    const uint32_t count = cg_keep_slots(found, (uint32_t)test->list_count, true, slots);
    cgrt_error *error = cg_select_listed(pass, slots, count, selection);
    free(words);
    return error;
}

static bool needs_keys(const cg_query_test *test)
{
    return cg_needs_set(test) && test->type != CGRT_ATTRIBUTE_UINT64;
}

// Gives the job all the tests but one. `keys` has room for the lists that are not keys as they
// stand. The sets last until the call's scratch is released.
static cgrt_error *add_tests_with(cg_pass *pass, const cg_test_list *tests,
                                  const cg_query_test *left_out, uint64_t *keys, cg_filter *job)
{
    cg_kernel_call *call = &pass->call;
    const cg_query_test *given[CG_MAX_TESTS];
    const uint64_t *lists[CG_MAX_TESTS];
    uint64_t cells_at[CG_MAX_TESTS];
    uint64_t bytes = 0;
    uint32_t count = 0;
    for (const cg_query_test *test = tests->tests; test < tests->tests + tests->count; test++) {
        if (test == left_out)
            continue;
        cg_test *made = &job->tests[count];
        *made = cg_kernel_test(test);
        lists[count] = needs_keys(test) ? keys : test->list;
        if (needs_keys(test)) {
            cg_list_keys(test, keys);
            keys += test->list_count;
        }
        if (cg_needs_set(test))
            made->set = cg_brief_set_for(call->stream->context, lists[count], test->list_count);
        cells_at[count] = cg_place(&bytes, cg_needs_set(test) ? cg_set_bytes(made->set) : 0);
        given[count++] = test;
    }
    job->test_count = count;
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, bytes, &memory));
    for (uint32_t i = 0; i < count; i++) {
        if (given[i]->id_set)
            CG_TRY(cg_prepared_use(&given[i]->id_set->prepared, call->stream));
        if (!cg_needs_set(given[i]))
            continue;
        job->tests[i].set.cells = cg_pointer(cg_address(memory) + cells_at[i]);
        CG_TRY(cg_set_fill(call, job->tests[i].set, lists[i], given[i]->list_count));
    }
    return NULL;
}

static cgrt_error *add_tests(cg_pass *pass, const cg_test_list *tests,
                             const cg_query_test *left_out, cg_filter *job)
{
    uint64_t count = 1;
    for (uint32_t i = 0; i < tests->count; i++)
        count += needs_keys(&tests->tests[i]) ? tests->tests[i].list_count : 0;
    uint64_t *keys = malloc(count * sizeof *keys);
    cgrt_error *error =
        keys ? add_tests_with(pass, tests, left_out, keys, job) : cg_error_no_host_memory();
    free(keys);
    return error;
}

cgrt_error *cg_narrow(cg_pass *pass, const cg_test_list *tests, cg_masks masks, uint64_t most,
                      cg_selection *selection)
{
    if (!pass->view->live_count)
        return NULL;
    const cg_query_test *listed = selection->slots ? NULL : short_list_in(pass, tests);
    if (listed)
        CG_TRY(look_up(pass, listed, selection));
    if (tests->count == (listed != NULL) && !masks.words)
        return NULL;
    cg_filter job = {
        .view = pass->cell, .slots = pass->view->slots, .within = *selection, .masks = masks};
    selection->most = (uint32_t)cg_max(cg_min(most, selection->most), 1);
    void *memory = NULL;
    CG_TRY(cg_pass_take(pass, CG_ALIGNMENT + selection->most * sizeof(uint32_t), &memory));
    selection->count = memory;
    selection->slots = selection->count + CG_ALIGNMENT / sizeof(uint32_t);
    job.selection = *selection;
    cg_kernel_call *call = &pass->call;
    const unsigned kept = call->taken_count;
    CG_TRY(add_tests(pass, tests, listed, &job));
    return cg_scratch_release(call, kept, call->ops->index.filter(call->queue, &job));
}
