"""Exact search on the GPU, beside PyTorch's fp32 product and topk."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from binding import Library
from gpu_timing import borrowed, device_us, limits, rows
from results import DIM, OFFSETS, Result, checked

PART = 500_000


@contextmanager
def indexed(library: Library, stream: Any, parts: Any, half: bool = False) -> Iterator[Any]:
    index = library.index(stream, DIM, half)
    try:
        for number, part in enumerate(parts):
            ids = np.arange(len(part), dtype=np.uint64) + number * PART
            library.call("index_add", index, stream, len(part), ids, part, DIM)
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
    step = max(1, len(queries) // 64)
    exact = torch.cat([queries[::step].double() @ p.double().T for p in corpus.split(100_000)], 1)
    own, best = exact.gather(1, ids[::step]), exact.topk(ids.shape[1]).values
    return float(torch.maximum((scores[::step] - own).abs(), (own - best).abs()).max())


def search_once(
    library: Library, count: int, size: int, k: int, path: str, offset: float
) -> Result:
    queries, corpus = rows(count, DIM, offset), rows(size, DIM, offset)
    with borrowed(library, path) as stream, indexed(library, stream, corpus.split(PART)) as index:
        ours, ids, scores = timed_search(library, stream, index, queries, k)
        more = {"error": checked(error_of(queries, corpus, ids, scores))}
        more["survivors"] = library.survivors(index, stream)
    peer = device_us(lambda: (queries @ corpus.T).topk(k))[0]
    halves = queries.half(), corpus.half()
    more["peer_fp16_us"] = device_us(lambda: (halves[0] @ halves[1].T).topk(k))[0]
    floor = max(size * DIM / limits()["bytes"], count * size * DIM / limits()["fp16"])
    return Result(peer / ours, "speed-up", ours, peer, "us", floor / ours, more)


def search(library: Library, count: int, size: int, k: int = 10, path: str = "auto") -> Result:
    results = [search_once(library, count, size, k, path, offset) for offset in OFFSETS]
    return min(results, key=lambda result: result.value)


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
    torch.cuda.empty_cache()  # earlier cases leave too little of an 80 GB card
    more = {}
    for size in 100_000, 1_000_000, 10_000_000:
        first = rows(min(size, PART), DIM, OFFSETS[-1])
        parts = (rows(PART, DIM, OFFSETS[-1]) if i else first for i in range(max(1, size // PART)))
        with borrowed(library) as stream, indexed(library, stream, parts, half=True) as index:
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
    return Result(large / small, "10M over 1M", large, None, more=more)
