// Telling plain text, which is UTF-8 without control characters, from other bytes. It needs no
// locale, and nothing else of the library.
#ifndef CG_CORE_TEXT_H
#define CG_CORE_TEXT_H

#include <stdbool.h>
#include <stdint.h>

// The length of the UTF-8 character that `text` starts with, or 0 if it is malformed.
static inline unsigned cg_decode_character(const char *text, uint32_t *character)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    *character = *bytes;
    if (*bytes < 0x80)
        return 1;
    if (*bytes < 0xC0 || *bytes >= 0xF8)
        return 0;
    unsigned length = 2U + (*bytes >= 0xE0) + (*bytes >= 0xF0);
    *character &= 0x7FU >> length;
    for (unsigned i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80)
            return 0;
        *character = *character << 6 | (bytes[i] & 0x3FU);
    }
    bool is_surrogate = *character >= 0xD800 && *character <= 0xDFFF;
    return *character < least[length] || *character > 0x10FFFF || is_surrogate ? 0 : length;
}

// The same, but also 0 for a control character, and so at the end of the text.
static inline unsigned cg_plain_character_bytes(const char *text)
{
    uint32_t character = 0;
    unsigned length = cg_decode_character(text, &character);
    return character < ' ' || (character >= 0x7F && character < 0xA0) ? 0 : length;
}

static inline bool cg_is_plain_text(const char *text)
{
    while (cg_plain_character_bytes(text))
        text += cg_plain_character_bytes(text);
    return !*text;
}

#endif
