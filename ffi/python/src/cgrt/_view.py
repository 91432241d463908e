"""The index through which a collection is searched. It follows the SQLite file."""

import json
import os
import sqlite3
from collections.abc import Generator, Iterator, Mapping
from concurrent import futures
from contextlib import ExitStack, closing
from itertools import chain
from typing import Any

import numpy as np

from . import _runs
from ._field_column import FieldColumn
from ._metadata import Comparison, Junction
from ._native import lib
from ._store import REMOVALS_KEPT, Database, all_ids
from .index import Index

_BATCH_ROWS, _BATCH_VALUES = 2048, 1 << 22
#: Beside twice the rows, a column may remember this many values before it is made again.
SPARE_VALUES = 1 << 14
#: Of records: their ids, metadata and vectors.
Batches = Generator[tuple[list[int], list[Any], Any], None, None]


def _read_ahead(batches: Batches) -> Batches:
    """Another thread reads the next batch while the index takes this one."""
    with ExitStack() as stack:
        pool, batch = None, next(batches, None)
        while batch:
            try:
                pool = pool or stack.enter_context(futures.ThreadPoolExecutor(1))
                coming = pool.submit(next, batches, None)
            except RuntimeError:  # Python starts no work once the main thread has ended.
                yield from chain([batch], batches)
                return
            yield batch
            batch = coming.result()


def _size(condition: Any) -> tuple[int, int]:
    """How many comparisons and junctions a condition of the index has."""
    if len(condition) == 3:
        return 1, 0
    word, inner = condition
    if word == "not":
        return _size(inner)
    sizes = [_size(each) for each in inner] or [(1, 0)]
    return sum(size[0] for size in sizes), 1 + sum(size[1] for size in sizes)


class View:
    """Any step may be interrupted, and is then done again. One thread uses it at a time."""

    def __init__(
        self, dim: int, metric: str, fields: Mapping[str, type], device: str | None
    ) -> None:
        self.index, self.process = Index(dim, metric, device=device), os.getpid()
        self._declared, self._batch_rows = fields, min(_BATCH_ROWS, _BATCH_VALUES // dim)
        self._columns: dict[str, FieldColumn] = {}
        self._last_id = self._last_removal = 0

    def _records(
        self, db: Database, after: int = 0, has_metadata: bool = True
    ) -> Iterator[tuple[list[int], list[Any]]]:
        """The ids and the metadata of the records past an id, in batches."""
        # One text for a batch is three times as quick as a row for each record.
        select = (
            f"SELECT group_concat(id), {'group_concat(metadata)' if has_metadata else 'NULL'}"
            " FROM (SELECT id, metadata FROM records WHERE id > ? ORDER BY id LIMIT ?)"
        )
        limit = self._batch_rows
        while True:
            try:
                (texts,) = db.execute(select, [after, limit]).fetchall()
            except sqlite3.DataError:  # The text would pass SQLite's gigabyte.
                if not (limit := limit // 2):
                    raise
                continue
            ids, metadata = (json.loads(f"[{text or ''}]") for text in texts)
            if not ids:
                return
            yield ids, metadata
            after = ids[-1]

    def _new_records(self, db: Database) -> Batches:
        for ids, metadata in self._records(db, self._last_id, bool(self._columns)):
            vectors = np.empty((len(ids), self.index.dim), _runs.STORED_FLOAT)
            _runs.read_into(db, ids, vectors)
            yield ids, metadata, vectors

    def _removed(self, db: Database, last_removal: int) -> Any:
        if last_removal - self._last_removal <= REMOVALS_KEPT:
            rows = db.execute("SELECT id FROM removals WHERE number > ?", [self._last_removal])
            return [id for (id,) in rows.fetchall()]
        return self.index.ids(exclude=all_ids(db))

    def catch_up(self, db: Database, position: tuple[int, int]) -> None:
        if position == (self._last_id, self._last_removal):
            return
        last_id, last_removal = position
        if len(self.index) and last_removal != self._last_removal:
            self.index.remove(self._removed(db, last_removal), missing_ok=True)
        self._last_removal = last_removal
        most_values = 2 * len(self.index) + SPARE_VALUES
        if any(len(column.numbered) > most_values for column in self._columns.values()):
            self._columns = {}
        if not len(self.index):
            self._columns = {}
            for field in self._declared:
                self._new_column(field, iter(()))
        batches = self._new_records(db)
        is_long = last_id - self._last_id > self._batch_rows
        with closing(_read_ahead(batches) if is_long else batches) as batches:
            for ids, metadata, vectors in batches:
                keys = {each.attribute: each.keys_of(metadata) for each in self._columns.values()}
                self.index.upsert(ids, vectors, keys)
                self._last_id = ids[-1]
        self._last_id = last_id

    def _new_column(self, field: str, batches: Iterator[Any]) -> FieldColumn | None:
        """None if the index has no attribute to spare."""
        others = len({*self._columns, *self._declared} - {field})
        if others >= lib.CGRT_INDEX_MAX_ATTRIBUTES:
            return None
        column = FieldColumn(field, str(len(self._columns)), self._declared.get(field) is int)
        if column.attribute not in self.index.attributes:
            self.index.add_attribute(column.attribute)
        for ids, metadata in batches:
            self.index.set_attributes(ids, {column.attribute: column.keys_of(metadata)})
        self._columns[field] = column
        return column

    def _translate(self, db: Database, condition: Comparison | Junction) -> Any:
        if isinstance(condition, Comparison):
            field = condition.field
            column = self._columns.get(field) or self._new_column(field, self._records(db))
            return column and column.translate(condition)
        parts = [self._translate(db, part) for part in condition.parts]
        if None in parts:
            return None
        return condition.word, parts[0] if condition.word == "not" else parts

    def filters(self, db: Database, where: Junction, among: list[int] | None) -> dict[str, Any]:
        """The index's arguments for these filters. What it cannot test is tested here."""
        if not where.parts:
            return {"where": None, "among": among}
        translated = self._translate(db, where)
        if translated and max(_size(translated)) <= lib.CGRT_SEARCH_MAX_CONDITIONS:
            return {"where": translated[1], "among": among}
        passing = [
            id
            for ids, metadata in self._records(db)
            for id, each in zip(ids, metadata, strict=True)
            if where.passes(each)
        ]
        return {"where": None, "among": passing if among is None else [*{*passing} & {*among}]}
