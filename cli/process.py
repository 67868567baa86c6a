"""Ctrl-C and closed pipes. This is in place before anything slow is imported."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from types import FrameType
from typing import Any, TextIO


def _is_starting(frame: FrameType | None) -> bool:
    """Whether one of bittrue's modules is being imported, with whatever it imports."""
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__", "").startswith("bittrue."):
            return True
        frame = frame.f_back
    return False


@contextmanager
def interruptible(is_program: bool) -> Iterator[None]:
    """Ctrl-C and SIGTERM end in KeyboardInterrupt, so that partial files are removed, whatever catches it first."""
    received = []

    def stop(number: int, frame: FrameType | None) -> None:
        # A library that is interrupted while it loads may print a traceback or abort, and nothing is written yet.
        if is_program and _is_starting(frame):
            os._exit(130)
        received.append(number)
        raise KeyboardInterrupt

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        try:
            yield
        finally:
            if received:
                raise KeyboardInterrupt


class _Forgiving:
    """A stream that writes to nowhere once its reader has gone, as after `| head`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _reader_may_be_gone(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not isinstance(error, ConnectionError) and error.errno != errno.EINVAL:  # the latter on Windows
                raise
            # Python flushes the stream once more as it exits, and would then change the exit status.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())

    def write(self, text: str) -> int:
        with self._reader_may_be_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._reader_may_be_gone():
            self._stream.flush()


@contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """Whoever prints, be it typer or a user's model, the command goes on to its reports and its exit status."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        out: Any = _Forgiving(sys.stdout or nowhere)  # a stream that was closed from the start is None
        err: Any = _Forgiving(sys.stderr or nowhere)
        with redirect_stdout(out), redirect_stderr(err):
            try:
                yield
            finally:
                for stream in (out, err):
                    with suppress(OSError):  # such as a full disk, which the command has reported
                        stream.flush()
