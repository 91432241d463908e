"""Keys, texts, metadata and vectors in one SQLite file, searched through an index."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from . import NO_ID, _arrays, _checks, _metadata, _runs, _store, _words
from ._device import get_device
from ._native import lib
from ._schema import METRICS
from ._store import Database, Store, run_on_each
from ._types import Floats, Where
from ._view import View
from .errors import ArgumentError, ArgumentTypeError, FileError, MissingIdError, wrong_type
from .index import Index

if TYPE_CHECKING:
    from typing_extensions import Self

FIELD_TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}
FUSION_DEPTH, RRF_K = 1000, 60
#: No vector of values below this is too long for an index.
_SURELY_STORABLE = 1e15
Keys = str | Iterable[str]


class Hit(NamedTuple):
    key: str
    score: float
    text: str | None
    metadata: dict[str, Any]


class Record(NamedTuple):
    key: str
    vector: Floats
    text: str | None
    metadata: dict[str, Any]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a str")
    if not value.isascii() and value.encode(errors="replace").decode() != value:
        raise ArgumentError(f"{name} holds a lone surrogate")
    return str.__str__(value)


def _listed(name: str, values: Any) -> list[Any]:
    """One str or dict stands for a list of it."""
    if isinstance(values, str | Mapping):
        return [values]
    return _checks.sequence(name, values.to_pylist() if hasattr(values, "to_pylist") else values)


def _texts(name: str, values: list[Any], may_be_none: bool = False) -> list[Any]:
    if {*map(type, values)} == {str} and all(map(str.isascii, values)):
        return values
    return [
        None if value is None and may_be_none else _text(f"{name}[{i}]", value)
        for i, value in enumerate(values)
    ]


def checked_keys(keys: Any) -> list[str]:
    return _texts("keys", _listed("keys", keys))


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    listed = [None] * count if values is None else _listed(name, values)
    if len(listed) != count:
        raise ArgumentError(f"there are {count} keys, but {name} has {len(listed)} entries")
    return listed


def _require_all(keys: list[str], found: Mapping[str, Any], missing_ok: bool) -> None:
    if not _checks.flag("missing_ok", missing_ok):
        for key in keys:
            if key not in found:
                raise MissingIdError(f"the key {key!r} is not in the collection")


def _declared(fields: Any) -> dict[str, type]:
    declared = dict(_checks.mapping("fields", fields))
    for name, kind in declared.items():
        _text("a field's name", name)
        if not any(kind is each for each in FIELD_TYPES.values()):
            raise ArgumentError(f"the type of {name!r} is {kind!r}; use {', '.join(FIELD_TYPES)}")
    if len(declared) > (most := lib.CGRT_INDEX_MAX_ATTRIBUTES):
        raise ArgumentError(f"there are {len(declared)} fields; declare at most {most}")
    return declared


def _fused(*rankings: Iterable[int]) -> list[tuple[int, float]]:
    scores: dict[int, float] = {}
    for ranking in rankings:
        for rank, id in enumerate(ranking, 1):
            scores[id] = scores.get(id, 0) + 1 / (RRF_K + rank)
    return sorted(scores.items(), key=lambda hit: (-hit[1], hit[0]))


class Collection:
    """Records by string key, each with a vector, and maybe a text and JSON metadata.

    `path` names its file; with None it is in memory. Give `dim` to make a new one. `metric` is as
    in an Index. `fields` declares the metadata that you will filter by, as in {"year": int}, which
    changes only the speed.

    A write that has returned survives a kill. Any threads and processes may read and write, and a
    search sees every write that returned before it began.
    """

    def __init__(
        self,
        path: _checks.FilePath | None = None,
        dim: int | None = None,
        metric: str | None = None,
        fields: Mapping[str, type] | None = None,
        *,
        device: str | None = None,
    ) -> None:
        given = {} if fields is None else _declared(fields)
        if metric is not None:
            _checks.choice("metric", metric, METRICS)
        if device is not None:
            get_device(device)
        name = ":memory:" if path is None else os.fsdecode(_checks.c_path(path))
        new = None
        if dim is not None:
            dim = _checks.whole("dim", dim, 1, lib.CGRT_INDEX_MAX_DIM)
            types = {field: kind.__name__ for field, kind in given.items()}
            new = {"dim": dim, "metric": metric or "cosine", "fields": types}
        elif name == ":memory:":
            raise ArgumentError("give dim to make a collection in memory")
        self._store = Store(None if name == ":memory:" else Path(os.path.realpath(name)))
        self._device, self._has_words = device, False
        self._view: View | None = None
        try:
            self._adopt(self._store.open(new), given)
            for what, asked, stored in ("dim", dim, self.dim), ("metric", metric, self.metric):
                if asked not in (None, stored):
                    raise ArgumentError(f"{name} has the {what} {stored!r}, not {asked!r}")
        except BaseException:
            self.close()
            raise

    def _adopt(self, settings: Any, fields: Mapping[str, type]) -> None:
        try:
            self._dim = _checks.whole("dim", settings["dim"], 1, lib.CGRT_INDEX_MAX_DIM)
            self._metric: str = settings["metric"]
            _checks.choice("metric", self._metric, METRICS)
            stored = {name: FIELD_TYPES[kind] for name, kind in settings["fields"].items()}
        except (LookupError, TypeError, ValueError, AttributeError):
            raise FileError(f"{self._store.name} is damaged: its settings are wrong") from None
        self._fields = _declared({**stored, **fields})

    @property
    def dim(self) -> int:
        return self._dim

    @property
    def metric(self) -> str:
        return self._metric

    @property
    def fields(self) -> Mapping[str, type]:
        """Those that the file was made with, and those declared when it was opened."""
        return MappingProxyType(self._fields)

    def close(self) -> None:
        """Frees the file and the index now. Nothing is lost without it."""
        self._store.close()
        self._view = None

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<cgrt.Collection at {self._store.path or ':memory:'}: {self.dim} {self.metric}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        if self._store.path is None:
            raise ArgumentTypeError("a collection in memory cannot be pickled; give it a path")
        return type(self), (self._store.path, None, self.metric, self._fields)

    def __len__(self) -> int:
        with self._store.reading() as (db, _):
            return _store.count_records(db)

    def __contains__(self, key: object) -> bool:
        try:
            keys = [_text("key", key)]
        except ArgumentError:
            return False
        with self._store.reading() as (db, _):
            return bool(_store.ids_of(db, keys))

    def _current_view(self, db: Database, position: tuple[int, int]) -> View:
        """The caller holds the reader's lock."""
        if self._view is None or self._view.process != os.getpid():
            self._view = View(self.dim, self.metric, self._fields, self._device)
        self._view.catch_up(db, position)
        return self._view

    def _passing(self, db: Database, position: tuple[int, int], where: Any) -> list[int]:
        if not where.parts:
            return _store.all_ids(db)
        view = self._current_view(db, position)
        return view.index.ids(**view.filters(db, where, None)).tolist()  # type: ignore[no-any-return]

    def _vectors(self, name: str, vectors: Any) -> Floats:
        rows = _arrays.read(name, vectors, _arrays.VECTORS, self.dim)
        if rows.shape in ((0,), (0, 0)):
            return rows.reshape(0, self.dim)
        if rows.ndim > 2 or rows.shape[-1:] != (self.dim,):
            raise ArgumentError(
                f"{name} has the shape {rows.shape}, but the collection has the dim {self.dim}"
            )
        return rows

    def upsert(self, keys: Keys, vectors: Any, texts: Any = None, metadata: Any = None) -> None:
        """Adds records, and replaces whole those whose keys are present: all, or none if it raises.

        `texts` has a str or None for each key, and `metadata` a dict or None.
        """
        named = checked_keys(keys)
        if len(set(named)) < len(named):
            raise ArgumentError(f"the key {Counter(named).most_common(1)[0][0]!r} is given twice")
        rows = self._vectors("vectors", vectors).reshape(-1, self.dim)
        rows = np.ascontiguousarray(rows, _runs.STORED_FLOAT)
        if len(rows) != len(named):
            raise ArgumentError(f"there are {len(named)} keys but {len(rows)} vectors")
        if not -_SURELY_STORABLE < rows.min(initial=0) <= rows.max(initial=0) < _SURELY_STORABLE:
            # What no index can hold must not reach the file.
            Index(self.dim, self.metric, device="cpu").add(range(len(rows)), rows)
        texts = _texts("texts", _one_each("texts", texts, len(named)), may_be_none=True)
        metadata = _metadata.to_json("metadata", _one_each("metadata", metadata, len(named)))
        self._store.write(lambda db: _store.upsert(db, named, rows, texts, metadata), rows.nbytes)

    def remove(
        self, keys: Keys | None = None, missing_ok: bool = False, *, where: Where = None
    ) -> int:
        """Removes the records with these keys, or else those that pass `where`; returns how many.

        Without `missing_ok`, an absent key is a KeyError.
        """
        if (keys is None) == (where is None):
            raise ArgumentTypeError("give either keys or where")
        named, conditions = [] if keys is None else checked_keys(keys), _metadata.parse(where)
        count = 0

        def remove(db: Database) -> None:
            nonlocal count
            found = _store.ids_of(db, named)
            _require_all(named, found, missing_ok)
            ids = sorted(found.values())
            if where is not None:
                with self._store.reader.lock:
                    ids = self._passing(db, _store.position(db), conditions)
            _store.delete(db, ids, self.dim)
            count = len(ids)

        self._store.write(remove)
        return count

    def get(self, keys: Keys, missing_ok: bool = False) -> Any:
        """Returns a Record for each key, or for one str just that Record.

        An absent key is a KeyError. With `missing_ok` it gets None.
        """
        named = checked_keys(keys)
        select = "SELECT id, key, text, metadata FROM records WHERE key IN ({})"
        with self._store.reading() as (db, _):
            rows = sorted(run_on_each(db, select, [*{*named}]))
            vectors = _runs.get(db, [row[0] for row in rows], self.dim)
            found = {
                key: Record(key, vector, text, json.loads(metadata))
                for (_, key, text, metadata), vector in zip(rows, vectors, strict=True)
            }
        _require_all(named, found, missing_ok)
        return found.get(keys) if isinstance(keys, str) else [found.get(key) for key in named]

    def keys(self, where: Where = None) -> list[str]:
        """Returns the keys of the records that pass, in the order in which they were written."""
        conditions = _metadata.parse(where)
        with self._store.reading() as (db, position):
            ids = self._passing(db, position, conditions)
            rows = run_on_each(db, "SELECT key FROM records WHERE id IN ({}) ORDER BY id", ids)
        return [key for (key,) in rows]

    def count(self, where: Where = None) -> int:
        """Returns how many records pass."""
        conditions = _metadata.parse(where)
        with self._store.reading() as (db, position):
            view = self._current_view(db, position)
            return view.index.count(**view.filters(db, conditions, None))

    def _index_words(self) -> None:
        if not self._has_words:
            with self._store.reading() as (db, _):
                is_indexed = _store.has_words(db)
            if not is_indexed:
                self._store.write(_store.index_words)
            self._has_words = True

    def search(
        self,
        vector: Any = None,
        k: int = 10,
        *,
        where: Where = None,
        text: str | None = None,
        among: Keys | None = None,
    ) -> list[Hit]:
        """Returns the exact best k records for one vector, best first.

        `where` is a list of conditions on the metadata, and `among` the keys to search.
        With `text`, the score fuses the vector's ranks with those of the words by BM25.
        With `text` alone, it is their BM25 score.
        """
        if vector is None and text is None:
            raise ArgumentTypeError("give a vector, a text, or both")
        if isinstance(vector, str):
            raise wrong_type("vector", vector, "its embedding, or text= to match its words")
        k = _checks.whole("k", k, 1, lib.CGRT_SEARCH_MAX_K)
        query = None if vector is None else self._vectors("vector", vector)
        if query is not None and query.size != self.dim:
            raise ArgumentError(f"vector has the shape {query.shape}; search for one at a time")
        words = None if text is None else _words.quoted_words(text)
        depth = k if query is None or words is None else max(k, FUSION_DEPTH)
        conditions, named = _metadata.parse(where), None if among is None else checked_keys(among)
        if words:
            self._index_words()
        with self._store.reading() as (db, position):
            passing = None if named is None else list(_store.ids_of(db, named).values())
            if query is not None or conditions.parts:
                view = self._current_view(db, position)
                filters = view.filters(db, conditions, passing)
                if words and conditions.parts:
                    passing = view.index.ids(**filters).tolist()
            best = _words.best_texts(db, words, passing, depth) if words else []
            if query is not None:
                scores, ids = view.index.search(query.ravel(), depth, **filters)
                hits = zip(ids.tolist(), scores.tolist(), strict=True)
                nearest = {id: score for id, score in hits if id != NO_ID}
                best = [*nearest.items()] if words is None else _fused(nearest, dict(best))[:k]
            select = "SELECT id, key, text, metadata FROM records WHERE id IN ({})"
            rows = {row[0]: row for row in run_on_each(db, select, [id for id, _ in best])}
            return [Hit(rows[id][1], s, rows[id][2], json.loads(rows[id][3])) for id, s in best]
