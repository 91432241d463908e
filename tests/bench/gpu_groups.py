"""The best row of each of the best groups, beside a plain search, from and to host memory."""

import ctypes

import numpy as np
import torch
from gpu_retrieval import Index, K, Search, cosines, empty_index
from gpu_timing import clock_us, rows
from harness import Library
from results import DIM, OFFSETS, Result, checked

GROUP_ROWS = 20
# How much of a row is its group's: with more, a query's best rows fall in fewer groups.
LIKENESS = {"unrelated": 0.0, "alike": 1.0, "near_copies": 10.0}


def _measure(index: Index, size: int, offset: float, likeness: float) -> Result:
    groups = size // GROUP_ROWS
    corpus = rows(size, DIM, offset).view(groups, GROUP_ROWS, DIM)
    corpus = corpus.add_(rows(groups, DIM, offset)[:, None], alpha=likeness).view(size, DIM)
    index.add([corpus], np.arange(size, dtype=np.uint64) // GROUP_ROWS)
    query = rows(1, DIM, offset)
    exact = cosines(query, corpus)[0].cpu()
    on_host = [query.cpu()]
    plain = Search(index, on_host)
    grouped = Search(index, on_host, group_by=ctypes.addressof(index.attribute))
    ours, peer = clock_us(grouped), clock_us(plain)
    ids = grouped.ids[0]
    if len(torch.unique(ids // GROUP_ROWS)) != K:
        raise RuntimeError("the result is wrong: a group is in it twice")
    best = exact.view(groups, GROUP_ROWS).amax(1).topk(K).values
    checked(float(torch.maximum((exact[ids] - best).abs(), (grouped.scores - best).abs()).max()))
    return Result(ours / peer, "over a plain search", ours, peer)


def over_plain(library: Library, size: int) -> Result:
    """The worst of groups whose rows have nothing in common, half, or nearly all."""
    results = {}
    for name, likeness in LIKENESS.items():
        for offset in OFFSETS:
            with empty_index(library, [DIM]) as index:
                results[f"{name}_offset_{offset}"] = _measure(index, size, offset, likeness)
    worst = max(results.values(), key=lambda result: result.value)
    worst.more = {name: result.value for name, result in results.items()}
    return worst
