"""The cases that run in programs of their own: host_costs.cu, and train.py."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from harness import Library
from results import Result

HERE = Path(__file__).parent
_folder = tempfile.TemporaryDirectory()


def output_of(*words: object, **variables: str) -> str:
    command = [str(word) for word in words]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables, check=False
    )
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed: {done.stderr[-2000:]}")
    return done.stdout


def build(prefix: Path) -> Path:
    found = importlib.util.find_spec("torch")
    if not found or not found.origin:
        raise RuntimeError("PyTorch is not installed")
    torch, built = Path(found.origin).parent, Path(_folder.name) / "host_costs"
    flags = ["-O2", "-std=c++17", "-arch=native", f"-I{prefix}/include", f"-I{torch}/include"]
    for folder in prefix / "lib", torch / "lib":
        flags += [f"-L{folder}", f"-Xlinker=-rpath={folder}"]
    output_of("nvcc", HERE / "host_costs.cu", "-o", built, *flags, "-lcgrt", "-lc10", "-lc10_cuda")
    return built


@functools.cache
def program(prefix: Path) -> Future[Path]:
    """PyTorch's headers take long to compile, so other cases can run meanwhile."""
    return ThreadPoolExecutor(1).submit(build, prefix)


@functools.cache
def figures(library: Library, group: str) -> dict[str, float]:
    lines = output_of(program(library.prefix).result(), group).splitlines()
    return {name: float(value) for name, value in map(str.split, lines)}


def enqueue(library: Library, *kernels: str) -> Result:
    times = figures(library, "enqueues")
    slowest = max(times[kernel] for kernel in kernels)
    more = {f"{kernel}_us": times[kernel] for kernel in kernels}
    return Result(slowest, "us of host time", slowest, times["empty_launch"], more=more)


def driver_pool(library: Library) -> Result:
    times = figures(library, "pools")
    return Result(
        times["driver_pair"], "us with its free", times["driver_pair"], times["cuda_pair"]
    )


def pool_pair(library: Library) -> Result:
    times = figures(library, "pools")
    ours, peer = times["pair"], times["torch_pair"]
    more = {"on_exposed_stream_us": times["pair_on_exposed_stream"]}
    return Result(peer / ours, "speed-up", ours, peer, more=more)


def pool_holes(library: Library) -> Result:
    times = figures(library, "pools")
    holes, none = times["pair_with_holes"], times["pair"]
    return Result(holes / none, "time over none", holes, none)


def copy_pinned(library: Library) -> Result:
    rates = figures(library, "copies")
    pairs = [(rates[f"pinned_{way}"], rates[f"pinned_{way}_peer"]) for way in ("h2d", "d2h")]
    ours, peer = min(pairs, key=lambda pair: pair[0] / pair[1])
    return Result(ours / peer, "share of peer", ours, peer, "GB/s")


def copy_pageable(library: Library, way: str) -> Result:
    rates = figures(library, "copies")
    ours, bus = rates[f"pageable_{way}"], rates[f"pinned_{way}_peer"]
    return Result(ours, "GB/s", ours, rates[f"pageable_{way}_peer"], "GB/s", ours / bus)


def training(library: Library) -> Result:
    hooks = "--hooks", library.prefix / "lib/libcgrt-torch.so.0"
    variables = {"PYTHONPATH": f"{library.prefix}/share/cgrt"}
    runs = [
        json.loads(output_of(sys.executable, HERE / "train.py", *options, **variables))
        for options in ((), hooks, hooks, ())
    ]
    ours, peer = (min(two, key=lambda run: run["step_ms"]) for two in (runs[1:3], runs[::3]))
    if ours["losses"] != peer["losses"]:
        raise RuntimeError("the losses differ between the allocators")
    more = {
        "peak_mib": ours["peak_reserved"] / 2**20,
        "peer_peak_mib": peer["peak_reserved"] / 2**20,
    }
    ours_ms, peer_ms = ours["step_ms"], peer["step_ms"]
    return Result(peer_ms / ours_ms, "speed-up", ours_ms, peer_ms, "ms", more=more)
