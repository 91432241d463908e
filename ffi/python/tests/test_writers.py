"""Beside other writers, a call reads one moment and no row is lost."""

import contextlib
import itertools
import pickle
import subprocess
import sys
import threading

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_array_equal


@contextlib.contextmanager
def writing(write):
    """Calls write(1), write(2) and so on, from another thread."""
    done = threading.Event()

    def work():
        for version in itertools.takewhile(lambda _: not done.is_set(), itertools.count(1)):
            write(version)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def versions_seen(count, read):
    """Reads until writes have fallen between that many of the reads."""
    seen = set()
    for _ in range(100_000):
        seen.add(float(read()))
        if len(seen) == count:
            return True
    return False


def test_get_reads_every_space_at_one_moment(device):
    spaces = {"a": cgrt.Space(1), "b": cgrt.Space(1), "t": cgrt.Space(1, tokens=True)}
    index = cgrt.Index(spaces=spaces, device=device)

    def write(version):
        index.upsert([1], {"a": [version], "b": [version], "t": [[[version]] * (1 + version % 7)]})

    def read():
        row = index.get(1)
        version = int(row["a"][0])
        assert row["b"] == version and row["t"].tolist() == [[version]] * (1 + version % 7)
        return version

    write(0)
    with writing(write):
        assert versions_seen(100, read)


def test_a_large_batch_reads_one_moment(device):
    index, queries = cgrt.Index(1, "dot", device=device), np.ones((9000, 1), "f4")
    index.add([1], [0])

    def read():
        for scores in (
            index.search(queries, 1)[0],
            index.score(queries, [1]),
            index.range_search(queries, -1)[1],
        ):
            assert scores.size == len(queries) and scores.min() == scores.max()
        return scores.max()

    with writing(lambda version: index.replace([1], [version])):
        assert versions_seen(4, read)


def test_a_graph_names_its_lines(device):
    """Rows lie on a line at their ids, so each one's nearest has the id before its own."""
    index = cgrt.Index(1, "l2", device=device)
    index.add(range(300), np.arange(300)[:, None])

    def read():
        _, ids = graph = index.knn_graph(1)
        assert_array_equal(ids[1:, 0] + 1, graph.row_ids[1:])
        return graph.row_ids[0]

    with writing(lambda step: (index.remove(step - 1), index.add(step + 299, [step + 299]))):
        assert versions_seen(10, read)


def test_a_snapshot_stays_as_it_was(device):
    index = cgrt.Index(2, device=device)
    index.add([1, 2], np.eye(2), mark=1)
    before = index.snapshot()
    index.remove(2, mark=2)
    assert (index.next_id, len(index)) == (3, 1)
    del index
    assert (before.ids().tolist(), before.mark, before.search([0, 1], 1)[1]) == ([1, 2], 1, [2])
    with pytest.raises(cgrt.ArgumentError, match="snapshot"):
        before.remove(1)


def test_a_log_has_the_order_of_the_commits(device):
    index, log, saves = cgrt.Index(1, "dot", device=device), [], []

    def add(id):
        index.add([id], [[id]], log=lambda: log.append(id) or len(log))

    def writer(first):
        for id in range(first, 200, 4):
            add(id)
            saves.append(index.to_bytes())

    threads = [threading.Thread(target=writer, args=[first]) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with pytest.raises(cgrt.ArgumentError):
        add(0)
    with pytest.raises(ZeroDivisionError):
        index.remove(0, log=lambda: 1 // 0)
    assert len(log) == len(index) == len(saves) == 200
    for saved in saves:
        loaded = cgrt.Index.from_bytes(saved, device="cpu")
        assert loaded.ids().tolist() == sorted(log[: loaded.mark])


def test_a_save_notices_another_writer(device, tmp_path):
    path = tmp_path / "x.index"
    cgrt.Index(1, device=device).save(path)
    first, second = (cgrt.Index.load(path, device=device) for _ in range(2))
    first.add(1, [1])
    first.save(path)
    second.add(2, [1])
    with pytest.raises(cgrt.ConflictError):
        second.save(path)
    assert cgrt.Index.load(path).ids() == [1]
    second.save(path, overwrite=True)
    assert cgrt.Index.load(path).ids() == [2]


ADDER = """
import cgrt
for _ in range(20):
    with cgrt.lock_file("x.index"):
        index = cgrt.Index.load("x.index", device="cpu")
        index.add(index.next_id, [1])
        index.save("x.index")
"""


def test_processes_take_turns_at_a_file(tmp_path):
    cgrt.Index(1, device="cpu").save(tmp_path / "x.index")
    adders = [subprocess.Popen([sys.executable, "-c", ADDER], cwd=tmp_path) for _ in range(2)]
    assert [adder.wait() for adder in adders] == [0, 0]
    assert len(cgrt.Index.load(tmp_path / "x.index")) == 40


def test_each_space_keeps_its_placement(device):
    def places(index):
        return [space.rows for space in index.spaces.values()]

    spaces = {"a": cgrt.Space(1, rows="host"), "b": cgrt.Space(1)}
    index = cgrt.Index(spaces=spaces, device=device)
    assert places(pickle.loads(pickle.dumps(index))) == ["host", "device"]
    for rows, want in ("device", ["device"] * 2), ({"b": "host"}, ["host"] * 2):
        assert places(cgrt.Index.from_bytes(index.to_bytes(), rows, device)) == want
