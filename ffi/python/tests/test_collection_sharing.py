"""One collection among threads and processes, some of which are killed."""

import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import cgrt
import pytest
from cgrt import _runs, _store, _view

WRITER = """
import cgrt, cgrt._store, sys
cgrt._store._COPIED_BYTES, cgrt._store._LOG_PAGES = 800, 50
path, name, first, count = *sys.argv[1:3], *map(int, sys.argv[3:])
notes = cgrt.Collection(path, 2, "dot", device="cpu")
for step in range(first, first + count):
    keys = [f"{name} {i}" for i in range(50)]
    notes.upsert(keys, [[step, 0]] * 50, [f"s{step}"] * 50, [{"step": step, "by": name}] * 50)
    print(step, flush=True)
"""


def start_writer(path, name, first, count):
    command = [sys.executable, "-c", WRITER, path, name, str(first), str(count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def step_of(notes, name):
    """A writer's 50 records always show one step."""
    hits = notes.search([1, 0], 100, where=[("by", "==", name)])
    (step,) = {hit.score for hit in hits} | {hit.metadata["step"] for hit in hits}
    assert len(hits) == 50
    return int(step)


def test_a_write_that_returned_survives_a_kill(tmp_path):
    path, chance = tmp_path / "notes.db", random.Random(5)
    for first in range(0, 600_000, 100_000):
        with start_writer(path, "a", first, 100_000) as writer:
            lines = [writer.stdout.readline()]
            time.sleep(chance.random() / 20)
            writer.kill()
            acknowledged = int([*lines, *writer.stdout][-1])
        with cgrt.Collection(path) as notes:
            step = step_of(notes, "a")
            assert step - acknowledged in (0, 1) and len(notes.search(k=99, text=f"s{step}")) == 50
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        db.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")


def test_processes_make_and_write_one_file(tmp_path, device):
    path = tmp_path / "notes.db"
    writers = {name: start_writer(path, name, 0, 30) for name in "abc"}
    notes = cgrt.Collection(path, 2, "dot", device=device)
    for lines in zip(*(writer.stdout for writer in writers.values()), strict=True):
        for name, line in zip(writers, lines, strict=True):
            assert step_of(notes, name) >= int(line)
    for name, writer in writers.items():
        with writer:
            assert (writer.wait(), step_of(notes, name)) == (0, 29)


@pytest.mark.parametrize("name", [None, "notes.db"])
def test_threads_see_their_writes_whole(name, tmp_path):
    notes = cgrt.Collection(name and tmp_path / name, 2, "dot")

    def work(name):
        keys = [f"{name} {i}" for i in range(50)]
        for step in range(15):
            notes.upsert(keys, [[step, 0]] * 50, metadata=[{"step": step, "by": name}] * 50)
            assert step_of(notes, name) == step
            assert notes.count() % 50 == 0
        return notes.remove(where=[("by", "==", name)])

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, "abcdef")) == [50] * 6
    assert notes.search([1, 0]) == []


def test_a_reader_loads_only_what_is_new(tmp_path, monkeypatch):
    for module in _store, _view:
        monkeypatch.setattr(module, "REMOVALS_KEPT", 5)
    writer, reader = (cgrt.Collection(tmp_path / "notes.db", 1, "dot") for _ in range(2))
    writer.upsert(map(str, range(100)), [[i] for i in range(100)])
    assert reader.count() == 100
    loaded, load = [], _runs.read_into
    monkeypatch.setattr(_runs, "read_into", lambda *given: loaded.extend(given[1]) or load(*given))
    top = 100
    for removed in 1, 4, 5, 30:
        writer.remove(map(str, range(top - removed, top)))
        top -= removed
        writer.upsert("0", [1000 + removed])
        assert [hit.score for hit in reader.search([1], 2)] == [1000 + removed, top - 1]
    assert len(loaded) == 4
    with closing(sqlite3.connect(tmp_path / "notes.db")) as db:
        assert db.execute("SELECT count(*) FROM removals").fetchall() == [(5,)]


@pytest.mark.parametrize("run, batch", [(1, 3), (7, 3), (7, 100), (1000, 16)])
def test_the_file_holds_just_the_vectors_of_its_records(run, batch, tmp_path, monkeypatch):
    monkeypatch.setattr(_runs, "RUN_BYTES", 8 * run)
    monkeypatch.setattr(_view, "_BATCH_ROWS", batch)
    path, chance, model = tmp_path / "notes.db", random.Random(run), {}
    writer, follower = (cgrt.Collection(path, 2, "dot", device="cpu") for _ in range(2))
    for step in range(30):
        keys = [str(key) for key in chance.sample(range(300), chance.choice([1, 20, 200]))]
        if step % 3 == 2:
            removed = [model.pop(key) for key in keys if key in model]
            assert writer.remove(keys, missing_ok=True) == len(removed)
        else:
            model |= {key: [1000 * step + int(key), step] for key in keys}
            writer.upsert(keys, [model[key] for key in keys])
        for reader in [follower, cgrt.Collection(path, device="cpu")] * (step % 2):
            found = {hit.key: hit.score for hit in reader.search([1, 0], 300)}
            assert found == {key: vector[0] for key, vector in model.items()}
        found = [record and record.vector.tolist() for record in writer.get(keys, missing_ok=True)]
        assert found == [model.get(key) for key in keys]
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("SELECT sum(length(vector)) FROM vectors").fetchone()[0] == 8 * len(model)


