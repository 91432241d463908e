"""Text with a vector on each line: CSV, TSV, GloVe and word2vec. The csv module splits it."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, takewhile, tee
from statistics import mode
from typing import Any, NamedTuple, TextIO

from ..errors import FormatError
from .cells import (
    SAMPLE_TEXTS,
    Content,
    Kind,
    content_of,
    is_integer,
    is_number,
    list_items,
    list_length,
    stacked,
)
from .columns import ROWS_TO_TRUST_WHOLENESS, SAMPLE_ROWS, Column, choose_columns
from .source import SAMPLE_VALUES, Blocks, Source, check_width

#: Separators and quotes. Word lists have " as a word, so it cannot always be a quote. The first
#: wins a tie, so the comma, which may be a decimal comma, is last.
DIALECTS = [("\t", None), ("\t", '"'), (";", '"'), ("|", '"'), (" ", None), (" ", '"'), (",", '"')]
#: 1,234 may be a thousand and more, or one and a fraction.
GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}")
LIST = re.compile(r"[\[{]\s*[-+]?\d.*[\]}]$", re.S)
PART_OF_LIST = re.compile(r"[\[({]+[-+]?[\d.][\d.e+-]*|[-+]?[\d.][\d.e+-]*[\])}]+", re.I)
#: A spreadsheet's #N/A or #DIV/0! starts none.
COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
UNIT = re.compile(r"[(\[]?[^\W\d]")
TOTAL = re.compile(r"(grand )?totals?:?|sum", re.I)
MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "?", "[]", "<na>", "\\n"}
LONGEST_CELL = 1 << 26
SAMPLE_CHARACTERS = 1 << 17


class Record(NamedTuple):
    line: int
    cells: list[str]
    #: No separator but a blank splits it.
    is_prose: bool = False

    def cell(self, place: int) -> str:
        return self.cells[place] if place < len(self.cells) else ""


class Layout(NamedTuple):
    """What the first records show about all of them."""

    names: list[str]
    #: Of the columns to take.
    places: list[int]
    is_list: bool = False
    has_ids: bool = False

    def is_row(self, record: Record) -> bool:
        """Among rows that start with an id, a line with no id, text or value is none."""
        if not self.has_ids or record.cells[0].strip("-") or _value_count(record.cells):
            return True
        return any(c.strip("-") for i, c in enumerate(record.cells) if i not in self.places)


def _split(lines: Iterable[str], separator: str, quote: str | None, strict: bool = False) -> Any:
    return csv.reader(
        lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=strict
    )


def _trimmed(row: list[str]) -> list[str]:
    cells = list(map(str.strip, row))
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells or [""]


def _values_shown(row: list[str]) -> int:
    cells = _trimmed(row[:SAMPLE_VALUES])
    longest_list = max(list_length(cell, len(cells) == 1) for cell in cells)
    return max(longest_list, sum(1 for cell in cells if is_number(cell)))


def _value_count(cells: list[str]) -> int:
    """A damaged list counts too, so that its row is not taken for a header."""
    return sum(1 for c in cells if is_number(c) or LIST.match(c) or list_length(c, len(cells) == 1))


def _dialect(file: TextIO) -> tuple[str, str | None]:
    """The one that the file names, or else the one that shows most numbers."""
    lines = file.readlines(SAMPLE_CHARACTERS) + [file.readline() for _ in range(4)]
    file.seek(0)
    if named := re.fullmatch(r'"?sep=(.)\W*', lines[0], re.I):
        return named[1], '"'
    if any("\0" in line for line in lines):
        raise FormatError("it is not UTF-8 text; save it as UTF-8")
    return max(DIALECTS, key=lambda d: sum(map(_values_shown, _split(lines, *d))))


def _records(file: TextIO, dialect: tuple[str, str | None]) -> Iterator[Record]:
    """Leaves out empty lines, and the lines of empty cells that end a spreadsheet."""
    lines, copies = tee(file)
    reader, line = _split(lines, *dialect), 0
    empty: list[Record] = []
    for row in reader:
        written = list(islice(copies, reader.line_num - line))
        try:
            if len(written) > 1:
                list(_split(written, *dialect, strict=True))
        except csv.Error:
            raise FormatError(f"a quote on line {line + 1} is not closed") from None
        line, cells = reader.line_num, _trimmed(row)
        check_width(len(cells))
        # A table of one column shows a row with no value as "".
        if cells != [""] or written[0].strip() == '""':
            if line > 1 or not re.match("sep=", cells[0], re.I):
                yield from (*empty, Record(line, cells, len(row) == 1 or dialect[0] == " "))
            empty = []
        elif len(row) > 1 and written[0].strip(" \r\n"):
            empty = empty or [Record(line, cells)]


def _counts_columns(first: Record, rest: list[Record]) -> bool:
    """Whether it is the header of a table whose columns have numbers for names."""
    numbers = list(filter(is_number, first.cells))
    counting = ([str(i + start) for i in range(len(numbers))] for start in (0, 1))
    if len(numbers) < 2 or numbers not in counting or not rest:
        return False
    if not first.cells[0] or any(is_number(c) and not is_integer(c) for r in rest for c in r.cells):
        return True
    if numbers[0] == "0" and len(numbers) > 3:
        raise FormatError(
            f"line {first.line} counts from 0, so it may be a header or data; "
            "put a header with names in its place, or above it"
        )
    return False


def _split_heading(sample: list[Record]) -> tuple[list[str], list[Record]]:
    """Gives the header, or [], and the rows. All that follows a header is a row, or a comment."""
    usual = max(_value_count(record.cells) for record in sample[-5:])
    width = max(len(record.cells) for record in sample[-5:])
    has_words = not _value_count(sample[-1].cells[:1])

    def is_comment(cells: list[str]) -> bool:
        # A row may start with one bad cell, such as #REF.
        most = usual - (cells[0][1:2].strip() != "")
        return bool(COMMENT.match(cells[0])) and _value_count(cells) < most

    def is_heading(cells: list[str]) -> bool:
        most = usual / 2 if len(cells) < width - 1 and not is_number(cells[0]) else 0
        return _value_count(cells) <= most and cells[-1].lower() not in MISSING - {""}

    def is_second_header(cells: list[str]) -> bool:
        # A row that failed would have one remark, not several, in place of its numbers.
        pairs = zip(cells, sample[-1].cells, strict=False)
        names = {cell.lower() for cell, value in pairs if is_number(value)} - MISSING
        return len(cells) == width and len(names) > 1 and all(map(UNIT.match, names))

    above = list(takewhile(lambda r: is_comment(r.cells) or is_heading(r.cells), sample))
    rows = sample[len(above) :]
    titles = [record for record in above if not is_comment(record.cells) and any(record.cells)]
    widest = max(titles, key=lambda record: min(len(record.cells), width), default=None)
    if widest and len(widest.cells) >= width - (width > 2):
        below = [r for r in above[above.index(widest) + 1 :] if not is_second_header(r.cells)]
        return widest.cells, [r for r in below if has_words or not is_comment(r.cells)] + rows
    if rows and _counts_columns(rows[0], rows[1:]):
        return rows[0].cells, rows[1:]
    if len(rows) >= ROWS_TO_TRUST_WHOLENESS and not any(" " in row.cells[0] for row in rows):
        # A phrase is not one of a list of words.
        titles = [r for r in titles if not (r.is_prose and " " in " ".join(r.cells))]
    if (titles and has_words and any(above[-1].cells)) or not any(sample[0].cells):
        raise FormatError(
            f"line {sample[0].line} may be a title, or a row without its vector; remove it, "
            "or put a header below it"
        )
    # numpy.savetxt puts "# " before a header.
    full = [r.cells for r in above if len(r.cells) >= max(2, width - 1) and is_comment(r.cells)]
    return [name for name in full[-1] if name != "#"] if full else [], rows


def _column(place: int, name: str | None, rows: list[Record]) -> Column:
    """One bad cell does not make a column text: it is refused by its line."""
    written = [row.cell(place) for row in rows]
    cells = [cell for cell in written if cell.lower() not in MISSING]
    numbers = list(filter(is_number, cells))
    if (numbers and 2 * len(numbers) >= len(cells)) or (not name and not cells and any(written)):
        kind = Kind.INTEGERS if numbers and all(map(is_integer, numbers)) else Kind.FRACTIONS
        values = [float(cell.replace(",", ".")) for cell in numbers or ["nan"]]
        return Column(place, name, Content(kind), values)
    if cells and all(map(PART_OF_LIST.fullmatch, cells[:SAMPLE_TEXTS])):
        raise FormatError(f"line {rows[0].line} has a list that is not in quotes")
    return Column(place, name, content_of(name or "", cells[:SAMPLE_TEXTS], is_plain_text=True))


def _table_layout(source: Source, header: list[str], rows: list[Record]) -> Layout:
    if not rows:
        raise FormatError("it holds no numbers")
    width, first = mode(len(row.cells) for row in rows), _column(0, None, rows)
    names = [name.lstrip("# ") for name in header[:1]] + header[1:]
    if names and len(names) == width - 1 and (first.kind <= Kind.NAMED or first.counts_rows):
        names.insert(0, "")  # R gives its row names no heading.
    has_header = len(names) >= width
    source.require_columns(names if has_header else [])
    names = names if has_header else [""] * width
    columns = [_column(i, name if has_header else None, rows) for i, name in enumerate(names)]
    chosen = choose_columns(source, columns)
    places = [column.place for column in chosen]
    for gap in sorted(set(range(min(places), max(places))) - set(places)):
        if not has_header or (names[gap] and not columns[gap].values):
            cell = rows[0].cell(gap)[:40]
            raise FormatError(f'line {rows[0].line}: "{cell}" stands among the numbers')
    has_ids = 0 not in places and (columns[0].is_label or columns[0].counts_rows)
    return Layout(names, places, not chosen[0].values, has_ids)


def _word2vec_layout(sample: list[Record]) -> Layout | None:
    """Its first line gives the count of rows and their length."""
    sizes, width = sample[0].cells, len(sample[1].cells) if sample[1:] else 0
    if width > 2 and sizes[0].isdecimal() and sizes[1:] in ([str(width)], [str(width - 1)]):
        return Layout([""] * width, list(range(width - int(sizes[1]), width)))
    return None


def _texts(layout: Layout, record: Record, has_words: bool) -> list[str]:
    (names, places, is_list, _), cells = layout, record.cells
    extra = len(cells) - len(names)
    # A few of GloVe's words have blanks in them.
    if extra > 0 and has_words and not is_number(cells[extra + places[0] - 1]):
        cells = cells[extra:]
    if is_list and record.cell(places[0]).lower() in MISSING:
        raise FormatError(f"line {record.line} has no vector")
    if not max(places) < len(cells) <= len(names):
        raise FormatError(f"line {record.line} has {len(cells)} fields, not {len(names)}")
    return list_items(cells[places[0]]) if is_list else [cells[place] for place in places]


def _has_decimal_comma(texts: list[str]) -> bool:
    with_comma = [text for text in texts if "," in text and is_number(text)]
    if with_comma and all(map(GROUPED.fullmatch, with_comma)):
        raise FormatError(
            f'the comma in "{with_comma[0]}" may mark decimals or thousands; '
            "save it with a decimal point, and without separators"
        )
    return len(with_comma) > sum("." in text for text in texts)


def _with_points(line: int, texts: list[str]) -> list[str]:
    if "." in "".join(texts):
        raise FormatError(f"line {line} has a point, but other numbers have a decimal comma")
    return [text.replace(",", ".") for text in texts]


def _rows(source: Source, file: TextIO) -> Iterator[tuple[str, list[str]]]:
    dialect = _dialect(file)
    rest = _records(file, dialect)
    if not (sample := list(islice(rest, 10))):
        return
    sample += islice(rest, min(SAMPLE_ROWS, SAMPLE_VALUES // len(sample[-1].cells)))
    if layout := _word2vec_layout(sample):
        source.refuse_select()
        source.require_columns([])
        promised_rows = int(sample.pop(0).cells[0])
    else:
        header, sample = _split_heading(sample)
        layout, promised_rows = _table_layout(source, header, sample), None
    sample = list(filter(layout.is_row, sample))
    has_words = dialect[0] == " " and layout.places[0] > 0
    has_commas = _has_decimal_comma([t for each in sample for t in _texts(layout, each, has_words)])
    count = 0
    for record in chain(sample, filter(layout.is_row, rest)):
        texts = _texts(layout, record, has_words)
        yield f"line {record.line}", _with_points(record.line, texts) if has_commas else texts
        for name, values in source.columns.items():
            wanted = [record.cell(layout.names.index(name))]
            values += _with_points(record.line, wanted) if has_commas else wanted
        count += 1
    if not has_words and TOTAL.fullmatch(record.cells[0]):
        raise FormatError(f"its last line, {record.line}, looks like a total; remove it")
    if promised_rows not in (None, count):
        raise FormatError(f"its header gives {promised_rows} rows, but {count} follow")


def read_table(source: Source) -> Blocks:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with open(source.path, encoding="utf-8-sig", errors="replace", newline="") as file:
        yield from stacked(_rows(source, file))
