"""The index: making one, and its files. Rows, Writes and Searches hold its other methods."""

import errno
import io
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, overload

from . import _checks, _hooks, _schema
from ._arrays import UINT64
from ._call import Call, device_for
from ._device import get_device
from ._native import CHARS, NULL, check, copier, ffi, handle, lib, sized
from ._schema import METRICS, PLACEMENTS, Space
from ._searches import Searches
from ._types import Floats, Ids, Tensor
from ._vectors import has_nan, require_finite
from .errors import ArgumentError, wrong_type

if TYPE_CHECKING:
    from typing_extensions import Self

Placements = str | Mapping[str, str] | None
_new_knn_desc = copier(sized("knn_desc", progress=_hooks.PROGRESS, user_data=_hooks.SEARCHING))


class Index(Searches):
    """Rows by 64-bit id, with exact search.

    Give `dim` for an index of one space, or `spaces` for several named ones. `metric` is "cosine",
    "dot" or "l2", and `storage` is "float32", "float16" or "bfloat16". With rows="host", a GPU
    holds only the rows' codes. `attributes` names columns to filter by: a dict gives each its type,
    "uint64", "int64" or "float64", and a list means uint64. `device` is "cpu", "cuda" or "cuda:N";
    by default it is the GPU if there is one.

    Any threads may search and write at once. A call sees a write wholly or not at all.
    """

    __slots__ = ()

    def __init__(
        self,
        dim: int | None = None,
        metric: str = "cosine",
        storage: str = "float32",
        rows: str = "device",
        attributes: Iterable[str] | Mapping[str, str] = (),
        *,
        spaces: Mapping[str, Space] | None = None,
        device: str | None = None,
    ) -> None:
        if (dim is None) == (spaces is None):
            raise ArgumentError("give either dim or spaces")
        if dim is not None:
            spaces = {"": Space(dim, metric, storage)}
        elif (str(metric), str(storage)) != ("cosine", "float32"):
            raise ArgumentError("with spaces, give the metric and the storage in each cgrt.Space")
        with Call(get_device(device)) as call:
            schema = _schema.build(call, _checks.mapping("spaces", spaces), attributes, rows)
            made = handle("index", lib.cgrt_index_create_with_schema, call.device.context, schema)
        self._adopt(call.device, made)

    def __repr__(self) -> str:
        def summary(name: str, space: Space) -> str:
            kinds = [flag for flag in _schema.FLAGS if getattr(space, flag)]
            return " ".join([name, str(space.dim), space.metric, *kinds]).strip()

        spaces = ", ".join(summary(*each) for each in self._spaces.items())
        return f"<cgrt.Index of {len(self)} rows on {self.device}: {spaces}>"

    def snapshot(self) -> "Index":
        """Returns a read-only index that stays as this one is now. It copies no rows."""
        fixed = Index.__new__(Index)
        fixed._adopt(self._device, self._snapshot())
        return fixed

    def stats(self) -> dict[str, int]:
        """Returns the bytes that the index holds, and counts of how its searches have run.

        `spaces_with_axes`, `spaces_with_centres` and `spaces_in_training` have a bit for each
        space, in the order of `spaces`.
        """
        usage, profile = sized("index_usage"), sized("search_profile")
        check(lib.cgrt_index_get_usage(self._handle, usage))
        check(lib.cgrt_index_get_search_profile(self._handle, self._device.threads.stream, profile))
        return {
            name: getattr(struct, name)
            for struct in (usage, profile)
            for name, _ in ffi.typeof(struct[0]).fields[1:]
        }

    def _save(self, run: Any, **destination: Any) -> None:
        desc = sized("save_desc", progress=_hooks.PROGRESS, user_data=_hooks.SAVING, **destination)
        run(lib.cgrt_index_save_to, self._handle, self._device.threads.stream, desc, NULL)

    def save(self, path: _checks.FilePath, *, overwrite: bool = False) -> None:
        """Saves the index as it is now, while other threads go on. A failure keeps the old file.

        If the index came from this file or was saved to it, and another writer has changed the file
        since, it raises ConflictError unless told to `overwrite`.
        """
        name = ffi.new(CHARS, _checks.c_path(path))
        flags = lib.CGRT_SAVE_OVERWRITE if _checks.flag("overwrite", overwrite) else 0
        _hooks.commit(lambda change: self._save(change.run, path=name, flags=flags))

    def save_changes(self, path: _checks.FilePath) -> None:
        """As `save`, but appends only what changed since this file was loaded or saved.

        Once it returns, a kill loses nothing. Removed rows stay in the file until it is rewritten,
        which this does when the changes outweigh the rest.
        """
        name, flags = ffi.new(CHARS, _checks.c_path(path)), lib.CGRT_SAVE_CHANGES
        _hooks.commit(lambda change: self._save(change.run, path=name, flags=flags))

    def to_bytes(self) -> bytes:
        """Returns what `save` would write."""
        file = io.BytesIO()

        def write(start: Any, count: int, _: Any) -> int:
            file.write(ffi.buffer(start, count))
            return 0

        self._save(_hooks.run, write=_hooks.callback(_hooks.WRITE_CALLBACK, write, errno.ECANCELED))
        return file.getvalue()

    @classmethod
    def _load(cls, rows: Placements, device: str | None, **source: Any) -> "Self":
        desc = sized("load_desc", progress=_hooks.PROGRESS, user_data=_hooks.LOADING, **source)
        with Call(get_device(device)) as call:
            if isinstance(rows, Mapping):
                names = [call.text(_checks.c_text("a space's name", name)) for name in rows]
                places = [_checks.choice("rows", each, PLACEMENTS) for each in rows.values()]
                desc.placed_spaces = call.hold(ffi.new("char *[]", names))
                desc.placements = call.hold(ffi.new("uint32_t[]", places))
                desc.placement_count = len(rows)
            elif rows is not None:
                desc.placement = _checks.choice("rows", rows, PLACEMENTS)
            loaded = _hooks.make_handle("index", lib.cgrt_index_load_from, call.stream, desc, NULL)
        index = cls.__new__(cls)
        index._adopt(call.device, loaded)
        return index

    @classmethod
    def load(
        cls, path: _checks.FilePath, rows: Placements = None, device: str | None = None
    ) -> "Self":
        """Opens an index that any version saved, on any device. Damage raises FileError.

        Each space keeps its rows where it did. `rows` moves them: "device", "host", or a dict of
        those by space.
        """
        return cls._load(rows, device, path=ffi.new(CHARS, _checks.c_path(path)))

    @classmethod
    def from_bytes(cls, data: Any, rows: Placements = None, device: str | None = None) -> "Self":
        """As `load`, from what `to_bytes` returned."""
        try:
            memory = ffi.from_buffer(data)
        except (TypeError, ValueError, BufferError):
            raise wrong_type("data", data, "bytes") from None
        return cls._load(rows, device, memory=memory, bytes=len(memory))

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.to_bytes(), None, self._pickled_device
        return type(self).from_bytes, arguments, self.__getstate__()


