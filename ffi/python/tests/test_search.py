"""Every kind of search, against NumPy in float64."""

import os
from types import SimpleNamespace

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import RELATIONS, assert_hits, best, cosines, max_sim, scores_by

COUNT = 700


@pytest.fixture
def notes(device, rng):
    it = SimpleNamespace(rows=rng.normal(size=(COUNT, 19)), queries=rng.normal(size=(6, 19)))
    it.rows[500:510] = it.rows[0] = it.queries[0]
    it.ids = rng.permutation(COUNT).astype("u8") * np.uint64(2**54)
    it.sessions, it.times = rng.integers(0, 8, COUNT), np.arange(COUNT)
    it.index = cgrt.Index(dim=19, attributes=["session", "time"], device=device)
    it.index.add(it.ids, it.rows, attributes={"session": it.sessions, "time": it.times})
    it.scores = cosines(it.queries, it.rows)
    return it


@pytest.mark.parametrize("metric", ["cosine", "dot", "l2"])
@pytest.mark.parametrize("storage, rows", [("float32", "device"), ("float16", "host")])
def test_top_k(metric, storage, rows, device, rng):
    corpus, queries = rng.normal(1, 1, (900, 33)), rng.normal(1, 1, (300, 33)).astype("f4")
    index, ids = cgrt.Index(33, metric, storage, rows, device=device), np.arange(900) + 5
    index.add(ids, corpus.astype(storage))
    scores = scores_by(metric, queries, corpus.astype(storage))
    # The library ranks by the float32 scores that it returns.
    want = best(scores.astype("f4"), ids, 7, sign=-1 if metric == "l2" else 1)
    assert_hits(index.search(queries, 7), want)
    assert_hits(index.search(queries[:3], k=7), [part[:3] for part in want])
    for flat in queries[4], queries[4].tolist():
        assert_hits(index.search(flat, 7), [part[4] for part in want])
    assert index.search(queries[:0], 7)[1].shape == (0, 7)


def test_real_embeddings(data, device):
    rows = cgrt.read_vectors(data / "embeddings/products_ada002.npy")
    index = cgrt.Index(1536, device=device)
    index.add(range(101), rows)
    assert_hits(index.search(rows, 5), best(cosines(rows, rows), np.arange(101), 5))


def test_hits_are_padded_up_to_the_largest_k(notes):
    found = notes.index.search(notes.queries[1:2], 65536)
    assert_hits(found, best(notes.scores[1:2], notes.ids, 65536))
    assert found[1][0, COUNT] == cgrt.NO_ID


COMPARISONS = {
    **RELATIONS,
    "all_bits": lambda values, bits: values & bits == bits,
    "any_bits": lambda values, bits: values & bits != 0,
    "no_bits": lambda values, bits: values & bits == 0,
}


def test_filters(notes):
    ids, some = notes.ids, notes.times % 3 == 0
    as_set = cgrt.IdSet(ids[some], device=notes.index.device)
    cases = [({"where": [("session", n, 5)]}, f(notes.sessions, 5)) for n, f in COMPARISONS.items()]
    cases += [
        ({"where": [("session", "in", [])]}, False),
        ({"among": []}, False),
        ({"among": {*ids[some].tolist(), 1}}, some),
        ({"among": as_set}, some),
        ({"exclude": as_set}, ~some),
        ({"exclude": [], "where": []}, True),
        (
            {
                "where": [("session", "in", {3, 4}), ("time", ">=", np.int64(100))],
                "exclude": ids[some],
                "threshold": 0.3,
            },
            np.isin(notes.sessions, [3, 4]) & (notes.times >= 100) & ~some & (notes.scores >= 0.3),
        ),
    ]
    for options, allowed in cases:
        want = best(notes.scores, ids, 20, allowed)
        assert_hits(notes.index.search(notes.queries, 20, **options), want)


