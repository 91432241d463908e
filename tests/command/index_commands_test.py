#!/usr/bin/env python3
"""Changing an index with the command, and searching it under filters, against NumPy in float64."""

import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from support import tap
from support.command import COMMAND, backends, cosines, refuses, run

rng = np.random.default_rng(6)
ROWS, QUERIES = (rng.normal(size=(count, 8)).astype("f4") for count in (200, 5))
IDS = np.uint64(2**63 - 100) + rng.permutation(200).astype("u8")
ORDER = np.argsort(IDS)
SESSIONS = rng.integers(0, 8, 200)
TAGS = "--ids", "ids.txt", "--attribute", "session=sessions.npy"


def write_list(path, numbers):
    Path(path).write_text("".join(f"{number}\n" for number in numbers))
    return path


def ids_in(path, **options):
    return [int(line) for line in run("index", "ids", path, **options).stdout.splitlines()]


def is_best(lists, scores, allowed, k, threshold=-2):
    """`allowed` is [queries][rows], or one row of that."""
    right = len(lists) == len(scores)
    for found, row, passing in zip(
        lists, scores, np.broadcast_to(allowed, scores.shape), strict=False
    ):
        best = [i for i in np.argsort(-row) if passing[i] and row[i] >= threshold][:k]
        right &= found["ids"] == IDS[best].tolist() and np.allclose(found["scores"], row[best])
    return right


def test_filters(backend):
    run("index", "build", "rows.npy", "-o", "x.index", *TAGS, "--rows", "host", backend=backend)
    scores, some = cosines(QUERIES, ROWS), np.arange(200) % 3 == 0
    write_list("some.txt", [*IDS[some], 12345])
    for words, allowed in [
        ([], True),
        (["--where", "session==3"], SESSIONS == 3),
        (["--where", "session >= 2", "--where", "session<5"], (SESSIONS >= 2) & (SESSIONS < 5)),
        (["--where", "session!=0", "--where", "session<=1"], SESSIONS == 1),
        (["--where", "session in [1, 6]"], np.isin(SESSIONS, [1, 6])),
        (["--where", "session all_bits 0x6"], SESSIONS >= 6),
        (["--where", "session>99"], False),
        (["--exclude", "some.txt"], ~some),
        (["--among", "some.txt", "--rows", "host"], some),
        (["--among", write_list("none.txt", [])], False),
    ]:
        result = run("search", "x.index", "queries.npy", "--json", *words, backend=backend)
        right = is_best(json.loads(result.stdout or "[]"), scores, allowed, 10)
        tap.ok(right, f"{backend}: search {' '.join(words)}", result)

    words = "queries.npy", "-k", 65536, "--threshold", 0.4, "--where", "session<6"
    run("search", "rows.npy", *words, *TAGS, "--json", "-o", "hits.json", backend=backend)
    lists = json.loads(Path("hits.json").read_text())
    tap.ok(is_best(lists, scores, SESSIONS < 6, 200, 0.4), f"{backend}: a threshold, into a file")
    lines = run("search", "x.index", *words, backend=backend).stdout.splitlines()[1:]
    want = [(each["query"], id) for each in lists for id in each["ids"]]
    same = [(int(line.split()[0]), int(line.split()[2])) for line in lines] == want
    tap.ok(same, f"{backend}: the lines and the JSON agree")

    result = run("graph", "x.index", "-k4", "--threshold", 0.7, "--json", backend=backend)
    lists = json.loads(result.stdout or "[]")
    right = is_best(lists, cosines(ROWS, ROWS)[ORDER], ~np.eye(200, dtype=bool)[ORDER], 4, 0.7)
    right &= [each["query"] for each in lists] == sorted(IDS.tolist())
    tap.ok(right, f"{backend}: graph", result)


