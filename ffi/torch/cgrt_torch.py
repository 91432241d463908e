"""Makes PyTorch or CuPy take their GPU memory from a cgrt pool.

Call one of the two functions before the client's first allocation.
"""

import ctypes
import sys
from pathlib import Path
from typing import Any

LIBRARY = "libcgrt-torch.so.0"
# The Python package holds its own libraries, where the loader does not look.
_HELD = Path(__file__).parent / "cgrt/lib"
if (_HELD / LIBRARY).exists():
    ctypes.CDLL(str(_HELD / "libcgrt.so.0"))
    LIBRARY = str(_HELD / LIBRARY)


def _address(library: str, name: str) -> int:
    address = ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value
    assert address is not None
    return address


def use_in_torch(library: str = LIBRARY) -> None:
    """Makes PyTorch allocate from a cgrt pool. Call it before the first CUDA tensor is made."""
    import torch

    allocator: Any = torch.cuda.memory.CUDAPluggableAllocator(
        library, "cgrt_torch_alloc", "cgrt_torch_free"
    )
    # Without this, Tensor.record_stream does nothing and says nothing.
    allocator.allocator().set_record_stream_fn(_address(library, "cgrt_torch_record_stream"))
    allocator.allocator().set_reset_fn(_address(library, "cgrt_torch_empty_cache"))
    torch.cuda.memory.change_current_allocator(allocator)


def use_in_cupy(library: str = LIBRARY) -> None:
    """Makes CuPy allocate from a cgrt pool from now on."""
    import cupy

    hooks, streams = ctypes.CDLL(library), ctypes.c_void_p * 2
    take, free = hooks.cgrt_cupy_malloc, hooks.cgrt_cupy_free
    take.argtypes, take.restype = [streams, ctypes.c_size_t, ctypes.c_int], ctypes.c_void_p
    free.argtypes, free.restype = [streams, ctypes.c_void_p, ctypes.c_int], None
    current_stream, is_finalizing = cupy.cuda.get_current_stream, sys.is_finalizing

    class Block:
        """CuPy tells an allocator of no stream, so each block asks, and keeps its own alive."""

        address = None

        def __init__(self, size: int) -> None:
            self.device = cupy.cuda.runtime.getDevice()
            self.stream = current_stream(self.device)
            self.address = take(streams(self.stream.ptr, None), size, self.device)

        def __del__(self) -> None:
            if self.address and not is_finalizing():
                users = streams(current_stream(self.device).ptr, self.stream.ptr)
                free(users, self.address, self.device)

    def allocate(size: int) -> Any:
        block = Block(size)
        if size and not block.address:
            raise cupy.cuda.memory.OutOfMemoryError(size, -1)
        memory = cupy.cuda.UnownedMemory(block.address or 0, size, block, block.device)
        return cupy.cuda.MemoryPointer(memory, 0)

    cupy.cuda.set_allocator(allocate)
