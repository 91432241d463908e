"""Turning the arguments of a search into a cgrt_query_desc."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _checks, _hooks
from ._call import Call
from ._filters import Filters
from ._native import FLOATS, check, copier, ffi, lib, sized, sized_array
from ._rows import Rows
from ._schema import space_name
from ._types import Floats, Ids, Sources, Weights
from ._vectors import Vectors, is_ready_query
from .errors import ArgumentError

COMBINATIONS = {"sum": lib.CGRT_COMBINE_SUM, "rrf": lib.CGRT_COMBINE_RANKS}
#: The flags of a call that waits. Taking turns keeps many threads from fighting over the GIL.
WAITING = lib.CGRT_QUERY_WAIT | lib.CGRT_QUERY_TAKE_TURNS
_new_desc = copier(sized("query_desc", user_data=_hooks.SEARCHING))


class Query:
    """A descriptor, filled in step by step. The call keeps alive all that it points to."""

    __slots__ = "_call", "_entries", "_index", "_is_graph", "_names", "count", "desc", "flat"

    def __init__(self, call: Call, index: Rows) -> None:
        self._call, self._index = call, index
        self.desc = _new_desc()
        self.count = 0
        self.flat = self._is_graph = False

    def _name_spaces(self, names: Iterable[str], weights: Weights) -> None:
        given = {}
        if weights is not None:
            for key, weight in _checks.mapping("weights", weights).items():
                name = space_name(self._index._spaces, key)
                given[name] = _checks.real("a weight", weight)
                if given[name] and name not in names:
                    raise ArgumentError(f"weights names {name!r}, but the queries do not")
        # A space of weight 0 is off, so its vectors are not even converted.
        self._names = [name for name in names if given.get(name, 1)]
        if not self._names:
            raise ArgumentError("the queries name no space whose weight is above 0")
        self._entries = sized_array("space_queries", len(self._names))
        for i, name in enumerate(self._names):
            entry = self._entries[i]
            entry.space, entry.weight = self._call.text(name.encode()), given.get(name, 1.0)
        self.desc.spaces, self.desc.space_count = self._entries, len(self._names)

    def ask_vectors(self, queries: Mapping[str, Any], weights: Weights) -> None:
        self._name_spaces(queries, weights)
        self.flat = True
        call, spaces = self._call, self._index._spaces
        for i, name in enumerate(self._names):
            value, entry = queries[name], self._entries[i]
            if call.waits and is_ready_query(spaces[name], value):
                entry.values = call.hold(ffi.from_buffer(FLOATS, value))
                rows, flat = (1, True) if value.ndim == 1 else (len(value), False)
            else:
                label = f"queries[{name!r}]" if name else "queries"
                vectors = Vectors(call, label, spaces[name], value, entry)
                vectors.require_finite_queries()
                rows, flat = vectors.rows, vectors.flat
            if i and rows != self.count:
                raise ArgumentError(
                    f"there are {self.count} queries for {self._names[0]!r}, "
                    f"but {rows} for {name!r}"
                )
            self.count, self.flat = rows, self.flat and flat
        self.desc.query_count = self.count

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
    """The arrays of a cgrt_hits. They are not copied: each keeps the handle alive."""

    def __init__(self, handle: Any) -> None:
        info = sized("hits_info")
        check(lib.cgrt_hits_get_info(handle, info))

        def view(pointer: Any, count: int, dtype: str) -> NDArray[Any]:
            if not count or not pointer:
                return np.empty(0, dtype)
            keeper = ffi.gc(pointer, lambda _: handle)
            return np.frombuffer(ffi.buffer(keeper, count * np.dtype(dtype).itemsize), dtype)

        self.limits: NDArray[np.int64] = view(info.limits, info.query_count + 1, "int64")
        self.scores: Floats = view(info.scores, int(self.limits[-1]), "float32")
        self.ids: Ids = view(info.ids, int(self.limits[-1]), "uint64")
        self.query_ids: Ids = view(info.query_ids, info.query_count, "uint64")
