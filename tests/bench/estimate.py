#!/usr/bin/env python3
"""Estimates the headline calls' times on cards that were not run, as a Markdown table.

Usage: scoreboard --prefix PREFIX --json | estimate.py. docs/cards.md describes the model.
"""

import json
import sys
from dataclasses import dataclass

from results import DIM, EXPERT_DIMS

# The shares of a card's rates that kernels are taken to reach.
PEAK_SHARE = 0.9
CUBLAS_SHARE = 0.7
TERA = 1e12


@dataclass
class Card:
    """Dense rates from the datasheet, in 10^12 bytes or operations a second."""

    bytes: float
    fp32: float
    fp16_into_fp32: float
    fp16_into_fp16: float
    int8: float
    sm_count: int
    gigahertz: float


CARDS = {
    "RTX 5090": Card(1.79, 105, 210, 419, 838, 170, 2.41),
    "RTX 4090": Card(1.01, 83, 165, 330, 661, 128, 2.52),
    "A100": Card(2.0, 19.5, 312, 312, 624, 108, 1.41),
    "L4": Card(0.30, 30, 121, 121, 242, 58, 2.04),
}
# Their tensor rates are those measured through mma.sync.
MEASURED_CARDS = {
    "H100": Card(3.35, 67, 645, 645, 1282, 132, 1.755),
    "H200": Card(4.8, 67, 645, 645, 1282, 132, 1.755),
}


@dataclass
class Work:
    """One or more products of `queries` rows with `stored` values, and how cgrt does them."""

    queries: int
    stored: int
    bytes: int
    products: int = 1
    # Tensor operations of each kind, for one operation of the plain product.
    fp16_into_fp32: int = 0
    fp16_into_fp16: int = 0
    int8: int = 0

    @property
    def operations(self) -> int:
        return 2 * self.queries * self.stored * self.products


def similarity(queries: int, rows: int) -> Work:
    return Work(queries, rows * DIM, 4 * rows * (DIM + queries), fp16_into_fp32=1, fp16_into_fp16=2)


def hopfield(queries: int, rows: int) -> Work:
    """The patterns are read twice. Scores and weights are each written and read."""
    moved = 4 * rows * (2 * DIM + 4 * queries)
    return Work(queries, rows * DIM, moved, products=2, fp16_into_fp32=1, fp16_into_fp16=2)


def fuse(batch: int) -> Work:
    """The input is read, and its split copy written and read."""
    depth = sum(EXPERT_DIMS)
    moved = 4 * (depth * (DIM + 3 * batch) + batch * DIM)
    return Work(batch, depth * DIM, moved, fp16_into_fp32=1, fp16_into_fp16=2)


def search(queries: int, rows: int) -> Work:
    """Random rows need whole codes, of a byte a value."""
    return Work(queries, rows * DIM, rows * DIM, int8=1)


MILLION = 1_000_000
# Each of these cases runs the kernels that a GeForce would.
CASES = {
    "search-1x1M": search(1, MILLION),
    "search-64x1M-portable": search(64, MILLION),
    "search-1024x1M-mma": search(1024, MILLION),
    "similarity-1x1M": Work(1, MILLION * DIM, 4 * MILLION * DIM),
    "similarity-64x100k-mma": similarity(64, 100_000),
    "similarity-1024x100k-mma": similarity(1024, 100_000),
    "hopfield-1x1M": Work(1, MILLION * DIM, 4 * MILLION * DIM, products=2),
    "hopfield-1024x10k-mma": hopfield(1024, 10_000),
    "fuse-1024-mma": fuse(1024),
}


def floor_seconds(card: Card, work: Work) -> float:
    """The time of memory or of the tensor cores, whichever is busier."""
    tensor = work.operations * (
        work.fp16_into_fp32 / card.fp16_into_fp32
        + work.fp16_into_fp16 / card.fp16_into_fp16
        + work.int8 / card.int8
    )
    return max(work.bytes / card.bytes, tensor) / (TERA * PEAK_SHARE)


def cublas_seconds(card: Card, work: Work) -> float:
    # Each product moves the stored values, and one more for each query and stored row.
    moved = 4 * work.stored * work.products * (1 + work.queries / DIM)
    memory = moved / (card.bytes * PEAK_SHARE)
    return max(memory, work.operations / (card.fp32 * CUBLAS_SHARE)) / TERA


def span(low: float, high: float) -> str:
    ends = [f"{float(f'{value:.2g}'):g}" for value in (low, high)]
    return "–".join(dict.fromkeys(ends))


def estimate(card: Card, work: Work, measured_on: Card, seconds: float) -> str:
    rest = max(seconds - floor_seconds(measured_on, work), 0)
    rest *= measured_on.sm_count * measured_on.gigahertz / (card.sm_count * card.gigahertz)
    floor, peer = floor_seconds(card, work), cublas_seconds(card, work)
    best, worst = max(floor, rest), floor + rest
    return f"{span(best * 1e3, worst * 1e3)} ms, {span(peer / worst, peer / best)}×"


def main() -> None:
    results = {result["case"]: result for result in map(json.loads, sys.stdin)}
    if missing := [case for case in CASES if case not in results]:
        sys.exit(f"the scoreboard's results lack {', '.join(missing)}")
    lines = [["From the case", *CARDS], ["---"] * (len(CARDS) + 1)]
    for case, work in CASES.items():
        device, seconds = results[case]["device"], results[case]["ours"] / 1e6
        measured_on = next((card for name, card in MEASURED_CARDS.items() if name in device), None)
        if not measured_on:
            sys.exit(f"{case} ran on {device}; add its rates to MEASURED_CARDS")
        cells = [estimate(card, work, measured_on, seconds) for card in CARDS.values()]
        lines.append([f"`{case}`", *cells])
    for line in lines:
        print(f"| {' | '.join(line)} |")


if __name__ == "__main__":
    main()
