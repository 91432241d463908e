"""Sparse spaces by the wall clock, beside PyTorch's CSR product and SciPy on a query's columns.

Terms follow Zipf's law, in a shuffled vocabulary. `dim` is its size, and `row_tokens` and
`query_tokens` are the mean numbers of terms.
"""

import contextlib
import ctypes
import importlib
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from callers import invoke, rust_code
from harness import Library
from results import TOLERANCE, Result
from shapes import CHOICES, SMOKE_LIMITS, Shape
from wall_clock import PEER_TOLERANCE, Timing, median_us, settle

warnings.filterwarnings("ignore", "Sparse")
# A timed call asks so many batches in turn, so that no cache keeps one's postings.
BATCHES = 8
SLAB_DRAWS = 1 << 24
SECONDS = 0.3

#: Gives the scores and the ids for the batch of that number.
Side = Callable[[int], tuple[Any, Any]]


@dataclass
class Rows:
    """Compressed sparse rows, as tensors."""

    offsets: Any
    terms: Any
    weights: Any
    dim: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def part(self, first: int, count: int) -> "Rows":
        offsets = self.offsets[first : first + count + 1]
        own = slice(int(offsets[0]), int(offsets[-1]))
        return Rows(offsets - offsets[0], self.terms[own], self.weights[own], self.dim)

    def on_host(self) -> "Rows":
        return Rows(self.offsets.cpu(), self.terms.cpu(), self.weights.cpu(), self.dim)

    def fields(self) -> dict[str, int]:
        """Of a descriptor."""
        arrays = {"values": self.weights, "terms": self.terms, "token_offsets": self.offsets}
        return {name: array.data_ptr() for name, array in arrays.items()}

    def for_torch(self, dtype: Any = torch.float32) -> Any:
        arrays = self.offsets.int(), self.terms, self.weights.to(dtype)
        return torch.sparse_csr_tensor(*arrays, (len(self), self.dim))

    def for_scipy(self) -> Any:
        arrays = self.weights.numpy(), self.terms.numpy(), self.offsets.int().numpy()
        return importlib.import_module("scipy.sparse").csr_array(arrays, (len(self), self.dim))


class Vocabulary:
    def __init__(self, dim: int, device: str) -> None:
        self.options: dict[str, Any] = {"device": device}
        self.options["generator"] = torch.Generator(device).manual_seed(dim)
        shares = 1 / torch.arange(1, dim + 1, dtype=torch.float64, device=device)
        self.shares = shares / shares.sum()
        self.names = torch.randperm(dim, dtype=torch.int32, **self.options)

    def _draws_for(self, distinct: int) -> int:
        draws = distinct
        while (found := float((1 - (1 - self.shares) ** draws).sum())) < distinct - 0.5:
            draws += max(1, int(distinct - found))
        return draws

    def rows(self, count: int, mean_terms: int) -> Rows:
        """Of unit length, so that every side's dot products are cosines too."""
        draws, ends = self._draws_for(mean_terms), self.shares.cumsum(0)[:-1].float()
        slab, parts = SLAB_DRAWS // draws, []
        for first in range(0, count, slab):
            size = min(slab, count - first), draws
            ranks = torch.searchsorted(ends, torch.rand(size, **self.options))
            terms = self.names[ranks].sort().values
            is_new = torch.ones_like(terms, dtype=torch.bool)
            is_new[:, 1:] = terms[:, 1:] != terms[:, :-1]
            weights = (0.05 + torch.rand(size, **self.options)) * is_new
            weights /= weights.norm(dim=1, keepdim=True)
            parts.append((is_new.sum(1), terms[is_new], weights[is_new]))
        lengths, terms, weights = map(torch.cat, zip(*parts, strict=True))
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        return Rows(offsets, terms, weights, len(self.names))


