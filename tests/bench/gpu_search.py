"""Exact search on the GPU, beside PyTorch's fp32 product and topk."""

import ctypes
import functools
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gpu_peers
import hard_data
import numpy as np
import real_data
import torch
from gpu_timing import borrowed, clock_us, device_us, limits, rows, stream
from harness import Library, await_training
from real_search import corpus_of
from results import DIM, OFFSETS, Result, checked

PART = 500_000
# Real queries differ in how well they prune, so the mean of up to so many batches is taken.
REAL_BATCHES = 16
# One call with large host arrays warms neither side: staging blocks are pinned as they are needed.
HOST_WARM_UP_SECONDS = 0.2


@contextmanager
def indexed(
    library: Library,
    stream: Any,
    parts: Any,
    storage: str = "f32",
    dim: int = DIM,
    placement: str = "device",
) -> Iterator[Any]:
    space = library.struct(
        "space_config",
        dim=dim,
        storage=library.constant(f"dtype_{storage}"),
        placement=library.constant(f"placement_{placement}"),
    )
    schema = library.struct("index_schema", spaces=ctypes.addressof(space), space_count=1)
    index = library.make("index_create_with_schema", library.contexts[stream.value], schema)
    try:
        for number, part in enumerate(parts):
            ids = np.arange(len(part), dtype=np.uint64) + number * PART
            library.call("index_add", index, stream, len(part), ids, part, dim)
        yield index
    finally:
        library.destroy("index", index)


def timed_search(library: Library, stream: Any, index: Any, queries: Any, k: int) -> Any:
    ids = torch.zeros(len(queries), k, dtype=torch.int64, device="cuda")
    scores = torch.zeros(len(queries), k, device="cuda")
    desc = library.struct("search_desc", query_count=len(queries), k=k)
    arguments = index, stream, desc, queries, ids, scores, None
    return device_us(lambda: library.call("index_search", *arguments))[0], ids, scores


