"""Calling torch's ONNX exporters, quietly and safely from any thread.

torch has two. The TorchScript one is deprecated, but is tried first for as long as it exists, since the dynamo one
takes seconds and needs onnxscript. Both keep state in module globals, so only one export runs at a time. Their warnings
and logs are silenced, for the exporting thread alone: the file is judged by comparing it with simulate mode.
"""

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

_DYNAMO_OPSET = 18  # the lowest that it writes without a conversion
_EXPORT_LOCK = threading.RLock()


class _ThreadState(threading.local):
    is_exporting = False


_this_thread = _ThreadState()

# This logger asks for torchvision at every export.
_REGISTRY_LOG = logging.getLogger("torch.onnx._internal.exporter._registration")
_REGISTRY_LOG.addFilter(lambda record: not _this_thread.is_exporting)


class _MatchesWhileExporting(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _this_thread.is_exporting


class _ExportWarning(Warning, metaclass=_MatchesWhileExporting):
    """As a filter's category, it matches every warning of the thread that is exporting, and none of another's."""


@contextmanager
def _exclusive_and_quiet() -> Iterator[None]:
    """`warnings.catch_warnings` will not do: it silences every thread, and undoes filters that others set meanwhile."""
    with _EXPORT_LOCK:
        warnings.simplefilter("ignore", _ExportWarning)
        _this_thread.is_exporting = True
        try:
            yield
        finally:
            _this_thread.is_exporting = False
            with suppress(ValueError):  # another thread has replaced the filters
                warnings.filters.remove(("ignore", None, _ExportWarning, None, 0))  # type: ignore[attr-defined]


def stop_log() -> None:
    """Turn off the C++ log that prints the whole graph when a TorchScript export fails.

    Each export turns it on, so the `forward` that is being traced must call this.
    """
    if hasattr(torch._C, "_jit_set_onnx_log_enabled"):  # it will go with that exporter
        torch._C._jit_set_onnx_log_enabled(False)


def _with_torchscript(
    module: nn.Module, inputs: tuple[Tensor, ...], input_names: list[str], output_names: list[str]
) -> onnx.ModelProto:
    stream: Any = io.BytesIO()  # torch's annotation allows only paths
    torch.onnx.export(
        module,
        inputs,
        stream,
        input_names=input_names,
        output_names=output_names,
        opset_version=OPSET,
        dynamic_axes={name: {0: "batch"} for name in input_names},
        **torchscript_options(),
    )
    return onnx.load_from_string(stream.getvalue())


def _with_dynamo(
    module: nn.Module, inputs: tuple[Tensor, ...], input_names: list[str], output_names: list[str]
) -> onnx.ModelProto:
    free_batch_axes = tuple({0: torch.export.Dim.AUTO} for _ in inputs)
    program = torch.onnx.export(
        module,
        inputs,
        input_names=input_names,
        output_names=output_names,
        opset_version=_DYNAMO_OPSET,
        dynamo=True,
        dynamic_shapes=(free_batch_axes,),  # `forward(*inputs)` has one parameter
        optimize=False,  # the optimizer rounds constants
        verbose=False,
    )
    assert program is not None
    return program.model_proto


_EXPORTERS = {"TorchScript": _with_torchscript, "dynamo": _with_dynamo}  # in order of preference


def export(module: nn.Module, inputs: tuple[Tensor, ...], output_names: list[str]) -> onnx.ModelProto:
    """Trace a module whose `forward` takes `*inputs`. They are named `input0` and so on, with a free batch axis."""
    input_names = [f"input{index}" for index in range(len(inputs))]
    failures = []
    for name, exporter in _EXPORTERS.items():
        try:
            with _exclusive_and_quiet(), torch.inference_mode(False), torch.no_grad():
                return exporter(module, inputs, input_names, output_names)
        except Exception as error:
            failures.append(f"{name}: {brief(error)}")
    raise UnsupportedError(
        f"the ONNX exporters of torch {torch.__version__} fail ({'; '.join(failures)}).",
        "The second needs pip install onnxscript. Mode 'integer' needs neither.",
        "exporter",
    )
