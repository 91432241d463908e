"""Calls as people make them, by the wall clock. A case is some shapes, and reports the worst."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from callers import open_caller
from harness import Library
from job import Job
from plain_ways import ways
from results import OFFSETS, Result
from shapes import KERNELS, SMOKE_LIMITS, Shape
from wall_clock import measure, no_collection

SECONDS = 0.1
THREAD_WARM_UP_SECONDS, THREAD_SECONDS = 0.1, 0.25
# Each caller a tenant, each passing all rows but a tenant's, and each without its best row.
OWN_FILTERS = "filter=equal tenants={0}", "filter=unequal tenants={0}", "filter=exclude"


def job_of(library: Library, shape: Shape) -> Job:
    return Job(shape.shrunk(SMOKE_LIMITS), "cpu") if library.is_smoke_test else Job(shape, "cuda")


def at_each_offset(text: str) -> Iterator[Shape]:
    shape = Shape.parse(text)
    for offset in OFFSETS[-1:] if shape.operation in KERNELS else OFFSETS:
        yield replace(shape, offset=int(offset))


def speed_up(library: Library, *texts: str, is_told: bool = False) -> Result:
    """From Python. With several shapes, each one's speed-up is reported too, by its number."""
    results, each = [], {}
    for number, text in enumerate(texts, 1):
        for shape in at_each_offset(text):
            job = job_of(library, shape)
            timing = measure(library, job, ["python"], SECONDS, ways(job, is_told))
            more = {"error": timing.error, "offset": shape.offset}
            more |= {f"{name}_us": elapsed for name, elapsed in timing.peers.items()}
            ours, peer = timing.ours["python"], min(timing.peers.values())
            results.append(Result(peer / ours, "speed-up", ours, peer, more=more))
            each[f"{shape.operation}_{number}_offset_{shape.offset}"] = peer / ours
    worst = min(results, key=lambda result: result.value)
    worst.more |= each
    return worst


def told_speed_up(library: Library, text: str) -> Result:
    """PyTorch has the rows that pass on the device already."""
    return speed_up(library, text, is_told=True)


def _our_us(library: Library, shape: Shape, language: str = "python") -> float:
    return measure(library, job_of(library, shape), [language], SECONDS).ours[language]


def _with_own_filters(shape: Shape) -> Iterator[Shape]:
    for text in OWN_FILTERS:
        yield Shape.parse(f"{shape} own=1 {text.format(shape.queries)}")


def own_filters(library: Library, text: str) -> Result:
    results, each = [], {}
    for plain in at_each_offset(text):
        none = _our_us(library, plain)
        for shape in _with_own_filters(plain):
            ours = _our_us(library, shape)
            results.append(Result(ours / none, "over no filter", ours, none))
            each[f"{shape.filter}_offset_{shape.offset}"] = ours / none
    return replace(max(results, key=lambda result: result.value), more=each)


def _crowd(library: Library, job: Job, language: str) -> dict[str, float]:
    """A thread for each query asks it again as soon as it has its answer."""
    count = job.shape.queries
    ends = np.zeros((count, 50_000))
    with (
        contextlib.closing(open_caller(library, language, job)) as caller,
        no_collection(),
        ThreadPoolExecutor(count) as threads,
    ):
        # The pool starts its threads now, so that none has to start among busy ones.
        list(threads.map(time.sleep, [0.02] * count))
        start = time.monotonic() + THREAD_WARM_UP_SECONDS
        until = start + THREAD_SECONDS
        list(threads.map(caller.keep_asking, range(count), [until] * count, ends))
        job.check(language, caller.answer(None))
    waits = np.diff(ends, axis=1)[ends[:, 1:] > start] * 1e6
    if not len(waits):
        raise RuntimeError("no thread had a second answer in the time allowed")
    return {
        "per_second": np.count_nonzero((ends > start) & (ends <= until)) / THREAD_SECONDS,
        "median_us": float(np.median(waits)),
        "p99_us": float(np.percentile(waits, 99)),
    }


def threads(library: Library, language: str, text: str) -> Result:
    """Callers with filters of their own, beside one batch of their queries with no filter."""
    plain = Shape.parse(text)
    batch = plain.queries / _our_us(library, plain, language) * 1e6
    shapes = *_with_own_filters(plain), plain
    crowds = {it.filter: _crowd(library, job_of(library, it), language) for it in shapes}
    more = {f"{kind}_{name}": it for kind, seen in crowds.items() for name, it in seen.items()}
    del crowds["none"]
    worst = min(crowds.values(), key=lambda seen: seen["per_second"])
    rate = worst["per_second"]
    return Result(rate / batch, "of a batch's rate", rate, batch, "a second", more=worst | more)
