// A context's worker threads. They start on first use, and several jobs may share them.
#ifndef CG_CORE_WORKERS_H
#define CG_CORE_WORKERS_H

#include <cgrt/base.h>
#include <stdatomic.h>

#define CG_MAX_WORKERS 1024

typedef struct cg_workers cg_workers;

// `slot` is below the job's width, and no two items run in one slot at the same time.
typedef void (*cg_work)(void *argument, uint64_t item, unsigned slot);

// While `resting` is true, a worker with nothing to do sleeps at once instead of spinning first.
cgrt_error *cg_workers_create(unsigned width, const atomic_bool *resting, cg_workers **workers);

// Another set with the same `resting`.
cgrt_error *cg_workers_create_like(const cg_workers *model, unsigned width, cg_workers **workers);
void cg_workers_destroy(cg_workers *workers);

// How many items can run at once, counting the calling thread.
unsigned cg_workers_width(const cg_workers *workers);

// Runs items 0 to count - 1, in any order, and returns when all are done. It cannot
// fail: the caller takes part, and does everything if no thread can be started.
void cg_workers_run(cg_workers *workers, uint64_t count, cg_work work, void *argument);

#endif
