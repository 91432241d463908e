#!/usr/bin/env python3
"""Writes `scoreboard --json` output, on standard input, into the tables of Markdown pages.

A row names its case in the column "Case", and a column's heading says which figure it holds. A
case's last result counts. Rows whose case has no result are left alone, and listed. So is the
cell of a peer that did not run, silently.
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Result = dict[str, Any]
Figure = Callable[[Result], str]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{number(value)} {'µs' if unit == 'us' else unit}"


def headline(result: Result) -> str:
    value, measure = result["value"], result["measure"]
    if measure.startswith("of "):
        return f"{value:.1%} {measure}"
    if measure.startswith("over ") or measure.endswith("speed-up"):
        return f"{number(value)}× {measure.removeprefix('over ')}"
    return f"{number(value)} {'µs' + measure[2:] if measure.startswith('us') else measure}"


def field(name: str) -> Figure:
    return lambda result: amount(result.get(name), result["unit"])


def speed_up(result: Result) -> str:
    return f"{number(result['peer'] / result['ours'])}×"


def recall(width: int) -> Figure:
    """From the least to the most, if the case has several kinds of query."""

    def figure(result: Result) -> str:
        found = [f"{v:.2f}" for name, v in result.items() if name.endswith(f"cagra_{width}_recall")]
        return " to ".join(dict.fromkeys([min(found), max(found)])) if found else ""

    return figure


def per_second(count: int, what: str) -> Figure:
    return lambda result: f"{number(count / result['ours'])} million a second, {what}"


COLUMNS: dict[str, Figure] = {
    "Result": headline,
    "Speed-up": speed_up,
    "cgrt": field("ours"),
    "Peer": field("peer"),
    "PyTorch": field("peer"),
    "PyTorch fp16": field("peer_fp16_us"),
    "FAISS": field("faiss_us"),
    "cuVS": field("cuvs_us"),
    "cuVS fp16": field("cuvs_fp16_us"),
    **{f"CAGRA {width}": field(f"cagra_{width}_us") for width in (32, 512)},
    **{f"Recall at {width}": recall(width) for width in (32, 512)},
    "Limit": lambda result: f"{result['share_of_limit']:.0%}",
    "Error": lambda result: f"{result['error']:.1e}".replace("e-0", "e-"),
    "Throughput kept": lambda result: f"{result['kept']:.0%}",
    "Joules over Active's": lambda result: number(result["joules_over_active"]),
}
# The column "Measured", by a word of the row's requirement.
REQUIREMENTS: dict[str, Figure] = {
    "allocation": lambda result: f"{amount(result['ours'], 'us')}, with its free",
    "launch": field("ours"),
    "fusions": per_second(64, "in batches of 64"),
    "Hopfield": per_second(64, "in batches of 64 on 10,000 patterns"),
    "pairs": per_second(1_000_000, "for one query"),
    "overlap": headline,
    "utilised": headline,
    "efficient": lambda result: f"{result['efficiency']:.1%}",
    "power": headline,
}


def figure_for(heading: str, row: dict[str, str]) -> Figure | None:
    if heading == "Measured":
        return next(REQUIREMENTS[w] for w in REQUIREMENTS if w in row["Requirement"])
    return COLUMNS.get(heading)


def filled(page: Path, results: dict[str, Result]) -> Iterator[str]:
    headings: list[str] = []
    for line in page.read_text().splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        headings = (headings or cells) if line.startswith("|") else []
        row = dict(zip(headings, cells, strict=False))
        case = row.get("Case", "")
        if not case.startswith("`"):
            yield line
        elif result := results.get(case.strip("`")):
            for heading in headings:
                if figure := figure_for(heading, row):
                    row[heading] = figure(result) or row[heading]
            yield "|" + "".join(f" {cell} |" if cell else " |" for cell in row.values())
        else:
            print(f"{page}: no result for {case}", file=sys.stderr)
            yield line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path, nargs="+")
    pages = parser.parse_args().pages
    results = [json.loads(line) for line in sys.stdin if line.strip()]
    for page in pages:
        lines = list(filled(page, {result["case"]: result for result in results}))
        page.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
