#!/usr/bin/env python3
"""`cgrt search` and `cgrt index`: the file as its documentation has it, and real data."""

import contextlib
import json
import os
import pty
import signal
import struct
import subprocess
import time
import zlib
from pathlib import Path

import numpy as np
from support import tap
from support.command import COMMAND, DATA, HERE, backends, cosines, has_data, refuses, run
from support.index_file import plain_sections, section, sectioned_file

rng = np.random.default_rng(3)


def hits(*words, **options):
    """Ids and scores, [query][rank]."""
    lines = run("search", *words, **options).stdout.splitlines()
    assert lines[0] == "query\trank\tid\tscore", lines[:1]
    rows = [line.split("\t") for line in lines[1:]]
    shape = int(rows[-1][0]) + 1, int(rows[-1][1]) + 1
    assert [(int(row[0]), int(row[1])) for row in rows] == list(np.ndindex(shape))
    ids = np.array([int(row[2]) for row in rows], np.uint64)
    return ids.reshape(shape), np.array([float(row[3]) for row in rows]).reshape(shape)


def matches(found, scores, sign=1):
    """The hits have the best of these float64 scores, in order."""
    ids, got = found
    best = -np.sort(-sign * scores, axis=1)[:, : ids.shape[1]] * sign
    own = np.take_along_axis(scores, ids.astype(int), 1)
    return np.allclose(got, best, 2e-7, 1e-9) and np.allclose(own, best, 2e-7, 1e-9)


def index_file(ids, rows, version=1, metric=0, count=None, dim=None):
    fields = version, metric, rows.dtype == "<f2", dim or rows.shape[1], count or len(ids), 0
    header = b"CGRTINDX" + struct.pack("<4IQI", *fields)
    body = header + struct.pack("<I", zlib.crc32(header)) + np.array(ids, "<u8").tobytes()
    body += rows.tobytes()
    return body + struct.pack("<I", zlib.crc32(body))


def kept_sections(offsets=(0, 2, 2, 3)):
    """What data/version-2.index holds."""
    return [
        section(b"SPAC", 0, struct.pack("<4I", 3, 1, 0, 0) + b"text"),
        section(b"SPAC", 1, struct.pack("<4I", 2, 0, 1, 1) + b"words"),
        section(b"ATTR", 0, b"time"),
        section(b"MARK", 0, struct.pack("<Q", 99)),
        section(b"KEYS", 0, struct.pack("<3Q", 42, 7, 2**63)),
        section(b"VECS", 0, np.arange(9, dtype="<f4").tobytes()),
        section(b"OFFS", 1, struct.pack("<4Q", *offsets)),
        section(b"VECS", 1, np.arange(1, 7, dtype="<f2").tobytes()),
        section(b"VALS", 0, struct.pack("<3Q", 10, 20, 30)),
    ]


def test_sections():
    kept = (HERE / "data/version-2.index").read_bytes()
    tap.ok(kept == sectioned_file(3, kept_sections()), "the kept version 2 file is as documented")
    head, mark, ids, rows = plain_sections([5, 6, 7], np.eye(3, dtype="<f2"))
    Path("more.index").write_bytes(
        sectioned_file(3, [head, mark, section(b"note", 0, b"skip me"), ids, rows])
    )
    found = hits("more.index", "units.npy", "-k1")[0]
    tap.ok(found.tolist() == [[5], [6], [7]], "an optional section is skipped", found)
    nan = section(b"VECS", 0, np.full(9, np.nan, "<f2").tobytes())
    for name, sections, text in [
        ("a section that is new", [head, mark, ids, rows, section(b"NEXT", 0, b"")], "upgrade"),
        ("a missing section", [head, ids, rows], "missing or out of place"),
        ("a short section", [head, mark, section(b"KEYS", 0, bytes(16)), rows], "wrong length"),
        ("falling token offsets", kept_sections((0, 2, 1, 3)), "token offsets"),
        ("a stored NaN", [head, mark, ids, nan], "row 0 (id 5) holds a NaN"),
    ]:
        Path("bad.index").write_bytes(sectioned_file(3, sections))
        refuses(name, ["search", "bad.index", "units.npy"], "bad.index", text)


def test_optional_sections():
    head, mark, ids, rows = plain_sections([5, 6], np.eye(3, dtype="<f4")[:2])
    Path("seven.txt").write_text("7\n")
    before = Path("more.index").read_bytes()
    remove = ["index", "remove", "more.index", "--ids", "seven.txt"]
    refuses("dropping an optional section", remove, "more.index", "optional section")
    elsewhere = run(*remove, "-o", "less.index").returncode == 0
    tap.ok(elsewhere and Path("more.index").read_bytes() == before, "but not a copy without it")
    Path("own.txt").write_text("5\n6\n7\n")
    run("index", "build", "units.npy", "--ids", "own.txt", "--rows", "host", "-o", "own.index")
    run("index", "remove", "own.index", "--ids", "seven.txt")
    added = [section(b"host", 0, b""), section(b"next", 0, struct.pack("<Q", 8))]
    documented = sectioned_file(2, [head, *added, mark, ids, rows], 3)
    tap.ok(Path("own.index").read_bytes() == documented, "placement and the next id are kept")


