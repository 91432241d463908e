"""Parquet and Arrow, through pyarrow."""

import os
import re
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse
from typing import Any

import numpy as np

from ..errors import FormatError
from .cells import list_items, list_length, parse_numbers
from .columns import SAMPLE_ROWS, Column, Doubt, choose_columns, doubt_about
from .source import Blocks, Source, require, stacked

BATCH_ROWS = 1024
NOT_A_SHARD = re.compile(r"[._].*|.*\.(md|txt|json)", re.I)


def _plain(array: Any) -> Any:
    """A tensor column is a list column underneath."""
    return getattr(array, "storage", array)


def _is_list(array: Any) -> bool:
    return hasattr(_plain(array).type, "value_field")


def _column(place: int, name: str, array: Any) -> Column:
    types = require("pyarrow.types")
    kind = array.type
    if types.is_floating(kind) or types.is_integer(kind):
        values = array.drop_null().to_numpy().astype(np.float64)
        return Column(place, name, values, types.is_integer(kind))
    inner = kind.value_type if _is_list(array) else kind
    if types.is_floating(inner) or types.is_integer(inner):
        return Column(place, name, None, types.is_integer(inner))
    if types.is_temporal(kind):
        return Column(place, name, None, doubt=Doubt.NONE)
    some = [value for value in array.to_pylist() if value is not None][:10]
    texts = [value for value in some if isinstance(value, str)]
    if texts and all(list_length(text, True) for text in texts):
        return Column(place, name, None, "." not in texts[0])
    doubt = doubt_about(name, list(map(str, some)))
    if types.is_decimal(inner) or any(isinstance(value, bytes | dict) for value in some):
        doubt = max(doubt, Doubt.BY_CONTENT)
    return Column(place, name, None, doubt=doubt)


def _choose(source: Source, sample: Any) -> list[Column]:
    names = sample.schema.names
    source.places_of_columns(names)
    row_labels = (sample.schema.pandas_metadata or {}).get("index_columns", [])
    columns = (_column(i, name, _plain(sample.column(i))) for i, name in enumerate(names))
    kept = [column for column in columns if column.name not in row_labels]
    lists = [column for column in kept if column.values is None and column.doubt is None]
    # A text such as "[1]" is no rival to real lists of fractions.
    if not all(column.integers for column in lists):
        texts = [c for c in lists if c.integers and not _is_list(sample.column(c.place))]
        kept = [c for c in kept if c.name == source.select or not any(c is text for text in texts)]
    return choose_columns(source, kept)


def _text_rows(array: Any, name: str, first_row: int) -> Iterator[tuple[str, Any]]:
    for row, text in enumerate(array.to_pylist(), first_row):
        place = f'row {row} of "{name}"'
        yield place, parse_numbers(list_items(text or ""), place)


def _list_rows(array: Any, name: str, first_row: int) -> Any:
    lengths = array.value_lengths().fill_null(0).to_numpy()
    values = array.flatten()
    if not lengths.all():
        raise FormatError(f'row {first_row + lengths.argmin()} has no vector in "{name}"')
    if np.any(lengths != lengths[0]):
        row = (lengths != lengths[0]).argmax()
        raise FormatError(
            f'row {first_row + row} has {lengths[row]} values in "{name}", '
            f"but row {first_row} has {lengths[0]}"
        )
    if values.null_count:
        row = values.is_null().index(True).as_py() // lengths[0]
        raise FormatError(f'row {first_row + row} lacks a value in "{name}"')
    return values.to_numpy().reshape(len(array), -1)


def _blocks(source: Source, chosen: list[Column], batches: Iterable[Any]) -> Blocks:
    """The batches start with the chosen columns."""
    first_row = 0
    for whole in batches:
        for start in range(0, len(whole), BATCH_ROWS):
            batch = whole.slice(start, BATCH_ROWS)
            arrays = list(map(_plain, batch.columns[: len(chosen)]))
            if chosen[0].values is not None:
                for column, array in zip(chosen, arrays, strict=True):
                    if array.null_count:
                        row = first_row + array.is_null().index(True).as_py()
                        raise FormatError(f'row {row} lacks a value in "{column.title}"')
                yield np.column_stack([array.to_numpy() for array in arrays])
            elif _is_list(arrays[0]):
                yield _list_rows(arrays[0], chosen[0].title, first_row)
            else:
                yield from stacked(_text_rows(arrays[0], chosen[0].title, first_row))
            for name, values in source.beside.columns.items():
                values += batch.column(name).to_pylist()
            first_row += len(batch)


def _open_parquet(path: str) -> Any:
    # With a buffer, a row group is read page by page, however large it is.
    return require("pyarrow.parquet").ParquetFile(
        path, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
    )


def _shard_batches(paths: list[str], names: list[str]) -> Iterator[Any]:
    for path in paths:
        with _open_parquet(path) as file:
            yield from (each.select(names) for each in file.iter_batches(BATCH_ROWS, columns=names))


def _read_shards(source: Source, paths: list[str]) -> Blocks:
    chosen: list[Column] = []
    columns = None
    for path in paths:
        with _open_parquet(path) as file:
            columns = columns or sorted(file.schema_arrow.names)
            if sorted(file.schema_arrow.names) != columns:
                raise FormatError(f"{path} has other columns than {paths[0]}")
            if not chosen and (sample := next(file.iter_batches(SAMPLE_ROWS), None)):
                chosen = _choose(source, sample)
    if chosen:
        names = dict.fromkeys([*(str(column.name) for column in chosen), *source.beside.columns])
        yield from _blocks(source, chosen, _shard_batches(paths, list(names)))


def read_parquet(source: Source) -> Blocks:
    return _read_shards(source, [source.path])


def read_parquet_folder(source: Source) -> Blocks:
    """Takes the shards in the order of their names, with part-2 before part-10."""
    paths: list[str] = []
    for folder, inner, names in os.walk(source.path, onerror=_raise):
        inner[:] = filterfalse(NOT_A_SHARD.fullmatch, inner)
        paths += (os.path.join(folder, name) for name in filterfalse(NOT_A_SHARD.fullmatch, names))
    for path in paths:
        if not os.path.isfile(path) or np.fromfile(path, "u1", 4).tobytes() != b"PAR1":
            raise FormatError(f"a folder is read as Parquet shards, and {path} is not one")
    paths.sort(key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), path))
    return _read_shards(source, paths)


def _raise(error: OSError) -> None:
    raise error


def read_arrow(source: Source) -> Blocks:
    arrow = require("pyarrow")
    with arrow.OSFile(source.path) as file:
        has_footer = file.read(6) == b"ARROW1"
        file.seek(0)
        if has_footer:
            reader = arrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = arrow.ipc.open_stream(file)
        batches = map(_validated, filter(len, batches))
        if first := next(batches, None):
            chosen = _choose(source, first.slice(0, SAMPLE_ROWS))
            places = [column.place for column in chosen]
            wanted = source.places_of_columns(first.schema.names).values()
            places += [place for place in wanted if place not in places]
            selected = (each.select(places) for each in chain([first], batches))
            yield from _blocks(source, chosen, selected)


def _validated(batch: Any) -> Any:
    """pyarrow trusts a file's offsets unless it is asked to check them."""
    batch.validate(full=True)
    return batch
