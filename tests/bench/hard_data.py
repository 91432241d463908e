"""Data on which pruning is hard, for NumPy arrays and PyTorch tensors alike.

    rows, queries = hard_data.make("topics", normal, 100_000, 64, 1536)

`normal(count, dim)` returns new standard normal float32 rows, wherever the caller keeps them.
"""

from collections.abc import Callable
from typing import Any

Normal = Callable[[int, int], Any]

# The scoreboard's `-hard` cases report the worst of these.
NAMED = ("topics", "outliers", "copies", "zero")
# Tight groups of rows that fp32 can barely tell apart.
NEAR_COPIES = ("near-duplicates", "almost-equal", "two-crowds")
FURTHER = (
    "tight-topics",
    "one-cluster",
    "few-vectors",
    "all-equal",
    *NEAR_COPIES,
    "uneven-crowds",
    "uneven-copies",
    "sorted",
    "wide-norms",
    "low-rank",
)
KINDS = NAMED + FURTHER

# How many centres, and the noise around each.
_CLUSTERS = {
    "topics": (20, 0.33),
    "tight-topics": (20, 0.03),
    "one-cluster": (1, 0.01),
    "few-vectors": (5, 0.0),
    "all-equal": (1, 0.0),
    "near-duplicates": (50, 1e-5),
    "almost-equal": (1, 3e-4),
    "two-crowds": (2, 3e-4),
}


def _shape(kind: str, normal: Normal, values: Any) -> Any:
    count, dim = values.shape
    if kind in _CLUSTERS:
        centres, noise = _CLUSTERS[kind]
        values *= noise
        for number, centre in enumerate(normal(centres, dim)):
            values[number::centres] += centre
    elif kind in ("uneven-crowds", "uneven-copies"):
        # Three rows in four are near one vector, and the rest near another.
        common, rare = normal(2, dim)
        values *= 1e-3 if kind == "uneven-crowds" else 0
        values += common
        values[::4] += rare - common
        values[-1] = values[1]
    elif kind == "outliers":
        for column in (7, 300, 901):
            values[:, column % dim] *= 30
    elif kind == "sorted":
        # Each row is nearer to the queries, which come last, than those before it.
        ramp = (values[:, :1] * 0 + 1).cumsum(0) / count
        values += 2 * ramp * normal(1, dim)
    elif kind == "low-rank":
        values *= 0.05
        values += normal(count, 16) @ normal(16, dim)
    return values


def make(kind: str, normal: Normal, rows: int, queries: int, dim: int) -> tuple[Any, Any]:
    """Returns the rows and the queries, of unit length unless the kind is about lengths."""
    if kind not in KINDS:
        raise ValueError(f"no hard data is called {kind!r}; there are {', '.join(KINDS)}")
    values = _shape(kind, normal, normal(rows + queries, dim))
    for first in range(0, rows + queries, 65536):
        slab = values[first : first + 65536]
        slab /= (slab * slab).sum(1)[:, None] ** 0.5
    if kind == "copies":
        values[40:rows:40] = values[0]
        values[rows] = values[0]
    elif kind == "zero":
        values[rows] = 0
    elif kind == "wide-norms":
        values *= 10 ** normal(rows + queries, 1)
    return values[:rows], values[rows:]
