"""Checks of plain arguments, before they reach C."""

import numbers
import operator
import os
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypeVar

import numpy as np

from . import _arrays
from .errors import ArgumentError, wrong_type

T = TypeVar("T")
FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _scalar(name: str, value: Any, wanted: str) -> Any:
    """Python's own value for any library's scalar."""
    if hasattr(value, "__array__") and not isinstance(value, str) or hasattr(value, "as_py"):
        value = _arrays.opened(name, value, _arrays.VECTORS)
    if isinstance(value, np.ndarray):
        if value.ndim or value.dtype.kind in "mM":
            raise wrong_type(name, value, wanted)
        return value.item()
    return value


def whole(name: str, value: Any, least: int = 0, most: int = _arrays.LARGEST_UINT64) -> int:
    number = value if type(value) is int else _scalar(name, value, "a whole number")
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise wrong_type(name, value, "a whole number")
    number = operator.index(number)
    if not least <= number <= most:
        shown = number if abs(number) < 2**128 else "huge"
        raise ArgumentError(f"{name} is {shown}; use {least} to {most}")
    return number


def real(name: str, value: Any) -> float:
    if type(value) is not float and type(value) is not int:
        value = _scalar(name, value, "a number")
        if not isinstance(value, numbers.Real | Decimal):
            raise wrong_type(name, value, "a number")
    try:
        return float(value)
    except (OverflowError, ValueError) as problem:
        raise ArgumentError(f"{name} is not a usable number: {problem}") from None


def flag(name: str, value: Any) -> bool:
    """Anything is true or false in Python, even "no", or a second id in `remove(5, 6)`."""
    if type(value) is not bool:
        value = _scalar(name, value, "True or False")
        if not isinstance(value, int) or value not in (0, 1):
            raise wrong_type(name, value, "True or False")
    return bool(value)


def choice(name: str, value: object, table: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value not in table:
        raise ArgumentError(f"{name} is {value!r}; use {', '.join(map(repr, table))}")
    return table[value]


def mapping(name: str, value: object) -> Mapping[Any, Any]:
    if type(value) is not dict and not isinstance(value, Mapping):
        raise wrong_type(name, value, "a dict by name")
    return value


def sequence(name: str, value: Any) -> list[Any]:
    if isinstance(value, (list, tuple)) or not isinstance(value, str | bytes | Mapping):
        try:
            return list(value)
        except TypeError:
            pass
    raise wrong_type(name, value, "a list")


def c_text(name: str, value: object) -> bytes:
    if not isinstance(value, str):
        raise wrong_type(name, value, "a str")
    if "\0" in value or value.encode(errors="replace").decode() != value:
        raise ArgumentError(f"{name} {value!r} holds a NUL or a lone surrogate")
    return value.encode()


def c_path(path: FilePath) -> bytes:
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError):
        raise wrong_type("path", path, "a file's name") from None
    if b"\0" in encoded:
        raise ArgumentError(f"path {path!r} holds a NUL")
    return encoded
