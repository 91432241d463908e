"""The filters of a search: conditions on attributes, and lists of ids."""

from typing import Any

from . import _arrays, _checks, _pickling
from ._arrays import ATTRIBUTES, LARGEST_UINT64, PADDED_IDS, Wholes
from ._call import Call
from ._device import get_device
from ._native import UINT64S, ffi, handle, lib, sized_array
from ._types import Where
from .errors import ArgumentError

COMPARISONS = {
    "==": lib.CGRT_EQUAL,
    "!=": lib.CGRT_NOT_EQUAL,
    "<": lib.CGRT_LESS,
    "<=": lib.CGRT_LESS_OR_EQUAL,
    ">": lib.CGRT_GREATER,
    ">=": lib.CGRT_GREATER_OR_EQUAL,
    "in": lib.CGRT_IN,
    "all_bits": lib.CGRT_ALL_BITS,
    "any_bits": lib.CGRT_ANY_BITS,
    "no_bits": lib.CGRT_NO_BITS,
}


class IdSet(_pickling.OwnFields):
    """Ids for `among` or `exclude`, kept on the device for many searches.

    A set never changes, and fits any index on its device, also as rows come and go.
    """

    __slots__ = "_ids", "_set"

    def __init__(self, ids: Any, *, device: str | None = None) -> None:
        self._ids = _arrays.read("ids", ids, PADDED_IDS)
        self._device = get_device(device)
        listed = self._ids.size, ffi.from_buffer(UINT64S, self._ids)
        self._set = handle("id_set", lib.cgrt_id_set_create, self._device.threads.stream, *listed)

    @classmethod
    def _unpickle(cls, ids: Any, device: str | None) -> "IdSet":
        made = cls.__new__(cls)
        IdSet.__init__(made, ids, device=device)
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._unpickle, (self._ids, self._pickled_device), self.__getstate__()


def require_one_each(name: str, what: str, found: int, queries: int | None) -> None:
    if queries is None:
        raise ArgumentError(f"{name} has a {what} for each query, but a graph's rows share one")
    if found != queries:
        raise ArgumentError(f"there are {queries} queries, but {name} has {found} {what}s")


def _lists(call: Call, name: str, value: Any, rules: Wholes, queries: int | None) -> Any:
    """The values, their count, and NULL or the offsets of each query's own."""
    values, offsets = _arrays.lists(name, value, rules)
    if offsets is None:
        return call.uint64s(values), values.size, ffi.NULL
    require_one_each(name, "list", len(offsets) - 1, queries)
    return call.uint64s(values), values.size, call.uint64s(offsets)


def _fill_condition(call: Call, condition: Any, given: object, queries: int | None) -> None:
    parts = [] if isinstance(given, str) else _checks.sequence("a condition", given)
    if len(parts) != 3:
        raise ArgumentError("where is a list of conditions, such as [('session', '==', 3)]")
    name, comparison, value = parts
    condition.attribute = call.text(_checks.c_text("an attribute's name", name))
    condition.comparison = _checks.choice("a comparison", comparison, COMPARISONS)
    if comparison == "in":
        listed = _lists(call, f"the list for {name!r}", value, ATTRIBUTES, queries)
        condition.values, condition.value_count, condition.value_offsets = listed
    elif type(value) is int and 0 <= value <= LARGEST_UINT64:
        condition.value = value
    else:
        label = f"the value for {name!r}"
        values = _arrays.read(label, value, ATTRIBUTES)
        if values.ndim > 1 or isinstance(value, set | frozenset):
            raise ArgumentError(f'{label} must be a number, or one for each query; or use "in"')
        if values.ndim:
            require_one_each(label, "number", len(values), queries)
            condition.query_values = call.uint64s(values)
        else:
            condition.value = int(values)


def _handle_of(call: Call, ids: IdSet) -> Any:
    if ids._device.name != call.device.name:
        raise ArgumentError(
            f"the IdSet is on {ids._device.name}; "
            f"make it with device={call.device.name!r}, as the index"
        )
    return call.hold(ids._set)


def fill(
    call: Call, desc: Any, queries: int | None, where: Where, among: Any, exclude: Any
) -> None:
    """Sets the filters of a cgrt_query_desc. `queries` is their count, or None for a graph."""
    if where is not None:
        given = _checks.sequence("where", where)
        conditions = call.hold(sized_array("condition", len(given)))
        for i, each in enumerate(given):
            _fill_condition(call, conditions[i], each, queries)
        desc.conditions, desc.condition_count = conditions, len(given)
    if isinstance(among, IdSet):
        desc.among_set = _handle_of(call, among)
    elif among is not None:
        listed = _lists(call, "among", among, PADDED_IDS, queries)
        desc.among_ids, desc.among_count, desc.among_offsets = listed
    if isinstance(exclude, IdSet):
        desc.exclude_set = _handle_of(call, exclude)
    elif exclude is not None:
        listed = _lists(call, "exclude", exclude, PADDED_IDS, queries)
        desc.exclude_ids, desc.exclude_count, desc.exclude_offsets = listed
