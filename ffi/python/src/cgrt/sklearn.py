"""scikit-learn's KNeighborsTransformer on an Index. It needs the extra `sklearn`."""

from typing import Any

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from . import _checks
from .errors import ArgumentError
from .index import Index

_METRICS = {"minkowski": "l2", "euclidean": "l2", "l2": "l2", "sqeuclidean": "l2"}
_METRICS |= {"cosine": "cosine"}
_MODES = {"distance": True, "connectivity": False}
_FLOATS = [np.float64, np.float32]


class KNeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc, unused-ignore]
    """Turns rows into the sparse graph of their exact nearest neighbours, as scikit-learn's does.

    `metric` is "euclidean", which is "minkowski" with p=2, or "sqeuclidean" or "cosine".
    `device` is as in an Index. `algorithm`, `leaf_size` and `n_jobs` change nothing.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: Any = None,
        n_jobs: int | None = None,
        device: str | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.metric = metric
        self.p = p
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.device = device

    def fit(self, X: Any, y: Any = None) -> "KNeighborsTransformer":
        _checks.choice("mode", self.mode, _MODES)
        _checks.whole("n_neighbors", self.n_neighbors, 1)
        metric = _checks.choice("metric", self.metric, _METRICS)
        if self.metric_params or self.metric == "minkowski" and self.p != 2:
            raise ArgumentError("cgrt has only p=2, and takes no metric_params")
        rows = validate_data(self, X, dtype=_FLOATS)
        # Far from 0, as times and map coordinates are, float32 would lose what tells rows apart.
        is_moved = metric == "l2" and rows.dtype == np.float64
        self._origin = np.median(rows, 0) if is_moved else np.float32(0)
        rows = rows - self._origin
        # In very small or large units, float32 would lose the squares. A power of 2 rounds nothing.
        sizes = np.maximum(rows.max(1), -rows.min(1)) if metric == "l2" else np.zeros(0)
        self._exponent = int(np.frexp(np.median(sizes[sizes > 0]))[1]) if sizes.any() else 0
        self._index = Index(rows.shape[1], metric, device=self.device)
        self._index.add(range(len(rows)), np.ldexp(rows, -self._exponent, out=rows))
        self.n_samples_fit_ = self._n_features_out = len(rows)
        self.effective_metric_ = "euclidean" if self.metric == "minkowski" else self.metric
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Returns the distances and the numbers of each row's neighbours, nearest first.

        With no X, the rows are the fitted ones, and none is its own neighbour.
        """
        check_is_fitted(self)
        k = _checks.whole(
            "n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors, 1
        )
        if k > self.n_samples_fit_ - (X is None):
            raise ArgumentError(
                f"{k} neighbours are asked for, but n_samples_fit = {self.n_samples_fit_}"
            )
        if X is None:
            scores, ids = self._index.knn_graph(k)
        else:
            rows = validate_data(self, X, dtype=_FLOATS, reset=False)
            scores, ids = self._index.search(np.ldexp(rows - self._origin, -self._exponent), k)
        if not return_distance:
            return ids.astype(np.intp)
        distances = scores.astype(np.float64)
        if self.effective_metric_ == "cosine":
            distances = np.clip(1 - distances, 0, 2)
        elif self.effective_metric_ == "sqeuclidean":
            distances = np.ldexp(distances, 2 * self._exponent)
        else:
            distances = np.ldexp(np.sqrt(distances), self._exponent)
        return distances, ids.astype(np.intp)

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Returns the same as a sparse matrix, [rows][fitted rows], of distances or of ones."""
        has_distances = _checks.choice("mode", mode, _MODES)
        distances, ids = self.kneighbors(X, n_neighbors)
        values = distances.ravel() if has_distances else np.ones(ids.size)
        starts = np.arange(0, ids.size + 1, ids.shape[1])
        return csr_matrix((values, ids.ravel(), starts), (len(ids), self.n_samples_fit_))

    def transform(self, X: Any) -> Any:
        """A fitted row is its own neighbour, so the mode "distance" gives each row one more."""
        check_is_fitted(self)
        return self.kneighbors_graph(X, self.n_neighbors + (self.mode == "distance"), self.mode)
