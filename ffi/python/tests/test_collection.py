"""A collection's records, filters and words, against plain Python."""

import functools
import math
import pickle
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import ORDERS, cosines, scores_by

VALUES = [None, True, False, 0, -0.0, 1, 1.0, 1.5, -3, 6, 2**53, 2**53 + 1, 2**63 - 1, -(2**63)]
VALUES += [2**64 + 1, -(10**400), 1e300, -1.7976931348623157e308, 5e-324, "", "1", "en", "En", "é"]
VALUES += [
    "a\0b",
    "null",
    [],
    [1],
    [True],
    ["en", 1.0],
    {},
    {"a": 1, "b": [2]},
    {"b": [2.0], "a": 1},
]
HOSTILE = [
    "",
    "'; DROP TABLE records; --",
    '"',
    "a.b",
    "$.a[0]",
    "{}",
    "?",
    "%",
    "\0",
    "a\0b",
    "or",
]
HOSTILE += ["0", "00", "\N{SNAKE}", "x" * 5000]
KEPT_FILE = Path(__file__).parent / "collection-version-1.db"


def is_number(value):
    return type(value) in (int, float)


def same(a, b):
    if type(a) is type(b) is list:
        return len(a) == len(b) and all(map(same, a, b))
    if type(a) is type(b) is dict:
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    return a == b and (type(a) is type(b) or is_number(a) and is_number(b))


def passes(condition, metadata):
    if len(condition) == 2:
        word, inner = condition
        if word == "not":
            return not passes(inner, metadata)
        return {"and": all, "or": any}[word](passes(each, metadata) for each in inner)
    field, word, bound = condition
    if field not in metadata:
        return False
    value = metadata[field]
    if word in ORDERS:
        is_alike = is_number(value) and is_number(bound) or type(value) is type(bound) is str
        return is_alike and ORDERS[word](value, bound)
    if word == "any_bits":
        return is_number(value) and value == int(value) and int(value) & bound != 0
    if word == "contains":
        if type(value) is type(bound) is str:
            return bound in value
        return type(value) is list and any(same(each, bound) for each in value)
    listed = bound if word.endswith("in") else [bound]
    return any(same(value, each) for each in listed) == (word in ("==", "in"))


def draw(chance, fields, depth=0):
    words = ["==", "!=", "in", "not in", "any_bits", "contains", *ORDERS]
    word = chance.choice(words + ["and", "or", "not"] * (depth < 2))
    if word == "not":
        return word, draw(chance, fields, depth + 1)
    if word in ("and", "or"):
        return word, [draw(chance, fields, depth + 1) for _ in range(chance.randrange(4))]
    bounds = VALUES
    if word in ORDERS:
        bounds = [v for v in VALUES if type(v) in (int, float, str)] + [math.inf, -math.inf, 0.5]
    elif word == "any_bits":
        bounds = [0, 1, 6, 2**62, 2**63, -2]
    bound = chance.sample(bounds, 3) if word.endswith("in") else chance.choice(bounds)
    return chance.choice(fields), word, bound


@pytest.mark.parametrize("declared", [None, str, int, float, "others"])
def test_any_metadata_filters_alike_however_it_is_declared(declared, device, rng):
    chance, names = random.Random(3), ["a", "b"]
    fields = dict.fromkeys(names, declared) if declared else None
    if declared == "others":
        fields = {f"other {i}": str for i in range(32)}
    notes, model = cgrt.Collection(dim=4, fields=fields, device=device), {}
    vectors, query = rng.normal(size=(150, 4)), rng.normal(size=4)
    scores = cosines([query], vectors)[0]
    for _ in range(6):
        written = {
            str(row): {name: chance.choice(VALUES) for name in names if chance.random() < 0.85}
            for row in chance.sample(range(150), 60)
        }
        notes.upsert(written.keys(), vectors[[*map(int, written)]], metadata=written.values())
        model |= written
        for _ in range(80):
            condition = draw(chance, names)
            want = {key for key in model if passes(condition, model[key])}
            assert set(notes.keys([condition])) == want, condition
            found = [hit.key for hit in notes.search(query, 5, where=[condition])]
            assert found == sorted(want, key=lambda key: -scores[int(key)])[:5]
        assert notes.count([condition]) == notes.remove(where=[condition]) == len(want)
        model = {key: model[key] for key in model.keys() - want}
        assert len(notes) == len(model)


