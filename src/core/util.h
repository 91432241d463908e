// Small arithmetic and formatting helpers.
#ifndef CG_CORE_UTIL_H
#define CG_CORE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CG_KIB ((uint64_t)1 << 10)
#define CG_MIB ((uint64_t)1 << 20)
#define CG_GIB ((uint64_t)1 << 30)
#define CG_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define CG_TEXT_OF_TOKEN(token) #token
#define CG_TEXT(macro) CG_TEXT_OF_TOKEN(macro)
#define CG_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))

static inline uint64_t cg_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t cg_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t cg_div_ceil(uint64_t value, uint64_t divisor)
{
    return value / divisor + (value % divisor != 0);
}

static inline uint64_t cg_round_up(uint64_t value, uint64_t multiple)
{
    return cg_div_ceil(value, multiple) * multiple;
}

static inline uint64_t cg_round_down(uint64_t value, uint64_t multiple)
{
    return value - value % multiple;
}

static inline unsigned cg_log2(uint64_t nonzero)
{
    return 63U - (unsigned)__builtin_clzll(nonzero);
}

// One to one, and each bit of the input changes about half of the output's.
static inline uint64_t cg_mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9U;
    value = (value ^ value >> 27) * 0x94D049BB133111EBU;
    return value ^ value >> 31;
}

static inline void *cg_pointer(uint64_t address)
{
    // NOLINTNEXTLINE(performance-no-int-to-ptr): pools count in addresses
    return (void *)(uintptr_t)address;
}

static inline uint64_t cg_address(const void *pointer)
{
    return (uintptr_t)pointer;
}

static inline bool cg_fits(uint64_t offset, uint64_t bytes, uint64_t size)
{
    return offset <= size && bytes <= size - offset;
}

// Neither range may wrap around.
static inline bool cg_overlaps(const void *a, uint64_t a_bytes, const void *b, uint64_t b_bytes)
{
    return a_bytes && b_bytes && cg_address(a) < cg_address(b) + b_bytes &&
           cg_address(b) < cg_address(a) + a_bytes;
}

typedef struct cg_size_text {
    char text[24];
} cg_size_text;

cg_size_text cg_format_size(uint64_t bytes);

// "3.0 GiB"; valid until the end of the enclosing expression.
#define CG_SIZE(bytes) (cg_format_size(bytes).text)

uint64_t cg_monotonic_ns(void);

// In a loop that spins, this leaves the core to its other thread.
static inline void cg_spin_pause(void)
{
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static inline bool cg_is_byte_pattern(uint32_t pattern)
{
    return pattern == (pattern & 0xFFU) * 0x01010101U;
}

// Unless it is a byte pattern, the memory is whole, aligned 32-bit words.
void cg_fill_pattern(void *memory, uint32_t pattern, uint64_t bytes);

#endif
