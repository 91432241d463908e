"""The package in a process: odd arguments, threads and fork()."""

import contextlib
import inspect
import os
import signal
import subprocess
import sys
import threading

import cgrt
import numpy as np
import pytest

ODD = [
    *(None, True, -1, 0, 3, 2**64, 10**400, 1.5, float("nan"), "", "a\0", "\ud800", b"x"),
    *(object(), [], [[]], [None], [[1], [1, 2]], [[1, 2, 3]], [("a", "in", None)], {}, {1: 2}),
    *({"": None}, {"a": [1]}, {"t": [[[1]]]}, range(3), np.float32(1), np.empty((0, 0))),
    *(np.ones(3, "f4"), np.ones((2, 0), "f4"), np.ones((1, 1, 3)), np.array(["a"])),
]


def test_no_argument_gets_past_an_error(tmp_path, monkeypatch):
    """Each parameter of each call takes each odd value in turn."""
    monkeypatch.chdir(tmp_path)
    row = np.ones((1, 3), "f4")
    good = {"ids": [1], "vectors": row, "queries": row, "attributes": {"a": [1]}, "threshold": 0}
    good |= {"attribute": "a", "path": "x", "data": b"", "other": cgrt.Index(3), "corpus": row}
    good |= {"patterns": row, "inputs": row, "gates": row, "weights": None, "dims": [3], "dim": 3}
    spaces = {"": cgrt.Space(3), "t": cgrt.Space(3, tokens=True)}
    spaces |= {"o": cgrt.Space(3, optional=True), "s": cgrt.Space(3, sparse=True)}
    indexes = [
        cgrt.Index(spaces={name: space}, attributes={"a": kind}, device="cpu")
        for (name, space), kind in zip(
            spaces.items(), ["uint64", "int64", "float64", "uint64"], strict=True
        )
    ]
    calls = [cgrt.Index, cgrt.IdSet, cgrt.similarity, cgrt.hopfield, cgrt.fuse, cgrt.read_vectors]
    calls += [cgrt.knn, cgrt.Similarity, cgrt.Hopfield, cgrt.Fusion]
    for index in indexes:
        calls += [method for name, method in inspect.getmembers(index, callable) if name[0] != "_"]
    tried = 0
    for call in calls:
        names = inspect.signature(call).parameters
        for name in names:
            for value in ODD:
                for index in indexes:
                    index.upsert([1], row)
                arguments = {key: good[key] for key in names if key in good} | {name: value}
                if call is cgrt.Index and name != "attributes":
                    arguments["attributes"] = ["a"]
                if call.__name__.startswith("add_"):
                    arguments = dict.fromkeys(names, "new") | {name: value}
                if call is cgrt.knn and name != "rows":
                    arguments["rows"] = row
                with contextlib.suppress(cgrt.Error):
                    call(**arguments)
                tried += 1
    assert tried > 5000


@pytest.fixture(scope="module")
def large():
    rows = np.random.default_rng(1).random((20_000, 64), np.float32)
    index = cgrt.Index(64, device="cpu")
    index.add(range(len(rows)), rows)
    return index, rows


def test_threads_search_while_another_writes(device):
    index, done, wrong = cgrt.Index(2, "dot", device=device), threading.Event(), []
    index.add([0, 1], [[0, 0], [0, 0]])
    seen = set()

    def search():
        while not done.is_set():
            scores, _ = index.search(np.ones(2, "f4"), 2)
            seen.add(float(scores[0]))
            wrong.extend(scores[scores != scores[0]])

    threads = [threading.Thread(target=search) for _ in range(3)]
    for thread in threads:
        thread.start()
    for version in range(1, 100_000):
        index.replace([0, 1], [[version, 0], [0, version]])
        if len(seen) > 50:
            break
    done.set()
    for thread in threads:
        thread.join()
    assert len(seen) > 50 and not wrong


def test_a_call_releases_the_gil(large):
    index, rows = large
    go, ran = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(), ran.set()))
    thread.start()
    interval = sys.getswitchinterval()
    # Now the other thread can run only if this one lets it.
    sys.setswitchinterval(1000)
    try:
        go.set()
        any(index.search(rows[:100]) and ran.is_set() for _ in range(100))
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        thread.join()


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_gets_an_error_and_can_start_afresh():
    index = cgrt.Index(2, device="cpu")
    index.add([1], [[1, 0]])
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.alarm(60)
            for use in index.search, lambda row: index.upsert([2], row), index.score:
                with pytest.raises(cgrt.ForkedError, match="fork.*spawn"):
                    use(np.ones(2, "f4"), *([[1]] if use == index.score else []))
            del index, use
            fresh = cgrt.Index(2, device="cpu")
            fresh.add([5], [[1, 0]])
            status = int(fresh.search([1, 0], 1)[1][0] != 5)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0 and index.search([1, 0], 1)[1] == [1]


FORK_BESIDE_FIRST_CALLS = """
import os, signal, sys, threading, time
import cgrt, numpy

def use():
    index = cgrt.Index(2, attributes=["a"], device="cpu")
    index.add([1], [[1, 0]])
    assert index.search([1, 0], 1, where=[("a", "==", 0)])[1] == [1]
    cgrt.Index.from_bytes(index.to_bytes(), device="cpu").knn_graph()
    cgrt.similarity([1], [1], device="cpu")

sys.setswitchinterval(1e-5)
thread, children = threading.Thread(target=use), []
thread.start()
while thread.is_alive() and len(children) < 12:
    children.append(os.fork())
    if not children[-1]:
        signal.alarm(60)
        use()
        os._exit(0)
    time.sleep(0.0005)
assert children and not any([os.waitpid(child, 0)[1] for child in children])
"""


def test_a_child_works_if_it_was_forked_during_first_calls():
    subprocess.run([sys.executable, "-c", FORK_BESIDE_FIRST_CALLS], check=True)
