"""Reading vectors from the files that people have. A file's content tells its format."""

import gzip
import os
import re
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from .. import _checks
from ..errors import Error, FormatError, OutOfMemoryError, file_error
from . import arrays, binary, columnar, json_text, table
from .source import Blocks, Source, as_float32, check_width

Reader = Callable[[Source], Blocks]
#: A gzip file may unpack to the larger of this many bytes and this many times its size.
MOST_UNPACKED_BYTES = 1 << 28
MOST_UNPACKED_RATIO = 100


def _read_gzip(source: Source) -> Blocks:
    most = max(MOST_UNPACKED_BYTES, MOST_UNPACKED_RATIO * os.path.getsize(source.path))
    suffix = os.path.splitext(re.sub(r"(?i)\.gz$", "", source.path))[1]
    with gzip.open(source.path) as packed, tempfile.NamedTemporaryFile(suffix=suffix) as unpacked:
        while data := packed.read(1 << 20):
            if unpacked.tell() + len(data) > most:
                raise FormatError(f"it unpacks to more than {most} bytes; unpack it first")
            unpacked.write(data)
        unpacked.flush()
        source.path = unpacked.name
        if (reader := _identify(source)) is _read_gzip:
            raise FormatError("it is compressed twice; unpack it first")
        yield from reader(source)


SIGNATURES: list[tuple[bytes, Reader | str]] = [
    (rb"\x93NUMPY", arrays.read_npy),
    (rb"PK(\x03\x04|\x05\x06)", arrays.read_npz),
    (rb"\x89HDF\r\n", arrays.read_hdf5),
    (rb"PAR1\x15", columnar.read_parquet),
    (rb"ARROW1\0|\xff{4}..\0\0", columnar.read_arrow),
    (rb'.{3}\0{5}\{\s*["}]', arrays.read_safetensors),
    (rb"I(x[A-Z]|w[A-Z]|HN)\w..\0\0", arrays.read_faiss),
    (rb"CGRTINDX", "it is a cgrt index, not a file of vectors"),
    (rb"version https://git-lfs", "it is a Git LFS pointer; fetch the file with git lfs pull"),
    (rb"MATLAB \d\.\d MAT", "it is a MATLAB file; save its matrix as .npy or CSV"),
    (rb"SQLite format 3", "it is an SQLite database; export its vectors as CSV or JSON"),
    (rb"(?i)\s*<(!doctype|html|\?xml)", "it is a web page or XML, not a file of vectors"),
    (rb"\x1f\x8b\x08", _read_gzip),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd", "it is compressed; unpack it first"),
    (rb"\xff\xfe([\t-~]\0){4}|\xfe\xff(\0[\t-~]){4}", "it is UTF-16 text; save it as UTF-8"),
]
SUFFIXES: dict[str, Reader] = {
    **dict.fromkeys([".csv", ".tsv"], table.read_table),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_text.read_json),
    **dict.fromkeys([*binary.VECS_TYPES, *binary.COUNTED_TYPES], binary.read_values),
}


def _identify(source: Source) -> Reader:
    if os.path.isdir(source.path):
        return columnar.read_parquet
    if not os.path.isfile(source.path) and os.path.exists(source.path):
        raise FormatError("it is not a regular file")
    with open(source.path, "rb") as file:
        start = file.read(1 << 16)
    if not start:
        raise FormatError("the file is empty")
    for signature, reader in SIGNATURES:
        if re.match(signature, start, re.S):
            if isinstance(reader, str):
                raise FormatError(reader)
            return reader
    if source.suffix in SUFFIXES:
        return SUFFIXES[source.suffix]
    # Word lists from the web hold a few control codes. Of a float's bytes, one in 20 is one.
    is_text = 200 * len(re.findall(rb"[\0-\x08\x0e-\x19]", start)) < len(start) and 0 not in start
    if is_text and source.suffix not in binary.RAW_SUFFIXES:
        is_json = re.match(rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[)', start)
        return json_text.read_json if is_json else table.read_table
    return binary.read_word2vec if re.match(rb"\d+ \d+\s*\n", start) else binary.read_values


def read_blocks(source: Source) -> Iterator[NDArray[np.float32]]:
    """Yields a file's rows a few megabytes at a time. Errors do not name the file."""
    rows = width = 0
    try:
        for block in _identify(source)(source):
            if block.dtype.kind not in "fiu":
                raise FormatError(f"its values are {block.dtype}; use floats or integers")
            width = width or block.shape[1]
            check_width(width)
            if block.shape[1] != width:
                raise FormatError(f"row {rows} has {block.shape[1]} values, but row 0 has {width}")
            if source.dim not in (None, width):
                raise FormatError(f"its rows have {width} values, not {source.dim}")
            yield as_float32(block, block.dtype.kind != "f" and block.dtype.itemsize > 2)
            rows += len(block)
        if not width:
            raise FormatError("it holds no vectors")
    except Error:
        raise
    except MemoryError:
        raise OutOfMemoryError("it is damaged, or there is too little memory to read it") from None
    except Exception as problem:
        if isinstance(problem, OSError) and problem.errno:
            raise file_error(os.strerror(problem.errno), problem.errno) from None
        # Each library has its own exceptions for a damaged file.
        raise FormatError(f"it is damaged: {' '.join(str(problem).split())}") from problem


def read_vectors(
    path: _checks.FilePath, select: str | None = None, dim: int | None = None
) -> NDArray[np.float32]:
    """Returns the vectors of a file as float32 rows.

    It reads .npy, .npz, safetensors, Parquet, Arrow, HDF5, FAISS, word2vec, GloVe, JSON, JSON
    lines, CSV, TSV, .fvecs and its kin, DiskANN files and raw float32, each also in gzip, and a
    folder of Parquet shards.

    `select` names the array or column to take where there are several, or a range of columns as
    "FIRST:LAST". `dim` is the length of a row: raw floats need it, and other files must match it.
    Raises FormatError for a file that is damaged or ambiguous. Pickles are never loaded.
    """
    name = os.fsdecode(_checks.c_path(path))
    if select is not None:
        _checks.c_text("select", select)
    source = Source(name, select, None if dim is None else _checks.whole("dim", dim, 1, 1 << 30))
    # A bytearray grows in place, so the rows are never held twice.
    values, width = bytearray(), 0
    try:
        for block in read_blocks(source):
            values += block.tobytes()
            width = block.shape[1]
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise
    return np.frombuffer(values, np.float32).reshape(-1, width)
