"""Keeps Python's garbage collector away from the libraries that the program imports as it starts.

Their classes and functions stay until the end, yet the collector would search them again and again while they load,
and once more as Python exits. That is about a sixth of a short command's time.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def pausing_collection(is_program: bool) -> Iterator[None]:
    """Until `resume_collection`. Another program that calls a command keeps its collector as it is."""
    global _is_paused
    if is_program and gc.isenabled():
        gc.disable()
        _is_paused = True
    try:
        yield
    finally:
        resume_collection()


def resume_collection() -> None:
    """What exists by now is never collected. So this must precede a command's work, and any code of the user's."""
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.freeze()
        gc.enable()
