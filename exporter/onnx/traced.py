"""ONNX modes `full` and `simplified`, which are made by tracing the torch module itself.

A private copy of the module has its autograd functions replaced by operators that ONNX has. It is wrapped so that it
also returns each layer's result, and is traced by `torch_export.py`. Then `traced_graph.py` declares the inputs and
outputs, onnxsim folds the constants, and the layers' results get the layers' names.
"""

from contextlib import nullcontext
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bittrue.exporter.onnx import torch_export, traced_graph
from bittrue.files import UnsupportedError, onnx_metadata
from bittrue.files.values import Shape
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture import deploy, movement
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.tracing import Compute, intercepted, tensors_in
from bittrue.layers.modes import onnx_export_prep

_BATCH_SIZE = 2  # for tracing. At 1, the batch axis could not be told from others


def _shape_while_tracing(tensor: Tensor) -> Shape:
    """A symbolic size is read from its hint, since `int` would freeze it in the export."""
    sizes: tuple[Any, ...] = tensor.shape
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else int(size) for size in sizes)


def _has_batch_axis(shape: Shape) -> bool:
    return shape[:1] == (_BATCH_SIZE,)


class _FreeBatchReshapes(TorchFunctionMode):
    """Restates each reshape that keeps the batch axis as `reshape(-1, ...)`.

    Otherwise `x.view(len(x), -1)` would freeze the batch size, and `x.squeeze()` would drop the axis at size 1.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ not in movement.RESHAPES or not args:
            return result
        operand = args[0]
        if result.dtype != operand.dtype:  # `view` can also reinterpret the bits
            return result
        old_shape = _shape_while_tracing(operand)
        new_shape = _shape_while_tracing(result)
        if _has_batch_axis(old_shape) and _has_batch_axis(new_shape):
            return operand.reshape(-1, *new_shape[1:])
        return result


class _WithLayerResults(nn.Module):
    """Returns each layer's result, and then the model's outputs."""

    def __init__(self, model: nn.Module, restate_reshapes: bool) -> None:
        super().__init__()
        self.model = model
        self._restate_reshapes = restate_reshapes

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        torch_export.stop_log()
        layer_results = []

        def keep_result(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
            result = compute(*operands)
            layer_results.append(result)
            return result.clone()  # the model's code may go on to change it in place

        reshapes = _FreeBatchReshapes() if self._restate_reshapes else nullcontext()
        with intercepted(self.model, keep_result), reshapes:
            outputs = tensors_in(self.model(*inputs))
        # Without a copy, the dynamo exporter would rename an input or a layer's result that is also an output.
        copies = [output.clone() for output in outputs]
        return (*layer_results, *copies)


def _trace(module: nn.Module, captured: Captured) -> onnx.ModelProto:
    """The module as torch exports it, with the layers' results as its first outputs."""
    with torch.inference_mode(False):
        inputs = tuple(torch.zeros(_BATCH_SIZE, *shape, dtype=torch.float32) for shape in captured.input_shapes)
    output_names = [f"exposed{index}" for index in range(len(captured.trace.layer_steps))]
    output_names += [f"output{index}" for index in range(len(captured.trace.outputs))]
    wrapped = _WithLayerResults(module, restate_reshapes=captured.has_graph).eval()
    try:
        return torch_export.export(wrapped, inputs, output_names)
    except UnsupportedError as error:
        suspect = captured.obstacle or captured.tail  # everything else is known to export
        if not suspect:
            raise
        cause = f"{error.cause} If the cause is {suspect} in {type(module).__name__}.forward, rewrite that."
        raise UnsupportedError(cause, error.remedy, error.subject) from error


def _output_shapes(captured: Captured) -> dict[str, traced_graph.DeclaredShape]:
    """What to declare for each output that depends on the inputs. Without a batch axis, only its rank is known."""
    shapes: dict[str, traced_graph.DeclaredShape] = {}
    for index, output in enumerate(captured.trace.outputs):
        if output is None:
            continue
        if _has_batch_axis(output.shape):
            shapes[f"output{index}"] = ["batch", *output.shape[1:]]
        else:
            shapes[f"output{index}"] = [None] * len(output.shape)
    return shapes


def _after_onnxsim(file: onnx.ModelProto) -> onnx.ModelProto:
    """The file stays as it is if onnxsim fails, or brings in operators that are not standard ONNX."""
    import onnxsim  # slow to import, and only needed here

    try:
        simplified, _ = onnxsim.simplify(file)
    except Exception:
        return file
    has_other_domains = any(node.domain for node in simplified.graph.node)
    return file if has_other_domains else simplified


def _exactness(captured: Captured, rounds: bool) -> onnx_metadata.Exactness:
    if not rounds:
        return "inexact"
    return "unproven" if captured.doubt else "exact"


def build(captured: Captured, *, rounds: bool, remove_clamp: bool = False, tidy: bool = True) -> onnx.ModelProto:
    """Mode `full` if it `rounds`, and otherwise `simplified`. `tidy` runs onnxsim on the result."""
    captured.require_static()
    module = deploy.private_copy(captured.module)
    onnx_export_prep(module, simplify=not rounds, remove_clamp=remove_clamp)
    layers = {
        step.name: onnx_metadata.StoredLayer(onnx_metadata.tensor_name(step.name), exponent=int(step.target.exponent))
        for step in captured.trace.layer_steps
    }

    file = _trace(module, captured)
    traced_graph.prepare(file, captured.input_shapes, _output_shapes(captured))
    if tidy:
        file = _after_onnxsim(file)
    traced_graph.name_layers(file, [layer.tensor for layer in layers.values()])

    mode = "full" if rounds else "simplified"
    onnx_metadata.stamp(file, captured.target.name, mode, _exactness(captured, rounds), layers)
    return file
