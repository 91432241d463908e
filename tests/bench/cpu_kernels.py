"""The CPU backend beside NumPy. Both use every processor that the process may."""

import ctypes
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from harness import Library
from results import BETA, DIM, EXPERT_DIMS, Result, checked

ROUNDS, CALLS = 5, 5
# Threads spin after a call, OpenMP's for 0.2 s, and would take the cores from the next side.
SETTLE_SECONDS = 0.25


def rows(count: int, dim: int, offset: float = 2.0) -> Any:
    values = np.random.default_rng(count).standard_normal((count, dim), dtype=np.float32)
    values += offset * np.random.default_rng(0).standard_normal(dim, dtype=np.float32)
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def host_us(*calls: Callable[[], object]) -> list[float]:
    """Each call's median time, from rounds that take turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, seen in zip(calls, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            call()
            for _ in range(CALLS):
                begun = time.perf_counter()
                call()
                seen.append((time.perf_counter() - begun) * 1e6)
    return [statistics.median(seen) for seen in times]


def compare(
    library: Library,
    stream: Any,
    call: tuple[Any, ...],
    peer: Callable[[], object],
    got: Any,
    want: Any,
) -> Result:
    def ours() -> None:
        library.call(*call)
        library.call("stream_synchronize", stream)

    ours_us, peer_us = host_us(ours, peer)
    library.destroy("stream", stream)
    error = checked(float((abs(got - want).max(1) / abs(want).max(1)).max()))
    return Result(peer_us / ours_us, "speed-up", ours_us, peer_us, more={"error": error})


def softmax(scores: Any, axis: int) -> Any:
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def similarity(library: Library, count: int, corpus_count: int) -> Result:
    queries, corpus = rows(count + 1, DIM)[1:], rows(corpus_count, DIM)
    scores, dots = np.empty((2, count, corpus_count), np.float32)
    desc = library.struct("similarity_desc", query_count=count, corpus_count=corpus_count, dim=DIM)
    stream = library.stream("cpu")
    call = "similarity_compute", stream, desc, queries, None, corpus, None, scores
    want = queries.astype(np.float64) @ corpus.T
    return compare(library, stream, call, lambda: np.matmul(queries, corpus.T, dots), scores, want)


def hopfield(library: Library, count: int, pattern_count: int) -> Result:
    queries, patterns = rows(count, DIM), rows(pattern_count, DIM)
    output = np.empty_like(queries)
    shape = {"query_count": count, "pattern_count": pattern_count, "dim": DIM}
    desc = library.struct("hopfield_desc", beta=BETA, **shape)
    stream = library.stream("cpu")

    def update(states: Any) -> Any:
        return softmax(BETA * (states @ patterns.T), 1) @ patterns

    call = "hopfield_compute", stream, desc, queries, patterns, output, None, None
    want = update(queries.astype(np.float64))
    result = compare(library, stream, call, lambda: update(queries), output, want)
    result.more["patterns_per_second"] = count * pattern_count / result.ours * 1e6
    return result


def fuse(library: Library, batch: int) -> Result:
    inputs, weights = rows(batch, sum(EXPERT_DIMS)), rows(sum(EXPERT_DIMS), DIM)
    gates, output = rows(len(EXPERT_DIMS), DIM) * 40, np.empty((batch, DIM), np.float32)
    exact = np.repeat(softmax(gates.astype(np.float64), 0), EXPERT_DIMS, 0) * weights
    folded = exact.astype(np.float32)
    dims = (ctypes.c_uint64 * len(EXPERT_DIMS))(*EXPERT_DIMS)
    experts = {"expert_count": len(dims), "expert_dims": ctypes.addressof(dims)}
    desc = library.struct("fusion_desc", batch=batch, output_dim=DIM, **experts)
    stream = library.stream("cpu")
    handle = library.make("fusion_create", stream, desc, gates, weights)
    call = "fusion_run", handle, stream, desc, inputs, output
    result = compare(library, stream, call, lambda: inputs @ folded, output, inputs @ exact)
    library.destroy("fusion", handle)
    result.more["samples_per_second"] = batch / result.ours * 1e6
    return result
