"""Which columns or arrays hold the vectors, and which hold labels or row numbers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from ..errors import FormatError
from .cells import Content, Kind, names_vectors
from .source import Source, some_of

LABEL_NAME = re.compile(
    r"|unnamed: \d+|__index_level_\d+__|#|(.*[_ ])?(id|idx|index|key|label|class|target|row)", re.I
)
NUMBERED_NAME = re.compile(r"(\D*)(\d{1,9})\W?")
WHOLE = Kind.INTEGERS, Kind.INTEGERS_AS_TEXT
SAMPLE_ROWS = 200
#: Fewer rows than these may count up, or be whole, by chance.
ROWS_TO_TRUST_COUNTING = 3
ROWS_TO_TRUST_WHOLENESS = 8
ROWS_TO_TRUST_RANGE = 50
#: Among whole numbers, a column of classes has a range this many times smaller than the data's.
CLASS_RANGE_RATIO = 10


class Column:
    """As the first rows show it. Only a column of single numbers has `values`."""

    def __init__(
        self, place: int, name: str | None, content: Content, values: Sequence[float] = ()
    ) -> None:
        self.place, self.name = place, name
        self.kind, self.shape = content
        self.title = name or str(place + 1)
        self.is_label = name is not None and LABEL_NAME.fullmatch(name) is not None
        #: Of the name dim7, these are "dim" and 7.
        numbered = NUMBERED_NAME.fullmatch(name or "")
        self.family: str | None = numbered[1] if numbered else None
        self.number = int(numbered[2]) if numbered else 0
        self.values = values
        self.is_whole = self.kind is Kind.INTEGERS or all(value.is_integer() for value in values)
        self.is_long = len(values) >= ROWS_TO_TRUST_WHOLENESS
        may_count = len(values) >= ROWS_TO_TRUST_COUNTING and values[0] in (0, 1)
        self.counts_rows = may_count and all(b - a == 1 for a, b in pairwise(values))

    @property
    def may_be_labels(self) -> bool:
        varies = self.is_long and self.is_whole and len(set(self.values)) > 1
        return self.kind is Kind.INTEGERS or self.counts_rows or varies


def _rival_lists(source: Source, kinds: Mapping[str, Kind]) -> list[str]:
    """A text such as "[3, 12]" is no rival to lists that are plainly vectors."""
    weakest = Kind.FRACTIONS_AS_TEXT if Kind.FRACTIONS in kinds.values() else Kind.INTEGERS_AS_TEXT
    if any(kind >= Kind.INTEGERS and names_vectors(name) for name, kind in kinds.items()):
        weakest = Kind.INTEGERS
    lists = [name for name in kinds if kinds[name] > Kind.NAMED and name not in source.columns]
    return [n for n in lists if kinds[n] >= weakest or names_vectors(n) or n == source.select]


def _refuse_unread(source: Source, kinds: Mapping[str, Kind], chosen: str, is_weak: bool) -> None:
    """Numbers are not the vectors merely because those cannot be read. Weak ones may be counts."""
    if chosen == source.select or names_vectors(chosen):
        return
    for name, kind in kinds.items():
        if kind is Kind.NAMED or (kind is Kind.ENCODED and is_weak):
            other = f", or take other numbers with {source.option('select', chosen)}"
            raise FormatError(
                f'"{name}" may hold its vectors, but not as numbers that can be read; '
                f"save them as lists such as [0.5, 0.25]{other if chosen else ''}"
            )


def _choose(source: Source, sizes: Mapping[str, str], kinds: Mapping[str, Kind]) -> str:
    """The candidate that `select` names, or else the only one. Each has its size, or ""."""
    if not sizes:
        _refuse_unread(source, kinds, "", True)
        raise FormatError("it holds no array or column of vectors")
    first = next(iter(sizes))
    if source.select in sizes or (len(sizes) == 1 and (source.select is None or source.shared)):
        return str(source.select) if source.select in sizes else first
    listed = some_of(
        [f'"{name}" ({size})' if size else f'"{name}"' for name, size in sizes.items()]
    )
    problem = "several sets of vectors" if source.select is None else f'no "{source.select}"'
    example = source.option("select", first)
    raise FormatError(f"it holds {problem}; choose from {listed}, as in {example}")


def choose_array(source: Source, contents: Mapping[str, Content]) -> str:
    """A flat array beside a matrix is its labels or weights, so it is taken by name only."""
    kinds = {name: content.kind for name, content in contents.items()}
    names = _rival_lists(source, kinds)
    matrices = [name for name in names if len(contents[name].shape) > 1]
    if matrices and source.select not in names:
        named = [] if any(map(names_vectors, matrices)) else filter(names_vectors, names)
        names = [*matrices, *named]
    chosen = _choose(source, {n: " x ".join(map(str, contents[n].shape)) for n in names}, kinds)
    _refuse_unread(source, kinds, chosen, kinds[chosen] in WHOLE)
    return chosen


def _title(columns: list[Column]) -> str:
    return columns[0].title + (f":{columns[-1].title}" if len(columns) > 1 else "")


def _stands_out(column: Column, columns: list[Column]) -> bool:
    """In a table of whole numbers: whether it rises as ids do, or is small as classes are."""
    usual_range = np.quantile([max(each.values) - min(each.values) for each in columns], 0.75)
    is_small = 0 < np.ptp(column.values) * CLASS_RANGE_RATIO < usual_range
    rises = column.is_long and np.all(np.diff(column.values) > 0)
    return bool(rises or (is_small and len(column.values) >= ROWS_TO_TRUST_RANGE))


def _without_labels(source: Source, columns: list[Column]) -> list[Column]:
    """Labels stand at either end, and stand out by being whole among fractions."""
    first, inner = columns[0], columns
    if len(columns) in (1, source.dim):
        return columns
    if not all(column.is_whole for column in columns):
        if first.counts_rows and (first.kind is Kind.INTEGERS or first.is_long):
            columns = columns[1:]
        data = [i for i, column in enumerate(columns) if not column.may_be_labels]
        inner = columns[data[0] : data[-1] + 1]
    elif first.counts_rows or _stands_out(first, columns):
        inner = columns[1:]
    elif _stands_out(columns[-1], columns):
        inner = columns[:-1]
    if len(columns) in (len(inner), source.dim):
        return columns
    if source.dim == len(inner):
        return inner
    doubtful = columns[0] if columns[0] is not inner[0] else columns[-1]
    raise FormatError(
        f"column {doubtful.title} holds whole numbers, which may be labels or data; leave it out "
        f"with {source.option('select', _title(inner))}, or keep it with "
        f"{source.option('select', _title(columns))}"
    )


def _groups(lists: list[Column], numbers: list[Column]) -> list[list[Column]]:
    """The sets of columns that may each make a vector."""
    members = defaultdict(list)
    for column in numbers:
        members[column.family].append(column)
    # Beside a list, a few numbered columns describe the row.
    fewest = 5 if lists else 2
    families = [each for name, each in members.items() if name is not None and len(each) >= fewest]
    groups = [[column] for column in lists] + families
    fractions = [column for column in numbers if not column.is_whole]
    # Other fractions are a rival if they clearly outnumber the values of the only candidate.
    is_alone = len(groups) == 1 and not names_vectors(groups[0][0].title)
    if is_alone and len(fractions) > 1.25 * max([len(groups[0]), *groups[0][0].shape]):
        groups.append(fractions)
    return groups or ([numbers] if numbers else [])


def choose_columns(source: Source, columns: list[Column]) -> list[Column]:
    """One column of lists, or the columns of numbers that make a vector."""
    numbers = [column for column in columns if column.values]
    places = {str(c.place + 1): c.place for c in numbers} | {c.title: c.place for c in numbers}
    first, _, last = (source.select or "").partition(":")
    if {first, last} <= places.keys() and places[first] <= places[last]:
        return [column for column in numbers if places[first] <= column.place <= places[last]]

    others = [column for column in columns if not column.values]
    kinds = {column.title: column.kind for column in others}
    lists = _rival_lists(source, kinds)
    numbers = [c for c in numbers if not c.is_label and c.name not in source.columns]
    groups = _groups([column for column in others if column.title in lists], numbers)
    titles = [_title(group) for group in groups]
    title = _choose(source, dict.fromkeys(titles, ""), kinds)
    chosen = groups[titles.index(title)]
    if titles.count(title) > 1:
        raise FormatError(f'it has "{title}" twice')
    if title in lists:
        _refuse_unread(source, kinds, title, chosen[0].kind in WHOLE)
        return chosen

    family = chosen[0].family
    is_family = family is not None and len(chosen) > 1 and all(c.family == family for c in chosen)
    _refuse_unread(source, kinds, title, not is_family)
    if is_family and (strays := [column for column in others if column.family == family]):
        raise FormatError(f'its column "{strays[0].name}" holds no numbers, unlike {title}')
    if others and len(chosen) == 1 and source.select != title and source.dim != 1:
        raise FormatError(
            f'it has no vectors in "{others[-1].title}", and one number a row in "{title}"; '
            f"if that is the vector, take it with {source.option('select', title)}"
        )
    if is_family and family:
        return sorted(chosen, key=lambda column: column.number)
    return _without_labels(source, chosen)
