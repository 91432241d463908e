"""The filters of a search: conditions on attributes, and lists of ids."""

from typing import Any

from . import _arrays, _checks, _pickling
from ._arrays import PADDED_IDS
from ._conditions import Conditions, require_one_each
from ._device import Device, get_device
from ._native import NULL, UINT64S, ffi, handle, lib, uint64s
from ._types import Where
from .errors import ArgumentError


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


def _lists(name: str, value: Any, queries: int | None) -> tuple[Any, int, Any]:
    """The ids, their count, and NULL or the offsets of each query's own."""
    values = PADDED_IDS.in_place(value)
    if values is None or values.ndim > 2:
        values, offsets = _arrays.lists(name, value, PADDED_IDS)
    else:
        offsets = None if values.ndim == 1 else _arrays.even_offsets(*values.shape)
    if offsets is None:
        return uint64s(values), values.size, NULL
    require_one_each(name, "list", len(offsets) - 1, queries)
    return uint64s(values), values.size, uint64s(offsets)


def _handle_of(ids: IdSet, device: Device) -> Any:
    if ids._device.name != device.name:
        raise ArgumentError(
            f"the IdSet is on {ids._device.name}; make it with device={device.name!r}, as the index"
        )
    return ids._set


#: The arguments where, among, exclude and threshold, each of which may be None.
Filters = tuple[Where, Any, Any, float | None]


def fill(
    desc: Any, filters: Filters, queries: int | None, conditions: Conditions, device: Device
) -> object:
    """Sets the filters of a cgrt_query_desc, and returns what must stay alive while it is used.

    `queries` is their count, or None for a call that cannot filter each in its own way.
    """
    where, among, exclude, threshold = filters
    compiled = None
    if where is not None:
        desc.conditions, desc.condition_count, _ = compiled = conditions.compile(where, queries)
    if among is None:
        pass
    elif isinstance(among, IdSet):
        desc.among_set = _handle_of(among, device)
    else:
        among = _lists("among", among, queries)
        desc.among_ids, desc.among_count, desc.among_offsets = among
    if exclude is None:
        pass
    elif isinstance(exclude, IdSet):
        desc.exclude_set = _handle_of(exclude, device)
    else:
        exclude = _lists("exclude", exclude, queries)
        desc.exclude_ids, desc.exclude_count, desc.exclude_offsets = exclude
    if threshold is not None:
        desc.threshold = _checks.real("threshold", threshold)
        desc.flags |= lib.CGRT_QUERY_THRESHOLD
    return compiled, among, exclude
