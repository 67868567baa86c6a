"""A graph as a torch module of chip layers: the reverse of capturing a module.

This gives simulate mode to a model that came as a graph, from a network description or an exported file. Each of the
graph's layers becomes an ai8x layer that holds its parameters. Each node of *glue*, which is what lies between the
layers, becomes a `Call` of a torch function.
"""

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
from bittrue.graph.ops import Widths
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
_ELEMENTWISE_LAYERS: dict[str, Callable[[], ChipLayer]] = {"add": Add, "sub": Sub, "xor": BitwiseXor, "or": BitwiseOr}
_ACTIVATION_NAMES = {"relu": "ReLU", "abs": "Abs", None: None}


@dataclass(frozen=True)
class Call:
    """A call of a torch function, as data, so that it can be run and also written as source text."""

    function: str  # such as "torch.cat" or "F.pad"
    args: tuple[Any, ...] = ()  # those that follow the operands
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The function's name without its namespace: `softmax` for `F.softmax`."""
        return self.function.partition(".")[2]

    @property
    def takes_list(self) -> bool:
        """Whether the operands are passed as one list."""
        return self.function == "torch.cat"

    def __call__(self, *operands: Tensor) -> Tensor:
        namespace, name = self.function.split(".")
        function: Callable[..., Tensor] = getattr(_NAMESPACES[namespace], name)
        if self.takes_list:
            return function(list(operands), *self.args, **self.kwargs)
        return function(*operands, *self.args, **self.kwargs)


def _torch_padding(widths: Widths) -> tuple[int, ...]:
    """As `F.pad` takes them: from the last axis backwards, and only as far as the first that is padded."""
    first_padded_axis = next((axis for axis, width in enumerate(widths) if any(width)), 0)
    return tuple(amount for width in reversed(widths[first_padded_axis:]) for amount in width)


def glue_call(op: ops.Op, shape: Shape, exponent: int = 0) -> Call:
    """The torch call for glue on a tensor of this shape, which holds its integers times 2**exponent.

    The graph's shapes and axes leave out the batch axis, and the call's include it.
    """
    match op:
        case ops.Reshape() if len(op.shape) == 1 and shape:
            return Call("torch.flatten", (1,))
        case ops.Reshape():
            return Call("torch.reshape", ((-1, *op.shape),))
        case ops.Transpose():
            order = (0, *(axis + 1 for axis in op.order))
            return Call("torch.permute", (order,))
        case ops.Concat():
            return Call("torch.cat", (op.axis + 1,))
        case ops.Pad():
            return Call("F.pad", (_torch_padding(op.widths),))
        case ops.Take():
            whole_axes = [slice(None)] * (op.axis + 1)
            index = (*whole_axes, op.as_slice or list(op.indices))
            return Call("operator.getitem", (index,))
        case ops.Pool(kind="max"):
            padding = 0
            return Call(f"F.max_pool{len(op.window)}d", (op.window, op.stride, padding, op.dilation))
        case ops.Clamp():
            return Call("torch.clamp", (op.low * 2.0**exponent, op.high * 2.0**exponent))
        case ops.Rescale() if op.is_left_shift:  # the exponent falls by as much, so the real values stay
            return Call("torch.clone")
    raise UnsupportedError(f"torch has no form of the operation {type(op).__name__} between layers.")


def _glue_calls(graph: Graph) -> dict[str, Call]:
    """The call for each node that belongs to no layer, by the node's name."""
    calls = {}
    exponents = dict.fromkeys(graph.inputs, 0)  # the module's tensors hold the graph's integers times 2**exponent
    for node in graph.nodes:
        if node.layer is not None:
            exponents[node.name] = node.exponent
            continue
        left_shift = node.op.left_shift if isinstance(node.op, ops.Rescale) else 0
        exponents[node.name] = exponents[node.inputs[0]] - left_shift
        calls[node.name] = glue_call(node.op, graph.operand(node).shape, exponents[node.name])
    return calls


