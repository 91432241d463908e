"""One call into the library: its stream, its arrays, and results of the kind that went in."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from . import _arrays, _dlpack
from ._arrays import FLOAT32, VECTORS
from ._device import Device, get_device
from ._frameworks import Framework, Layout, framework_of
from ._native import (
    ADDRESS,
    CHARS,
    FLOAT_POINTER,
    FLOATS,
    NULL,
    UINT64_POINTER,
    UINT64S,
    check,
    ffi,
    handle,
    lib,
    output,
    uint64s,
)
from .errors import ArgumentError, ArgumentTypeError, OutOfMemoryError

#: No real stride is this long. CuPy's DLPack gives such a one for a negative stride.
_ABSURD_STRIDE = 2**60


class Matrix:
    """Rows of float32 that C can read."""

    __slots__ = "columns", "flat", "host", "ld", "pointer", "rows"

    def __init__(self, pointer: Any, shape: tuple[int, ...], ld: int, host: Any = None) -> None:
        self.pointer = pointer
        #: It was given as one vector.
        self.flat = len(shape) == 1
        self.rows, self.columns = 1 if self.flat else shape[0], shape[-1]
        #: Values from one row to the next.
        self.ld = ld
        #: The NumPy array at `pointer`, or None on a GPU.
        self.host = host

    def require_columns(self, name: str, columns: int, other: str) -> None:
        if self.columns != columns:
            raise ArgumentError(f"{name} has {self.columns} columns but {other} has {columns}")

    def result_shape(self, columns: int) -> tuple[int, ...]:
        return (columns,) if self.flat else (self.rows, columns)


def _require_rows(name: str, shape: tuple[int, ...]) -> None:
    if not 0 < len(shape) <= 2:
        raise ArgumentError(f"{name} has {len(shape)} dimensions; use one vector, or rows of them")


def _matrix_at(name: str, layout: Layout, host: Any = None) -> Matrix | None:
    """None if the values of a row have gaps between them, or rows overlap or run backwards."""
    address, shape, strides = layout
    _require_rows(name, shape)
    ld = columns = shape[-1]
    if strides and all(shape):
        if len(shape) == 2 and shape[0] > 1:
            ld = strides[0]
        if not columns <= ld < _ABSURD_STRIDE or (columns > 1 and strides[-1] != 1):
            return None
    return Matrix(ffi.cast(FLOAT_POINTER, address), shape, ld, host)


def _place_of(value: Any) -> tuple[Framework | None, int | None]:
    if framework := framework_of(type(value)):
        return framework, framework.gpu_of(value)
    return None, _dlpack.gpu_of(value)


def leading_array(values: Iterable[Any]) -> tuple[Framework | None, int | None]:
    """The framework and GPU of the first array on a GPU, or else of the first PyTorch one."""
    first = None
    for value in values:
        if type(value) is np.ndarray:
            continue
        if framework := framework_of(type(value)):
            gpu = framework.gpu_of(value)
        else:
            # Token vectors come as a list of arrays.
            is_list = isinstance(value, (list, tuple)) and value
            framework, gpu = _place_of(value[0] if is_list else value)
        if gpu is not None:
            return framework, gpu
        first = first or framework
    return first, None


def device_for(device: object, *arrays: Any) -> Device:
    """The device that is named, or else that of the first GPU array, or else the default."""
    gpu = leading_array(arrays)[1] if device is None else None
    return get_device(device if gpu is None else f"cuda:{gpu}")


def ready_on_gpu(device: Device, array: Any) -> tuple[Framework, int, Any, Any] | None:
    """The framework, GPU, stream and pointer of an array that needs no Call, or else None.

    That is an array of PyTorch or CuPy that C can read as it is, on a stream seen before.
    """
    framework, gpu = framework_of(type(array)), device.gpu
    if not framework or gpu is None or not (address := framework.ready_address(array, gpu)):
        return None
    stream = device.lasting_streams.get(framework.current_stream(gpu))
    return None if stream is None else (framework, gpu, stream, ffi.cast(FLOAT_POINTER, address))


class Call:
    """With PyTorch or CuPy arrays on the device, the call joins their current stream and does not
    wait. Otherwise it runs on the thread's stream, and is done when the with block ends."""

    __slots__ = (
        "_alive",
        "_blocks",
        "_borrowed",
        "_framework",
        "_gpu",
        "device",
        "joined",
        "stream",
        "waits",
    )

    def __init__(self, device: Device, arrays: Iterable[Any] = ()) -> None:
        self.device = device
        self.stream: Any
        self._alive: list[object] = []
        self._blocks: tuple[Any, ...] = ()
        self._framework, self._gpu = framework, gpu = leading_array(arrays)
        #: The framework whose stream the call has joined, if any.
        self.joined: Framework | None = None
        self.waits, self._borrowed = True, False
        if framework is None or gpu is None or device.gpu is None:
            self.stream = device.threads.stream
            return
        if gpu != device.gpu:
            raise self._other_gpu("an array", gpu)
        self.joined, self.waits, native = framework, False, framework.current_stream(gpu)
        self.stream = device.lasting_streams.get(native)
        if self.stream is None:
            address = ffi.cast(ADDRESS, native)
            self.stream = handle("stream", lib.cgrt_stream_borrow, device.context, address)
            if native and not framework.stream_lasts(gpu):
                self._borrowed = True
            else:
                device.lasting_streams[native] = self.stream

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, kind: object, problem: object, traceback: object) -> None:
        for block in self._blocks:
            check(lib.cgrt_pool_free(self.device.pool, self.stream, block))
        if self._borrowed:
            ffi.release(self.stream)

    def _other_gpu(self, name: str, gpu: int) -> ArgumentError:
        return ArgumentError(f"{name} is on cuda:{gpu}, but the call is on {self.device.name}")

    def run(self, function: Any, *arguments: Any) -> None:
        """Calls a function that queues work. Not even Ctrl-C may free an array that it uses."""
        waits, wait, stream = self.waits, lib.cgrt_stream_synchronize, self.stream
        try:
            error = function(*arguments)
        finally:
            late_error = wait(stream) if waits else NULL
        if error or late_error:
            check(error, late_error)

    def hold(self, value: Any) -> Any:
        self._alive.append(value)
        return value

    def uint64s(self, packed: Any) -> Any:
        """A pointer into an array, good until the call ends. It is not NULL, even if empty."""
        return self.hold(uint64s(packed))

    def text(self, encoded: bytes) -> Any:
        return self.hold(ffi.new(CHARS, encoded))

    def _is_joined(self, framework: Framework | None) -> bool:
        return framework is not None and type(framework) is type(self.joined)

    def _exported(self, name: str, value: Any) -> Matrix | None:
        """Through DLPack, the array's owner orders the call's stream after its own."""
        self.waits = True
        native = int(ffi.cast("uintptr_t", lib.cgrt_stream_get_native(self.stream)))
        view = self.hold(_dlpack.export(value, native))
        return _matrix_at(name, view[:3]) if view.is_float32 else None

    def _gpu_matrix(self, name: str, value: Any, framework: Framework | None) -> Matrix | None:
        if framework is None:
            return self._exported(name, value)
        floats = framework.as_float32(value)
        if floats is None:
            raise ArgumentTypeError(
                f"{name} holds {value.dtype}; use a dense array of real numbers"
            )
        if not self._is_joined(framework):
            return self._exported(name, framework.packed(floats))
        self._alive.append(floats)
        layout = framework.layout(floats)
        if not layout[0] and all(layout[1]):
            raise ArgumentTypeError(f"{name} has no memory of its own; use a plain array")
        return _matrix_at(name, layout) or _matrix_at(
            name, framework.layout(self.hold(framework.packed(floats)))
        )

    def _host_matrix(self, name: str, value: Any, columns: int | None) -> Matrix:
        self.waits = True
        host = value
        if type(value) is not np.ndarray or value.dtype is not FLOAT32:
            host = _arrays.read(name, value, VECTORS, columns)
        if columns and host.shape in ((0,), (0, 0)):
            # An empty list or table cannot say how long its rows are.
            host = host.reshape(0, columns)
        _require_rows(name, host.shape)
        flags = host.flags
        if not flags.aligned:
            host = np.array(host, order="C")
        elif not flags.c_contiguous:
            strides = tuple(step // 4 for step in host.strides)
            if found := _matrix_at(name, (host.ctypes.data, host.shape, strides), host):
                self._alive.append(host)
                return found
            host = np.array(host, order="C")
        return Matrix(self.hold(ffi.from_buffer(FLOATS, host)), host.shape, host.shape[-1], host)

    def ready_pointer(self, value: Any) -> Any:
        """A pointer to an array of any shape that the call can read just as it is, or else None."""
        if type(value) is np.ndarray:
            if value.dtype is not FLOAT32 or not value.flags.carray:
                return None
            self.waits = True
            self._alive.append(pointer := ffi.from_buffer(FLOATS, value))
            return pointer
        joined = self.joined
        if joined and type(value) is joined.array_type and self._gpu is not None:
            return ffi.cast(FLOAT_POINTER, joined.ready_address(value, self._gpu)) or None
        return None

    def matrix(self, name: str, value: Any, columns: int | None = None) -> Matrix:
        """The values where they are, if that is possible. `columns` is only a hint."""
        if type(value) is not np.ndarray and self.device.gpu is not None:
            if (pointer := self.ready_pointer(value)) and 0 < len(shape := value.shape) <= 2:
                return Matrix(pointer, shape, shape[-1])
            framework, gpu = _place_of(value)
            if gpu is not None:
                if gpu != self.device.gpu:
                    raise self._other_gpu(name, gpu)
                try:
                    if found := self._gpu_matrix(name, value, framework):
                        return found
                except BufferError as problem:
                    raise ArgumentError(f"{name} cannot be read as an array: {problem}") from None
        return self._host_matrix(name, value, columns)

    def end_to_end(self, name: str, parts: Sequence[Any], dim: int) -> tuple[Matrix, Any]:
        """Matrices of `dim` columns as one, and the offsets at which they start and end."""
        on_device = bool(parts) and all(
            self._is_joined(framework) and gpu == self.device.gpu
            for framework, gpu in map(_place_of, parts)
        )
        arrays = []
        for i, part in enumerate(parts):
            if part is None:
                raise ArgumentError(f"{name}[{i}] is missing; use [] for a row with no tokens")
            array = part if on_device else _arrays.read(f"{name}[{i}]", part, VECTORS, dim)
            shape = tuple(array.shape)
            if shape != (0,) and (len(shape) != 2 or shape[1] != dim):
                raise ArgumentError(f"{name}[{i}] has the shape {shape}; use [tokens][{dim}]")
            arrays.append(array.reshape(shape[0], dim))
        if len(arrays) < 2:
            whole = arrays[0] if arrays else np.empty((0, dim), FLOAT32)
        else:
            whole = (self.joined if self.joined and on_device else np).concatenate(arrays)
        return self.matrix(name, self.hold(whole)), _arrays.offsets_of(arrays)

    def result(self, shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT32) -> tuple[Any, Any]:
        """An empty array of float32 or uint64 for C to fill, and a pointer to it."""
        is_float = dtype is FLOAT32
        if self.joined and self._gpu is not None:
            array, address = self.joined.empty(shape, dtype, self._gpu)
            return array, ffi.cast(FLOAT_POINTER if is_float else UINT64_POINTER, address)
        try:
            array = np.empty(shape, dtype)
        except (MemoryError, ValueError):
            raise OutOfMemoryError(
                f"a result of the shape {shape} does not fit in memory; ask for less at once"
            ) from None
        return array, ffi.from_buffer(FLOATS if is_float else UINT64S, array)

    def answer(self, array: Any) -> Any:
        if self._framework and type(array) is np.ndarray:
            return self._framework.from_host(array, self._gpu)
        return array

    def scratch(self, values: int) -> Any:
        block = output(lib.cgrt_pool_alloc, self.device.pool, self.stream, 4 * values)
        self._blocks += (block,)
        return ffi.cast(FLOAT_POINTER, block)

    def reachable(self, name: str, value: Any) -> Matrix:
        """As `matrix`, but for a kernel, which on a GPU cannot read the host's memory."""
        found = self.matrix(name, value)
        if found.host is None or self.device.gpu is None or not found.host.size:
            return found
        packed = np.ascontiguousarray(found.host)
        copy = self.scratch(packed.size)
        check(lib.cgrt_memory_copy(self.stream, copy, ffi.from_buffer(packed), packed.nbytes))
        return Matrix(copy, packed.shape, found.columns)
