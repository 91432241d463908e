"""A file gives its vectors, with its ids and columns, or a refusal. Never other numbers."""

import base64
import gzip
import json

import cgrt
import faiss
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from safetensors.numpy import save_file

ROWS = np.random.default_rng(8).normal(size=(20, 32)).astype("f4")
LISTS = ROWS.tolist()
IDS = np.arange(20)[::-1] * 7 + 2**53 + 1
WORDS = list(range(40, 0, -2))
SAVERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "arrow": lambda frame, path: frame.to_feather(path),
    "jsonl": lambda frame, path: path.write_text("\n".join(map(json.dumps, records(frame)))),
}


def records(frame):
    return frame.to_dict("records")


@pytest.fixture(params=SAVERS)
def save(request, tmp_path):
    def save(**columns):
        path = tmp_path / f"rows.{request.param}"
        SAVERS[request.param](pd.DataFrame(columns), path)
        return path

    return save


@pytest.mark.parametrize(
    "as_text",
    [
        lambda row: str(row.tolist()),
        lambda row: "[" + ", ".join(f"np.float32({value})" for value in row) + "]",
        lambda row: str(row.tolist()).replace(" ", ""),
    ],
)
def test_vectors_as_text_are_read(save, as_text):
    path = save(words=WORDS, embedding=list(map(as_text, ROWS)))
    np.testing.assert_array_equal(cgrt.read_vectors(path), ROWS)


@pytest.mark.parametrize("name", ["embedding", "e"])
@pytest.mark.parametrize("others", [{"words": WORDS, "x": ROWS[:, 0]}, {"lines": [[3, 12]] * 20}])
@pytest.mark.parametrize(
    "as_text",
    [
        lambda row: base64.b64encode(row).decode(),
        lambda row: f"tensor({row.tolist()})",
        lambda row: "{1:0.5,7:0.25}/32",
    ],
)
def test_vectors_that_cannot_be_read_are_named(save, name, others, as_text):
    with pytest.raises(cgrt.FormatError, match=f'"{name}"'):
        cgrt.read_vectors(save(**others, **{name: list(map(as_text, ROWS))}))


def test_vectors_that_were_never_made_are_named(save):
    with pytest.raises(cgrt.FormatError, match='"embedding"'):
        cgrt.read_vectors(save(lines=[[3, 12]] * 20, embedding=[None] * 20))


@pytest.mark.parametrize("others", [{}, {"text": ["a"] * 20}, {"a": ["a"] * 20, "b": ["b"] * 20}])
@pytest.mark.parametrize("row", [0, 1, 19])
@pytest.mark.parametrize("nothing", [None, []])
def test_a_row_without_its_vector_is_refused(save, others, row, nothing):
    path = save(**others, embedding=[*LISTS[:row], nothing, *LISTS[row + 1 :]])
    place = f"line {row + 2}" if path.suffix == ".csv" else f"row {row}"
    with pytest.raises(cgrt.FormatError, match=place + r"\b"):
        cgrt.read_vectors(path)


