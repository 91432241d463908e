#!/usr/bin/env python3
"""Typed attributes, expressions and groups in the command, against NumPy."""

import json
from pathlib import Path

import numpy as np
from support import tap
from support.command import backends, cosines, refuses, run

rng = np.random.default_rng(8)
ROWS, QUERIES = (rng.normal(size=(count, 8)).astype("f4") for count in (200, 3))
DOC = rng.integers(0, 8, 200)
TIME = np.array([-(2**63), 2**63 - 1, *rng.integers(-20, 20, 198)])
RATING = np.array([np.inf, -1e300, 0.1, *rng.integers(-8, 8, 197) / 4])
BUILD = ["index", "build", "rows.npy", "-o", "x.index", "--attribute", "doc=doc.npy"]
BUILD += ["--attribute", "not in stock=doc.npy"]


def write_list(path, numbers):
    Path(path).write_text("".join(f"{number}\n" for number in numbers))
    return path


def listed(*words, **options):
    return json.loads(run("index", "ids", "x.index", "--json", *words, **options).stdout or "0")


def build(time, rating):
    typed = "--attribute", f"time:int64={time}", "--attribute", f"rating:float64={rating}"
    return run(*BUILD, *typed)


def test_lists():
    np.save("time.npy", TIME)
    np.save("rating.npy", RATING.astype(">f8"))
    edges = f"time=={-(2**63)} and rating==inf or time=={2**63 - 1} and rating==-1e300"
    for files in ("time.npy", "rating.npy"), (write_list("t", TIME), write_list("r", RATING)):
        result = build(*files)
        right = listed("--where", f"{edges} or rating==0.1") == [0, 1, 2]
        tap.ok(right, f"values keep all their digits, from {files}", result)
    np.save("small.npy", np.arange(-100, 100, dtype="i1"))
    build("small.npy", "small.npy")
    tap.ok(listed("--where", "time<-98 or rating>98.5") == [0, 1, 199], "narrow integers widen")
    build("time.npy", "rating.npy")


def test_expressions(backend):
    for condition, passing in [
        ("time < -5", TIME < -5),
        ("rating>=-0.25 and rating<1e0", (RATING >= -0.25) & (RATING < 1)),
        ("doc==1 or doc==2 and time>0", (DOC == 1) | (DOC == 2) & (TIME > 0)),
        ("(doc==1 OR doc==2) AND time>0", ((DOC == 1) | (DOC == 2)) & (TIME > 0)),
        ("not doc in 1,2 and not not time>0", ~np.isin(DOC, [1, 2]) & (TIME > 0)),
        ("not (doc not in (1, 2) or rating<=0)", np.isin(DOC, [1, 2]) & (RATING > 0)),
        ("(time in -1,-2) or doc in []", np.isin(TIME, [-1, -2])),
        ("not not in stock > 3", DOC <= 3),
    ]:
        right = listed("--where", condition, backend=backend) == np.flatnonzero(passing).tolist()
        counted = run("index", "count", "x.index", "--where", condition, backend=backend)
        tap.ok(right and counted.stdout == f"{passing.sum()}\n", f"{backend}: {condition}", counted)


def test_groups(backend):
    words = "x.index", "queries.npy", "-k5", "--group-by", "doc", "--where", "time<0 or doc==0"
    result = run("search", *words, "--json", backend=backend)
    want = []
    for scores in cosines(QUERIES, ROWS):
        order = [row for row in np.argsort(-scores) if TIME[row] < 0 or DOC[row] == 0]
        want.append([row for i, row in enumerate(order) if DOC[row] not in DOC[order[:i]]][:5])
    right = [each["ids"] for each in json.loads(result.stdout or "[]")] == want
    tap.ok(right, f"{backend}: the best row of each group", result)


def test_refusals():
    before = Path("x.index").read_bytes()
    remove = ["index", "remove", "x.index"]
    for condition, text in [
        ("doc==1 or", "at its end"),
        ("(doc==1", "closing bracket"),
        ("doc==1)", "or the end"),
        ("doc not in", "whole number"),
        ("docs==1", "(doc, not in stock, time, rating)"),
        ("time>2.5", "whole number"),
        (f"time>{2**63}", "2^63 - 1"),
        ("rating>nan", "number"),
        ("rating>3,5", "or the end"),
        ("rating any_bits 1", "rating"),
        ("(" * 200 + "doc==1" + ")" * 200, "fewer brackets"),
        (" or ".join(["doc==1"] * 33), "32"),
    ]:
        refuses(f"--where {condition[:20]}", [*remove, "--where", condition], text)
    refuses("a removal of no rows in particular", remove, "--ids or filters")
    refuses("a removal by both", [*remove, "--ids", "doc.npy", "--where", "doc==1"], "either")
    add = ["index", "add", "x.index", "queries.npy", "--attribute"]
    np.save("nan.npy", [1, np.nan, 3])
    np.save("huge.npy", np.array([1, 2**63, 3], "u8"))
    for name, use, *texts in [
        ("a negative uint64", f"doc={write_list('a', [1, -2, 3])}", "line 2", "NAME:int64"),
        ("a fraction as int64", f"time={write_list('b', [1, 2.5, 3])}", "line 2", "NAME:float64"),
        ("a decimal comma", f"rating={write_list('c', [1, '2,5', 3])}", "line 2", "point"),
        ("a NaN in text", f"rating={write_list('d', ['NaN', 2, 3])}", "line 1"),
        ("a NaN in an array", "rating=nan.npy", "number 1 is a NaN"),
        ("too large an int64", "time=huge.npy", "number 1"),
        ("another type", "time:float64=a", "is int64"),
        ("a new name with no type", "tme=a", "tme:uint64=FILE"),
    ]:
        refuses(name, [*add, use], *texts)
    tap.ok(Path("x.index").read_bytes() == before, "none of which changed the index")


def test_changes():
    run("index", "add", "x.index", "queries.npy", "--attribute", "seen:int64=a")
    right = listed("--where", "seen<0") == [201] and len(listed("--where", "seen==0")) == 200
    tap.ok(right, "an add brings a new attribute")
    kept = write_list("kept.txt", range(50))
    run("index", "remove", "x.index", "--where", "time<0 or seen!=0", "--exclude", kept)
    want = np.flatnonzero((TIME >= 0) | (np.arange(200) < 50)).tolist()
    tap.ok(listed() == want, "rows are removed by filter")


np.save("rows.npy", ROWS)
np.save("queries.npy", QUERIES)
np.save("doc.npy", DOC)
test_lists()
for each in backends():
    test_expressions(each)
    test_groups(each)
test_refusals()
test_changes()
tap.done()