def error_of(queries: Any, corpus: Any, ids: Any, scores: Any) -> float:
    """The scores must be the best float64 ones, and those of their ids. Checks up to 64 queries."""

    def unit(vectors: Any) -> Any:
        return torch.nn.functional.normalize(vectors.double())

    step = max(1, len(queries) // 64)
    exact = torch.cat([unit(queries[::step]) @ unit(p).T for p in corpus.split(100_000)], 1)
    own, best = exact.gather(1, ids[::step]), exact.topk(ids.shape[1]).values
    return float(torch.maximum((scores[::step] - own).abs(), (own - best).abs()).max())


def rows_per_query(library: Library, stream: Any, index: Any) -> dict[str, float]:
    """How many rows the scan kept, and how many were then read in full."""
    seen = library.struct("search_profile")
    library.call("index_get_search_profile", index, stream, seen)
    queries = seen.coarse_queries + seen.fine_queries + seen.product_queries + seen.direct_queries
    return {"kept": seen.rows_kept / queries, "read": seen.rows_read / queries}


def time_ours(
    library: Library,
    batches: Sequence[Any],
    corpus: Any,
    k: int = 10,
    path: str = "auto",
    placement: str = "device",
) -> tuple[float, dict[str, float]]:
    """The mean time of a batch, and what else was seen."""
    parts, dim = corpus.split(PART), corpus.shape[1]
    with (
        borrowed(library, path) as stream,
        indexed(library, stream, parts, dim=dim, placement=placement) as index,
    ):
        await_training(lambda: library.is_training(index))
        runs = [timed_search(library, stream, index, batch, k) for batch in batches]
        more = rows_per_query(library, stream, index)
    times, ids, scores = zip(*runs, strict=True)
    error = error_of(torch.cat(list(batches)), corpus, torch.cat(ids), torch.cat(scores))
    return statistics.mean(times), {"error": checked(error), **more}


def compare(
    library: Library, batches: Sequence[Any], corpus: Any, k: int = 10, path: str = "auto"
) -> Result:
    ours, more = time_ours(library, batches, corpus, k, path)
    peer = device_us(lambda: (batches[0] @ corpus.T).topk(k))[0]
    return Result(peer / ours, "speed-up", ours, peer, "us", more=more)


def search(library: Library, count: int, size: int, k: int = 10, path: str = "auto") -> Result:
    results = []
    for offset in OFFSETS:
        queries, corpus = rows(count, DIM, offset), rows(size, DIM, offset)
        results.append(compare(library, [queries], corpus, k, path))
    worst = min(results, key=lambda result: result.value)
    floor = max(size * DIM / limits()["bytes"], count * size * DIM / limits()["fp16"])
    worst.share_of_limit = floor / worst.ours
    if path == "auto":
        worst.more |= gpu_peers.times(corpus, queries, k)
    return worst


def hard(library: Library, count: int, size: int, kinds: Any = hard_data.NAMED) -> Result:
    stream()
    normal = functools.partial(torch.randn, device="cuda")
    results = {}
    for kind in kinds:
        corpus, queries = hard_data.make(kind, normal, size, count, DIM)
        results[kind] = compare(library, [queries], corpus)
    worst = min(results.values(), key=lambda result: result.value)
    worst.more |= {kind: result.value for kind, result in results.items()}
    return worst


def host_rows(library: Library, count: int) -> Result:
    corpus = corpus_of(library).rows
    batches = corpus_of(library).batches(real_data.KINDS[0], count, on_device=True)[:REAL_BATCHES]
    near = time_ours(library, batches, corpus)[0]
    far, more = time_ours(library, batches, corpus, placement="host")
    return Result(far / near, "over device rows", far, near, more=more)


def host_to_host(library: Library, count: int, size: int, k: int, dim: int) -> Result:
    """By the clock, from queries in a NumPy array to results in two."""

    def once(offset: float) -> Result:
        queries, corpus = rows(count, dim, offset), rows(size, dim, offset)
        asked = queries.cpu().numpy()
        ids, scores = np.zeros((count, k), np.int64), np.zeros((count, k), np.float32)
        with borrowed(library) as stream, indexed(library, stream, [corpus], dim=dim) as index:
            desc = library.struct("search_desc", query_count=count, k=k)
            arguments = index, stream, desc, asked, ids, scores, None
            ours = clock_us(lambda: library.call("index_search", *arguments), HOST_WARM_UP_SECONDS)
        found = torch.from_numpy(ids).cuda(), torch.from_numpy(scores).cuda()
        more = {"error": checked(error_of(queries, corpus, *found))}
        peer = clock_us(
            lambda: [part.cpu() for part in (torch.from_numpy(asked).cuda() @ corpus.T).topk(k)],
            HOST_WARM_UP_SECONDS,
        )
        return Result(peer / ours, "speed-up", ours, peer, more=more)

    return min(map(once, OFFSETS), key=lambda result: result.value)


def memory(library: Library) -> Result:
    """By the driver's count of free memory, plus what the index says it holds on the host."""
    corpus = rows(1_000_000, DIM)
    with borrowed(library) as stream:
        before = torch.cuda.mem_get_info()[0]
        with indexed(library, stream, corpus.split(PART)) as index:
            info = library.struct("index_info")
            library.call("index_get_info", index, info)
            held = max(before - torch.cuda.mem_get_info()[0], info.bytes)
    raw = corpus.numel() * 4
    return Result(held / raw, "over fp32 rows", held / 1e6, raw / 1e6, "MB")


def growth(library: Library) -> Result:
    """Time against size, with rows stored as fp16. Each query is a stored row, so it must win."""
    more = {}
    for size in 100_000, 1_000_000, 10_000_000:
        first = rows(min(size, PART), DIM, OFFSETS[-1])
        parts = (rows(PART, DIM, OFFSETS[-1]) if i else first for i in range(max(1, size // PART)))
        with borrowed(library) as stream, indexed(library, stream, parts, "f16") as index:
            for count in 1, 64:
                time, ids, scores = timed_search(library, stream, index, first[:count], 10)
                checked(
                    float(
                        (scores[:, 0] - 1).abs().max()
                        + (ids[:, 0].cpu() - torch.arange(count)).abs().max()
                    )
                )
                more[f"{count}x{size}_us"] = time
    small, large = more["1x1000000_us"], more["1x10000000_us"]
    return Result(large / small, "over 1M rows", large, None, more=more)
