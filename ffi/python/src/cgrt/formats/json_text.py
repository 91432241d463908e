"""JSON and JSON lines, streamed by ijson: one pass finds the vectors, and a second reads them."""

import codecs
from collections import defaultdict, deque
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, repeat
from types import EllipsisType, GeneratorType
from typing import Any, NamedTuple

from ..errors import FormatError
from .cells import Kind, content_of, is_number, names_vectors, stacked
from .columns import choose_array, refuse_unread, rival_lists
from .source import LONGEST_ROW, Blocks, Source, require, some_of

#: An object with more vectors than this is a table by word or id, not a record with fields.
MOST_FIELDS = 16
MOST_DEPTH = 64
MOST_DIGITS = 4000
#: The steps of a path that are no field's name: each item of a list, and each key of a table.
ITEM, KEY = None, ...
Path = tuple[str | None | EllipsisType, ...]
Members = Iterator[tuple[Any, Any]]


class Found(NamedTuple):
    """The vectors at one path, or what may be vectors in another form."""

    kind: Kind
    length: int = 0
    rows: int = 1


def _members(events: Members, depth: int) -> Members:
    """The keys and values of an object or a list. All but lists of numbers are read on demand."""
    if depth > MOST_DEPTH:
        raise FormatError(f"its lists and objects nest more than {MOST_DEPTH} deep")
    key = ITEM
    for event, value in events:
        if event == "map_key":
            key = value
        elif event in ("end_map", "end_array"):
            return
        elif event in ("start_map", "start_array"):
            numbers: list[Any] = []
            for event, value in events:
                if event != "number" or len(numbers) == LONGEST_ROW:
                    break
                numbers.append(value)
            if event == "end_array":
                yield key, numbers
            else:
                again = chain(zip(repeat("number"), numbers), [(event, value)], events)
                yield key, (inner := _members(again, depth + 1))
                deque(inner, 0)  # Skips what the caller left.
        else:
            yield key, value


def _documents(source: Source) -> Members:
    with open(source.path, "rb") as file:
        file.seek(3 if file.read(3) == codecs.BOM_UTF8 else 0)
        # With use_float it would be quicker, but would refuse a record whose id passes 2^63.
        yield from _members(require("ijson").basic_parse(file, multiple_values=True), 0)


def _refuse_long_digits(source: Source) -> None:
    """ijson crashes on an integer that Python will not convert."""
    as_zeros, data = bytes.maketrans(b"123456789", b"000000000"), b""
    with open(source.path, "rb") as file:
        while more := file.read(1 << 20):
            data = data[-MOST_DIGITS:] + more.translate(as_zeros)
            if b"0" * (MOST_DIGITS + 1) in data:
                raise FormatError(f"it has a number of more than {MOST_DIGITS} digits")


def _is_lone(path: Path) -> bool:
    return ITEM not in path and KEY not in path


def _add(total: dict[Path, Found], path: Path, found: Found) -> int:
    known = total.get(path)
    total[path] = Found(*max(known, found)[:2], known.rows + found.rows) if known else found
    return total[path].rows


def _survey(name: str, value: Any) -> dict[Path, Found]:
    """What a value holds, by the paths inside it."""
    if isinstance(value, list) and value:
        kind = Kind.FRACTIONS if Decimal in map(type, value) else Kind.INTEGERS
        return {(): Found(kind, len(value))}
    if isinstance(value, (int, Decimal)) or (isinstance(value, str) and is_number(value)):
        # A fraction with no name is part of a sparse vector, or of one with quotes or gaps.
        is_part = (not name or name.isdecimal()) and "." in str(value)
        return {(): Found(Kind.ENCODED)} if is_part else {}
    if isinstance(value, str):
        kind, length = content_of(name, [value])
        return {(): Found(kind, length)} if kind else {}
    fields: dict[Path, Found] = {}
    table: dict[Path, Found] = {}
    for key, inner in value or ():
        for path, found in _survey(key or "", inner).items():
            # Only a table's first keys are kept, so that the survey does not grow with the file.
            may_be_row = key is not ITEM and _is_lone(path) and found.length
            if not may_be_row or _add(table, (KEY, *path), found) <= MOST_FIELDS:
                is_kept = found.length or not (key or "0").isdecimal()
                _add(fields, (key, *path) if is_kept else path, found)
    if names_vectors(name) and not any(found.length for found in fields.values()):
        return {(): Found(Kind.NAMED)}
    if table and any(found.rows > MOST_FIELDS for found in table.values()):
        return table | {path: found for path, found in fields.items() if not found.length}
    return fields


