"""What a case is, and what it reports."""

from dataclasses import dataclass, field

DIM = 1536
BETA = 8.0
EXPERT_DIMS = [1024, 512, 512, 512, 768, 1536, 768, 384, 1024, 768, 384, 128]
# Zero-mean rows, and rows with a median cosine of 0.8. A search reports the worse.
OFFSETS = 0.0, 2.0
TOLERANCE = 1e-5


@dataclass
class Result:
    value: float
    measure: str
    # In `unit`. A case with no peer has None.
    ours: float
    peer: float | None
    unit: str = "us"
    # The time that the hardware's limit allows, over ours.
    share_of_limit: float | None = None
    more: dict[str, float] = field(default_factory=dict)
    # Lines to print under the figures.
    notes: list[str] = field(default_factory=list)


def checked(error: float) -> float:
    if not error <= TOLERANCE:
        raise RuntimeError(f"the result is wrong: its error against float64 is {error:.2e}")
    return error


def shape_name(rows: int, columns: int) -> str:
    short = {10_000: "10k", 100_000: "100k", 1_000_000: "1M", 10_000_000: "10M"}
    return f"{rows}x{short.get(columns, columns)}"
