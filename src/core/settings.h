// Environment variables. An unset or empty one leaves the output as it was.
#ifndef CG_CORE_SETTINGS_H
#define CG_CORE_SETTINGS_H

#include <cgrt/base.h>

// Gives the index of the value in the NULL-terminated `names`, whatever its case.
cgrt_error *cg_setting_choice(const char *variable, const char *const *names, uint32_t *index);

cgrt_error *cg_setting_count(const char *variable, uint64_t most, uint64_t *count);

#endif
