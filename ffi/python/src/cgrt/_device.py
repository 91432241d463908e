"""One context for each device that the process uses, made on first use."""

import os
import re
import threading
from typing import Any, TypedDict

from ._native import check, handle, lib, sized, text
from .errors import ArgumentError


class DeviceInfo(TypedDict):
    device: str
    name: str
    memory_bytes: int
    fallback_reason: str | None


class ThreadStream(threading.local):
    """Each thread has a stream of its own, so that none waits for another's calls."""

    def __init__(self, context: Any) -> None:
        self.stream = handle("stream", lib.cgrt_stream_create, context, lib.CGRT_ROLE_SIMILARITY)


class Device:
    def __init__(self, backend: int, ordinal: int) -> None:
        config = sized("context_config", backend=backend, device=ordinal)
        self.context = handle("context", lib.cgrt_context_create, config)
        self._info = sized("device_info")
        check(lib.cgrt_context_get_device_info(self.context, self._info))
        is_cuda = lib.cgrt_context_get_backend(self.context) == lib.CGRT_BACKEND_CUDA
        #: The GPU's number, or None for the CPU.
        self.gpu: int | None = self._info.ordinal if is_cuda else None
        self.name = "cpu" if self.gpu is None else f"cuda:{self.gpu}"
        self.threads = ThreadStream(self.context)
        #: The wrappers of CUDA streams that are never destroyed, by address. Scratch memory is
        #: reused at once only on a wrapper that stays.
        self.lasting_streams: dict[int, Any] = {}
        self._pools: list[Any] = []

    @property
    def pool(self) -> Any:
        """For the copies of host arrays that a GPU kernel needs. It keeps nothing between calls."""
        if not self._pools:
            limits = {"initial_size": 0, "reserve": 0, "max_size": self._info.total_memory}
            config = sized("pool_config", release_threshold=0, **limits)
            # Threads that race all use the first, with no lock for a forked child to inherit.
            self._pools.append(handle("pool", lib.cgrt_pool_create, self.context, config))
        return self._pools[0]

    def describe(self) -> DeviceInfo:
        return {
            "device": self.name,
            "name": text(self._info.name),
            "memory_bytes": self._info.total_memory,
            "fallback_reason": text(lib.cgrt_context_get_fallback_reason(self.context)) or None,
        }


_devices: dict[str | None, Device] = {}
# A context does not survive fork().
os.register_at_fork(after_in_child=_devices.clear)


def get_device(device: object) -> Device:
    """Takes None, "cpu", "cuda", "cuda:N" or a torch.device."""
    name = None if device is None else str(device)
    if name not in _devices:
        match = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", name or "")
        if name is not None and not match:
            raise ArgumentError(f"device is {name!r}; use 'cpu', 'cuda', 'cuda:N' or None")
        forced = lib.CGRT_BACKEND_CPU if name == "cpu" else lib.CGRT_BACKEND_CUDA
        made = Device(
            lib.CGRT_BACKEND_AUTO if name is None else forced,
            int(match[1]) if match and match[1] else -1,
        )
        _devices[name] = _devices.setdefault(made.name, made)
    return _devices[name]


def info(device: str | None = None) -> DeviceInfo:
    """Describes the device in use: `device`, `name`, `memory_bytes` and `fallback_reason`."""
    return get_device(device).describe()
