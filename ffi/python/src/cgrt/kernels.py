"""The three kernels: cosine similarity, Hopfield retrieval and fusion.

Each runs on `device`. By default that is where its GPU arrays are, or else the GPU if there is one.
Each has a function, and a class that prepares the larger operand once for many calls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

from . import _checks
from ._arrays import FLOAT32
from ._call import Call, Matrix, device_for, ready_on_gpu
from ._native import FLOAT_POINTER, NULL, check, copier, ffi, handle, lib, sized
from ._progress import Progress
from ._types import Floats, Tensor
from .errors import ArgumentError

#: The most values of a result that wait on the GPU for their copy to the host.
STAGED_VALUES = 1 << 26
#: The multiplications in one slice of a batch, which set how long Ctrl-C may have to wait.
CPU_SLICE_COST, GPU_SLICE_COST = 1 << 34, 1 << 42
FEWEST_SLICE_ROWS = 32
#: Runs a kernel on some rows: it gets their count, their address, and one for each result.
Launch = Callable[..., None]
_new_similarity_desc = copier(sized("similarity_desc"))
_new_hopfield_desc = copier(sized("hopfield_desc"))


def _apply(call: Call, launch: Launch, inputs: Matrix, row_cost: int, *widths: int) -> list[Any]:
    """Returns a result of each width. The slices follow from the shapes alone, so bits repeat."""
    results, places = [], []
    for width in widths:
        result, place = call.result(inputs.result_shape(width))
        results.append(result)
        places.append(place)
    if call.joined:
        # A call that does not wait holds nobody up.
        launch(inputs.rows, inputs.pointer, *places)
        return results
    on_gpu = call.device.gpu is not None
    size = max(
        FEWEST_SLICE_ROWS, (GPU_SLICE_COST if on_gpu else CPU_SLICE_COST) // max(1, row_cost)
    )
    if on_gpu:
        size = min(size, max(1, STAGED_VALUES // max(1, sum(widths))))
        staged = [call.scratch(min(inputs.rows, size) * width) for width in widths]
    with Progress("computing") as progress:
        # An empty batch still has its arguments checked.
        for first in range(0, inputs.rows or 1, size):
            if first:
                progress.show(first, inputs.rows)
            count = min(size, inputs.rows - first)
            homes = [place + first * width for place, width in zip(places, widths, strict=True)]
            launch(count, inputs.pointer + first * inputs.ld, *(staged if on_gpu else homes))
            if on_gpu:
                for home, block, width in zip(homes, staged, widths, strict=True):
                    check(lib.cgrt_memory_copy(call.stream, home, block, 4 * count * width))
    return [call.answer(result) for result in results]


def _similarity_desc(corpus: Matrix, epsilon: float) -> Any:
    desc = _new_similarity_desc()
    desc.corpus_count, desc.dim, desc.corpus_ld = corpus.rows, corpus.columns, corpus.ld
    desc.epsilon = _checks.real("epsilon", epsilon)
    return desc


def _cosines(call: Call, desc: Any, queries: Any, corpus: Any, prepared: Any) -> Any:
    inputs = call.reachable("queries", queries)
    inputs.require_columns("queries", desc.dim, "corpus")
    desc.query_ld, stream = inputs.ld, call.stream

    def launch(count: int, rows: Any, scores: Any) -> None:
        desc.query_count = count
        if prepared:
            call.run(lib.cgrt_similarity_run, prepared, stream, desc, rows, NULL, scores)
        else:
            call.run(lib.cgrt_similarity_compute, stream, desc, rows, NULL, corpus, NULL, scores)

    return _apply(call, launch, inputs, desc.corpus_count * desc.dim, desc.corpus_count)[0]


@overload
def similarity(
    queries: Tensor, corpus: Any, *, epsilon: float = 0, device: str | None = None
) -> Tensor: ...


@overload
def similarity(
    queries: Any, corpus: Any, *, epsilon: float = 0, device: str | None = None
) -> Floats: ...


def similarity(queries: Any, corpus: Any, *, epsilon: float = 0, device: str | None = None) -> Any:
    """Returns the cosine of every query with every corpus row, as float32 [queries][corpus].

    A score is q.c / (|q| |c| + epsilon). A zero vector scores 0, and one with a NaN scores NaN.
    """
    with Call(device_for(device, queries, corpus), (queries, corpus)) as call:
        rows = call.reachable("corpus", corpus)
        return _cosines(call, _similarity_desc(rows, epsilon), queries, rows.pointer, None)


class Similarity:
    """`similarity` with its own copy of a corpus. Any threads may call it."""

    def __init__(self, corpus: Any, *, epsilon: float = 0, device: str | None = None) -> None:
        self._device = device_for(device, corpus)
        with Call(self._device, [corpus]) as call:
            rows = call.reachable("corpus", corpus)
            desc = _similarity_desc(rows, epsilon)
            operand = call.stream, desc, rows.pointer, NULL
            self._handle = handle("similarity", lib.cgrt_similarity_create, *operand)
        self._new_desc = copier(desc)

    @overload
    def __call__(self, queries: Tensor) -> Tensor: ...

    @overload
    def __call__(self, queries: Any) -> Floats: ...

    def __call__(self, queries: Any) -> Any:
        with Call(self._device, (queries,)) as call:
            return _cosines(call, self._new_desc(), queries, None, self._handle)


def _hopfield_desc(patterns: Matrix) -> Any:
    desc = _new_hopfield_desc()
    desc.pattern_count, desc.dim, desc.pattern_ld = patterns.rows, patterns.columns, patterns.ld
    return desc


def _recall(
    call: Call,
    desc: Any,
    queries: Any,
    options: tuple[float, int, bool],
    patterns: Any,
    prepared: Any,
) -> Any:
    inputs = call.reachable("queries", queries)
    inputs.require_columns("queries", desc.dim, "patterns")
    desc.query_ld, stream, (beta, steps, attention) = inputs.ld, call.stream, options
    desc.beta = _checks.real("beta", beta)
    desc.steps = _checks.whole("steps", steps, 1, lib.CGRT_HOPFIELD_MAX_STEPS)

    def launch(count: int, rows: Any, states: Any, weights: Any = NULL) -> None:
        desc.query_count = count
        if prepared:
            call.run(lib.cgrt_hopfield_run, prepared, stream, desc, rows, states, weights, NULL)
        else:
            call.run(lib.cgrt_hopfield_compute, stream, desc, rows, patterns, states, weights, NULL)

    cost = 2 * desc.steps * desc.pattern_count * desc.dim
    if _checks.flag("attention", attention):
        return tuple(_apply(call, launch, inputs, cost, desc.dim, desc.pattern_count))
    return _apply(call, launch, inputs, cost, desc.dim)[0]


@overload
def hopfield(
    queries: Tensor,
    patterns: Any,
    beta: float = 1,
    *,
    steps: int = 1,
    attention: Literal[False] = False,
    device: str | None = None,
) -> Tensor: ...


@overload
def hopfield(
    queries: Any,
    patterns: Any,
    beta: float = 1,
    *,
    steps: int = 1,
    attention: Literal[False] = False,
    device: str | None = None,
) -> Floats: ...


@overload
def hopfield(
    queries: Any,
    patterns: Any,
    beta: float = 1,
    *,
    steps: int = 1,
    attention: bool,
    device: str | None = None,
) -> Any: ...


def hopfield(
    queries: Any,
    patterns: Any,
    beta: float = 1,
    *,
    steps: int = 1,
    attention: bool = False,
    device: str | None = None,
) -> Any:
    """Returns softmax(beta queries patterns') patterns, applied `steps` times.

    With `attention`, it returns a pair: those states, and the last step's weights,
    [queries][patterns].
    """
    with Call(device_for(device, queries, patterns), (queries, patterns)) as call:
        rows, options = call.reachable("patterns", patterns), (beta, steps, attention)
        return _recall(call, _hopfield_desc(rows), queries, options, rows.pointer, None)


class Hopfield:
    """`hopfield` with its own copy of the patterns. Any threads may call it."""

    def __init__(self, patterns: Any, *, device: str | None = None) -> None:
        self._device = device_for(device, patterns)
        with Call(self._device, [patterns]) as call:
            rows = call.reachable("patterns", patterns)
            desc = _hopfield_desc(rows)
            operand = call.stream, desc, rows.pointer
            self._handle = handle("hopfield", lib.cgrt_hopfield_create, *operand)
        self._new_desc = copier(desc)

    @overload
    def __call__(
        self, queries: Tensor, beta: float = 1, *, steps: int = 1, attention: Literal[False] = False
    ) -> Tensor: ...

    @overload
    def __call__(
        self, queries: Any, beta: float = 1, *, steps: int = 1, attention: Literal[False] = False
    ) -> Floats: ...

    @overload
    def __call__(
        self, queries: Any, beta: float = 1, *, steps: int = 1, attention: bool
    ) -> Any: ...

    def __call__(
        self, queries: Any, beta: float = 1, *, steps: int = 1, attention: bool = False
    ) -> Any:
        with Call(self._device, (queries,)) as call:
            options = beta, steps, attention
            return _recall(call, self._new_desc(), queries, options, None, self._handle)


class _Experts:
    """A fusion's gates and weights, checked against its dims."""

    def __init__(self, call: Call, gates: Any, weights: Any, dims: Sequence[int]) -> None:
        sizes = [_checks.whole("a dim", dim) for dim in _checks.sequence("dims", dims)]
        mix, projection = call.reachable("gates", gates), call.reachable("weights", weights)
        mix.require_columns("gates", projection.columns, "weights")
        self.input_dim = sum(sizes)
        if projection.rows != self.input_dim:
            raise ArgumentError(
                f"weights has {projection.rows} rows but dims add up to {self.input_dim}"
            )
        if mix.rows != len(sizes):
            raise ArgumentError(f"gates has {mix.rows} rows but there are {len(sizes)} dims")
        self.arrays: tuple[Any, ...] = mix.pointer, projection.pointer
        self._dims = ffi.new("uint64_t[]", sizes)
        desc = sized("fusion_desc", expert_count=len(sizes), expert_dims=self._dims)
        desc.output_dim, desc.gate_ld, desc.weight_ld = projection.columns, mix.ld, projection.ld
        self.new_desc = copier(desc)

    def plan(self, shape: tuple[int, ...]) -> tuple[tuple[int, int], Any] | None:
        """The result's shape and the descriptor for packed inputs, if they are rows that fit."""
        if shape[1:] != (self.input_dim,):
            return None
        desc = self.new_desc()
        desc.batch = shape[0]
        return (shape[0], desc.output_dim), desc

    def fuse(self, call: Call, given: Any, prepared: Any) -> Any:
        inputs, desc, stream = call.reachable("inputs", given), self.new_desc(), call.stream
        inputs.require_columns("inputs", self.input_dim, "the sum of dims")
        desc.input_ld = inputs.ld

        def launch(count: int, rows: Any, fused: Any) -> None:
            desc.batch = count
            if prepared:
                call.run(lib.cgrt_fusion_run, prepared, stream, desc, rows, fused)
            else:
                call.run(lib.cgrt_fusion_compute, stream, desc, rows, *self.arrays, fused)

        return _apply(call, launch, inputs, self.input_dim * desc.output_dim, desc.output_dim)[0]


@overload
def fuse(
    inputs: Tensor, gates: Any, weights: Any, dims: Sequence[int], *, device: str | None = None
) -> Tensor: ...


@overload
def fuse(
    inputs: Any, gates: Any, weights: Any, dims: Sequence[int], *, device: str | None = None
) -> Floats: ...


def fuse(
    inputs: Any, gates: Any, weights: Any, dims: Sequence[int], *, device: str | None = None
) -> Any:
    """Fuses several embeddings of each item into one, and returns float32 [batch][out].

    `dims` are the embeddings' lengths, and `inputs` is [batch][sum of dims]. `weights`,
    [sum of dims][out], projects each embedding. A softmax of `gates`, [embeddings][out], mixes
    them.
    """
    arrays = inputs, gates, weights
    with Call(device_for(device, *arrays), arrays) as call:
        return _Experts(call, gates, weights, dims).fuse(call, inputs, None)


class Fusion:
    """`fuse` with the gates folded into its own copy of the weights. Any threads may call it."""

    def __init__(
        self, gates: Any, weights: Any, dims: Sequence[int], *, device: str | None = None
    ) -> None:
        self._device = device_for(device, gates, weights)
        with Call(self._device, (gates, weights)) as call:
            self._experts = experts = _Experts(call, gates, weights, dims)
            operand = call.stream, experts.new_desc(), *experts.arrays
            self._handle = handle("fusion", lib.cgrt_fusion_create, *operand)
        # The handle has its own copy, so the caller's arrays may go.
        experts.arrays = ()
        self._plan = functools.lru_cache(64)(experts.plan)

    @overload
    def __call__(self, inputs: Tensor) -> Tensor: ...

    @overload
    def __call__(self, inputs: Any) -> Floats: ...

    def __call__(self, inputs: Any) -> Any:
        # PyTorch needs one launch for this job, so the general way's Python would lose to it.
        experts, ready = self._experts, ready_on_gpu(self._device, inputs)
        if ready and (plan := self._plan(inputs.shape)):
            (framework, gpu, stream, rows), (shape, desc) = ready, plan
            fused, address = framework.empty(shape, FLOAT32, gpu)
            place = ffi.cast(FLOAT_POINTER, address)
            if error := lib.cgrt_fusion_run(self._handle, stream, desc, rows, place):
                check(error)
            return fused
        with Call(self._device, (inputs,)) as call:
            return experts.fuse(call, inputs, self._handle)
