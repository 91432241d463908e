"""Ctrl-C stops long work, and a call that raises for it has changed nothing."""

import os
import pty
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import cgrt
import numpy as np
import pytest

ROWS = np.random.default_rng(1).random((20_000, 64), np.float32)


@pytest.fixture(autouse=True)
def interruptible():
    """A process that a shell started in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def press_ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)


def filled(first_id=0):
    index = cgrt.Index(64, device="cpu")
    index.add(range(first_id, first_id + len(ROWS)), ROWS)
    return index


@pytest.fixture(scope="module")
def large():
    return filled()


WORK = {
    "search": lambda index, _: index.search(np.tile(ROWS, (20, 1))),
    "range_search": lambda index, _: index.range_search(np.tile(ROWS, (20, 1)), 2),
    "knn_graph": lambda index, _: index.knn_graph(),
    "similarity": lambda *_: cgrt.hopfield(ROWS[:999], ROWS, steps=99, device="cpu"),
    "add": lambda index, _: index.add(np.arange(len(ROWS)) + len(ROWS), ROWS),
    "remove": lambda index, _: index.remove(range(9000)),
    "merge": lambda index, other: index.merge(other),
    "optimize": lambda index, _: index.optimize(),
    "save": lambda index, _: index.save("x"),
    "load": lambda index, _: index.load("whole"),
    "to_bytes": lambda index, _: index.to_bytes(),
}


@pytest.mark.parametrize("work", WORK)
def test_ctrl_c_stops_long_work_and_changes_nothing(work, large, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    large.save("whole")
    other = filled(len(ROWS)) if work == "merge" else None
    monkeypatch.setattr("cgrt._progress.Progress.show", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        WORK[work](large, other)
    monkeypatch.undo()
    assert len(large) == len(ROWS) and os.listdir(tmp_path) == ["whole"]
    assert large.search(ROWS[5], 1)[1] == [5]


def assert_raises_or_commits(write, last_written):
    """Presses Ctrl-C at moments from the start of write(number) to well past its end."""
    if sys.version_info < (3, 11):
        pytest.skip("Python looks for signals on each return")
    outcomes, start = set(), time.monotonic()
    write(0)
    seconds = time.monotonic() - start
    before = signal.signal(signal.SIGALRM, press_ctrl_c)
    try:
        for attempt in range(1, 200):
            last, returned = last_written(), False
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-6 + seconds * (attempt / 150) ** 3)
                write(attempt)
                returned = True
                for _ in range(5000):
                    time.sleep(0.001)
            assert last_written() == (attempt if returned else last)
            outcomes.add(returned)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert outcomes == {False, True}


@pytest.mark.parametrize("count", [1, 2000])
def test_a_write_either_raises_or_commits(count, device):
    index, ids = cgrt.Index(64, device=device), np.arange(count)
    index.add(ids, ROWS[:count])
    assert_raises_or_commits(lambda n: index.replace(ids, ROWS[:count], mark=n), lambda: index.mark)


@pytest.mark.parametrize("name", [None, "notes.db"])
def test_a_collection_either_raises_or_commits(name, tmp_path):
    notes = cgrt.Collection(name and tmp_path / name, 1, device="cpu")
    with ThreadPoolExecutor(1) as other:  # It would wait for a lock that was left held.
        assert_raises_or_commits(
            lambda n: notes.upsert("a", [n]),
            lambda: other.submit(notes.get, "a").result(10).vector[0],
        )
    keys = [str(n) for n in range(200)]
    notes.upsert(keys, [[1]] * 200)
    notes.remove("a")
    assert_raises_or_commits(
        lambda n: notes.remove(keys[n]), lambda: max(map(int, {*keys} - {*notes.keys()}))
    )


def test_a_write_that_is_being_logged_commits():
    index, returned = cgrt.Index(2, device="cpu"), False
    with pytest.raises(KeyboardInterrupt):
        index.add([1], [[1, 0]], log=lambda: press_ctrl_c() or 8)
        returned = True
        time.sleep(0)
        signal.pthread_sigmask(signal.SIG_BLOCK, [])
    assert (len(index), index.mark) == (1, 8)
    assert returned or sys.version_info < (3, 11)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("row", [ROWS[:1], ROWS[:1].tolist()], ids=["array", "list"])
def test_ctrl_c_ends_a_short_write_only_while_it_waits(row, monkeypatch):
    index = cgrt.Index(64, device="cpu")
    has_turn, may_commit = threading.Event(), threading.Event()

    def log():
        has_turn.set()
        return int(may_commit.wait(10))

    monkeypatch.setattr("cgrt._progress.Progress.show", press_ctrl_c)
    other = threading.Thread(target=lambda: index.add([1], row, log=log))
    other.start()
    assert has_turn.wait(10)
    with pytest.raises(KeyboardInterrupt):
        index.add([2], row)
    may_commit.set()
    other.join()
    index.add([3], row)
    assert (index.ids().tolist(), index.mark) == ([1, 3], 1)


def test_ctrl_c_ends_the_wait_for_a_file(tmp_path, monkeypatch):
    with cgrt.lock_file(tmp_path / "x"):
        monkeypatch.setattr("cgrt._progress.Progress.show", press_ctrl_c)
        with pytest.raises(KeyboardInterrupt), cgrt.lock_file(tmp_path / "x"):
            pass


SLOW_SEARCH = """
import cgrt, cgrt._progress, numpy, os
cgrt._progress.QUIET_SECONDS = 0
show = cgrt._progress.Progress.show
index = cgrt.Index(64, device="cpu")
index.add(range(20_000), numpy.random.random((20_000, 64)))
cgrt._progress.Progress.show = lambda *given: (show(*given), os._exit(0))
index.search(numpy.ones((400_000, 64)))
os._exit(1)
"""


def test_progress_shows_on_a_terminal_only():
    terminal, other_end = pty.openpty()
    subprocess.run([sys.executable, "-c", SLOW_SEARCH], stderr=other_end, check=True)
    os.write(other_end, b"\n")
    assert b" of 400000 rows" in os.read(terminal, 4096)
    assert not subprocess.run([sys.executable, "-c", SLOW_SEARCH], capture_output=True).stderr