@pytest.mark.parametrize(
    "content, cause",
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1234\n", "LFS"),
        ('cat,\ndog,"[0.5, 0.25]"\n', "line 1"),
        ('cat,"[0.5, x]"\ndog,"[0.5, 0.25]"\n', 'line 1: "x"'),
        ("cat\ndog 0.5 0.25 0.75\n", "line 1"),
        ("cat,NA,NA\ndog,0.5,0.25\n", "line 1"),
        ("x,y\n0.5,0.25\n,\n0.5,0.75\n", "line 3"),
        ('text,v\na,"[0.5, 0.25]"\n,\nb,"[0.5, 0.75]"\n', "line 3"),
        ("id,text,x,y\n1,a,0.5,0.25\n,b,,\n3,c,0.5,0.75\n", "line 3"),
        ("x,y\nerror,error\n0.5,0.25\n0.5,0.75\n", "line 2"),
        ("x,y\n#DIV/0!,#VALUE!\n0.5,0.25\n0.5,0.75\n", "line 2"),
        ("#N/A,#N/A\n0.5,0.25\n0.5,0.75\n", "line 1"),
        ("ice cream,,,\n" + "dog,0.5,0.25,0.75\n" * 9, "line 1"),
        ("ice cream\n" + "hot dog,0.5,0.25,0.75\n" * 9, "line 1"),
        ("x0,x1,x2\n0.5,0.25,NA\n0.5,0.75,NA\n", '"x2"'),
        ("0.5,0.25,NA\n0.5,0.75,NA\n", "line 1"),
        ("text,words\nhello,5\nbye,3\n", "one number a row"),
        ('t,x,y\n"cat,0.5,0.25\n"dog",0.5,0.75\nfox,0.5,0.5\n', "quote on line 2"),
        ("0.5,1e999\n", "too large"),
        ("3,16777217\n", "16777217"),
        ("0.5,0.25\n3,16777217\n", "16777217"),
        ("x,y,z\n0.5,0.25,\u22121.5\n0.5,0.75,\u22122.5\n", '"z"'),
        ('v,v\n"[0.5, 0.25]","[0.75, 1.5]"\n', '"v" twice'),
    ],
)
def test_a_table_drops_and_changes_nothing(content, cause, tmp_path):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(cgrt.FormatError, match=cause):
        cgrt.read_vectors(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.json", b"[[0.5, 1e999]]", "too large"),
        ("a.json", b'[{"v": [0.5], "v": [0.25]}]', "twice"),
        ("a.jsonl", b'{"v": [0.5]}\n{"v": [0.5], "v": [0.25]}', "twice"),
        ("a.jsonl", b'{"data": [{"v": [0.5]}]}\n{"data": null}', "row 1"),
        ("a.jsonl", b'{"lines": [3, 12]}\n' * 999 + b'{"e": [0.5]}\n' * 2, "several"),
        ("a.json", b'{"0": [0.5], "1": null}', "row 1"),
        ("a.json", b'{"v": [0.5], "layers": {"7": [0.25]}}', "several"),
        ("a.json", b'{"a": {"v": [0.5]}, "b": {"v": [0.25]}, "c": {"v": null}}', "row 2"),
        ("a.jsonl", b'{"title": {"v": [0.5]}, "body": {"v": [0.25]}}\n' * 20, "several"),
        ("a.json", b'[{"lines": [3, 12], "e": ["0.5", "0.25"]}]', '"e"'),
        ("a.json", b'[{"lines": [3, 12], "e": {"0": 0.5, "1": 0.25}}]', '"e"'),
        ("a.json", b'[{"lines": [3, 12], "e": "0.5,0.25,0.75"}]', '"e"'),
        ("a.json", b'{"lines": [[3, 12], [4, 5]], "embedding": [0.5, 0.25]}', '"embedding"'),
        ("a.npy", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("a.ivecs", np.array([1, 2**24 + 1], "<i4").tobytes(), "16777217"),
        ("a.ivecs", np.array([1, -(2**24) - 1], "<i4").tobytes(), "16777217"),
        ("a.mat", b"MATLAB 5.0 MAT-file".ljust(128) + ROWS.tobytes(), "MATLAB"),
        ("a.bin", np.array([7, 20, 32], "<i4").tobytes() + ROWS.tobytes(), "header"),
        ("a.bin", (ROWS.astype("f8") / 3).tobytes(), "not float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_python_and_the_command_refuse_alike(name, content, cause, tmp_path, command):
    (tmp_path / name).write_bytes(content)
    dim = 1 if name.endswith(("bin", "mat")) else None
    with pytest.raises(cgrt.FormatError, match=cause):
        cgrt.read_vectors(tmp_path / name, dim=dim)
    assert cause in command("convert", name, *["--dim=1"] * bool(dim), text=True).stderr


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("note", ["[1]", "[3, 12]", "(48.1, 11.6)"])
def test_a_citation_is_no_vector(kind, note, tmp_path):
    SAVERS[kind](pd.DataFrame({"note": [note] * 20, "v": LISTS}), tmp_path / "a")
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "a"), ROWS)


@pytest.mark.parametrize("kind", ["csv", "parquet", "arrow"])
@pytest.mark.parametrize("note", ["[3, 12]", "(48.1, 11.6, 0.5)", [3, 12]])
def test_a_short_list_is_not_taken_in_place_of_more_columns(kind, note, tmp_path):
    frame = pd.DataFrame(ROWS[:, :4], columns=list("wxyz")).assign(note=[note] * 20)
    SAVERS[kind](frame, tmp_path / "a")
    with pytest.raises(cgrt.FormatError, match='"note".*w:z'):
        cgrt.read_vectors(tmp_path / "a")
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "a", "w:z"), ROWS[:, :4])


NOTES = {
    "citation": ["[1]"] * 20,
    "place": ["(48.1, 11.6)"] * 20,
    "fields": [{"page": 3, "score": 0.5}] * 20,
    "time": [{"at": pd.Timestamp(1, tz="UTC")}] * 20,
    "hash": [row[:8].tobytes() for row in ROWS],
    "picture": [bytes(100 + size) for size in range(20)],
    "picture and name": [{"bytes": bytes(100), "path": "a.png"}] * 20,
}


@pytest.mark.parametrize("note", NOTES)
def test_notes_beside_columns_of_numbers_change_nothing(note, tmp_path):
    frame = pd.DataFrame(ROWS[:, :3], columns=list("xyz")).assign(note=NOTES[note])
    frame.to_parquet(tmp_path / "a")
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "a"), ROWS[:, :3])


