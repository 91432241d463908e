"""A field of any JSON values, kept as one uint64 attribute of an index.

A missing field is 0. Most numbers have keys of their own, in their order, from FIRST_NUMBER up.
Every other value is numbered from 1, as it is first seen.
"""

import math
import struct
from collections.abc import Mapping
from typing import Any

from ._arrays import LARGEST_UINT64
from ._attributes import TYPES
from ._metadata import BIT_TESTS, NUMBERS, ORDERS, Comparison, frozen

MISSING, FIRST_NUMBER, SIGN = 0, 2**52, 2**63
_ABSENT = object()


class FieldColumn:
    def __init__(self, field: str, attribute: str, is_whole: bool) -> None:
        """The numbers that are kept in order are the int64 ones, or else the float64 ones."""
        self.field, self.attribute = field, attribute
        self._kind = TYPES["int64" if is_whole else "float64"]
        self.numbered: dict[Any, int] = {}

    def _ordered(self, number: Any) -> int:
        if self._kind.is_whole:
            return int(number) + SIGN
        bits = int.from_bytes(struct.pack("<d", number + 0.0), "little")
        return bits ^ (LARGEST_UINT64 if bits & SIGN else SIGN)

    def _find(self, value: Any) -> int | None:
        if type(value) in NUMBERS and (nearest := self._kind.nearest(value, True)) == value:
            key = self._ordered(nearest)
            if key >= FIRST_NUMBER and nearest != math.inf:
                return key
        return self.numbered.get(value)

    def _key_of(self, value: Any) -> int:
        if value is _ABSENT:
            return MISSING
        value = frozen(value)
        return self._find(value) or self.numbered.setdefault(value, len(self.numbered) + 1)

    def keys_of(self, metadata: list[Mapping[str, Any]]) -> list[int]:
        field = self.field
        values = [each.get(field, _ABSENT) for each in metadata]
        # Lists and dicts have no hash, and Python takes True for 1.
        if not {list, dict, bool}.isdisjoint(map(type, values)):
            return [*map(self._key_of, values)]
        keys = {value: self._key_of(value) for value in dict.fromkeys(values)}
        return [*map(keys.__getitem__, values)]

    def _ordered_numbers(self, word: str, bound: Any) -> Any:
        upwards = word in ("<", ">=")
        nearest = self._kind.nearest(bound, upwards)
        if nearest is None:
            cut = LARGEST_UINT64 + 1 if upwards else FIRST_NUMBER
        else:
            cut = max(self._ordered(nearest) + (not upwards), FIRST_NUMBER)
        if word in (">", ">="):
            return self.attribute, ">=", cut
        return "and", [(self.attribute, ">=", FIRST_NUMBER), (self.attribute, "<", cut)]

    def translate(self, comparison: Comparison) -> Any:
        """The same as a condition of the index, or None if there is none."""
        _, word, bound = comparison
        name = self.attribute
        if word in ("in", "not in"):
            keys = tuple(filter(None, map(self._find, bound)))
            return name, word, keys if word == "in" else (*keys, MISSING)
        if word in ORDERS and type(bound) is str:
            # Each record may have a time of its own, so this loop calls no Python.
            holds, values = ORDERS[word], self.numbered.items()
            return name, "in", [key for v, key in values if type(v) is str and holds(v, bound)]
        numbers = None
        if word in ORDERS:
            numbers = self._ordered_numbers(word, bound)
        elif word in BIT_TESTS:
            if not (self._kind.is_whole and 0 <= bound < SIGN):
                return None
            numbers = "and", [(name, ">=", FIRST_NUMBER), (name, word, bound)]
        others = [key for value, key in self.numbered.items() if comparison.holds_for(value)]
        if numbers is None:
            return name, "in", others
        return ("or", [numbers, (name, "in", others)]) if others else numbers
