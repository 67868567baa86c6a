"""Parsing Python text, which an `.npy` header is too, while other threads may be doing the same.

Before 3.11.8, all parses share one depth counter (CPython's gh-106905). If the garbage collector runs during a parse
and lets another begin, the first ends in a SystemError.
"""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ONE_AT_A_TIME = threading.RLock()  # the collector's switch is process-wide
if hasattr(os, "register_at_fork"):  # or a child could start with the lock taken and the collector off
    _release = _ONE_AT_A_TIME.release
    os.register_at_fork(before=_ONE_AT_A_TIME.acquire, after_in_parent=_release, after_in_child=_release)


@contextmanager
def undisturbed() -> Iterator[None]:
    with _ONE_AT_A_TIME:
        was_collecting = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_collecting:
                gc.enable()
