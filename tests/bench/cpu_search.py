"""Exact search on the CPU, beside the faster of faiss and NumPy; and pruning on real text."""

import importlib.util
import itertools
import os
import statistics
import tempfile
import time
from typing import Any

import hard_data
import numpy as np
import real_data
from cpu_kernels import SETTLE_SECONDS, host_us, rows
from harness import Library, await_training
from results import DIM, OFFSETS, Result, checked

K = 10
LOADS = 5


def build(library: Library, stream: Any, corpus: Any) -> Any:
    index = library.index(stream, corpus.shape[1])
    ids = np.arange(len(corpus), dtype=np.uint64)
    library.call("index_add", index, stream, len(corpus), ids, corpus, corpus.shape[1])
    await_training(lambda: library.is_training(index))
    return index


def find(library: Library, stream: Any, index: Any, queries: Any, k: int = K) -> tuple[Any, Any]:
    ids, scores = np.empty((len(queries), k), np.int64), np.empty((len(queries), k), np.float32)
    desc = library.struct("search_desc", query_count=len(queries), k=k)
    library.call("index_search", index, stream, desc, queries, ids, scores, None)
    library.call("stream_synchronize", stream)
    return ids, scores


def error_of(queries: Any, corpus: Any, ids: Any, scores: Any) -> float:
    exact = np.hstack([queries.astype(float) @ part.T for part in np.array_split(corpus, 20)])
    own, best = np.take_along_axis(exact, ids, 1), -np.sort(-exact, 1)[:, : ids.shape[1]]
    return float(max(abs(scores - own).max(), abs(own - best).max()))


def compare(library: Library, queries: Any, corpus: Any, count: int, k: int = K) -> Result:
    """Each side takes the same batches of `count` queries in turn. The rows have unit length."""
    batches = [queries[first : first + count] for first in range(0, len(queries), count)]
    turns = {side: itertools.cycle(batches) for side in ("ours", "numpy", "faiss")}
    stream = library.stream("cpu")
    index = build(library, stream, corpus)
    peers = {"numpy_us": lambda: np.argpartition(next(turns["numpy"]) @ corpus.T, -k, 1)}
    if importlib.util.find_spec("faiss"):
        flat = importlib.import_module("faiss").IndexFlatIP(corpus.shape[1])
        flat.add(corpus)
        peers["faiss_us"] = lambda: flat.search(next(turns["faiss"]), k)
    ours, *times = host_us(
        lambda: find(library, stream, index, next(turns["ours"]), k), *peers.values()
    )
    error = checked(error_of(batches[0], corpus, *find(library, stream, index, batches[0], k)))
    library.destroy("index", index)
    library.destroy("stream", stream)
    more = {"error": error, **dict(zip(peers, times, strict=True))}
    measure = "speed-up" if "faiss_us" in peers else "speed-up, no faiss"
    return Result(min(times) / ours, measure, ours, min(times), more=more)


def search(library: Library, count: int, size: int, k: int = K, dim: int = DIM) -> Result:
    results = []
    for offset in OFFSETS:
        # From one draw, since equal counts would give equal rows.
        everything = rows(size + count, dim, offset)
        results.append(compare(library, everything[size:], everything[:size], count, k))
    return min(results, key=lambda result: result.value)


def hard(library: Library, count: int, size: int, kinds: Any = hard_data.NAMED) -> Result:
    """The worst of these kinds of unit rows, with each one's speed-up beside it."""
    generator = np.random.default_rng(0)

    def normal(height: int, width: int) -> Any:
        return generator.standard_normal((height, width), dtype=np.float32)

    results = {}
    for kind in kinds:
        corpus, queries = hard_data.make(kind, normal, size, count, DIM)
        results[kind] = compare(library, queries, corpus, count)
    worst = min(results.values(), key=lambda result: result.value)
    worst.more.update({kind: result.value for kind, result in results.items()})
    return worst


def real(library: Library, count: int, size: int) -> Result:
    """For rows that were left out, with the other kinds' speed-ups beside it."""
    corpus, results = real_data.rows(size), {}
    for kind in real_data.KINDS:
        queries = real_data.queries(kind)
        results[kind] = compare(library, queries[: len(queries) // count * count], corpus, count)
    result = results[real_data.KINDS[0]]
    result.more |= {kind: each.value for kind, each in results.items()}
    result.more["corpus_rows"] = len(corpus)
    return result


def load_real(library: Library, size: int) -> Result:
    """From a cached file to the first answer. The two sides take turns."""
    faiss, cgrt = importlib.import_module("faiss"), importlib.import_module("cgrt")
    corpus, query = real_data.rows(size), real_data.queries()[:1]
    loaders = {"faiss": faiss.read_index, "ours": lambda path: cgrt.Index.load(path, device="cpu")}
    times: dict[str, list[float]] = {side: [] for side in loaders}
    with tempfile.TemporaryDirectory() as folder:
        index = cgrt.Index(dim=corpus.shape[1], device="cpu")
        index.add(np.arange(len(corpus)), corpus)
        index.save(os.path.join(folder, "ours"))
        del index
        flat = faiss.IndexFlatIP(corpus.shape[1])
        flat.add(corpus)
        faiss.write_index(flat, os.path.join(folder, "faiss"))
        for _, side in itertools.product(range(LOADS), loaders):
            time.sleep(SETTLE_SECONDS)
            begun = time.perf_counter()
            loaded = loaders[side](os.path.join(folder, side))
            scores, ids = loaded.search(query, K)
            times[side].append((time.perf_counter() - begun) * 1e3)
            del loaded
    more = {"error": checked(error_of(query, corpus, ids, scores)), "corpus_rows": len(corpus)}
    peer, ours = map(statistics.median, times.values())
    return Result(ours / peer, "times the peer's", ours, peer, "ms", more=more)


def real_text(library: Library, backend: str) -> Result:
    """How many rows pruning leaves."""
    queries, corpus = real_data.queries()[:100], real_data.rows()
    stream = library.stream(backend)
    index = build(library, stream, corpus)
    error = checked(error_of(queries, corpus, *find(library, stream, index, queries)))
    survivors = library.survivors(index, stream)
    library.destroy("index", index)
    library.destroy("stream", stream)
    more = {"error": error, "corpus_rows": len(corpus)}
    return Result(survivors, "survivors a query", survivors, None, "rows", more=more)
