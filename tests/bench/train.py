#!/usr/bin/env python3
"""Trains a small transformer on batches of varying shape, and prints what that took as JSON."""

import argparse
import ctypes
import json
import os
import statistics
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # deterministic products

import torch

VOCABULARY, WIDTH = 8192, 512
PEAK_RESERVED_FIELD = 4
PASSES = 4


def peak_reserved(hooks: str | None) -> int:
    if not hooks:
        return int(torch.cuda.max_memory_reserved())
    library = ctypes.CDLL(hooks)
    library.cgrt_torch_get_pool.restype = ctypes.c_void_p
    stats = (ctypes.c_uint64 * 14)(112)
    library.cgrt_pool_get_stats(ctypes.c_void_p(library.cgrt_torch_get_pool(0)), stats)
    return int(stats[PEAK_RESERVED_FIELD])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--hooks", help="libcgrt-torch; without it, PyTorch's own allocator")
    options = parser.parse_args()
    if options.hooks:
        import cgrt_torch

        cgrt_torch.use_in_torch(options.hooks)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(VOCABULARY, WIDTH),
        torch.nn.TransformerEncoder(layer, 4),
        torch.nn.Linear(WIDTH, VOCABULARY),
    ).cuda()
    optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
    losses, seconds = [], []
    shapes = torch.randint(64, 256, (options.steps, 2)) // torch.tensor([5, 1])
    # The first pass loads kernels and grows the allocator; a step's best later time counts.
    for shape in PASSES * shapes.tolist():
        tokens = torch.randint(VOCABULARY // 8, shape).cuda()
        begun = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - begun)
        passes = [seconds[i * options.steps : (i + 1) * options.steps] for i in range(PASSES)]
    result = {
        "losses": losses,
        "step_ms": statistics.mean(map(min, *passes[1:])) * 1e3,
        "peak_reserved": peak_reserved(options.hooks),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