def test_old_names():
    spaces = [b"\xe9", b"%E9", b"?", "caf\u00e9".encode(), b"\x1b[2J\n", b"\xc2\x9b"]
    spaces += [b"\xff" * 62 + end for end in (b"a", b"b")]
    sections = [
        section(b"SPAC", i, struct.pack("<4I", i + 1, 1, 0, 0) + name)
        for i, name in enumerate(spaces)
    ]
    sections += [section(b"ATTR", 0, b"\xed\xa0\x80"), section(b"ATTR", 1, b'"\\')]
    sections += [section(b"MARK", 0, bytes(8)), section(b"KEYS", 0, bytes(8))]
    sections += [section(b"VECS", i, np.ones(i + 1, "<f4").tobytes()) for i in range(len(spaces))]
    sections += [section(b"VALS", i, bytes(8)) for i in range(2)]
    Path("old.index").write_bytes(sectioned_file(1, sections))
    info = json.loads(run("index", "info", "old.index", "--json").stdout)
    want = ["%E9~2", "%E9", "?", "caf\u00e9", "%1B[2J%0A", "%C2%9B", "%FF" * 21, "%FF" * 20 + "~2"]
    right = info["spaces"] == want and info["attributes"] == ["%ED%A0%80", '"\\']
    for dim, name in enumerate(want, 1):
        np.save("ones.npy", np.ones((1, dim)))
        right &= hits("old.index", "ones.npy", "--space", name)[1].tolist() == [[dim]]
    tap.ok(right, "an old file's names become valid and stay distinct", info)
    name = os.fsdecode(b"a\x1b\x7f\xc2\x9b\xff\xc3\xa9.npy")
    np.save(name, np.full((1, 3), np.nan))
    lines = run("index", "info", name).stderr, run("search", "units.npy", name).stderr
    escaped = all("a\\x1B\\x7F\\xC2\\x9B\\xFF\u00e9.npy" in line for line in lines)
    tap.ok(escaped, "a file's name is escaped in errors and warnings", lines)


def test_bf16(backend):
    bits = rng.normal(size=(50, 11)).astype("<f4").view("<u4") & 0xFFFF0000
    np.save("near.npy", (bits + 0x7000).view("<f4"))
    run("index", "build", "near.npy", "--storage", "bf16", "-o", "b.index", backend=backend)
    _, mark, ids, rows = plain_sections(range(50), (bits >> 16).astype("<u2"))
    head = section(b"SPAC", 0, struct.pack("<4I", 11, 0, 2, 0))
    right = Path("b.index").read_bytes() == sectioned_file(50, [head, mark, ids, rows], 3)
    right &= json.loads(run("index", "info", "b.index", "--json").stdout)["storage"] == "bf16"
    scores = cosines(np.load("q.npy"), bits.view("<f4"))
    tap.ok(right and matches(hits("b.index", "q.npy", backend=backend), scores), f"{backend}: bf16")


def test_commands(backend):
    corpus, queries = rng.normal(1, 1, (300, 11)).astype("<f4"), rng.normal(1, 1, (4, 11))
    queries = queries.astype("<f4").astype(float)
    np.save("c.npy", corpus)
    np.save("q.npy", queries)
    distances = ((queries[:, None] - corpus) ** 2).sum(2)
    scores = [cosines(queries, corpus), queries @ corpus.T, distances]
    for number, metric in enumerate(["cosine", "dot", "l2"]):
        run("index", "build", "c.npy", "-o", "c.index", "--metric", metric, backend=backend)
        sign = -1 if metric == "l2" else 1
        direct = hits("c.npy", "q.npy", "--metric", metric, backend=backend)
        right = matches(direct, scores[number], sign) and direct[0].shape == (4, 10)
        right &= matches(hits("c.index", "q.npy", "-k", 400, backend="cpu"), scores[number], sign)
        documented = sectioned_file(300, plain_sections(range(300), corpus, number), 3)
        as_documented = Path("c.index").read_bytes() == documented
        tap.ok(right and as_documented, f"{backend}: {metric}, from vectors and from an index")

    np.save("units.npy", np.eye(3))
    ids, scores = hits(HERE / "data/version-1.index", "units.npy", "-k2", backend=backend)
    right = ids.tolist() == [[7, 2**63], [42, 2**63], [2**63, 7]] and scores[0, 0] == 1.5
    tap.ok(right, f"{backend}: a version 1 file opens", (ids, scores))


