// Fields of text that hold sizes and ids.
#include "cli/cli.h"

#include <errno.h>
#include <fenv.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

char *trim(char *text, const char *padding)
{
    text += strspn(text, padding);
    for (size_t length = strlen(text); length && strchr(padding, text[length - 1]);)
        text[--length] = '\0';
    return text;
}

bool parse_whole_number(const char *text, uint64_t *value)
{
    const size_t whole = strspn(text, DIGITS);
    const size_t length = strspn(text, DIGITS ".,eE+-");
    char number[128];
    // 1.000 may be one or a thousand.
    const bool is_grouped =
        *text != '0' && whole <= 3 && length == whole + 4 && !strpbrk(text, "eE");
    if (!whole || text[length] || length >= sizeof number || is_grouped)
        return false;
    errno = 0;
    *value = strtoull(text, NULL, 10);
    if (whole == length)
        return !errno;

    memcpy(number, text, length + 1);
    if (number[whole] == ',')
        number[whole] = '.';
    // A long double holds all 64 bits. Only an exact number is the same rounded up and down.
    char *end = NULL;
    fesetround(FE_UPWARD);
    const long double above = strtold(number, NULL);
    fesetround(FE_DOWNWARD);
    const long double below = strtold(number, &end);
    fesetround(FE_TONEAREST);
    *value = below < 0x1p64L ? (uint64_t)below : 0;
    return !*end && above == below && below == (long double)*value;
}
