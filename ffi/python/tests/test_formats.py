"""Files that each format's own library wrote, files of other projects, and bad files."""

import bz2
import csv
import json
import pickle
import struct
import subprocess
import sys

import cgrt
import faiss
import h5py
import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import save_file

ROWS = (np.random.default_rng(4).integers(-120, 120, (30, 6)) / 16).astype(np.float32)
LISTS = ROWS.tolist()
TABLE = pa.table({"id": range(30), "text": ["a"] * 30, "embedding": LISTS})


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_arrow(path, opener, table):
    with opener(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=7)


def write_faiss(path, description, rows=ROWS):
    index = faiss.index_factory(rows.shape[1], description)
    index.add_with_ids(rows, np.arange(len(rows))) if "IDMap" in description else index.add(rows)
    faiss.write_index(index, str(path))


def with_file(function):
    def write(path):
        with open(path, "wb") as file:
            function(file)

    return write


def as_bytes(content):
    return lambda path: path.write_bytes(content.encode() if isinstance(content, str) else content)


def as_lines(records):
    return as_bytes("\ufeff" + "\r\n\r\n".join(map(json.dumps, records)))


TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)
WRITERS = {
    "npy": with_file(lambda file: np.save(file, np.asfortranarray(ROWS, ">f8"))),
    "npz": with_file(lambda file: np.savez_compressed(file, x=ROWS, y=np.arange(30), z=["a"])),
    "safetensors": lambda path: save_file({"x": ROWS.astype("f2"), "mask": ROWS > 0}, path),
    "bfloat16": lambda path: save_file({"x": ROWS.astype(ml_dtypes.bfloat16)}, path),
    "hdf5": lambda path: write_hdf5(path, **{"a/b": ROWS}),
    "parquet": lambda path: parquet.write_table(TABLE, path, row_group_size=7),
    "wide parquet": lambda path: parquet.write_table(
        pa.table({"n": range(30), **{f"d{i}": ROWS[:, i] for i in range(6)}}), path
    ),
    "arrow file": lambda path: write_arrow(path, pa.ipc.new_file, TABLE),
    "arrow stream": lambda path: write_arrow(path, pa.ipc.new_stream, TABLE),
    "arrow tensors": lambda path: write_arrow(path, pa.ipc.new_file, pa.table({"x": TENSORS})),
    "faiss": lambda path: write_faiss(path, "Flat"),
    "faiss graph": lambda path: write_faiss(path, "HNSW4"),
    "faiss with ids": lambda path: write_faiss(path, "IDMap2,Flat"),
    "fvecs": as_bytes(b"".join(struct.pack("<i", 6) + row.tobytes() for row in ROWS)),
    "diskann": as_bytes(struct.pack("<2I", 30, 6) + ROWS.tobytes()),
    "word2vec": as_bytes(b"30 6\n" + b"".join(b"same " + row.tobytes() + b"\n" for row in ROWS)),
    "json rows": as_bytes(json.dumps(LISTS, indent=1)),
    "json fields": as_bytes(json.dumps({"ids": list(range(30)), "vectors": LISTS})),
    "json answer": as_bytes(json.dumps({"data": [{"index": 1, "embedding": r} for r in LISTS]})),
    "json by word": as_bytes(json.dumps({f"w.{i}": row for i, row in enumerate(LISTS)})),
    "json by word, inside": as_bytes(
        json.dumps({"dim": 6, "words": {f"w{i}": row for i, row in enumerate(LISTS)}})
    ),
    "json lines": as_lines(LISTS),
    "json records": as_lines({"id": 2**63, "tags": ["a"], "x": {"values": row}} for row in LISTS),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_known_by_its_content(name, tmp_path, monkeypatch):
    monkeypatch.setattr("cgrt.formats.source.BLOCK_VALUES", 50)
    WRITERS[name](tmp_path / "file")
    rows = cgrt.read_vectors(tmp_path / "file")
    assert rows.dtype == np.float32 and rows.flags.writeable
    np.testing.assert_array_equal(rows, ROWS)


@pytest.mark.parametrize("name", [name for name in WRITERS if name != "arrow stream"])
def test_a_truncated_file_is_refused(name, tmp_path):
    path = tmp_path / "file"
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(cgrt.FormatError, match=f"^{path}: "):
        cgrt.read_vectors(path)


def test_files_of_other_projects(data, command, tmp_path):
    with open(data / "vectors/expected.csv") as file:
        cases = list(csv.DictReader(file))
    assert len(cases) >= 13
    for case in cases:
        path = data / "vectors" / case["file"]
        dim = int(case["dim"]) if case["format"] == "raw-f32" else None
        rows = cgrt.read_vectors(path, case["select"] or None, dim)
        assert rows.shape == (int(case["rows"]), int(case["dim"])), case
        assert rows[0, 0] == np.float32(case["first_value"]), case
        assert rows.sum(dtype=float) == pytest.approx(float(case["sum"]), 1e-9), case
        options = ["--select", case["select"]] * bool(case["select"]) + ["--dim", dim] * bool(dim)
        assert command("convert", path, "-o", "out.npy", *options).returncode == 0, case
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), rows)


SEVERAL = {
    "npz": with_file(lambda file: np.savez(file, train=ROWS, test=ROWS + 1)),
    "safetensors": lambda path: save_file({"train": ROWS, "test": ROWS + 1}, path),
    "hdf5": lambda path: write_hdf5(path, train=ROWS, test=ROWS + 1),
    "parquet": lambda path: parquet.write_table(
        pa.table({"test": [[1]] * 30, "train": LISTS}), path
    ),
    "json": as_bytes(json.dumps({"test": [[1]], "train": LISTS})),
    "json lines": as_lines({"test": [1, 2], "train": row} for row in LISTS),
    "csv": as_bytes("test,train\n" + "".join(f'"[1, 2]","{row}"\n' for row in LISTS)),
}


