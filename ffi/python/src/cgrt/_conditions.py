"""Turning `where` into an array of cgrt_condition."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from . import _arrays, _checks
from ._arrays import LARGEST_UINT64, Array
from ._attributes import TYPES, AttributeType, exact
from ._native import CHARS, NULL, array_type, ffi, lib, uint64s
from .errors import ArgumentError

NOT = lib.CGRT_CONDITION_NOT
#: Each is a comparison of C's, and whether it is negated.
COMPARISONS = {
    "==": (lib.CGRT_EQUAL, 0),
    "!=": (lib.CGRT_EQUAL, NOT),
    "<": (lib.CGRT_GREATER_OR_EQUAL, NOT),
    "<=": (lib.CGRT_LESS_OR_EQUAL, 0),
    ">": (lib.CGRT_LESS_OR_EQUAL, NOT),
    ">=": (lib.CGRT_GREATER_OR_EQUAL, 0),
    "in": (lib.CGRT_IN, 0),
    "not in": (lib.CGRT_IN, NOT),
    "all_bits": (lib.CGRT_ALL_BITS, 0),
    "any_bits": (lib.CGRT_ANY_BITS, 0),
    "no_bits": (lib.CGRT_NO_BITS, 0),
}
JUNCTIONS = {"and": lib.CGRT_AND, "or": lib.CGRT_OR}
MOST_ENTRIES = 2 * lib.CGRT_SEARCH_MAX_CONDITIONS
MOST_KEPT = 1024
LONGEST_KEPT_LIST = 64
_BIT_TESTS = lib.CGRT_ALL_BITS, lib.CGRT_ANY_BITS, lib.CGRT_NO_BITS
_PLAIN_LISTS = tuple, list
_CONDITIONS = array_type("condition")
_SIZE = ffi.sizeof(_CONDITIONS.item)
#: The array, its length, and all that it points to.
Compiled = tuple[Any, int, object]


def parts_of(condition: object, depth: int) -> list[Any]:
    """[name, comparison, value], ["not", condition], or "and" or "or" and a list of conditions."""
    if depth > MOST_ENTRIES:
        raise ArgumentError(f"where is nested too deeply; the most is {MOST_ENTRIES} levels")
    parts = [] if isinstance(condition, str) else _checks.sequence("a condition", condition)
    if len(parts) == 3:
        return parts
    if len(parts) == 2 and isinstance(parts[0], str):
        if parts[0] == "not":
            return parts
        if parts[0] in JUNCTIONS:
            return [parts[0], _checks.sequence(f'what "{parts[0]}" joins', parts[1])]
    raise ArgumentError(
        "where is a list of conditions, such as ('session', '==', 3), "
        "('or', [conditions]), ('and', [conditions]) or ('not', condition)"
    )


def require_one_each(name: str, what: str, found: int, queries: int | None) -> None:
    if queries is None:
        raise ArgumentError(f"{name} has a {what} for each query, but this call takes one for all")
    if found != queries:
        raise ArgumentError(f"there are {queries} queries, but {name} has {found} {what}s")


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, np.number, np.bool_))


def _frozen(items: Any) -> tuple[Any, ...]:
    """With tuples in place of short lists, at any depth."""
    return tuple(
        [
            _frozen(it) if type(it) in _PLAIN_LISTS and len(it) <= LONGEST_KEPT_LIST else it
            for it in items
        ]
    )


class _Comparison:
    """The entries for one comparison, whose value the attribute's type may be unable to hold."""

    __slots__ = "_common", "_kind", "_label", "_queries"

    def __init__(self, label: str, kind: AttributeType, name: Any, queries: int | None) -> None:
        self._label, self._kind, self._queries = label, kind, queries
        self._common = {"struct_size": _SIZE, "attribute": name}

    def member(self, values: Array, offsets: Array | None, flags: int) -> dict[str, Any]:
        if values.dtype.hasobject:
            numbers = [exact(self._label, each) for each in values.flat]
            held = [self._kind.nearest(number, True) == number for number in numbers]
            kept = [self._kind.nearest(n, True) for n, h in zip(numbers, held, strict=True) if h]
            values = np.array(kept, self._kind.dtype)
            if offsets is not None:
                offsets = np.cumsum([0, *held], dtype=_arrays.UINT64)[offsets]
        if offsets is not None:
            require_one_each(self._label, "list", len(offsets) - 1, self._queries)
        return self._common | {
            "comparison": lib.CGRT_IN,
            "flags": flags,
            "values": uint64s(values),
            "value_count": values.size,
            "value_offsets": NULL if offsets is None else uint64s(offsets),
        }

    def _compared(self, comparison: int, flags: int, values: Array) -> dict[str, Any]:
        bits = uint64s(values)
        given = {"query_values": bits} if values.ndim else {"value": bits[0]}
        return self._common | {"comparison": comparison, "flags": flags} | given

    def _bounded(self, comparison: int, flags: int, values: Array) -> list[dict[str, Any]]:
        kind, upwards = self._kind, comparison == lib.CGRT_GREATER_OR_EQUAL
        nearest = [kind.nearest(exact(self._label, each), upwards) for each in values.flat]
        end = kind.most if upwards else kind.least
        bounds = np.array([end if each is None else each for each in nearest], kind.dtype)
        if None not in nearest:
            return [self._compared(comparison, flags, bounds.reshape(values.shape))]
        if not values.ndim:
            return [self.member(bounds[:0], None, flags)]
        # No value is past some queries' bounds. These ask for the last value, and also refuse it.
        refused = [[end] if each is None else [] for each in nearest]
        return [
            {"struct_size": _SIZE, "comparison": lib.CGRT_AND, "flags": flags, "value": 2},
            self._compared(comparison, 0, bounds),
            self.member(*_arrays.lists(self._label, refused, kind.stored), NOT),
        ]

    def entries(self, comparison: int, flags: int, value: Any) -> list[dict[str, Any]]:
        rules = self._kind.stored if comparison in _BIT_TESTS else self._kind.bounds
        if comparison == lib.CGRT_IN:
            return [self.member(*_arrays.lists(self._label, value, rules), flags)]
        values = _arrays.read(self._label, value, rules)
        if values.ndim > 1 or isinstance(value, (set, frozenset)):
            raise ArgumentError(
                f'{self._label} must be a number, or one for each query; or use "in"'
            )
        if values.ndim:
            require_one_each(self._label, "number", len(values), self._queries)
        if not values.dtype.hasobject:
            return [self._compared(comparison, flags, values)]
        if comparison != lib.CGRT_EQUAL:
            return self._bounded(comparison, flags, values)
        offsets = np.arange(values.size + 1) if values.ndim else None
        return [self.member(values, offsets, flags)]