class GraphModule(nn.Module):
    """Calls its children as the graph says. They hold the parameters. Several outputs are returned as a tuple."""

    def __init__(self, graph: Graph, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._graph = graph
        self._glue = _glue_calls(graph)
        self._modules.update(layers)  # add_module refuses names with a dot, and those of a module's own attributes

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # if a layer has this name too, nn.Module would refuse the flag that `eval` sets
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def starts_state_afresh(self) -> bool:
        """Whether its graph has a state, which a module does not carry along."""
        return bool(self._graph.states)

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        if len(inputs) != len(self._graph.inputs):
            raise TypeError(f"the model has {len(self._graph.inputs)} input(s), and {len(inputs)} were given")
        tensors = dict(zip(self._graph.inputs, inputs))
        for nodes in self._graph.calls:  # a layer's body, or one node of glue
            name = nodes[-1].name
            call = self._glue[name] if name in self._glue else self._modules[name]
            assert call is not None
            operands = [tensors[operand] for operand in nodes[0].inputs]
            tensors[name] = call(*operands)
        outputs = tuple(tensors[output.tensor] for output in self._graph.outputs)
        return outputs if len(outputs) > 1 else outputs[0]


def _without_parameters(op: ops.Weighted) -> nn.Module:
    """torch's own layer for this operation. It is on the meta device, so no weights are drawn only to be replaced."""
    outputs, inputs_per_group = op.weight.shape[:2]
    options: dict[str, Any] = {"bias": False, "device": "meta"}
    if not isinstance(op, ops.Convolution):
        return nn.Linear(inputs_per_group, outputs, **options)

    inputs = inputs_per_group * op.groups
    options |= {"kernel_size": op.kernel, "groups": op.groups}
    if isinstance(op, ops.ConvTranspose):
        options |= {"stride": 2, "padding": op.padding, "output_padding": 1}
        return nn.ConvTranspose2d(inputs, outputs, **options)
    assert isinstance(op, ops.Conv)
    options |= {"stride": op.stride, "padding": [before for before, _ in op.padding], "dilation": op.dilation}
    conv_class = nn.Conv1d if len(op.kernel) == 1 else nn.Conv2d
    return conv_class(inputs, outputs, **options)


def torch_op(op: ops.Weighted, bias: ops.Int64Array | None, scale: float = 1.0) -> nn.Module:
    """torch's own convolution or linear layer, with the operation's weights and this bias, both times `scale`."""
    module = _without_parameters(op)
    module.weight = nn.Parameter(torch.tensor(torch_weight(op) * scale, dtype=torch.float32))
    if bias is not None:
        module.bias = nn.Parameter(torch.tensor(bias * scale, dtype=torch.float32))
    return module


def _chip_layer(body: Sequence[Node]) -> ChipLayer:
    """The ai8x layer for an element-wise operation, or for optional pooling and then optional weights."""
    first_op = body[0].op
    last_op = body[-1].op
    if isinstance(last_op, ops.Elementwise):
        return _ELEMENTWISE_LAYERS[last_op.kind]()

    pooling = None
    pool = None
    if isinstance(first_op, ops.Pool):
        pooling = first_op.kind.title()
        pool = pool_module(pooling, first_op.window, first_op.stride, first_op.dilation, axes=len(first_op.window))
    if not isinstance(last_op, ops.Weighted):
        return QuantizationAwareModule(pooling, weight_bits=8, bias_bits=8, quantize_activation=True, pool=pool)

    rescale = last_op.rescale
    activation = _ACTIVATION_NAMES[rescale.activation] if rescale else None
    if runs_in_software(body[-1]):
        software_layer = FusedSoftwareLinearReLU(1, 1, relu=activation is not None)
        software_layer.op = torch_op(last_op, last_op.bias)  # in place of the one of size 1
        return software_layer

    bits = last_op.weight_bits
    bias = None if last_op.bias is None else stored_weights.stored_bias(last_op)
    layer = QuantizationAwareModule(
        pooling,
        activation,
        wide=rescale is None,
        weight_bits=bits,
        bias_bits=bits,
        quantize_activation=True,
        pool=pool,
        op=torch_op(last_op, bias),
    )
    implicit_shift = 8 - bits  # what the chip adds to the output shift for narrow weights
    layer.assign(output_shift=rescale.total_shift - implicit_shift if rescale else 0)
    return layer


def as_module(model: Model) -> GraphModule:
    """The model's graph in simulate mode. The host's tail is not part of it."""
    graph = model.graph
    require_shift_arithmetic(graph, "simulate mode")
    simulate_mode = setting.Setting(device_of(model), simulate=True, round_avg=model.round_avg)
    layers = {}
    with setting.using(simulate_mode), torch.inference_mode(False):
        for nodes in graph.calls:
            if not nodes[0].layer:
                continue
            result = nodes[-1]
            layer = _chip_layer(nodes)
            if result.exponent:
                layer.set_exponent(float(result.exponent))
            layers[result.name] = layer
    return GraphModule(graph, layers).eval()
