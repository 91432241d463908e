"""Progress of long work, on a terminal only."""

import sys
import time

QUIET_SECONDS = 0.5
REDRAW_SECONDS = 0.2


class Progress:
    """Quick work shows nothing. The line is erased at the end of the with block."""

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._next_draw = time.monotonic() + QUIET_SECONDS
        self._shown = False

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self.erase()

    def erase(self) -> None:
        if self._shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)

    def show(self, done: int, total: int | None = None) -> None:
        if time.monotonic() < self._next_draw:
            return
        self._next_draw = time.monotonic() + REDRAW_SECONDS
        if sys.stderr and not sys.stderr.closed and sys.stderr.isatty():
            rows = f"{done} of {total} rows ({done / total:.0%})" if total else f"{done} rows"
            line = f"{self._activity}: {rows}" if done or total else self._activity
            print(f"\r{line}\033[K", end="", file=sys.stderr, flush=True)
            self._shown = True
