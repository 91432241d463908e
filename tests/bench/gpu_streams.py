"""Streams, partitions and power states. These run on role streams, and go by the host's clock."""

import ctypes
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gpu_kernels import in_float64
from gpu_search import PART, error_of, indexed
from gpu_timing import rows
from harness import PATHS, U64, Library
from host_costs import output_of
from results import DIM, EXPERT_DIMS, OFFSETS, Result, checked

SIMILARITY, H2D, GENERAL = 2, 3, 7
THROTTLED = 1
THROTTLED_FRACTIONS = 0.42, 0.36, 0.3, 0.24, 0.18
Call = Callable[[], object]


@contextmanager
def role_streams(library: Library, **settings: Any) -> Iterator[tuple[Any, list[Any]]]:
    context = library.make(
        "context_create", library.struct("context_config", backend=1, **settings)
    )
    streams = [library.make("stream_get", context, role) for role in range(8)]
    library.contexts |= {stream.value: context for stream in streams}
    torch.cuda.synchronize()
    try:
        yield context, streams
    finally:
        for stream in streams:
            library.destroy("stream", stream)
        library.destroy("context", context)


def wall_us(library: Library, context: Any, *calls: Call) -> float:
    times = []
    for _ in range(10):
        begun = time.perf_counter()
        for call in calls:
            call()
        library.call("context_synchronize", context)
        times.append(time.perf_counter() - begun)
    return statistics.median(times) * 1e6


class Scoring:
    """One similarity call on a prepared corpus, which can be checked afterwards."""

    def __init__(self, library: Library, stream: Any, queries: Any, corpus: Any) -> None:
        self.library, self.queries, self.corpus = library, queries, corpus
        shape = {"query_count": len(queries), "corpus_count": len(corpus), "dim": corpus.shape[1]}
        self.desc = library.struct("similarity_desc", **shape)
        self.scores = torch.empty(8, len(queries), len(corpus), device="cuda")
        torch.cuda.synchronize()
        self.handle = library.make("similarity_create", stream, self.desc, corpus, None)

    def on(self, stream: Any, output: int = 0) -> Call:
        arguments = self.handle, stream, self.desc, self.queries, None, self.scores[output]
        return lambda: self.library.call("similarity_run", *arguments)

    def finish(self) -> float:
        self.library.destroy("similarity", self.handle)
        return checked(float((self.scores[0] - in_float64(self.queries, self.corpus)).abs().max()))


