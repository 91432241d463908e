"""Turning the arguments of a search into a cgrt_query_desc."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checks, _hooks
from ._arrays import FLOAT32, INT64, UINT64
from ._call import Call
from ._filters import Filters
from ._native import CHARS, check, copier, ffi, lib, sized, sized_array
from ._rows import Rows
from ._schema import space_name
from ._types import Floats, Ids, Sources, Weights
from ._vectors import Vectors, has_nan, require_finite
from .errors import ArgumentError

COMBINATIONS = {"sum": lib.CGRT_COMBINE_SUM, "rrf": lib.CGRT_COMBINE_RANKS}
#: The flags of a call that waits. Taking turns keeps many threads from fighting over the GIL.
WAITING = lib.CGRT_QUERY_WAIT | lib.CGRT_QUERY_TAKE_TURNS
_MOST_COPIED_BYTES = 1 << 14
_new_hits_info = copier(sized("hits_info"))
_new_desc = copier(sized("query_desc", user_data=_hooks.SEARCHING))


@functools.lru_cache(256)
def _entries_for(names: tuple[str, ...], weights: tuple[float, ...]) -> tuple[Any, bytes, object]:
    """An array type, the bytes of a cgrt_space_queries for each name, and what those point to."""
    texts = [ffi.new(CHARS, name.encode()) for name in names]
    entries = sized_array("space_queries", len(names))
    for i, text in enumerate(texts):
        entries[i].space, entries[i].weight = text, weights[i] if weights else 1
    return ffi.typeof(entries), bytes(ffi.buffer(entries)), texts


class Query:
    """A descriptor, filled in step by step. The call keeps alive all that it points to."""

    __slots__ = (
        "_call",
        "_entries",
        "_index",
        "_is_graph",
        "_names",
        "_unchecked",
        "count",
        "desc",
        "flat",
    )

    def __init__(self, call: Call, index: Rows) -> None:
        self._call, self._index = call, index
        self.desc = _new_desc()
        self.count = 0
        self.flat = self._is_graph = False
        #: The queries that are on the host, each with its offsets.
        self._unchecked: list[tuple[Any, Any]] = []

    def _weighted(self, names: Collection[str], weights: Weights) -> dict[str, float]:
        """The spaces that are on. One of weight 0 is off, so its vectors are not even converted."""
        given = {}
        for key, weight in _checks.mapping("weights", weights).items():
            name = space_name(self._index._spaces, key)
            given[name] = _checks.real("a weight", weight)
            if given[name] and name not in names:
                raise ArgumentError(f"weights names {name!r}, but the queries do not")
        return {name: given.get(name, 1.0) for name in names if given.get(name, 1)}

    def _name_spaces(self, names: Collection[str], weights: Weights) -> None:
        self._names: tuple[str, ...] = tuple(names)
        numbers: tuple[float, ...] = ()
        if weights is not None:
            numbers = tuple(weights.values()) if type(weights) is dict else ()
            is_plain = {float}.issuperset(map(type, numbers)) and all(numbers)
            if not (numbers and is_plain and tuple(weights) == self._names):
                weighted = self._weighted(names, weights)
                self._names, numbers = tuple(weighted), tuple(weighted.values())
        if not self._names:
            raise ArgumentError("the queries name no space whose weight is above 0")
        kind, model, _ = self._call.hold(_entries_for(self._names, numbers))
        self.desc.spaces = self._entries = ffi.new(kind, len(self._names))
        self.desc.space_count = len(self._names)
        ffi.memmove(self._entries, model, len(model))

    def ask_vectors(self, queries: Mapping[str, Any], weights: Weights) -> None:
        self._name_spaces(queries, weights)
        call, dims, entries, all_flat = self._call, self._index._dense_dims, self._entries, True
        for i, name in enumerate(self._names):
            value = queries[name]
            pointer = call.ready_pointer(value)
            if pointer and 0 < len(shape := value.shape) <= 2 and shape[-1] == dims.get(name):
                entries[i].values, flat = pointer, len(shape) == 1
                rows = 1 if flat else shape[0]
                if type(value) is np.ndarray:
                    self._unchecked.append((value, None))
            else:
                label = f"queries[{name!r}]" if name else "queries"
                vectors = Vectors(call, label, self._index._spaces[name], value, entries[i])
                rows, flat = vectors.rows, vectors.flat
                if vectors.host is not None:
                    self._unchecked.append((vectors.host, vectors.offsets))
            if i and rows != self.count:
                raise ArgumentError(
                    f"there are {self.count} queries for {self._names[0]!r}, "
                    f"but {rows} for {name!r}"
                )
            self.count, all_flat = rows, all_flat and flat
        self.desc.query_count, self.flat = self.count, all_flat
        if len(self._unchecked) == len(self._names) and not call.joined:
            self.desc.flags |= lib.CGRT_QUERY_HOST_ARRAYS

    def require_finite(self, scores: Any = None) -> None:
        """Refuses a query with a NaN or an infinity, unless its scores show that there is none.

        Reading all the queries can take longer than searching with them. A GPU's arrays are not
        looked at, since that would wait for its stream.
        """
        if self._unchecked and (type(scores) is not np.ndarray or has_nan(scores)):
            for values, offsets in self._unchecked:
                require_finite(values, offsets)
        self._unchecked = []

    def ask_stored(self, ids: Ids | None, spaces: Sources, weights: Weights) -> None:
        """Stored rows are the queries, in the spaces that `spaces` and `weights` name."""
        known = self._index._spaces
        if spaces is not None and not isinstance(spaces, Mapping):
            listed = [space_name(known, name) for name in _checks.sequence("spaces", spaces)]
            spaces = dict(zip(listed, listed, strict=True))
        sources = {space_name(known, a): space_name(known, b) for a, b in (spaces or {}).items()}
        named = [*sources, *({} if weights is None else _checks.mapping("weights", weights))]
        self._name_spaces(dict.fromkeys(space_name(known, n) for n in named or [None]), weights)
        for i, name in enumerate(self._names):
            if sources.get(name, name) != name:
                self._entries[i].from_space = self._call.text(sources[name].encode())
        if ids is None:
            self._is_graph, self.desc.user_data = True, _hooks.LINKING
        else:
            self.desc.query_ids = self._call.uint64s(ids)
            self.desc.query_count = self.count = ids.size
            self.flat = ids.ndim == 0

    def filter(self, filters: Filters) -> None:
        where, among, exclude, threshold = filters
        if where is None and among is None and exclude is None and threshold is None:
            return
        queries = None if self._is_graph else self.count
        self._call.hold(self._index._fill_filters(self.desc, filters, queries))

    def rank(self, k: int, fuse: str | None, depth: int | None, rrf_k: float) -> None:
        self.desc.k = _checks.whole("k", k, 1, lib.CGRT_SEARCH_MAX_K)
        self.desc.rrf_k = _checks.real("rrf_k", rrf_k)
        if fuse is not None:
            self.desc.combination = _checks.choice("fuse", fuse, COMBINATIONS)
        if depth is not None:
            if fuse != "rrf":
                raise ArgumentError('depth is for rank fusion; add fuse="rrf"')
            self.desc.depth = _checks.whole("depth", depth, 1, lib.CGRT_SEARCH_MAX_K)

    def group(self, attribute: str | None) -> None:
        if attribute is not None:
            self.desc.group_by = self._call.text(_checks.c_text("group_by", attribute))

    def result_shape(self, columns: int) -> tuple[int, ...]:
        return (columns,) if self.flat else (self.count, columns)

    def run(self, function: Any, index: Any, *arguments: Any) -> None:
        """A call that does not wait holds nobody up, so it has no progress to show."""
        if self._call.waits:
            self.desc.flags |= WAITING
            self.desc.progress = _hooks.PROGRESS
        _hooks.run(function, index, self._call.stream, self.desc, *arguments)

    def hits(self, function: Any, index: Any, *arguments: Any) -> "Hits":
        self.desc.progress = _hooks.PROGRESS
        leading = index, self._call.stream, self.desc
        return Hits(_hooks.make_handle("hits", function, *leading, *arguments))

    @property
    def worst_score(self) -> float:
        is_own = self.desc.combination == lib.CGRT_COMBINE_AUTO and len(self._names) == 1
        is_own = is_own and self._entries[0].weight == 1
        return np.inf if is_own and self._index._spaces[self._names[0]].metric == "l2" else -np.inf


class Hits:
    """The arrays of a cgrt_hits. Long ones are not copied: each keeps the handle alive."""

    __slots__ = "_handle", "_info", "ids", "limits", "scores"

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._info = info = _new_hits_info()
        check(lib.cgrt_hits_get_info(handle, info))
        lists, limits = info.query_count, info.limits
        self.limits: NDArray[np.int64] = self._array(limits, lists + 1, INT64)
        self.scores: Floats = self._array(info.scores, limits[lists], FLOAT32)
        self.ids: Ids = self._array(info.ids, limits[lists], UINT64)

    def _array(self, pointer: Any, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        size, handle = count * dtype.itemsize, self._handle
        if size <= _MOST_COPIED_BYTES:
            return np.ndarray(count, dtype, bytearray(ffi.buffer(pointer, size)))
        return np.ndarray(count, dtype, ffi.buffer(ffi.gc(pointer, lambda _: handle), size))

    def query_ids(self) -> Ids:
        return self._array(self._info.query_ids, self._info.query_count, UINT64).copy()

    def has_empty_list(self) -> bool:
        limits = self.limits
        return not len(self.ids) if len(limits) == 2 else bool((limits[1:] == limits[:-1]).any())