def test_each_query_has_its_own_filters(notes, rng):
    ids, sessions = notes.ids, rng.integers(0, 8, (6, 2))
    listed = rng.random((6, COUNT)) < np.linspace(0, 0.5, 6)[:, None]
    ragged, (_, padded) = [ids[line] for line in listed], best(notes.scores, ids, COUNT, listed)
    is_first, is_second = (notes.sessions == column[:, None] for column in sessions.T)
    for options, allowed in [
        ({"among": ragged}, listed),
        ({"among": padded}, listed),
        ({"exclude": [each.tolist() for each in ragged]}, ~listed),
        ({"where": [("session", "==", sessions[:, 0])]}, is_first),
        (
            {"where": [("session", "in", sessions)], "among": padded},
            (is_first | is_second) & listed,
        ),
    ]:
        want = best(notes.scores, ids, 20, allowed)
        assert_hits(notes.index.search(notes.queries, 20, **options), want)
        found = notes.index.range_search(notes.queries, -2, **options)
        assert_array_equal(np.diff(found[0]), allowed.sum(1))
        with pytest.raises(cgrt.ArgumentError, match="there are 5 queries, but .* has 6"):
            notes.index.search(notes.queries[:5], **options)
        with pytest.raises(cgrt.ArgumentError, match="for each query"):
            notes.index.knn_graph(**options)


def test_each_query_scores_its_own_ids(notes):
    scores, shortlists = notes.index.search(notes.queries, 30, threshold=0.5)
    assert cgrt.NO_ID in shortlists
    assert_array_equal(notes.index.score(notes.queries, shortlists), scores)
    found = notes.index.score(notes.queries[:2], [notes.ids[:2], notes.ids[5:6]])
    assert_allclose(found, [notes.scores[0, :2], [notes.scores[1, 5], -np.inf]], 1e-6)


def test_a_range_that_cannot_fit_is_refused(device):
    if device == "cpu" and os.environ.get("CGRT_TEST_QUICK") == "1":
        pytest.skip("it counts a billion hits")
    index = cgrt.Index(1, device=device)
    index.add(range(1 << 20), np.ones((1 << 20, 1), "f4"))
    with pytest.raises(cgrt.OutOfMemoryError):
        index.range_search(np.ones((1 << 20, 1), "f4"), 0)


@pytest.mark.parametrize("metric", ["cosine", "l2"])
def test_one_shot_search(metric, device, rng):
    rows, queries = rng.normal(size=(200, 9)), rng.normal(size=(5, 9))
    want = best(scores_by(metric, queries, rows), np.arange(200), 4, sign=1 - 2 * (metric == "l2"))
    assert_hits(cgrt.knn(queries, rows, 4, metric, device=device), want)


def test_bfloat16_rows_are_rounded_to_nearest(device, rng):
    rows, queries = rng.normal(0, 1e6, (300, 9)).astype("f4"), rng.normal(size=(5, 9))
    bits = rows.view("u4")
    rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).view("f4")
    index = cgrt.Index(9, storage="bfloat16", device=device)
    index.add(range(300), rows)
    index = cgrt.Index.from_bytes(index.to_bytes(), device=device)
    assert index.spaces[""].storage == "bfloat16"
    assert_array_equal(index.get(range(300)), rounded)
    assert_hits(index.search(queries), best(cosines(queries, rounded), np.arange(300), 10))


def test_range_search(notes, rng):
    queries = rng.normal(size=(300, 19))
    limits, scores, ids = notes.index.range_search(queries, 0.5, where=[("time", "<", 600)])
    exact = cosines(queries, notes.rows)
    want = best(exact, notes.ids, COUNT, (exact >= 0.5) & (notes.times < 600))
    is_hit = want[1] != cgrt.NO_ID
    assert_array_equal(limits, np.cumsum([0, *is_hit.sum(1)]))
    assert_hits((scores, ids), [part[is_hit] for part in want])
    assert notes.index.range_search(queries[0], 2)[0].tolist() == [0, 0]


def test_scores_of_given_ids(notes):
    chosen = [9, 3, 9, 400]
    assert_allclose(
        notes.index.score(notes.queries, notes.ids[chosen]), notes.scores[:, chosen], 1e-6
    )
    assert notes.index.score(notes.queries[0], notes.ids[chosen]).shape == (4,)
    with pytest.raises(KeyError):
        notes.index.score(notes.queries, [1])


def test_stored_rows_as_queries(notes):
    scores, others = cosines(notes.rows, notes.rows), ~np.eye(COUNT, dtype=bool)
    assert_hits(notes.index.search_by_id(notes.ids, 3), best(scores, notes.ids, 3, others))
    assert notes.index.search_by_id(notes.ids[7], 1, exclude_self=False)[1] == [notes.ids[7]]
    want = best(scores, notes.ids, 5, others & (scores >= 0.6))
    order = np.argsort(notes.ids)
    assert_hits(notes.index.knn_graph(5, threshold=0.6), [part[order] for part in want])


