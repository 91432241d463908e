// Messages for the log callback, or for standard error as CGRT_LOG allows.
#ifndef CG_CORE_LOG_H
#define CG_CORE_LOG_H

#include "core/util.h"

#include <cgrt/log.h>

CG_PRINTF(2) void cg_log(cgrt_log_level level, const char *format, ...);

// A warning that another setting asked for, so it is shown even when CGRT_LOG is unset.
CG_PRINTF(1) void cg_log_requested(const char *format, ...);

// Refuses a bad CGRT_LOG; logging itself has nobody to tell.
cgrt_error *cg_log_check_setting(void);

#endif
