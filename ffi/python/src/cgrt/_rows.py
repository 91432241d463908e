"""The part of Index that describes it and reads its rows back."""

from collections.abc import Mapping
from itertools import pairwise
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _checks, _filters, _schema
from ._call import Call
from ._conditions import Conditions
from ._device import Device
from ._native import FLOATS, NULL, UINT32S, UINT64S, check, ffi, handle, lib, output, sized
from ._pickling import OwnFields
from ._schema import Space
from ._types import Ids, Where
from .errors import ArgumentError


class Rows(OwnFields):
    __slots__ = "_attributes", "_conditions", "_dense_dims", "_handle", "_plain_dim", "_spaces"

    def _adopt(self, device: Device, index: Any) -> None:
        self._device, self._handle = device, index
        self._learn_schema(_schema.describe(index))

    def _learn_schema(self, schema: tuple[dict[str, Space], dict[str, str]]) -> None:
        spaces, types = schema
        conditions = Conditions(types)
        self._dense_dims = {n: it.dim for n, it in spaces.items() if not (it.tokens or it.sparse)}
        #: The dim of the space that needs no name, if it is one of plain vectors.
        self._plain_dim = self._dense_dims.get(next(iter(spaces)) if len(spaces) == 1 else "")
        self._spaces, self._attributes, self._conditions = spaces, types, conditions

    def _fill_filters(self, desc: Any, filters: _filters.Filters, queries: int | None) -> object:
        return _filters.fill(desc, filters, queries, self._conditions, self._device)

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
        return tuple(self._attributes)

    @property
    def attribute_types(self) -> Mapping[str, str]:
        """Each attribute's type, by name: "uint64", "int64" or "float64"."""
        return MappingProxyType(self._attributes)

    @property
    def device(self) -> str:
        """Where the index is: "cpu" or "cuda:N"."""
        return self._device.name

    @property
    def dim(self) -> int:
        """The length of a vector, in the only space or else the unnamed one."""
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

    def _select(self, filters: _filters.Filters, lists: bool) -> tuple[int, Ids]:
        with Call(self._device) as call:
            desc, index = sized("query_desc"), self._snapshot() if lists else self._handle
            call.hold(self._fill_filters(desc, filters, None))
            room = output(lib.cgrt_index_select, index, call.stream, desc, 0, NULL)
            ids = np.empty(room if lists else 0, np.uint64)
            if len(ids):
                place = ffi.from_buffer(UINT64S, ids)
                output(lib.cgrt_index_select, index, call.stream, desc, room, place)
        return room, ids

    def ids(self, where: Where = None, *, among: Any = None, exclude: Any = None) -> Ids:
        """Returns the ids that pass the filters, which are as in `search`, in rising order."""
        return self._select((where, among, exclude, None), True)[1]

    def count(self, where: Where = None, *, among: Any = None, exclude: Any = None) -> int:
        """Returns how many rows pass the filters."""
        return self._select((where, among, exclude, None), False)[0]

    def _get_terms(self, index: Any, name: str, ids: Ids) -> Any:
        offsets = np.zeros(_arrays.flat_ids("ids", ids).size + 1, np.uint64)
        with Call(self._device) as call:
            asked = index, call.stream, name.encode(), ids.size, call.uint64s(ids)
            check(lib.cgrt_index_get_terms(*asked, 0, NULL, NULL, call.uint64s(offsets)))
            total = int(offsets[-1])
            terms, weights = ffi.new(UINT32S, total), ffi.new(FLOATS, total)
            check(lib.cgrt_index_get_terms(*asked, total, terms, weights, call.uint64s(offsets)))
        runs = [slice(start, end) for start, end in pairwise(offsets.tolist())]
        rows = [dict(zip(terms[run], weights[run], strict=True)) for run in runs]
        return rows if ids.ndim else rows[0]

    def _get(self, index: Any, name: str, ids: Ids) -> Any:
        if self._spaces[name].sparse:
            return self._get_terms(index, name, ids)
        dim = self._spaces[name].dim
        with Call(self._device) as call:
            asked = index, call.stream, name.encode(), ids.size, call.uint64s(ids)
            if not self._spaces[name].tokens:
                vectors, place = call.result((*ids.shape, dim))
                check(lib.cgrt_index_get_vectors(*asked, place, dim))
                return vectors
            offsets = np.zeros(_arrays.flat_ids("ids", ids).size + 1, np.uint64)
            check(lib.cgrt_index_get_tokens(*asked, 0, ffi.NULL, call.uint64s(offsets)))
            tokens, place = call.result((int(offsets[-1]), dim))
            check(lib.cgrt_index_get_tokens(*asked, len(tokens), place, call.uint64s(offsets)))
        lists = [tokens[offsets[i] : offsets[i + 1]] for i in range(ids.size)]
        return lists if ids.ndim else lists[0]

    def get(self, ids: Any, space: str | None = None) -> Any:
        """Returns the stored vectors as NumPy float32, [ids][dim]. An absent id is a KeyError.

        A token space gives a list of [tokens][dim], and a sparse one a list of {term: weight}. A
        row with no vector gets NaNs. With several spaces and none named, it is a dict by space.
        """
        numbers = _arrays.read("ids", ids, _arrays.IDS)
        spaces = self._spaces
        index = self._handle if self._plain_dim and len(spaces) == 1 else self._snapshot()
        if space is None and len(spaces) > 1:
            return {name: self._get(index, name, numbers) for name in spaces}
        return self._get(index, _schema.space_name(spaces, space), numbers)

    def get_attribute(self, ids: Any, attribute: str) -> NDArray[Any]:
        """Returns one attribute of these rows, in its own type and the shape of `ids`."""
        numbers = _arrays.read("ids", ids, _arrays.IDS)
        kind, name = self._conditions.attribute(attribute)
        values = np.empty(numbers.shape, kind.dtype)
        with Call(self._device) as call:
            named = self._handle, call.stream, name
            arrays = call.uint64s(numbers), call.uint64s(values)
            check(lib.cgrt_index_get_attribute(*named, numbers.size, *arrays))
        return values
