"""JSON and JSON lines, streamed by ijson: one pass finds the vectors, and a second reads them."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import reduce
from types import EllipsisType
from typing import Any

from ..errors import FormatError
from .cells import SAMPLE_TEXTS, Content, Kind, content_of, is_number, names_vectors, stacked
from .columns import choose_array
from .source import Blocks, Source, require, some_of

#: An object with more vectors than this is a table by word or id, not a record with fields.
MOST_VECTOR_FIELDS = 16
#: An object's further keys share one place, so that the survey does not grow with a table.
MOST_FIELDS = 1000
MOST_DEPTH = 64
MOST_DIGITS = 4000
#: The steps of a path that are no field's name: each item of a list, and each key of a table.
ITEM, KEY = None, ...
Path = tuple[str | None | EllipsisType, ...]
#: Values, each after its record's key in a table, or after None.
Keyed = Iterator[tuple[Any, Any]]


class Place:
    """What stands at one path, in all the records together."""

    def __init__(self) -> None:
        self.integers = self.fractions = self.others = 0
        self.texts: list[str] = []
        self.inner: dict[Any, Place] = defaultdict(Place)

    def contents(self, path: Path = (), name: str = "") -> dict[Path, Content]:
        """The vectors at it or inside it, and what may be vectors in another form."""
        items = self.inner.get(ITEM)
        rows = (self.others,) if self.others > 1 or ITEM in path or KEY in path else ()
        if items and (numbers := items.integers + items.fractions) > items.others:
            kind = Kind.FRACTIONS if items.fractions else Kind.INTEGERS
            return {path: Content(kind, (*rows, numbers // self.others))}
        is_scalar = self.integers or self.fractions or any(map(is_number, self.texts))
        own = content_of("" if is_scalar else name, self.texts)
        if own.shape:
            return {path: Content(own.kind, (*rows, *own.shape))}
        found: dict[Path, Content] = {}
        for step, place in self.inner.items():
            found |= place.contents((*path, step), step if isinstance(step, str) else "")
            # A fraction with no name is part of a sparse vector, or of one with quotes or gaps.
            has_fraction = place.fractions or "." in "".join(filter(is_number, place.texts))
            if has_fraction and (step is ITEM or str(step).isdecimal()):
                own = max(own, Content(Kind.ENCODED))
        return found if any(each.shape for each in found.values()) else {path: own} | found


def _parse(source: Source, function: str, *prefix: str, **options: bool) -> Iterator[Any]:
    with open(source.path, "rb") as file:
        file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        parser = getattr(require("ijson"), function)
        yield from parser(file, *prefix, multiple_values=True, **options)


def _along(value: Any, path: Path, key: Any = None) -> Keyed:
    """The values at a path inside a value. A record that lacks the path gives None."""
    while path and isinstance(path[0], str) and isinstance(value, dict):
        value, path = value.get(path[0]), path[1:]
    if path and path[0] is ITEM and isinstance(value, list):
        for item in value:
            yield from _along(item, path[1:], key)
    elif path and path[0] is KEY and isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _along(item, path[1:], key)
    else:
        yield key, None if path else value


class Survey:
    """The places of a file. `top` is that of its one document, or of each of its lines."""

    def __init__(self, source: Source) -> None:
        self.source, self.top = source, Place()
        #: ijson makes floats sooner than Decimals, but then it refuses an id past 2^63.
        self.fits_floats = True
        place, outer = self.top, list[Place]()
        least, most = Decimal(-(2**63)), Decimal(2**63)
        for event, value in _parse(source, "basic_parse"):
            if event == "number":
                if type(value) is int:
                    place.integers += 1
                else:
                    place.fractions += 1
                if not least < value < most:
                    self.fits_floats = False
            elif event == "map_key":
                fields = outer[-1].inner
                has_room = len(fields) < MOST_FIELDS or value in fields or names_vectors(value)
                place = fields[value if has_room else KEY]
            elif event in ("end_map", "end_array"):
                place = outer.pop()
            else:
                place.others += 1
                if event in ("start_map", "start_array"):
                    outer.append(place)
                    place = place.inner[ITEM] if event == "start_array" else place
                    if len(outer) > MOST_DEPTH:
                        raise FormatError(f"its lists and objects nest more than {MOST_DEPTH} deep")
                elif len(place.texts) < SAMPLE_TEXTS and value not in (None, ""):
                    place.texts.append(str(value))

    def values(self, path: Path) -> Keyed:
        """ijson builds one record at a time: what stands at the first place that recurs."""
        place, steps = self.top, list[str]()
        while place.others == 1 and path and (inner := place.inner.get(path[0])):
            # ijson's prefixes cannot name every key, and would hide one that is there twice.
            if path[0] is not ITEM and (path[0] in (KEY, "") or inner.others > 1):
                break
            steps.append(str(path[0] or "item"))
            place, path = inner, path[1:]
        is_table = place.others == 1 and path[:1] == (KEY,)
        function = "kvitems" if is_table else "items"
        for each in _parse(self.source, function, ".".join(steps), use_float=self.fits_floats):
            yield from _along(each[1], path[1:], each[0]) if is_table else _along(each, path)


def _refuse_long_digits(source: Source) -> None:
    """ijson crashes on an integer that Python will not convert."""
    as_zeros, data = bytes.maketrans(b"123456789", b"000000000"), b""
    with open(source.path, "rb") as file:
        while more := file.read(1 << 20):
            data = data[-MOST_DIGITS:] + more.translate(as_zeros)
            if b"0" * (MOST_DIGITS + 1) in data:
                raise FormatError(f"it has a number of more than {MOST_DIGITS} digits")


def _title(path: Path) -> str:
    return ".".join("*" if step is KEY else str(step) for step in path if step is not ITEM) or "."


def _join_tables(source: Source, top: Place, found: dict[Path, Content]) -> None:
    """Keys with a vector each may be words or ids, or the fields of one record."""
    vectors = [path for path in found if found[path].shape]
    tables: dict[Path, list[Path]] = defaultdict(list)
    for path in vectors:
        for at in reversed(range(len(path))):
            if not isinstance(path[at], str):
                break
            tables[(*path[:at], KEY, *path[at + 1 :])].append(path)
    for table, members in sorted(tables.items(), key=lambda each: -len(each[1])):
        at = table.index(KEY)
        keys = reduce(lambda place, step: place.inner[step], table[:at], top).inner
        is_once = all(path in found and len(found[path].shape) == 1 for path in members)
        has_records = len(members) > 1 and table[-1] is not KEY
        is_keyed = is_once and (has_records or all(str(key).isdecimal() for key in keys))
        is_keyed &= source.select not in [_title(path) for path in members]
        if is_keyed or len(members) > MOST_VECTOR_FIELDS or _title(table) == source.select:
            if parts := [found.pop(path) for path in (table, *members) if path in found]:
                (kind, shape), rows = max(parts), sum(part.rows for part in parts)
                found[table] = Content(kind, (rows, *shape[-1:]) if rows > 1 else shape)
        elif is_once and source.select is None and 1 < len(members) == len(vectors):
            listed = some_of([f'"{path[at]}"' for path in members])
            raise FormatError(
                f"it holds a vector under each of {listed}; "
                f"take one as in {source.option('select', _title(members[0]))}, or all as "
                f"rows with {source.option('select', _title(table))}"
            )


def _column_path(vectors: Path, name: str) -> Path:
    """A field of each record, or else a list or table that stands beside that of the vectors."""
    if vectors and not isinstance(vectors[-1], str):
        return (*vectors[:-2], *name.split("."), vectors[-1])
    while vectors and isinstance(vectors[-1], str):
        vectors = vectors[:-1]
    return (*vectors, *name.split("."))


def _rows(source: Source) -> Iterator[tuple[str, Any]]:
    survey = Survey(source)
    found = survey.top.contents()
    _join_tables(source, survey.top, found)
    paths = {_title(path): path for path in found if found[path].kind}
    title = choose_array(source, {title: found[path] for title, path in paths.items()})
    path = paths[title]
    keys, where, row = [], f' of "{title}"' if any(path) else "", 0
    for row, (key, vector) in enumerate(survey.values(path)):
        yield f"row {row}{where}", vector
        keys += [key] if KEY in path else []
    if row + 1 < found[path].rows:
        raise FormatError(f'an object has "{title}" twice')
    if keys and all(key.isascii() and key.isdecimal() for key in keys):
        source.ids = keys
    for name, values in source.columns.items():
        for row, (key, value) in enumerate(survey.values(_column_path(path, name))):
            if key is not None and [key] != keys[row : row + 1]:
                raise FormatError(f'"{name}" does not have the keys of the vectors, in their order')
            values.append(value)


def read_json(source: Source) -> Blocks:
    _refuse_long_digits(source)
    return stacked(_rows(source))
