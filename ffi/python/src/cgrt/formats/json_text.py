"""JSON and JSON lines, streamed by ijson: one pass finds the vectors, and a second reads them."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum
from typing import IO, Any

from ..errors import FormatError
from .cells import is_number, list_items, list_length, parse_numbers
from .columns import Doubt, doubt_about, refuse_doubt
from .source import Blocks, Source, require, stacked

#: An object with more vectors than this is a table by word or id, not a record with fields.
MOST_FIELDS = 16
MOST_DEPTH = 64
#: ijson crashes on an integer that Python will not convert.
MOST_DIGITS = 4000
DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"000000000")


class Each(Enum):
    ITEM = "of a list"
    KEY = "of a table by word or id"


#: The way from a document to some of its values.
Path = tuple[str | Each, ...]
Events = Iterator[tuple[str, Any]]


@dataclass(frozen=True)
class Found:
    """The vectors at one path, or with a `doubt`, what may be vectors in another form."""

    length: int = 0
    count: int = 1
    is_whole: bool = False
    is_text: bool = False
    doubt: Doubt = Doubt.NONE
    #: On a path through a table: the count of such objects, and whether their keys look like ids.
    tables: int = 0
    is_keyed: bool = False

    @property
    def is_table(self) -> bool:
        """A few keys that recur in many records are their fields."""
        fits = self.tables in (1, self.count) or self.count > MOST_FIELDS * self.tables
        return self.is_keyed and fits


class _Guarded:
    """A file that refuses a run of too many digits."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._tail = file, b""

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        marked = self._tail + data.translate(DIGITS_AS_ZEROS)
        if b"0" * (MOST_DIGITS + 1) in marked:
            raise FormatError(f"it has a number of more than {MOST_DIGITS} digits")
        self._tail = marked[-MOST_DIGITS:]
        return data


def _events(source: Source) -> Events:
    with open(source.path, "rb") as file:
        if file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        # With use_float it would be quicker, but would refuse a record whose id passes 2^63.
        yield from require("ijson").basic_parse(_Guarded(file), multiple_values=True)


def _is_single(path: Path) -> bool:
    return not any(isinstance(step, Each) for step in path)


def _add(total: dict[Path, Found], part: dict[Path, Found], *step: str | Each) -> None:
    for path, found in part.items():
        known = total.get((*step, *path))
        if not known or (known.doubt and found.doubt is Doubt.NONE):
            total[(*step, *path)] = found
        elif not found.doubt:
            total[(*step, *path)] = replace(
                known,
                count=known.count + found.count,
                tables=known.tables + found.tables,
                is_whole=known.is_whole and found.is_whole,
                is_keyed=known.is_keyed or found.is_keyed,
            )


def _survey_list(events: Events, name: str, depth: int) -> dict[Path, Found]:
    total: dict[Path, Found] = {}
    numbers, is_whole = 0, True
    for event, value in events:
        if event == "number":
            numbers, is_whole = numbers + 1, is_whole and type(value) is int
        elif event == "end_array":
            break
        elif event == "string" and "." in value and is_number(value):
            total.setdefault((), Found(doubt=Doubt.BY_CONTENT))
        else:
            _add(total, _survey(events, event, value, name, depth), Each.ITEM)
    if numbers:
        total[()] = Found(numbers, is_whole=is_whole)
    return total


def _survey_object(events: Events, depth: int) -> dict[Path, Found]:
    fields: dict[Path, Found] = {}
    rows: dict[Path, Found] = {}
    keys, has_ids = 0, True
    for event, key in events:
        if event == "end_map":
            break
        keys, has_ids = keys + 1, has_ids and key.isdecimal()
        inner = _survey(events, *next(events), key, depth)
        _add(rows, {path: found for path, found in inner.items() if _is_single(path)})
        if key.isdecimal() and list(inner) == [()] and inner[()].doubt:
            _add(fields, inner)
            continue
        # A table's keys are not kept, so that the survey does not grow with the file.
        if not any(path in rows and rows[path].count > MOST_FIELDS for path in inner):
            _add(fields, inner, key)
    for path, found in rows.items():
        if not found.doubt:
            has_records = bool(path) and found.count == keys > 1
            is_keyed = has_ids or has_records or found.count > MOST_FIELDS
            fields[(Each.KEY, *path)] = replace(found, tables=1, is_keyed=is_keyed)
    return fields


def _survey(events: Events, event: str, value: Any, name: str, depth: int) -> dict[Path, Found]:
    """Takes one value from the events, and gives the vectors in it."""
    if depth > MOST_DEPTH:
        raise FormatError(f"its lists and objects nest more than {MOST_DEPTH} deep")
    if event == "string" and value[:1] == "[" and (length := list_length(value, True)):
        return {(): Found(length, is_whole="." not in value, is_text=True)}
    if event in ("number", "boolean"):
        is_sparse = name.isdecimal() and type(value) is Decimal
        return {(): Found(doubt=Doubt.BY_CONTENT)} if is_sparse else {}
    found = {}
    if event == "start_array":
        found = _survey_list(events, name, depth + 1)
    elif event == "start_map":
        found = _survey_object(events, depth + 1)
    if any(each.length for each in found.values()):
        return found
    doubt = doubt_about(name, [value] if value else [])
    return {(): Found(doubt=doubt)} if doubt else found


