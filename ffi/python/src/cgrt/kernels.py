"""The three kernels: cosine similarity, Hopfield retrieval and fusion.

Each runs on `device`. By default that is where its GPU arrays are, or else the GPU if there is one.
Each has a function, and a class that prepares the larger operand once for many calls.
"""

from collections.abc import Sequence
from typing import Any, Literal, overload

from . import _checks
from ._call import Matrix, device_for
from ._kernel_calls import Kernel, Runner, Task, prepare
from ._native import NULL, UINT64S, ffi, lib, sized
from ._types import Floats, Tensor
from .errors import ArgumentError

_SIMILARITY = Kernel("similarity", "queries", ("corpus",), "corpus", "query_count", "query_ld")
_HOPFIELD = Kernel("hopfield", "queries", ("patterns",), "patterns", "query_count", "query_ld")
_FUSION = Kernel("fusion", "inputs", ("gates", "weights"), "the sum of dims", "batch", "input_ld")


def _describe_similarity(corpus: Matrix, epsilon: float) -> Task:
    desc = sized("similarity_desc", epsilon=_checks.real("epsilon", epsilon))
    desc.corpus_count, desc.dim, desc.corpus_ld = corpus.rows, corpus.columns, corpus.ld
    return Task(desc, corpus.columns, (corpus.rows,), corpus.rows * corpus.columns)


def _compute_similarity(stream: Any, desc: Any, queries: Any, corpus: Any, scores: Any) -> Any:
    return lib.cgrt_similarity_compute(stream, desc, queries, NULL, corpus, NULL, scores)


def _run_similarity(handle: Any, stream: Any, desc: Any, queries: Any, scores: Any) -> Any:
    return lib.cgrt_similarity_run(handle, stream, desc, queries, NULL, scores)


_similarity = Runner(_SIMILARITY, _describe_similarity, _compute_similarity)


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
    return _similarity.run(device_for(device, queries, corpus), queries, (corpus,), (epsilon,))


class Similarity:
    """`similarity` with its own copy of a corpus. Any threads may call it."""

    def __init__(self, corpus: Any, *, epsilon: float = 0, device: str | None = None) -> None:
        options = (_checks.real("epsilon", epsilon),)
        self._device, self._runner = prepare(
            _SIMILARITY, _describe_similarity, _run_similarity, device, (corpus,), options
        )

    @overload
    def __call__(self, queries: Tensor) -> Tensor: ...

    @overload
    def __call__(self, queries: Any) -> Floats: ...

    def __call__(self, queries: Any) -> Any:
        return self._runner.run(self._device, queries)


def _describe_hopfield(
    patterns: Matrix, beta: float = 1, steps: int = 1, attention: bool = False
) -> Task:
    desc = sized("hopfield_desc", beta=_checks.real("beta", beta))
    desc.steps = _checks.whole("steps", steps, 1, lib.CGRT_HOPFIELD_MAX_STEPS)
    desc.pattern_count, desc.dim, desc.pattern_ld = patterns.rows, patterns.columns, patterns.ld
    widths = (desc.dim, patterns.rows) if _checks.flag("attention", attention) else (desc.dim,)
    return Task(desc, desc.dim, widths, 2 * desc.steps * patterns.rows * desc.dim)


def _compute_hopfield(
    stream: Any, desc: Any, queries: Any, patterns: Any, states: Any, weights: Any = NULL
) -> Any:
    return lib.cgrt_hopfield_compute(stream, desc, queries, patterns, states, weights, NULL)


def _run_hopfield(
    handle: Any, stream: Any, desc: Any, queries: Any, states: Any, weights: Any = NULL
) -> Any:
    return lib.cgrt_hopfield_run(handle, stream, desc, queries, states, weights, NULL)


_hopfield = Runner(_HOPFIELD, _describe_hopfield, _compute_hopfield)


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
    options = beta, steps, attention
    return _hopfield.run(device_for(device, queries, patterns), queries, (patterns,), options)


class Hopfield:
    """`hopfield` with its own copy of the patterns. Any threads may call it."""

    def __init__(self, patterns: Any, *, device: str | None = None) -> None:
        self._device, self._runner = prepare(
            _HOPFIELD, _describe_hopfield, _run_hopfield, device, (patterns,)
        )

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
        return self._runner.run(self._device, queries, (), (beta, steps, attention))


def _describe_fusion(gates: Matrix, weights: Matrix, *dims: int) -> Task:
    sizes = [_checks.whole("a dim", dim) for dim in dims]
    gates.require_columns("gates", weights.columns, "weights")
    if weights.rows != sum(sizes):
        raise ArgumentError(f"weights has {weights.rows} rows but dims add up to {sum(sizes)}")
    if gates.rows != len(sizes):
        raise ArgumentError(f"gates has {gates.rows} rows but there are {len(sizes)} dims")
    held = ffi.new(UINT64S, sizes)
    desc = sized("fusion_desc", expert_count=len(sizes), expert_dims=held)
    desc.output_dim, desc.gate_ld, desc.weight_ld = weights.columns, gates.ld, weights.ld
    return Task(desc, weights.rows, (weights.columns,), weights.rows * weights.columns, held)


_fusion = Runner(_FUSION, _describe_fusion, lib.cgrt_fusion_compute)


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
    where = device_for(device, inputs, gates, weights)
    return _fusion.run(where, inputs, (gates, weights), _checks.sequence("dims", dims))


class Fusion:
    """`fuse` with the gates folded into its own copy of the weights. Any threads may call it."""

    def __init__(
        self, gates: Any, weights: Any, dims: Sequence[int], *, device: str | None = None
    ) -> None:
        sizes = [_checks.whole("a dim", dim) for dim in _checks.sequence("dims", dims)]
        self._device, self._runner = prepare(
            _FUSION, _describe_fusion, lib.cgrt_fusion_run, device, (gates, weights), sizes
        )

    @overload
    def __call__(self, inputs: Tensor) -> Tensor: ...

    @overload
    def __call__(self, inputs: Any) -> Floats: ...

    def __call__(self, inputs: Any) -> Any:
        return self._runner.run(self._device, inputs)
