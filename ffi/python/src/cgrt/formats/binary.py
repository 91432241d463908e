"""Layouts that are little more than their values: *vecs, DiskANN, raw floats and word2vec."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import FormatError
from .source import BLOCK_VALUES, Blocks, Source, check_width, stacked

VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
COUNTED_TYPES = {".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1", ".f16bin": "<f2"}
RAW_SUFFIXES = ".f32", ".raw"
LONGEST_WORD = 1 << 16


def suffix(source: Source) -> str:
    return os.path.splitext(source.path)[1].lower()


def _words(source: Source, count: int, offset: int = 0) -> list[int]:
    """Unsigned 32-bit numbers, with 0 for those past the file's end."""
    found = np.fromfile(source.path, "<u4", count, offset=offset).tolist()
    return [*found, *[0] * (count - len(found))]


def _rows(source: Source, offset: int, row_bytes: int) -> Blocks:
    count, rest = divmod(os.path.getsize(source.path) - offset, row_bytes)
    if rest:
        raise FormatError(
            f"{rest} bytes are left after {count} rows of {row_bytes} bytes; "
            "it is truncated, or its rows have another length"
        )
    with open(source.path, "rb") as file:
        file.seek(offset)
        while data := file.read(max(1, BLOCK_VALUES // row_bytes) * row_bytes):
            yield np.frombuffer(data, np.uint8).reshape(-1, row_bytes)


def _four_byte_type(source: Source, offset: int, dim: int) -> str:
    """Small integers would be denormal as floats, which no embedding is throughout."""
    values = np.fromfile(source.path, "<i4", dim, offset=offset)
    return "<i4" if values.any() and np.all(abs(values.astype(np.int64)) < 1 << 23) else "<f4"


def vecs_type(source: Source) -> str | None:
    """The type of value if the name or the layout is that of a *vecs file."""
    if suffix(source) in VECS_TYPES:
        return VECS_TYPES[suffix(source)]
    size, (dim,) = os.path.getsize(source.path), _words(source, 1)
    for width in 4, 1:
        row = 4 + dim * width
        if dim and size % row == 0 and _words(source, 1, size - row) == [dim]:
            return _four_byte_type(source, 4, dim) if width == 4 else "u1"
    return None


def read_vecs(source: Source) -> Blocks:
    source.refuse_select()
    dtype, (dim,) = np.dtype(vecs_type(source)), _words(source, 1)
    for block in _rows(source, 0, 4 + dim * dtype.itemsize):
        if np.any(block[:, :4].copy().view("<u4") != dim):
            raise FormatError(f"its rows differ in length; the first has {dim} values")
        yield block[:, 4:].copy().view(dtype)


def is_counted(source: Source) -> bool:
    """Whether it is DiskANN's layout: a count of rows, their length, and the values."""
    rows, dim = _words(source, 2)
    held = os.path.getsize(source.path) - 8
    fits = rows * dim > 0 and held in (rows * dim, 2 * rows * dim, 4 * rows * dim)
    return fits or suffix(source) in COUNTED_TYPES


def read_counted(source: Source) -> Blocks:
    source.refuse_select()
    rows, dim = _words(source, 2)
    held = os.path.getsize(source.path) - 8
    if suffix(source) not in COUNTED_TYPES and held != 4 * rows * dim:
        raise FormatError(
            f"its {rows} x {dim} values are not float32, and a DiskANN file does not say what "
            "they are; end its name in .i8bin, .u8bin or .f16bin"
        )
    dtype = np.dtype(COUNTED_TYPES.get(suffix(source)) or _four_byte_type(source, 8, dim))
    if not dim or held != rows * dim * dtype.itemsize:
        raise FormatError(f"its header gives {rows} x {dim} values, but {held} bytes follow")
    for block in _rows(source, 8, dim * dtype.itemsize):
        yield block.view(dtype)


def read_raw(source: Source) -> Blocks:
    if source.dim is None:
        raise FormatError(
            "its format is not known, or it is truncated; if it is raw float32, "
            f"give the length of a row with {source.option_style.format('dim', 'N')}"
        )
    source.refuse_select()
    # A header's words and counts, and values of another type, make floats of absurd sizes.
    sizes = abs(np.fromfile(source.path, "<f4", 1024))
    sizes = sizes[np.isfinite(sizes)]
    is_absurd = np.any((sizes > 2.0**60) | ((sizes > 0) & (sizes < 2.0**-120)))
    if is_absurd and suffix(source) not in RAW_SUFFIXES:
        raise FormatError(
            "its format is not known, and it starts with a header or with values that are not "
            "float32; if it is raw float32 after all, end its name in .f32"
        )
    for block in _rows(source, 0, 4 * source.dim):
        yield block.view("<f4")


def _word2vec_rows(source: Source) -> Iterator[tuple[str, Any]]:
    """gensim reads this layout too, but only whole, and without the rows of repeated words."""
    with open(source.path, "rb") as file:
        count, dim = map(int, file.readline().split())
        check_width(dim)
        if count * 4 * dim > os.path.getsize(source.path):
            raise FormatError(f"it is truncated: its header gives {count} x {dim} values")
        for row in range(count):
            for _ in range(LONGEST_WORD):
                if file.read(1) in (b" ", b""):
                    break
            values = file.read(4 * dim)
            if len(values) < 4 * dim:
                raise FormatError(f"it is truncated: it has {row} of its {count} rows")
            yield f"row {row}", np.frombuffer(values, "<f4")
        if file.read(8).strip():
            raise FormatError(f"more follows the {count} rows that its header gives")


def read_word2vec(source: Source) -> Blocks:
    source.refuse_select()
    return stacked(_word2vec_rows(source))
