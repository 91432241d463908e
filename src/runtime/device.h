// Choosing a GPU.
#ifndef CG_RUNTIME_DEVICE_H
#define CG_RUNTIME_DEVICE_H

#include <cgrt/base.h>

// Checks the wanted GPU, or with CGRT_DEVICE_AUTO finds the first that is new enough.
cgrt_error *cg_device_choose(int32_t wanted, int32_t *ordinal);

#endif
