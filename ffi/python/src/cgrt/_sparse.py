"""Sparse vectors, from SciPy, PyTorch or dicts, as the three arrays that C takes."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from . import _arrays
from ._arrays import IDS, VECTORS, Array
from ._frameworks import Torch, framework_of
from .errors import ArgumentError, wrong_type

_WANTED = "SciPy's or PyTorch's sparse rows, or a list of {term: weight}"


class SparseRows(NamedTuple):
    """Row i has the terms and weights from offsets[i] up to offsets[i + 1]."""

    terms: Array
    weights: Array
    offsets: Array
    #: One row was given, not a list of them.
    flat: bool


def _require_shape(name: str, shape: tuple[int, ...], dim: int) -> None:
    if not 0 < len(shape) <= 2:
        raise ArgumentError(f"{name} has the shape {tuple(shape)}; use {_WANTED}")
    if shape[-1] != dim:
        raise ArgumentError(f"{name} has {shape[-1]} columns but the index has {dim}")


def _packed(name: str, dim: int, terms: Any, weights: Any, offsets: Any, flat: bool) -> SparseRows:
    terms = _arrays.read(f"the terms of {name}", terms, IDS)
    weights = _arrays.read(f"the weights of {name}", weights, VECTORS)
    offsets = _arrays.read(f"the offsets of {name}", offsets, IDS)
    if terms.ndim != 1 or weights.shape != terms.shape or offsets.max() > len(terms):
        raise ArgumentError(f"{name} must give each term one weight")
    # C checks the terms too, but would see only 32 bits of each.
    if terms.size and (term := terms.max()) >= dim:
        row = int(offsets.searchsorted(np.uint64(terms.argmax()), "right")) - 1
        raise ArgumentError(f"{name}[{row}] has the term {term}; use 0 to {dim - 1}")
    return SparseRows(terms.astype(np.uint32), np.require(weights, None, ["C", "A"]), offsets, flat)


def _from_coordinates(name: str, dim: int, shape: Any, places: Any, weights: Any) -> SparseRows:
    """`places` has an array for each axis, and is sorted by row."""
    flat = len(shape) == 1
    offsets = [0, len(weights)] if flat else np.searchsorted(places[0], np.arange(shape[0] + 1))
    return _packed(name, dim, places[-1], weights, offsets, flat)


def _from_dicts(name: str, dim: int, rows: Any, flat: bool) -> SparseRows:
    terms = list(chain.from_iterable(rows))
    weights = list(chain.from_iterable(row.values() for row in rows))
    try:
        return _packed(name, dim, terms, weights, _arrays.offsets_of(rows), flat)
    except ArgumentError:
        for i, row in enumerate(rows):
            _arrays.read(f"the terms of {name}[{i}]", list(row), IDS)
            _arrays.read(f"the weights of {name}[{i}]", list(row.values()), VECTORS)
        raise


def _from_list(name: str, dim: int, items: Any) -> SparseRows:
    rows: list[Any] = [{} if each is None else each for each in items]
    if all(isinstance(row, Mapping) for row in rows):
        return _from_dicts(name, dim, rows, False)
    parts = []
    for i, row in enumerate(rows):
        if isinstance(row, list | tuple):
            raise wrong_type(f"{name}[{i}]", row, "{term: weight}")
        parts.append(read(f"{name}[{i}]", row, dim))
        if len(parts[-1].offsets) != 2:
            raise ArgumentError(f"{name}[{i}] must be one row")
    terms, weights = [part.terms for part in parts], [part.weights for part in parts]
    offsets = _arrays.offsets_of(terms)
    return SparseRows(np.concatenate(terms), np.concatenate(weights), offsets, False)


def read(name: str, value: Any, dim: int) -> SparseRows:
    if isinstance(value, Mapping):
        return _from_dicts(name, dim, [value], True)
    if hasattr(value, "tocsr"):
        _require_shape(name, value.shape, dim)
        flat = len(value.shape) == 1
        rows = (value.reshape(1, dim) if flat else value).tocsr()
        used = slice(int(rows.indptr[-1]))
        return _packed(name, dim, rows.indices[used], rows.data[used], rows.indptr, flat)
    framework = framework_of(type(value))
    if isinstance(framework, Torch) and (found := framework.coordinates(value)):
        _require_shape(name, value.shape, dim)
        return _from_coordinates(name, dim, value.shape, *found)
    content = _arrays.opened(name, value, VECTORS)
    if isinstance(content, list | tuple):
        return _from_list(name, dim, content)
    if not isinstance(content, np.ndarray) or not content.ndim:
        raise wrong_type(name, value, _WANTED)
    _require_shape(name, content.shape, dim)
    places = content.nonzero()
    return _from_coordinates(name, dim, content.shape, places, content[places])
