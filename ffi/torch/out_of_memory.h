// Telling PyTorch that an allocation failed.
#ifndef CGRT_TORCH_OUT_OF_MEMORY_H
#define CGRT_TORCH_OUT_OF_MEMORY_H

/** Throws PyTorch's out-of-memory error through the caller. Returns if PyTorch is not loaded. */
void cg_throw_out_of_memory(const char *message);

#endif
