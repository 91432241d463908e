"""What one cell of a table, or one value in JSON, holds."""

import math
import re
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError
from .source import BLOCK_VALUES, SAMPLE_VALUES, Blocks, as_float32, check_width

NUMBER = r"[-+]?((\d+(\.\d*|,\d+)?|[.,]\d+)(e[-+]?\d+)?|nan|inf(inity)?)"
is_number = re.compile(rf"\s*{NUMBER}\s*", re.I | re.A).fullmatch
is_integer = re.compile(r"\s*[-+]?\d+\s*").fullmatch
#: A name never chooses a column. It only stops another from being taken in its place.
names_vectors = re.compile(r"(?i)(\b|_)(emb|embed|vec)s?$|(embedding|vector)s?$").search
#: How NumPy 2 prints each number of a list.
NUMPY_SCALAR = re.compile(r"np\.(?:float|u?int)\d+\(([^()]*)\)")
#: Numbers in brackets, other than a pair such as (48.1, 11.6), a run of fractions, or a negative
#: number as typesetters and accountants write it.
ENCODED = re.compile(
    r"""(?!\([^,]+,[^,]+\)$)[\w.]{0,20}[\[({][\[({\s"']*[-+]?\d+[.:]|([-+]?\d+\.\d+[ ,;]+){2}"""
    r"|\u2212\d|\d+[.,]\d+-$",
    re.A,
)
#: More base64 or hexadecimal than a hash has.
PACKED = re.compile(r"[\w+/=\\-]{129}", re.A)
#: In a format that has lists of its own, other texts, such as "[1]" or "48.1,11.6", are only text.
LIST_START = re.compile(r"[\[{]\s*[^,\s]+[,\s]")
SHORT_WORD = re.compile(r"[A-Za-z][\w -]{0,9}")
BRACKETS = "[]", "{}", "()"
SAMPLE_TEXTS = 10


class Kind(IntEnum):
    """In rising order of its claim to be the vectors."""

    OTHER = 0
    #: These cannot be read, but look like vectors or are named like them.
    ENCODED = 1
    NAMED = 2
    #: Lists of numbers in a text.
    INTEGERS_AS_TEXT = 3
    FRACTIONS_AS_TEXT = 4
    #: Numbers, or lists of them.
    INTEGERS = 5
    FRACTIONS = 6


class Content(NamedTuple):
    kind: Kind
    #: Of its numbers, if it has lists of them. The first sizes may be unknown, and left out.
    shape: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])


def list_items(cell: str) -> list[str]:
    """The texts of a cell such as "[1, 2]", "1 2" or "0,5;1,5"."""
    inner = cell[1:-1].strip() if cell[:1] + cell[-1:] in BRACKETS else cell
    separator = ";" if ";" in inner else "," if re.match(r"\S+(\s*,\s|$)", inner) else None
    return NUMPY_SCALAR.sub(r"\1", inner).rstrip(",").split(separator)


def list_length(cell: str, needs_brackets: bool) -> int:
    """0 unless it is a list of numbers."""
    bracketed = cell[:1] + cell[-1:] in BRACKETS
    if not bracketed and (needs_brackets or is_number(cell)):
        return 0
    items = list_items(cell)[:SAMPLE_VALUES]
    # NumPy prints a long array with "..." in it. That is refused later, by its line.
    numeric = all(is_number(item) or (bracketed and item.strip() == "...") for item in items)
    # A spreadsheet may write a negative number as (0.5).
    return len(items) if numeric and (len(items) > 1 or (bracketed and cell[0] != "(")) else 0


def content_of(name: str, texts: list[str], is_plain_text: bool = False) -> Content:
    """A few bad cells do not hide a column of lists: they are refused by their rows."""
    lists = [t for t in texts if (is_plain_text or LIST_START.match(t)) and list_length(t, False)]
    if lists and 2 * len(lists) >= len(texts):
        kind = Kind.FRACTIONS_AS_TEXT if "." in "".join(lists) else Kind.INTEGERS_AS_TEXT
        return Content(kind, (len(list_items(lists[0])),))
    # A short word, such as a model's name, is no vector.
    if names_vectors(name) and not (texts and all(map(SHORT_WORD.fullmatch, texts))):
        return Content(Kind.NAMED)
    # Packed vectors have one length, unlike pictures.
    lengths = [len(text) for text in texts if PACKED.match(text)]
    is_packed = 2 * len(set(lengths)) <= len(lengths) + 1 and lengths
    return Content(Kind.ENCODED if is_packed or any(map(ENCODED.match, texts)) else Kind.OTHER)


def _numbers(place: str, cell: Any) -> list[float]:
    items = list_items(cell) if isinstance(cell, str) else cell
    if not items or not isinstance(items, list):
        raise FormatError(f"{place} has no vector")
    check_width(len(items))
    try:
        values = list(map(float, items))
    except (TypeError, OverflowError):
        raise FormatError(f"{place} is not a list of numbers that float32 can hold") from None
    except ValueError:
        bad = next(text for text in map(str, items) if "," in text or not is_number(text))
        raise FormatError(f'{place}: "{bad.strip()[:40]}" is not a number') from None
    if not math.hypot(*values) <= 1 << 24:
        for text, value in zip(map(str, items), values, strict=True):
            if math.isinf(value) and "inf" not in text.lower():
                raise FormatError(f"{place}: {text.strip()[:40]} is too large for float32")
        as_float32(np.array(values), all(map(is_integer, map(str, items))))
    return values


def stacked(rows: Iterable[tuple[str, Any]]) -> Blocks:
    """Takes each row as a list or as its text, after the words that name its place in the file."""
    block: list[float] = []
    width = 0
    for place, cell in rows:
        values = _numbers(place, cell)
        width = width or len(values)
        if len(values) != width:
            raise FormatError(f"{place} has {len(values)} values, but the first row has {width}")
        block += values
        # A Python float takes the room of eight float32 values.
        if 8 * len(block) >= BLOCK_VALUES:
            yield np.array(block, float).reshape(-1, width)
            block.clear()
    if block:
        yield np.array(block, float).reshape(-1, width)