@pytest.mark.parametrize(
    "packed",
    [np.ndarray.tobytes, lambda row: {"values": row}, lambda row: {"d0": row[0], "d1": row[1]}],
)
def test_packed_vectors_are_named(packed, tmp_path):
    frame = pd.DataFrame(ROWS[:, :3], columns=list("xyz")).assign(e=list(map(packed, ROWS)))
    frame.to_parquet(tmp_path / "a")
    with pytest.raises(cgrt.FormatError, match='"e" may hold'):
        cgrt.read_vectors(tmp_path / "a")


@pytest.mark.parametrize(
    "documents, rows",
    [
        ([{"0": LISTS[0], "model": "a"}], 1),
        ([{"": LISTS}], 20),
        ([{"a.b": {"item": LISTS}}], 20),
        ([{"size": 1e300, "id": 2**64, "v": row} for row in LISTS], 20),
        ([{f"w{i}": row} for i, row in enumerate(LISTS)], 20),
        ([{"data": [{"v": row} for row in LISTS[i : i + 2]]} for i in range(0, 20, 2)], 20),
        ([dict.fromkeys(map(str, range(1500)), 1) | {"embedding": row} for row in LISTS], 20),
    ],
)
def test_json_of_odd_shapes(documents, rows, tmp_path):
    (tmp_path / "a").write_text("\n".join(map(json.dumps, documents)))
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "a"), ROWS[:rows])


@pytest.mark.parametrize("as_record", [lambda row: row, lambda row: {"text": "a", "v": row}])
def test_a_long_json_table_is_checked_to_its_end(as_record, tmp_path):
    table = {f"w{i}": as_record(LISTS[i % 20]) for i in range(1200)} | {
        "vector": as_record(LISTS[0])
    }
    (tmp_path / "a").write_text(json.dumps(table))
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "a"), ROWS[np.arange(1201) % 20])
    (tmp_path / "a").write_text(json.dumps(table | {"last": as_record(None)}))
    with pytest.raises(cgrt.FormatError, match="row 1201"):
        cgrt.read_vectors(tmp_path / "a")


@pytest.mark.parametrize("count", [2, 20])
def test_keyed_records_with_unreadable_vectors_are_refused(count, tmp_path):
    records = {f"d{i}": {"lines": [3, 12], "embedding": "AAAA" * 9} for i in range(count)}
    (tmp_path / "a").write_text(json.dumps(records))
    with pytest.raises(cgrt.FormatError, match='embedding" may hold'):
        cgrt.read_vectors(tmp_path / "a")


def test_pickled_vectors_are_named(tmp_path):
    np.savez(tmp_path / "a.npz", embeddings=np.array([[1.0], [1, 2]], object), boxes=ROWS)
    with pytest.raises(cgrt.FormatError, match='"embeddings"'):
        cgrt.read_vectors(tmp_path / "a.npz")


def test_uneven_vectors_in_hdf5_are_named(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["boxes"] = ROWS
        file.create_dataset("embeddings", (20,), h5py.vlen_dtype("f4"))
    with pytest.raises(cgrt.FormatError, match='"embeddings"'):
        cgrt.read_vectors(tmp_path / "a.h5")


def test_a_pandas_index_is_no_dimension(tmp_path):
    index = pd.Index(ROWS[:, 9], name="time")
    pd.DataFrame(ROWS[:, :3], index, list("xyz")).to_parquet(tmp_path / "a")
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / "a"), ROWS[:, :3])


def test_a_page_checksum_is_checked(tmp_path):
    path = tmp_path / "a"
    table = pa.table({"x": list(ROWS)})
    parquet.write_table(table, path, compression="none", write_page_checksum=True)
    content = bytearray(path.read_bytes())
    content[content.index(ROWS[3, 3].tobytes())] ^= 1
    path.write_bytes(content)
    with pytest.raises(cgrt.FormatError, match="checksum"):
        cgrt.read_vectors(path)


