"""Runs a kernel on a batch of any kind of array.

A small kernel takes less time than the checks of a `Call`. So arrays that C can read just as they
are go straight to it, with a descriptor that is kept from the last call of the same shapes.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ._arrays import FLOAT32
from ._call import Call, Matrix, device_for
from ._device import Device
from ._frameworks import Framework, framework_of
from ._native import FLOAT_POINTER, FLOATS, NULL, check, ffi, handle, lib, output
from ._progress import Progress

#: The most values of a result that wait on the GPU for their copy to the host.
STAGED_VALUES = 1 << 26
#: The multiplications in one slice of a batch, which set how long Ctrl-C may have to wait.
CPU_SLICE_COST, GPU_SLICE_COST = 1 << 34, 1 << 42
FEWEST_SLICE_ROWS = 32
#: The most values of a result that a handle makes ahead of its call.
SPARE_VALUES = 1 << 18
#: Arrays that share a block on the GPU start at multiples of so many values.
_ALIGNMENT = 64
#: Options of these types cannot change, so they can name a plan.
_CONSTANTS = frozenset((bool, int, float))
_cast = ffi.cast


class Task(NamedTuple):
    """What a kernel does with each row of a batch."""

    desc: Any
    columns: int
    #: Of each result.
    widths: tuple[int, ...]
    row_cost: int
    #: Memory that `desc` points to.
    held: object = None

    def slice_rows(self, on_gpu: bool) -> int:
        """It follows from the shapes alone, so bits repeat."""
        cost = GPU_SLICE_COST if on_gpu else CPU_SLICE_COST
        rows = max(FEWEST_SLICE_ROWS, cost // max(1, self.row_cost))
        return min(rows, max(1, STAGED_VALUES // max(1, sum(self.widths)))) if on_gpu else rows


class Kernel(NamedTuple):
    """The names in one kernel's calls."""

    name: str
    batch: str
    stored: tuple[str, ...]
    #: What says how long a row of the batch is.
    length_source: str
    count_field: str
    ld_field: str


@dataclass(slots=True, eq=False)
class _Plan:
    shape: tuple[int, ...]
    desc: Any
    is_one_slice: bool
    #: Keeps what `desc` points to.
    task: Task

    def result_on(self, framework: Framework, gpu: int) -> tuple[Any, Any]:
        result, start = framework.empty(self.shape, FLOAT32, gpu)
        return result, _cast(FLOAT_POINTER, start)


