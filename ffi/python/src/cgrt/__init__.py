"""Exact vector search and embedding kernels, on an NVIDIA GPU or on the CPU.

>>> index = cgrt.Index(dim=2)
>>> index.add([7, 8], [[1, 0], [0, 1]])
>>> scores, ids = index.search([0.9, 0.1], k=1)
"""

import importlib
import os
import threading
from typing import TYPE_CHECKING

from .errors import (
    ArgumentError,
    ArgumentTypeError,
    ConflictError,
    DeviceError,
    Error,
    FileError,
    ForkedError,
    FormatError,
    MissingFileError,
    MissingIdError,
    OutOfMemoryError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from cgrt_torch import use_in_cupy, use_in_torch

    from ._device import info
    from ._filters import IdSet
    from ._native import __version__
    from ._schema import Space
    from ._types import Graph
    from .collection import Collection, Hit, Record
    from .formats import read_vectors
    from .index import Index, knn, lock_file
    from .kernels import Fusion, Hopfield, Similarity, fuse, hopfield, similarity

#: The id that pads a list of hits.
NO_ID = 2**64 - 1

# These load on first use, so that the command starts at once, and converts without the library.
_HOMES = {
    "Collection": ".collection",
    "Fusion": ".kernels",
    "Graph": "._types",
    "Hit": ".collection",
    "Hopfield": ".kernels",
    "IdSet": "._filters",
    "Index": ".index",
    "Record": ".collection",
    "Similarity": ".kernels",
    "Space": "._schema",
    "__version__": "._native",
    "fuse": ".kernels",
    "hopfield": ".kernels",
    "info": "._device",
    "knn": ".index",
    "lock_file": ".index",
    "read_vectors": ".formats",
    "similarity": ".kernels",
    "use_in_cupy": "cgrt_torch",
    "use_in_torch": "cgrt_torch",
}

__all__ = [
    "NO_ID",
    "ArgumentError",
    "ArgumentTypeError",
    "Collection",
    "ConflictError",
    "DeviceError",
    "Error",
    "FileError",
    "ForkedError",
    "FormatError",
    "Fusion",
    "Graph",
    "Hit",
    "Hopfield",
    "IdSet",
    "Index",
    "MissingFileError",
    "MissingIdError",
    "OutOfMemoryError",
    "Record",
    "Similarity",
    "Space",
    "UnsupportedError",
    "__version__",
    "fuse",
    "hopfield",
    "info",
    "knn",
    "lock_file",
    "read_vectors",
    "similarity",
    "use_in_cupy",
    "use_in_torch",
]

# fork() waits for a module that another thread is loading. The child would wait for it for ever.
_loading = threading.RLock()
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'cgrt' has no attribute {name!r}")
        with _loading:
            globals()[name] = getattr(importlib.import_module(_HOMES[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
