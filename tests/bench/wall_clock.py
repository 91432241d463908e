"""Times a shape by the wall clock, with cgrt and in the plain ways, and checks every side."""

import contextlib
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from callers import open_caller
from harness import Library
from job import Answer, Job
from plain_ways import Way
from shapes import WRITES

# The plain ways sum in fp32, and a rank may change with the last bit of a score.
PEER_TOLERANCE, PEER_RANK_TOLERANCE = 1e-4, 2e-2
LONG_CALL_SECONDS = 0.1


@dataclass
class Timing:
    """Microseconds, by language and by plain way."""

    ours: dict[str, float] = field(default_factory=dict)
    peers: dict[str, float] = field(default_factory=dict)
    error: float = 0

    @property
    def speed_up(self) -> float:
        """Of the slowest language, over the fastest way."""
        return min(self.peers.values()) / max(self.ours.values())


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """A full collection holds every thread of the interpreter, which is not what is timed."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def settle() -> None:
    """Waits for the last side's threads, which spin for a while and would take the cores."""
    for _ in range(30):
        used = time.process_time()
        time.sleep(0.01)
        if time.process_time() - used < 0.003:
            return


def median_us(
    call: Callable[[], Any], seconds: float, most: int = 1 << 30
) -> tuple[float, Any, int]:
    """The median call, what the last one returned, and how many were made.

    The first call, and the first third of the rest, only warm up.
    """
    times: list[float] = []
    clock = time.perf_counter
    with no_collection():
        returned = call()
        until = clock() + seconds
        while len(times) + 1 < most:
            returned = None
            begun = clock()
            returned = call()
            ended = clock()
            times.append(ended - begun)
            if ended >= until and (len(times) >= 4 or sum(times) > LONG_CALL_SECONDS + seconds):
                break
    return statistics.median(times[len(times) // 3 :]) * 1e6, returned, len(times) + 1


def _run(library: Library, job: Job, language: str, seconds: float) -> tuple[float, Answer | None]:
    """The time of a call, and its answer. Writes have none, so they are checked here."""
    shape = job.shape
    with contextlib.closing(open_caller(library, language, job)) as caller:
        if job.backend == "cpu":
            settle()
        if shape.operation not in WRITES:
            elapsed, returned, _ = median_us(caller.call, seconds)
            return elapsed, caller.answer(returned)
        elapsed, _, calls = median_us(caller.call, seconds, len(job.lists))
        gained = {"add": 1, "upsert": 0, "remove": -1}[shape.operation] * calls * shape.queries
        if (count := caller.row_count()) != shape.rows + gained:
            raise RuntimeError(f"{language} left {count} rows, not {shape.rows + gained}")
        return elapsed, None


def measure(
    library: Library,
    job: Job,
    languages: Sequence[str],
    seconds: float,
    ways: Iterable[Way] = (),
) -> Timing:
    """Gives each side about `seconds`. The checks come last, since they wake PyTorch's threads."""
    timing, answers, peer_answers = Timing(), {}, {}
    for _library, of_one_library in itertools.groupby(
        list(ways), lambda way: way.name.split("_")[0]
    ):
        if job.backend == "cpu":
            settle()
        for way in of_one_library:
            timing.peers[way.name], returned, _ = median_us(way.call, seconds)
            peer_answers[way.name] = way.answer(returned)
    for language in languages:
        timing.ours[language], answers[language] = _run(library, job, language, seconds)
    tolerance = PEER_RANK_TOLERANCE if job.shape.operation == "ranks" else PEER_TOLERANCE
    for name, answer in peer_answers.items():
        job.check(name, answer, tolerance)
    errors = [job.check(name, answer) for name, answer in answers.items() if answer]
    timing.error = max(errors, default=0)
    return timing