def _skip(events: Events, event: str) -> None:
    depth = int(event.startswith("start"))
    while depth:
        event = next(events)[0]
        depth += event.startswith("start") - event.startswith("end")


def _values(events: Events, event: str, value: Any, path: Path) -> Iterator[tuple[Any, Any]]:
    """Yields the key in its table and the value, or None, of every record on the path."""
    if not path and event == "start_array":
        items = []
        for event, value in events:
            if event == "end_array":
                break
            if event != "number":
                _skip(events, event)
            items.append(value if event == "number" else None)
        yield None, items
    elif path and event == "start_array" and path[0] is Each.ITEM:
        for event, value in events:
            if event == "end_array":
                break
            yield from _values(events, event, value, path[1:])
    elif path and event == "start_map" and path[0] is not Each.ITEM:
        matches = 0
        for event, key in events:
            if event == "end_map":
                break
            if path[0] in (key, Each.KEY):
                matches += 1
                for inner, each in _values(events, *next(events), path[1:]):
                    yield key if path[0] is Each.KEY else inner, each
            else:
                _skip(events, next(events)[0])
        if matches > 1 and path[0] is not Each.KEY:
            raise FormatError(f'an object has "{path[0]}" twice')
        if not matches:
            yield None, None
    else:
        _skip(events, event)
        yield None, None if path else value


def _all_values(source: Source, path: Path) -> Iterator[tuple[Any, Any]]:
    events = _events(source)
    for event, value in events:
        yield from _values(events, event, value, path)


def _title(path: Path) -> str:
    steps = ("*" if step is Each.KEY else str(step) for step in path if step is not Each.ITEM)
    return ".".join(steps) or "."


def _refuse_small_table(source: Source, shapes: dict[str, tuple[int, ...]]) -> None:
    """A few keys with a vector each may be words, or the fields of one record."""
    kinds = Counter((title.rpartition(".")[0], shape) for title, shape in shapes.items())
    if source.select is None and len(shapes) > 1 and len(kinds) == 1:
        ((parent, shape),) = kinds
        if len(shape) == 1:
            every = f"{parent}.*" if parent else "*"
            raise FormatError(
                f"it holds a vector under each of {', '.join(map(json.dumps, shapes))}; take one "
                f"as in {source.option('select', next(iter(shapes)))}, or all as rows with "
                f"{source.option('select', every)}"
            )


def _is_offered(survey: dict[Path, Found], path: Path) -> bool:
    """A table is offered whole, and an object that is no table by its fields."""
    if Each.KEY in path:
        return survey[path].is_table
    tables = (survey.get((*path[:i], Each.KEY, *path[i + 1 :])) for i in range(len(path)))
    return not any(table and table.is_table for table in tables)


def _choose_path(source: Source) -> Path:
    survey: dict[Path, Found] = {}
    events = _events(source)
    for event, value in events:
        _add(survey, _survey(events, event, value, "", 0))
    paths = {
        _title(path): path
        for path, found in survey.items()
        if not found.doubt and (_is_offered(survey, path) or _title(path) == source.select)
    }
    if source.select in paths:
        return paths[str(source.select)]
    has_fractions = not all(survey[path].is_whole for path in paths.values())
    shapes: dict[str, tuple[int, ...]] = {}
    for title, path in paths.items():
        found = survey[path]
        is_lone = found.count == 1 and _is_single(path)
        # A text such as "[1]" is no rival to real lists of fractions.
        if title not in source.beside.columns and not (
            has_fractions and found.is_text and found.is_whole
        ):
            shapes[title] = (found.length,) if is_lone else (found.count, found.length)
    _refuse_small_table(source, shapes)
    doubts = {_title(path): found.doubt for path, found in survey.items()}
    if not shapes:
        refuse_doubt(source, doubts, None, True)
    title = source.choose_array(shapes)
    refuse_doubt(source, doubts, title, survey[paths[title]].is_whole)
    return paths[title]


def _column_path(vectors: Path, name: str) -> Path:
    """A field of each record, or else a list or table that stands beside that of the vectors."""
    steps = tuple(name.split("."))
    if vectors and isinstance(vectors[-1], Each):
        return (*vectors[:-2], *steps, vectors[-1])
    while vectors and isinstance(vectors[-1], str):
        vectors = vectors[:-1]
    return (*vectors, *steps)


def _rows(source: Source) -> Iterator[tuple[str, Any]]:
    path = _choose_path(source)
    keys = []
    for row, (key, vector) in enumerate(_all_values(source, path)):
        if vector is None:
            raise FormatError(f'row {row} has no vector in "{_title(path)}"')
        if isinstance(vector, str):
            vector = parse_numbers(list_items(vector), f"row {row}")
        elif isinstance(vector, list) and Decimal in map(type, vector) and None not in vector:
            vector = parse_numbers(vector, f"row {row}")
        yield f"row {row}", vector
        if key is not None:
            keys.append(key)
    if keys and all(key.isascii() and key.isdecimal() for key in keys):
        source.beside.ids = keys
    for name, values in source.beside.columns.items():
        for row, (key, value) in enumerate(_all_values(source, _column_path(path, name))):
            if key is not None and [key] != keys[row : row + 1]:
                raise FormatError(f'"{name}" does not have the keys of the vectors, in their order')
            values.append(value)


def read_json(source: Source) -> Blocks:
    return stacked(_rows(source))
