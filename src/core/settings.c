#include "core/settings.h"

#include "core/error.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

cgrt_error *cg_setting_choice(const char *variable, const char *const *names, uint32_t *index)
{
    const char *value = getenv(variable);
    if (!value || !*value)
        return NULL;
    char valid[128] = "";
    for (uint32_t i = 0; names[i]; i++) {
        if (strcasecmp(value, names[i]) == 0) {
            *index = i;
            return NULL;
        }
        size_t used = strlen(valid);
        const char *separator = names[i + 1] ? ", " : " or ";
        snprintf(valid + used, sizeof valid - used, "%s%s", i ? separator : "", names[i]);
    }
    return cg_invalid("%s is \"%.64s\"; use %s", variable, value, valid);
}

cgrt_error *cg_setting_count(const char *variable, uint64_t most, uint64_t *count)
{
    const char *value = getenv(variable);
    if (!value || !*value)
        return NULL;
    char *end = NULL;
    uint64_t number = strtoull(value, &end, 10);
    if (!isdigit((unsigned char)*value) || *end || number < 1 || number > most)
        return cg_invalid("%s is \"%.64s\"; use a whole number from 1 to %" PRIu64, variable, value,
                          most);
    *count = number;
    return NULL;
}
