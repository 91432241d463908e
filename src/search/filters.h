// From tests to the slots that a search reads.
#ifndef CG_SEARCH_FILTERS_H
#define CG_SEARCH_FILTERS_H

#include "search/conditions.h"
#include "search/pass.h"

// Enqueues what narrows `selection` to the slots that pass the tests, and that some query wants. At
// most `most` do. The new list is in the call's scratch memory.
cgrt_error *cg_narrow(cg_pass *pass, const cg_test_list *tests, cg_masks masks, uint64_t most,
                      cg_selection *selection);

// Makes a selection of these slots. They have one word of room before them.
cgrt_error *cg_select_listed(cg_pass *pass, uint32_t *slots, uint32_t count,
                             cg_selection *selection);

// `spare` is as long as the list.
void cg_sort_slots(uint32_t *slots, uint32_t count, uint32_t *spare);
void cg_sort_numbers(uint64_t *numbers, uint64_t count);

// Copies the slots that ids were found in, less CG_NO_SLOT, and gives their number. With `sorts`
// they rise and do not repeat, and `found` is spoilt. `kept` is as long as the list.
uint32_t cg_keep_slots(uint32_t *found, uint32_t count, bool sorts, uint32_t *kept);

#endif
