"""Splitting a text table into records, and reading one cell."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from ..errors import FormatError

NUMBER = re.compile(r"[-+]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)", re.I | re.A)
INTEGER = re.compile(r"[-+]?\d+")
#: How NumPy 2 prints each number of a list.
NUMPY_SCALAR = re.compile(r"np\.(?:float|u?int)\d+\(([^()]*)\)")
SWAP_MARKS = str.maketrans(",.", ".,")
BRACKETS = "[]", "{}", "()"
LONGEST_CELL = 1 << 26
SAMPLE_CHARACTERS = 1 << 17


class Dialect(NamedTuple):
    separator: str
    #: Word lists have " as a word, so it cannot always be a quote.
    quoted: bool


#: The first wins a tie. The comma is last, since it may be a decimal comma.
DIALECTS = [
    Dialect("\t", False),
    Dialect("\t", True),
    Dialect(";", True),
    Dialect("|", True),
    Dialect(" ", False),
    Dialect(" ", True),
    Dialect(",", True),
]


class Record(NamedTuple):
    line: int
    cells: list[str]
    #: The line of a row of empty cells just before it, or 0.
    empty_row: int = 0


def is_number(cell: str) -> bool:
    return NUMBER.fullmatch(cell) is not None


def parse_numbers(texts: Sequence[Any], place: str, decimal_comma: bool = False) -> list[Any]:
    """Large whole numbers stay whole, so that their rounding to float32 is seen."""
    values = []
    try:
        for text in texts:
            values.append(float(text.translate(SWAP_MARKS) if decimal_comma else text))
    except (ValueError, OverflowError):
        mark = "comma" if decimal_comma else "point"
        raise FormatError(
            f'{place}: "{str(texts[len(values)])[:40]}" is not a number with a decimal {mark}'
        ) from None
    if sum(map(abs, values)) <= 1 << 24:
        return values
    for text, value in zip(texts, values, strict=True):
        if math.isinf(value) and "inf" not in str(text).lower():
            raise FormatError(f"{place}: {str(text)[:40]} is too large for float32")
    is_whole = all(len(str(text)) < 19 and INTEGER.fullmatch(str(text)) for text in texts)
    return list(map(int, texts)) if is_whole else values


def list_items(cell: str) -> list[str]:
    """The texts of a cell such as "[1, 2]" or "1 2"."""
    inner = cell[1:-1].strip() if cell[:1] + cell[-1:] in BRACKETS else cell
    inner = NUMPY_SCALAR.sub(r"\1", inner)
    if ";" in inner:
        return [item.strip() for item in inner.split(";")]
    items = inner.split()
    has_comma_between = len(items) == 1 or any(item.endswith(",") for item in items)
    return inner.replace(",", " ").split() if has_comma_between else items


def list_length(cell: str, alone: bool) -> int:
    """0 unless it is a list of numbers. A cell that is `alone` on its line needs brackets."""
    bracketed = cell[:1] + cell[-1:] in BRACKETS
    if not bracketed and (alone or is_number(cell)):
        return 0
    items = list_items(cell)
    # NumPy prints a long array with "..." in it. That is refused later, by its line.
    numeric = all(is_number(item) or (bracketed and item == "...") for item in items)
    # A spreadsheet may write a negative number as (0.5).
    return len(items) if numeric and (len(items) > 1 or (bracketed and cell[0] != "(")) else 0


def _split(lines: Iterable[str], dialect: Dialect, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE
    return csv.reader(
        lines, delimiter=dialect.separator, quoting=quoting, skipinitialspace=True, strict=strict
    )


def _trimmed(row: list[str]) -> list[str]:
    cells = list(map(str.strip, row))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def records(file: Iterable[str], dialect: Dialect, line: int = 0) -> Iterator[Record]:
    """Cells have no blanks around them, and empty lines and empty last cells are left out."""
    written: list[str] = []

    def note(text: str) -> str:
        written.append(text)
        return text

    empty_row = 0
    for row in _split(map(note, file), dialect):
        try:
            if len(written) > 1:
                list(_split(written, dialect, strict=True))
        except csv.Error:
            raise FormatError(f"a quote on line {line + 1} is not closed") from None
        line += len(written)
        # A table of one column shows a row with no value as "".
        if cells := _trimmed(row) or [""] * (written[0].strip() == '""'):
            yield Record(line, cells, empty_row)
            empty_row = 0
        elif len(row) > 1 and written[0].strip(" \r\n"):
            empty_row = line
        written.clear()


def _values_found(lines: list[str], dialect: Dialect) -> int:
    total = 0
    for cells in filter(None, map(_trimmed, _split(lines, dialect))):
        longest_list = max(list_length(cell, len(cells) == 1) for cell in cells)
        total += max(longest_list, sum(map(is_number, cells)))
    return total


def split_table(file: TextIO) -> tuple[Dialect, Iterator[Record]]:
    """Splits by the separator that the file names, or else the one that shows most numbers."""
    lines = file.readlines(SAMPLE_CHARACTERS) + [file.readline() for _ in range(4)]
    file.seek(0)
    if named := re.fullmatch(r'"?sep=(.)\W*', lines[0], re.I):
        file.readline()
        return Dialect(named[1], True), records(file, Dialect(named[1], True), 1)
    if any("\0" in line for line in lines):
        raise FormatError("it is not UTF-8 text; save it as UTF-8")
    dialect = max(DIALECTS, key=lambda each: _values_found(lines, each))
    return dialect, records(file, dialect)
