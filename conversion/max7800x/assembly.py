"""From the float graph and a plan of its scales to a module of chip layers, in quantization-aware mode."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Node, Pooling, Sum, Weighted
from bittrue.conversion.max7800x.constructors import constructor
from bittrue.conversion.max7800x.rewriting.glue_removal import glue_left_to_encode
from bittrue.conversion.max7800x.scaling import final_layers, weights
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.conversion.max7800x.scaling.tuning import Plan
from bittrue.conversion.max7800x.scaling.weights import ScaledWeights
from bittrue.conversion.python_text import identifier
from bittrue.files import ConstraintError
from bittrue.graph import ops
from bittrue.graph.builder import GraphBuilder
from bittrue.graph.graph import Output
from bittrue.layers import conv, eltwise, fused, linear, setting
from bittrue.layers.arithmetic import quantizer
from bittrue.layers.capture.graph_module import Call, GraphModule
from bittrue.layers.weighted import QuantizationAwareModule
from bittrue.targets.max7800x.devices import Device

_LAYER_CLASSES = vars(conv) | vars(eltwise) | vars(fused) | vars(linear)
_LARGEST_FINAL_EXPONENT = 16


@dataclass(frozen=True)
class Assembled:
    model: GraphModule
    names: dict[Node, str]  # of the nodes that have become layers
    layers: dict[str, Any]  # by name
    constructors: dict[str, Call]  # by name
    # A result of the model, times this and its range, is the float value. It undoes a final scale, and is otherwise 1.
    gains: dict[Node, float]
    oversized: list[str]  # a message for each layer that is too large for the device


def assemble(scaler: Scaler, plan: Plan, device: Device, quantiles: Mapping[Node, float] | None = None) -> Assembled:
    """`quantiles` has the `shift_quantile` of the layers for which a policy sets one."""
    graph = scaler.graph
    # The model's inputs are what `encode` gives, so they come after any glue that it takes over.
    encoded_chains = [[node, *glue_left_to_encode(graph, node)] for node in graph.inputs]
    builder = GraphBuilder([ops.Value(chain[-1].shape) for chain in encoded_chains])
    tensors: dict[Node, str] = {node: name for chain, name in zip(encoded_chains, builder.values) for node in chain}

    final = final_layers.final_layers(graph)
    gains = dict.fromkeys(graph.nodes, 1.0)
    names: dict[Node, str] = {}
    layers: dict[str, Any] = {}
    constructors: dict[str, Call] = {}
    oversized: list[str] = []
    taken_names: set[str] = set()
    for node in graph.nodes:
        if node in tensors or _fuses_into_readers(graph, node):
            continue
        source = node.inputs[0]
        fused_pooling = source if isinstance(source, Pooling) and source not in tensors else None
        operands = [tensors[operand] for operand in (fused_pooling or node).inputs]
        if isinstance(node, Glue):
            tensors[node] = builder.add(node.op, operands)
            continue

        name = identifier(node.name, taken_names)
        bits = scaler.bits[node] if isinstance(node, Weighted) else scaler.weight_bits
        call = constructor(node, fused_pooling, bits, is_wide=node in scaler.wide)
        try:
            layer = _construct(call, device, enforce_limits=True)
        except ConstraintError as error:  # the geometry is the chip's by now, so only a size can be at fault
            oversized.append(f"{name}: {error}")
            layer = _construct(call, device, enforce_limits=False)

        surplus_exponent = 0
        if isinstance(node, Sum):
            layer.set_clamp(True)
        elif isinstance(node, Weighted):
            scaled = plan.layers.get(node) or weights.of_copy(node, layer.bits)
            surplus_exponent = _set_parameters(layer, node, scaled, (quantiles or {}).get(node))
        if node in final:
            # With outputs about as large as the float model's, a loss such as cross-entropy keeps its temperature.
            exponent = round(math.log2(plan.ranges[scaler.slots.of_values[node]].max()))
            exponent = min(max(exponent, -_LARGEST_FINAL_EXPONENT), _LARGEST_FINAL_EXPONENT)
            layer.set_exponent(float(exponent - surplus_exponent))
            gains[node] = 2.0**-exponent

        names[node] = name
        layers[name] = layer
        constructors[name] = call
        tensors[node] = builder.add_layer(name, layer.operations(), operands)

    chip_graph = builder.finish(Output(tensors[output.node]) for output in graph.outputs)
    return Assembled(GraphModule(chip_graph, layers).eval(), names, layers, constructors, gains, oversized)


def _fuses_into_readers(graph: FloatGraph, node: Node) -> bool:
    """Pooling is free in front of a convolution, even if several convolutions each have to repeat it."""
    if not isinstance(node, Pooling):
        return False
    return all(isinstance(reader, Weighted) and reader.kind != "Linear" for reader in graph.readers(node))


def _construct(call: Call, device: Device, enforce_limits: bool) -> Any:
    layer_class = _LAYER_CLASSES[call.function.removeprefix("ai8x.")]
    with setting.using(setting.Setting(device, enforce_limits=enforce_limits)):
        return layer_class(*call.args, **call.kwargs)


def _set_parameters(
    layer: QuantizationAwareModule, node: Weighted, scaled: ScaledWeights, wanted_quantile: float | None
) -> int:
    """Returns the power of two by which the layer's results are too large.

    That is 0 unless the layer is wide. A wide layer has no output shift to undo the stretching of its weights.
    """
    stretch = scaled.exponent if layer.wide else 0
    if stretch:
        stretched_bias = None if scaled.bias is None else scaled.bias * 2.0**stretch
        scaled = replace(scaled, weight=scaled.weight * 2.0**stretch, bias=stretched_bias, exponent=0)
    weight, bias, quantile = weights.for_training(scaled, layer.bits)
    quantile = wanted_quantile or quantile
    layer.op.weight.data.copy_(weight.transpose(0, 1) if node.kind == "ConvTranspose2d" else weight)
    if bias is not None:
        layer.op.bias.data.copy_(bias)
    layer.assign(shift_quantile=quantile)
    if not layer.wide:
        return 0
    return stretch + int(quantizer.weight_exponent(weight, bias, layer.bits, quantile))
