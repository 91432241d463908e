"""The vectors of a write or a query, in one space."""

import math
import numbers
from typing import Any

import numpy as np

from . import _arrays, _sparse
from ._arrays import VECTORS
from ._call import Call, Matrix
from ._frameworks import framework_of
from ._native import FLOATS, UINT32S, ffi
from ._schema import Space
from .errors import ArgumentError, wrong_type

_FEW_LINES = 128


def _opened(name: str, value: Any) -> Any:
    """As _arrays.opened, but an array on a GPU stays there."""
    return value if framework_of(type(value)) else _arrays.opened(name, value, VECTORS)


def _is_one_matrix(name: str, content: Any) -> bool:
    """Whether its numbers lie two levels down, and not three as in a list of matrices."""
    for levels in range(3):
        if not isinstance(content, list | tuple):
            return content is not None and levels + getattr(content, "ndim", 0) == 2
        if not content:
            return False
        content = _opened(name, content[0])
    return False


def with_gaps_filled(call: Call, label: str, dim: int, value: Any, struct: Any) -> Any:
    """For an optional space: tells a cgrt_space_rows which rows are None, and gives those zeros."""
    content = _opened(label, value)
    if not isinstance(content, list | tuple):
        return value
    present = [row is not None for row in content]
    # In one flat vector, a None is a missing number.
    if all(present) or any(isinstance(row, numbers.Number) for row in content):
        return content
    struct.present = call.hold(ffi.new("_Bool[]", present))
    zeros = np.zeros(dim, np.float32)
    return [zeros if row is None else row for row in content]


def has_nan(scores: Any) -> bool:
    """Whether any line of results starts with a NaN, as those of a query that is not finite do."""
    if scores.ndim == 1:
        return not scores.size or math.isnan(scores.item(0))
    if not scores.size or len(scores) > _FEW_LINES:
        return not scores.size or bool(np.isnan(scores[:, 0]).any())
    # NumPy would let go of the GIL, and among many threads it takes long to get it back.
    return math.isnan(sum(map(abs, scores[:, 0].tolist())))


def require_finite(values: Any, offsets: Any = None) -> None:
    """Refuses queries in a NumPy array, whose rows are tokens or terms if there are `offsets`."""
    is_finite = np.isfinite(values)
    if not is_finite.all():
        row = int(is_finite.argmin()) // values.shape[-1]
        if offsets is not None:
            row = int(offsets.searchsorted(row, "right")) - 1
        raise ArgumentError(f"query {row} holds a NaN or an infinity")


def _tokens(call: Call, label: str, content: Any, flat: bool, dim: int) -> tuple[Matrix, Any]:
    """All the tokens as one matrix, and the offsets at which rows start and end."""
    framework = framework_of(type(content))
    is_dense = framework.is_dense(content) if framework else type(content) is np.ndarray
    if is_dense and content.ndim == 3 - flat and content.shape[-1] == dim:
        rows, tokens = 1 if flat else content.shape[0], content.shape[-2]
        whole = content if flat else content.reshape(rows * tokens, dim)
        return call.matrix(label, call.hold(whole)), _arrays.even_offsets(rows, tokens)
    return call.end_to_end(label, [content] if flat else list(content), dim)


class Vectors:
    """Reads them, and points a cgrt_space_rows or a cgrt_space_queries at them."""

    __slots__ = "flat", "host", "offsets", "rows"

    def __init__(self, call: Call, label: str, space: Space, value: Any, struct: Any) -> None:
        #: The values if they are in a NumPy array, and where each row's tokens or terms start.
        self.host: Any
        self.offsets: Any = None
        self.rows: int
        #: One row was given, not a list of them.
        self.flat: bool
        if space.sparse:
            self._read_sparse(call, _sparse.read(label, value, space.dim), struct)
            return
        if space.tokens:
            content = _opened(label, value)
            if not isinstance(content, list | tuple) and not getattr(content, "ndim", 0):
                raise wrong_type(label, value, "a list of [tokens][dim]")
            self.flat = _is_one_matrix(label, content)
            values, self.offsets = _tokens(call, label, content, self.flat, space.dim)
            self.rows, struct.token_offsets = len(self.offsets) - 1, call.uint64s(self.offsets)
        else:
            values = call.matrix(label, value, space.dim)
            values.require_columns(label, space.dim, "the index")
            self.rows, self.flat = values.rows, values.flat
        self.host, struct.values, struct.ld = values.host, values.pointer, values.ld

    def _read_sparse(self, call: Call, rows: _sparse.SparseRows, struct: Any) -> None:
        call.waits = True
        weights = call.hold(ffi.from_buffer(FLOATS, rows.weights))
        self.host = rows.weights[:, None]
        self.offsets, self.rows, self.flat = rows.offsets, len(rows.offsets) - 1, rows.flat
        struct.values, struct.token_offsets = weights, call.uint64s(rows.offsets)
        struct.terms = call.hold(ffi.from_buffer(UINT32S, rows.terms))
