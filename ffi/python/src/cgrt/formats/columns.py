"""Which columns of a table hold its vectors, and which hold labels or row numbers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError
from .source import Source, names_vectors

LABEL_NAME = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|#|(.*[_ ])?(id|idx|index|key|label|class|target|row)", re.I
)
#: Numbers in brackets, a run of fractions, or more base64 or hexadecimal than a hash has.
ENCODED = re.compile(
    r"""[\w.]{0,20}[\[({][\[({\s"']*[-+]?\d+[.:]|([-+]?\d+\.\d+[ ,;]+){2}|[\w+/=\\-]{129}""", re.A
)
NUMBERED_NAME = re.compile(r"(\D*)\d+\W?")
SAMPLE_ROWS = 200
#: Fewer rows than these may count up, or be whole, by chance.
ROWS_TO_TRUST_COUNTING = 3
ROWS_TO_TRUST_WHOLENESS = 8
ROWS_TO_TRUST_RANGE = 50
#: Among whole numbers, a column of classes has a range this many times smaller than the data's.
CLASS_RANGE_RATIO = 10


class Doubt(IntEnum):
    """Why a column that is not read as numbers may be the vectors all the same."""

    NONE = 0
    BY_CONTENT = 1
    BY_NAME = 2


def doubt_about(name: str | None, texts: list[str]) -> Doubt:
    """`texts` are some of its values. A short word, such as a model's name, is no vector."""
    is_word = bool(texts) and all(re.fullmatch(r"[A-Za-z][\w -]{0,9}", text) for text in texts)
    if names_vectors(name or "") and not is_word:
        return Doubt.BY_NAME
    return Doubt.BY_CONTENT if any(map(ENCODED.match, texts)) else Doubt.NONE


def refuse_doubt(
    source: Source, doubts: Mapping[str, Doubt], chosen: str | None, may_describe_rows: bool
) -> None:
    """Numbers are not the vectors merely because the vectors could not be read."""
    if chosen and (chosen == source.select or names_vectors(chosen)):
        return
    name = max(doubts, key=doubts.__getitem__, default="")
    if name and doubts[name] >= (Doubt.BY_CONTENT if may_describe_rows else Doubt.BY_NAME):
        other = f", or take other numbers with {source.option('select', chosen)}" if chosen else ""
        raise FormatError(
            f'"{name}" may hold its vectors, but not as numbers that can be read; '
            f"save them as lists such as [0.5, 0.25]{other}"
        )


@dataclass(frozen=True)
class Column:
    """A column of lists, of numbers or of something else, as the first rows show it."""

    #: From 0.
    place: int
    #: None if the table has no header.
    name: str | None
    #: None unless it is a column of numbers.
    values: NDArray[Any] | None
    #: The file stores integers here, not only values that happen to be whole.
    integers: bool = False
    #: None for a column of lists or of numbers.
    doubt: Doubt | None = None

    @property
    def title(self) -> str:
        return self.name or str(self.place + 1)

    @property
    def is_whole(self) -> bool:
        return self.values is not None and bool(np.all(self.values == np.floor(self.values)))

    @property
    def counts_rows(self) -> bool:
        values = self.values
        if values is None or len(values) < ROWS_TO_TRUST_COUNTING:
            return False
        return values[0] in (0, 1) and bool(np.all(np.diff(values) == 1))

    @property
    def may_be_labels(self) -> bool:
        assert self.values is not None
        varies = len(self.values) >= ROWS_TO_TRUST_WHOLENESS and len(set(self.values)) > 1
        return self.integers or self.counts_rows or (self.is_whole and varies)


def _range_name(columns: list[Column]) -> str:
    return f"{columns[0].title}:{columns[-1].title}"


def _named_range(select: str | None, numbers: list[Column]) -> list[Column]:
    """The columns of FIRST:LAST, by name or else by number from 1."""
    places = {str(column.place + 1): column.place for column in numbers}
    places |= {column.title: column.place for column in numbers}
    first, _, last = (select or "").partition(":")
    if first not in places or last not in places:
        return []
    return [column for column in numbers if places[first] <= column.place <= places[last]]


def _stands_out(column: Column, columns: list[Column]) -> bool:
    """In a table of whole numbers: whether it rises as ids do, or is small as classes are."""
    values = column.values
    assert values is not None
    if len(values) >= ROWS_TO_TRUST_WHOLENESS and np.all(np.diff(values) > 0):
        return True
    ranges = [
        np.ptp(each.values) for each in columns if each.values is not None and each.values.size
    ]
    is_sampled = len(values) >= ROWS_TO_TRUST_RANGE
    return is_sampled and bool(0 < np.ptp(values) * CLASS_RANGE_RATIO < np.quantile(ranges, 0.75))


def _without_labels(source: Source, columns: list[Column]) -> list[Column]:
    """Labels stand at either end, and stand out by being whole among fractions."""
    if source.dim == len(columns) or len(columns) == 1:
        return columns
    if all(column.is_whole for column in columns):
        inner = columns
        if columns[0].counts_rows or _stands_out(columns[0], columns):
            inner = columns[1:]
        elif _stands_out(columns[-1], columns):
            inner = columns[:-1]
    else:
        values = columns[0].values
        is_long = values is not None and len(values) >= ROWS_TO_TRUST_WHOLENESS
        if columns[0].counts_rows and (columns[0].integers or is_long):
            columns = columns[1:]
        data = [i for i, column in enumerate(columns) if not column.may_be_labels]
        inner = columns[data[0] : data[-1] + 1]
    if len(inner) == len(columns) or source.dim == len(columns):
        return columns
    if source.dim == len(inner):
        return inner
    doubtful = columns[0] if columns[0] is not inner[0] else columns[-1]
    raise FormatError(
        f"column {doubtful.title} holds whole numbers, which may be labels or data; leave it out "
        f"with {source.option('select', _range_name(inner))}, or keep it with "
        f"{source.option('select', _range_name(columns))}"
    )


def _families(numbers: list[Column]) -> dict[str, list[Column]]:
    """Columns with names such as dim0, dim1 and so on, by what stands before the number."""
    found: dict[str, list[Column]] = {}
    for column in numbers:
        if match := NUMBERED_NAME.fullmatch(column.name or ""):
            found.setdefault(match[1], []).append(column)
    return {prefix: family for prefix, family in found.items() if len(family) > 1}


def _refuse_uncertain(source: Source, chosen: list[Column], unread: list[Column]) -> None:
    title = _range_name(chosen) if len(chosen) > 1 else chosen[0].title
    families = _families(chosen)
    for column in unread:
        match = NUMBERED_NAME.fullmatch(column.name or "")
        if match and match[1] in families:
            raise FormatError(f'its column "{column.name}" holds no numbers, unlike {title}')
    is_list = chosen[0].values is None
    doubts = {column.title: column.doubt or Doubt.NONE for column in unread}
    refuse_doubt(source, doubts, title, chosen[0].integers if is_list else not families)
    if unread and len(chosen) == 1 and not is_list and source.select != title and source.dim != 1:
        raise FormatError(
            f'it has no vectors in "{unread[-1].title}", and one number a row in "{title}"; '
            f"if that is the vector, take it with {source.option('select', title)}"
        )


def choose_columns(source: Source, columns: list[Column]) -> list[Column]:
    """One column of lists, or the columns of numbers that make a vector."""
    unread = [column for column in columns if column.doubt is not None]
    columns = [column for column in columns if column.doubt is None]
    numbers = [column for column in columns if column.values is not None]
    if selected := _named_range(source.select, numbers):
        return selected
    numbers = [c for c in numbers if c.name is None or not LABEL_NAME.fullmatch(c.name)]
    numbers = [column for column in numbers if column.name not in source.beside.columns]
    groups = [[column] for column in columns if column.values is None]
    families = _families(numbers)
    if groups:
        # Beside a list, a few numbered columns describe the row.
        groups += [family for family in families.values() if len(family) > 4]
    elif families:
        groups = list(families.values())
        fractions = [column for column in numbers if not column.is_whole]
        if len(groups) == 1 and len(fractions) > 1.25 * len(groups[0]):
            groups.append(fractions)
    elif numbers:
        groups = [numbers]
    if not groups:
        refuse_doubt(source, {c.title: c.doubt or Doubt.NONE for c in unread}, None, True)
    chosen = source.choose({(_range_name(g) if len(g) > 1 else g[0].title): g for g in groups})
    _refuse_uncertain(source, chosen, unread)
    is_named_as_data = any(prefix and chosen is family for prefix, family in families.items())
    if is_named_as_data:
        return sorted(chosen, key=lambda column: int(re.sub(r"\D", "", column.title)))
    return _without_labels(source, chosen)
