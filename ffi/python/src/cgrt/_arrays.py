"""The one place where a caller's values become NumPy arrays that C can read.

An argument is understood whole or refused. Every check looks at what the conversion gave, so it
holds whichever library made the argument.
"""

import array
import numbers
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import accumulate, chain
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ._frameworks import framework_of
from .errors import ArgumentError, ArgumentTypeError, wrong_type

LARGEST_UINT64 = 2**64 - 1
FLOAT32, INT64, UINT64 = np.dtype(np.float32), np.dtype(np.int64), np.dtype(np.uint64)
DEEPEST = 8
#: NumPy lets go of the GIL to convert an array, and among many threads is slow to get it back.
#: So arrays of up to this many integers are converted without it.
_SHORT_ARRAY = 1 << 15
#: A search with a longer list shares no scan, so the GIL matters little to it.
_SHARED_LIST = 4096
#: For more, it pays to have NumPy count their offsets, though it lets go of the GIL.
_FEW_LISTS = 32
_INTEGERS = {int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])}
#: NumPy loses nothing when it makes one array of a list of these.
_PLAIN = {float, list, tuple, np.ndarray, np.float16, np.float32, np.float64, *_INTEGERS}
Array = NDArray[Any]


def missing(name: str, is_missing: Array) -> ArgumentError:
    place = "".join(f"[{i}]" for i in np.unravel_index(is_missing.argmax(), is_missing.shape))
    return ArgumentError(f"{name}{place} is missing")


class Rules(Protocol):
    """How one kind of argument is converted."""

    dtype: np.dtype[Any]
    wanted: str
    #: What else is taken as a list.
    collection: Any

    def from_array(self, name: str, host: Array) -> Array: ...

    def from_plain_list(self, name: str, items: Sequence[Any]) -> Array | None:
        """None if the items must be looked at one by one."""

    def from_object(self, name: str, value: Any) -> Array: ...


class Floats:
    """The rules for vectors."""

    dtype, wanted, collection = FLOAT32, "real numbers", Sequence

    def from_array(self, name: str, host: Array) -> Array:
        if host.dtype == FLOAT32:
            return host
        if host.dtype.kind != "f" and not np.can_cast(host.dtype, np.float64):
            raise ArgumentTypeError(f"{name} holds {host.dtype}; use {self.wanted}")
        problems: list[str] = []
        with np.errstate(over="call", under="call", call=lambda kind, _: problems.append(kind)):
            narrow = host.astype(FLOAT32, order="C")
        if "overflow" in problems:
            raise ArgumentError(f"{name} holds a value too large for float32")
        if problems and host.ndim:
            # Beside a larger value, a tiny one is only rounded. A tiny vector loses its direction.
            largest = np.abs(host).max(-1)
            if ((largest > 0) & (largest < np.finfo(FLOAT32).tiny)).any():
                raise ArgumentError(f"{name} holds a vector too small for float32")
        return narrow

    def from_plain_list(self, name: str, items: Sequence[Any]) -> Array | None:
        if not _PLAIN.issuperset(map(type, items)):
            return None
        try:
            host = np.asarray(items)
        except (ValueError, TypeError, RuntimeError):
            return None
        return None if host.dtype == object else self.from_array(name, host)

    def from_object(self, name: str, value: Any) -> Array:
        if not isinstance(value, numbers.Real | Decimal):
            raise wrong_type(name, value, self.wanted)
        try:
            number = float(value)
        except (OverflowError, ValueError) as problem:
            raise ArgumentError(f"{name} is not a usable number: {problem}") from None
        return self.from_array(name, np.array(number))


