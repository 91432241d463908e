#!/usr/bin/env python3
"""The command reads every vector format right, and refuses a bad file in one line."""

import os
import pickle
import struct
from pathlib import Path

import numpy as np
from support import tap
from support.command import DATA, close, cosines, has_data, refuses, run, table

rng = np.random.default_rng(1)
ROWS = rng.integers(1, 100, (5, 6))
SIGNED = ROWS * rng.choice([-1, 1], ROWS.shape)


def reads_as(path, rows):
    """Cosines with the unit vectors give back each row, up to its length."""
    units = np.eye(np.atleast_2d(rows).shape[1])
    np.save("units.npy", units)
    return close(table(run("similarity", path, "units.npy")), cosines(rows, units))


def write(path, content):
    Path(path).write_bytes(content)
    return path


def npy_with(header, version=1, length=None):
    size = struct.pack("<H" if version == 1 else "<I", length or len(header))
    return b"\x93NUMPY" + bytes([version, 0]) + size + header.encode()


def vecs(rows, dtype):
    return b"".join(struct.pack("<i", len(row)) + row.astype(dtype).tobytes() for row in rows)


def test_formats():
    for code in ["f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]:
        rows = {"f": SIGNED / 16, "i": SIGNED, "u": ROWS + 150}[code[0]]
        right = True
        for byte_order, order, version in [("<", "C", 1), (">", "F", 2), (">", "C", 3)]:
            with open("a.npy", "wb") as file:
                array = rows.astype(byte_order + code, order=order)
                np.lib.format.write_array(file, array, (version, 0))
            right &= reads_as("a.npy", rows)
        tap.ok(right, f"{code} in both byte orders, Fortran order and each header version")
    np.save("a.npy", SIGNED[0])
    tap.ok(reads_as("a.npy", SIGNED[0]), "one dimension is one row")
    tall = np.asfortranarray(rng.normal(size=(5000, 3)))
    np.save("a.npy", tall)
    tap.ok(reads_as("a.npy", tall), "a tall array in Fortran order")
    header = '{"shape":(1L,2L),"fortran_order":False,"descr":"<f4"}'
    tap.ok(
        reads_as(write("a.NPY", npy_with(header) + struct.pack("<2f", 3, 4)), [3, 4]), "Python 2"
    )
    for name, content, rows in [
        ("a.fvecs", vecs(SIGNED, "<f4"), SIGNED),
        ("a.IVecs", vecs(SIGNED, "<i4"), SIGNED),
        ("a.bvecs", vecs(ROWS + 150, "u1"), ROWS + 150),
        ("a b.FBIN", struct.pack("<2I", 5, 6) + SIGNED.astype("<f4").tobytes(), SIGNED),
    ]:
        tap.ok(reads_as(write(name, content), rows), name)


def refuses_file(name, path, *texts):
    refuses(name, ["similarity", "good.npy", path, "-o", "out.npy"], Path(path).name, *texts)


def test_bad_files():
    np.save("good.npy", SIGNED.astype("f4"))
    good = Path("good.npy").read_bytes()
    shaped = "{{'descr': '<f4', 'fortran_order': False, 'shape': {}}}".format
    for name, path, content, text in [
        ("truncated data", "b.npy", good[:-1], "truncated"),
        ("a truncated header", "b.npy", good[:40], "truncated"),
        ("trailing bytes", "b.npy", good + b"1234", "4 more bytes"),
        ("an empty file", "b.npy", b"", "empty"),
        ("a pickle", "b.npy", pickle.dumps([1.5, 2.5]), "pickle"),
        ("an oversized header", "b.npy", npy_with("{}", 2, 2**31), "oversized"),
        ("a damaged header", "b.npy", npy_with("{'descr': '<f4', 'shape': (-1,"), "damaged"),
        ("a shape that overflows", "b.npy", npy_with(shaped((2**62, 4))), "truncated"),
        ("an endless row", "b.npy", npy_with(shaped((0, 2**70))), "1 to 1048576"),
        ("a later version", "b.npy", npy_with("{}  ", 4), "version"),
        ("a truncated .fvecs", "b.fvecs", vecs(ROWS, "<f4")[:-3], "truncated"),
        ("uneven rows", "b.fvecs", vecs([ROWS[0], ROWS[1, :5], ROWS.flat[:7]], "<f4"), "row 1"),
        ("a negative length", "b.fvecs", struct.pack("<2i", -1, 0), "1 to 1048576"),
        ("a lying .fbin", "b.fbin", struct.pack("<2I", 2**32 - 1, 6), "truncated"),
    ]:
        refuses_file(name, write(path, content), text)
    for name, array, text in [
        ("an object array", np.array([{}, 1], dtype=object), "pickled"),
        ("a record array", np.zeros(3, dtype=[("x", "f4")]), "named fields"),
        ("a complex array", np.zeros((2, 6), dtype="c8"), "dtype"),
        ("a scalar", np.float32(1), "0 dimensions"),
        ("a cube", np.zeros((2, 2, 6)), "3 dimensions"),
        ("a value past float32", np.full((1, 6), 1e300), "too large"),
        ("a mismatched width", np.zeros((2, 7)), "good.npy has 6 columns but b.npy has 7"),
    ]:
        np.save("b.npy", array)
        refuses_file(name, "b.npy", text)
    refuses_file("a missing file", "missing.npy", "No such file")


def test_converter():
    """The converter's own tests are the Python package's; this is how the command runs it."""
    name = write("-a; $(b).txt", b"1 2 3")
    os.environ["CGRT_CONVERTER"] = "./absent"
    refuses("another format, with no converter,", ["convert", "--", name], name, "pip install")
    os.environ["CGRT_CONVERTER"] = "./converter"
    write("converter", b'#!/bin/sh\nprintf "%s|" "$1" "$3" "$4" >words\ncat good.npy >"$2"\n')
    os.chmod("converter", 0o755)
    printed = table(run("convert", "--select", "x y", "--dim", 6, "--", name))
    passed = Path("words").read_text() == f"{name}|x y|6|"
    tap.ok(passed and close(printed, SIGNED), "names reach the converter as they are")
    run("similarity", "--select", "one", "--select", "two", "--", "good.npy", name)
    tap.ok(Path("words").read_text() == f"{name}|two||", "each file gets its own --select")
    write("converter", b"#!/bin/sh\necho it is odd; exit 1\n")
    refuses("what the converter refuses", ["convert", "--", name], f"{name}: it is odd")
    write("converter", b"#!/bin/sh\nkill -9 $$\n")
    refuses("a file that kills the converter", ["convert", "--", name], "signal 9")


def test_streams():
    run("convert", "good.npy", "-o", "copy.npy")
    whole = Path("copy.npy").read_bytes()
    tap.ok(np.array_equal(np.load("copy.npy"), SIGNED), "convert writes float32 rows")
    result = run("convert", "-", "-o", "-", input=whole, text=False)
    tap.ok(result.stdout == whole, "- is standard input and standard output", result)
    result = run("convert", "/dev/stdin", "-o", "-", input=whole, text=False)
    tap.ok(result.stdout == whole, "a pipe is read by its name too", result)
    for name in "-", "/dev/stdout", "/dev/fd/1":
        with open(write("log", b"before"), "ab") as log:
            run("convert", "good.npy", "-o", name, stdout=log)
        tap.ok(Path("log").read_bytes() == b"before" + whole, f"-o {name} appends to a log")
    refuses("standard input twice", ["similarity", "-", "-"], "only once")
    os.symlink("copy.npy", "link.npy")
    for words in ["index", "build"], ["convert"], ["similarity", "good.npy"]:
        for output in "copy.npy", "./link.npy":
            name = f"{words[0]} over its input as {output}"
            refuses(name, [*words, "copy.npy", "-o", output], "overwrite")
    tap.ok(Path("copy.npy").read_bytes() == whole, "and the input is still whole")
    result = run("hopfield", "good.npy", "copy.npy", "--beta", 1, "-o", "copy.npy")
    tap.ok(result.returncode == 0, "hopfield may update its queries in place", result)


def test_files_of_other_writers():
    for path in sorted((DATA / "formats").glob("*.npy")):
        if any(word in path.name for word in ("objarr", "scalar", "2x3x4")):
            refuses_file(path.name, path)
        else:
            with np.errstate(invalid="ignore"):
                rows = [1, 1] if "python2" in path.name else np.load(path)
                tap.ok(reads_as(path, rows), path.name)
    path = DATA / "formats/siftsmall_learn_256pts.fbin"
    tap.ok(reads_as(path, np.fromfile(path, "<f4", offset=8).reshape(256, 128)), path.name)
    path = DATA / "sift/query.fvecs"
    tap.ok(reads_as(path, np.fromfile(path, "<f4").reshape(100, 129)[:, 1:]), path.name)


test_formats()
test_bad_files()
test_converter()
test_streams()
if has_data("files of other writers"):
    test_files_of_other_writers()
tap.done()
