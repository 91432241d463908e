#!/usr/bin/env python3
"""PyTorch and CuPy on the pool. An allocator is chosen once, so each case has its own process."""

import ctypes
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from support import tap

LIBRARY = str(Path(os.environ.get("CGRT_TEST_LIBDIR", "")) / "libcgrt-torch.so.0")
TRAINING = Path(tap.__file__).parents[1] / "bench/train.py"


def reserved_bytes():
    library = ctypes.CDLL(LIBRARY)
    library.cgrt_torch_get_pool.restype = ctypes.c_void_p
    stats = (ctypes.c_uint64 * 14)(112)
    library.cgrt_pool_get_stats(ctypes.c_void_p(library.cgrt_torch_get_pool(0)), stats)
    return stats[3]


def torch_case():
    import cgrt_torch
    import torch

    cgrt_torch.use_in_torch(LIBRARY)
    side = torch.cuda.Stream()
    kept = torch.ones(1 << 22, device="cuda")
    for _ in range(2):  # the first round loads the kernels, which waits for the device
        shared = torch.ones_like(kept)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            kept.copy_(shared)
        shared.record_stream(side)
        del shared
        zeros = torch.zeros_like(kept)
        torch.cuda.synchronize()
        assert kept.min().item() == 1 and zeros.max().item() == 0
        del zeros
    assert reserved_bytes() >= 3 << 24


def empty_cache_case():
    import cgrt_torch
    import torch

    cgrt_torch.use_in_torch(LIBRARY)
    kept = torch.ones(1 << 10, device="cuda")
    dropped = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(200_000_000)
    dropped.zero_()
    del dropped
    assert reserved_bytes() >= 1 << 28
    torch.cuda.empty_cache()
    assert reserved_bytes() <= 2 << 20 and kept.sum().item() == 1 << 10


def peer_case():
    import cgrt_torch
    import torch

    cgrt_torch.use_in_torch(LIBRARY)
    values = torch.arange(1 << 20, device="cuda:0")
    assert torch.equal(values[::2].to("cuda:1").cpu(), values[::2].cpu())


def cupy_case():
    import cgrt_torch
    import cupy

    os.environ["CGRT_TORCH_MAX_SIZE"] = str(1 << 28)
    cgrt_torch.use_in_cupy(LIBRARY)
    for _ in range(50):
        assert int(cupy.arange(1 << 22).sum()) == (1 << 21) * ((1 << 22) - 1)
    assert 1 << 25 <= reserved_bytes() < 1 << 27
    try:
        cupy.empty(1 << 30)
    except MemoryError:
        return
    raise AssertionError("no MemoryError")


def cupy_streams_case():
    import cgrt_torch
    import cupy

    cgrt_torch.use_in_cupy(LIBRARY)
    source = 'extern "C" __global__ void spin() { long long t = clock64(); '
    spin = cupy.RawKernel(source + "while (clock64() - t < 200000000); }", "spin")
    kept = cupy.ones(1 << 22, "f4")
    # The first round loads the kernels, which waits for the device.
    for made_inside, dropped_inside in [(True, True)] * 2 + [(True, False), (False, True)]:
        side, other = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        with side if made_inside else cupy.cuda.Stream.null:
            shared = cupy.ones_like(kept)
        cupy.cuda.runtime.deviceSynchronize()
        with side:
            spin((1,), (1,), ())
            cupy.add(shared, 0, out=kept)
        with side if dropped_inside else other:
            del shared
        with other:
            zeros = [cupy.zeros_like(kept) for _ in range(4)]
        cupy.cuda.runtime.deviceSynchronize()
        assert kept.min() == 1, (made_inside, dropped_inside)
        del zeros
    assert reserved_bytes() < 1 << 28


def full_card_case():
    import cgrt_torch
    import torch

    os.environ["CGRT_TORCH_MAX_SIZE"] = str(1 << 28)
    cgrt_torch.use_in_torch(LIBRARY)
    kept = torch.ones(1 << 25, device="cuda", requires_grad=True)
    # The second fails on one of PyTorch's own threads.
    for work in lambda: torch.ones(1 << 30, device="cuda"), lambda: kept.sum().backward():
        try:
            work()
        except torch.OutOfMemoryError as error:
            assert str(error).startswith("CUDA out of memory") and "limit" in str(error)
        else:
            raise AssertionError("no OutOfMemoryError")
    assert kept[:1000].sum().item() == 1000


def start(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], **pipes)


def finish(process):
    output, errors = process.communicate()
    return process.returncode == 0, output, errors


def test_clients(gpu_count):
    torch, cupy = start(__file__, "torch_case"), start(__file__, "cupy_case")
    emptying = start(__file__, "empty_cache_case")
    streams, full = start(__file__, "cupy_streams_case"), start(__file__, "full_card_case")
    trainings = [start(TRAINING, "--steps", 3, *more) for more in ([], ["--hooks", LIBRARY])]
    passed, _, errors = finish(torch)
    tap.ok(passed, "PyTorch's record_stream delays reuse", errors)
    passed, _, errors = finish(emptying)
    tap.ok(passed, "empty_cache gives back freed memory, even with work pending", errors)
    if gpu_count > 1:
        passed, _, errors = finish(start(__file__, "peer_case"))
        tap.ok(passed, "a tensor is copied from one GPU to another", errors)
    else:
        tap.skip("a copy between GPUs", "there is only one")
    passed, _, errors = finish(cupy)
    tap.ok(passed and "limit" in errors, "CuPy reuses memory, and raises when it runs out", errors)
    passed, _, errors = finish(streams)
    tap.ok(passed, "CuPy's memory is not reused while a non-blocking stream needs it", errors)
    passed, _, errors = finish(full)
    tap.ok(passed, "PyTorch raises its out-of-memory error, and goes on", errors)
    runs = [finish(training) for training in trainings]
    losses = [json.loads(output)["losses"] for passed, output, _ in runs if passed]
    same = len(losses) == 2 and losses[0] == losses[1] and losses[0][-1] < losses[0][0]
    tap.ok(same, "a transformer has the same losses on both allocators", runs)


if len(sys.argv) > 1:
    globals()[sys.argv[1]]()
    sys.exit()

# The command is asked, because Python cannot load a library that was built with a sanitizer.
command = os.environ.get("CGRT_TEST_COMMAND", "cgrt")
info = subprocess.run([command, "info", "--json", "--backend", "cuda"], capture_output=True)
if info.returncode != 0:
    tap.skip_gpu("PyTorch and CuPy", "there is no GPU")
elif not all(importlib.util.find_spec(name) for name in ("torch", "cupy")):
    tap.skip_gpu("PyTorch and CuPy", "they are not installed")
else:
    test_clients(json.loads(info.stdout)["gpu_count"])
tap.done()