@contextlib.contextmanager
def _from_c(
    library: Library, shape: Shape, backend: str, stored: Rows, batches: list[Rows]
) -> Iterator[Side]:
    """With queries and results on the host."""
    stream = library.stream(backend)
    metric, flags = library.constant(f"metric_{shape.metric}"), library.constant("space_sparse")
    space = library.struct("space_config", dim=shape.dim, metric=metric, flags=flags)
    schema = library.struct("index_schema", spaces=ctypes.addressof(space), space_count=1)
    index = library.make("index_create_with_schema", library.contexts[stream.value], schema)

    def described(kind: str, part: Any, **fields: int) -> Any:
        return library.struct(kind, spaces=ctypes.addressof(part), space_count=1, **fields)

    try:
        stored, ids = stored.on_host(), np.arange(shape.rows, dtype=np.uint64)
        given = library.struct("space_rows", **stored.fields())
        write = described("write_desc", given, count=shape.rows, ids=ids.ctypes.data)
        library.call("index_write", index, stream, write, None)
        batches = [batch.on_host() for batch in batches]
        parts = [library.struct("space_queries", **batch.fields()) for batch in batches]
        fields = {
            "query_count": shape.queries,
            "k": shape.k,
            "flags": library.constant("query_wait"),
        }
        asked = [described("query_desc", part, **fields) for part in parts]
        size = shape.queries, shape.k
        found = np.zeros(size, np.float32), np.zeros(size, np.int64)
        outputs = [ctypes.c_void_p(array.ctypes.data) for array in reversed(found)]
        query = library.native.cgrt_index_query

        def side(number: int) -> tuple[Any, Any]:
            library.invoke(query, index, stream, asked[number], *outputs, None)
            return found

        yield side
    finally:
        library.destroy("index", index)
        library.destroy("stream", stream)


@contextlib.contextmanager
def _from_python(
    library: Library, shape: Shape, backend: str, stored: Rows, batches: list[Rows]
) -> Iterator[Side]:
    cgrt: Any = importlib.import_module("cgrt")
    space = cgrt.Space(shape.dim, shape.metric, sparse=True)
    index = cgrt.Index(spaces={"": space}, device=backend)
    index.add(np.arange(shape.rows), stored.on_host().for_scipy())
    asked = [batch.on_host().for_scipy() for batch in batches]

    def side(number: int) -> tuple[Any, Any]:
        scores, ids = index.search(asked[number], shape.k)
        return scores, ids.view(np.int64)

    yield side


@contextlib.contextmanager
def _from_rust(
    library: Library, shape: Shape, backend: str, stored: Rows, batches: list[Rows]
) -> Iterator[Side]:
    code, state = rust_code(), ctypes.c_void_p()
    on_host = [rows.on_host() for rows in (stored, *batches)]
    # As sparse.rs has them.
    parts = np.array([[len(rows), *rows.fields().values()] for rows in on_host], np.uint64)
    size = shape.queries, shape.k
    found = np.zeros(size, np.float32), np.zeros(size, np.int64)
    settings = backend == "cuda", shape.dim, CHOICES["metric"].index(shape.metric), shape.k
    invoke(code, code.sparse_open, *settings, parts, len(parts), ctypes.byref(state))

    def side(number: int) -> tuple[Any, Any]:
        invoke(code, code.sparse_search, state, number, *outputs)
        return found

    outputs = [ctypes.c_void_p(array.ctypes.data) for array in found]
    try:
        yield side
    finally:
        code.sparse_close(state)


SIDES = {"python": _from_python, "c": _from_c, "rust": _from_rust}


def _torch_ways(shape: Shape, stored: Rows, batches: list[Rows]) -> dict[str, Side]:
    """Its queries are dense and on the device already, and its results stay there."""
    rows = stored.for_torch()
    dense = [batch.for_torch().to_dense().T.contiguous().squeeze(1) for batch in batches]

    def product(number: int) -> tuple[Any, Any]:
        scores, ids = (rows @ dense[number]).view(shape.rows, -1).T.topk(shape.k)
        torch.cuda.synchronize()
        return scores, ids

    return {"torch": product}


