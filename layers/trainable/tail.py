"""The host's tail in training. Its values are the simulator's, and the same operators in torch give gradients."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor
from torch.nn import functional

from bittrue.files import UnsupportedError
from bittrue.files.values import Batch
from bittrue.graph.model import Tail
from bittrue.layers.trainable.forward import Signal, with_value

_OPSET_OF_ONE_SOFTMAX_AXIS = 13

Rule = Callable[..., Any]  # it takes a node's operands, and its attributes by their names


class _NoRuleError(Exception):
    """The tail has an operator whose gradient is not known. Its argument is that operator's name."""


class _WithoutGradient(torch.autograd.Function):
    """The forward pass works, and only a backward pass through this output is refused."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, operator: str, *_sources: Tensor) -> Tensor:
        ctx.operator = operator
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise UnsupportedError(
            f"the float operator {ctx.operator} at the end of the model has no gradient in bittrue. Export the model "
            "without it, and apply it to the outputs in torch."
        )


def _listed(axes: Any) -> list[int]:
    return axes.reshape(-1).tolist() if isinstance(axes, Tensor) else list(axes)


def _reduction(function: Callable[..., Tensor]) -> Rule:
    def reduce(x: Tensor, axes: Any = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        listed = [] if axes is None else _listed(axes)
        if not listed and noop_with_empty_axes:
            return x
        return function(x, dim=listed or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduce


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(_listed(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(_listed(axes))
    for axis in sorted(axis % rank for axis in _listed(axes)):
        x = x.unsqueeze(axis)
    return x


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(_listed(starts))
    listed_axes = range(count) if axes is None else _listed(axes)
    listed_steps = [1] * count if steps is None else _listed(steps)
    for axis, start, end, step in zip(listed_axes, _listed(starts), _listed(ends), listed_steps):
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:end:step], dtype=torch.int64, device="cpu"))
    return x


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    picked = x.index_select(axis, indices.long().flatten() % x.shape[axis])
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **attributes: Any) -> Tensor:
    product = (a.T if attributes.get("transA") else a) @ (b.T if attributes.get("transB") else b)
    return attributes.get("alpha", 1) * product + (0 if c is None else attributes.get("beta", 1) * c)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    rank = x.ndim - 2
    if attributes.get("auto_pad", b"NOTSET").startswith(b"SAME") or rank > 2:
        raise _NoRuleError("Conv")
    pads = attributes.get("pads", [0] * 2 * rank)
    padded = functional.pad(x, [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)])
    convolve = functional.conv1d if rank == 1 else functional.conv2d
    stride, dilation = attributes.get("strides", 1), attributes.get("dilations", 1)
    return convolve(padded, weight, bias, stride, 0, dilation, attributes.get("group", 1))


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None, **attributes: float) -> Tensor:
    x = x.clamp(min=attributes.get("min", -math.inf) if low is None else low)
    return x.clamp(max=attributes.get("max", math.inf) if high is None else high)


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _cast(x: Tensor, to: int, **_: Any) -> Tensor:
    return x.to(torch.from_numpy(np.zeros(0, helper.tensor_dtype_to_np_dtype(to))).dtype)


def _as_tensor(proto: onnx.TensorProto) -> Tensor:
    return torch.from_numpy(numpy_helper.to_array(proto).copy())


_OF_THE_SAME_NAME = (
    "Abs Add Ceil Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Round Sigmoid Sin Sqrt Sub Tanh"
)
_RULES: dict[str, Rule] = {
    **{kind: getattr(torch, kind.lower()) for kind in _OF_THE_SAME_NAME.split()},
    "Constant": lambda value: _as_tensor(value),
    "Identity": lambda x: x,
    "Dropout": lambda x, *_, **__: x,
    "Cast": _cast,
    "Div": _divide,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Clip": _clip,
    "Elu": functional.elu,
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Softplus": functional.softplus,
    "HardSwish": functional.hardswish,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "LpNormalization": lambda x, axis=-1, p=2: functional.normalize(x, p, axis),
    "ArgMax": lambda x, axis=0, keepdims=1, **_: x.argmax(axis, bool(keepdims)),
    "ArgMin": lambda x, axis=0, keepdims=1, **_: x.argmin(axis, bool(keepdims)),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Gemm": _gemm,
    "Conv": _conv,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu"),
    "Reshape": _reshape,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_listed(axes)),
    "Unsqueeze": _unsqueeze,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, _listed(shape))),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Slice": _slice,
    "Gather": _gather,
}


def _compute(node: onnx.NodeProto, operands: list[Any], opset: int) -> Tensor:
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type not in _RULES:
        raise _NoRuleError(node.op_type)
    if node.op_type in ("Softmax", "LogSoftmax") and opset < _OPSET_OF_ONE_SOFTMAX_AXIS:
        (x,) = operands
        return _RULES[node.op_type](x.flatten(attributes.get("axis", 1))).reshape(x.shape)
    try:
        return _RULES[node.op_type](*operands, **attributes)
    except TypeError as error:  # it has an operand or an attribute that the rule lacks
        raise _NoRuleError(node.op_type) from error


def _in_torch(file: onnx.ModelProto, layers: Mapping[str, Tensor], batch_size: int) -> list[Tensor]:
    """The outputs, each with one flat row for each input. As in the simulator, every input is run by itself."""
    opset = max(entry.version for entry in file.opset_import if entry.domain in ("", "ai.onnx"))
    constants = {tensor.name: _as_tensor(tensor) for tensor in file.graph.initializer}
    by_port = []
    for port in file.graph.input:
        later_sizes = [axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]]
        by_port.append([torch.cat([row.reshape(-1, *later_sizes)] * batch_size) for row in layers[port.name].cpu()])
    rows = []
    for one_input in zip(*by_port):
        tensors = constants | {port.name: x for port, x in zip(file.graph.input, one_input)}
        for node in file.graph.node:
            if any(name and name not in tensors for name in node.input):
                raise _NoRuleError(f"ahead of {node.op_type}")
            tensors[node.output[0]] = _compute(node, [tensors[name] if name else None for name in node.input], opset)
        rows.append([tensors[port.name].reshape(batch_size, -1)[0] for port in file.graph.output])
    return [torch.stack(parts) for parts in zip(*rows)]


def finish(tail: Tail, batch: Batch, layers: Mapping[str, Signal], batch_size: int) -> list[Tensor]:
    """The model's outputs, from the layers that the tail reads. `batch_size` is the one that the file has."""
    device = next(iter(layers.values())).exact.device
    arrays = tail.finish(batch, {name: signal.exact.cpu().numpy() for name, signal in layers.items()})
    outputs = [torch.from_numpy(y.astype(np.result_type(y, np.float32))).to(device) for y in arrays]
    sources = [signal.real for signal in layers.values() if signal.real is not None]
    if not sources:
        return outputs
    try:
        with torch.autocast("cpu", enabled=False):
            reals = {name: signal.as_float() for name, signal in layers.items()}
            levels = _in_torch(onnx.load_from_string(tail.file), reals, batch_size)
    except _NoRuleError as error:
        return [_WithoutGradient.apply(y, str(error), *sources) for y in outputs]
    return [with_value(x.to(device).reshape(y.shape), y) if x.requires_grad else y for x, y in zip(levels, outputs)]
