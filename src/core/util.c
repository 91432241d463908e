#include "core/util.h"

#include <cgrt/base.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

const char *cgrt_version(void)
{
    return CG_TEXT(CGRT_VERSION_MAJOR) "." CG_TEXT(CGRT_VERSION_MINOR) "." CG_TEXT(
        CGRT_VERSION_PATCH);
}

cg_size_text cg_format_size(uint64_t bytes)
{
    static const char prefixes[] = " KMGTPE";
    cg_size_text size;
    if (bytes < CG_KIB) {
        snprintf(size.text, sizeof size.text, "%" PRIu64 " B", bytes);
        return size;
    }
    unsigned unit = cg_log2(bytes) / 10;
    snprintf(size.text, sizeof size.text, "%.1f %ciB",
             (double)bytes / (double)((uint64_t)1 << (10 * unit)), prefixes[unit]);
    return size;
}

uint64_t cg_monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000U + (uint64_t)now.tv_nsec;
}

void cg_fill_pattern(void *memory, uint32_t pattern, uint64_t bytes)
{
    if (cg_is_byte_pattern(pattern)) {
        memset(memory, (uint8_t)pattern, bytes);
        return;
    }
    for (uint64_t i = 0; i < bytes / sizeof pattern; i++)
        ((uint32_t *)memory)[i] = pattern;
}
