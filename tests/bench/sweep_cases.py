"""The sweep, as cases of the scoreboard."""

import json
import os
import sys

from harness import Library
from host_costs import HERE, output_of
from results import Result
from shapes import LANGUAGES
from sweep import USUAL_TURNS, Sweep, drawn

CPU_THREADS = 2, 16


def _passed(result: Result) -> Result:
    if result.more["failed"]:
        raise RuntimeError("\n".join(["some shapes failed", *result.notes]))
    return result


def on_gpu(library: Library) -> Result:
    backend = "cpu" if library.is_smoke_test else "cuda"
    sweep = Sweep(library, backend, LANGUAGES, lambda _: None)
    sweep.run(drawn(library, backend, USUAL_TURNS), library.sweep_seconds)
    return _passed(sweep.result())


def on_cpu(library: Library) -> Result:
    """Each number of threads gets a process, and the whole time. A small machine has fewer."""
    results = {}
    for threads in sorted({min(count, len(os.sched_getaffinity(0))) for count in CPU_THREADS}):
        options = f"--backend cpu --json --threads {threads} --seed {library.seed}".split()
        options += [f"--seconds={library.sweep_seconds}", *["--smoke"] * library.is_smoke_test]
        printed = output_of(sys.executable, HERE / "sweep.py", "--prefix", library.prefix, *options)
        results[threads] = Result(**json.loads(printed))
    worst = min(results.values(), key=lambda result: result.value)
    more = {
        f"{name}_on_{threads}": value
        for threads, result in results.items()
        for name, value in {"worst": result.value, **result.more}.items()
    }
    worst.more = {"failed": sum(result.more["failed"] for result in results.values()), **more}
    worst.notes = [
        f"{threads:2} threads:{note}" for threads, it in results.items() for note in it.notes
    ]
    return _passed(worst)
