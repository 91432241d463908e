"""From a file in the page cache to the GPU."""

import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
from harness import NO_TIMEOUT, U64, Library
from results import Result

BYTES = 2 << 30


def median_seconds(call: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def file_to_gpu(library: Library) -> Result:
    contents = torch.randint(0, 256, (BYTES,), dtype=torch.uint8, device="cuda")
    host = contents.cpu()
    stream = library.stream("cuda")
    context = library.contexts[stream.value]
    buffer = library.make("buffer_create", context, library.struct("buffer_config", size=BYTES))
    ring = library.make("ring_create", context, None)
    with tempfile.TemporaryFile() as source:
        host.numpy().tofile(source)
        os.fsync(source.fileno())
        file = library.make("file_wrap", source.fileno(), 0)
        done, count = (U64 * 3)(), U64()

        def by_ring() -> None:
            library.call("ring_read", ring, buffer, 0, file, 0, BYTES, 0)
            library.call("ring_submit", ring)
            library.call("ring_wait", ring, 1, 1, NO_TIMEOUT, 24, done, ctypes.byref(count))

        def by_pread() -> None:
            for start in range(0, BYTES, 1 << 30):
                os.preadv(source.fileno(), [host.numpy()[start : start + (1 << 30)]], start)
            contents.copy_(host)
            torch.cuda.synchronize()

        ours = BYTES / median_seconds(by_ring, 9) / 1e9
        peer = BYTES / median_seconds(by_pread, 1) / 1e9
    info = library.struct("buffer_info")
    library.call("buffer_get_info", buffer, info)
    layout = {"shape": (BYTES,), "typestr": "|u1", "data": (info.address, False), "version": 2}
    arrived = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device="cuda")
    right = done[1] == BYTES and torch.equal(arrived, contents)
    for kind, handle in ("file", file), ("ring", ring), ("buffer", buffer), ("stream", stream):
        library.destroy(kind, handle)
    if not right:
        raise RuntimeError("the buffer does not hold the file")
    return Result(ours, "GB/s", ours, peer, "GB/s")