def test_filters_have_no_limit_of_fields_or_size():
    notes = cgrt.Collection(dim=1)
    notes.upsert(map(str, range(40)), [[1]] * 40, metadata=[{str(i): i} for i in range(40)])
    for i in range(40):
        assert notes.keys([(str(i), "==", i)]) == [str(i)]
    many = [("or", [("3", "==", i) for i in range(100)])]
    assert [hit.key for hit in notes.search([1], where=many, among=["3", "4", "absent"])] == ["3"]


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
def test_records_come_back(metric, device, rng, tmp_path):
    path, vectors = tmp_path / "a b?c#%41.db", rng.normal(size=(1200, 5)).astype("f4")
    keys, metadata = [f"k{i}" for i in range(1200)], [{"n": np.int64(i)} for i in range(1200)]
    with cgrt.Collection(path, 5, metric, {"n": int}) as notes:
        notes.upsert(np.array(keys), vectors, texts=keys, metadata=metadata)
        notes.upsert("k0", vectors[0])
    assert [each.name for each in tmp_path.iterdir()] == [path.name]
    with pytest.raises(cgrt.FileError, match="closed"):
        len(notes)
    notes = cgrt.Collection(path, device=device)
    assert (notes.dim, notes.metric, notes.fields, len(notes)) == (5, metric, {"n": int}, 1200)
    assert_array_equal([record.vector for record in notes.get(keys[::-1])], vectors[::-1])
    assert notes.get("k0")[2:] == (None, {}) and notes.get(["k7"])[0][2:] == ("k7", {"n": 7})
    scores = scores_by(metric, vectors[7:8], vectors)[0]
    order = np.argsort(scores if metric == "l2" else -scores)
    for each in notes, pickle.loads(pickle.dumps(notes)):
        hits = each.search(vectors[7], k=2000)
        assert [hit.key for hit in hits[:20]] == [keys[i] for i in order[:20]]
        assert_allclose([hit.score for hit in hits], scores[order], 1e-6, 1e-6)
    for call in notes.get, notes.remove:
        with pytest.raises(KeyError, match="absent"):
            call(["k1", "absent"])
    assert notes.get(["absent"], missing_ok=True) == [None]
    assert notes.remove(["k1", "k1", "absent"], missing_ok=True) == 1
    assert "k1" not in notes and "k2" in notes and 2 not in notes


def test_keys_and_field_names_are_only_text():
    notes = cgrt.Collection(dim=1, fields=dict.fromkeys(HOSTILE[::2], str))
    notes.upsert(HOSTILE, [[1]] * len(HOSTILE), HOSTILE, [{name: name} for name in HOSTILE])
    for name in HOSTILE:
        assert notes.search([1], where=[(name, "==", name)]) == [(name, 1, name, {name: name})]
        assert notes.get(name).text == name and notes.remove(name) == 1
    assert len(notes) == 0


def bm25(texts, words):
    """As FTS5's manual defines it."""
    counts = [Counter(text.split()) for text in texts]
    lengths = np.array([count.total() for count in counts])
    scores = np.zeros(len(texts))
    for word in words:
        found = np.array([count[word] for count in counts])
        rarity = math.log((len(texts) - (found > 0).sum() + 0.5) / ((found > 0).sum() + 0.5))
        damping = 1.2 * (0.25 + 0.75 * lengths / lengths.mean())
        scores += max(rarity, 1e-6) * found * 2.2 / (found + damping)
    return scores


