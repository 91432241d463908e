"""The part of Index that changes it."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from . import _arrays, _checks, _hooks, _schema
from ._call import Call
from ._conditions import Conditions
from ._native import FLOATS, UINT64_POINTER, UINT64S, copier, ffi, lib, sized, sized_array
from ._rows import Rows
from ._schema import Space
from ._types import Attributes, Where
from ._vectors import Vectors, with_gaps_filled
from .errors import ArgumentError, ArgumentTypeError, wrong_type

#: A write of fewer rows of plain vectors ends before it could show progress. In its turn it
#: calls no hook, which would have to wait for the GIL while other writers wait for it.
LONG_WRITE_ROWS = 64
_IS_SHORT = lib.CGRT_WRITE_ASK_ONLY_WHILE_WAITING
Log = Callable[[], int] | None
_new_desc = copier(sized("write_desc", progress=_hooks.PROGRESS, user_data=_hooks.WRITING))
_new_space = copier(sized("space_rows"))


def _fill_attributes(call: Call, desc: Any, attributes: Any, known: Conditions) -> None:
    given, count = _checks.mapping("attributes", attributes), desc.count
    entries = call.hold(sized_array("attribute_values", len(given)))
    for entry, (name, value) in zip(entries, given.items(), strict=True):
        kind, c_name = known.attribute(name)
        entry.attribute = call.hold(c_name)
        values = _arrays.read(f"attributes[{name!r}]", value, kind.stored)
        if values.shape not in ((), (count,)):
            raise ArgumentError(
                f"there are {count} ids, but attributes[{name!r}] has the shape {values.shape}"
            )
        entry.values = call.uint64s(values if values.ndim else np.full(count, values))
    desc.attributes, desc.attribute_count = entries, len(given)


class Writes(Rows):
    __slots__ = ()

    def _fill_vectors(self, call: Call, desc: Any, by_space: Mapping[str, Any]) -> None:
        entries = call.hold(sized_array("space_rows", len(by_space)))
        for i, name in enumerate(by_space):
            label, space = f"vectors[{name!r}]" if name else "vectors", self._spaces[name]
            entries[i].space = call.text(name.encode())
            value = by_space[name]
            if space.optional and value is None:
                entries[i].present = call.hold(ffi.new("_Bool[]", desc.count or 1))
                continue
            if space.optional:
                value = with_gaps_filled(call, label, space.dim, value, entries[i])
            rows = Vectors(call, label, space, value, entries[i]).rows
            if rows != desc.count:
                where = f" for {name!r}" if name else ""
                raise ArgumentError(f"there are {desc.count} ids but {rows} rows{where}")
            if space.tokens or space.sparse:
                desc.flags &= ~_IS_SHORT
        desc.spaces, desc.space_count = entries, len(by_space)

    def _are_few_plain_rows(self, vectors: Any, count: int) -> bool:
        """Whether C can read them as they are, for the space that needs no name."""
        return (
            type(vectors) is np.ndarray
            and 0 < count < LONG_WRITE_ROWS
            and vectors.shape == (count, self._plain_dim)
            and vectors.dtype is _arrays.FLOAT32
            and vectors.flags.carray
        )

    def _write(
        self,
        mode: int,
        ids: Any,
        vectors: Any,
        attributes: Attributes,
        mark: int | None,
        log: Log,
        flags: int = 0,
        fill: Callable[[Call, Any], None] | None = None,
    ) -> int:
        desc, changed = _new_desc(), ffi.new(UINT64_POINTER)
        desc.mode, desc.flags = mode, flags | _IS_SHORT

        def write(change: _hooks.Change) -> None:
            numbers = _arrays.flat_ids("ids", ids)
            is_bare = attributes is None and mark is None and log is None and fill is None
            if is_bare and self._are_few_plain_rows(vectors, numbers.size):
                space, values = _new_space(), ffi.from_buffer(FLOATS, vectors)
                space.values, desc.spaces, desc.space_count = values, space, 1
                desc.count, desc.ids = numbers.size, ffi.from_buffer(UINT64S, numbers)
                stream = self._device.threads.stream
                return change.run(lib.cgrt_index_write, self._handle, stream, desc, changed)
            by_space = _schema.by_space(self._spaces, vectors, False)
            with Call(self._device, by_space.values()) as call:
                if fill:
                    fill(call, desc)
                if numbers.size:
                    desc.count, desc.ids = numbers.size, call.uint64s(numbers)
                if not 0 < numbers.size < LONG_WRITE_ROWS:
                    desc.flags &= ~_IS_SHORT
                if by_space:
                    self._fill_vectors(call, desc, by_space)
                if attributes is not None:
                    _fill_attributes(call, desc, attributes, self._conditions)
                if mark is not None:
                    desc.mark = _checks.whole("mark", mark)
                    desc.flags |= lib.CGRT_WRITE_SET_MARK
                arguments = lib.cgrt_index_write, self._handle, call.stream, desc, changed
                if log is None:
                    return change.run(*arguments)
                if mark is not None:
                    raise ArgumentError("give either mark or log, which returns the mark")
                with _hooks.logging_hook(log) as hook:
                    desc.before_commit = hook
                    change.run(*arguments)

        _hooks.commit(write)
        return changed[0]  # type: ignore[no-any-return]

    def add(
        self,
        ids: Any,
        vectors: Any,
        attributes: Attributes = None,
        *,
        mark: int | None = None,
        log: Log = None,
    ) -> None:
        """Adds rows with new ids: all of them, or none if it raises.

        `vectors` is [ids][dim], or a dict of those by space. A token space takes a list of
        [tokens][dim]. A sparse one takes SciPy's or PyTorch's sparse rows, or a list of
        {term: weight}. In an optional one, None stands for a row with no vector.
        `attributes` is a dict of numbers: one for each id, or one for all.

        `mark` is a number of your own, such as a place in your log, that is set with the rows. Or
        else `log` is called just before the write commits, with no other write between, and returns
        the mark. If it raises, nothing changes.
        """
        self._write(lib.CGRT_WRITE_ADD, ids, vectors, attributes, mark, log)

    def upsert(
        self,
        ids: Any,
        vectors: Any,
        attributes: Attributes = None,
        *,
        mark: int | None = None,
        log: Log = None,
    ) -> None:
        """As `add`, but an id that is present has its row replaced."""
        self._write(lib.CGRT_WRITE_UPSERT, ids, vectors, attributes, mark, log)

    def replace(
        self,
        ids: Any,
        vectors: Any,
        attributes: Attributes = None,
        *,
        mark: int | None = None,
        log: Log = None,
    ) -> None:
        """As `add`, for ids that are present. Spaces and attributes left out keep their values."""
        self._write(lib.CGRT_WRITE_REPLACE, ids, vectors, attributes, mark, log)

    def set_attributes(
        self, ids: Any, attributes: Mapping[str, Any], *, mark: int | None = None, log: Log = None
    ) -> None:
        """Changes attributes of rows that are present, and leaves their vectors."""
        self._write(lib.CGRT_WRITE_REPLACE, ids, {}, attributes, mark, log)

    def remove(
        self,
        ids: Any = None,
        missing_ok: bool = False,
        *,
        where: Where = None,
        mark: int | None = None,
        log: Log = None,
    ) -> int:
        """Removes the rows with these ids, or else those that pass `where`, and returns how many.

        Without `missing_ok`, an absent id is a KeyError.
        """
        flags = lib.CGRT_WRITE_IGNORE_MISSING if _checks.flag("missing_ok", missing_ok) else 0
        if (ids is None) == (where is None):
            raise ArgumentTypeError("give either ids or where")
        if where is None:
            return self._write(lib.CGRT_WRITE_REMOVE, ids, {}, None, mark, log, flags)

        def fill(call: Call, desc: Any) -> None:
            desc.filter = passing = call.hold(sized("query_desc"))
            call.hold(self._fill_filters(passing, (where, None, None, None), None))

        return self._write(lib.CGRT_WRITE_REMOVE, (), {}, None, mark, log, 0, fill)

    def merge(
        self, other: Rows, *, upsert: bool = False, mark: int | None = None, log: Log = None
    ) -> None:
        """Adds every row of another index, in one write. This one must have all that it has."""
        if not isinstance(other, Rows):
            raise wrong_type("other", other, "cgrt.Index")
        mode = lib.CGRT_WRITE_UPSERT if _checks.flag("upsert", upsert) else lib.CGRT_WRITE_ADD

        def fill(_: Call, desc: Any) -> None:
            desc.source = other._handle

        self._write(mode, (), {}, None, mark, log, 0, fill)

    def _grow(self, spaces: Mapping[str, Space], attributes: Mapping[str, Any]) -> None:
        def grow(change: _hooks.Change) -> None:
            with Call(self._device) as call:
                usual_rows = next(iter(self._spaces.values())).rows or "device"
                desc, additions = _new_desc(), _schema.build(call, spaces, attributes, usual_rows)
                desc.mode, desc.additions = lib.CGRT_WRITE_GROW, additions
                try:
                    change.run(lib.cgrt_index_write, self._handle, call.stream, desc, ffi.NULL)
                finally:
                    # Another thread may be doing the same, and must not leave an older schema.
                    while (now := _schema.describe(self._handle)) != (
                        self._spaces,
                        self._attributes,
                    ):
                        self._learn_schema(now)

        _hooks.commit(grow)

    def add_attribute(self, name: str, type: str = "uint64") -> None:
        """Adds an attribute of type "uint64", "int64" or "float64". The rows there now get 0."""
        _checks.c_text("an attribute's name", name)
        self._grow({}, {name: type})

    def add_space(self, name: str, space: Space) -> None:
        """Adds an optional, sparse or token space. The rows there now get no vectors in it."""
        _checks.c_text("a space's name", name)
        self._grow({name: space}, {})

    def optimize(self) -> None:
        """Recodes and compacts now, which later writes would do bit by bit. No result changes."""
        self._write(lib.CGRT_WRITE_OPTIMIZE, (), {}, None, None, None)
