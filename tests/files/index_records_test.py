#!/usr/bin/env python3
"""Version 3 of the index file as its documentation has it, and the command on every kind in it."""

import json
import struct
import zlib
from pathlib import Path

import numpy as np
from support import tap
from support.command import HERE, refuses, run
from support.index_file import plain_sections, section, sectioned_file

KEPT = HERE / "data/version-3.index"


def numbers(kind, *values):
    return np.array(values, kind).tobytes()


def ids(*values):
    return numbers("<u8", *values)


def terms(*pairs):
    return b"".join(struct.pack("<If", *pair) for pair in pairs)


def with_records(count, sections, bodies):
    content = sectioned_file(count, sections, 3)
    hashed = content[:40] + b"".join(each[:16] + each[-4:] for each in sections)
    for body in bodies:
        fingerprint = 0xCBF29CE484222325
        for byte in hashed:
            fingerprint = (fingerprint ^ byte) * 0x100000001B3 % 2**64
        fields = struct.pack("<2Q", len(body), fingerprint)
        head = b"CHNG" + struct.pack("<I", zlib.crc32(fields)) + fields
        checksum = struct.pack("<I", zlib.crc32(body))
        content += head + body + checksum
        hashed += head + checksum
    return content[:32] + b"\xff" + content[33:]


def summary(count, mark, next_id, spaces=0, attributes=0, removed=0, written=0, relabelled=0):
    fields = count, mark, next_id, spaces, attributes, removed, written, relabelled
    return struct.pack("<3Q2I3Q", *fields)


SECTIONS = [
    section(b"SPAC", 0, struct.pack("<4I", 2, 1, 0, 0) + b"text"),
    section(b"SPAC", 1, struct.pack("<4I", 2, 1, 1, 2) + b"image"),
    section(b"SPAC", 2, struct.pack("<4I", 30522, 1, 0, 4) + b"terms"),
    section(b"ATTR", 0, struct.pack("<I", 1) + b"time"),
    section(b"MARK", 0, ids(1)),
    section(b"KEYS", 0, ids(42, 7, 9)),
    section(b"VECS", 0, numbers("<f4", 1, 0, 2, 0, 3, 0)),
    section(b"OFFS", 1, ids(0, 1, 1, 2)),
    section(b"VECS", 1, numbers("<f2", 4, 0, 5, 0)),
    section(b"OFFS", 2, ids(0, 2, 3, 3)),
    section(b"VECS", 2, terms((3, 1), (30521, 2), (3, 4))),
    section(b"VALS", 0, numbers("<i8", -10, 20, -30)),
]
# Row 9 goes, and row 50 comes.
FIRST_RECORD = [
    summary(3, 2, 51, removed=1, written=1),
    ids(9),
    ids(50) + numbers("<f4", 6, 0),
    ids(0, 1) + numbers("<f2", 7, 0),
    ids(0, 1) + terms((3, 8)),
    numbers("<i8", -50),
]
# A token space and an attribute are added, and row 7 is relabelled.
SECOND_RECORD = [
    summary(3, 99, 51, spaces=1, attributes=1, relabelled=1),
    struct.pack("<4I64sI", 2, 0, 2, 1, b"words", 0),
    struct.pack("<I64s", 2, b"rating"),
    ids(0) * 3,
    ids(7) + numbers("<i8", 21) + numbers("<f8", 2.5),
]


def listed(path, condition):
    return json.loads(run("index", "ids", path, "--where", condition, "--json").stdout)


def best(path, space):
    found = json.loads(run("search", path, "query.npy", "--space", space, "--json").stdout)[0]
    return list(zip(found["ids"], found["scores"], strict=True))


def sparse_graph(path):
    lists = json.loads(run("graph", path, "--space", "terms", "--json").stdout)
    return {each["query"]: each["scores"] for each in lists if each["scores"]}


def holds_kept_rows(path):
    right = best(path, "text")[:3] == [(50, 6), (7, 2), (42, 1)]
    right &= best(path, "image") == [(50, 7), (42, 4)]
    right &= sparse_graph(path) == {7: [32, 4], 42: [8, 4], 50: [32, 8]}
    return right and listed(path, "time==21 and rating==2.5 or time==-50") == [7, 50]


