#include "index/file/names.h"

#include "core/text.h"

#include <stdio.h>
#include <string.h>

// Writes each bad byte as %XX, and keeps as many whole characters as fit before the suffix.
static void escape(const char *name, const char *suffix, char escaped[CGRT_INDEX_MAX_NAME + 1])
{
    const size_t room = CGRT_INDEX_MAX_NAME - strlen(suffix);
    size_t length = 0;
    while (*name) {
        char code[sizeof "%FF"];
        snprintf(code, sizeof code, "%%%02X", (unsigned char)*name);
        size_t plain = cg_plain_character_bytes(name);
        size_t count = plain ? plain : strlen(code);
        if (length + count > room)
            break;
        memcpy(escaped + length, plain ? name : code, count);
        length += count;
        name += plain ? plain : 1;
    }
    memcpy(escaped + length, suffix, strlen(suffix) + 1);
}

static bool is_among(const char *name, char *const *names, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(name, names[i]) == 0)
            return true;
    return false;
}

void cg_repair_names(char *const *names, uint32_t count)
{
    for (uint32_t i = 0; i < count; i++) {
        if (cg_is_plain_text(names[i]))
            continue;
        char repaired[CGRT_INDEX_MAX_NAME + 1];
        escape(names[i], "", repaired);
        for (unsigned number = 2; is_among(repaired, names, count); number++) {
            char suffix[16];
            snprintf(suffix, sizeof suffix, "~%u", number);
            escape(names[i], suffix, repaired);
        }
        memcpy(names[i], repaired, strlen(repaired) + 1);
    }
}