def test_words_are_fused_by_rank(device, rng):
    notes, vectors = cgrt.Collection(dim=6, device=device), rng.normal(size=(300, 6))
    texts = [" ".join(f"w{n}" for n in rng.integers(0, 40, rng.integers(1, 12))) for _ in vectors]
    keys = [str(i) for i in range(300)]
    notes.upsert([*keys, "gone"], [[1] * 6] * 301, ["w1 w2"] * 301)
    notes.upsert(keys, vectors, texts, [{"odd": i % 2} for i in range(300)])
    notes.remove("gone")
    words, near = bm25(texts, ["w1", "w2"]), cosines(vectors[:1], vectors)[0]
    for where, rows in (None, range(300)), ([("odd", "==", 1)], range(1, 300, 2)):
        matching = sorted((i for i in rows if words[i]), key=lambda i: -round(words[i], 12))
        hits = notes.search(k=8, text="W1, w2 w1", where=where)
        assert [int(hit.key) for hit in hits] == matching[:8]
        assert_allclose([hit.score for hit in hits], words[matching[:8]])
        fused = Counter()
        for ranking in sorted(rows, key=lambda i: -near[i]), matching:
            fused.update({i: 1 / (60 + rank) for rank, i in enumerate(ranking, 1)})
        hits = notes.search(vectors[0], 20, text="w1 w2", where=where)
        assert [int(hit.key) for hit in hits] == sorted(fused, key=lambda i: (-fused[i], i))[:20]
        assert_allclose([hit.score for hit in hits], [fused[int(hit.key)] for hit in hits])


@pytest.mark.parametrize("k", [3, 40, 400])
@pytest.mark.parametrize("query", ["w0 w30 w1", "w9 w0", "w0 w1", "w0 absent"])
def test_common_words_count_as_bm25_has_it(query, k, rng):
    chances = 1 / np.arange(1, 41)
    drawn = (rng.choice(40, rng.integers(5, 25), p=chances / chances.sum()) for _ in range(400))
    texts = [" ".join(f"w{n}" for n in each) for each in drawn]
    notes = cgrt.Collection(dim=1)
    notes.upsert(map(str, range(400)), [[1]] * 400, texts)
    scores = bm25(texts, query.split())
    for rows in range(400), range(0, 400, 3):
        hits = notes.search(k=k, text=query, among=None if len(rows) == 400 else map(str, rows))
        want = sorted((scores[i] for i in rows if scores[i]), reverse=True)[:k]
        assert_allclose([hit.score for hit in hits], want, 1e-12)
        assert_allclose([scores[int(hit.key)] for hit in hits], want, 1e-12)
    assert len(notes.keys()) == 400 and notes._view is None


def test_query_words_are_never_syntax():
    notes = cgrt.Collection(dim=1)
    texts = {"logic": "this AND NOT that", "cafe": "Café near text", "stem": "prefixed"}
    notes.upsert(texts.keys(), [[1]] * 3, texts.values())
    for text, want in {
        "NOT": {"logic"},
        "cafe NOT this": {"cafe", "logic"},
        "cafe\N{COMBINING ACUTE ACCENT}": {"cafe"},
        'NEAR("': {"cafe"},
        "text:that": {"cafe", "logic"},
        "-that ^this": {"logic"},
        "prefix*": set(),
        "\0that\ud800": {"logic"},
        **dict.fromkeys(["", " ", '"', "*", "\N{EM DASH}", "'; DROP TABLE words; --"], set()),
    }.items():
        assert {hit.key for hit in notes.search(text=text)} == want, text
        assert len(notes.search([1], text=text)) == 3
    with pytest.raises(cgrt.ArgumentError, match="4096"):
        notes.search(text=" ".join(map(str, range(5000))))


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"keys": ["a", "a"]}, "'a' is given twice"),
        ({"keys": ["a", 2]}, r"keys\[1\]"),
        ({"keys": ["a", "\ud800"]}, "surrogate"),
        ({"keys": "ab"}, "1 keys but 2 vectors"),
        ({"vectors": [[1], [2]]}, "dim 2"),
        ({"vectors": [[1, 0], [1, np.nan]]}, "NaN"),
        ({"vectors": [[1, 0], [1, 1e30]]}, "1e"),
        ({"texts": ["a"]}, "texts has 1"),
        ({"texts": ["a", b"b"]}, r"texts\[1\]"),
        ({"metadata": [{}, "b"]}, r"metadata\[1\]"),
        ({"metadata": [{}, {"a": {1: 2}}]}, "not a str"),
        ({"metadata": [{}, {"a": math.nan}]}, "nan"),
        ({"metadata": [{}, {"a": {1}}]}, "set"),
        ({"metadata": [{}, functools.reduce(lambda a, _: {"a": a}, range(5000), 1)]}, "64 levels"),
    ],
)
def test_a_bad_write_changes_nothing(change, cause):
    notes = cgrt.Collection(dim=2, metric="dot")
    notes.upsert("a", [1, 1], "kept")
    with pytest.raises(cgrt.ArgumentError, match=cause):
        notes.upsert(**{"keys": ["a", "b"], "vectors": [[1, 0], [0, 1]]} | change)
    assert notes.search([1, 1]) == [("a", 2, "kept", {})]


