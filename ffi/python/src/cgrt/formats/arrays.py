"""Files of arrays, each read by its own library: NumPy, safetensors, HDF5 and FAISS.

A mapped file is opened again for each block, so that the pages that were read leave the process.
"""

import math
import shutil
import tempfile
import zipfile
from typing import IO, Any

import numpy as np

from ..errors import FormatError
from .columns import doubt_about, refuse_doubt
from .source import Blocks, Source, require, spans

PICKLE_REFUSAL = "it holds a pickle, which is never loaded; save the vectors with numpy.save"


def _npy_layout(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _npy_blocks(path: str) -> Blocks:
    with open(path, "rb") as file:
        shape, _, dtype = _npy_layout(file)
    if dtype.hasobject:
        raise FormatError(PICKLE_REFUSAL)
    for span in spans(shape):
        yield np.array(np.load(path, mmap_mode="r")[span], ndmin=2)


def read_npy(source: Source) -> Blocks:
    source.refuse_select()
    return _npy_blocks(source.path)


def read_npz(source: Source) -> Blocks:
    with zipfile.ZipFile(source.path) as archive, tempfile.NamedTemporaryFile() as unpacked:
        shapes = {}
        has_pickle = any(name.endswith(".pkl") for name in archive.namelist())
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as member:
                    shape, _, dtype = _npy_layout(member)
                has_pickle |= dtype.hasobject
                if dtype.kind in "fiu":
                    shapes[name.removesuffix(".npy")] = shape
        if has_pickle and not shapes:
            raise FormatError(PICKLE_REFUSAL)
        if not shapes:
            raise FormatError("it is a zip archive with no NumPy array of numbers; unpack it")
        chosen = source.choose_array(shapes)
        unread = {name.removesuffix(".npy") for name in archive.namelist()} - set(shapes)
        refuse_doubt(source, {name: doubt_about(name, []) for name in unread}, chosen, False)
        with archive.open(chosen + ".npy") as member:
            shape, _, dtype = _npy_layout(member)
            held = archive.getinfo(member.name).file_size - member.tell()
            if held != math.prod(shape) * dtype.itemsize:
                raise FormatError(f"{member.name} has the shape {shape}, but {held} bytes")
            member.seek(0)
            shutil.copyfileobj(member, unpacked)
        unpacked.flush()
        yield from _npy_blocks(unpacked.name)


def read_safetensors(source: Source) -> Blocks:
    safetensors = require("safetensors")
    require("ml_dtypes")  # It gives NumPy bfloat16.
    with safetensors.safe_open(source.path, "numpy") as file:
        names = file.keys()
        types = {name: file.get_slice(name).get_dtype() for name in names}
        numeric = [name for name in names if types[name] != "BOOL"]
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in numeric}
    name = source.choose_array(shapes)
    if types[name].startswith(("F4", "F6_", "F8")):
        raise FormatError(f'"{name}" holds {types[name]}; save it with 16 bits or more')
    for span in spans(shapes[name]):
        with safetensors.safe_open(source.path, "numpy") as file:
            block = file.get_slice(name)[span] if span.stop else np.empty(shapes[name])
        yield np.atleast_2d(block.astype(np.float32) if block.dtype.name == "bfloat16" else block)


def read_hdf5(source: Source) -> Blocks:
    h5py = require("h5py")
    shapes = {}

    def note(name: str, item: Any) -> None:
        # The values of an external or virtual data set are in other files, which it could name.
        is_plain = isinstance(item, h5py.Dataset) and not item.external and not item.is_virtual
        if is_plain and item.dtype.kind in "fiu" and item.shape:
            shapes[name] = item.shape

    with open(source.path, "rb") as opened, h5py.File(opened) as file:
        file.visititems(note)
        dataset = file[source.choose_array(shapes)]
        # HDF5 makes up the values of whatever was never written.
        if dataset.size and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
            sizes = zip(dataset.shape, dataset.chunks or dataset.shape, strict=True)
            chunks = math.prod(-(-size // chunk) for size, chunk in sizes)
            if not dataset.chunks or dataset.id.get_num_chunks() < chunks:
                raise FormatError(f'some rows of "{dataset.name}" were never written')
        for span in spans(dataset.shape):
            yield np.atleast_2d(dataset[span])


def _open_faiss(source: Source) -> tuple[Any, Any]:
    """The file's index, which owns all of its memory, and the index in it that holds the rows."""
    faiss = require("faiss")
    whole = faiss.read_index(source.path, faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
    inner = faiss.downcast_index(whole.index) if hasattr(whole, "id_map") else whole
    if isinstance(inner, faiss.IndexHNSWFlat):
        inner = faiss.downcast_index(inner.storage)
    if not isinstance(inner, faiss.IndexFlat) and type(inner) is not faiss.IndexIVFFlat:
        raise FormatError(
            f"it is a FAISS {type(inner).__name__}; only Flat, HNSWFlat and IVFFlat are read, "
            "which keep their rows exactly"
        )
    return whole, inner


def _inverted_rows(index: Any) -> tuple[Any, Any]:
    """The ids and the rows of an IVFFlat, by rising id."""
    faiss = require("faiss")
    lists = faiss.downcast_InvertedLists(index.invlists)
    if not isinstance(lists, faiss.ArrayInvertedLists):
        raise FormatError("its FAISS lists are in another file")
    ids, rows = [np.empty(0, np.int64)], [np.empty(0, np.uint8)]
    for number in range(lists.nlist):
        if size := lists.list_size(number):
            ids.append(faiss.rev_swig_ptr(lists.get_ids(number), size))
            rows.append(faiss.rev_swig_ptr(lists.get_codes(number), size * lists.code_size))
    order = np.argsort(np.concatenate(ids), kind="stable")
    return np.concatenate(ids)[order], np.concatenate(rows).view("f4").reshape(-1, index.d)[order]


def read_faiss(source: Source) -> Blocks:
    source.refuse_select()
    faiss = require("faiss")
    whole, inner = _open_faiss(source)
    metrics = {faiss.METRIC_L2: "l2", faiss.METRIC_INNER_PRODUCT: "dot"}
    source.beside.metric = metrics.get(whole.metric_type, f"FAISS's metric {whole.metric_type}")
    ids = faiss.vector_to_array(whole.id_map) if hasattr(whole, "id_map") else None
    if isinstance(inner, faiss.IndexFlat):
        for span in spans((inner.ntotal, inner.d)):
            whole, inner = _open_faiss(source)
            count = span.stop - span.start
            yield inner.reconstruct_n(span.start, count) if count else np.empty((0, inner.d))
    else:
        own, rows = _inverted_rows(inner)
        ids = own if ids is None else ids[own]
        ids = None if np.array_equal(ids, np.arange(len(ids))) else ids
        yield from (rows[span] for span in spans(rows.shape))
    source.beside.ids = ids
