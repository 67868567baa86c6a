"""torch's TorchScript exporter, made quiet and safe to call from several threads."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

_ONE_AT_A_TIME = threading.RLock()  # the exporter keeps its state in module globals
_thread = threading.local()


class _WhileExporting(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_thread, "exporting", False)


class _ExportWarning(Warning, metaclass=_WhileExporting):
    """As a filter's category, it matches every warning of the thread that is exporting, and none of another's."""


@contextmanager
def alone() -> Iterator[None]:
    """Whatever the exporter warns of, the check against simulate mode decides.

    `warnings.catch_warnings` would silence every thread, and undo the filters that others set meanwhile.
    """
    with _ONE_AT_A_TIME:
        warnings.simplefilter("ignore", _ExportWarning)
        _thread.exporting = True
        try:
            yield
        finally:
            _thread.exporting = False
            with suppress(ValueError):  # another thread has replaced the filters
                warnings.filters.remove(("ignore", None, _ExportWarning, None, 0))  # type: ignore[attr-defined]


def stop_log() -> None:
    """For the traced `forward` to call. Each export turns on a log that prints the whole graph on failure, from C++."""
    getattr(torch._C, "_jit_set_onnx_log_enabled", bool)(False)
