"""The cases that are timed from Rust. CGRT_BENCH_RUST is the path of its built caller."""

import ctypes
import functools
import os
from typing import Any

from harness import POINTER, Library, argument
from results import Result


@functools.cache
def _code() -> ctypes.CDLL:
    if not (path := os.environ.get("CGRT_BENCH_RUST")):
        raise RuntimeError("build tests/bench/rust, and set CGRT_BENCH_RUST to its library")
    return ctypes.CDLL(os.path.abspath(path))


def call(name: str, *arguments: Any) -> None:
    function = _code()[name]
    function.restype = ctypes.c_char_p
    if error := function(*map(argument, arguments)):
        raise RuntimeError(error.decode())


def own_kernel(_: Library) -> Result:
    """The worse of two launches: with slices that keep to one stream, and that change streams."""
    driver, context = ctypes.CDLL("libcuda.so.1"), POINTER()
    if (
        driver.cuInit(0)
        or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
        or driver.cuCtxSetCurrent(context)
    ):
        raise RuntimeError("the CUDA driver did not start")
    functions = driver.cuModuleLoadData, driver.cuModuleGetFunction, driver.cuLaunchKernel
    times = (ctypes.c_double * 3)()
    call("own_kernel_measure", (POINTER * 3)(*(ctypes.cast(f, POINTER) for f in functions)), times)
    bare, on_one_stream, across_streams = times
    ours = max(on_one_stream, across_streams)
    more = {"one_stream_us": on_one_stream, "across_streams_us": across_streams}
    return Result(ours - bare, "us over bare", ours, bare, more=more)
