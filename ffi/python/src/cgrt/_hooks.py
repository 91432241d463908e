"""How a long C call shows its progress, and how Ctrl-C stops it."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any

from . import _checks
from ._native import CHARS, check, ffi, lib, owned, parser, place_for, text
from ._progress import Progress
from .errors import wrong_type

_PROGRESS_HOOK = parser.typeof("cgrt_progress_hook")
_COMMIT_HOOK = parser.typeof("cgrt_commit_hook")
WRITE_CALLBACK = parser.typeof("cgrt_write_callback")


class _Running(threading.local):
    """What the hooks of a thread's current call have left behind."""

    progress: Progress | None = None
    raised: BaseException | None = None


_running = _Running()


def _note(_: object, problem: BaseException, __: object) -> None:
    _running.raised = problem


def callback(kind: Any, function: Any, result_on_failure: int) -> Any:
    """A C callback that stops its call if it raises, as it does when Ctrl-C is pressed."""
    return ffi.callback(kind, function, result_on_failure, _note)


def _report(done: int, total: int, activity: Any) -> bool:
    if not _running.progress:
        _running.progress = Progress(text(ffi.cast("char *", activity)))
    _running.progress.show(done, total)
    return True


#: One hook serves all calls, so that a short call pays nothing. Its user_data is an activity.
PROGRESS = callback(_PROGRESS_HOOK, _report, False)
LINKING, LOADING, SAVING, SEARCHING, WAITING, WRITING = (
    ffi.new(CHARS, word)
    for word in (b"linking", b"loading", b"saving", b"searching", b"waiting", b"writing")
)


def end_call(error: Any = None) -> None:
    """Follows any call with hooks. Raises what a hook raised, in place of the error it caused."""
    progress, raised = _running.progress, _running.raised
    if progress or raised:
        _running.progress = _running.raised = None
        if progress:
            progress.erase()
        if raised:
            lib.cgrt_error_destroy(error or ffi.NULL)
            raise raised
    if error:
        check(error)


def run(function: Any, *arguments: Any) -> None:
    error = None
    try:
        error = function(*arguments)
    finally:
        end_call(error)


def make_handle(kind: str, function: Any, *arguments: Any) -> Any:
    """Calls a function that has hooks, and gives a handle through its last parameter."""
    place = place_for(function)
    try:
        run(function, *arguments, place)
    finally:
        # Ctrl-C may come just as the call succeeds.
        made = owned(kind, place[0])
    return made


class Change(list[Any]):
    """A C call that changes something. Once that has returned, this holds its error, or NULL."""

    def run(self, function: Any, *arguments: Any) -> None:
        try:
            # Python would handle a signal between a plain call and the storing of its result.
            self.extend(starmap(function, (arguments,)))
        finally:
            end_call(self[0] if self else None)


class _Interrupter:
    """Dropping one presses Ctrl-C again. Unlike after a call, Python does not look at once."""

    __del__ = staticmethod(_thread.interrupt_main)


def commit(work: Callable[[Change], None]) -> None:
    """Ctrl-C is raised from here only if the change was not made, and otherwise just afterwards.

    So the public method must call nothing after this.
    """
    change = Change()
    try:
        return work(change)
    except KeyboardInterrupt:
        if not change or change[0]:
            raise
    _Interrupter()


@contextmanager
def logging_hook(log: Callable[[], int]) -> Iterator[Any]:
    """A cgrt_commit_hook. Ctrl-C waits once it runs, or the log could hold a write that failed."""
    if not callable(log):
        raise wrong_type("log", log, "a function that returns the mark")
    is_main = threading.current_thread() is threading.main_thread()
    handler, pressed = signal.getsignal(signal.SIGINT) if is_main else None, []

    def before_commit(mark: Any, _: Any) -> bool:
        if callable(handler):
            signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
        mark[0] = _checks.whole("what log returned", log())
        return True

    try:
        yield callback(_COMMIT_HOOK, before_commit, False)
    finally:
        if callable(handler):
            signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)
