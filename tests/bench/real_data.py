"""The real embeddings that CGRT_BENCH_EMBEDDINGS names: NAME.npy, of unit rows.

Beside it lie three kinds of query. NAME-queries.npy has rows that were left out, NAME-asked.npy
questions that the rows answer, and NAME-foreign.npy questions about something else.
"""

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

KINDS = "left_out", "asked", "foreign"


def _path() -> Path:
    return Path(os.environ["CGRT_BENCH_EMBEDDINGS"])


def rows(most: int | None = None) -> Any:
    """All of them, or so many that are spread evenly."""
    stored = np.load(_path(), mmap_mode="r")
    step = max(len(stored) // most, 1) if most else 1
    return np.array(stored[::step][:most], np.float32, order="C")


@functools.cache
def queries(kind: str = KINDS[0]) -> Any:
    ending = "queries" if kind == KINDS[0] else kind
    return np.load(_path().with_name(f"{_path().stem}-{ending}.npy")).astype(np.float32)
