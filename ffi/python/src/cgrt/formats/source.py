"""What the readers of all formats share."""

import importlib
import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import FormatError, UnsupportedError

#: What a reader yields: matrices of any real type, in the order of the file's rows.
Blocks = Iterator[NDArray[Any]]
BLOCK_VALUES = 1 << 20
LONGEST_ROW = 1 << 20
#: How many values are looked at to tell what a line, a list or a table holds.
SAMPLE_VALUES = 50_000
MOST_LISTED = 20


@dataclass
class Source:
    """A file to read, what the caller said about it, and what it holds beside its vectors."""

    path: str
    select: str | None
    dim: int | None
    #: How the caller writes an option, for messages.
    option_style: str = "{}={}"
    #: `select` was given once for several files, so a file with nothing to choose ignores it.
    shared: bool = False
    #: The columns that the caller wants, by name, to be filled. They are no part of the vectors.
    columns: dict[str, list[Any]] = field(default_factory=dict)
    #: The file's own, once its last row is read.
    ids: Any = None
    metric: str = ""

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path)[1].lower()

    def option(self, name: str, value: object) -> str:
        quoted = shlex.quote(str(value)) if self.option_style.startswith("-") else repr(value)
        return self.option_style.format(name, quoted)

    def require_columns(self, names: list[str]) -> None:
        """Checks that each column that the caller wants is one of a table's."""
        for name in self.columns:
            if names.count(name) != 1:
                listed = some_of([f'"{each}"' for each in names]) or "not named"
                raise FormatError(f'"{name}" is neither a file nor one of its columns: {listed}')

    def refuse_select(self) -> None:
        if self.select is not None and not self.shared:
            option = self.option("select", self.select)
            raise FormatError(f"its vectors have no name; leave out {option}")


def some_of(names: list[str]) -> str:
    rest = len(names) - MOST_LISTED
    return ", ".join(names[:MOST_LISTED]) + (f", and {rest} more" if rest > 0 else "")


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as problem:
        message = f"its format needs {module} ({problem}); pip install 'cgrt[formats]'"
        raise UnsupportedError(message) from None


def check_width(width: int) -> None:
    if not 1 <= width <= LONGEST_ROW:
        raise FormatError(f"its rows have {width} values, but a vector has 1 to {LONGEST_ROW}")


def spans(shape: tuple[int, ...]) -> Iterator[slice]:
    """Slices of the first axis that each give a block. A flat array is one row."""
    if len(shape) not in (1, 2):
        raise FormatError(f"its array has {len(shape)} dimensions; a vector has 1, and a matrix 2")
    check_width(shape[-1])
    step = max(1, shape[0] if len(shape) == 1 else BLOCK_VALUES // shape[1])
    for first in range(0, max(1, shape[0]), step):
        yield slice(first, min(first + step, shape[0]))


def as_float32(values: NDArray[Any], are_integers: bool) -> NDArray[np.float32]:
    try:
        with np.errstate(over="raise"):
            narrow = np.ascontiguousarray(values, np.float32)
    except FloatingPointError:
        raise FormatError("a value is too large for float32; scale the data down") from None
    with np.errstate(invalid="ignore"):
        if are_integers and (rounded := values[narrow.astype(values.dtype) != values]).size:
            raise FormatError(f"it holds the integer {int(rounded[0])}, which float32 would round")
    return narrow