@pytest.mark.parametrize("name", SEVERAL)
def test_several_arrays_are_listed_for_select(name, tmp_path):
    path = tmp_path / "file"
    SEVERAL[name](path)
    for select in None, "trian":
        with pytest.raises(ValueError, match='(?=.*"train")(?=.*"test").*select='):
            cgrt.read_vectors(path, select)
    np.testing.assert_array_equal(cgrt.read_vectors(path, "train"), ROWS)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was loaded",)


@pytest.mark.parametrize(
    "write, cause",
    [
        (as_bytes(pickle.dumps(Trap())), "pickle"),
        (with_file(lambda file: np.save(file, np.array([Trap()]))), "pickle"),
        (with_file(lambda file: np.savez(file, x=np.array([Trap()]))), "pickle"),
        (with_file(lambda file: np.save(file, np.ones((2, 2, 2)))), "3 dimensions"),
        (with_file(lambda file: np.save(file, np.ones((2, 2), complex))), "complex"),
        (as_bytes(b""), "empty"),
        (as_bytes(bz2.compress(b"1,2")), "unpack"),
        (as_bytes("1.5,2.5".encode("utf-16")), "UTF-8"),
        (as_bytes(ROWS.tobytes()), "raw float32.*dim="),
        (as_bytes(struct.pack("<2I", 2, 3) + bytes(6)), "u8bin"),
        (lambda path: save_file({"x": ROWS.astype(ml_dtypes.float8_e5m2)}, path), "F8_E5M2"),
        (as_bytes('{"cat": [1, 2], "dog": [3, 4]}'), r'"cat", "dog".*select=.\*'),
        (as_bytes("[[1e300]]"), "too large"),
        (as_bytes("[[1, 2], [3]]"), "row 1 has 1 values"),
        (as_bytes("[[1, 2], [3, null]]"), "row 1 is not a list of numbers"),
        (as_lines([{"x": [1, 2]}, {"x": None}]), 'row 1 of "x" has no vector'),
        (lambda path: parquet.write_table(pa.table({"x": [[1.0], None]}), path), '1 of "x" has'),
        (lambda path: parquet.write_table(pa.table({"x": [[1.0], [None]]}), path), '1 of "x" is'),
        (lambda path: parquet.write_table(pa.table({"x": [[1], [1, 2]]}), path), '1 of "x" has 2'),
        (lambda path: write_faiss(path, "SQfp16"), "only Flat"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(write, cause, tmp_path):
    write(tmp_path / "file")
    with pytest.raises(cgrt.FormatError, match=cause):
        cgrt.read_vectors(tmp_path / "file")


def test_raw_floats_need_a_dim_that_fits(tmp_path):
    ROWS.tofile(tmp_path / "x.bin")
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "x.bin", dim=6), ROWS)
    with pytest.raises(cgrt.FormatError, match="bytes are left"):
        cgrt.read_vectors(tmp_path / "x.bin", dim=7)
    with pytest.raises(FileNotFoundError, match="y.bin: No such file"):
        cgrt.read_vectors(tmp_path / "y.bin")


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    write_hdf5(tmp_path / "x", a=ROWS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(cgrt.UnsupportedError, match=r"h5py.*cgrt\[formats\]"):
        cgrt.read_vectors(tmp_path / "x")


def test_every_command_takes_these_files(command, tmp_path):
    write_hdf5(tmp_path / "a.h5", train=ROWS, test=ROWS[[4, 9]])
    found = command("search", "a.h5", "a.h5", "--select", "train", "--select", "test", "-k1")
    assert [line.split()[2] for line in found.stdout.splitlines()] == [b"id", b"4", b"9"]
    piped = command("search", "a.h5", "-", "--select=train", "-k1", input=str(LISTS[5]).encode())
    assert piped.stdout.splitlines()[1].split()[2] == b"5"
    np.save(tmp_path / "a.npy", ROWS)
    assert b"leave out --select" in command("convert", "a.npy", "--select=train").stderr
    refused = command("index", "build", "a.h5", "-o", "x.index", text=True)
    assert refused.returncode == 1 and refused.stderr.count("\n") == 1
    assert "cgrt: a.h5: " in refused.stderr and "--select test" in refused.stderr


PEAK = """
import sys
from cgrt import _converter
from cgrt.formats.source import Source
for path in sys.argv[1:]:
    _converter.write_npy(Source(path, None, None), "/dev/null")
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
LARGE_WRITERS = {
    "npz": lambda path, rows: np.savez(path, rows),
    "safetensors": lambda path, rows: save_file({"x": rows}, path),
    "faiss": lambda path, rows: write_faiss(path, "Flat", rows),
    "parquet": lambda path, rows: parquet.write_table(
        pa.table({"x": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])}), path
    ),
}


@pytest.mark.parametrize("name", LARGE_WRITERS)
def test_memory_does_not_grow_with_the_file(name, tmp_path, rng):
    rows = rng.random((96 << 10, 256), np.float32)
    paths = tmp_path / f"small.{name}", tmp_path / f"large.{name}"
    LARGE_WRITERS[name](paths[0], rows[: len(rows) // 8])
    LARGE_WRITERS[name](paths[1], rows)
    small, large = map(int, subprocess.check_output([sys.executable, "-c", PEAK, *paths]).split())
    paths[1].unlink()
    assert (large - small) * 1024 < rows.nbytes / 3
