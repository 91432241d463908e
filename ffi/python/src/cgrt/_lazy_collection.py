"""What the frameworks' vector stores share."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._checks import FilePath, c_path
from ._store import require_folder
from .collection import Collection, Hit, Record
from .errors import ArgumentTypeError, MissingFileError


def refuse_unknown(options: Mapping[str, Any], known: str) -> None:
    """The frameworks pass on any option. A filter under another name must not go unheeded."""
    for name, value in options.items():
        if value is not None:
            raise ArgumentTypeError(f"cgrt's store has no option {name!r} here; it takes {known}")


class LazyCollection:
    """A collection that is made by its first write, since only that tells the dim."""

    def __init__(
        self,
        path: FilePath | None,
        metric: str | None,
        fields: Mapping[str, type] | None,
        device: str | None,
    ) -> None:
        self._arguments: dict[str, Any] = {"metric": metric, "fields": fields, "device": device}
        name = ":memory:" if path is None else os.fsdecode(c_path(path))
        # The working folder may change before the first write.
        self.path = None if name == ":memory:" else Path(os.path.realpath(name))
        self._opened: Collection | None = None
        self._lock = threading.Lock()
        # Or a mistake would show only after all the documents had been embedded.
        Collection(None, 1, **self._arguments).close()
        if self.path is not None:
            require_folder(self.path)
        self.open()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.path is None:
            raise ArgumentTypeError("a store in memory cannot be pickled; give it a path")
        return type(self), (self.path, *self._arguments.values())

    def open(self, dim: int | None = None) -> Collection | None:
        """None until some process has written to it."""
        with self._lock:
            if self._opened is None and dim is not None:
                self._opened = Collection(self.path, dim, **self._arguments)
            elif self._opened is None and self.path is not None:
                with suppress(MissingFileError):
                    self._opened = Collection(self.path, **self._arguments)
            return self._opened

    def upsert(self, keys: Sequence[str], *columns: Sequence[Any]) -> None:
        """The columns are vectors, texts and metadata. Of a key given twice, the last one stays."""
        records = {key: rest for key, *rest in zip(keys, *columns, strict=True)}
        if records and (opened := self.open(len(columns[0][0]))) is not None:
            opened.upsert(list(records), *zip(*records.values(), strict=True))

    def remove(self, keys: Any = None, where: Any = None) -> None:
        if (opened := self.open()) is not None:
            opened.remove(keys, missing_ok=True, where=where)

    def keys(self, where: Any) -> list[str]:
        return [] if (opened := self.open()) is None else opened.keys(where)

    def get(self, keys: Sequence[str]) -> list[Record]:
        """Leaves out the keys that are absent."""
        found = [] if (opened := self.open()) is None else opened.get(list(keys), missing_ok=True)
        return [record for record in found if record]

    def search(self, vector: Any, k: int, **options: Any) -> list[Hit]:
        return [] if (opened := self.open()) is None else opened.search(vector, k, **options)
