"""Saving one row's change, beside the least that any log costs."""

import ctypes
import os
import statistics
import tempfile
import time

import numpy as np
from harness import Library
from results import Result

DIM, BATCH, ROUNDS = 768, 20_000, 300


def save_one_change(library: Library, rows: int) -> Result:
    rng = np.random.default_rng(1)
    stream = library.stream("cpu")
    index = library.index(stream, DIM)
    auto = library.constant("auto")
    for first in range(0, rows, BATCH):
        ids = np.arange(first, first + BATCH, dtype=np.uint64)
        library.call("index_add", index, stream, BATCH, ids, rng.random((BATCH, DIM), "f4"), auto)
    added = rng.random((ROUNDS, DIM), "f4")
    ids = np.arange(rows, rows + ROUNDS, dtype=np.uint64)
    ours, peer = [], []
    # Not in /tmp, where a sync may be free.
    with tempfile.TemporaryDirectory(dir=".") as folder, open(f"{folder}/log", "ab", 0) as log:
        path = ctypes.create_string_buffer(os.fsencode(f"{folder}/index"))
        changes = library.constant("save_changes")
        desc = library.struct("save_desc", path=ctypes.addressof(path), flags=changes)
        begun = time.perf_counter()
        library.call("index_save_to", index, stream, desc, None)
        whole = time.perf_counter() - begun
        for i, row in enumerate(added):
            library.call("index_add", index, stream, 1, ids[i:], row, auto)
            begun = time.perf_counter()
            library.call("index_save_to", index, stream, desc, None)
            between = time.perf_counter()
            log.write(row)
            os.fdatasync(log.fileno())
            peer.append(time.perf_counter() - between)
            ours.append(between - begun)
        library.destroy("index", index)
        index = library.make("index_load", stream, path, None, None)
    stored = np.empty_like(added)
    library.call("index_get", index, stream, ROUNDS, ids, stored, auto)
    library.destroy("index", index)
    library.destroy("stream", stream)
    if not np.array_equal(stored, added):
        raise RuntimeError("the file does not hold the rows that were added")
    ours_us, peer_us = statistics.median(ours) * 1e6, statistics.median(peer) * 1e6
    return Result(ours_us / peer_us, "times the peer's", ours_us, peer_us, more={"whole_s": whole})