def test_several_spaces(device, rng):
    spaces = {"text": cgrt.Space(12), "code": cgrt.Space(5, metric="l2")}
    memory, ids = cgrt.Index(spaces=spaces, device=device), np.arange(200)
    rows = {name: rng.normal(size=(200, space.dim)) for name, space in spaces.items()}
    queries = {name: rng.normal(size=(4, space.dim)) for name, space in spaces.items()}
    memory.add(ids, rows)
    text, code = (scores_by(spaces[n].metric, queries[n], rows[n]) for n in spaces)
    assert_hits(memory.search(queries), best(text - code, ids, 10))
    ready = {name: each.astype("f4") for name, each in queries.items()}
    assert_hits(memory.search(ready), best(text - code, ids, 10))
    first = memory.search({name: each[0] for name, each in ready.items()})
    assert_hits(first, [part[0] for part in best(text - code, ids, 10)])
    with pytest.raises(cgrt.ArgumentError, match="4 queries for 'text', but 1"):
        memory.search(ready | {"code": ready["code"][0]})
    weights = {"text": 0.7, "code": 0.3}
    assert_hits(memory.search(queries, weights=weights), best(0.7 * text - 0.3 * code, ids, 10))
    assert_hits(memory.search({"code": queries["code"]}), best(code, ids, 10, sign=-1))
    assert_hits(memory.search(queries, weights={"text": 0}), best(code, ids, 10, sign=-1))
    apart = scores_by("l2", rows["code"], rows["code"])
    near = best(apart, ids, 5, (apart <= 2) & (apart > 0), sign=-1)
    assert_hits(memory.search_by_id(ids, 5, weights={"code": 1}, threshold=2), near)
    assert_hits(memory.knn_graph(5, weights={"code": 1, "text": 0}, threshold=2), near)
    assert_hits(memory.search({"code": queries["code"]}, fuse="sum"), best(-code, ids, 10))

    ranks = [np.argsort(np.argsort(scores)) + 1 for scores in (-text, code)]
    fused = sum(w * (rank <= 30) / (10 + rank) for w, rank in zip((0.7, 0.3), ranks, strict=True))
    found = memory.search(queries, 100, weights=weights, fuse="rrf", depth=30, rrf_k=10)
    assert_hits(found, best(fused.astype("f4"), ids, 100, fused > 0))
    unlimited = sum(1 / (60 + rank) for rank in ranks)
    assert_hits(memory.search(queries, 1, fuse="rrf"), best(unlimited.astype("f4"), ids, 1))


def test_max_sim(device, rng):
    memory = cgrt.Index(spaces={"words": cgrt.Space(16, tokens=True)}, device=device)
    rows, ids = [rng.normal(size=(i % 9, 16)) for i in range(60)], np.arange(60)
    queries = [rng.normal(size=(count, 16)) for count in (3, 1, 7)]
    memory.add(ids, {"words": [[], *rows[1:]]})
    want = best(max_sim(queries, rows), ids, 40, ids % 2 == 0)
    assert_hits(memory.search({"words": queries}, 40, among=ids[::2]), want, 1e-4)
    assert_hits(memory.search(queries[0], 40, among=ids[::2]), [part[0] for part in want], 1e-4)
    for got, row in zip(memory.get(ids[:12]), rows, strict=False):
        assert_array_equal(got, row.astype("f4"))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"queries": np.ones(4, "f4")}, "4 columns but the index has 19"),
        ({"queries": {"text": [1]}}, "no space 'text'"),
        ({"k": 0}, "k is 0"),
        ({"k": 65537}, "1 to 65536"),
        ({"k": 2.5}, "whole number"),
        ({"where": [("colour", "==", 1)]}, "colour"),
        ({"where": [("time", "~", 1)]}, "'~'"),
        ({"where": ("time", "==", 1)}, "a list of conditions"),
        ({"where": [("time", "any_bits", -1)]}, "-1"),
        ({"where": [("time", "<", float("nan"))]}, "NaN"),
        ({"where": [("time", "in", [1, "2"])]}, "str"),
        ({"where": [("xor", [])]}, "a list of conditions"),
        ({"where": [("time", "==", 1)] * 33}, "32"),
        ({"where": [("or", [("time", "==", 1)] * 10**5)]}, "32"),
        ({"group_by": "colour"}, "colour"),
        ({"among": [1.5]}, "whole numbers"),
        ({"threshold": float("nan")}, "threshold"),
        ({"weights": {"": -1}}, "weight"),
        ({"depth": 5}, "rrf"),
    ],
)
def test_a_bad_search_names_its_cause(options, cause, notes):
    with pytest.raises(cgrt.ArgumentError, match=cause):
        notes.index.search(**{"queries": np.ones(19, "f4"), **options})