def test_the_kept_file_of_version_1_opens(tmp_path):
    notes = cgrt.Collection(shutil.copy(KEPT_FILE, tmp_path))
    assert (notes.dim, notes.metric, notes.fields) == (2, "dot", {"lang": str, "year": int})
    assert notes.search([1, 2]) == [
        ("b", 11, "Le café est prêt", {"lang": "fr", "year": -5, "tags": ["x", None]}),
        ("a", 5, "The tea is ready", {"lang": "en", "year": 2020}),
        ("c", -1, None, {}),
    ]
    assert [hit.key for hit in notes.search(text="cafe", where=[("year", "<", 0)])] == ["b"]
    notes.upsert("b", [0, 0], "tea")
    assert notes.keys() == ["a", "c", "b"] and notes.search(text="cafe") == []


def test_flat_metadata_comes_back_as_it_was():
    flat = [value for value in VALUES + HOSTILE if not isinstance(value, list | dict)]
    given = [{}, *({field: value, '\n"': "}\n{"} for field in HOSTILE for value in flat), {}]
    notes, keys = cgrt.Collection(dim=1), [str(i) for i in range(len(given))]
    notes.upsert(keys, np.ones((len(keys), 1)), metadata=given)
    assert repr([record.metadata for record in notes.get(keys)]) == repr(given)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM vectors",
        "UPDATE vectors SET id = 2",
        "UPDATE vectors SET vector = 'sixteen letters.'",
        "UPDATE vectors SET vector = substr(vector, 1, 8)",
        "UPDATE vectors SET vector = substr(vector, 1, 15)",
    ],
)
def test_a_record_without_its_vector_is_damage(damage, tmp_path):
    notes = cgrt.Collection(tmp_path / "notes.db", 2)
    notes.upsert(["a", "b"], np.eye(2))
    with closing(sqlite3.connect(tmp_path / "notes.db")) as db, db:
        db.execute(damage)
    for call in notes.count, lambda: notes.get(["a", "b"]), lambda: notes.remove(["a", "b"]):
        with pytest.raises(cgrt.FileError, match="damaged"):
            call()


def test_other_files_are_refused_and_left_alone(tmp_path):
    (tmp_path / "text").write_text("a note\n" * 100)
    cgrt.Index(2).save(tmp_path / "index")
    (tmp_path / "short").write_bytes(KEPT_FILE.read_bytes()[:1500])
    for name, statement in ("other", "CREATE TABLE t (a)"), ("newer", "PRAGMA user_version = 2"):
        if name == "newer":
            shutil.copy(KEPT_FILE, tmp_path / name)
        with closing(sqlite3.connect(tmp_path / name)) as db:
            db.execute(statement)
    shutil.copy(KEPT_FILE, tmp_path / "good")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, options, cause in [
        ("text", {"dim": 2}, "not a cgrt collection"),
        ("index", {"dim": 2}, "not a cgrt collection"),
        ("other", {"dim": 2}, "another program's database"),
        ("newer", {}, "format version 2"),
        ("short", {"dim": 2}, "malformed"),
        ("good", {"dim": 3}, "dim 2, not 3"),
        ("good", {"metric": "l2"}, "metric 'dot', not 'l2'"),
        ("absent", {}, "give dim"),
        ("", {"dim": 2}, "is a folder"),
    ]:
        with pytest.raises(cgrt.Error, match=f"{name}.*{cause}"):
            cgrt.Collection(tmp_path / name, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
