#include "index/sample.h"

// One slot from each of equal stretches, at a scrambled place so that periodic data fools nothing.
uint64_t cg_draw_sample(const cg_space *space, const cg_slot_source *source, uint64_t most,
                        uint32_t *sample)
{
    enum { MOST_TRIES = 64 };
    const uint64_t count = source->items;
    uint64_t stretches = cg_min(count, most);
    uint64_t drawn = 0;
    for (uint64_t i = 0; i < stretches; i++) {
        uint64_t start = count * i / stretches;
        uint64_t length = count * (i + 1) / stretches - start;
        uint64_t scrambled = (i + 1) * (i + 1) * 0x9E3779B97F4A7C15U >> 33;
        sample[drawn] = CG_NO_SLOT;
        for (uint64_t t = 0; t < cg_min(length, MOST_TRIES) && sample[drawn] == CG_NO_SLOT; t++)
            sample[drawn] = cg_slot_from(space, source, start + (scrambled + t) % length);
        drawn += sample[drawn] != CG_NO_SLOT;
    }
    return drawn;
}

void cg_shuffle_sample(uint64_t count, uint32_t *sample)
{
    for (uint64_t i = 1; i < count; i++) {
        uint64_t other = cg_mix(i) % (i + 1);
        uint32_t slot = sample[i];
        sample[i] = sample[other];
        sample[other] = slot;
    }
}
