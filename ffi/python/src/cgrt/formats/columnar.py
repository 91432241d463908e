"""Parquet and Arrow, through pyarrow."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from typing import Any

import numpy as np

from ..errors import FormatError
from .cells import SAMPLE_TEXTS, Content, Kind, content_of, stacked
from .columns import SAMPLE_ROWS, Column, choose_columns
from .source import Blocks, Source, require

BATCH_ROWS = 1024
NOT_A_SHARD = re.compile(r"[._].*|.*\.(md|txt|json)", re.I)
#: Gives a file's record batches, with the named columns or with all.
Batches = Callable[[list[str] | None], Iterator[Any]]


def _plain(array: Any) -> Any:
    """A tensor column is a list column underneath."""
    return getattr(array, "storage", array)


def _column(place: int, name: str, array: Any) -> Column:
    types = require("pyarrow.types")
    is_list = hasattr(array.type, "value_field")
    inner = array.type.value_type if is_list else array.type
    if types.is_floating(inner) or types.is_integer(inner):
        kind = Kind.INTEGERS if types.is_integer(inner) else Kind.FRACTIONS
        if is_list:
            return Column(place, name, Content(kind, (len(array[0].as_py() or []),)))
        values = array.drop_null().to_numpy().astype(float).tolist()
        return Column(place, name, Content(kind), values or [np.nan])
    # Python lacks nanoseconds, and may lack time zones.
    has_times = re.search(r"timestamp\[|\[ns\]", str(array.type))
    cells = [] if has_times else [each for each in array.to_pylist() if each is not None]
    texts = [each.hex() if isinstance(each, bytes) else str(each) for each in cells[:SAMPLE_TEXTS]]
    may_hold_numbers = re.search(r"decimal|(list|map|\d: ).*(float|double)", str(array.type))
    least = Content(Kind.ENCODED if may_hold_numbers else Kind.OTHER)
    return Column(place, name, max(least, content_of(name, texts)))


def _block(arrays: list[Any], is_list: bool) -> Any:
    """The rows as a matrix, or None if they are text, or some are missing or uneven."""
    if any(array.null_count for array in arrays):
        return None
    if not is_list:
        return np.column_stack([array.to_numpy() for array in arrays])
    if not hasattr(arrays[0], "value_lengths"):
        return None
    lengths, values = arrays[0].value_lengths().to_numpy(), arrays[0].flatten()
    is_even = lengths[0] and np.all(lengths == lengths[0]) and not values.null_count
    return values.to_numpy().reshape(len(lengths), -1) if is_even else None


def _read_batches(source: Source, batches: Batches) -> Blocks:
    if not (sample := next(filter(len, batches(None)), None)):
        return
    source.require_columns(sample.schema.names)
    row_labels = (sample.schema.pandas_metadata or {}).get("index_columns", [])
    named = enumerate(zip(sample.schema.names, sample.slice(0, SAMPLE_ROWS).columns, strict=True))
    columns = [
        _column(i, name, _plain(array)) for i, (name, array) in named if name not in row_labels
    ]
    chosen = choose_columns(source, columns)
    names, is_list = [str(column.name) for column in chosen], not chosen[0].values
    first_row = 0
    for batch in filter(len, batches(list(dict.fromkeys([*names, *source.columns])))):
        arrays = [_plain(batch.column(name)) for name in names]
        if (block := _block(arrays, is_list)) is not None:
            yield block
        else:
            cells = [array.to_pylist() for array in arrays]
            rows = cells[0] if is_list else map(list, zip(*cells, strict=True))
            where = f' of "{names[0]}"' if is_list else ""
            yield from stacked((f"row {i}{where}", row) for i, row in enumerate(rows, first_row))
        for name, values in source.columns.items():
            values += batch.column(name).to_pylist()
        first_row += len(batch)


def _parquet_batches(paths: list[str], names: list[str] | None) -> Iterator[Any]:
    all_names = None
    for path in paths:
        # With a buffer, a row group is read page by page, however large it is.
        with require("pyarrow.parquet").ParquetFile(
            path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        ) as file:
            all_names = all_names or set(file.schema_arrow.names)
            if set(file.schema_arrow.names) != all_names:
                raise FormatError(f"{path} has other columns than {paths[0]}")
            yield from file.iter_batches(BATCH_ROWS if names else SAMPLE_ROWS, columns=names)


def _shards(folder: str) -> Iterator[str]:
    """In the order of their names, with part-2 before part-10."""
    names = filterfalse(NOT_A_SHARD.fullmatch, os.listdir(folder))
    for name in sorted(names, key=partial(re.sub, r"\d+", lambda number: number[0].zfill(20))):
        path = os.path.join(folder, name)
        if os.path.isdir(path) and not os.path.islink(path):
            yield from _shards(path)
        elif os.path.isfile(path) and np.fromfile(path, "u1", 4).tobytes() == b"PAR1":
            yield path
        else:
            raise FormatError(f"a folder is read as Parquet shards, and {path} is not one")


def read_parquet(source: Source) -> Blocks:
    paths = list(_shards(source.path)) if os.path.isdir(source.path) else [source.path]
    return _read_batches(source, partial(_parquet_batches, paths))


def _arrow_batches(path: str, names: list[str] | None) -> Iterator[Any]:
    arrow = require("pyarrow")
    with arrow.OSFile(path) as file:
        if np.fromfile(path, "u1", 6).tobytes() == b"ARROW1":
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # Or else pyarrow trusts the file's offsets.
            yield from (batch.slice(at, BATCH_ROWS) for at in range(0, len(batch), BATCH_ROWS))


def read_arrow(source: Source) -> Blocks:
    return _read_batches(source, partial(_arrow_batches, source.path))