@pytest.mark.parametrize("among", [[], [2], [0, 3, 4]])
def test_a_graph_is_padded_where_few_rows_pass(among, device):
    index = cgrt.Index(1, metric="dot", device=device)
    index.add(range(5), [[1], [2], [3], [4], [5]])
    scores, ids = index.knn_graph(4, among=among)
    for row in range(5):
        others = [each for each in reversed(among) if each != row]
        missing = 4 - len(others)
        assert ids[row].tolist() == others + [cgrt.NO_ID] * missing
        assert scores[row].tolist() == [(row + 1) * (it + 1) for it in others] + [-np.inf] * missing


def test_a_condition_is_read_afresh_after_its_lists_change(device):
    index = cgrt.Index(1, attributes=["n"], device=device)
    index.add([0, 1, 2], [[1]] * 3, attributes={"n": [0, 1, 2]})
    wanted = [0]
    either = [("n", "in", wanted)]
    where = [("or", either)]
    assert index.ids(where).tolist() == index.ids(where).tolist() == [0]
    wanted[0] = 1
    assert index.ids(where).tolist() == [1]
    either.append(("n", ">", 1.5))
    assert index.ids(where).tolist() == [1, 2]


@pytest.mark.parametrize("rows", [0, 50])
@pytest.mark.parametrize("count", [3, 300])
@pytest.mark.parametrize("kind", ["dense", "tokens", "sparse"])
def test_no_kind_of_search_lets_a_nan_through(rows, count, kind, device, rng):
    def vectors(length):
        values = rng.normal(size=(length, 2, 4)).astype("f4")
        last = values if kind == "tokens" else values[:, 1].copy()
        return {"first": values[:, 0].copy(), "last": last}

    def given(by_space):
        terms = [dict(enumerate(row)) for row in by_space["last"].tolist()]
        return by_space | {"last": terms} if kind == "sparse" else by_space

    last = cgrt.Space(4, "dot", tokens=kind == "tokens", sparse=kind == "sparse")
    spaces = {"first": cgrt.Space(4), "last": last}
    index = cgrt.Index(spaces=spaces, attributes=["group"], device=device)
    ids = np.arange(rows)
    index.add(ids, given(vectors(rows)), attributes={"group": ids % 5})
    spoilt = vectors(count)
    spoilt["last"][-1, -1] = np.nan
    for queries in given(spoilt), {"last": given(spoilt)["last"]}:
        for call, options in (
            (index.search, {}),
            (index.search, {"among": []}),
            (index.search, {"fuse": "rrf"}),
            (index.search, {"group_by": "group"}),
            (index.search, {"threshold": 1e9}),
            (index.range_search, {"threshold": -1e9}),
            (index.score, {"ids": ids}),
            (index.score, {"ids": [cgrt.NO_ID]}),
            (index.score_each, {"ids": ids}),
        ):
            with pytest.raises(cgrt.ArgumentError, match=f"query {count - 1} holds a NaN"):
                call(queries, **options)
    if kind == "dense":
        with pytest.raises(cgrt.ArgumentError, match=f"query {count - 1} holds a NaN"):
            cgrt.knn(spoilt["last"], vectors(rows)["last"], device=device)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_query_that_is_not_finite_is_named(value, device):
    queries = np.ones((3, 2), "f4")
    queries[2, 1] = value
    index = cgrt.Index(2, device=device)
    tokens = cgrt.Index(spaces={"words": cgrt.Space(2, tokens=True)}, device=device)
    index.add([1], [[1, 0]])
    for call, number in (
        (lambda: index.search(queries), 2),
        (lambda: index.search(queries[2]), 0),
        (lambda: index.range_search(queries.T.copy().T, 0.5), 2),
        (lambda: index.score(queries.tolist(), [1]), 2),
        (lambda: tokens.search([queries[:2], queries[2:]]), 1),
    ):
        with pytest.raises(cgrt.ArgumentError, match=f"query {number} holds a NaN"):
            call()