def _scipy_ways(shape: Shape, stored: Rows, batches: list[Rows]) -> dict[str, Side]:
    if not importlib.util.find_spec("scipy"):
        return {}
    columns, asked = stored.for_scipy().tocsc(), [batch.for_scipy() for batch in batches]
    by_term = columns.T

    def best(scores: Any) -> tuple[Any, Any]:
        # Partitioning is slow where most scores are equal.
        hits: Any = np.flatnonzero(scores) if 2 * np.count_nonzero(scores) < len(scores) else []
        if len(hits) >= shape.k:
            ids = hits[scores[hits].argpartition(-shape.k)[-shape.k :]]
        else:
            ids = scores.argpartition(-shape.k)[-shape.k :]
        ids = ids[scores[ids].argsort()[::-1]]
        return scores[ids], ids

    def stacked(lines: Any) -> tuple[Any, Any]:
        scores, ids = zip(*map(best, lines), strict=True)
        return np.stack(scores), np.stack(ids)

    def each_query(number: int) -> tuple[Any, Any]:
        batch = asked[number]
        spans = itertools.starmap(slice, itertools.pairwise(batch.indptr))
        return stacked(columns[:, batch.indices[own]] @ batch.data[own] for own in spans)

    return {
        "scipy_columns": each_query,
        "scipy_product": lambda number: stacked((asked[number] @ by_term).toarray()),
    }


def _error(exact: Any, answer: tuple[Any, Any]) -> float:
    """Of the first query. A row with no shared term scores 0, or is padding."""
    scores, ids = (torch.as_tensor(it)[0].to(exact.device) for it in answer)
    own = torch.where(ids >= 0, exact[ids], 0)
    wrong = torch.where(ids >= 0, scores, 0) - own, own - exact.topk(len(ids)).values
    return float(torch.cat(wrong).abs().max())


def measure_sparse(
    library: Library, shape: Shape, backend: str, languages: Sequence[str], seconds: float
) -> Timing:
    vocabulary = Vocabulary(shape.dim, backend)
    stored = vocabulary.rows(shape.rows, shape.row_tokens)
    asked = vocabulary.rows(BATCHES * shape.queries, shape.query_tokens)
    batches = [asked.part(i * shape.queries, shape.queries) for i in range(BATCHES)]
    checked_query = batches[-1].part(0, 1).for_torch(torch.float64).to_dense()[0]
    exact = stored.for_torch(torch.float64) @ checked_query

    def timed(name: str, side: Side, tolerance: float) -> tuple[float, float]:
        if backend == "cpu":
            settle()
        elapsed, answers, _ = median_us(lambda: list(map(side, range(BATCHES))), seconds)
        if not (error := _error(exact, answers[-1])) <= tolerance:
            raise RuntimeError(f"{name} is wrong: its error against float64 is {error:.2e}")
        return elapsed / BATCHES, error

    timing = Timing()
    ways = (_torch_ways if backend == "cuda" else _scipy_ways)(shape, stored, batches)
    timing.peers = {name: timed(name, side, PEER_TOLERANCE)[0] for name, side in ways.items()}
    for language in languages:
        if language == "python" and not importlib.util.find_spec("scipy"):
            continue
        with SIDES[language](library, shape, backend, stored, batches) as side:
            timing.ours[language], error = timed(language, side, TOLERANCE)
        timing.error = max(timing.error, error)
    return timing


def speed_up(library: Library, backend: str, rows: int) -> Result:
    """One query of SPLADE's size."""
    shape = Shape("sparse", rows, 30522, metric="dot", row_tokens=235, query_tokens=40)
    if library.is_smoke_test:
        shape, backend = shape.shrunk(SMOKE_LIMITS), "cpu"
    timing = measure_sparse(library, shape, backend, ["c"], SECONDS)
    if not timing.peers:
        raise RuntimeError("this case needs SciPy")
    ours, peer = timing.ours["c"], min(timing.peers.values())
    more = {f"{name}_us": elapsed for name, elapsed in timing.peers.items()}
    return Result(timing.speed_up, "speed-up", ours, peer, more=more | {"error": timing.error})
