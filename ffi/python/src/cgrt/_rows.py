"""The part of Index that describes it and reads its rows back."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from . import _arrays, _checks, _schema
from ._call import Call
from ._device import Device
from ._native import UINT64S, check, ffi, handle, lib, output, sized
from ._pickling import OwnFields
from ._schema import Space
from ._types import Floats, Ids
from .errors import ArgumentError


class Rows(OwnFields):
    __slots__ = "_attributes", "_handle", "_plain_dim", "_spaces"

    def _adopt(self, device: Device, index: Any) -> None:
        self._device, self._handle = device, index
        self._spaces, self._attributes = _schema.describe(index)
        first, *others = self._spaces.values()
        #: The dim of an index that has just one space, of plain vectors.
        self._plain_dim = None if others or first.tokens else first.dim

    def _snapshot(self) -> Any:
        """A handle through which several C calls read one moment."""
        return handle("index", lib.cgrt_index_snapshot, self._handle)

    @property
    def spaces(self) -> Mapping[str, Space]:
        """The spaces by name. An index that was made with `dim` has one, named ""."""
        return MappingProxyType(self._spaces)

    @property
    def attributes(self) -> tuple[str, ...]:
        """The names of the attributes."""
        return self._attributes

    @property
    def device(self) -> str:
        """Where the index is: "cpu" or "cuda:N"."""
        return self._device.name

    @property
    def dim(self) -> int:
        """The length of a vector, in an index of one space."""
        return self._spaces[_schema.space_name(self._spaces, None)].dim

    @property
    def mark(self) -> int:
        """The number that a write last gave as `mark`, or 0. It is saved with the rows."""
        return int(output(lib.cgrt_index_get_mark, self._handle))

    def _info(self) -> Any:
        info = sized("index_info")
        check(lib.cgrt_index_get_info(self._handle, info))
        return info

    @property
    def next_id(self) -> int:
        """One more than the largest id that the index has ever held, or 0. It is saved too."""
        return int(self._info().next_id)

    def __len__(self) -> int:
        return int(self._info().count)

    def __contains__(self, id: object) -> bool:
        try:
            number = _checks.whole("id", id)
        except ArgumentError:
            return False
        return bool(output(lib.cgrt_index_contains, self._handle, number))

    def ids(self) -> Ids:
        """Returns every id, in rising order."""
        source = self._snapshot(), self._device.threads.stream
        ids = np.empty(output(lib.cgrt_index_list_ids, *source, 0, ffi.NULL), np.uint64)
        output(lib.cgrt_index_list_ids, *source, len(ids), ffi.from_buffer(UINT64S, ids))
        return ids

    def _get(self, index: Any, name: str, ids: Ids) -> Floats | list[Floats]:
        dim = self._spaces[name].dim
        with Call(self._device) as call:
            asked = index, call.stream, name.encode(), ids.size, call.uint64s(ids)
            if not self._spaces[name].tokens:
                vectors, place = call.result((*ids.shape, dim))
                check(lib.cgrt_index_get_vectors(*asked, place, dim))
                return vectors  # type: ignore[no-any-return]
            offsets = np.zeros(_arrays.flat_ids("ids", ids).size + 1, np.uint64)
            check(lib.cgrt_index_get_tokens(*asked, 0, ffi.NULL, call.uint64s(offsets)))
            tokens, place = call.result((int(offsets[-1]), dim))
            check(lib.cgrt_index_get_tokens(*asked, len(tokens), place, call.uint64s(offsets)))
        lists = [tokens[offsets[i] : offsets[i + 1]] for i in range(ids.size)]
        return lists if ids.ndim else lists[0]

    def get(self, ids: Any, space: str | None = None) -> Any:
        """Returns the stored vectors as NumPy float32, [ids][dim]. An absent id is a KeyError.

        A token space gives a list of [tokens][dim]. With several spaces and none named, it returns
        a dict by space.
        """
        numbers = _arrays.read("ids", ids, _arrays.IDS)
        index = self._handle if self._plain_dim else self._snapshot()
        if space is None and len(self._spaces) > 1:
            return {name: self._get(index, name, numbers) for name in self._spaces}
        return self._get(index, _schema.space_name(self._spaces, space), numbers)

    def get_attribute(self, ids: Any, attribute: str) -> Ids:
        """Returns one attribute of these rows, in the shape of `ids`."""
        numbers = _arrays.read("ids", ids, _arrays.IDS)
        values = np.empty_like(numbers)
        with Call(self._device) as call:
            named = self._handle, call.stream, _checks.c_text("attribute", attribute)
            arrays = call.uint64s(numbers), call.uint64s(values)
            check(lib.cgrt_index_get_attribute(*named, numbers.size, *arrays))
        return values
