"""The first calls of a new context. They run in a new process, where nothing is loaded yet."""

import functools
import importlib
import json
import statistics
import sys
from pathlib import Path

import numpy as np
from harness import Library
from host_costs import output_of
from results import Result, checked
from service import milliseconds

DIM, ROWS, TENANTS = 384, 10_000, 10
FIRST_CALLS = 12


def time_first_calls(backend: str) -> dict[str, float]:
    """For each kind of search in turn: the slowest of its first calls, and a later one."""
    cgrt = importlib.import_module("cgrt")
    rows, ids = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32), np.arange(ROWS)
    made = []
    create = functools.partial(cgrt.Index, DIM, attributes=["tenant"], device=backend)
    times = {"context_ms": milliseconds(lambda: made.append(create()))}
    index = made[0]
    times["add_ms"] = milliseconds(
        lambda: index.add(ids, rows, attributes={"tenant": ids % TENANTS})
    )
    searches = {
        "one": functools.partial(index.search, rows[:1]),
        "filtered": functools.partial(index.search, rows[:1], where=[("tenant", "==", 0)]),
        "32": functools.partial(index.search, rows[:32]),
        "4000": functools.partial(index.search, rows[:4000], 100),
    }
    for name, search in searches.items():
        first = [milliseconds(search) for _ in range(FIRST_CALLS)]
        times[f"cold_{name}_ms"] = max(first)
        times[f"warm_{name}_ms"] = statistics.median(milliseconds(search) for _ in range(5))
        # Each query is a stored row, so it must win.
        scores, found = search()
        checked(float(abs(scores[:, 0] - 1).max() + (found[:, 0] != ids[: len(found)]).any()))
    return times


def slowest(library: Library) -> Result:
    backend = "cpu" if library.is_smoke_test else "cuda"
    times = json.loads(output_of(sys.executable, __file__, library.prefix, backend))
    names = [name for name in times if name.startswith("cold_")]
    pairs = [(times[name], times[name.replace("cold_", "warm_")]) for name in names]
    cold, warm = max(pairs, key=lambda pair: pair[0] - pair[1])
    return Result(cold - warm, "ms more than warm", cold, warm, "ms", more=times)


if __name__ == "__main__":
    Library(Path(sys.argv[1]))
    print(json.dumps(time_first_calls(sys.argv[2])))
