"""Sparse and optional spaces, and queries across spaces, against NumPy in float64."""

import pickle
from types import SimpleNamespace

import cgrt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import assert_hits, best, cosines, scores_by

COUNT, TERMS = 200, 90
IDS = np.arange(COUNT)


def scattered(rng, rows):
    dense = (rng.random((rows, TERMS)) + 0.1) * (rng.random((rows, TERMS)) < 0.06)
    dense[1] = 0
    return dense.astype("f4")


def as_dicts(dense):
    if dense.ndim > 1:
        return [as_dicts(row) for row in dense]
    return {int(term): float(dense[term]) for term in np.flatnonzero(dense)[::-1]}


def as_scipy(kind):
    return lambda dense: getattr(pytest.importorskip("scipy.sparse"), kind)(dense)


def as_torch(dense):
    return pytest.importorskip("torch").from_numpy(dense).to_sparse()


FORMS = {
    "dicts": as_dicts,
    "dense": np.asarray,
    "csr": as_scipy("csr_matrix"),
    "csc": as_scipy("csc_array"),
    "coo": as_scipy("coo_array"),
    "list of csr": lambda dense: list(as_scipy("csr_matrix")(dense)),
    "torch": as_torch,
    "torch csr": lambda dense: as_torch(dense).to_sparse_csr(),
    "list of torch": lambda dense: [as_torch(row) for row in dense],
}


@pytest.fixture
def memory(device, rng):
    it = SimpleNamespace(cause=rng.normal(size=(COUNT, 8)), effect=rng.normal(size=(COUNT, 8)))
    it.terms, it.has_effect = scattered(rng, COUNT), IDS % 3 > 0
    it.dense, it.sparse = rng.normal(size=(4, 8)), scattered(rng, 4)
    spaces = {
        "cause": cgrt.Space(8),
        "effect": cgrt.Space(8, optional=True),
        "terms": cgrt.Space(TERMS, "dot", sparse=True),
    }
    it.index = cgrt.Index(spaces=spaces, device=device)
    effects = [row if has else None for row, has in zip(it.effect, it.has_effect, strict=True)]
    it.index.add(IDS, {"cause": it.cause, "effect": effects, "terms": as_dicts(it.terms)})
    it.scores = {
        "cause": cosines(it.dense, it.cause),
        "effect": np.where(it.has_effect, cosines(it.dense, it.effect), np.nan),
        "terms": scores_by("dot", it.sparse, it.terms),
    }
    it.queries = {"cause": it.dense, "effect": it.dense, "terms": as_dicts(it.sparse)}
    return it


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_sparse_rows_in_any_form(form, metric, device, rng):
    rows, queries = scattered(rng, COUNT), scattered(rng, 5)
    index = cgrt.Index(spaces={"": cgrt.Space(TERMS, metric, sparse=True)}, device=device)
    index.add(IDS, FORMS[form](rows))
    scores = scores_by(metric, queries, rows)
    want = best(scores, IDS, 60, scores > 0)
    assert_hits([np.asarray(part) for part in index.search(FORMS[form](queries), 60)], want)
    assert index.get(IDS) == as_dicts(rows) and index.get(2) == as_dicts(rows[2])
    if form in ("dicts", "dense", "coo", "torch"):
        for i in 0, 1:
            found = index.search(FORMS[form](queries[i]), 60)
            assert_hits([np.asarray(part) for part in found], [part[i] for part in want])


def test_sparse_tensors_on_a_gpu(gpu, rng):
    rows = scattered(rng, COUNT)
    index = cgrt.Index(spaces={"": cgrt.Space(TERMS, "dot", sparse=True)}, device=gpu)
    index.add(IDS, as_torch(rows).cuda())
    scores, found = scores_by("dot", rows, rows), index.search(as_torch(rows).cuda())
    assert_hits([part.cpu().numpy() for part in found], best(scores, IDS, 10, scores > 0))
    each = index.score_each(as_torch(rows).cuda(), IDS)
    assert_allclose(each[""].cpu().numpy(), scores, 1e-6)


def test_the_largest_term(device):
    index = cgrt.Index(spaces={"": cgrt.Space(2**32 - 1, "dot", sparse=True)}, device=device)
    index.add(7, {2**32 - 2: 3})
    assert [part.tolist() for part in index.search({2**32 - 2: 2}, 1)] == [[6], [7]]