class Conditions:
    """An index's attributes, and the conditions on them that it has compiled lately."""

    __slots__ = "_attributes", "_kept"

    def __init__(self, types: Mapping[str, str]) -> None:
        self._attributes = {
            name: (TYPES[kind], ffi.new(CHARS, name.encode())) for name, kind in types.items()
        }
        self._kept: dict[object, Compiled] = {}

    def attribute(self, name: object) -> tuple[AttributeType, Any]:
        """Its type, and its name for C."""
        if isinstance(name, str) and name in self._attributes:
            return self._attributes[name]
        _checks.c_text("an attribute's name", name)
        known = ", ".join(map(repr, self._attributes)) or "none"
        raise ArgumentError(f"there is no attribute {name!r}; the index has {known}")

    def _add(
        self, entries: list[Any], condition: Any, flags: int, queries: int | None, depth: int
    ) -> bool:
        """Returns whether the condition is short and can never change, so that it may be kept."""
        if len(entries) >= MOST_ENTRIES:
            most = lib.CGRT_SEARCH_MAX_CONDITIONS
            raise ArgumentError(f'where holds over {most} comparisons, or as many "and" and "or"')
        parts, is_fixed = parts_of(condition, depth), type(condition) is tuple
        if len(parts) == 2:
            word, inner = parts
            if word == "not":
                return self._add(entries, inner, flags ^ NOT, queries, depth + 1) and is_fixed
            junction = {"comparison": JUNCTIONS[word], "flags": flags, "value": len(inner)}
            entries.append(junction | {"struct_size": _SIZE})
            are_fixed = [self._add(entries, each, 0, queries, depth + 1) for each in inner]
            return is_fixed and type(condition[1]) is tuple and all(are_fixed)
        name, word, value = parts
        kind, c_name = self.attribute(name)
        comparison, negated = _checks.choice("a comparison", word, COMPARISONS)
        flags ^= negated
        is_list = comparison == lib.CGRT_IN
        if (
            type(value) is int
            and kind.is_whole
            and kind.least <= value <= kind.most
            and not is_list
        ):
            entry = {"attribute": c_name, "comparison": comparison, "value": value & LARGEST_UINT64}
            entries.append(entry | {"struct_size": _SIZE, "flags": flags})
            return is_fixed
        label = f"the {'list' if is_list else 'value'} for {name!r}"
        entries += _Comparison(label, kind, c_name, queries).entries(comparison, flags, value)
        if is_list and type(value) in (tuple, frozenset) and len(value) <= LONGEST_KEPT_LIST:
            return is_fixed and all(map(_is_number, value))
        return is_fixed and _is_number(value)

    def compile(self, where: Any, queries: int | None) -> Compiled:
        """`queries` is their count, or None for a call that cannot filter each in its own way."""
        given = tuple(where if type(where) is list else _checks.sequence("where", where))
        try:
            try:
                kept = self._kept.get(given)
            except TypeError:
                kept = self._kept.get(given := _frozen(given))
            if kept:
                return kept
        except (TypeError, ValueError, RecursionError):
            pass
        entries: list[Any] = []
        are_fixed = [self._add(entries, each, 0, queries, 0) for each in given]
        compiled = ffi.new(_CONDITIONS, entries), len(entries), entries
        if all(are_fixed):
            if len(self._kept) >= MOST_KEPT:
                self._kept.clear()
            self._kept[given] = compiled
        return compiled