def test_kept_file():
    documented = with_records(3, SECTIONS, map(b"".join, [FIRST_RECORD, SECOND_RECORD]))
    tap.ok(KEPT.read_bytes() == documented, "the kept version 3 file is as documented")
    tap.ok(holds_kept_rows(KEPT), "it opens, with its records")
    info = json.loads(run("index", "info", KEPT, "--json").stdout)
    want = {
        "count": 3,
        "mark": 99,
        "spaces": ["text", "image", "terms", "words"],
        "space_kinds": ["dense", "optional", "sparse", "tokens"],
        "space_dims": [2, 2, 30522, 2],
        "space_metrics": ["dot", "dot", "dot", "cosine"],
        "space_storages": ["f32", "f16", "f32", "bf16"],
        "attribute_types": ["int64", "float64"],
    }
    tap.ok(info.items() >= want.items(), "index info describes every kind", info)
    words = "graph", KEPT, "--space", "image", "--from-space", "text", "--json"
    across = {each["query"]: each["scores"] for each in json.loads(run(*words).stdout)}
    tap.ok(across[7] == [14, 8], "a graph goes from one space to another", across)


def test_changing_every_kind():
    Path("k.index").write_bytes(KEPT.read_bytes())
    for space, kind in ("terms", "sparse"), ("words", "tokens"):
        words = "k.index", "query.npy", "--space", space
        refuses(f"adding to {kind}", ["index", "add", *words], space, kind)
        refuses(f"searching {kind}", ["search", *words], space, kind)
    words = "index", "add", "k.index", "query.npy", "--space"
    refuses("a row without its required vector", [*words, "image"], '"text"')
    right = Path("k.index").read_bytes() == KEPT.read_bytes()
    run(*words, "text")
    right &= listed("k.index", "time==0") == [51] and holds_kept_rows("k.index")
    run("index", "remove", "k.index", "--where", "time==0")
    right &= listed("k.index", "time==0") == [] and holds_kept_rows("k.index")
    tap.ok(right, "adding and removing keep the other spaces")


def test_written_as_documented():
    rows = np.arange(300_000 * 2, dtype="<f4").reshape(-1, 2000)
    np.save("rows.npy", rows)
    np.save("one.npy", rows[:1])
    run("index", "build", "rows.npy", "-o", "r.index")
    run("index", "add", "r.index", "one.npy")
    sections = plain_sections(range(300), rows)
    sums = [zlib.crc32(sections[-1][: 16 + (blocks << 20)]) for blocks in (1, 2)]
    sections.append(section(b"sums", 0, numbers("<u4", *sums)))
    record = summary(301, 0, 301, written=1) + ids(300) + rows[0].tobytes()
    right = Path("r.index").read_bytes() == with_records(300, sections, [record])
    tap.ok(right, "a build writes sums, and an add appends one record")
    Path("last.txt").write_text("300\n")
    np.save("one.npy", -rows[:1])
    run("index", "add", "r.index", "one.npy", "--ids", "last.txt", "--upsert")
    tap.ok(Path("r.index").read_bytes().count(rows[0].tobytes()) == 1, "no replaced row lingers")


def test_bad_records():
    for name, place, field, text in [
        ("a wrong count", 0, summary(4, 2, 51, removed=1, written=1), "as many rows"),
        ("too many rows", 0, summary(3, 2, 51, removed=2**61, written=1), "too short"),
        ("a NaN", 2, ids(50) + numbers("<f4", np.nan, 0), "NaN"),
        ("two optional vectors", 3, ids(0, 2) + numbers("<f2", 7, 0, 7, 0), "offsets"),
        ("a term past the dimension", 4, ids(0, 1) + terms((30522, 8)), "30522"),
        ("bytes to spare", 5, numbers("<i8", 1, 2), "longer"),
    ]:
        body = b"".join([*FIRST_RECORD[:place], field, *FIRST_RECORD[place + 1 :]])
        Path("bad.index").write_bytes(with_records(3, SECTIONS, [body]))
        refuses(f"a record with {name}", ["index", "ids", "bad.index"], "damaged", text)


def test_old_versions():
    for version, kept in (1, [7, 42, 2**63]), (2, [7, 42, 2**63]):
        Path("old.index").write_bytes((HERE / f"data/version-{version}.index").read_bytes())
        np.save("three.npy", np.ones((1, 3)))
        run("index", "add", "old.index", "three.npy", *["--space", "text"] * (version - 1))
        found = json.loads(run("index", "ids", "old.index", "--json").stdout)
        right = found == [*kept, 2**63 + 1] and Path("old.index").read_bytes()[8] == 3
        tap.ok(right, f"an add makes version 3 of version {version}", found)


np.save("query.npy", np.array([[1.0, 0.0]]))
test_kept_file()
test_changing_every_kind()
test_written_as_documented()
test_bad_records()
test_old_versions()
tap.done()