def test_every_hit(backend):
    for words, scores, allowed in [
        (["search", "x.index", "queries.npy"], cosines(QUERIES, ROWS), True),
        (["graph", "x.index"], cosines(ROWS, ROWS)[ORDER], ~np.eye(200, dtype=bool)[ORDER]),
    ]:
        run(*words, "--threshold", 0.1, "-o", "all.json", backend=backend)
        lists = json.loads(Path("all.json").read_text())
        right = is_best(lists, scores, allowed, 200, 0.1) and len(lists[0]["ids"]) > 10
        tap.ok(right, f"{backend}: {words[0]} with a threshold and no k gives every hit")


def test_output_names():
    search = ["search", "x.index", "queries.npy"]
    run(*search, "-o", "hits.csv")
    same = Path("hits.csv").read_text() == run(*search).stdout.replace("\t", ",")
    tap.ok(same, "hits in a .csv file have commas")
    for words, name in [
        (search, "hits.npy"),
        ([*search, "--json"], "hits.tsv"),
        (["convert", "rows.npy"], "rows.parquet"),
        (["index", "build", "rows.npy"], "rows.faiss"),
    ]:
        refuses(f"{words[0]} into {name}", [*words, "-o", name], name, "end the name in")


def test_changes(backend):
    options = {"backend": backend}
    run("index", "build", "queries.npy", "-o", "y.index", **options)
    run("index", "add", "y.index", "queries.npy", **options)
    tap.ok(ids_in("y.index", **options) == list(range(10)), f"{backend}: added ids count on")
    run("index", "remove", "y.index", "--ids", "-", input="1\n8\n", **options)
    words = "--ids", write_list("few.txt", [0, 1, 2]), "--missing-ok", "-o", "z.index"
    run("index", "remove", "y.index", *words, **options)
    right = ids_in("y.index") == [0, 2, 3, 4, 5, 6, 7, 9]
    right &= ids_in("z.index") == [3, 4, 5, 6, 7, 9]
    tap.ok(right, f"{backend}: remove, in place and into another file")
    write_list("five.txt", [9, 20, 21, 22, 3])
    run("index", "add", "z.index", "queries.npy", "--ids", "five.txt", "--upsert", **options)
    lists = json.loads(run("search", "z.index", "queries.npy", "-k2", "--json").stdout)
    right = [each["ids"] for each in lists[:3]] == [[5, 9], [6, 20], [7, 21]]
    tap.ok(right and lists[4]["ids"] == [3, 4], f"{backend}: upsert", lists)


def test_files():
    info = json.loads(run("index", "info", "x.index", "--json").stdout)
    tap.ok(info["attributes"] == ["session"] and info["count"] == 200, "index info", info)
    piped = run("index", "build", "queries.npy", "-o", "-", text=False).stdout
    listed = run("index", "ids", "-", "--json", input=piped, text=False).stdout
    tap.ok(listed == b"[0, 1, 2, 3, 4]\n", "an index goes through a pipe", listed)
    Path("w.index").write_bytes(piped)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: run("index", "add", "w.index", "queries.npy"), range(6)))
    tap.ok(ids_in("w.index") == list(range(35)), "adds at the same time lose no rows")

    np.save("five.npy", np.array([[7], [8], [9], [10], [100000]], ">i4"))
    Path("five.csv").write_bytes(b'\xef\xbb\xbfsep=;\r\nid\r\n7\r\n\r\n"8"\r\n 9.0,\r\n10\r\n1e+05')
    Path("mixed.txt").write_bytes(b"7\r8\n9\r\n1.000000000000000000e+01\r100000")
    for path in "five.npy", "five.csv", "mixed.txt":
        run("index", "build", "queries.npy", "--ids", path, "-o", "w.index")
        tap.ok(ids_in("w.index") == [7, 8, 9, 10, 100000], f"ids from {path}")
        os.remove("w.index")


def test_numbering():
    run("index", "build", "queries.npy", "-o", "n.index")
    for removed, added in ([4], range(5, 10)), ([0, 1, 2, 3, *range(5, 10)], range(10, 15)):
        run("index", "remove", "n.index", "--ids", write_list("gone.txt", removed))
        kept = ids_in("n.index")
        run("index", "add", "n.index", "queries.npy")
        tap.ok(ids_in("n.index") == [*kept, *added], f"no id is reused, with {len(kept)} rows left")


