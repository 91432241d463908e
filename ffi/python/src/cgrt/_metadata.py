"""A collection's metadata: which values it may hold, and what a condition on them means."""

import json
import math
import operator
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from . import _checks
from ._attributes import exact
from ._conditions import parts_of
from .errors import ArgumentError, wrong_type

DEEPEST = 64
NUMBERS = frozenset({int, float, Fraction, Decimal})
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
BIT_TESTS: dict[str, Callable[[int, int], bool]] = {
    "all_bits": lambda value, bits: value & bits == bits,
    "any_bits": lambda value, bits: value & bits != 0,
    "no_bits": lambda value, bits: value & bits == 0,
}
_WORDS = dict.fromkeys(["==", "!=", *ORDERS, "in", "not in", *BIT_TESTS, "contains", "icontains"])
_AS_THEY_ARE = frozenset({str, int, bool, type(None)})
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
#: JSON escapes a line break in a string, so each one in its text is a separator.
_encode_lines = json.JSONEncoder(
    separators=("\n", ":"), allow_nan=False, check_circular=False
).encode


def _plain(name: str, value: Any, depth: int) -> Any:
    """The value in Python's own types, if JSON would give it back unchanged."""
    if type(value) in _AS_THEY_ARE:
        return value
    if depth == DEEPEST:
        raise ArgumentError(f"{name} is nested over {DEEPEST} levels deep")
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ArgumentError(f"{name} holds {value}, which JSON cannot; use None")
        return float(value)
    if isinstance(value, Mapping):
        if not all(isinstance(field, str) for field in value):
            raise ArgumentError(f"{name} has a field whose name is not a str")
        return {field: _plain(name, each, depth + 1) for field, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(name, each, depth + 1) for each in value]
    if isinstance(value, str | int):
        return json.loads(_encode(value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "mMgG":
        return _plain(name, value.tolist(), depth + 1)
    raise wrong_type(f"a value in {name}", value, "a str, number, bool, None, list or dict")


def _to_json(name: str, metadata: Any) -> str:
    plain = {} if metadata is None else _plain(name, _checks.mapping(name, metadata), 0)
    try:
        return _encode(plain)
    except ValueError as problem:
        raise ArgumentError(f"{name} cannot be written as JSON: {problem}") from None


def to_json(name: str, metadata: list[Any]) -> list[str]:
    """Flat dicts of plain values are written in one call."""
    kinds = {*map(type, metadata)}
    if kinds == {type(None)}:
        return ["{}"] * len(metadata)
    if (
        kinds == {dict}
        and {*map(type, set().union(*metadata))} <= {str}
        and {*map(type, chain.from_iterable(map(dict.values, metadata)))} <= {*_AS_THEY_ARE, float}
    ):
        with suppress(ValueError):  # The longer way says which one it is.
            return _encode_lines(metadata)[1:-1].replace('\n"', ',"').split("\n")
    return [_to_json(f"{name}[{i}]", each) for i, each in enumerate(metadata)]


def frozen(value: Any) -> Hashable:
    """A JSON value that can be hashed. As in JSON, true is not 1, but 1.0 is."""
    kind = type(value)
    if kind is list:
        return list, tuple(map(frozen, value))
    if kind is dict:
        return dict, frozenset((field, frozen(each)) for field, each in value.items())
    return (bool, value) if kind is bool else value


def _bound(name: str, value: Any) -> Any:
    """What a field is compared with: a frozen value, or any real number."""
    if isinstance(value, float | Fraction | Decimal | np.floating):
        return exact(name, value)
    return frozen(_plain(name, value, 0))


class Comparison(NamedTuple):
    """Equality has become "in" or "not in", whose bound is a set."""

    field: str
    word: str
    bound: Any

    def holds_for(self, value: Any) -> bool:
        """Takes a frozen value."""
        _, word, bound = self
        kind = type(value)
        if word in ("in", "not in"):
            return (value in bound) == (word == "in")
        if word in ORDERS:
            is_alike = kind is str if type(bound) is str else kind in NUMBERS
            return is_alike and ORDERS[word](value, bound)
        if word in BIT_TESTS:
            return kind in NUMBERS and value % 1 == 0 and BIT_TESTS[word](int(value), bound)
        if word == "icontains":
            return kind is str and bound in value.casefold()
        if kind is str:
            return type(bound) is str and bound in value
        return kind is tuple and value[0] is list and bound in value[1]

    def passes(self, metadata: Mapping[str, Any]) -> bool:
        return self.field in metadata and self.holds_for(frozen(metadata[self.field]))


class Junction(NamedTuple):
    """Its word is "and" or "or", or else "not" with one part."""

    word: str
    parts: list[Any]

    def passes(self, metadata: Mapping[str, Any]) -> bool:
        results = (part.passes(metadata) for part in self.parts)
        return all(results) if self.word == "and" else any(results) == (self.word == "or")


def _comparison(field: Any, word: Any, value: Any) -> Comparison:
    if not isinstance(field, str):
        raise wrong_type("a field's name", field, "a str")
    _checks.choice("a comparison", word, _WORDS)
    name = f"the value for {field!r}"
    if word in ("==", "!="):
        return Comparison(field, "in" if word == "==" else "not in", {_bound(name, value)})
    if word in ("in", "not in"):
        listed = _checks.sequence(f"the list for {field!r}", value)
        return Comparison(field, word, {_bound(name, each) for each in listed})
    if word in BIT_TESTS:
        return Comparison(field, word, _checks.whole(name, value, -(2**63)))
    bound = _bound(name, value)
    if word in ORDERS and type(bound) is not str and type(bound) not in NUMBERS:
        raise wrong_type(name, value, "a number or a str")
    if word == "icontains" and type(bound) is not str:
        raise wrong_type(name, value, "a str")
    return Comparison(field, word, bound.casefold() if word == "icontains" else bound)


def _parse(condition: object, depth: int) -> Comparison | Junction:
    parts = parts_of(condition, depth)
    if len(parts) == 3:
        return _comparison(*parts)
    word, inner = parts
    return Junction(
        word, [_parse(each, depth + 1) for each in ([inner] if word == "not" else inner)]
    )


def parse(where: Any) -> Junction:
    if isinstance(where, str | Mapping):
        raise wrong_type("where", where, "a list of conditions, such as [('lang', '==', 'en')]")
    listed = [] if where is None else _checks.sequence("where", where)
    return Junction("and", [_parse(each, 0) for each in listed])