def test_a_folder_of_shards(tmp_path, command):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/_SUCCESS").touch()
    for row, vector in enumerate(LISTS):
        parquet.write_table(pa.table({"x": [vector]}), tmp_path / f"set/part-{row}.parquet")
    command("convert", "set", "-o", "a.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), ROWS)
    (tmp_path / "set/part-3.parquet").write_text("version https://git-lfs")
    with pytest.raises(cgrt.FormatError, match="part-3.parquet is not one"):
        cgrt.read_vectors(tmp_path / "set")


def test_gzip(save):
    path = save(embedding=LISTS)
    packed = path.with_name(path.name + ".gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    np.testing.assert_array_equal(cgrt.read_vectors(packed), ROWS)


@pytest.mark.parametrize("count", [2, 20])
def test_json_keyed_by_id(count, tmp_path, command):
    path = tmp_path / "a.json"
    rows = dict(zip(IDS.tolist(), LISTS[:count], strict=False))
    path.write_text(json.dumps({f"d.{id}": {"text": "a", "v": row} for id, row in rows.items()}))
    np.testing.assert_array_equal(cgrt.read_vectors(path), ROWS[:count])
    path.write_text(json.dumps(rows))
    assert best_ids(command, tmp_path, "a.json")[:count] == list(rows)


def test_json_as_pandas_saves_it(tmp_path, command):
    pd.DataFrame({"doc": IDS, "v": LISTS}).to_json(tmp_path / "a.json")
    assert best_ids(command, tmp_path, "a.json", "--ids=doc") == IDS.tolist()


def best_ids(command, folder, *words):
    np.save(folder / "queries.npy", ROWS)
    result = command("search", words[0], "queries.npy", *words[1:], "-k1", "--json", text=True)
    assert result.returncode == 0, result.stderr
    return [id for hits in json.loads(result.stdout) for id in hits["ids"]]


@pytest.mark.parametrize("kind", ["IDMap,Flat", "IDMap2,HNSW4", "IVF2,Flat", "IDMap,IVF2,Flat"])
@pytest.mark.parametrize("metric", [faiss.METRIC_L2, faiss.METRIC_INNER_PRODUCT])
def test_a_faiss_file_keeps_its_metric_and_ids(kind, metric, tmp_path, command):
    rows = ROWS[::-1] * np.arange(1, 21, dtype="f4")[:, None]
    index = faiss.index_factory(32, kind, metric)
    index.train(rows)
    index.add_with_ids(rows, IDS)
    faiss.write_index(index, str(tmp_path / "a.faiss"))
    distances = ((ROWS[:, None].astype(float) - rows) ** 2).sum(2)
    scores = -distances if metric == faiss.METRIC_L2 else ROWS.astype(float) @ rows.T
    assert best_ids(command, tmp_path, "a.faiss") == IDS[scores.argmax(1)].tolist()
    assert best_ids(command, tmp_path, "a.faiss", "--metric=cosine") == IDS[::-1].tolist()


def test_columns_become_ids_and_attributes(save, tmp_path, command):
    path = save(doc=IDS, year=WORDS, price=ROWS[:, 0].astype(float), name=["a"] * 20, v=LISTS)
    tags = "--ids=doc", "--attribute=year", "--attribute=cost:float64=price"
    assert best_ids(command, tmp_path, path, *tags) == IDS.tolist()
    command("index", "build", path, "-o", "a.index", *tags)
    listed = command("index", "ids", "a.index", "--where", "year > 10 and cost < 0").stdout
    assert list(map(int, listed.split())) == sorted(IDS[(np.array(WORDS) > 10) & (ROWS[:, 0] < 0)])
    for column, cause in ("name", "no number"), ("price", "whole number"), ("dco", "neither"):
        refused = command("index", "build", path, "-o", "b.index", "--ids", column, text=True)
        assert column in refused.stderr and cause in refused.stderr


def test_flags_become_attributes(save, command):
    path = save(seen=ROWS[:, 0] > 0, v=LISTS)
    command("index", "build", path, "-o", "a.index", "--attribute=seen")
    listed = command("index", "ids", "a.index", "--where", "seen == 1").stdout
    assert list(map(int, listed.split())) == np.flatnonzero(ROWS[:, 0] > 0).tolist()


def test_flat_arrays_become_ids(tmp_path, command):
    arrays = {"x": ROWS, "doc": IDS}
    np.savez(tmp_path / "a.npz", **arrays)
    save_file(arrays, tmp_path / "a.safetensors")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(arrays)
    for name in "a.npz", "a.safetensors", "a.h5":
        assert best_ids(command, tmp_path, name, "--ids=doc") == IDS.tolist()


def test_a_named_column_is_no_dimension(tmp_path, command):
    (tmp_path / "a.csv").write_text("x;price;y\n0,5;2,5;0,25\n0,75;-1,5;0,5\n")
    command("index", "build", "a.csv", "-o", "a.index", "--attribute", "price:float64")
    assert command("index", "ids", "a.index", "--where", "price == -1.5").stdout == b"1\n"
    assert command("search", "a.index", "-", input=b"0.5,0.25").returncode == 0


@pytest.mark.parametrize("suffix", ["fvecs", "fbin", "csv", "tsv", "f32"])
def test_a_matrix_is_written_as_its_name_says(suffix, tmp_path, command):
    np.save(tmp_path / "a.npy", ROWS)
    command("convert", "a.npy", "-o", f"b.{suffix}")
    assert b"NUMPY" not in (tmp_path / f"b.{suffix}").read_bytes()
    np.testing.assert_array_equal(cgrt.read_vectors(tmp_path / f"b.{suffix}", dim=32), ROWS)