def _title(path: Path) -> str:
    return ".".join("*" if step is KEY else str(step) for step in path if step is not ITEM) or "."


def _join_small_tables(source: Source, vectors: dict[Path, Found]) -> None:
    """A few keys with a vector each may be words, or the fields of one record."""
    tables: dict[Path, dict[Path, str]] = defaultdict(dict)
    for path in vectors:
        for at in range(len(path) - 1, 0, -1) if _is_lone(path[1:]) else ():
            tables[(*path[:at], KEY, *path[at + 1 :])][path] = str(path[at])
    for table, keys in tables.items():
        is_once = all(path in vectors and vectors[path].rows == 1 for path in keys)
        has_records = len(keys) > 1 and table[-1] is not KEY
        is_keyed = is_once and (has_records or all(map(str.isdecimal, keys.values())))
        is_one_selected = source.select in [_title(path) for path in keys]
        if _title(table) == source.select or (is_keyed and not is_one_selected):
            for path in keys.keys() & vectors.keys():
                _add(vectors, table, vectors.pop(path))
        elif is_once and source.select is None and 1 < len(keys) == len(vectors):
            listed = some_of([f'"{key}"' for key in keys.values()])
            raise FormatError(
                f"it holds a vector under each of {listed}; "
                f"take one as in {source.option('select', _title(next(iter(keys))))}, or all as "
                f"rows with {source.option('select', _title(table))}"
            )


def _choose_path(source: Source) -> Path:
    survey = _survey("", _documents(source))
    vectors = {path: found for path, found in survey.items() if found.length}
    _join_small_tables(source, vectors)
    paths = {_title(path): path for path in vectors}
    kinds = {_title(path): found.kind for path, found in survey.items() if not found.length}
    kinds |= {title: vectors[path].kind for title, path in paths.items()}
    shapes: dict[str, tuple[int, ...]] = {}
    for title in rival_lists(source, kinds):
        _, length, rows = vectors[paths[title]]
        shapes[title] = (length,) if rows == 1 and _is_lone(paths[title][1:]) else (rows, length)
    if not shapes:
        refuse_unread(source, kinds, "", True)
    title = choose_array(source, shapes)
    refuse_unread(source, kinds, title, kinds[title].is_whole)
    return paths[title]


def _values(value: Any, path: Path, table_key: Any = None) -> Members:
    """Yields each record's key in its table, and its value at the path or None."""
    if not path:
        yield table_key, list(value) if isinstance(value, GeneratorType) else value
        return
    members = ((ITEM, each) for each in value) if isinstance(value, list) else value
    matches = 0
    for key, inner in members if isinstance(members, GeneratorType) else ():
        if key == path[0] or (path[0] is KEY and key is not ITEM):
            matches += 1
            yield from _values(inner, path[1:], key if path[0] is KEY else table_key)
    if matches > 1 and isinstance(path[0], str):
        raise FormatError(f'an object has "{path[0]}" twice')
    if not matches and (value, path[0]) != ([], ITEM):
        yield table_key, None


def _column_path(vectors: Path, name: str) -> Path:
    """A field of each record, or else a list or table that stands beside that of the vectors."""
    if not isinstance(vectors[-1], str):
        return (*vectors[:-2], *name.split("."), vectors[-1])
    while isinstance(vectors[-1], str):
        vectors = vectors[:-1]
    return (*vectors, *name.split("."))


def _rows(source: Source, path: Path) -> Iterator[tuple[str, Any]]:
    keys, where = [], f' of "{_title(path)}"' if any(path) else ""
    for row, (key, vector) in enumerate(_values(_documents(source), path)):
        yield f"row {row}{where}", vector
        keys += [key] if KEY in path else []
    if keys and all(key.isascii() and key.isdecimal() for key in keys):
        source.ids = keys
    for name, values in source.columns.items():
        for row, (key, value) in enumerate(_values(_documents(source), _column_path(path, name))):
            if key is not None and [key] != keys[row : row + 1]:
                raise FormatError(f'"{name}" does not have the keys of the vectors, in their order')
            values.append(value)


def read_json(source: Source) -> Blocks:
    _refuse_long_digits(source)
    return stacked(_rows(source, _choose_path(source)))
