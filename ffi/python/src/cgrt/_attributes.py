"""The types of attributes, and how a caller's numbers become theirs with no rounding."""

import array
import math
import numbers
from collections.abc import Iterable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from . import _arrays
from ._arrays import INT64, Array, Wholes
from ._native import lib
from .errors import ArgumentError, ArgumentTypeError, wrong_type

FLOAT64 = np.dtype(np.float64)
#: Python compares any two of these exactly.
Exact = int | float | Fraction | Decimal
_WANTED = "real numbers"


def exact(name: str, value: Any) -> Exact:
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    if isinstance(value, np.longdouble):
        value = Fraction(*value.as_integer_ratio()) if np.isfinite(value) else float(value)
    if not isinstance(value, Exact):
        if not isinstance(value, numbers.Integral):
            raise wrong_type(name, value, _WANTED)
        value = int(value)
    if value.is_nan() if isinstance(value, Decimal) else value != value:
        raise ArgumentError(f"{name} is missing, or is a NaN")
    return value  # type: ignore[no-any-return]


def _nearest_double(number: Exact) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _require_real(name: str, host: Array) -> None:
    if host.dtype.kind not in "iubf":
        raise ArgumentTypeError(f"{name} holds {host.dtype}; use {_WANTED}")


class Doubles:
    """The rules for a float64 attribute."""

    dtype, wanted, collection = FLOAT64, _WANTED, Iterable
    least, most = -math.inf, math.inf

    def from_array(self, name: str, host: Array) -> Array:
        _require_real(name, host)
        with np.errstate(all="ignore"):
            wide = host.astype(FLOAT64, order="C")
        if (is_missing := np.isnan(wide)).any():
            raise ArgumentError(f"{_arrays.missing(name, is_missing)}, or is a NaN")
        is_doubtful = wide != host if host.dtype.kind == "f" else np.abs(wide) >= 2.0**53
        for number in host[is_doubtful]:
            self.from_object(name, number)
        return wide

    def from_plain_list(self, name: str, items: Sequence[Any]) -> Array | None:
        if not {float, int, bool}.issuperset(map(type, items)):
            return None
        try:
            packed = array.array("d", items)
        except OverflowError:
            return None
        return np.frombuffer(packed, FLOAT64) if packed.tolist() == list(items) else None

    def from_object(self, name: str, value: Any) -> Array:
        number = exact(name, value)
        if (nearest := _nearest_double(number)) != number:
            raise ArgumentError(f"{name} holds a number that float64 would round to {nearest!r}")
        return np.array(nearest)


class Bounds:
    """The rules for what an attribute is compared with, which may be any real number.

    If its type does not hold them all, the array is one of objects.
    """

    wanted, collection = _WANTED, Iterable

    def __init__(self, stored: Wholes | Doubles) -> None:
        self._stored, self.dtype = stored, stored.dtype

    def from_array(self, name: str, host: Array) -> Array:
        try:
            return self._stored.from_array(name, host)
        except ArgumentError:
            _require_real(name, host)
            return host.astype(object)

    def from_plain_list(self, name: str, items: Sequence[Any]) -> Array | None:
        try:
            return self._stored.from_plain_list(name, items)
        except ArgumentError:
            return np.array(items, object)

    def from_object(self, name: str, value: Any) -> Array:
        return np.array(exact(name, value), object)


class AttributeType:
    def __init__(self, code: int, stored: Wholes | Doubles) -> None:
        self.code, self.stored, self.bounds = code, stored, Bounds(stored)
        self.dtype: np.dtype[Any] = stored.dtype
        self.is_whole = isinstance(stored, Wholes)
        self.least, self.most = stored.least, stored.most

    def nearest(self, number: Exact, upwards: bool) -> int | float | None:
        """The closest value of this type on one side of the number, or on it. There may be none."""
        if number < self.least:
            return self.least if upwards else None
        if number > self.most:
            return None if upwards else self.most
        if self.is_whole:
            return math.ceil(number) if upwards else math.floor(number)
        double = _nearest_double(number)
        if double < number if upwards else double > number:
            return math.nextafter(double, math.inf if upwards else -math.inf)
        return double


TYPES = {
    "uint64": AttributeType(lib.CGRT_ATTRIBUTE_UINT64, Wholes(takes_booleans=True)),
    "int64": AttributeType(lib.CGRT_ATTRIBUTE_INT64, Wholes(INT64, takes_booleans=True)),
    "float64": AttributeType(lib.CGRT_ATTRIBUTE_FLOAT64, Doubles()),
}
