"""Exact search on the CPU, beside the faster of faiss and NumPy; and the filter on real text."""

import os
from typing import Any

import numpy as np
from binding import Library
from cpu_kernels import host_us, rows
from results import DIM, OFFSETS, Result, checked

K = 10


def build(library: Library, stream: Any, corpus: Any) -> Any:
    index = library.index(stream, corpus.shape[1])
    ids = np.arange(len(corpus), dtype=np.uint64)
    library.call("index_add", index, stream, len(corpus), ids, corpus, corpus.shape[1])
    return index


def find(library: Library, stream: Any, index: Any, queries: Any) -> tuple[Any, Any]:
    ids, scores = np.empty((len(queries), K), np.int64), np.empty((len(queries), K), np.float32)
    desc = library.struct("search_desc", query_count=len(queries), k=K)
    library.call("index_search", index, stream, desc, queries, ids, scores, None)
    library.call("stream_synchronize", stream)
    return ids, scores


def error_of(queries: Any, corpus: Any, ids: Any, scores: Any) -> float:
    exact = np.hstack([queries.astype(float) @ part.T for part in np.array_split(corpus, 20)])
    own, best = np.take_along_axis(exact, ids, 1), -np.sort(-exact, 1)[:, :K]
    return float(max(abs(scores - own).max(), abs(own - best).max()))


def search_once(library: Library, count: int, size: int, offset: float) -> Result:
    import faiss

    queries, corpus = rows(count, DIM, offset), rows(size, DIM, offset)
    stream = library.stream("cpu")
    index = build(library, stream, corpus)
    flat = faiss.IndexFlatIP(DIM)
    flat.add(corpus)
    ours, by_faiss, by_numpy = host_us(
        lambda: find(library, stream, index, queries),
        lambda: flat.search(queries, K),
        lambda: np.argpartition(queries @ corpus.T, -K, 1),
    )
    error = checked(error_of(queries, corpus, *find(library, stream, index, queries)))
    library.destroy("index", index)
    library.destroy("stream", stream)
    peer, more = min(by_faiss, by_numpy), {"faiss_us": by_faiss, "numpy_us": by_numpy}
    return Result(peer / ours, "speed-up", ours, peer, more={"error": error, **more})


def search(library: Library, count: int, size: int) -> Result:
    results = [search_once(library, count, size, offset) for offset in OFFSETS]
    return min(results, key=lambda result: result.value)


def real_text(library: Library, backend: str) -> Result:
    """Every hundredth embedding is a query, and the rest are the corpus."""
    path = os.environ["CGRT_BENCH_EMBEDDINGS"]
    everything = np.fromfile(path, "<f4", offset=8).reshape(np.fromfile(path, "<u4", 2))
    queries, corpus = everything[::100].copy(), np.delete(everything, np.s_[::100], 0)
    stream = library.stream(backend)
    index = build(library, stream, corpus)
    error = checked(error_of(queries, corpus, *find(library, stream, index, queries)))
    survivors = library.survivors(index, stream)
    library.destroy("index", index)
    library.destroy("stream", stream)
    more = {"error": error, "corpus_rows": len(corpus)}
    return Result(survivors, "survivors a query", survivors, None, "rows", more=more)
