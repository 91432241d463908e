"""The part of Index that searches."""

import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from . import NO_ID, _arrays, _checks, _filters, _hooks, _schema
from ._arrays import FLOAT32, UINT64
from ._call import Call, ready_on_gpu
from ._conditions import require_one_each
from ._filters import Filters
from ._native import (
    FLOAT_POINTER,
    FLOATS,
    NULL,
    UINT64_POINTER,
    UINT64S,
    check,
    copier,
    ffi,
    lib,
    sized,
)
from ._query import WAITING, Query
from ._types import Floats, Graph, Ids, RangeOptions, SearchOptions, Sources, Tensor, Weights, Where
from ._vectors import has_nan, require_finite
from ._writes import Writes

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: A CPU takes so long to search with more that they are checked first.
_MOST_UNCHECKED_QUERIES = 256
#: The longer way says so if more do not fit in memory.
_MOST_DIRECT_HITS = 1 << 22
_MOST_K = lib.CGRT_SEARCH_MAX_K
_new_space = copier(sized("space_queries"))


@functools.lru_cache(256)
def _plain_search(shape: tuple[int, ...], k: int, dim: int | None, waits: bool) -> Any:
    """The results' shape and a maker of descriptors, or None if the search is not a plain one."""
    count = shape[0] if len(shape) == 2 else 1
    if not (shape[-1:] == (dim,) and len(shape) <= 2):
        return None
    if not (0 < k <= _MOST_K and 0 < count * k <= _MOST_DIRECT_HITS):
        return None
    desc = sized("query_desc", query_count=count, k=k, space_count=1, user_data=_hooks.SEARCHING)
    if waits:
        desc.flags, desc.progress = WAITING | lib.CGRT_QUERY_HOST_ARRAYS, _hooks.PROGRESS
    return (*shape[:-1], k), copier(desc)


@functools.lru_cache(256)
def _plain_scoring(
    shape: tuple[int, ...], listed: tuple[int, ...], dim: int | None, waits: bool
) -> Any:
    """The same for scoring ids of the shape `listed`."""
    plain = _plain_search(shape, 1, dim, waits)
    if not plain or not listed or listed[:-1] not in ((), shape[:-1]):
        return None
    scores, desc = (*shape[:-1], listed[-1]), plain[1]()
    desc.flags |= lib.CGRT_QUERY_OWN_IDS if len(listed) == 2 else 0
    return (scores, copier(desc)) if 0 < math.prod(scores) <= _MOST_DIRECT_HITS else None


def _padded(values: Any, offsets: Any, width: int, padding: float) -> Any:
    """Lists that lie end to end, as the lines of a matrix."""
    if len(values) == (len(offsets) - 1) * width:
        return values.reshape(len(offsets) - 1, width)
    lengths = np.diff(offsets.astype(np.int64))
    lines, longest = np.full((len(lengths), width), padding, values.dtype), lengths.max()
    lines[:, :longest][np.arange(longest) < lengths[:, None]] = values
    return lines


def _ids_to_score(ids: Any) -> Ids:
    """One list, or a padded line for each query."""
    listed = _arrays.PADDED_IDS.in_place(ids)
    if listed is not None and listed.ndim <= 2:
        return listed
    listed, offsets = _arrays.lists("ids", ids, _arrays.PADDED_IDS)
    if offsets is None:
        return listed
    lines: Ids = _padded(listed, offsets, int(np.diff(offsets).max(initial=0)), NO_ID)
    return lines