def _planner(kernel: Kernel, describe: Callable[..., Task]) -> Callable[..., Any]:
    @functools.lru_cache(64, typed=True)
    def plan(on_gpu: bool, batch_shape: tuple[int, ...], *key: Any) -> _Plan | None:
        """For packed arrays. `key` is the options, and then the stored arrays' shapes."""
        options = key[: len(key) - len(kernel.stored)]
        shapes = batch_shape, *key[len(options) :]
        if not all(0 < len(shape) <= 2 and all(shape) for shape in shapes):
            return None
        batch, *stored = (Matrix(None, shape, shape[-1]) for shape in shapes)
        task = describe(*stored, *options)
        if batch.columns != task.columns or len(task.widths) > 1:
            return None
        setattr(task.desc, kernel.count_field, batch.rows)
        most = min(task.slice_rows(on_gpu), STAGED_VALUES // task.widths[0])
        return _Plan(batch.result_shape(task.widths[0]), task.desc, batch.rows <= most, task)

    return plan


class Runner:
    """A kernel's function, or its handle. Any threads may call it.

    `describe` takes the stored matrices, if a call has any, and then the call's options. `launch`
    takes the stream, the descriptor, and the address of the batch, each stored matrix and each
    result. It returns C's error.
    """

    def __init__(
        self, kernel: Kernel, describe: Callable[..., Task], launch: Callable[..., Any]
    ) -> None:
        self._kernel, self._describe, self._launch = kernel, describe, launch
        self._plan = _planner(kernel, describe)
        self._spares: dict[object, tuple[Any, Any]] = {}
        self._last_wanted: object = None

    def run(
        self, device: Device, batch: Any, stored: Sequence[Any] = (), options: Sequence[Any] = ()
    ) -> Any:
        # The GPU's case stands here, since a method's call would be 1% of a small kernel's time.
        kind, gpu = type(batch), device.gpu
        if options and not _CONSTANTS.issuperset(map(type, options)):
            pass
        elif kind is np.ndarray:
            if (result := self._from_numpy(device, batch, stored, options)) is not None:
                return result
        elif gpu is not None and (framework := framework_of(kind)):
            start, key = framework.ready_address(batch, gpu), options
            pointers = [_cast(FLOAT_POINTER, start)]
            for array in stored:
                if not (
                    start := start and type(array) is kind and framework.ready_address(array, gpu)
                ):
                    break
                pointers.append(_cast(FLOAT_POINTER, start))
                key = (*key, array.shape)
            native = framework.current_stream(gpu) if start else -1
            stream = device.lasting_streams.get(native)
            if stream and (plan := self._plan(True, batch.shape, *key)):
                # The default stream is never captured, so what was made on it earlier will do.
                wanted = None if native or stored else (plan, framework.mode())
                result, place = self._spares.pop(wanted, None) or plan.result_on(framework, gpu)
                if error := self._launch(stream, plan.desc, *pointers, place):
                    check(error)
                if wanted:
                    self._keep_spare(wanted, framework, gpu)
                return result
        with Call(device, (batch, *stored)) as call:
            return self._in_call(call, batch, stored, options)

    def _keep_spare(self, wanted: tuple[_Plan, bool], framework: Framework, gpu: int) -> None:
        """Makes the next result while the GPU works, if a handle's small calls repeat."""
        plan, repeats, self._last_wanted = wanted[0], wanted == self._last_wanted, wanted
        self._spares.clear()
        if repeats and math.prod(plan.shape) <= SPARE_VALUES:
            # No room for it is no fault of this call.
            with contextlib.suppress(MemoryError, RuntimeError):
                self._spares[wanted] = plan.result_on(framework, gpu)

    def _from_numpy(
        self, device: Device, batch: Any, stored: Sequence[Any], key: Sequence[Any]
    ) -> Any:
        buffers, on_gpu = [], device.gpu is not None
        for array in batch, *stored:
            if type(array) is not np.ndarray or array.dtype is not FLOAT32:
                return None
            if not ((flags := array.flags).c_contiguous and flags.aligned):
                return None
            buffers.append(ffi.from_buffer(FLOATS, array))
        for array in stored:
            key = (*key, array.shape)
        plan = self._plan(on_gpu, batch.shape, *key)
        if not plan or not plan.is_one_slice:
            return None
        result, stream = np.empty(plan.shape, FLOAT32), device.threads.stream
        buffers.append(ffi.from_buffer(FLOATS, result))
        if on_gpu:
            self._staged(device.pool, stream, plan.desc, buffers)
            return result
        try:
            error = self._launch(stream, plan.desc, *buffers)
        finally:
            late_error = lib.cgrt_stream_synchronize(stream)
        if error or late_error:
            check(error, late_error)
        return result

    def _staged(self, pool: Any, stream: Any, desc: Any, buffers: list[Any]) -> None:
        """Through one block on the GPU. Only the copy of the result, the last buffer, waits."""
        starts, values = [], 0
        for buffer in buffers:
            starts.append(values)
            values += len(buffer) + -len(buffer) % _ALIGNMENT
        block = _cast(FLOAT_POINTER, output(lib.cgrt_pool_alloc, pool, stream, 4 * values))
        try:
            places, result = [block + start for start in starts], buffers[-1]
            for place, buffer in zip(places, buffers[:-1], strict=False):
                check(lib.cgrt_memory_copy_async(stream, place, buffer, 4 * len(buffer)))
            check(self._launch(stream, desc, *places))
            check(lib.cgrt_memory_copy(stream, result, places[-1], 4 * len(result)))
        except BaseException:
            # Not even Ctrl-C may free an array that a copy is reading.
            lib.cgrt_error_destroy(lib.cgrt_stream_synchronize(stream))
            raise
        finally:
            check(lib.cgrt_pool_free(pool, stream, block))

    def _in_call(
        self, call: Call, given: Any, stored: Sequence[Any], options: Sequence[Any]
    ) -> Any:
        kernel, matrices = self._kernel, list(map(call.reachable, self._kernel.stored, stored))
        task = self._describe(*matrices, *options)
        batch = call.reachable(kernel.batch, given)
        batch.require_columns(kernel.batch, task.columns, kernel.length_source)
        setattr(task.desc, kernel.ld_field, batch.ld)
        pointers = [matrix.pointer for matrix in matrices]

        def launch(count: int, rows: Any, *places: Any) -> None:
            setattr(task.desc, kernel.count_field, count)
            call.run(self._launch, call.stream, task.desc, rows, *pointers, *places)

        results, places = zip(
            *(call.result(batch.result_shape(width)) for width in task.widths), strict=True
        )
        if call.joined:
            # A call that does not wait holds nobody up.
            launch(batch.rows, batch.pointer, *places)
        else:
            _in_slices(call, launch, batch, task, places)
        answers = tuple(map(call.answer, results))
        return answers if len(answers) > 1 else answers[0]


def _in_slices(
    call: Call, launch: Callable[..., None], batch: Matrix, task: Task, places: Sequence[Any]
) -> None:
    on_gpu, widths = call.device.gpu is not None, task.widths
    size = task.slice_rows(on_gpu)
    staged = [call.scratch(min(batch.rows, size) * width) for width in widths if on_gpu]
    with Progress("computing") as progress:
        # An empty batch still has its arguments checked.
        for first in range(0, batch.rows or 1, size):
            if first:
                progress.show(first, batch.rows)
            count = min(size, batch.rows - first)
            homes = [place + first * width for place, width in zip(places, widths, strict=True)]
            launch(count, batch.pointer + first * batch.ld, *(staged or homes))
            for home, block, width in zip(homes, staged, widths, strict=False):
                check(lib.cgrt_memory_copy(call.stream, home, block, 4 * count * width))


def prepare(
    kernel: Kernel,
    describe: Callable[..., Task],
    run: Callable[..., Any],
    device: str | None,
    stored: Sequence[Any],
    options: Sequence[Any] = (),
) -> tuple[Device, Runner]:
    """Makes a handle with these options. `run` is a `launch` that takes the handle first."""
    where = device_for(device, *stored)
    with Call(where, stored) as call:
        matrices = list(map(call.reachable, kernel.stored, stored))
        task = describe(*matrices, *options)
        norms = [NULL] if kernel.name == "similarity" else []
        arguments = call.stream, task.desc, *(matrix.pointer for matrix in matrices), *norms
        made = handle(kernel.name, getattr(lib, f"cgrt_{kernel.name}_create"), *arguments)
    # The handle has its own copy, so the caller's arrays may go.
    shapes = [Matrix(None, (each.rows, each.columns), each.columns) for each in matrices]
    describe = functools.partial(describe, *shapes, *options)
    return where, Runner(kernel._replace(stored=()), describe, functools.partial(run, made))
