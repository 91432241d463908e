"""What the results should be, by NumPy in float64."""

import operator

import numpy as np

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
RELATIONS = {"==": operator.eq, "!=": operator.ne, **ORDERS}


def wide(rows):
    """The float32 values that the library is given."""
    return np.asarray(rows, np.float32).astype(np.float64)


def cosines(queries, corpus):
    queries, corpus = wide(queries), wide(corpus)
    norms = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(corpus, axis=1))
    return queries @ corpus.T / np.where(norms == 0, 1, norms)


def softmax(scores, axis):
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def scores_by(metric, queries, corpus):
    queries, corpus = wide(queries), wide(corpus)
    if metric == "l2":
        return ((queries[:, None] - corpus) ** 2).sum(2)
    return cosines(queries, corpus) if metric == "cosine" else queries @ corpus.T


def max_sim(queries, rows):
    """Cosine MaxSim; NaN for a row with no tokens."""
    return np.array(
        [[cosines(q, r).max(1).sum() if len(r) else np.nan for r in rows] for q in queries]
    )


def best(scores, ids, k, allowed=True, sign=1):
    """Padded (scores, ids), with ties to the lower id. A NaN score is no hit."""
    scores = np.where(allowed, scores, np.nan)
    want = np.full((len(scores), k), -sign * np.inf), np.full((len(scores), k), 2**64 - 1, "u8")
    for i, row in enumerate(scores):
        order = np.lexsort((ids, -sign * row))[: min(k, np.sum(~np.isnan(row)))]
        want[0][i, : len(order)], want[1][i, : len(order)] = row[order], ids[order]
    return want


def assert_hits(found, want, tolerance=1e-6):
    assert (found[0].dtype, found[1].dtype) == (np.float32, np.uint64)
    np.testing.assert_array_equal(found[1], want[1])
    np.testing.assert_allclose(found[0], want[0], tolerance, tolerance)
