"""What the readers of all formats share."""

import importlib
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError, UnsupportedError

T = TypeVar("T")
#: What a reader yields: matrices of any real type, in the order of the file's rows.
Blocks = Iterator[NDArray[Any]]
BLOCK_VALUES = 1 << 20
MOST_LISTED = 20
LONGEST_ROW = 1 << 20
VECTOR_NAME = re.compile(r"(.*[_ .])?(emb|embed|vec)s?|.*(embedding|vector)s?", re.I)


def names_vectors(name: str) -> bool:
    """A name never chooses a column. It only stops another from being taken in its place."""
    return VECTOR_NAME.fullmatch(name[-80:]) is not None


@dataclass
class Beside:
    """What a file holds beside its vectors. It is complete once the last row is read."""

    #: The columns that the caller wants, by name. They are never part of the vectors.
    columns: dict[str, list[Any]] = field(default_factory=dict)
    #: The rows' ids, in a format that has a place for them.
    ids: Any = None
    metric: str = ""


@dataclass(frozen=True)
class Source:
    """A file to read, and what the caller said about it."""

    path: str
    select: str | None
    dim: int | None
    #: How the caller writes an option, for messages.
    option_style: str = "{}={}"
    #: `select` was given once for several files, so a file with nothing to choose ignores it.
    shared: bool = False
    beside: Beside = field(default_factory=Beside)

    def option(self, name: str, value: object) -> str:
        is_command = self.option_style.startswith("-")
        return self.option_style.format(
            name, shlex.quote(str(value)) if is_command else repr(value)
        )

    def choose(self, candidates: Mapping[str, T], sizes: Mapping[str, str] | None = None) -> T:
        """The candidate that `select` names, or else the only one."""
        if self.select in candidates:
            return candidates[str(self.select)]
        if not candidates:
            raise FormatError("it holds no array or column of vectors")
        if len(candidates) == 1 and (self.select is None or self.shared):
            return next(iter(candidates.values()))
        names = list(candidates)
        listed = [f'"{name}"' + (f" ({sizes[name]})" if sizes else "") for name in names]
        if len(listed) > MOST_LISTED:
            listed[MOST_LISTED:] = [f"and {len(listed) - MOST_LISTED} more"]
        problem = "several sets of vectors" if self.select is None else f'no "{self.select}"'
        raise FormatError(
            f"it holds {problem}; choose from {', '.join(listed)}, "
            f"as in {self.option('select', names[0])}"
        )

    def choose_array(self, shapes: Mapping[str, tuple[int, ...]]) -> str:
        """A flat array beside a matrix is its labels or weights, so it is taken by name only."""
        sizes = {name: " x ".join(map(str, shape)) or "1" for name, shape in shapes.items()}
        if self.select in shapes:
            return str(self.select)
        matrices = {name: name for name, shape in shapes.items() if len(shape) >= 2}
        if matrices and not any(map(names_vectors, matrices)):
            matrices |= {name: name for name in filter(names_vectors, shapes)}
        return self.choose(matrices or {n: n for n, shape in shapes.items() if shape}, sizes)

    def places_of_columns(self, names: list[str]) -> dict[str, int]:
        """Where the columns that the caller wants stand among a table's."""
        for name in self.beside.columns:
            if names.count(name) != 1:
                listed = ", ".join(f'"{each}"' for each in names[:MOST_LISTED]) or "not named"
                raise FormatError(
                    f'"{name}" is neither a file nor one of its columns, which are {listed}'
                )
        return {name: names.index(name) for name in self.beside.columns}

    def refuse_select(self) -> None:
        if self.select is not None and not self.shared:
            raise FormatError(
                f"its vectors have no name; leave out {self.option('select', self.select)}"
            )


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        raise UnsupportedError(
            f"its format needs {module} ({problem}); pip install 'cgrt[formats]'"
        ) from None


def check_width(width: int) -> None:
    if not 1 <= width <= LONGEST_ROW:
        raise FormatError(f"its rows have {width} values, but a vector has 1 to {LONGEST_ROW}")


def spans(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices of the first axis that each give a block. A flat array is one row."""
    if len(shape) not in (1, 2):
        raise FormatError(
            f"its array has {len(shape)} dimensions; a vector has 1, and a matrix of vectors 2"
        )
    check_width(shape[-1])
    step = max(1, shape[0] if len(shape) == 1 else BLOCK_VALUES // shape[1])
    for first in range(0, max(1, shape[0]), step):
        yield slice(first, min(first + step, shape[0]))


def stacked(rows: Iterable[tuple[str, Any]]) -> Blocks:
    """Gathers rows, each with the words that name its place in the file, into blocks."""
    block: list[NDArray[Any]] = []
    width = None
    for place, values in rows:
        row = np.asarray(values)
        if row.ndim != 1 or row.dtype.kind not in "fiu":
            raise FormatError(f"{place} is not a list of numbers")
        if not len(row):
            raise FormatError(f"{place} has no vector")
        width = len(row) if width is None else width
        if len(row) != width:
            raise FormatError(f"{place} has {len(row)} values, but the first row has {width}")
        block.append(row)
        if len(block) * (width + 16) >= BLOCK_VALUES:
            yield np.stack(block)
            block.clear()
    if block:
        yield np.stack(block)
