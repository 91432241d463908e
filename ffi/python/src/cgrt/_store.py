"""A collection's SQLite file: its format, its connections, and the statements that change it."""

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from . import _hooks, _runs
from ._progress import Progress
from .errors import FileError, MissingFileError

APPLICATION_ID = int.from_bytes(b"cgrt", "big")
FORMAT_VERSION = 1
#: A reader that has missed more removals than this compares its ids with the file's.
REMOVALS_KEPT = 1 << 16
#: The oldest SQLite takes 999 parameters.
_MOST_PARAMETERS = 512
_TEXTS_A_STEP = 8192
_PAUSE_SECONDS = 0.002
#: The log is copied to the file after so many bytes of vectors, and starts anew past so many pages.
_COPIED_BYTES, _LOG_PAGES = 3_000_000, 768
_SETTINGS = (
    "trusted_schema = OFF",
    "synchronous = FULL",
    # Large pages need fewer system calls. The cache, of 16 MB, holds those that a batch changes.
    "page_size = 32768",
    "cache_size = -16000",
    # Or the log would stay as large as the largest write.
    f"journal_size_limit = {64 << 20}",
)
_WHY_WRITE = "; even a reader writes in its folder, and the first search by text in the file too"

# A record never changes, and its id is never used again. So what is new to a reader is the records
# and the removals past the last ones that it saw.
_TABLES = (
    "CREATE TABLE settings (json TEXT NOT NULL)",
    "CREATE TABLE records (id INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT NOT NULL UNIQUE,"
    " text TEXT, metadata TEXT NOT NULL)",
    "CREATE TABLE vectors (id INTEGER PRIMARY KEY, vector BLOB NOT NULL)",
    "CREATE TABLE removals (number INTEGER PRIMARY KEY AUTOINCREMENT, id INTEGER NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
Database = sqlite3.Connection


def _patiently(step: Callable[[], Any]) -> Any:
    """Waits for other processes for as long as they take, and lets Ctrl-C through."""
    while True:
        try:
            return step()
        except sqlite3.OperationalError as problem:
            if "database is locked" not in str(problem):
                raise
        time.sleep(_PAUSE_SECONDS)


def require_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise MissingFileError(f"there is no folder {path.parent}")
    if path.is_dir():
        raise FileError(f"{path} is a folder; a collection is one file")


def run_on_each(db: Database, statement: str, values: Sequence[Any]) -> list[Any]:
    """The rows of a statement in which {} stands for the list of values."""
    rows = []
    for first in range(0, len(values), _MOST_PARAMETERS):
        some = values[first : first + _MOST_PARAMETERS]
        rows += db.execute(statement.format(",".join("?" * len(some))), some).fetchall()
    return rows


def position(db: Database) -> tuple[int, int]:
    """The last id that a record was given, and the number of the last removal."""
    last = dict(db.execute("SELECT name, seq FROM sqlite_sequence").fetchall())
    return last.get("records", 0), last.get("removals", 0)


def count_records(db: Database) -> int:
    return int(db.execute("SELECT count(*) FROM records").fetchall()[0][0])


def all_ids(db: Database) -> list[int]:
    return [*chain.from_iterable(db.execute("SELECT id FROM records ORDER BY id"))]


def ids_of(db: Database, keys: Sequence[str]) -> dict[str, int]:
    return dict(run_on_each(db, "SELECT key, id FROM records WHERE key IN ({})", keys))


def has_words(db: Database) -> bool:
    return bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'words'").fetchall())


def _add_words(db: Database, first_id: int, end: int) -> None:
    select = "SELECT id, text FROM records WHERE id >= ? AND id < ?"
    db.execute(f"INSERT INTO words (rowid, text) {select}", [first_id, end])


def index_words(db: Database) -> None:
    """Writes keep the index from then on. It costs more than all the rest of a write."""
    if has_words(db):
        return
    # RHEL 8 has SQLite 3.26, which leaves the accents on a letter that has two.
    level = 2 if sqlite3.sqlite_version_info >= (3, 27) else 1
    db.execute(
        "CREATE VIRTUAL TABLE words USING fts5(text, content=records, content_rowid=id,"
        f" tokenize='unicode61 remove_diacritics {level}')"
    )
    ids = all_ids(db)
    with Progress("indexing words") as progress:
        for done in range(0, len(ids), _TEXTS_A_STEP):
            progress.show(done, len(ids))
            _add_words(db, ids[done], ids[min(done + _TEXTS_A_STEP, len(ids)) - 1] + 1)


def delete(db: Database, ids: Sequence[int], dim: int) -> None:
    """The ids are in order."""
    if not ids:
        return
    statements = ["INSERT INTO removals (id) SELECT id", "DELETE"]
    if has_words(db):
        statements.insert(0, "INSERT INTO words (words, rowid, text) SELECT 'delete', id, text")
    for statement in statements:
        run_on_each(db, statement + " FROM records WHERE id IN ({})", ids)
    _runs.delete(db, ids, dim)
    db.execute("DELETE FROM removals WHERE number <= ?", [position(db)[1] - REMOVALS_KEPT])


def _insert_new(db: Database, values: list[Any]) -> int:
    """Takes four values for each record, and returns how many records had a new key."""
    count = 0
    # A statement for each record would take twice as long.
    for first in range(0, len(values), _MOST_PARAMETERS):
        some = values[first : first + _MOST_PARAMETERS]
        marks = ",".join(["(?,?,?,?)"] * (len(some) // 4))
        count += db.execute(f"INSERT OR IGNORE INTO records VALUES {marks}", some).rowcount
    return count


def upsert(
    db: Database, keys: list[str], vectors: Any, texts: list[Any], metadata: list[str]
) -> None:
    first = position(db)[0] + 1
    ids = range(first, first + len(keys))
    values: list[Any] = [None] * (4 * len(keys))
    values[0::4], values[1::4], values[2::4], values[3::4] = ids, keys, texts, metadata
    if _insert_new(db, values) < len(keys):
        delete(db, sorted(id for id in ids_of(db, keys).values() if id < first), vectors.shape[1])
        _insert_new(db, values)
    _runs.insert(db, first, vectors)
    if has_words(db):
        _add_words(db, first, ids.stop)


class _Session:
    """A connection that opens on use, and that threads take turns at."""

    def __init__(self, path: Path | None) -> None:
        self.lock, self._path = threading.RLock(), path
        self._db: Database | None = None

    def connection(self, may_create: bool = False) -> Database:
        if self._db is None:
            mode = "rwc" if may_create else "rw"
            address = f"{self._path.as_uri()}?mode={mode}" if self._path else ":memory:"
            db = sqlite3.connect(
                address, timeout=0.05, isolation_level=None, check_same_thread=False, uri=True
            )
            try:
                for setting in _SETTINGS:
                    _patiently(lambda: db.execute(f"PRAGMA {setting}"))  # noqa: B023
            except BaseException:
                db.close()
                raise
            self._db = db
        return self._db

    def close(self) -> None:
        with self.lock:
            db, self._db = self._db, None
            if db:
                db.close()


class _LogCopier:
    """Checkpoints on another thread, beside the next write. Each writes its pages a second time.

    SQLite still makes its own once the log has 1,000 pages, so none of these needs to succeed.
    """

    def __init__(self, path: Path | None) -> None:
        self.sessions, self.is_stopped = (_Session(path), _Session(path)), path is None
        self._thread = threading.Thread()
        self._new_bytes = self._pages = 0

    def _copy(self) -> None:
        reader, copier = self.sessions
        with reader.lock, copier.lock, suppress(sqlite3.Error):
            if self.is_stopped:
                return
            # Before SQLite 3.51.3, a checkpoint can corrupt the file if a writer starts the log
            # anew just then. An open read either prevents that, or stops the checkpoint.
            db = reader.connection()
            try:
                db.execute("BEGIN")
                position(db)
                ((_, self._pages, _),) = copier.connection().execute("PRAGMA wal_checkpoint")
            finally:
                db.rollback()

    def follow_write(self, vector_bytes: int) -> None:
        self._new_bytes += vector_bytes
        if self._pages >= _LOG_PAGES:
            # The log starts anew only if a write finds all of it copied.
            self._copy()
            self._new_bytes = self._pages = 0
        elif self._new_bytes >= _COPIED_BYTES and not (self.is_stopped or self._thread.is_alive()):
            self._new_bytes, self._thread = 0, threading.Thread(target=self._copy)
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                self._thread.start()


class Store:
    def __init__(self, path: Path | None) -> None:
        self.path, self._is_closed = path, False
        self.name = str(path) if path else "the collection in memory"
        # With a connection of their own, searches wait for no disk and for no other process.
        self._writer = _Session(path)
        self.reader = _Session(path) if path else self._writer
        self._copier = _LogCopier(path)
        #: In the order in which their locks are taken.
        self._sessions = self._writer, self.reader, *self._copier.sessions
        with _forking:
            _open_stores.add(self)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._is_closed = self._copier.is_stopped = True
        for session in reversed(self._sessions):
            session.close()

    @contextmanager
    def _connected(self, session: _Session, may_create: bool = False) -> Iterator[Database]:
        try:
            with session.lock:
                if self._is_closed:
                    raise FileError(f"{self.name} has been closed")
                db = session.connection(may_create)
                try:
                    db.rollback()
                    yield db
                finally:
                    db.rollback()
        except (sqlite3.Error, json.JSONDecodeError) as problem:
            if "not a database" in str(problem):
                raise FileError(f"{self.name} is not a cgrt collection") from None
            hint = (
                _WHY_WRITE if "readonly" in str(problem) or "unable to open" in str(problem) else ""
            )
            raise FileError(f"{self.name}: {problem}{hint}") from None

    @contextmanager
    def reading(self) -> Iterator[tuple[Database, tuple[int, int]]]:
        """A connection that sees one moment, and the position then."""
        with self._connected(self.reader) as db:
            db.execute("BEGIN")
            yield db, _patiently(lambda: position(db))

    def write(self, work: Callable[[Database], None], vector_bytes: int = 0) -> None:
        """One transaction. As with _hooks.commit, the public method must call nothing after it."""

        def transact(change: _hooks.Change) -> None:
            with self._connected(self._writer) as db:
                _patiently(lambda: db.execute("BEGIN IMMEDIATE"))
                work(db)
                _patiently(lambda: change.run(db.commit))
                self._copier.follow_write(vector_bytes)

        _hooks.commit(transact)

    def _stored_settings(self, db: Database) -> Any:
        """None for a file that holds nothing yet."""
        asked = "SELECT *, (SELECT count(*) FROM sqlite_master)"
        kind, version, tables = db.execute(
            f"{asked} FROM pragma_application_id, pragma_user_version"
        ).fetchall()[0]
        if not (kind or version or tables):
            return None
        if kind != APPLICATION_ID:
            raise FileError(f"{self.name} is another program's database, not a cgrt collection")
        if version != FORMAT_VERSION:
            raise FileError(
                f"{self.name} has format version {version}, but this cgrt reads {FORMAT_VERSION}"
            )
        (settings,) = db.execute("SELECT coalesce(min(json), '') FROM settings").fetchall()[0]
        return json.loads(settings)

    def open(self, new_settings: Any) -> Any:
        """Returns the file's settings. If it has none, it is made with the new ones."""
        nothing = MissingFileError(f"there is no collection at {self.name}; give dim to make one")
        if self.path:
            require_folder(self.path)
        if self.path and not (new_settings or self.path.exists()):
            raise nothing
        with self._connected(self._writer, may_create=True) as db:
            if (found := _patiently(lambda: self._stored_settings(db))) is not None:
                return found
            if not new_settings:
                raise nothing
            _patiently(lambda: db.execute("PRAGMA journal_mode = WAL").fetchall())

        def create(db: Database) -> None:
            if self._stored_settings(db) is None:
                for statement in _TABLES:
                    db.execute(statement)
                db.execute("INSERT INTO settings VALUES (?)", [json.dumps(new_settings)])

        self.write(create)
        return self.open(None)


# A child that inherits a connection believes that it holds the parent's file locks, even through
# a new one, and can then lose writes. So fork() waits for each connection, and closes it.
_open_stores: "weakref.WeakSet[Store]" = weakref.WeakSet()
_forking = threading.RLock()
_held: list[Any] = []


def _before_fork() -> None:
    _forking.acquire()
    _held.append(_forking)
    for store in list(_open_stores):
        for session in store._sessions:
            session.lock.acquire()
            _held.append(session.lock)
            if store.path:
                session.close()


def _after_fork() -> None:
    locks, _held[:] = _held[::-1], []
    for lock in locks:
        lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
