"""Device time by graph replay, and the card's own limits. Importing this needs PyTorch."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from harness import Library

torch.backends.cuda.matmul.allow_tf32 = False
REPLAYS = 11
# A call this long is steady from its first replay, and needs few.
LONG_CALL_SECONDS, LONG_CALL_REPLAYS = 0.02, 3
FP32_LANES_PER_SM = 128


@functools.cache
def stream() -> Any:
    shared = torch.cuda.Stream()
    torch.cuda.set_stream(shared)
    return shared


@contextmanager
def borrowed(library: Library, path: str = "auto") -> Iterator[Any]:
    """The stream that PyTorch uses, as a cgrt stream."""
    ours = library.stream("cuda", path, stream().cuda_stream)
    try:
        yield ours
    finally:
        torch.cuda.synchronize()
        library.destroy("stream", ours)


def replay_us(call: Callable[[], object], calls: int) -> float:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()
    torch.cuda.synchronize()
    begun = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    is_long = calls == 1 and time.perf_counter() - begun > LONG_CALL_SECONDS
    replays = LONG_CALL_REPLAYS if is_long else REPLAYS
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    torch.cuda._sleep(400_000)  # lets the host get ahead, so that it is not what is timed
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in zip(events, events[1:], strict=False)]
    return float(statistics.median(times)) * 1e3 / calls


def device_us(call: Callable[[], object]) -> tuple[float, float]:
    """The median time of a call in a graph of up to 20 of them, and in a graph of its own."""
    call()
    alone = replay_us(call, 1)
    calls = min(20, int(2000 / alone))
    return (replay_us(call, calls) if calls > 1 else alone), alone


def clock_us(call: Callable[[], object], warm_up_seconds: float = 0.03) -> float:
    """For calls that no graph can capture: the clock's median time for one of several in a row."""

    def in_a_row(calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / calls

    warm_until = time.perf_counter() + warm_up_seconds
    while time.perf_counter() < warm_until:
        in_a_row(1)
    calls = min(20, int(20_000 / in_a_row(1)) + 1)
    return statistics.median(in_a_row(calls) for _ in range(5))


def rows(count: int, dim: int, offset: float = 0.0) -> Any:
    """Unit rows. An offset of 2 gives them a median cosine of 0.8, as real embeddings have."""
    stream()
    direction = torch.randn(dim, generator=torch.Generator().manual_seed(dim)).cuda()
    values = torch.randn(count, dim, device="cuda").add_(direction, alpha=offset)
    return values.div_(values.norm(dim=1, keepdim=True))


@functools.cache
def limits() -> dict[str, float]:
    """Bytes and operations a microsecond: by the clocks, and by a large fp16 product."""
    card = torch.cuda.get_device_properties(0)
    square = rows(8192, 8192).half()
    return {
        "bytes": card.memory_clock_rate / 1e3 * card.memory_bus_width / 4,
        "fp32": card.clock_rate / 1e3 * card.multi_processor_count * FP32_LANES_PER_SM * 2,
        "fp16": 2 * 8192**3 / device_us(lambda: square @ square)[0],
    }


def floor_us(byte_count: float, operations: float, path: str = "auto") -> float:
    on_tensor_cores = path in ("auto", "hopper", "mma")
    rate = limits()["fp16"] / 3 if on_tensor_cores else limits()["fp32"]
    return max(byte_count / limits()["bytes"], operations / rate)
