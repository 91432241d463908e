// Threads of the process for work that no caller waits for. Each goes after a second with none.
#ifndef CG_CORE_BACKGROUND_H
#define CG_CORE_BACKGROUND_H

#include <cgrt/base.h>

// The work starts at once, so it never waits behind other work.
cgrt_error *cg_run_in_background(void (*work)(void *argument), void *argument);

#endif
