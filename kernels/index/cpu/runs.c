#include "index/cpu/runs.h"

#include "core/util.h"

#include <stdlib.h>
#include <string.h>

enum { RUN_CODES = 4 * CG_RUN_WORDS };

uint32_t cg_heaviest_run(const int8_t *codes, uint64_t word_count)
{
    uint32_t heaviest = 0;
    for (uint64_t word = 0; word < word_count; word += CG_RUN_WORDS, codes += RUN_CODES) {
        uint32_t weights[4] = {0};
        for (uint64_t i = 0; i < RUN_CODES; i += 4)
            for (uint64_t byte = 0; byte < 4; byte++)
                weights[byte] += (uint32_t)abs(codes[i + byte]);
        const uint64_t heavier = cg_max(weights[0] + weights[1], weights[2] + weights[3]);
        heaviest = (uint32_t)cg_max(heaviest, heavier);
    }
    return heaviest;
}

void cg_lay_out_runs(const int8_t *codes, uint64_t word_count, void *runs)
{
    char *place = runs;
    for (uint64_t word = 0; word < word_count; word += CG_RUN_WORDS, codes += RUN_CODES) {
        int32_t sums[2] = {0};
        for (uint64_t i = 0; i < RUN_CODES; i += 4) {
            sums[0] += codes[i] + codes[i + 1];
            sums[1] += codes[i + 2] + codes[i + 3];
        }
        const uint16_t starts[2] = {(uint16_t)(-128 * sums[0]), (uint16_t)(-128 * sums[1])};
        memcpy(place, starts, sizeof starts);
        memcpy(place + sizeof starts, codes, RUN_CODES);
        place += sizeof starts + RUN_CODES;
    }
}
