"""Files of arrays, each read by its own library: NumPy, safetensors, HDF5 and FAISS.

A mapped file is opened again for each block, so that the pages that were read leave the process.
"""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from ..errors import FormatError
from .cells import Content, Kind, content_of
from .columns import choose_array
from .source import Blocks, Source, require, spans

NO_PICKLES = "pickles are never loaded, so save the vectors with numpy.save"


def _choose(source: Source, shapes: dict[str, tuple[int, ...]], read: Callable[[str], Any]) -> str:
    """Names the array of vectors. Flat arrays are the file's columns, and () holds no numbers."""
    source.require_columns([name for name, shape in shapes.items() if len(shape) == 1])
    for name, values in source.columns.items():
        values += read(name).tolist()
    contents = {
        n: Content(Kind.FRACTIONS, s) if s else content_of(n, []) for n, s in shapes.items()
    }
    return choose_array(source, contents)


def _npy_layout(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(file) == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _npy_blocks(path: str) -> Blocks:
    with open(path, "rb") as file:
        shape, _, dtype = _npy_layout(file)
    if dtype.hasobject:
        raise FormatError("it holds Python objects; " + NO_PICKLES)
    for span in spans(shape):
        yield np.array(np.load(path, mmap_mode="r")[span], ndmin=2)


def read_npy(source: Source) -> Blocks:
    source.refuse_select()
    return _npy_blocks(source.path)


def read_npz(source: Source) -> Blocks:
    with zipfile.ZipFile(source.path) as archive, tempfile.NamedTemporaryFile() as unpacked:
        names = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        layouts = {name: _npy_layout(archive.open(name + ".npy")) for name in names}
        shapes = {n: s if dtype.kind in "fiu" else () for n, (s, _, dtype) in layouts.items() if s}
        if not any(shapes.values()):
            raise FormatError("it is a zip archive with no NumPy array of numbers; " + NO_PICKLES)
        chosen = _choose(source, shapes, lambda name: np.load(archive.open(name + ".npy")))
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
        types = {name: file.get_slice(name).get_dtype() for name in list(file.keys())}
        shapes = {n: tuple(file.get_slice(n).get_shape()) for n in types if types[n] != "BOOL"}
        name = _choose(source, shapes, file.get_tensor)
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
        if isinstance(item, h5py.Dataset) and item.shape:
            # The values of an external or virtual data set are in other files, which it could name.
            is_plain = item.dtype.kind in "fiu" and not item.external and not item.is_virtual
            shapes[name] = item.shape if is_plain else ()

    with open(source.path, "rb") as opened, h5py.File(opened) as file:
        file.visititems(note)
        dataset = file[_choose(source, shapes, lambda name: file[name][()])]
        # HDF5 makes up the values of whatever was never written.
        if dataset.size and dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED:
            sizes = zip(dataset.shape, dataset.chunks or dataset.shape, strict=True)
            chunks = math.prod(-(-size // chunk) for size, chunk in sizes)
            if not dataset.chunks or dataset.id.get_num_chunks() < chunks:
                raise FormatError(f'some rows of "{dataset.name}" were never written')
        for span in spans(dataset.shape):
            yield np.atleast_2d(dataset[span])


def read_faiss(source: Source) -> Blocks:
    source.refuse_select()
    faiss = require("faiss")

    def opened() -> tuple[Any, Any]:
        """The file's index, which owns all of its memory, and the one in it that has the rows."""
        whole = faiss.read_index(source.path, faiss.IO_FLAG_MMAP_IFC | faiss.IO_FLAG_READ_ONLY)
        inner = faiss.downcast_index(whole.index) if hasattr(whole, "id_map") else whole
        is_graph = isinstance(inner, faiss.IndexHNSWFlat)
        return whole, faiss.downcast_index(inner.storage) if is_graph else inner

    whole, inner = opened()
    metrics = {faiss.METRIC_L2: "l2", faiss.METRIC_INNER_PRODUCT: "dot"}
    source.metric = metrics.get(whole.metric_type, f"FAISS's metric {whole.metric_type}")
    source.ids = faiss.vector_to_array(whole.id_map) if hasattr(whole, "id_map") else None
    if isinstance(inner, faiss.IndexFlat):
        for span in spans((inner.ntotal, inner.d)):
            whole, inner = opened()
            count = span.stop - span.start
            yield inner.reconstruct_n(span.start, count) if count else np.empty((0, inner.d))
    elif type(inner) is faiss.IndexIVFFlat:
        if not isinstance(faiss.downcast_InvertedLists(inner.invlists), faiss.ArrayInvertedLists):
            raise FormatError("its FAISS lists are in another file")
        get_list = require("faiss.contrib.inspect_tools").get_invlist
        lists = (get_list(inner.invlists, number) for number in range(inner.nlist))
        own, rows = map(np.concatenate, zip(*lists, strict=True))
        order = np.argsort(own, kind="stable")
        ids = own[order] if source.ids is None else source.ids[own[order]]
        source.ids = None if np.array_equal(ids, np.arange(len(ids))) else ids
        yield from (rows[order[span]].view("f4") for span in spans((len(rows), inner.d)))
    else:
        raise FormatError(
            f"it is a FAISS {type(inner).__name__}; only Flat, HNSWFlat and IVFFlat are read, "
            "which keep their rows exactly"
        )
