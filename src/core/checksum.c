#include "core/checksum.h"

#include "core/util.h"

#include <pthread.h>

// The highest bit is x^0.
#define POLYNOMIAL 0xEDB88320U
#define PIECE_BYTES (256 * CG_KIB)
enum { SLICES = 16 };

// tables[n][byte] is the effect of a byte that n more follow.
static uint32_t tables[SLICES][256];

static void make_tables(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t value = byte;
        for (int bit = 0; bit < 8 * SLICES; bit++) {
            value = value >> 1 ^ (value & 1 ? POLYNOMIAL : 0);
            tables[bit / 8][byte] = value;
        }
    }
}

uint32_t cg_crc32(uint32_t so_far, const void *bytes, uint64_t count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_tables);
    const uint8_t *at = bytes;
    uint32_t value = ~so_far;
    for (; count >= SLICES; count -= SLICES, at += SLICES) {
        uint32_t next = 0;
#pragma GCC unroll 16
        for (unsigned i = SLICES; i-- > 0;)
            next ^= tables[SLICES - 1 - i][at[i] ^ (i < 4 ? value >> 8 * i & 0xFF : 0)];
        value = next;
    }
    for (; count; count--, at++)
        value = value >> 8 ^ tables[0][(value ^ *at) & 0xFF];
    return ~value;
}

static uint32_t multiply(uint32_t a, uint32_t b)
{
    uint32_t product = 0;
    for (; a; a <<= 1, b = b >> 1 ^ (b & 1 ? POLYNOMIAL : 0))
        product ^= a >> 31 ? b : 0;
    return product;
}

// Each byte that follows multiplies it by x^8.
uint32_t cg_crc32_share(uint32_t checksum, uint64_t following)
{
    for (uint32_t power = 1U << 23; following; following >>= 1, power = multiply(power, power))
        if (following & 1)
            checksum = multiply(checksum, power);
    return checksum;
}

typedef struct job {
    const char *bytes;
    uint64_t count;
    _Atomic uint32_t checksum;
} job;

static void add_piece(void *argument, uint64_t piece, unsigned slot)
{
    (void)slot;
    job *whole = argument;
    uint64_t start = piece * PIECE_BYTES;
    uint64_t end = cg_min(start + PIECE_BYTES, whole->count);
    atomic_fetch_xor(
        &whole->checksum,
        cg_crc32_share(cg_crc32(0, whole->bytes + start, end - start), whole->count - end));
}

uint32_t cg_crc32_in_parallel(cg_workers *workers, const void *bytes, uint64_t count)
{
    job whole = {bytes, count, 0};
    cg_workers_run(workers, cg_div_ceil(count, PIECE_BYTES), add_piece, &whole);
    return whole.checksum;
}