class Searches(Writes):
    __slots__ = ()

    def _checks_first(self, queries: int) -> bool:
        return queries > _MOST_UNCHECKED_QUERIES and self._device.gpu is None

    def _search_host(
        self, queries: NDArray[Any], k: int, filters: Filters | None
    ) -> tuple[Any, Any] | None:
        """The commonest search, in the fewest steps. None if the arguments need more."""
        plain = _plain_search(queries.shape, k, self._plain_dim, True)
        if not plain or queries.ndim == 2 and self._checks_first(len(queries)):
            return None
        if queries.dtype is not FLOAT32 or not queries.flags.carray:
            if queries.dtype.hasobject:
                return None
            queries = np.array(_arrays.VECTORS.from_array("queries", queries), order="C")
        shape, new_desc = plain
        scores, ids, pointer = np.empty(shape, FLOAT32), np.empty(shape, UINT64), ffi.from_buffer
        desc, space, error = new_desc(), _new_space(), None
        desc.spaces, space.values = space, pointer(FLOATS, queries)
        if filters:
            _alive = _filters.fill(desc, filters, scores.size // k, self._conditions, self._device)
        stream, places = self._device.threads.stream, pointer(UINT64S, ids)
        try:
            error = lib.cgrt_index_query(
                self._handle, stream, desc, places, pointer(FLOATS, scores), NULL
            )
        finally:
            _hooks.end_call(error)
        if has_nan(scores):
            require_finite(queries)
        return scores, ids

    def _search_gpu(self, queries: Any, k: int, filters: Filters | None) -> tuple[Any, Any] | None:
        """The same for an array on a GPU."""
        ready = ready_on_gpu(self._device, queries)
        if not ready or not (plain := _plain_search(queries.shape, k, self._plain_dim, False)):
            return None
        framework, gpu, stream, values = ready
        shape, new_desc = plain
        scores, scores_place = framework.empty(shape, FLOAT32, gpu)
        ids, ids_place = framework.empty(shape, UINT64, gpu)
        desc, space, cast = new_desc(), _new_space(), ffi.cast
        desc.spaces, space.values = space, values
        if filters:
            _alive = self._fill_filters(desc, filters, desc.query_count)
        places = cast(UINT64_POINTER, ids_place), cast(FLOAT_POINTER, scores_place), NULL
        if error := lib.cgrt_index_query(self._handle, stream, desc, *places):
            check(error)
        return scores, ids

    def _best(self, call: Call, query: Query) -> tuple[Any, Any]:
        shape = query.result_shape(query.desc.k)
        scores, scores_place = call.result(shape)
        ids, ids_place = call.result(shape, UINT64)
        if self._checks_first(query.count):
            query.require_finite()
        query.run(lib.cgrt_index_query, self._handle, ids_place, scores_place, NULL)
        query.require_finite(scores)
        return call.answer(scores), call.answer(ids)

    @overload
    def search(
        self,
        queries: Tensor | Mapping[str, Tensor],
        k: int = 10,
        **options: "Unpack[SearchOptions]",
    ) -> tuple[Tensor, Tensor]: ...

    @overload
    def search(
        self, queries: Any, k: int = 10, **options: "Unpack[SearchOptions]"
    ) -> tuple[Floats, Ids]: ...

    def search(
        self,
        queries: Any,
        k: int = 10,
        *,
        where: Where = None,
        among: Any = None,
        exclude: Any = None,
        threshold: float | None = None,
        weights: Weights = None,
        fuse: str | None = None,
        depth: int | None = None,
        rrf_k: float = 60,
        group_by: str | None = None,
    ) -> Any:
        """Returns `(scores, ids)` of each query's exact best k rows, [queries][k], best first.

        `queries` is one vector, rows of them, or a dict of those by space. One flat query gives
        flat results. Where there are fewer than k hits, the ids are padded with NO_ID.
        A query with a NaN or an infinity is refused, or in a GPU's array gets NaN scores.

        Filters apply before ranking. `where` is a list of conditions that must all hold, such as
        ("session", "in", [3, 4]), ("or", [conditions]) or ("not", condition). `among` and `exclude`
        are lists of ids, or an IdSet. In place of a value or a list, give one for each query to
        filter each in its own way. `threshold` is the least score, or for L2 the largest distance.

        With `group_by`, rows that are equal in that attribute are a group, and the hits are the
        best row of each of the best k groups.

        Several spaces are combined by the sum of weight x score, where L2 counts as minus its
        distance. With fuse="rrf", each space's best `depth` rows score weight / (rrf_k + rank).
        """
        if (
            weights is None
            and fuse is None
            and depth is None
            and group_by is None
            and type(k) is int
        ):
            is_open = where is None and among is None and exclude is None and threshold is None
            filters = None if is_open else (where, among, exclude, threshold)
            if type(queries) is np.ndarray:
                found = self._search_host(queries, k, filters)
            else:
                found = None if type(queries) is dict else self._search_gpu(queries, k, filters)
            if found:
                return found
        by_space = _schema.by_space(self._spaces, queries)
        with Call(self._device, by_space.values()) as call:
            query = Query(call, self)
            query.ask_vectors(by_space, weights)
            query.filter((where, among, exclude, threshold))
            query.rank(k, fuse, depth, rrf_k)
            query.group(group_by)
            return self._best(call, query)

    def search_by_id(
        self,
        ids: Any,
        k: int = 10,
        *,
        exclude_self: bool = True,
        spaces: Sources = None,
        where: Where = None,
        among: Any = None,
        exclude: Any = None,
        threshold: float | None = None,
        weights: Weights = None,
        fuse: str | None = None,
        depth: int | None = None,
        rrf_k: float = 60,
        group_by: str | None = None,
    ) -> tuple[Floats, Ids]:
        """As `search`, with stored rows as the queries.

        `spaces` or `weights` names the spaces, if there are several. With spaces={"effect":
        "cause"}, the rows' "cause" vectors search "effect". A row with no vector finds nothing.
        """
        with Call(self._device) as call:
            query = Query(call, self)
            query.ask_stored(_arrays.flat_ids("ids", ids), spaces, weights)
            query.filter((where, among, exclude, threshold))
            query.rank(k, fuse, depth, rrf_k)
            query.group(group_by)
            if _checks.flag("exclude_self", exclude_self):
                query.desc.flags |= lib.CGRT_QUERY_EXCLUDE_SELF
            return self._best(call, query)

    @overload
    def range_search(
        self,
        queries: Tensor | Mapping[str, Tensor],
        threshold: float,
        **options: "Unpack[RangeOptions]",
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    @overload
    def range_search(
        self, queries: Any, threshold: float, **options: "Unpack[RangeOptions]"
    ) -> tuple[NDArray[np.int64], Floats, Ids]: ...

    def range_search(
        self,
        queries: Any,
        threshold: float,
        *,
        where: Where = None,
        among: Any = None,
        exclude: Any = None,
        weights: Weights = None,
    ) -> Any:
        """Returns `(limits, scores, ids)` of every hit at least as good as `threshold`.

        Query i's hits, best first, are those at [limits[i]:limits[i + 1]].
        """
        by_space = _schema.by_space(self._spaces, queries)
        with Call(self._device, by_space.values()) as call:
            query = Query(call, self)
            query.ask_vectors(by_space, weights)
            query.filter((where, among, exclude, _checks.real("threshold", threshold)))
            if self._checks_first(query.count):
                query.require_finite()
            hits = query.hits(lib.cgrt_index_range_query, self._handle)
            # A query that is not finite has no hits.
            if hits.has_empty_list():
                query.require_finite()
            return call.answer(hits.limits), call.answer(hits.scores), call.answer(hits.ids)

    def _score_host(self, queries: NDArray[Any], ids: NDArray[Any]) -> Any:
        """The commonest scoring, in the fewest steps. None if the arguments need more."""
        plain = _plain_scoring(queries.shape, ids.shape, self._plain_dim, True)
        if not plain or queries.dtype is not FLOAT32 or not queries.flags.carray:
            return None
        shape, new_desc = plain
        scores, pointer = np.empty(shape, FLOAT32), ffi.from_buffer
        desc, space, error = new_desc(), _new_space(), None
        desc.spaces, space.values = space, pointer(FLOATS, queries)
        places = pointer(UINT64S, ids), pointer(FLOATS, scores)
        stream = self._device.threads.stream
        try:
            error = lib.cgrt_index_score(self._handle, stream, desc, shape[-1], *places)
        finally:
            _hooks.end_call(error)
        if has_nan(scores):
            require_finite(queries)
        return scores

    def _score_gpu(self, queries: Any, ids: NDArray[Any]) -> Any:
        """The same for an array on a GPU."""
        ready = ready_on_gpu(self._device, queries)
        plain = ready and _plain_scoring(queries.shape, ids.shape, self._plain_dim, False)
        if not ready or not plain:
            return None
        framework, gpu, stream, values = ready
        shape, new_desc = plain
        scores, place = framework.empty(shape, FLOAT32, gpu)
        desc, space = new_desc(), _new_space()
        desc.spaces, space.values = space, values
        places = ffi.from_buffer(UINT64S, ids), ffi.cast(FLOAT_POINTER, place)
        check(lib.cgrt_index_score(self._handle, stream, desc, shape[-1], *places))
        return scores

    def _score(self, by_space: Mapping[str, Any], ids: Any, weights: Weights, each: bool) -> Any:
        """With `each`, a query's line has the scores of one space after another."""
        with Call(self._device, by_space.values()) as call:
            query = Query(call, self)
            query.ask_vectors(by_space, weights)
            width = ids.shape[-1] if ids.ndim else 1
            if ids.ndim == 2:
                require_one_each("ids", "list", len(ids), query.count)
                query.desc.flags |= lib.CGRT_QUERY_OWN_IDS
            if each:
                query.desc.flags |= lib.CGRT_QUERY_EACH_SPACE
            scores, place = call.result(query.result_shape(width * (len(by_space) if each else 1)))
            query.run(lib.cgrt_index_score, self._handle, width, call.uint64s(ids), place)
            is_by_space = each and type(scores) is np.ndarray and scores.size
            query.require_finite(scores.reshape(-1, width) if is_by_space else scores)
            return call.answer(scores)

    @overload
    def score(
        self, queries: Tensor | Mapping[str, Tensor], ids: Any, *, weights: Weights = None
    ) -> Tensor: ...

    @overload
    def score(self, queries: Any, ids: Any, *, weights: Weights = None) -> Floats: ...

    def score(self, queries: Any, ids: Any, *, weights: Weights = None) -> Any:
        """Returns the scores of these rows, [queries][ids]. An absent id is a KeyError.

        `ids` is one list, or a list for each query. NO_ID gets the worst infinity, and so does the
        padding of lists that are shorter than the longest.
        """
        ids = _ids_to_score(ids)
        if weights is None:
            is_on_host = type(queries) is np.ndarray
            scores = self._score_host(queries, ids) if is_on_host else self._score_gpu(queries, ids)
            if scores is not None:
                return scores
        return self._score(_schema.by_space(self._spaces, queries), ids, weights, False)

    @overload
    def score_each(self, queries: Mapping[str, Tensor], ids: Any) -> dict[str, Tensor]: ...

    @overload
    def score_each(self, queries: Any, ids: Any) -> dict[str, Floats]: ...

    def score_each(self, queries: Any, ids: Any) -> Any:
        """Returns each space's own scores of these rows, at one moment: {space: [queries][ids]}.

        `ids` is as in `score`. A score is NaN where the id or its vector is absent.
        """
        by_space = _schema.by_space(self._spaces, queries)
        scores = self._score(by_space, _ids_to_score(ids), None, True)
        width = scores.shape[-1] // len(by_space)
        return {name: scores[..., i * width : (i + 1) * width] for i, name in enumerate(by_space)}

    def knn_graph(
        self,
        k: int = 10,
        *,
        spaces: Sources = None,
        where: Where = None,
        among: Any = None,
        exclude: Any = None,
        threshold: float | None = None,
        weights: Weights = None,
        fuse: str | None = None,
        depth: int | None = None,
        rrf_k: float = 60,
    ) -> Graph:
        """Returns `(scores, ids)` of each row's best k among the others.

        The result's `row_ids` tells which row each line belongs to. Filters choose the neighbours:
        every row has its line. `spaces` and `weights` are as in `search_by_id`.
        """
        with Call(self._device) as call:
            query = Query(call, self)
            query.ask_stored(None, spaces, weights)
            query.filter((where, among, exclude, threshold))
            query.rank(k, fuse, depth, rrf_k)
            hits = query.hits(lib.cgrt_index_neighbour_graph, self._handle, NULL, NULL)
        scores = _padded(hits.scores, hits.limits, query.desc.k, query.worst_score)
        graph = Graph((scores, _padded(hits.ids, hits.limits, query.desc.k, NO_ID)))
        graph.row_ids = hits.query_ids()
        return graph
