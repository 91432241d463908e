"""A collection's table of vectors. Each of its rows is a run: the vectors of consecutive ids.

SQLite writes and reads runs twice as fast as single vectors. No run spans two writes, and a
removal splits one, so the table holds the vectors of the records and no others.
"""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from .errors import FileError

STORED_FLOAT = np.dtype("<f4")
#: To get or remove one vector, its whole run is read.
RUN_BYTES = 1 << 16
_INSERT = "INSERT INTO vectors VALUES (?, ?)"


def _damaged() -> FileError:
    return FileError("the collection is damaged: its vectors do not match its records")


def _length(blob: Any, dim: int) -> int:
    if type(blob) is not bytes or len(blob) % (4 * dim):
        raise _damaged()
    return len(blob) // (4 * dim)


def insert(db: sqlite3.Connection, first_id: int, rows: Any) -> None:
    step = max(RUN_BYTES // (4 * rows.shape[1]), 1)
    db.executemany(
        _INSERT, ((first_id + i, rows[i : i + step].data) for i in range(0, len(rows), step))
    )


def _holding(
    db: sqlite3.Connection, ids: Sequence[int], dim: int
) -> Iterator[tuple[int, Any, list[int]]]:
    """For ids in order: each run's first id, its vectors, and the places of those ids in it."""
    select = "SELECT id, vector FROM vectors WHERE id <= ? ORDER BY id DESC LIMIT 1"
    done = 0
    while done < len(ids):
        ((first, blob),) = db.execute(select, [ids[done]]).fetchall() or [(0, b"")]
        end = bisect_left(ids, first + _length(blob, dim), done)
        if end == done:
            raise _damaged()
        rows = np.frombuffer(blob, STORED_FLOAT).reshape(-1, dim)
        yield first, rows, [id - first for id in ids[done:end]]
        done = end


def get(db: sqlite3.Connection, ids: Sequence[int], dim: int) -> list[Any]:
    """The vectors of ids that are in order."""
    return [row for _, rows, places in _holding(db, ids, dim) for row in rows[places]]


def delete(db: sqlite3.Connection, ids: Sequence[int], dim: int) -> None:
    """The ids are in order."""
    for first, rows, places in _holding(db, ids, dim):
        db.execute("DELETE FROM vectors WHERE id = ?", [first])
        kept = zip([0, *(place + 1 for place in places)], [*places, len(rows)], strict=True)
        db.executemany(_INSERT, ((first + a, rows[a:b].data) for a, b in kept if a < b))


def read_into(db: sqlite3.Connection, ids: Sequence[int], rows: Any) -> None:
    """Fills `rows` with the vectors of ids that are in order, and skip no record."""
    size, room = 4 * rows.shape[1], rows.data.cast("B")
    select = (
        "SELECT id, vector FROM vectors WHERE id BETWEEN"
        " (SELECT max(id) FROM vectors WHERE id <= ?) AND ? ORDER BY id"
    )
    done = 0
    with closing(db.execute(select, [ids[0], ids[-1]])) as runs:
        for first, blob in runs:
            start = max(ids[0] - first, 0)
            end = done + min(_length(blob, rows.shape[1]) - start, len(ids) - done)
            if end <= done or ids[done] != first + start:
                raise _damaged()
            room[size * done : size * end] = memoryview(blob)[size * start :][: size * (end - done)]
            done = end
    if done != len(ids):
        raise _damaged()
