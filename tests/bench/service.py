"""An index that is written while it is used: what both backends' cases share, and the CPU's."""

import ctypes
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from harness import Library
from results import Result, checked


def milliseconds(call: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return (time.perf_counter() - start) * 1e3


class Service:
    """A cosine index with a stream for writing, and one for searching."""

    def __init__(self, library: Library, backend: str, dim: int) -> None:
        self.library, self.dim, self.count = library, dim, 0
        self.searching = library.stream(backend)
        self.writing = library.make("stream_get", library.contexts[self.searching.value], 0)
        self.index = library.index(self.searching, dim)
        self.desc = library.struct("search_desc", query_count=1, k=10)
        self.ids, self.scores = np.zeros(10, np.uint64), np.zeros(10, np.float32)

    def add(self, rows: Any) -> float:
        """Gives the rows the next ids, and returns the time that it took."""
        ids = np.arange(self.count, self.count + len(rows), dtype=np.uint64)
        self.count += len(rows)
        arguments = self.index, self.writing, len(rows), ids, rows, self.dim
        return milliseconds(self.library.call, "index_add", *arguments)

    def search(self, query: Any) -> None:
        arguments = self.index, self.searching, self.desc, query, self.ids, self.scores, None
        self.library.call("index_search", *arguments)
        self.library.call("stream_synchronize", self.searching)

    def check_finds(self, row: Any, wanted: int) -> None:
        """A stored row must be its own best hit, with a cosine of 1."""
        self.search(row)
        checked(abs(float(self.scores[0]) - 1) + abs(int(self.ids[0]) - wanted))

    def save(self, path: ctypes.c_char_p) -> None:
        stream = self.library.make("stream_get", self.library.contexts[self.searching.value], 1)
        self.library.call("index_save", self.index, stream, path, None, None)
        self.library.destroy("stream", stream)


@contextmanager
def serving(library: Library, backend: str, dim: int) -> Iterator[Service]:
    service = Service(library, backend, dim)
    try:
        yield service
    finally:
        library.destroy("index", service.index)
        library.destroy("stream", service.writing)
        library.destroy("stream", service.searching)


def spread(times: list[float]) -> dict[str, float]:
    return {
        "median_ms": statistics.median(times),
        "p99_ms": float(np.percentile(times, 99)),
        "slowest_at": float(np.argmax(times)),
        "calls": len(times),
    }


def cpu_add_pause(library: Library) -> Result:
    """The rows' mean drifts, so that the index is recoded on the way."""
    size, dim, step = 500_000, 768, 100
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((size // 10, dim), np.float32)
    drift = rng.standard_normal(dim, np.float32) * 4 / size

    def rows_from(first: int) -> Any:
        rows = np.roll(noise[first % len(noise) :][:step], first // len(noise), 1)
        rows += drift * first
        return rows

    with serving(library, "cpu", dim) as service:
        adds = [service.add(rows_from(first)) for first in range(0, size, step)]
        service.check_finds(rows_from(size - step)[-1], size - 1)
    # The index has gone by now, so that the rows are never held twice.
    corpus = np.empty((size, dim), np.float32)
    for first in range(0, size, step):
        rows = rows_from(first)
        corpus[first : first + step] = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    search = statistics.median(
        milliseconds(lambda query: np.argpartition(corpus @ query, -10), row) for row in rows[:11]
    )
    measure = "over NumPy's search"
    return Result(max(adds) / search, measure, max(adds), search, "ms", more=spread(adds))
