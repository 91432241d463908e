#include "index/tokens.h"

// Ranges count in multiples of this, so one stands for a token.
enum { UNIT = CG_ALIGNMENT, HOLES_COMPARED = 64 };

// A taken range's mark has its latest slot in the low half, and counts its other slots in the high.
#define ONE_SHARER ((uint64_t)1 << 32)

static void set_latest_slot(cg_range *run, uint32_t slot)
{
    run->mark = cg_round_down(run->mark, ONE_SHARER) + slot;
}

static cg_range **run_of(const cg_tokens *tokens, uint32_t slot)
{
    return (cg_range **)tokens->runs->start + slot;
}

void cg_tokens_destroy(cg_tokens *tokens)
{
    cg_ranges_destroy(&tokens->ranges);
    cg_area_destroy(tokens->runs);
}

cgrt_error *cg_tokens_fit(cg_tokens *tokens, cg_ledger *ledger, uint64_t slots, uint64_t used)
{
    return cg_host_array_fit(ledger, &tokens->runs, slots * sizeof(cg_range *),
                             used * sizeof(cg_range *), NULL);
}

void cg_tokens_clear(cg_tokens *tokens, uint32_t slot)
{
    *run_of(tokens, slot) = NULL;
}

uint64_t cg_tokens_end(const cg_tokens *tokens)
{
    const cg_range *last = tokens->ranges.last;
    return last ? (last->address + last->size) / UNIT : 0;
}

static cg_range *find_hole(const cg_tokens *tokens, uint64_t size, uint64_t below)
{
    cg_range *hole = cg_bins_from(&tokens->holes, size);
    for (unsigned i = 0; hole && i < HOLES_COMPARED; i++, hole = cg_bins_next(&tokens->holes, hole))
        if (hole->size >= size && hole->address / UNIT < below)
            return hole;
    return NULL;
}

cgrt_error *cg_tokens_take(cg_tokens *tokens, uint32_t slot, uint64_t count, uint64_t preferred_end)
{
    if (!count)
        return NULL;
    if (!cg_ranges_prepare(&tokens->ranges))
        return cg_error_no_host_memory();
    cg_range *run = find_hole(tokens, count * UNIT, preferred_end);
    if (!run)
        run = find_hole(tokens, count * UNIT, UINT64_MAX);
    if (!run) {
        cg_ranges_append(&tokens->ranges, &tokens->holes, cg_tokens_end(tokens) * UNIT,
                         count * UNIT, !tokens->ranges.last);
        run = tokens->ranges.last;
    }
    cg_ranges_take(&tokens->ranges, run, count * UNIT);
    run->mark = slot;
    *run_of(tokens, slot) = run;
    tokens->taken += count;
    tokens->runs->ledger->host_bytes += sizeof *run;
    return NULL;
}

void cg_tokens_share(cg_tokens *tokens, uint32_t slot, uint32_t old)
{
    cg_range *run = *run_of(tokens, slot) = old == CG_NO_SLOT ? NULL : *run_of(tokens, old);
    if (!run)
        return;
    run->mark += ONE_SHARER;
    set_latest_slot(run, slot);
}

void cg_tokens_revive(cg_tokens *tokens, uint32_t slot)
{
    if (*run_of(tokens, slot))
        set_latest_slot(*run_of(tokens, slot), slot);
}

void cg_tokens_free(cg_tokens *tokens, uint32_t slot)
{
    cg_range *run = *run_of(tokens, slot);
    if (!run)
        return;
    if (run->mark >= ONE_SHARER) {
        run->mark -= ONE_SHARER;
        if ((uint32_t)run->mark == slot)
            set_latest_slot(run, CG_NO_SLOT);
        return;
    }
    if (tokens->sweep == run)
        tokens->sweep = NULL;
    tokens->taken -= run->size / UNIT;
    tokens->runs->ledger->host_bytes -= sizeof *run;
    run = cg_ranges_put(&tokens->ranges, run, &tokens->holes, 0);
    if (run == tokens->ranges.last)
        cg_ranges_cut(&tokens->ranges, run, run->size);
}

cg_token_span cg_tokens_span(const cg_tokens *tokens, uint32_t slot)
{
    const cg_range *run = slot == CG_NO_SLOT ? NULL : *run_of(tokens, slot);
    return run ? (cg_token_span){run->address / UNIT, run->size / UNIT} : (cg_token_span){0, 0};
}

uint64_t cg_tokens_list_stragglers(const cg_tokens *tokens, uint64_t most, uint32_t *slots)
{
    uint64_t count = 0;
    // A run that starts among the first `taken` vectors is as low as it need be.
    for (const cg_range *run = tokens->ranges.last;
         run && count < most && run->address / UNIT > tokens->taken; run = run->before) {
        if (run->bins)
            continue;
        if (!find_hole(tokens, run->size, run->address / UNIT))
            break;
        slots[count++] = (uint32_t)run->mark;
    }
    return count;
}

uint64_t cg_tokens_sweep(cg_tokens *tokens, uint64_t most, uint32_t *slots)
{
    enum { HOLES_WORTH_A_MOVE = 16 };
    uint64_t count = 0;
    uint64_t holes = 0;
    uint64_t used = 0;
    const cg_range *run = tokens->sweep ? tokens->sweep : tokens->ranges.last;
    for (; run && (run->bins || count < most); run = run->before) {
        *(run->bins ? &holes : &used) += run->size;
        if (!run->bins)
            slots[count++] = (uint32_t)run->mark;
    }
    tokens->sweep = run;
    return holes > used / HOLES_WORTH_A_MOVE ? count : 0;
}
