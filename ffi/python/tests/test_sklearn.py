"""KNeighborsTransformer, against scikit-learn's own."""

import numpy as np
import pytest

pytest.importorskip("sklearn", "1.6")

from cgrt.sklearn import KNeighborsTransformer
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neighbors
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks


@parametrize_with_checks([KNeighborsTransformer()])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["minkowski", "sqeuclidean", "cosine"])
def test_the_graph_is_the_same(metric, mode, device, rng):
    rows, others = rng.normal(size=(200, 7)), rng.normal(size=(30, 7))
    ours = KNeighborsTransformer(metric=metric, mode=mode, device=device).fit(rows)
    theirs = neighbors.KNeighborsTransformer(metric=metric, mode=mode).fit(rows)
    for method, given in ("transform", rows), ("transform", others), ("kneighbors_graph", None):
        got, want = (getattr(each, method)(given) for each in (ours, theirs))
        assert_array_equal(got.indices, want.indices)
        assert_allclose(got.data, want.data, 1e-5, 1e-6)


def test_rows_far_from_zero_stay_apart(rng):
    rows = rng.normal(size=(100, 2)) + 1.7e9
    got = KNeighborsTransformer().fit_transform(rows)
    want = neighbors.KNeighborsTransformer(algorithm="kd_tree").fit_transform(rows)
    assert_allclose(got.toarray(), want.toarray(), atol=1e-6)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_unit_changes_nothing(unit, dtype, rng):
    rows = rng.normal(size=(100, 3))
    got = KNeighborsTransformer().fit_transform((rows * unit).astype(dtype))
    want = neighbors.KNeighborsTransformer(algorithm="kd_tree").fit_transform(rows)
    assert_allclose(got.toarray() / unit, want.toarray(), atol=1e-6)


def test_it_feeds_dbscan():
    rows, _ = make_blobs(200, random_state=1)
    graph = KNeighborsTransformer(n_neighbors=80)
    labels = make_pipeline(graph, DBSCAN(0.8, metric="precomputed")).fit_predict(rows)
    assert_array_equal(labels, DBSCAN(0.8).fit_predict(rows))
    assert labels.max() >= 2


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_it_feeds_umap(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    umap = pytest.importorskip("umap")
    rows, blobs = make_blobs(90, 20, random_state=1)
    distances, ids = KNeighborsTransformer(n_neighbors=10).fit(rows).kneighbors(rows)
    places = umap.UMAP(10, precomputed_knn=(ids, distances), random_state=1).fit_transform(rows)
    nearest = np.linalg.norm(places - places[:, None], axis=2).argsort()[:, 1]
    assert_array_equal(blobs[nearest], blobs)
