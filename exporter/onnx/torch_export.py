"""torch's ONNX exporters, made quiet and safe to call from several threads."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from bittrue.files import UnsupportedError, brief
from bittrue.files.onnx_metadata import OPSET
from bittrue.precision.torch_versions import torchscript_options

_ONE_AT_A_TIME = threading.RLock()  # the exporter keeps its state in module globals
_thread = threading.local()
_REGISTRY_LOG = logging.getLogger("torch.onnx._internal.exporter._registration")  # it asks for torchvision each time
_REGISTRY_LOG.addFilter(lambda record: not getattr(_thread, "exporting", False))


class _WhileExporting(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return getattr(_thread, "exporting", False)


class _ExportWarning(Warning, metaclass=_WhileExporting):
    """As a filter's category, it matches every warning of the thread that is exporting, and none of another's."""


@contextmanager
def _alone() -> Iterator[None]:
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


def _with_torchscript(module: nn.Module, inputs: tuple[Tensor, ...], names: dict[str, Any]) -> onnx.ModelProto:
    stream: Any = io.BytesIO()
    axes = {name: {0: "batch"} for name in names["input_names"]}
    torch.onnx.export(module, inputs, stream, opset_version=OPSET, dynamic_axes=axes, **names, **torchscript_options())
    return onnx.load_from_string(stream.getvalue())


def _with_dynamo(module: nn.Module, inputs: tuple[Tensor, ...], names: dict[str, Any]) -> onnx.ModelProto:
    """Its optimizer rounds constants, and its own opset is the lowest that it writes without converting."""
    shapes = (tuple({0: torch.export.Dim.AUTO} for _ in inputs),)
    options: dict[str, Any] = {"opset_version": 18, "optimize": False, "verbose": False, **names}
    program: Any = torch.onnx.export(module, inputs, dynamo=True, dynamic_shapes=shapes, **options)
    return program.model_proto


def export(module: nn.Module, inputs: tuple[Tensor, ...], outputs: list[str]) -> onnx.ModelProto:
    """With the deprecated exporter while torch has it: the other takes seconds, and needs onnxscript."""
    names, failures = {"input_names": [f"input{i}" for i in range(len(inputs))], "output_names": outputs}, []
    for name, exporter in (("TorchScript", _with_torchscript), ("dynamo", _with_dynamo)):
        try:
            with _alone(), torch.inference_mode(False), torch.no_grad():
                return exporter(module, inputs, names)
        except Exception as error:
            failures.append(f"{name}: {brief(error)}")
    raise UnsupportedError(
        f"the ONNX exporters of torch {torch.__version__} fail ({'; '.join(failures)}).",
        "The second needs pip install onnxscript. Mode 'integer' needs neither.",
        "exporter",
    )