class Wholes:
    """The rules for ids and integer attributes, which never pass through a float."""

    wanted, collection = "whole numbers", Iterable

    def __init__(
        self,
        dtype: np.dtype[Any] = UINT64,
        *,
        takes_booleans: bool = False,
        takes_padding: bool = False,
    ) -> None:
        self.dtype = dtype
        self.least, self.most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
        #: True and False stand for 1 and 0. As ids they would be a mask that is misread.
        self._takes_booleans = takes_booleans
        #: -1 stands for NO_ID, as it does in a signed copy of a search's results.
        self._takes_padding = takes_padding

    def _copy_of_short(self, name: str, host: Array) -> Array | None:
        if host.dtype.itemsize < 8 or not host.dtype.isnative:
            return self.from_plain_list(name, host.tolist()) if host.ndim == 1 else None
        copy = host.tobytes()
        # With no top bit set, signed and unsigned numbers are alike.
        is_same = host.dtype.kind == self.dtype.kind or copy[7::8].isascii()
        return np.ndarray(host.shape, self.dtype, copy) if is_same else None

    def from_array(self, name: str, host: Array) -> Array:
        """Always a copy, so that it is packed and no other thread can change it."""
        kind = host.dtype.kind
        if not host.size:
            return np.empty(host.shape, self.dtype)
        is_short = kind in "iu" and host.size <= (_SHORT_ARRAY if host.itemsize == 8 else 1024)
        if is_short and (copy := self._copy_of_short(name, host)) is not None:
            return copy
        if kind == "b" and not self._takes_booleans:
            hint = "ids, as in ids[mask]" if host.ndim else "a whole number"
            raise ArgumentTypeError(f"{name} holds True or False; use {hint}")
        if kind == "f" and (is_missing := np.isnan(host)).any():
            raise missing(name, is_missing)
        if kind not in "iub":
            raise ArgumentTypeError(f"{name} holds {host.dtype}; use {self.wanted}")
        if kind != self.dtype.kind:
            self._number(name, int(host.min() if kind == "i" else host.max()))
        return host.astype(self.dtype, order="C")

    def in_place(self, value: Any) -> Array | None:
        """An array's own memory, if C can read that as it is."""
        if type(value) is not np.ndarray or not value.flags.carray or not value.ndim:
            return None
        if value.dtype is self.dtype:
            return value
        if value.dtype is not INT64 or self.dtype is not UINT64:
            return None
        if value.size <= _SHARED_LIST:
            fits = value.tobytes()[7::8].isascii()
        else:
            fits = value.min() >= -self._takes_padding
        return value.view(UINT64) if fits else None

    def from_plain_list(self, name: str, items: Sequence[Any]) -> Array | None:
        if not _INTEGERS.issuperset(map(type, items)):
            return None
        try:
            # NumPy would make floats of a list that has ids both below and above 2^63.
            return np.frombuffer(array.array(self.dtype.char, items), self.dtype)
        except OverflowError:
            return np.array([self._number(name, each) for each in items], self.dtype)

    def _number(self, name: str, value: Any) -> int:
        try:
            number = operator.index(value)
        except TypeError:
            raise wrong_type(name, value, self.wanted) from None
        if number == -1 and self._takes_padding:
            return self.most
        if not self.least <= number <= self.most:
            shown = number if abs(number) < 2**128 else "a huge number"
            raise ArgumentError(f"{name} holds {shown}; use {self.least} to {self.most}")
        return number

    def from_object(self, name: str, value: Any) -> Array:
        return np.array(self._number(name, value), self.dtype)

    def from_range(self, name: str, run: range) -> Array:
        """A huge range fails at once, where a loop over it would first fill the memory."""
        first, _ = self._number(name, run[0]), self._number(name, run[-1])
        try:
            steps = np.arange(len(run), dtype=UINT64)
        except (OverflowError, ValueError):
            raise ArgumentError(f"{name} is too long for an array") from None
        step, start = np.uint64(run.step & LARGEST_UINT64), np.uint64(first & LARGEST_UINT64)
        return (steps * step + start).view(self.dtype)


VECTORS, IDS, PADDED_IDS = Floats(), Wholes(), Wholes(takes_padding=True)


def _library_array(name: str, value: Any) -> Array:
    try:
        if framework := framework_of(type(value)):
            value = framework.to_host(value)
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            value = np.from_dlpack(value)
        host = np.asarray(value)
    except (ValueError, TypeError, RuntimeError, BufferError) as problem:
        raise ArgumentError(f"{name} cannot be read as an array: {problem}") from None
    # Converting drops a masked array's mask.
    if isinstance(value, np.ndarray) and hasattr(value, "recordmask"):
        is_masked = np.asarray(value.recordmask)
        if is_masked.any():
            raise missing(name, is_masked)
    return host


def opened(name: str, value: Any, rules: Rules) -> Any:
    """One level of an argument: a list, an array of numbers, or a lone object."""
    if isinstance(value, list | tuple) or type(value) is np.ndarray and value.dtype != object:
        return value
    if hasattr(type(value), "as_py"):
        # One of Arrow's scalars, which may be a whole list.
        return opened(name, value.as_py(), rules)
    if isinstance(value, str | bytes | bytearray | Mapping):
        raise wrong_type(name, value, rules.wanted)
    if isinstance(value, range) and value and rules is not VECTORS:
        natural = Wholes(INT64) if min(value[0], value[-1]) < 0 else IDS
        return (rules if isinstance(rules, Wholes) else natural).from_range(name, value)
    is_array = isinstance(value, int | float | array.array | memoryview) or any(
        hasattr(value, way) for way in ("__array__", "__array_interface__", "__dlpack__")
    )
    if is_array:
        host = _library_array(name, value)
        # A table's column of lists is an array of objects.
        return host.tolist() if host.dtype == object and host.size else host
    return list(value) if isinstance(value, rules.collection) else value


