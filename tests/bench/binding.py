"""Just enough of libcgrt, through ctypes, to time it."""

import ctypes
from pathlib import Path
from typing import Any

U32, U64, DOUBLE, POINTER = ctypes.c_uint32, ctypes.c_uint64, ctypes.c_double, ctypes.c_void_p
BACKENDS = {"cuda": 1, "cpu": 2}
PATHS = {"auto": 0, "hopper": 1, "portable": 2, "library": 3}
SIMILARITY_ROLE = 2
NO_TIMEOUT = 2**63 - 1


def _struct(*groups: tuple[str, Any]) -> Any:
    fields = [(name, kind) for names, kind in groups for name in names.split()]
    return type("Struct", (ctypes.Structure,), {"_fields_": [("struct_size", U64), *fields]})


STRUCTS = {
    "context_config": _struct(
        ("worker_threads", U64),
        ("backend fallback kernel_path device", U32),
        ("partition_count partition_sm_counts partition_fractions", U64),
        ("role_partitions", U32 * 8),
    ),
    "power_config": _struct(
        ("idle_threshold_ms min_active_ms sleep_threshold_ms", U64),
        ("efficiency_target throttled_fraction", DOUBLE),
        ("clock clock_data", U64),
    ),
    "power_metrics": _struct(
        ("seconds", DOUBLE * 4),
        ("busy_seconds efficiency watts joules", DOUBLE),
        ("transitions", U64),
        ("meets_target has_energy", U32),
    ),
    "buffer_config": _struct(("size id", U64), ("kind numa_node fallback flags", U32)),
    "buffer_info": _struct(("address size", U64), ("kind vendor device numa_node", U32)),
    "merge_desc": _struct(("list_count query_count k", U64), ("metric flags", U32)),
    "index_config": _struct(("dim", U64), ("metric storage", U32)),
    "index_info": _struct(("count dim bytes", U64), ("metric storage", U32)),
    "search_desc": _struct(
        ("query_count k query_ld candidate_ids candidate_count", U64), ("dtype flags", U32)
    ),
    "search_stats": _struct(("queries survivors full_scans", U64)),
    "similarity_desc": _struct(
        ("query_count corpus_count dim query_ld corpus_ld score_ld", U64),
        ("epsilon", DOUBLE),
        ("dtype flags", U32),
    ),
    "hopfield_desc": _struct(
        ("query_count pattern_count dim query_ld pattern_ld output_ld attention_ld steps", U64),
        ("beta", DOUBLE),
        ("dtype flags", U32),
    ),
    "fusion_desc": _struct(
        ("batch expert_count expert_dims output_dim input_expert_stride weight_expert_stride", U64),
        ("input_ld gate_ld weight_ld output_ld", U64),
        ("dtype flags", U32),
    ),
}


def _argument(value: Any) -> Any:
    """Tensors and arrays go by address, and structs by reference."""
    if hasattr(value, "data_ptr"):
        return POINTER(value.data_ptr())
    if hasattr(value, "ctypes"):
        return POINTER(value.ctypes.data)
    if isinstance(value, int):
        return U64(value)
    return ctypes.byref(value) if isinstance(value, ctypes.Structure) else value


class Library:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        # By stream, which keeps each alive.
        self.contexts: dict[int | None, Any] = {}
        self.native = ctypes.CDLL(str(prefix / "lib/libcgrt.so.0"))
        self.native.cgrt_error_get_message.restype = ctypes.c_char_p

    def call(self, name: str, *arguments: Any) -> None:
        self.invoke(getattr(self.native, f"cgrt_{name}"), *arguments)

    def invoke(self, function: Any, *arguments: Any) -> None:
        function.restype = POINTER
        if error := function(*map(_argument, arguments)):
            raise RuntimeError(self.native.cgrt_error_get_message(POINTER(error)).decode())

    def make(self, name: str, *arguments: Any) -> ctypes.c_void_p:
        handle = POINTER()
        self.call(name, *arguments, ctypes.byref(handle))
        return handle

    def destroy(self, kind: str, handle: ctypes.c_void_p) -> None:
        self.native[f"cgrt_{kind}_destroy"](handle)

    def struct(self, name: str, **fields: Any) -> Any:
        value = STRUCTS[name]()
        self.native[f"cgrt_{name}_init"](ctypes.byref(value), U64(ctypes.sizeof(value)))
        for field, setting in fields.items():
            setattr(value, field, setting)
        return value

    def stream(self, backend: str, path: str = "auto", native: int | None = None) -> Any:
        """A stream on a context of its own, which goes when the stream is destroyed."""
        config = self.struct("context_config", backend=BACKENDS[backend], kernel_path=PATHS[path])
        context = self.make("context_create", config)
        if native is None:
            stream = self.make("stream_get", context, SIMILARITY_ROLE)
        else:
            stream = self.make("stream_borrow", context, native)
        self.destroy("context", context)
        self.contexts[stream.value] = context
        return stream

    def index(self, stream: Any, dim: int, half: bool = False) -> Any:
        config = self.struct("index_config", dim=dim, storage=int(half))
        return self.make("index_create", self.contexts[stream.value], config)

    def survivors(self, index: Any, stream: Any) -> float:
        stats = self.struct("search_stats")
        self.call("index_get_search_stats", index, stream, stats)
        return float(stats.survivors / stats.queries)
