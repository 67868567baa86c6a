"""ONNX modes `full` and `simplified`: the module itself, traced with its autograd functions swapped out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bittrue.exporter.onnx import torch_export
from bittrue.exporter.onnx.builder import declare
from bittrue.files import UnsupportedError, onnx_metadata
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture import deploy, movement
from bittrue.layers.capture.captured import Captured
from bittrue.layers.capture.tracing import Compute, intercepted, tensors_in
from bittrue.layers.modes import onnx_export_prep

_BATCH = 2  # at 1, the batch axis could not be told from others


def _traced(size: Any) -> int:
    """`int` would freeze a symbolic size."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


class _FreeBatch(TorchFunctionMode):
    """Restates each reshape that keeps the batch axis as `reshape(-1, ...)`.

    Otherwise `x.view(len(x), -1)` would freeze the batch size, and `x.squeeze()` would drop the axis at size 1.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.__name__ in movement.RESHAPES and args and result.dtype == args[0].dtype:
            before, after = ([_traced(size) for size in x.shape] for x in (args[0], result))
            if before[:1] == after[:1] == [_BATCH]:
                return args[0].reshape(-1, *after[1:])
        return result


class _WithLayers(nn.Module):
    """Returns each layer's result as well. Tracing and onnxsim keep the names of outputs alone."""

    def __init__(self, model: nn.Module, restate_reshapes: bool) -> None:
        super().__init__()
        self.model, self._restate_reshapes = model, restate_reshapes

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        torch_export.stop_log()
        layers = []

        def keep(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
            layers.append(compute(*operands))
            return layers[-1].clone()  # model code may go on in place

        with intercepted(self.model, keep), _FreeBatch() if self._restate_reshapes else torch.no_grad():
            outputs = tensors_in(self.model(*inputs))
        return (*layers, *(y.clone() for y in outputs))  # or the newer exporter renames what is returned as it is


def _trace(module: nn.Module, captured: Captured, outputs: list[str]) -> onnx.ModelProto:
    with torch.inference_mode(False):
        inputs = tuple(torch.zeros(_BATCH, *shape, dtype=torch.float32) for shape in captured.input_shapes)
    try:
        return torch_export.export(_WithLayers(module, captured.has_graph).eval(), inputs, outputs)
    except UnsupportedError as error:
        if own := captured.obstacle or captured.tail:  # the rest is known to export
            cause = f"{error.cause} If the cause is {own} in {type(module).__name__}.forward, rewrite that."
            raise UnsupportedError(cause, error.remedy, error.subject) from error
        raise


def _declare(output: onnx.ValueInfoProto, shape: Sequence[int | str | None]) -> None:
    output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, output.type.tensor_type.elem_type, shape))


def _rename(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    """Give tensors these names, out of the way of any that has one of them already."""
    moved = {**{new: f"{new}/inner" for new in names.values()}, **names}
    for node in graph.node:
        node.input[:], node.output[:] = ([moved.get(name, name) for name in side] for side in (node.input, node.output))
        node.doc_string = ""
        del node.metadata_props[:]  # paths of the exporting machine
    for tensor in graph.initializer:
        tensor.name = moved.get(tensor.name, tensor.name)


def _hoist_constants(graph: onnx.GraphProto) -> None:
    """The tracer writes weights as Constant nodes; tools look for them among the initializers."""
    outputs = {output.name for output in graph.output}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Constant" and node.attribute[0].name == "value" and node.output[0] not in outputs:
            node.attribute[0].t.name = node.output[0]
            graph.initializer.insert(0, node.attribute[0].t)
            del graph.node[index]


def _parameter_names(graph: onnx.GraphProto, layers: dict[str, str]) -> dict[str, str]:
    """Names for the weights and biases of the layers, which are given by their result's tensor."""
    makers = {name: node for node in graph.node for name in node.output}
    constants = {tensor.name for tensor in graph.initializer}
    names: dict[str, str] = {}
    for tensor, layer in layers.items():
        node = makers.get(tensor)
        while node is not None and node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
            node = makers.get(node.input[0]) if node.input and node.input[0] not in layers else None
        for name, role in zip(node.input[1:] if node else (), ("weight", "bias")):
            if name in constants:
                names.setdefault(name, f"{layer}.{role}")
    return names


def _tidied(model: onnx.ModelProto) -> onnx.ModelProto:
    import onnxsim  # slow to import, and only needed here

    try:
        tidy, _ = onnxsim.simplify(model)
    except Exception:  # tidying is optional
        return model
    return model if any(node.domain for node in tidy.graph.node) else tidy


def build(captured: Captured, *, rounds: bool, remove_clamp: bool = False, tidy: bool = True) -> onnx.ModelProto:
    captured.require_static()
    module = deploy.private_copy(captured.module)
    onnx_export_prep(module, simplify=not rounds, remove_clamp=remove_clamp)
    steps = captured.trace.layer_steps
    exposed = [f"exposed{index}" for index in range(len(steps))]
    model = _trace(module, captured, [*exposed, *(f"output{i}" for i in range(len(captured.trace.outputs)))])
    for output, ref in zip(model.graph.output[len(steps) :], captured.trace.outputs):
        if ref is not None:
            _declare(output, ["batch", *ref.shape[1:]] if ref.shape[:1] == (_BATCH,) else [None] * len(ref.shape))
    del model.graph.input[:]  # the tracer leaves out any that is not used
    model.graph.input.extend(declare(f"input{i}", np.float32, x) for i, x in enumerate(captured.input_shapes))
    _hoist_constants(model.graph)
    if tidy:
        model = _tidied(model)

    del model.graph.output[: len(steps)], model.graph.value_info[:]
    layers = {
        s.name: onnx_metadata.StoredLayer(onnx_metadata.tensor_name(s.name), 0, int(s.target.exponent)) for s in steps
    }
    names = {old: layer.tensor for old, layer in zip(exposed, layers.values())}
    _rename(model.graph, _parameter_names(model.graph, names) | names)
    exactness: onnx_metadata.Exactness = "inexact" if not rounds else "unproven" if captured.doubt else "exact"
    onnx_metadata.stamp(model, captured.target.name, "full" if rounds else "simplified", exactness, layers)
    return model
