"""Finding a GPU array's memory through DLPack."""

import ctypes
from typing import Any, NamedTuple

from ._native import ffi, parser

# The start of DLManagedTensor, which DLPack's standard fixes.
parser.cdef("""typedef struct {
    char *data; int32_t device_type, device_id, ndim; uint8_t code, bits; uint16_t lanes;
    int64_t *shape, *strides; uint64_t byte_offset;
} DLTensor;""")
_TENSOR = parser.typeof("DLTensor *")
CUDA_DEVICE_TYPES = 2, 13
FLOAT32 = 2, 32, 1
LEGACY_DEFAULT_STREAM = 1

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    address: int
    shape: tuple[int, ...]
    #: In values; None for an array without gaps.
    strides: tuple[int, ...] | None
    is_float32: bool
    #: The memory lives as long as this does.
    capsule: object


def gpu_of(value: Any) -> int | None:
    if not hasattr(type(value), "__dlpack_device__"):
        return None
    try:
        kind, number = value.__dlpack_device__()
    except (TypeError, ValueError, BufferError):
        # Arrow has the method on every array, but DLPack describes only some of them.
        return None
    return int(number) if kind in CUDA_DEVICE_TYPES else None


def export(array: Any, stream: int) -> Exported:
    """The array's owner makes `stream` wait for the work that fills it."""
    capsule = array.__dlpack__(stream=stream or LEGACY_DEFAULT_STREAM)
    tensor = ffi.cast(_TENSOR, _capsule_pointer(capsule, b"dltensor"))
    return Exported(
        int(ffi.cast("uintptr_t", tensor.data)) + tensor.byte_offset,
        tuple(tensor.shape[i] for i in range(tensor.ndim)),
        tuple(tensor.strides[i] for i in range(tensor.ndim)) if tensor.strides else None,
        (tensor.code, tensor.bits, tensor.lanes) == FLOAT32,
        capsule,
    )
