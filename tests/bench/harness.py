"""libcgrt for the benchmarks, which also pass its handles to C code of their own through ctypes.

Functions, structs and constants come from the Python package that is installed with the library.
"""

import ctypes
import functools
import importlib
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

U64, POINTER = ctypes.c_uint64, ctypes.c_void_p
PATHS = {"auto": 0, "hopper": 1, "portable": 2, "library": 3, "mma": 5}
NO_TIMEOUT = 2**63 - 1
MOST_TRAINING_SECONDS = 120


@functools.cache
def _mirror(declared: Any) -> Any:
    """The ctypes type for a cffi one. A pointer is a number."""
    if declared.kind == "struct":
        fields = [(name, _mirror(field.type)) for name, field in declared.fields]
        return type(declared.cname, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    if declared.kind == "array":
        return _mirror(declared.item) * declared.length
    if declared.kind == "primitive":
        return getattr(ctypes, "c_" + declared.cname.removesuffix("_t").strip("_").lower())
    return U64


def argument(value: Any) -> Any:
    """Tensors and arrays go by address, and structs by reference."""
    if hasattr(value, "data_ptr"):
        return POINTER(value.data_ptr())
    if hasattr(value, "ctypes"):
        return POINTER(value.ctypes.data)
    if isinstance(value, int):
        return U64(value)
    return ctypes.byref(value) if isinstance(value, ctypes.Structure) else value


def await_training(is_training: Callable[[], object]) -> None:
    """An index trains by itself, after its writes if not in them."""
    until = time.monotonic() + MOST_TRAINING_SECONDS
    while is_training():
        if time.monotonic() > until:
            raise RuntimeError(f"the index is still training after {MOST_TRAINING_SECONDS} s")
        time.sleep(0.001)


class Library:
    """The installed library, and the settings of this run."""

    def __init__(
        self, prefix: Path, is_smoke_test: bool = False, seed: int = 1, sweep_seconds: float = 0
    ) -> None:
        self.prefix, self.is_smoke_test = prefix, is_smoke_test
        self.seed, self.sweep_seconds = seed, sweep_seconds
        # By stream, which keeps each alive.
        self.contexts: dict[int | None, Any] = {}
        # Loaded first, so that the package finds this library and no other.
        self.native = ctypes.CDLL(str(prefix / "lib/libcgrt.so.0"))
        self.native.cgrt_error_get_message.restype = ctypes.c_char_p
        sys.path.insert(0, str(prefix / "share/cgrt"))
        self.declared = importlib.import_module("cgrt._native")

    def constant(self, name: str) -> int:
        """The value of CGRT_NAME."""
        return int(getattr(self.declared.lib, f"CGRT_{name.upper()}"))

    def struct_type(self, name: str) -> Any:
        return _mirror(self.declared.parser.typeof(f"cgrt_{name}"))

    def call(self, name: str, *arguments: Any) -> None:
        self.invoke(getattr(self.native, f"cgrt_{name}"), *arguments)

    def invoke(self, function: Any, *arguments: Any) -> None:
        function.restype = POINTER
        if error := function(*map(argument, arguments)):
            raise RuntimeError(self.native.cgrt_error_get_message(POINTER(error)).decode())

    def make(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        handle = POINTER()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle

    def destroy(self, kind: str, handle: ctypes.c_void_p) -> None:
        self.native[f"cgrt_{kind}_destroy"](handle)

    def struct(self, name: str, **fields: Any) -> Any:
        value = self.struct_type(name)()
        self.native[f"cgrt_{name}_init"](ctypes.byref(value), U64(ctypes.sizeof(value)))
        for field, setting in fields.items():
            setattr(value, field, setting)
        return value

    def stream(self, backend: str, path: str = "auto", native: int | None = None) -> Any:
        """A stream on a context of its own, which goes when the stream is destroyed."""
        config = self.struct(
            "context_config",
            backend=self.constant(f"backend_{backend}"),
            kernel_path=self.constant(f"kernel_path_{path}"),
        )
        context = self.make("context_create", config)
        if native is None:
            stream = self.make("stream_get", context, self.constant("role_similarity"))
        else:
            stream = self.make("stream_borrow", context, native)
        self.destroy("context", context)
        self.contexts[stream.value] = context
        return stream

    def index(self, stream: Any, dim: int, storage: str = "f32", metric: str = "cosine") -> Any:
        config = self.struct("index_config", dim=dim, metric=self.constant(f"metric_{metric}"))
        config.storage = self.constant(f"dtype_{storage}")
        return self.make("index_create", self.contexts[stream.value], config)

    def is_training(self, index: Any) -> bool:
        usage = self.struct("index_usage")
        self.call("index_get_usage", index, usage)
        return bool(usage.spaces_in_training)

    def survivors(self, index: Any, stream: Any) -> float:
        profile = self.struct("search_profile")
        self.call("index_get_search_profile", index, stream, profile)
        plans = "coarse", "fine", "product", "direct"
        return float(profile.rows_read / sum(getattr(profile, f"{it}_queries") for it in plans))
