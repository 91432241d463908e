"""What cgrt needs from PyTorch and from CuPy. It imports neither."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT32 = np.dtype(np.float32)
#: An array's address, its shape, and its strides in values; None for an array without gaps.
Layout = tuple[int, tuple[int, ...], tuple[int, ...] | None]


class Torch:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.array_type = module.Tensor
        self._float32, self._strided = module.float32, module.strided
        self._makers = functools.cache(self._maker)
        #: What an array made now would remember of the thread's settings.
        self.mode: Callable[[], bool] = module.is_inference_mode_enabled
        # The public call makes a Stream object, which takes as long as a launch.
        self.current_stream: Any = getattr(module._C, "_cuda_getCurrentRawStream", None)

    def gpu_of(self, array: Any) -> int | None:
        return array.get_device() if array.is_cuda else None

    def stream_lasts(self, gpu: int) -> bool:
        """Whether the current stream is PyTorch's own, which it never destroys."""
        stream = self.module.cuda.current_stream(gpu)
        return bool(stream.stream_id != stream.cuda_stream)

    def ready_address(self, array: Any, gpu: int) -> int:
        """The address of an array that C can read on that GPU just as it is, or else 0."""
        is_ready = (
            array.dtype is self._float32
            and array.is_cuda
            and array.get_device() == gpu
            and array.layout is self._strided
            and not array.is_nested
            and array.is_contiguous()
            and not array.is_neg()
        )
        return array.data_ptr() if is_ready else 0

    def is_dense(self, array: Any) -> bool:
        return array.layout is self._strided and not array.is_nested

    def as_float32(self, array: Any) -> Any:
        """None for an array that does not hold plain real numbers."""
        if not self.is_dense(array):
            return None
        if array.dtype is self.module.float32 and not array.is_neg():
            return array
        is_real = not (array.is_complex() or array.is_quantized)
        return array.detach().resolve_neg().float() if is_real else None

    def layout(self, array: Any) -> Layout:
        return array.data_ptr(), array.shape, None if array.is_contiguous() else array.stride()

    def packed(self, array: Any) -> Any:
        return array.detach().contiguous()

    def concatenate(self, arrays: list[Any]) -> Any:
        return self.module.cat(arrays)

    def _maker(self, is_float: bool, gpu: int) -> Any:
        """PyTorch's quickest way to a new tensor, since it has no keywords to parse."""
        kind = self._float32 if is_float else self.module.uint64
        return self.module.empty(0, dtype=kind, device=self.module.device("cuda", gpu)).new_empty

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], gpu: int) -> tuple[Any, int]:
        """A new array of float32 or uint64, and its address."""
        array = self._makers(dtype is FLOAT32, gpu)(*shape)
        return array, array.data_ptr()

    def to_host(self, array: Any) -> Any:
        host = array.detach().cpu().resolve_conj().resolve_neg()
        # NumPy has no bfloat16 or 8-bit floats.
        is_narrow = host.is_floating_point() and host.element_size() < 4
        return (host.float() if is_narrow else host).numpy()

    def coordinates(self, array: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """A sparse tensor's indices, sorted, and its values. None for a dense one."""
        if array.layout is self._strided or array.is_nested:
            return None
        entries = array.detach().cpu().to_sparse_coo()
        if entries.dense_dim():
            entries = entries.to_dense().to_sparse()
        entries = entries.coalesce()
        return entries.indices().numpy(), self.to_host(entries.values())

    def from_host(self, array: NDArray[Any], gpu: int | None) -> Any:
        tensor = self.module.from_numpy(array)
        return tensor if gpu is None else tensor.cuda(gpu)


class CuPy:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.array_type = module.ndarray

    def gpu_of(self, array: Any) -> int | None:
        return array.data.device_id  # type: ignore[no-any-return]

    def current_stream(self, gpu: int) -> int:
        return self.module.cuda.get_current_stream(gpu).ptr  # type: ignore[no-any-return]

    def mode(self) -> bool:
        return False

    def stream_lasts(self, gpu: int) -> bool:
        return False

    def ready_address(self, array: Any, gpu: int) -> int:
        memory = array.data
        is_ready = array.dtype is FLOAT32 and memory.device_id == gpu and array.flags.c_contiguous
        return memory.ptr if is_ready else 0

    def is_dense(self, array: Any) -> bool:
        return True

    def as_float32(self, array: Any) -> Any:
        if array.dtype.char == "f":
            return array
        if array.dtype.kind != "f" and not np.can_cast(array.dtype, np.float64):
            return None
        with array.device:
            return array.astype("float32")

    def layout(self, array: Any) -> Layout:
        if array.flags.c_contiguous:
            return array.data.ptr, array.shape, None
        # A stride of 0 gets the array packed.
        steps = tuple(0 if step % 4 else step // 4 for step in array.strides)
        return array.data.ptr, array.shape, steps

    def packed(self, array: Any) -> Any:
        with array.device:
            return array.copy(order="C")

    def concatenate(self, arrays: list[Any]) -> Any:
        with arrays[0].device:
            return self.module.concatenate(arrays)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any], gpu: int) -> tuple[Any, int]:
        with self.module.cuda.Device(gpu):
            array = self.module.ndarray(shape, dtype)
        return array, array.data.ptr

    def to_host(self, array: Any) -> Any:
        return array.get()

    def from_host(self, array: NDArray[Any], gpu: int | None) -> Any:
        with self.module.cuda.Device(gpu):
            return self.module.asarray(array)


Framework = Torch | CuPy


def _framework_of(kind: type) -> Framework | None:
    """The framework whose arrays have this type."""
    for name, base, framework in ("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy):
        module = sys.modules.get(name)
        if issubclass(kind, getattr(module, base, ())):
            return framework(module)
    return None


framework_of: Callable[[type], Framework | None] = functools.lru_cache(256)(_framework_of)
