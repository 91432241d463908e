#!/usr/bin/env python3
"""Draws shapes for every operation, times each from Python, C and Rust, and lists the worst.

A speed-up is that of the slowest language over the fastest plain way. Times are in microseconds, by
the wall clock. For Rust, build tests/bench/rust and set CGRT_BENCH_RUST to its libcaller.so.
"""

import argparse
import dataclasses
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness import Library
from results import Result
from shapes import LANGUAGES, LIMITS, OPERATIONS, RICH_QUERIES, SMOKE_LIMITS, WRITES, Shape, draw

if TYPE_CHECKING:
    from wall_clock import Timing

# For each side: at first, and for a shape that is named or among the worst.
GLANCE_SECONDS, CLOSE_LOOK_SECONDS = 0.01, 0.06
LOOKED_AT_CLOSELY, LISTED = 3, 12
# Searches get more turns, and writes fewer.
TURNS = [it for it in OPERATIONS if it not in WRITES] + ["search", "search"]
USUAL_TURNS = [turn for write in WRITES for turn in (*TURNS, write)]


class Sweep:
    def __init__(
        self,
        library: Library,
        backend: str,
        languages: Sequence[str],
        tell: Callable[[str], object],
    ) -> None:
        self.library, self.backend, self.languages, self.tell = library, backend, languages, tell
        self.timings: dict[Shape, Timing] = {}
        self.failures: list[str] = []

    def standing(self, shape: Shape) -> float:
        """On the CPU, `score` sums in float64, so half the speed-up is as good."""
        is_excused = self.backend == "cpu" and shape.operation == "score"
        return self.timings[shape].speed_up * (2 if is_excused else 1)

    def worst(self) -> list[Shape]:
        return sorted((it for it in self.timings if self.timings[it].peers), key=self.standing)

    def line(self, shape: Shape) -> str:
        timing = self.timings[shape]
        ours = " ".join(f"{name}={elapsed:.1f}" for name, elapsed in timing.ours.items())
        if not timing.peers:
            return f"         '{shape}'  {ours}"
        peer = min(timing.peers, key=timing.peers.__getitem__)
        return f"{timing.speed_up:7.3f}x '{shape}'  {ours} | {peer}={timing.peers[peer]:.1f}"

    def time(self, shape: Shape, seconds: float) -> None:
        # These load PyTorch, which must come after the number of threads is set.
        from callers import languages_of
        from job import Job
        from plain_ways import ways
        from rich_queries import measure_rich_query
        from sparse_search import measure_sparse
        from wall_clock import measure

        languages = [it for it in languages_of(shape, self.backend) if it in self.languages]
        if not languages:
            return
        try:
            if shape.operation in ("sparse", *RICH_QUERIES):
                own = measure_sparse if shape.operation == "sparse" else measure_rich_query
                self.timings[shape] = own(self.library, shape, self.backend, languages, seconds)
            else:
                job = Job(shape, self.backend)
                self.timings[shape] = measure(self.library, job, languages, seconds, ways(job))
        except Exception as error:
            self.failures.append(f"  FAILED '{shape}'  {type(error).__name__}: {error}")
            self.tell(self.failures[-1])
        else:
            self.tell(self.line(shape))

    def run(self, shapes: Iterable[Shape], seconds: float) -> None:
        """The last fifth of the time goes to the worst shapes, which a glance may have wronged.

        The first shape loads the peers' libraries, so it is not counted. However short the time,
        each operation that has a peer gets its turn.
        """
        begun, looked_at = time.monotonic(), set[Shape]()
        for count, shape in enumerate(shapes, 1):
            self.time(shape, GLANCE_SECONDS)
            if count == 1:
                begun = time.monotonic()
            if count >= len(TURNS) and time.monotonic() - begun > 0.8 * seconds:
                break
        while unsure := [it for it in self.worst()[:LOOKED_AT_CLOSELY] if it not in looked_at]:
            if looked_at and time.monotonic() - begun > seconds:
                break
            looked_at.add(unsure[0])
            self.time(unsure[0], CLOSE_LOOK_SECONDS)

    def result(self) -> Result:
        worst = self.worst()
        sides = {side for it in self.timings.values() for side in (*it.ours, *it.peers)}
        timed = ", ".join(sorted({side.split("_")[0] for side in sides}))
        notes = [*self.failures, *map(self.line, worst[:LISTED]), f"timed: {timed}"]
        speed_ups = sorted(self.timings[it].speed_up for it in worst)
        more = {"shapes": len(self.timings), "failed": len(self.failures) * 1.0}
        if not worst:
            return Result(float("nan"), "speed-up", float("nan"), None, more=more, notes=notes)
        more |= {"losing": sum(it < 1 for it in speed_ups), "median": speed_ups[len(worst) // 2]}
        timing = self.timings[worst[0]]
        ours, peer = max(timing.ours.values()), min(timing.peers.values())
        return Result(self.standing(worst[0]), "speed-up", ours, peer, more=more, notes=notes)


def drawn(library: Library, backend: str, turns: list[str]) -> Iterable[Shape]:
    limits = SMOKE_LIMITS if library.is_smoke_test else LIMITS[backend]
    return draw(library.seed, backend, limits, turns)


def use_threads(count: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    for name in "CGRT_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        os.environ[name] = str(count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", help="time these, as they were printed, and no others")
    parser.add_argument("--prefix", type=Path, required=True, help="where cgrt is installed")
    parser.add_argument("--backend", choices=list(LIMITS), default="cuda")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=20, help="about how long to sweep")
    parser.add_argument("--threads", type=int, help="processors for every side")
    parser.add_argument("--operations", nargs="+", choices=OPERATIONS, default=USUAL_TURNS)
    parser.add_argument("--languages", nargs="+", choices=LANGUAGES, default=LANGUAGES)
    parser.add_argument("--smoke", action="store_true", help="draw only tiny shapes")
    parser.add_argument("--json", action="store_true", help="print only the result, as JSON")
    options = parser.parse_args()
    try:
        named = [Shape.parse(text) for text in options.shapes]
    except ValueError as error:
        parser.error(str(error))
    if options.threads:
        use_threads(options.threads)
    library = Library(options.prefix.resolve(), options.smoke, options.seed)
    tell = (lambda _: None) if options.json else lambda line: print(line, flush=True)
    sweep = Sweep(library, options.backend, options.languages, tell)
    for shape in named:
        sweep.time(shape, CLOSE_LOOK_SECONDS)
    if not named:
        sweep.run(drawn(library, options.backend, options.operations), options.seconds)
    result = sweep.result()
    if options.json:
        print(json.dumps(dataclasses.asdict(result)))
        return 0
    if not named:
        counts = ", ".join(f"{name} {value:.3g}" for name, value in result.more.items())
        print(f"\nThe worst of seed {options.seed} ({counts}):", *result.notes, sep="\n")
    return int(bool(sweep.failures))


if __name__ == "__main__":
    sys.exit(main())
