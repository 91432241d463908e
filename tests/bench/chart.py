#!/usr/bin/env python3
"""Draws the speed-ups in `scoreboard --json` output, on standard input, as an SVG bar chart."""

import json
import math
import sys
from collections.abc import Iterator
from typing import Any
from xml.sax.saxutils import escape

from tables import recall

WIDTH, LABELS, ROW, TOP = 760, 230, 18, 52
TICKS = 0.5, 1, 2, 4, 8, 16, 32, 64
FASTER, SLOWER = "#2a7ab0", "#c8553d"


def x_of(speed_up: float) -> float:
    place = math.log(speed_up / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])
    return LABELS + (WIDTH - LABELS - 30) * min(max(place, 0), 1)


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def remark(result: dict[str, Any]) -> str:
    if result["peer"] != result.get("cagra_32_us", -1):
        return ""
    return f" over CAGRA, at its recall of {recall(32)(result)}"


def draw(results: list[dict[str, Any]]) -> Iterator[str]:
    height = TOP + ROW * len(results) + 10
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="12">'
    )
    yield f'<rect width="{WIDTH}" height="{height}" fill="white"/>'
    devices = "; ".join(dict.fromkeys(result["device"] for result in results))
    yield text(WIDTH / 2, 18, f"Speed-up over each case's peer. {devices}", "middle")
    for tick in TICKS:
        colour = "#444" if tick == 1 else "#ddd"
        yield f'<path d="M{x_of(tick):.0f} {TOP - 6}V{height - 6}" stroke="{colour}"/>'
        yield text(x_of(tick), TOP - 10, f"{tick:g}×", "middle")
    for number, result in enumerate(results):
        y, speed_up = TOP + ROW * number, result["value"]
        left, right = sorted((x_of(1), x_of(speed_up)))
        colour = FASTER if speed_up >= 1 else SLOWER
        yield text(LABELS - 12, y + 11, result["case"], "end")
        yield f'<path d="M{left:.0f} {y + 7}H{right:.0f}" stroke="{colour}" stroke-width="13"/>'
        yield text(right + 5, y + 11, f"{speed_up:.3g}{remark(result)}")
    yield "</svg>"


def main() -> None:
    results = [json.loads(line) for line in sys.stdin if line.strip()]
    speed_ups = [result for result in results if result["measure"] == "speed-up"]
    if not speed_ups:
        sys.exit("the input has no speed-ups; pipe in the output of scoreboard --json")
    print("\n".join(draw(speed_ups)))


if __name__ == "__main__":
    main()
