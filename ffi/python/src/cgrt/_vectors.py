"""The vectors of a write or a query, in one space."""

import numbers
from typing import Any

import numpy as np

from . import _arrays, _sparse
from ._arrays import FLOAT32, VECTORS
from ._call import Call, Matrix
from ._frameworks import framework_of
from ._native import FLOATS, UINT32S, ffi
from ._schema import Space
from .errors import ArgumentError, wrong_type

_FEW_VALUES = 4096
_LOW_BITS = bytes(range(128)) * 2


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


def _is_surely_finite(host: Any) -> bool:
    """NumPy would let go of the GIL, and among many threads it takes long to get it back."""
    # A NaN or an infinity has 0x7f or 0xff as its highest byte.
    return host.size <= _FEW_VALUES and 0x7F not in host.tobytes()[3::4].translate(_LOW_BITS)


def is_ready_query(space: Space, value: Any) -> bool:
    """Whether C can take it just as it is, as one or a few queries."""
    return (
        type(value) is np.ndarray
        and value.dtype is FLOAT32
        and 0 < value.ndim <= 2
        and value.shape[-1] == space.dim
        and not (space.tokens or space.sparse)
        and value.flags.carray
        and _is_surely_finite(value)
    )


def require_finite_queries(values: Matrix, offsets: Any = None) -> None:
    """A GPU's arrays are not looked at, since that would wait for its stream."""
    host = values.host
    if host is None or _is_surely_finite(host):
        return
    is_finite = np.isfinite(host)
    first = int(is_finite.argmin())
    if not is_finite.item(first):
        row = first // values.columns
        if offsets is not None:
            row = int(offsets.searchsorted(row, "right")) - 1
        raise ArgumentError(f"query {row} holds a NaN or an infinity")


class Vectors:
    """Reads them, and points a cgrt_space_rows or a cgrt_space_queries at them."""

    __slots__ = "_offsets", "_values", "flat", "rows"

    def __init__(self, call: Call, label: str, space: Space, value: Any, struct: Any) -> None:
        self._offsets: Any = None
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
            parts = [content] if self.flat else list(content)
            values, self._offsets = call.end_to_end(label, parts, space.dim)
            self.rows, struct.token_offsets = len(parts), call.uint64s(self._offsets)
        else:
            values = call.matrix(label, value, space.dim)
            values.require_columns(label, space.dim, "the index")
            self.rows, self.flat = values.rows, values.flat
        self._values, struct.values, struct.ld = values, values.pointer, values.ld

    def _read_sparse(self, call: Call, rows: _sparse.SparseRows, struct: Any) -> None:
        call.waits = True
        weights = call.hold(ffi.from_buffer(FLOATS, rows.weights))
        self._values = Matrix(weights, (len(rows.weights), 1), 1, rows.weights)
        self._offsets, self.rows, self.flat = rows.offsets, len(rows.offsets) - 1, rows.flat
        struct.values, struct.token_offsets = weights, call.uint64s(rows.offsets)
        struct.terms = call.hold(ffi.from_buffer(UINT32S, rows.terms))

    def require_finite_queries(self) -> None:
        require_finite_queries(self._values, self._offsets)