def test_a_load_that_was_stopped_goes_on(monkeypatch):
    monkeypatch.setattr(_view, "_BATCH_ROWS", 4)
    for owner, name in (_runs, "read_into"), (cgrt.Index, "upsert"):
        notes = cgrt.Collection(dim=1, metric="dot", fields={"n": int})
        notes.upsert(map(str, range(30)), [[n] for n in range(30)], None, [{"n": 1}] * 30)
        steps, step = iter([1, 1, 0]), getattr(owner, name)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(owner, name, lambda *given: 1 / next(steps) and step(*given))  # noqa: B023
            notes.count()
        notes.remove("3")
        found = notes.search([1], 30, where=[("n", "==", 1)])
        assert [hit.score for hit in found] == [n for n in range(29, -1, -1) if n != 3]


def test_a_load_works_once_the_main_thread_has_ended():
    script = """
import atexit, cgrt
@atexit.register
def count():
    notes = cgrt.Collection(dim=1, device="cpu")
    notes.upsert(map(str, range(5000)), [[1]] * 5000)
    print(notes.count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"5000\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it lowers a limit of SQLite's")
def test_large_metadata_is_loaded_in_smaller_batches():
    notes = cgrt.Collection(dim=1, fields={"n": int})
    metadata = [{"n": n, "note": "." * 300} for n in range(100)]
    notes.upsert(map(str, range(100)), [[1]] * 100, None, metadata)
    notes._store.reader.connection().setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000)
    assert notes.keys([("n", ">", 96)]) == ["97", "98", "99"]


def test_every_writer_keeps_the_words_that_a_reader_has_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "_TEXTS_A_STEP", 2)
    writer, reader = (cgrt.Collection(tmp_path / "notes.db", 1) for _ in range(2))
    writer.upsert([*"abcdef"], [[1]] * 6, ["tea"] * 5 + [None])
    writer.remove("b")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("cgrt._progress.Progress.show", lambda _, done, __: done and 1 / 0)
        reader.search(text="tea")
    assert [hit.key for hit in reader.search(text="tea")] == [*"acde"]
    writer.upsert([*"af"], [[1]] * 2, ["rain", "tea"])
    writer.remove("d")
    assert [hit.key for hit in reader.search(text="tea")] == [*"cef"]
    with closing(sqlite3.connect(tmp_path / "notes.db")) as db:
        db.execute("INSERT INTO words (words, rank) VALUES ('integrity-check', 1)")


def test_values_that_are_gone_are_forgotten(monkeypatch):
    monkeypatch.setattr(_view, "SPARE_VALUES", 8)
    notes = cgrt.Collection(dim=1, fields={"a": str})
    notes.upsert("stays", [1], metadata={"a": "old", "b": "old"})
    for i in range(60):
        notes.upsert("changes", [1], metadata={"a": str(i), "b": "new"})
        assert notes.keys([("b", "==", "old")]) == ["stays"]
        assert notes.keys([("a", "in", [str(i), str(i - 1)])]) == ["changes"]
    assert len(notes._view._columns["a"].numbered) < 15


def test_a_forked_child_keeps_its_writes_when_the_parent_closes(tmp_path):
    script = """
import cgrt, os, sys
notes = cgrt.Collection("notes.db", 1, "dot", device="cpu")
notes.upsert("parent", [1])
assert notes.count() == 1
(from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
if not os.fork():
    own = cgrt.Collection("notes.db", device="cpu")
    own.upsert("before", [2])
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    own.upsert("after", [3])
    os._exit(notes.count() != 3)
os.close(to_parent)
os.read(from_child, 1)
assert notes.count() == 2
notes.close()
os.write(to_child, b".")
sys.exit(os.wait()[1] != 0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)
    assert cgrt.Collection(tmp_path / "notes.db").keys() == ["parent", "before", "after"]


def test_large_writes_keep_the_log_short_and_leave_one_file(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(_store, "_COPIED_BYTES", 1)
    monkeypatch.setattr(_store, "_LOG_PAGES", 30)
    path, rows = tmp_path / "notes.db", rng.random((60, 100, 256), "f4")
    notes = cgrt.Collection(path, 256)
    for step, batch in enumerate(rows):
        notes.upsert([f"{step} {i}" for i in range(100)], batch)
        notes._store._copier._thread.join()
    assert (tmp_path / "notes.db-wal").stat().st_size < rows.nbytes / 2
    notes.upsert("last", rows[0, 0])
    del notes
    assert list(tmp_path.iterdir()) == [path]
    with cgrt.Collection(path) as notes:
        assert [each.vector.tolist() for each in notes.get(notes.keys()[:-1])] == rows.reshape(
            -1, 256
        ).tolist()


def test_a_full_disk_changes_nothing(tmp_path):
    notes = cgrt.Collection(tmp_path / "notes.db", 1)
    notes.upsert("a", [1], "kept")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(cgrt.FileError, match="notes.db"):
            notes.upsert(["a", "b"], [[1], [1]], ["lost", "." * (1 << 21)])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    notes.upsert("c", [1])
    assert [hit.text for hit in notes.search([1])] == ["kept", None]


def test_ctrl_c_stops_the_wait_for_another_writer(tmp_path):
    notes = cgrt.Collection(tmp_path / "notes.db", 1)

    def interrupt():
        time.sleep(0.3)
        count = notes.count()
        os.kill(os.getpid(), signal.SIGINT)
        return count

    with closing(sqlite3.connect(tmp_path / "notes.db")) as other, ThreadPoolExecutor() as pool:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(KeyboardInterrupt):
            counted = pool.submit(interrupt)
            notes.upsert("stopped", [1])
    notes.upsert("later", [1])
    assert (counted.result(), notes.keys()) == (0, ["later"])
