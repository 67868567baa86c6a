"""The call that constructs a node's chip layer, in the ai8x interface. It is run, and written into `model.py`."""

from typing import Any

from bittrue.conversion.float_graph.nodes import Node, Pooling, Sum, Weighted
from bittrue.graph import ops
from bittrue.layers.capture.graph_module import Call

# Arguments with these values are left out.
_DEFAULTS = {"pool_dilation": 1, "stride": 1, "padding": 0, "dilation": 1, "groups": 1, "wide": False}


def bit_arguments(bits: int) -> dict[str, Any]:
    return {"weight_bits": bits, "bias_bits": bits, "quantize_activation": True}


def _pooling_arguments(op: ops.Pool) -> list[Any]:
    """The window, the stride and the dilation, each as one number if it is the same on all axes."""
    return [sizes[0] if len(set(sizes)) == 1 else sizes for sizes in op.sizes]


def constructor(node: Node, fused_pooling: Pooling | None, bits: int, is_wide: bool) -> Call:
    if isinstance(node, Sum):
        return Call("ai8x.Sub" if node.subtracts else "ai8x.Add")
    if isinstance(node, Pooling):
        window, stride, dilation = _pooling_arguments(node.op)
        options = {"stride": stride}
        if dilation != 1:
            options["dilation"] = dilation
        return Call(f"ai8x.{node.op.kind.title()}Pool{len(node.op.window)}d", (window,), options | bit_arguments(bits))
    assert isinstance(node, Weighted)
    return _weighted_constructor(node, fused_pooling, bits, is_wide)


def _weighted_constructor(layer: Weighted, fused_pooling: Pooling | None, bits: int, is_wide: bool) -> Call:
    class_name = f"{layer.kind}{layer.function or ''}"
    options: dict[str, Any] = {}
    if fused_pooling is not None:
        class_name = f"{fused_pooling.op.kind.title()}Pool{class_name}"
        options["pool_size"], options["pool_stride"], options["pool_dilation"] = _pooling_arguments(fused_pooling.op)
    if class_name != layer.kind:
        class_name = f"Fused{class_name}"

    output_channels, input_channels, *kernel = layer.weight.shape
    if layer.depthwise:
        input_channels = output_channels
    options |= {
        "stride": 2 if layer.kind == "ConvTranspose2d" else 1,
        "padding": layer.padding,
        "dilation": layer.dilation,
        "groups": output_channels if layer.depthwise else 1,
        "bias": layer.bias is not None,
        "wide": is_wide,
    }
    needed = {key: value for key, value in options.items() if value != _DEFAULTS.get(key)}
    return Call(f"ai8x.{class_name}", (input_channels, output_channels, *kernel[:1]), needed | bit_arguments(bits))