def test_real_data(backend):
    base = np.load(DATA / "sift/base_u8.npy").astype(float)
    queries = np.fromfile(DATA / "sift/query.fvecs", "<f4").reshape(100, 129)[:, 1:]
    truth = np.fromfile(DATA / "sift/groundtruth_l2.ivecs", "<i4").reshape(100, 101)[:, 1:]
    files = DATA / "sift/base_u8.npy", DATA / "sift/query.fvecs"
    ids, scores = hits(*files, "-k", 100, "--metric", "l2", backend=backend)
    want, own = (((base[rows] - queries[:, None]) ** 2).sum(2) for rows in (truth, ids.astype(int)))
    tap.ok((scores == want).all() and (own == want).all(), f"{backend}: the SIFT ground truth")
    path = DATA / "embeddings/products_ada002.npy"
    found = hits(path, path, backend=backend)
    tap.ok(matches(found, cosines(np.load(path), np.load(path))), f"{backend}: ada-002 embeddings")


def test_bad_files():
    rows = np.ones((3, 11), "<f4")
    good = index_file([1, 2, 3], rows)
    Path("good.index").write_bytes(good)
    info = json.loads(run("index", "info", "good.index", "--json").stdout)
    want = {"count": 3, "dim": 11, "metric": "cosine", "storage": "f32", "file_bytes": len(good)}
    tap.ok(info == want, "index info", info)
    for name, content, text in [
        ("a truncated index", good[:-5], "truncated"),
        ("a flipped bit in a row", good[:-9] + b"\x7f" + good[-8:], "checksum"),
        ("a flipped bit in the header", good[:12] + b"\1" + good[13:], "header's checksum"),
        ("a newer version", index_file([1], rows[:1], version=4), "version 4"),
        ("a header that claims billions of rows", index_file([], rows, count=2**31), "truncated"),
        ("a header out of range", index_file([1], rows[:1], dim=2**31), "out of range"),
    ]:
        Path("bad.index").write_bytes(content)
        refuses(name, ["search", "bad.index", "q.npy"], "bad.index", text)
        refuses(f"info on {name}", ["index", "info", "bad.index"], "bad.index", text)
    Path("bad.index").write_bytes(index_file([1, 2, 1], rows))
    refuses("a repeated id", ["search", "bad.index", "q.npy"], "bad.index", "twice")
    refuses("a file that is no index", ["index", "info", "q.npy"], "not a cgrt index")
    refuses("another metric", ["search", "good.index", "q.npy", "--metric", "l2"], "for cosine")
    refuses("another width", ["search", "good.index", "units.npy"], "3 columns", "has 11")
    refuses("a k past the limit", ["search", "c.npy", "q.npy", "-k", 65537], "1 to 65536")
    np.save("nan.npy", np.array([[1, 2], [3, np.nan]]))
    refuses("a NaN row", ["index", "build", "nan.npy", "-o", "n.index"], "nan.npy: row 1 holds")


def test_long_build():
    np.save("large.npy", rng.integers(0, 255, (120_000, 512), np.uint8))
    os.mkdir("out")
    old = index_file([1], np.ones((1, 2), "<f4"))
    Path("out/x.index").write_bytes(old)
    terminal, other_end = pty.openpty()
    words = [COMMAND, "index", "build", "large.npy", "-o", "out/x.index", "--backend", "cpu"]
    process = subprocess.Popen(words, stderr=other_end, env=os.environ | {"CGRT_THREADS": "1"})
    # Stopped for a moment now and then, so that it counts as long work on any machine.
    writing = False
    while not writing and process.poll() is None:
        process.send_signal(signal.SIGSTOP)
        with contextlib.suppress(OSError):
            opened = [os.readlink(path) for path in Path(f"/proc/{process.pid}/fd").iterdir()]
            writing = any(path.startswith(os.path.realpath("out")) for path in opened)
        time.sleep(0.005)
        process.send_signal(signal.SIGKILL if writing else signal.SIGCONT)
        time.sleep(0.01)
    process.wait()
    os.write(other_end, b"\n")
    tap.ok(b"indexing: " in os.read(terminal, 4096), "long work shows progress on a terminal")
    tap.ok(
        writing and Path("out/x.index").read_bytes() == old, "a kill mid-save keeps the old file"
    )


for each in backends():
    test_commands(each)
    test_bf16(each)
    if has_data(f"{each}: SIFT and ada-002"):
        test_real_data(each)
test_sections()
test_optional_sections()
test_old_names()
test_bad_files()
test_long_build()
tap.done()
