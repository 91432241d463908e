"""One query or row from Python: what the package adds, and how it compares with faiss."""

import importlib
import itertools
import os
import subprocess
import tempfile
from ctypes import CDLL
from typing import Any

import numpy as np
from cpu_kernels import host_us, rows
from harness import Library
from results import Result, checked

DIM, K, REPEATS = 384, 10, 200
# The same searches with no Python between them.
LOOP = """#include <cgrt/cgrt.h>
cgrt_error *search(cgrt_index *index, cgrt_stream *stream, cgrt_search_desc *desc, float *query) {
    uint64_t ids[K];
    float scores[K];
    for (int i = 0; i < REPEATS; i++) {
        CGRT_CHECK(cgrt_index_search(index, stream, desc, query, ids, scores, 0));
        CGRT_CHECK(cgrt_stream_synchronize(stream));
    }
    return 0;
}"""


def indexed(corpus: Any) -> Any:
    index = importlib.import_module("cgrt").Index(DIM, "dot", device="cpu")
    index.add(np.arange(len(corpus)), corpus)
    return index


def repeated(search: Any, query: Any) -> Any:
    def call() -> None:
        for _ in range(REPEATS):
            search(query, K)

    return call


def error_of(index: Any, query: Any, corpus: Any) -> float:
    exact = corpus.astype(float) @ query[0]
    scores, ids = index.search(query[0], K)
    return float(max(abs(scores - exact[ids]).max(), abs(scores + np.sort(-exact)[:K]).max()))


def compiled_loop(library: Library) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"-DK={K}", f"-DREPEATS={REPEATS}", f"-I{library.prefix}/include"]
        output = [
            "-shared",
            "-fPIC",
            "-o",
            f"{folder}/loop.so",
            f"{library.prefix}/lib/libcgrt.so.0",
        ]
        command = [os.environ.get("CC", "cc"), "-O2", "-xc", "-", "-xnone", *flags, *output]
        subprocess.run(command, input=LOOP, text=True, check=True)
        return CDLL(f"{folder}/loop.so").search


def overhead(library: Library) -> Result:
    """The index is tiny, so that the search's own time and its spread hide nothing."""
    corpus, query = rows(16, DIM), rows(1, DIM)
    index, stream = indexed(corpus), library.stream("cpu")
    native = library.index(stream, DIM, metric="dot")
    library.call("index_add", native, stream, 16, np.arange(16, dtype=np.uint64), corpus, DIM)
    desc, loop = library.struct("search_desc", query_count=1, k=K), compiled_loop(library)

    def in_c() -> None:
        library.invoke(loop, native, stream, desc, query)

    ours, peer = (total / REPEATS for total in host_us(repeated(index.search, query), in_c))
    library.destroy("index", native)
    library.destroy("stream", stream)
    more = {"error": checked(error_of(index, query, corpus))}
    return Result(ours - peer, "us added", ours, peer, more=more)


def search(_: Library, size: int) -> Result:
    import faiss

    corpus, query = rows(size, DIM), rows(1, DIM)
    index, flat = indexed(corpus), faiss.IndexFlatIP(DIM)
    flat.add(corpus)
    totals = host_us(repeated(index.search, query), repeated(flat.search, query))
    ours, peer = (total / REPEATS for total in totals)
    more = {"error": checked(error_of(index, query, corpus))}
    return Result(peer / ours, "speed-up", ours, peer, more=more)


def add_one(_: Library) -> Result:
    """Each side grows from 10,000 rows, and makes its call as its manual shows."""
    import faiss

    corpus, added = rows(10_000, DIM), rows(REPEATS, DIM)
    index, flat = indexed(corpus), faiss.IndexFlatIP(DIM)
    flat.add(corpus)
    singles, ids = list(added[:, None]), itertools.count(len(corpus))

    def ours() -> None:
        for row in singles:
            index.add([next(ids)], row)

    def peer() -> None:
        for row in singles:
            flat.add(row)

    ours_us, peer_us = (total / REPEATS for total in host_us(ours, peer))
    stored = flat.reconstruct_n(0, flat.ntotal)
    if len(index) != len(stored):
        raise RuntimeError(f"the index has {len(index)} rows, and faiss {len(stored)}")
    more = {"error": checked(error_of(index, added, stored))}
    return Result(ours_us / peer_us, "over faiss", ours_us, peer_us, more=more)