def twice():
    return pytest.importorskip("scipy.sparse").csr_array(([1.0, 1], [3, 3], [0, 0, 2]), (2, TERMS))


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: [{1: 1}, {TERMS: 1}], rf"\[1\] has the term {TERMS}"),
        (lambda: [{1: 1}, {2**32 + 1: 1}], r"\[1\] has the term"),
        (lambda: [{1: 1}, {-1: 1}], r"\[1\] holds -1"),
        (lambda: [{1: 1}, {"word": 1}], r"terms of .*\[1\]"),
        (lambda: [{1: 1}, {1.5: 1}], r"terms of .*\[1\]"),
        (lambda: [{1: 1}, {1: [1, 2]}], "weight"),
        (lambda: [{1: 1}, {1: np.nan}], "NaN"),
        (lambda: [[1, 2], [3, 4]], "term: weight"),
        (lambda: np.ones((2, 3)), "3 columns"),
        (lambda: 5, "term: weight"),
        (twice, "twice"),
    ],
)
def test_a_bad_sparse_row_is_named(make, cause, memory):
    with pytest.raises(cgrt.ArgumentError, match=cause):
        memory.index.replace([0, 2], {"terms": make()})
    with pytest.raises(cgrt.ArgumentError, match=cause):
        memory.index.search({"terms": make()})
    assert memory.index.get([0, 2], "terms") == as_dicts(memory.terms[[0, 2]])


def test_sums_leave_out_rows_with_no_vector(memory):
    cause, effect, terms = memory.scores.values()
    for index in memory.index, pickle.loads(pickle.dumps(memory.index)):
        assert_hits(index.search(memory.queries, COUNT), best(cause + effect + terms, IDS, COUNT))
        found = index.search(memory.queries, weights={"effect": 0, "terms": 0.5})
        assert_hits(found, best(cause + terms / 2, IDS, 10))
        assert "effect 8 cosine optional, terms 90 dot sparse" in repr(index)


def test_a_row_gains_and_loses_its_vector(memory):
    index, rows = memory.index, memory.effect
    index.replace([0, 1], {"effect": [rows[0].tolist(), None]})
    index.replace([2, 3], {"effect": None})
    index.add(COUNT, {"cause": rows[0]})
    got = index.get([0, 1, 2, 3, COUNT], "effect")
    assert_array_equal(got[0], rows[0].astype("f4"))
    assert np.isnan(got[1:]).all()
    for vectors in {"effect": [*rows[0, 1:], None]}, {"effect": got[1]}, {"cause": [None]}:
        with pytest.raises(cgrt.ArgumentError, match="missing|NaN"):
            index.replace(0, vectors)


def test_each_space_scores(memory):
    found = memory.index.score_each(memory.queries, [*IDS, 999])
    own = memory.index.score_each(memory.queries, [[1], [2, 4], [], [5]])
    flat = memory.index.score_each({name: each[3] for name, each in memory.queries.items()}, IDS)
    assert list(found) == list(memory.queries)
    for name, want in memory.scores.items():
        assert_allclose(found[name], np.c_[want, np.full(4, np.nan)], 1e-6, 1e-6)
        assert_array_equal(flat[name], found[name][3, :-1])
        assert_array_equal(own[name][1:3], [found[name][1, [2, 4]], [np.nan] * 2])


def test_stored_rows_search_another_space(memory):
    others = ~np.eye(COUNT, dtype=bool)
    want = best(cosines(memory.cause, memory.effect), IDS, 5, others & memory.has_effect)
    assert_hits(memory.index.search_by_id(IDS, 5, spaces={"effect": "cause"}), want)
    assert_hits(memory.index.knn_graph(5, spaces={"effect": "cause"}), want)
    assert set(memory.index.search_by_id(0, spaces={"cause": "effect"})[1]) == {cgrt.NO_ID}
    shared = scores_by("dot", memory.terms, memory.terms)
    want = best(shared.astype("f4"), IDS, 5, others & (shared > 0))
    assert_hits(memory.index.knn_graph(5, spaces=["terms"]), want)
    with pytest.raises(cgrt.ArgumentError, match="terms"):
        memory.index.search_by_id(0, spaces={"cause": "terms"})


def test_an_index_grows_and_saves_its_changes(device, rng, tmp_path):
    rows, path = rng.normal(size=(COUNT, 64)), tmp_path / "grown"
    index = cgrt.Index(64, device=device)
    index.add(IDS, rows)
    index.save_changes(path)
    whole = path.stat()
    index.add_space("image", cgrt.Space(3, optional=True))
    index.add_space("terms", cgrt.Space(TERMS, sparse=True))
    index.add_attribute("seen", "int64")
    index.replace(4, {"image": [1, 0, 0], "terms": {5: 2}}, {"seen": -1})
    index.add(COUNT, rows[0] + 0.1)
    index.remove(0)
    index.save_changes(path)
    assert path.stat().st_ino == whole.st_ino and 0 < path.stat().st_size - whole.st_size < 9000
    for each in index, cgrt.Index.load(path, device=device):
        assert each.search(rows[0], 1, where=[("seen", "==", 0)])[1] == [COUNT]
        assert each.search({"image": [1, 1, 0], "terms": {5: 1}}, 2)[1].tolist() == [4, cgrt.NO_ID]
        assert each.get(4)["terms"] == {5: 2} and each.dim == 64
    with pytest.raises(cgrt.ArgumentError, match="optional"):
        index.add_space("needed", cgrt.Space(3))
    assert list(index.spaces) == ["", "image", "terms"]
