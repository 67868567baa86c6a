"""From nodes and their scales to a module of chip layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bittrue.conversion.float_graph.nodes import Glue, Network, Node, Pool, Sum, Weighted
from bittrue.conversion.max7800x import glue_layers
from bittrue.conversion.max7800x.scaling import final_layers, weights
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.conversion.max7800x.scaling.tuning import Plan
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

_CLASSES = {name: kind for home in (conv, eltwise, fused, linear) for name, kind in vars(home).items()}


@dataclass(frozen=True)
class Assembled:
    model: GraphModule
    layers: dict[str, Any]
    constructors: dict[str, Call]  # of the layers, in the ai8x interface
    names: dict[Node, str]  # of the layers
    gains: dict[Node, float]  # the float value of 1 in a layer's result, apart from its range, while it trains
    oversized: list[str]  # what the layers' constructors had against the device


def width(bits: int) -> dict[str, Any]:
    return {"weight_bits": bits, "bias_bits": bits, "quantize_activation": True}


def _pooling(op: ops.Pool) -> list[Any]:
    return [sizes[0] if len(set(sizes)) == 1 else sizes for sizes in op.sizes]


def _constructor(node: Node, pool: Pool | None, weight_bits: int, wide: bool) -> Call:
    if isinstance(node, Sum):
        return Call("ai8x.Sub" if node.subtracts else "ai8x.Add")
    if isinstance(node, Pool):
        size, stride, dilation = _pooling(node.op)
        options = {"stride": stride, **({"dilation": dilation} if dilation != 1 else {}), **width(weight_bits)}
        return Call(f"ai8x.{node.op.kind.title()}Pool{len(node.op.window)}d", (size,), options)
    assert isinstance(node, Weighted)
    size, stride, dilation = _pooling(pool.op) if pool else (None, None, 1)
    outputs, inputs, *kernel = node.weight.shape
    given = {  # each with the value that goes without saying
        "pool_size": (size, None),
        "pool_stride": (stride, None),
        "pool_dilation": (dilation, 1),
        "stride": (2 if node.kind == "ConvTranspose2d" else 1, 1),
        "padding": (node.padding, 0),
        "dilation": (node.dilation, 1),
        "groups": (outputs if node.depthwise else 1, 1),
        "bias": (node.bias is not None, None),
        "wide": (wide, False),
    }
    options = {key: value for key, (value, default) in given.items() if value != default}
    name = f"{pool.op.kind.title() + 'Pool' if pool else ''}{node.kind}{node.function or ''}"
    return Call(
        f"ai8x.{name if name == node.kind else 'Fused' + name}",
        (outputs if node.depthwise else inputs, outputs, *kernel[:1]),
        {**options, **width(weight_bits)},
    )


def _is_fused(network: Network, node: Node) -> bool:
    """Pooling is free in front of a convolution, also if several have to do the same."""
    return isinstance(node, Pool) and all(isinstance(x, Weighted) and x.kind != "Linear" for x in network.readers(node))


def _construct(call: Call, device: Device, name: str, oversized: list[str]) -> Any:
    kind = _CLASSES[call.function.removeprefix("ai8x.")]
    try:
        with setting.using(setting.Setting(device)):
            return kind(*call.args, **call.kwargs)
    except ConstraintError as error:  # only sizes are left to be at fault
        oversized.append(f"{name}: {error}")
        with setting.using(setting.Setting(device, enforce_limits=False)):
            return kind(*call.args, **call.kwargs)


def _fill(layer: QuantizationAwareModule, node: Weighted, scaled: weights.Scaled, asked: float | None) -> int:
    """Returns the power of two by which a wide layer's results are too large, as it has no shift to undo it."""
    stretch = scaled.exponent if layer.wide else 0
    if stretch:
        bias = None if scaled.bias is None else scaled.bias * 2.0**stretch
        scaled = replace(scaled, weight=scaled.weight * 2.0**stretch, bias=bias, exponent=0)
    weight, bias, quantile = weights.trainable(scaled, layer.bits)
    layer.op.weight.data.copy_(weight.transpose(0, 1) if node.kind == "ConvTranspose2d" else weight)
    if bias is not None:
        layer.op.bias.data.copy_(bias)
    layer.assign(shift_quantile=(quantile := asked or quantile))
    return stretch + int(quantizer.weight_exponent(weight, bias, layer.bits, quantile)) if layer.wide else 0


def assemble(scaler: Scaler, plan: Plan, device: Device, quantiles: Mapping[Node, float] | None = None) -> Assembled:
    network = scaler.network
    encoded = [[x, *glue_layers.encoded_glue(network, x)] for x in network.inputs]
    builder = GraphBuilder([ops.Value(chain[-1].shape) for chain in encoded])
    tensors: dict[Node, str] = {node: name for chain, name in zip(encoded, builder.values) for node in chain}
    final, gains = final_layers.final_layers(network), dict.fromkeys(network.nodes, 1.0)
    layers, constructors, names, oversized, taken = {}, {}, {}, list[str](), set[str]()
    for node in (x for x in network.nodes if x not in tensors and not _is_fused(network, x)):
        pool = next((x for x in node.inputs if isinstance(x, Pool) and x not in tensors), None)
        operands = [tensors[x] for x in (pool or node).inputs]
        if isinstance(node, Glue):
            tensors[node] = builder.add(node.op, operands)
            continue
        name = names[node] = identifier(node.name, taken)
        constructors[name] = _constructor(node, pool, scaler.bits.get(node, scaler.weight_bits), node in scaler.wide)
        layer = layers[name] = _construct(constructors[name], device, name, oversized)
        excess = 0
        if isinstance(node, Sum):
            layer.set_clamp(True)
        elif isinstance(node, Weighted):
            scaled = plan.layers.get(node) or weights.identity(node, layer.bits)
            excess = _fill(layer, node, scaled, (quantiles or {}).get(node))
        if node in final:  # outputs near the float model's keep a loss such as cross-entropy at its temperature
            exponent = min(max(round(math.log2(plan.ranges[scaler.ties.values[node]].max())), -16), 16)
            layer.set_exponent(float(exponent - excess))
            gains[node] = 2.0**-exponent
        tensors[node] = builder.add_layer(name, layer.operations(), operands)
    graph = builder.finish(Output(tensors[x.node]) for x in network.outputs)
    return Assembled(GraphModule(graph, layers).eval(), layers, constructors, names, gains, oversized)
