"""Text with a vector on each line: CSV, TSV, GloVe and word2vec."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from ..errors import FormatError
from .cells import (
    INTEGER,
    NUMBER,
    SWAP_MARKS,
    Record,
    is_number,
    list_items,
    list_length,
    parse_numbers,
    split_table,
)
from .columns import SAMPLE_ROWS, Column, choose_columns, doubt_about
from .source import Blocks, Source, names_vectors, stacked

#: 1,234 may be a thousand and more, or one and a fraction.
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
PART_OF_LIST = re.compile(rf"[\[({{]+({NUMBER.pattern})|({NUMBER.pattern})[\])}}]+", re.I)
TOTAL = re.compile(r"(grand )?totals?:?|sum", re.I)
MISSING = {"", "na", "n/a", "#n/a", "null", "none", "-", "?", "[]", "<na>", "\\n"}
SAMPLE_CELLS = 50_000


@dataclass
class Layout:
    """What the first records show about all of them."""

    #: The places of the columns to take.
    places: list[int]
    is_list: bool = False
    #: The most cells that a record may have.
    width: int = 0
    #: The count of rows that a word2vec header gives.
    promised_rows: int | None = None
    names: list[str] = field(default_factory=list)


def _value_count(cells: list[str]) -> int:
    return sum(is_number(cell) or list_length(cell, len(cells) == 1) for cell in cells)


def _word2vec_layout(sample: list[Record]) -> Layout | None:
    first = sample[0].cells
    if len(sample) < 2 or len(first) != 2 or not all(map(str.isdecimal, first)):
        return None
    count, dim, width = int(first[0]), int(first[1]), len(sample[1].cells)
    if width <= 2 or width - dim not in (0, 1):
        return None
    return Layout(list(range(width - dim, width)), width=width, promised_rows=count)


def _counts_columns(first: Record, rest: list[Record]) -> bool:
    """Whether it is the header of a table whose columns have numbers for names."""
    numbers = [cell for cell in first.cells if is_number(cell)]
    counting = ([str(i + start) for i in range(len(numbers))] for start in (0, 1))
    if len(numbers) < 2 or numbers not in counting or not rest:
        return False
    cells = [cell for record in rest for cell in record.cells if is_number(cell)]
    if not first.cells[0] or not all(map(INTEGER.fullmatch, cells)):
        return True
    if numbers[0] == "0" and len(numbers) > 3:
        raise FormatError(
            f"line {first.line} counts from 0, so it may be a header or data; "
            "put a header with names in its place, or above it"
        )
    return False


def _split_heading(sample: list[Record]) -> tuple[list[str] | None, list[Record]]:
    """Leaves out titles and comments, and gives the header, if there is one, and the rows.

    Whatever follows the header is a row, with or without numbers.
    """
    usual = max(_value_count(record.cells) for record in sample[-5:])
    width = max(len(record.cells) for record in sample[-5:])
    starts_with_text = not _value_count(sample[-1].cells[:1])
    header: list[str] | None = None
    names_seen, title = 0, None
    for start, record in enumerate(sample):
        cells, count = record.cells, _value_count(record.cells)
        is_full = len(cells) >= width - 1
        is_title = not is_full and not is_number(cells[0]) and count <= usual / 2
        # A cell such as #N/A starts no comment.
        is_comment = cells[0].startswith("#") and count < usual - (cells[0][1:2].strip() != "")
        is_heading = (count == 0 or is_title) and cells[-1].lower() not in MISSING
        if is_comment and not (names_seen and starts_with_text):
            # numpy.savetxt puts "# " before a header.
            names = cells[1:] if cells[0] == "#" else [cells[0].lstrip("# "), *cells[1:]]
            header = names if is_full and not names_seen else header
        elif is_heading and names_seen < min(len(cells), width):
            if len(cells) >= width or (is_full and (width > 2 or names_vectors(cells[0]))):
                header, names_seen = cells, len(cells)
            else:
                title = record
        elif not names_seen and _counts_columns(record, sample[start + 1 :]):
            return cells, sample[start + 1 :]
        elif title and not header and starts_with_text and not record.empty_row:
            raise FormatError(
                f"line {title.line} may be a title, or a row without its vector; remove it, "
                "or put a header below it"
            )
        elif title and not header:
            return None, [record._replace(empty_row=0), *sample[start + 1 :]]
        else:
            return header, sample[start:]
    raise FormatError("it holds no numbers")


def _column(place: int, name: str | None, rows: list[Record]) -> Column:
    """One bad cell does not make a column text: it is refused by its line."""
    written = [row.cells[place] for row in rows if place < len(row.cells)]
    cells = [cell for cell in written if cell.lower() not in MISSING]
    numbers = [cell for cell in cells if is_number(cell)]
    if (numbers and 2 * len(numbers) >= len(cells)) or (not name and not cells and any(written)):
        values = np.array([float(cell.replace(",", ".")) for cell in numbers] or [np.nan])
        return Column(place, name, values, all(map(INTEGER.fullmatch, numbers or [""])))
    some = cells[:10]
    if some and 2 * sum(list_length(cell, False) > 0 for cell in some) >= len(some):
        return Column(place, name, None, all(map(INTEGER.fullmatch, list_items(some[0]))))
    if some and all(map(PART_OF_LIST.fullmatch, some)):
        raise FormatError(f"line {rows[0].line} has a list that is not in quotes")
    return Column(place, name, None, doubt=doubt_about(name, some))


def _table_layout(source: Source, header: list[str] | None, rows: list[Record]) -> Layout:
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    first = _column(0, None, rows)
    if header and len(header) == width - 1 and (first.doubt is not None or first.counts_rows):
        header = ["", *header]  # R gives its row names no heading.
    if header and len(header) < width:
        header = None
    width = max(width, len(header or []))
    found = (_column(i, header[i] if header else None, rows) for i in range(width))
    wanted = source.places_of_columns(header or []).values()
    chosen = choose_columns(source, list(found))
    places = [column.place for column in chosen]
    if gaps := sorted(set(range(min(places), max(places))) - {*places, *wanted}):
        cell = rows[0].cells[gaps[0]] if gaps[0] < len(rows[0].cells) else ""
        if not header or (header[gaps[0]] and not is_number(cell)):
            raise FormatError(
                f'line {rows[0].line}, column {gaps[0] + 1}: "{cell[:40]}" stands among the numbers'
            )
    return Layout(places, chosen[0].values is None, width, names=header or [])


def _texts(layout: Layout, record: Record, has_words: bool) -> list[str]:
    cells = record.cells
    extra = len(cells) - layout.width
    # A few of GloVe's words have blanks in them.
    if extra > 0 and has_words and not is_number(cells[extra + layout.places[0] - 1]):
        cells = cells[extra:]
    if layout.is_list and "".join(cells[layout.places[0] :][:1]).lower() in MISSING:
        raise FormatError(f"line {record.line} has no vector")
    if not max(layout.places) < len(cells) <= layout.width:
        raise FormatError(f"line {record.line} has {len(cells)} fields, not {layout.width}")
    if layout.is_list:
        return list_items(cells[layout.places[0]])
    return [cells[place] for place in layout.places]


def _has_decimal_comma(texts: list[str]) -> bool:
    with_comma = [text for text in texts if "," in text and is_number(text)]
    if with_comma and all(map(GROUPED.fullmatch, with_comma)):
        raise FormatError(
            f'the comma in "{with_comma[0]}" may mark decimals or thousands; '
            "save it with a decimal point, and without separators"
        )
    return len(with_comma) > sum("." in text for text in texts)


def _rows(source: Source) -> Iterator[tuple[str, list[float]]]:
    with open(source.path, encoding="utf-8-sig", errors="replace", newline="") as file:
        dialect, rest = split_table(file)
        sample = list(islice(rest, 10))
        if not sample:
            return
        sample += islice(rest, min(SAMPLE_ROWS, SAMPLE_CELLS // len(sample[-1].cells)))
        if layout := _word2vec_layout(sample):
            source.refuse_select()
            del sample[0]
        else:
            header, sample = _split_heading(sample)
            layout = _table_layout(source, header, sample)
        has_words = dialect.separator == " " and layout.places[0] > 0
        decimal_comma = _has_decimal_comma(
            [text for record in sample for text in _texts(layout, record, has_words)]
        )
        wanted = source.places_of_columns(layout.names)
        count = 0
        for record in chain(sample, rest):
            texts = _texts(layout, record, has_words)
            if record.empty_row:
                raise FormatError(f"line {record.empty_row} is a row of empty cells; remove it")
            place = f"line {record.line}"
            yield place, parse_numbers(texts, place, decimal_comma)
            for name, at in wanted.items():
                cell = "".join(record.cells[at : at + 1])
                source.beside.columns[name].append(
                    cell.translate(SWAP_MARKS) if decimal_comma else cell
                )
            count += 1
        if not has_words and TOTAL.fullmatch(record.cells[0]):
            raise FormatError(f"its last line, {record.line}, looks like a total; remove it")
        if layout.promised_rows not in (None, count):
            raise FormatError(f"its header gives {layout.promised_rows} rows, but {count} follow")


def read_table(source: Source) -> Blocks:
    return stacked(_rows(source))