@contextmanager
def lock_file(path: _checks.FilePath) -> Iterator[None]:
    """Waits for its turn at an index file, and keeps other writers out until the with block ends.

    Load, change and save inside the block, and no other process can save in between.
    """
    waiting = _hooks.PROGRESS, _hooks.WAITING
    lock = _hooks.make_handle(
        "file_lock", lib.cgrt_file_lock_create, _checks.c_path(path), *waiting
    )
    try:
        yield
    finally:
        ffi.release(lock)


@overload
def knn(
    queries: Tensor, rows: Any, k: int = 10, metric: str = "cosine", *, device: str | None = None
) -> tuple[Tensor, Tensor]: ...


@overload
def knn(
    queries: Any, rows: Any, k: int = 10, metric: str = "cosine", *, device: str | None = None
) -> tuple[Floats, Ids]: ...


def knn(
    queries: Any, rows: Any, k: int = 10, metric: str = "cosine", *, device: str | None = None
) -> Any:
    """Returns `(scores, ids)` of each query's exact best k rows, where an id is a row's number.

    It needs no index. To search the same rows again, keep one: each search is then faster.
    """
    with Call(device_for(device, queries, rows), (queries, rows)) as call:
        held = call.matrix("rows", rows)
        if held.flat:
            raise ArgumentError("rows is one vector; use rows of them")
        asked = call.matrix("queries", queries, held.columns)
        asked.require_columns("queries", held.columns, "rows")
        desc = _new_knn_desc()
        desc.metric = _checks.choice("metric", metric, METRICS)
        desc.k = _checks.whole("k", k, 1, lib.CGRT_SEARCH_MAX_K)
        desc.query_count, desc.row_count, desc.dim = asked.rows, held.rows, held.columns
        desc.query_ld, desc.row_ld = asked.ld, held.ld
        shape = asked.result_shape(desc.k)
        scores, scores_place = call.result(shape)
        ids, ids_place = call.result(shape, UINT64)
        arrays = asked.pointer, held.pointer, ids_place, scores_place
        _hooks.run(lib.cgrt_knn, call.stream, desc, *arrays)
        if asked.host is not None and (call.joined or has_nan(scores)):
            require_finite(asked.host)
        return call.answer(scores), call.answer(ids)