def overlap(library: Library) -> Result:
    """Each kernel has one block for every eighth multiprocessor, or fewer."""
    blocks = torch.cuda.get_device_properties(0).multi_processor_count // 8
    queries, corpus = rows(32, 1 << 17, 2), rows(128 * blocks, 1 << 17, 2)
    pinned = torch.empty(200 << 20, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(pinned, device="cuda")
    with role_streams(library, kernel_path=PATHS["portable"]) as (context, streams):
        work = Scoring(library, streams[0], queries, corpus)
        serial = wall_us(library, context, *(work.on(streams[0], i) for i in range(8)))
        together = wall_us(library, context, *(work.on(streams[i], i) for i in range(8)))

        def copy() -> None:
            library.call("memory_copy_async", streams[H2D], target, pinned, len(pinned))

        alone = [wall_us(library, context, call) for call in (copy, work.on(streams[0]))]
        both = wall_us(library, context, copy, work.on(streams[0]))
        more = {
            "copy_and_compute_overlap": (sum(alone) - both) / min(alone),
            "error": work.finish(),
        }
    return Result(serial / 8 / together, "of ideal overlap", together, serial, more=more)


def query_p99_us(library: Library, **settings: Any) -> float:
    with role_streams(library, **settings) as (context, streams):
        bulk = Scoring(library, streams[GENERAL], rows(1024, DIM, 2), rows(100_000, DIM, 2))
        query = Scoring(library, streams[SIMILARITY], rows(1, DIM, 2), rows(1000, DIM, 2))
        saturate, ask = bulk.on(streams[GENERAL]), query.on(streams[SIMILARITY])
        wall_us(library, context, saturate, ask)
        times, done = [], ctypes.c_bool()
        for _ in range(6):
            for _ in range(100):
                saturate()
            done.value = False
            while not done.value:
                begun = time.perf_counter()
                ask()
                library.call("stream_synchronize", streams[SIMILARITY])
                times.append(time.perf_counter() - begun)
                library.call("stream_query", streams[GENERAL], ctypes.byref(done))
        bulk.finish()
        query.finish()
    return float(np.percentile(times, 99)) * 1e6


def partition_latency(library: Library) -> Result:
    counts = (U64 * 2)(16, 2**63 - 1)
    roles = (ctypes.c_uint32 * 8)(*(int(role != SIMILARITY) for role in range(8)))
    sizes = {"partition_count": 2, "partition_sm_counts": ctypes.addressof(counts)}
    ours, peer = query_p99_us(library, role_partitions=roles, **sizes), query_p99_us(library)
    return Result(peer / ours, "p99 speed-up", ours, peer)


def metrics_of(library: Library, context: Any) -> Any:
    metrics = library.struct("power_metrics")
    library.call("power_get_metrics", context, metrics)
    return metrics


def mean_watts(library: Library, context: Any, seconds: float) -> float:
    """NVML's count of joules moves in steps of about 0.1 s, so this runs from a step to a step."""

    def next_step() -> tuple[float, float]:
        before = metrics_of(library, context).joules
        while (joules := metrics_of(library, context).joules) == before:
            time.sleep(0.002)
        return joules, time.perf_counter()

    first = next_step()
    time.sleep(seconds)
    last = next_step()
    return (last[0] - first[0]) / (last[1] - first[1])


def under_load(
    library: Library, context: Any, call: Call, seconds: float = 1
) -> tuple[float, float]:
    """Watts and calls a second, over `seconds`, after warming up for half as long."""
    if not metrics_of(library, context).has_energy:
        raise RuntimeError("NVML does not report this GPU's energy")
    with ThreadPoolExecutor(1) as meter:
        for length in seconds / 2, seconds:
            watts = meter.submit(mean_watts, library, context, length)
            begun, calls = time.perf_counter(), 0
            while not watts.done():
                for _ in range(10):
                    call()
                torch.cuda.synchronize()
                calls += 10
            rate = calls / (time.perf_counter() - begun)
    return watts.result(), rate


@contextmanager
def searching(library: Library) -> Iterator[tuple[Any, Call, Call]]:
    """A context, its search of 64x1M, and PyTorch's. The last results are checked at the end."""
    queries, corpus = rows(64, DIM, OFFSETS[-1]), rows(1_000_000, DIM, OFFSETS[-1])
    ids, scores = torch.zeros(64, 10, dtype=torch.int64, device="cuda"), rows(64, 10)
    desc = library.struct("search_desc", query_count=64)
    with (
        role_streams(library) as (context, streams),
        indexed(library, streams[0], corpus.split(PART)) as index,
    ):

        def search() -> None:
            library.call("index_search", index, streams[0], desc, queries, ids, scores, None)

        yield context, search, lambda: (queries @ corpus.T).topk(10)
    checked(error_of(queries, corpus, ids, scores))


def energy(library: Library) -> Result:
    with searching(library) as (context, *calls):
        loads = [under_load(library, context, call) for call in calls]
    ours, peer = (1e3 * watts / rate / 64 for watts, rate in loads)
    return Result(1 - ours / peer, "of joules saved", ours, peer, "mJ")


def throttled_load(
    library: Library, context: Any, search: Call, active: tuple[float, float], **settings: float
) -> Result:
    """Throttled beside the watts and the rate of Active. Under half that rate, it scores 0."""
    library.call("power_configure", context, library.struct("power_config", **settings))
    library.call("power_transition", context, THROTTLED)
    watts, rate = under_load(library, context, search)
    stream, sms = library.make("stream_get", context, 0), U64()
    library.call("stream_get_sm_count", stream, ctypes.byref(sms))
    library.destroy("stream", stream)
    saved, kept = 1 - watts / active[0], rate / active[1]
    more = {"sms": sms.value, "kept": kept, "joules_over_active": (1 - saved) / kept}
    return Result(saved if kept >= 0.5 else 0, "of watts saved", watts, active[0], "W", more=more)


def throttled_default(library: Library) -> Result:
    with searching(library) as (context, search, _):
        return throttled_load(library, context, search, under_load(library, context, search))


def throttled(library: Library) -> Result:
    """The smallest partition that keeps half the throughput; its size depends on the card."""
    results: list[Result] = []
    with searching(library) as (context, search, _):
        active = under_load(library, context, search)
        for fraction in THROTTLED_FRACTIONS:
            results.append(
                throttled_load(library, context, search, active, throttled_fraction=fraction)
            )
            if results[-1].more["kept"] < 0.5:
                break
    return max(results, key=lambda result: result.value)


def build_pipeline(prefix: Path) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).resolve().parents[2] / "docs/pipeline/pipeline.c"
        flags = "-O2", "-shared", "-fPIC", f"-I{prefix}/include", f"-L{prefix}/lib", "-lcgrt"
        output_of("cc", source, *flags, "-o", f"{folder}/pipeline.so")
        return ctypes.CDLL(f"{folder}/pipeline.so")


def kernel_us(profile: Any) -> float:
    """The time in which at least one kernel ran, by the profiler's device records."""
    on_device = [event for event in profile.events() if event.device_type.name == "CUDA"]
    spans = [event.time_range for event in on_device if not event.name.startswith("Mem")]
    total = reached = 0.0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def mixed(library: Library) -> Result:
    batch, batches, depth = 64, 300, sum(EXPERT_DIMS)
    memories, weights, inputs = rows(200_000, DIM), rows(depth, DIM), rows(batch * batches, depth)
    gates, dims = torch.zeros(len(EXPERT_DIMS), DIM), np.array(EXPERT_DIMS, np.uint64)
    pinned = inputs.cpu().pin_memory()
    shapes = (10, torch.int64), (10, torch.float32), (16, torch.float32)
    results = [torch.zeros(len(inputs), n, dtype=kind).pin_memory() for n, kind in shapes]
    arrays = [tensor.data_ptr() for tensor in (gates, weights, memories)]
    model = (U64 * 9)(batch, len(dims), dims.ctypes.data, DIM, *arrays, len(memories), 10_000)
    outputs = (U64 * 3)(*(tensor.data_ptr() for tensor in results))
    example = build_pipeline(library.prefix)
    with role_streams(library) as (context, _):
        made = ctypes.c_void_p()
        library.invoke(example.pipeline_create, context, model, ctypes.byref(made))
        library.invoke(example.pipeline_run, made, pinned, 4, outputs)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            library.call("context_synchronize", context)
            library.call("power_configure", context, None)
            begun = time.perf_counter()
            library.invoke(example.pipeline_run, made, pinned, batches, outputs)
            wall = (time.perf_counter() - begun) * 1e6
            more = {"efficiency": metrics_of(library, context).efficiency}
        example.pipeline_destroy(made)
    fused = inputs[-batch:].double() @ weights.double() / len(dims)
    best = (in_float64(fused, memories) / fused.norm(dim=1, keepdim=True)).topk(10).values
    more["error"] = checked(float((best.softmax(1) - results[1][-batch:].cuda()).abs().max()))
    return Result(kernel_us(profile) / wall, "of the time busy", wall / batches, None, more=more)
