"""A graph as a torch module of chip layers."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from bittrue.files import UnsupportedError
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Node
from bittrue.graph.model import Model
from bittrue.graph.passes.shift_arithmetic import require_shift_arithmetic
from bittrue.layers import setting
from bittrue.layers.arithmetic.parameters import torch_weight
from bittrue.layers.base import ChipLayer
from bittrue.layers.conv import pool_module
from bittrue.layers.eltwise import Add, BitwiseOr, BitwiseXor, Sub
from bittrue.layers.linear import FusedSoftwareLinearReLU
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.targets.max7800x import stored_weights
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.stages import runs_in_software

_NAMESPACES = {"torch": torch, "F": functional, "operator": operator}


@dataclass(frozen=True)
class Call:
    """A function, by its name in source text, with the arguments that follow its operands."""

    function: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def takes_list(self) -> bool:
        return self.function == "torch.cat"

    def __call__(self, *operands: Tensor) -> Tensor:
        space, name = self.function.split(".")
        function: Callable[..., Tensor] = getattr(_NAMESPACES[space], name)
        return function(*([list(operands)] if self.takes_list else operands), *self.args, **self.kwargs)


def glue_call(op: ops.Op, shape: Shape, exponent: int = 0) -> Call:
    """The torch call for glue on a tensor of this shape, which holds its integers times 2**exponent."""
    match op:
        case ops.Reshape(shape=target):
            flattens = len(target) == 1 and shape
            return Call("torch.flatten", (1,)) if flattens else Call("torch.reshape", ((-1, *target),))
        case ops.Transpose(order=order):
            return Call("torch.permute", ((0, *(axis + 1 for axis in order)),))
        case ops.Concat(axis=axis):
            return Call("torch.cat", (axis + 1,))
        case ops.Pad(widths=widths):
            first = next((axis for axis, width in enumerate(widths) if any(width)), 0)
            return Call("F.pad", (tuple(side for width in reversed(widths[first:]) for side in width),))
        case ops.Take(axis=axis, indices=indices):
            return Call("operator.getitem", ((*[slice(None)] * (axis + 1), op.as_slice or list(indices)),))
        case ops.Pool(kind="max", window=window):
            return Call(f"F.max_pool{len(window)}d", (window, op.stride, 0, op.dilation))
        case ops.Clamp(low=low, high=high):
            return Call("torch.clamp", (low * 2.0**exponent, high * 2.0**exponent))
        case ops.Rescale() if op.is_left_shift:  # the exponent falls by as much
            return Call("torch.clone")
    raise UnsupportedError(f"torch has no form of the operation {type(op).__name__} between layers.")


class GraphModule(nn.Module):
    """Calls its children as the graph says. They hold the parameters. Several outputs are returned as a tuple."""

    def __init__(self, graph: Graph, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._graph, self._glue, exponents = graph, dict[str, Call](), dict.fromkeys(graph.inputs, 0)
        for node in graph.nodes:
            exponents[node.name] = node.exponent
            if node.layer is None:
                left_shift = node.op.left_shift if isinstance(node.op, ops.Rescale) else 0
                exponents[node.name] = exponents[node.inputs[0]] - left_shift
                self._glue[node.name] = glue_call(node.op, graph.operand(node).shape, exponents[node.name])
        self._modules.update(layers)  # add_module refuses names with a dot, and those of a module's own attributes

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # which may be a layer's name too
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        if len(inputs) != len(self._graph.inputs):
            raise TypeError(f"the model has {len(self._graph.inputs)} input(s), and {len(inputs)} were given")
        tensors = dict(zip(self._graph.inputs, inputs))
        for nodes in self._graph.calls:
            call: Any = self._glue.get(name := nodes[-1].name) or self._modules[name]
            tensors[name] = call(*(tensors[x] for x in nodes[0].inputs))
        outputs = tuple(tensors[x.tensor] for x in self._graph.outputs)
        return outputs if len(outputs) > 1 else outputs[0]


def torch_op(op: ops.Weighted, bias: ops.Int64Array | None, scale: float = 1.0) -> nn.Module:
    outputs, inputs, *kernel = op.weight.shape
    common: dict[str, Any] = {"bias": False, "device": "meta"}  # there, no weights are drawn only to be replaced
    if isinstance(op, ops.Conv):
        kind: Any = nn.Conv1d if len(kernel) == 1 else nn.Conv2d
        padding = [before for before, _ in op.padding]
        module = kind(inputs * op.groups, outputs, kernel, op.stride, padding, op.dilation, op.groups, **common)
    else:
        kind = nn.ConvTranspose2d if isinstance(op, ops.ConvTranspose) else nn.Linear
        shape = (kernel, 2, op.padding, 1, op.groups) if isinstance(op, ops.ConvTranspose) else ()
        module = kind(inputs * getattr(op, "groups", 1), outputs, *shape, **common)
    module.weight = nn.Parameter(torch.tensor(torch_weight(op) * scale, dtype=torch.float32))
    module.bias = None if bias is None else nn.Parameter(torch.tensor(bias * scale, dtype=torch.float32))
    return module


def _chip_layer(nodes: Sequence[Node]) -> ChipLayer:
    first, op = nodes[0].op, nodes[-1].op
    if isinstance(op, ops.Elementwise):
        return next(kind for kind in (Add, Sub, BitwiseXor, BitwiseOr) if kind.kind == op.kind)()
    pooling = pool = None
    if isinstance(first, ops.Pool):
        pooling = first.kind.title()
        pool = pool_module(pooling, *first.sizes, len(first.window))
    if not isinstance(op, ops.Weighted):
        return QuantizationAwareModule(pooling, None, False, 8, 8, True, pool)
    step, bits = op.rescale, op.weight_bits
    activation = {"relu": "ReLU", "abs": "Abs", None: None}[step.activation if step else None]
    if runs_in_software(nodes[-1]):
        software = FusedSoftwareLinearReLU(1, 1, relu=bool(activation))
        software.op = torch_op(op, op.bias)
        return software
    module = torch_op(op, None if op.bias is None else stored_weights.stored_bias(op))
    layer = QuantizationAwareModule(pooling, activation, step is None, bits, bits, True, pool, module)
    layer.assign(output_shift=step.total_shift - 8 + bits if step else 0)
    return layer


def as_module(model: Model) -> GraphModule:
    """In simulate mode, without the host's tail."""
    graph, layers = model.graph, {}
    require_shift_arithmetic(graph, "simulate mode")
    with setting.using(setting.Setting(device_of(model), True, model.round_avg)), torch.inference_mode(False):
        for nodes in (nodes for nodes in graph.calls if nodes[0].layer):
            layer = layers[nodes[-1].name] = _chip_layer(nodes)
            if nodes[-1].exponent:
                layer.set_exponent(float(nodes[-1].exponent))
    return GraphModule(graph, layers).eval()
