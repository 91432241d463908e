// Where each row's tokens lie among a space's vectors. A row that changes its slot can leave them
// where they are, so its old and new slots may share a run.
#ifndef CG_INDEX_TOKENS_H
#define CG_INDEX_TOKENS_H

#include "index/area.h"
#include "memory/ranges.h"

// All zeros is a space with no tokens.
typedef struct cg_tokens {
    cg_ranges ranges;
    cg_bins holes;
    // For each slot, its range or NULL.
    cg_area *runs;
    uint64_t taken;
    // The taken range where the sweep goes on, or NULL for the last.
    const cg_range *sweep;
} cg_tokens;

void cg_tokens_destroy(cg_tokens *tokens);

// Room for so many slots, of which the first `used` may be taken.
cgrt_error *cg_tokens_fit(cg_tokens *tokens, cg_ledger *ledger, uint64_t slots, uint64_t used);

// A slot that was just taken has no tokens.
void cg_tokens_clear(cg_tokens *tokens, uint32_t slot);

// Gives it `count`: in a hole that starts below `preferred_end` if one is at hand.
cgrt_error *cg_tokens_take(cg_tokens *tokens, uint32_t slot, uint64_t count,
                           uint64_t preferred_end);

// Gives it those of `old`, which may be CG_NO_SLOT. If that is undone, `old` is to be revived.
void cg_tokens_share(cg_tokens *tokens, uint32_t slot, uint32_t old);
void cg_tokens_revive(cg_tokens *tokens, uint32_t slot);

void cg_tokens_free(cg_tokens *tokens, uint32_t slot);

// Empty for CG_NO_SLOT.
cg_token_span cg_tokens_span(const cg_tokens *tokens, uint32_t slot);

// One past the last vector that is taken.
uint64_t cg_tokens_end(const cg_tokens *tokens);

// Lists up to `most` slots, from the end, whose tokens would fit a hole further down. Returns how
// many there are. Some may be dead, or CG_NO_SLOT.
uint64_t cg_tokens_list_stragglers(const cg_tokens *tokens, uint64_t most, uint32_t *slots);

// The same for the next stretch of a sweep from the end to the start, or none if it has few holes.
// Once those slots have moved away, its holes are one, which takes runs that fitted none of them.
uint64_t cg_tokens_sweep(cg_tokens *tokens, uint64_t most, uint32_t *slots);

#endif
