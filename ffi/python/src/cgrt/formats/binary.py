"""Layouts that are little more than their values: *vecs, DiskANN, raw floats and word2vec."""

import os

import numpy as np

from ..errors import FormatError
from .arrays import NO_PICKLES
from .source import Blocks, Source, check_width, spans

VECS_TYPES = {".fvecs": "<f4", ".ivecs": "<i4", ".bvecs": "u1"}
COUNTED_TYPES = {".fbin": "<f4", ".ibin": "<i4", ".u8bin": "u1", ".i8bin": "i1", ".f16bin": "<f2"}
RAW_SUFFIXES = ".f32", ".raw"


def _rows(source: Source, start: int, dim: int, dtype: str, has_lengths: bool = False) -> Blocks:
    check_width(dim)
    row = np.dtype([("length", "<u4", (int(has_lengths),)), ("values", dtype, (dim,))])
    count, rest = divmod(os.path.getsize(source.path) - start, row.itemsize)
    if rest:
        raise FormatError(
            f"{rest} bytes are left after {count} rows of {row.itemsize} bytes; "
            "it is truncated, or its rows have another length"
        )
    for span in spans((count, dim)):
        offset = start + span.start * row.itemsize
        block = np.fromfile(source.path, row, span.stop - span.start, offset=offset)
        if np.any(block["length"] != dim):
            raise FormatError(f"its rows differ in length; the first has {dim} values")
        yield block["values"]


def _word(source: Source, offset: int) -> int:
    """0 past the file's end."""
    return int(np.fromfile(source.path, "<u4", 1, offset=offset).sum())


def _four_byte_type(source: Source, offset: int, dim: int) -> str:
    """Small integers would be denormal as floats, which no embedding is throughout."""
    values = np.fromfile(source.path, "<i4", dim, offset=offset)
    return "<i4" if values.any() and np.all(abs(values.astype(np.int64)) < 1 << 23) else "<f4"


def _counted_rows(source: Source, rows: int, dim: int, held: int) -> Blocks:
    if source.suffix not in COUNTED_TYPES and held != 4 * rows * dim:
        raise FormatError(
            f"its {rows} x {dim} values are not float32, and a DiskANN file does not say what "
            "they are; end its name in .i8bin, .u8bin or .f16bin"
        )
    dtype = COUNTED_TYPES.get(source.suffix) or _four_byte_type(source, 8, dim)
    if held != rows * dim * np.dtype(dtype).itemsize:
        raise FormatError(f"its header gives {rows} x {dim} values, but {held} bytes follow")
    return _rows(source, 8, dim, dtype)


def _raw_rows(source: Source) -> Blocks:
    if source.dim is None:
        raise FormatError(
            "its format is not known, or it is truncated; if it is raw float32, give the length "
            f"of a row with {source.option_style.format('dim', 'N')}; {NO_PICKLES}"
        )
    # A header's words and counts, and values of another type, make floats of absurd sizes.
    sizes = abs(np.fromfile(source.path, "<f4", 1024))
    sizes = sizes[np.isfinite(sizes) & (sizes != 0)]
    if np.any((sizes > 2.0**60) | (sizes < 2.0**-120)) and source.suffix not in RAW_SUFFIXES:
        raise FormatError(
            "its format is not known, and it starts with a header or with values that are not "
            "float32; if it is raw float32 after all, end its name in .f32"
        )
    return _rows(source, 0, source.dim, "<f4")


def read_values(source: Source) -> Blocks:
    """DiskANN starts with a count of rows and their length. In *vecs, each row has its length."""
    source.refuse_select()
    size = os.path.getsize(source.path)
    first, second = _word(source, 0), _word(source, 4)
    if source.suffix in VECS_TYPES:
        return _rows(source, 0, first, VECS_TYPES[source.suffix], has_lengths=True)
    is_counted = first and second and size - 8 in [first * second * each for each in (1, 2, 4)]
    if is_counted or source.suffix in COUNTED_TYPES:
        return _counted_rows(source, first, second, size - 8)
    for width in 4, 1:
        row = 4 + first * width
        if first and size % row == 0 and _word(source, size - row) == first:
            dtype = _four_byte_type(source, 4, first) if width == 4 else "u1"
            return _rows(source, 0, first, dtype, has_lengths=True)
    return _raw_rows(source)


def read_word2vec(source: Source) -> Blocks:
    """gensim reads this layout too, but only whole, and without the rows of repeated words."""
    source.refuse_select()
    with open(source.path, "rb") as file:
        count, dim = map(int, file.readline().split())
        for span in spans((count, dim)):
            block = np.empty((span.stop - span.start, dim), "<f4")
            for row in block:
                while file.read(1) not in (b" ", b""):
                    pass
                if file.readinto(row) < row.nbytes:
                    raise FormatError(f"it is truncated: its header gives {count} x {dim} values")
            yield block
        if file.read(8).strip():
            raise FormatError(f"more follows the {count} rows that its header gives")