def _parts(name: str, items: Sequence[Any], rules: Rules, depth: int) -> list[Array]:
    if depth == DEEPEST:
        raise ArgumentError(f"{name} is nested too deeply to be an array")
    for i, each in enumerate(items):
        if each is None or type(each).__name__ == "NAType":
            raise ArgumentError(f"{name}[{i}] is missing")
    return [read(f"{name}[{i}]", each, rules, depth=depth + 1) for i, each in enumerate(items)]


def _stacked(name: str, parts: list[Array], columns: int | None) -> Array:
    shapes = [part.shape for part in parts]
    if len(set(shapes)) == 1:
        return np.array(parts)
    usual = (columns,) if (columns,) in shapes else statistics.mode(shapes)
    odd = next(i for i, shape in enumerate(shapes) if shape != usual)
    raise ArgumentError(
        f"{name} cannot be read as an array: {name}[{odd}] has the shape {shapes[odd]}, "
        f"but {name}[{shapes.index(usual)}] has {usual}"
    )


def read(name: str, value: Any, rules: Rules, columns: int | None = None, depth: int = 0) -> Array:
    """An array of any shape. `columns` tells which of two unequal rows is the wrong one."""
    content = opened(name, value, rules)
    if isinstance(content, np.ndarray):
        is_empty = content.dtype == object and not content.size
        host = np.empty(content.shape, rules.dtype) if is_empty else rules.from_array(name, content)
    elif not isinstance(content, list | tuple):
        host = rules.from_object(name, content)
    elif (plain := rules.from_plain_list(name, content)) is not None:
        host = plain
    else:
        host = _stacked(name, _parts(name, content, rules, depth), columns)
    # Tables turn a missing number into a NaN.
    is_table = content is not value and any(
        hasattr(value, way) for way in ("__arrow_c_stream__", "__arrow_c_array__", "isna")
    )
    if is_table and rules is VECTORS and (is_missing := np.isnan(host)).any():
        raise ArgumentError(f"{missing(name, is_missing)}, or is a NaN")
    return host


def flat_ids(name: str, value: Any) -> Array:
    """One id, or a list of them."""
    ids = read(name, value, IDS)
    if ids.ndim > 1:
        raise ArgumentError(f"{name} has the shape {ids.shape}; use a flat list")
    return ids


_LAYOUT = operator.attrgetter("dtype", "ndim")


def _end_to_end(name: str, items: Sequence[Any], rules: Rules) -> Array | None:
    """All the values of a list of plain lists or of like arrays, in one conversion."""
    kinds = set(map(type, items))
    try:
        if kinds <= {list, tuple}:
            whole = rules.from_plain_list(name, list(chain.from_iterable(items)))
            return whole if whole is not None and whole.ndim == 1 else None
        if kinds == {np.ndarray} and len(layouts := set(map(_LAYOUT, items))) == 1:
            dtype, ndim = layouts.pop()
            if ndim == 1 and dtype.kind in "iuf":
                joined = b"".join(map(np.ndarray.tobytes, items))
                return rules.from_array(name, np.frombuffer(joined, dtype))
    except ArgumentError:
        pass  # The longer way says which list it is.
    return None


def lists(name: str, value: Any, rules: Rules) -> tuple[Array, Array | None]:
    """One list, or several end to end with the offsets at which they start and end."""
    content = opened(name, value, rules)
    if not isinstance(content, list | tuple):
        host = read(name, content, rules)
    elif (plain := rules.from_plain_list(name, content)) is not None:
        host = plain
    elif (joined := _end_to_end(name, content, rules)) is not None:
        return joined, offsets_of(content)
    else:
        parts = _parts(name, content, rules, 0)
        if all(part.ndim == 1 for part in parts):
            return np.concatenate(parts), offsets_of(parts)
        host = _stacked(name, parts, None)
    if host.ndim > 2:
        raise ArgumentError(f"{name} has the shape {host.shape}; use a list, or one for each query")
    if host.ndim < 2:
        return host, None
    return host.ravel(), even_offsets(*host.shape)


def even_offsets(count: int, width: int) -> Array:
    if count > _FEW_LISTS and width:
        return np.arange(0, count * width + 1, width, dtype=UINT64)
    return _packed_offsets(accumulate([width] * count, initial=0))


def _packed_offsets(offsets: Iterable[int]) -> Array:
    return np.frombuffer(array.array("Q", list(offsets)), UINT64)


def offsets_of(parts: Sequence[Any]) -> Array:
    return _packed_offsets(accumulate(map(len, parts), initial=0))