def test_build_during_add():
    run("index", "build", "queries.npy", "-o", "t.index")
    os.mkfifo("slow")
    command = [COMMAND, "--backend", "cpu", "index"]
    add = subprocess.Popen([*command, "add", "t.index", "queries.npy", "--ids", "slow"])
    # The add has loaded the index by the time it reads its ids.
    with open("slow", "w") as ids:
        build = subprocess.Popen([*command, "build", "rows.npy", "-o", "./t.index"])
        with contextlib.suppress(subprocess.TimeoutExpired):
            build.wait(1)
        ids.write("1000\n1001\n1002\n1003\n1004\n")
    right = add.wait() == 0 and build.wait() == 0 and ids_in("t.index") == list(range(200))
    tap.ok(right, "a build waits for an add to the same file")


def test_refusals():
    before = Path("y.index").read_bytes()
    add = ["index", "add", "y.index", "queries.npy", "--ids", "bad.txt"]
    for name, numbers, texts in [
        ("too few ids", [30, 31], ["2 numbers", "5 rows"]),
        ("a repeated id", [30, 31, 32, 33, 30], ["30 twice"]),
        ("an id that is present", [30, 31, 32, 9, 34], ["queries.npy: row 3", "9"]),
        ("a negative id", [30, -1, 32, 33, 34], ["line 2", '"-1"']),
        ("a name for an id", ["doc-17", 30, 31, 32, 33, 34], ["line 1", '"doc-17"']),
        ("two columns", ["30,0"] * 5, ["line 1", "one whole number"]),
        ("a fraction past 64 bits", [f"{2**63}.5"] * 5, ["line 1", "one whole number"]),
        ("one or a thousand", ["1.000"] * 5, ["line 1", "one whole number"]),
        ("an id that a spreadsheet rounded", ["1.23457E+17"] * 5, ["lost digits"]),
    ]:
        write_list("bad.txt", numbers)
        refuses(name, add, *texts)
    np.save("floats.npy", np.arange(5.0))
    np.save("narrow.npy", ROWS[:, :3])
    refuses("ids as floats", [*add[:-1], "floats.npy"], "floats.npy", "uint64")
    refuses("rows of another width", [*add[:3], "narrow.npy"], "3 columns", "has 8")
    refuses("an unknown attribute", [*add[:4], "--attribute", "a=five.npy"], "attribute")
    refuses("an attribute with no file", [*add[:4], "--attribute", "a"], "NAME=FILE")
    refuses("a missing id", ["index", "remove", "y.index", "--ids", "few.txt"], "--missing-ok")
    tap.ok(Path("y.index").read_bytes() == before, "none of which changed the index")
    search = ["search", "x.index", "queries.npy"]
    for condition in "session", "session==", "session==-1", "session==1,2", "==3", "session~3":
        refuses(f"--where {condition}", [*search, "--where", condition], condition)
    refuses("a condition on no attribute", [*search, "--where", "time>3", "-o", "h.tsv"], "time")
    refuses(
        "two lists to exclude", [*search, "--exclude", "few.txt", "--exclude", "ids.txt"], "twice"
    )
    recall = ["hopfield", "rows.npy", "queries.npy", "--beta", 1]
    refuses("two results in one file", [*recall, "-o", "r.npy", "--attention", "./r.npy"], "both")
    refuses("an unknown space", [*search, "--space", "text"], "--space")
    refuses("ids for a saved index", [*search, "--ids", "ids.txt"], "its own ids")
    refuses("hits over the index", [*search, "-o", "x.index"], "overwrite")
    refuses("a k past the limit", [*search, "-k", 65537], "1 to 65536")


np.save("rows.npy", ROWS)
np.save("queries.npy", QUERIES)
np.save("sessions.npy", SESSIONS)
write_list("ids.txt", IDS)
for each in backends():
    test_filters(each)
    test_every_hit(each)
    test_changes(each)
test_output_names()
test_files()
test_numbering()
test_build_during_add()
test_refusals()
tap.done()
