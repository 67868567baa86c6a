"""A plan as the YAML text of a description.

Every mask and offset is written out, so that the text depends on none of the generator's defaults for them. The text
is put together by hand, because it has comments and hexadecimal numbers, which a YAML library does not write.
"""

import math
import textwrap
from collections.abc import Iterable

from bittrue.exporter.description.annealing import Plan
from bittrue.exporter.description.chip import PROCESSORS, WORD_BYTES
from bittrue.exporter.description.packing import input_mask
from bittrue.exporter.description.planned_layers import PlannedLayer, has_binary_weights, is_conv1d
from bittrue.exporter.description.weights import weight_owners
from bittrue.files import sizes_text
from bittrue.graph import ops

_COMMENT_WIDTH = 118
_ACTIVATIONS = {"relu": "ReLU", "abs": "Abs", None: "None"}

Keys = dict[str, object]  # of one layer, in the order in which they are written


def description_text(plan: Plan, arch: str, remarks: Iterable[str], reshapes_input: bool) -> str:
    """`reshapes_input` says whether the host loads the input in another shape than the model's."""
    lines = ["---"]
    for remark in remarks:
        lines += _comment_lines(remark)
    lines += ["", f"arch: {arch}", f"dataset: {arch}", "", "layers:"]
    owners = weight_owners(plan.demands.layers)
    for index, layer in enumerate(plan.demands.layers):
        if index > 0:
            lines.append("")
        lines.append(_heading(index, layer))
        keys = {
            "name": layer.name,
            **_placement_keys(plan, layer),
            **_shape_keys(plan, layer, reshapes_input),
            **_eltwise_and_pooling_keys(layer),
            **_operation_keys(layer),
            **_last_keys(plan, layer, owners.get(layer, layer)),
        }
        first, *others = (f"{key}: {value}" for key, value in keys.items())
        lines.append(f"  - {first}")
        lines += [f"    {line}" for line in others]
    return "\n".join(lines) + "\n"


def _comment_lines(text: str) -> list[str]:
    printable = "".join(character if character.isascii() and character.isprintable() else "?" for character in text)
    return textwrap.wrap(printable, _COMMENT_WIDTH, initial_indent="# ", subsequent_indent="#   ")


def _heading(index: int, layer: PlannedLayer) -> str:
    heading = f"  # Layer {index}: {sizes_text(layer.input.shape)} -> {sizes_text(layer.shape)}"
    return f"{heading}. Added: {layer.why_added}" if layer.why_added else heading


def _needs_in_sequences(plan: Plan, layer: PlannedLayer) -> bool:
    """Without that key, a layer reads the one before it."""
    index = plan.demands.index
    return [index[source] for source in layer.input.sources] != [index[layer] - 1]


def _placement_keys(plan: Plan, layer: PlannedLayer) -> Keys:
    demands = plan.demands
    index = demands.index[layer]
    sources = layer.input.sources
    first_source = sources[0]
    cropped_pixels = layer.input.crop[0] * first_source.shape[2]
    in_offset = plan.offsets[first_source] + WORD_BYTES * cropped_pixels * demands.pixel_stride(first_source)
    keys: Keys = {
        "processors": f"0x{input_mask(layer, plan.masks):016x}",
        "output_processors": f"0x{plan.masks[layer]:016x}",
        "in_offset": f"{in_offset:#06x}",
        "out_offset": f"{plan.offsets[layer]:#06x}",
    }
    if index == 0:
        keys["data_format"] = "CHW" if demands.chw else "HWC"
    if index < demands.streaming_layers:
        keys["streaming"] = "true"
    if _needs_in_sequences(plan, layer):
        keys["in_sequences"] = f"[{', '.join(source.name for source in sources)}]"
    source_gap = demands.network.positions[first_source].gap
    if source_gap and len(sources) == 1:
        keys["read_gap"] = source_gap
    own_gap = demands.network.positions[layer].gap
    if own_gap:
        keys["write_gap"] = own_gap
    return keys


def _shape_keys(plan: Plan, layer: PlannedLayer, reshapes_input: bool) -> Keys:
    """The sizes that cannot be worked out from the other keys."""
    keys: Keys = {}
    if any(layer.input.crop):
        keys["in_crop"] = list(layer.input.crop)
    reads_reshaped_input = reshapes_input and layer.input.sources[0].is_network_input
    if layer.input.is_reshaped or reads_reshaped_input:
        keys["in_dim"] = list(layer.input.shape[1:])
    if layer.flattens and _needs_in_sequences(plan, layer):
        keys["in_channels"] = math.prod(layer.input.shape)
    if layer.channels > PROCESSORS:  # with several passes, the mask does not tell the channels
        keys["out_channels"] = layer.channels
    return keys


def _eltwise_and_pooling_keys(layer: PlannedLayer) -> Keys:
    keys: Keys = {}
    if layer.input.eltwise:
        keys["eltwise"] = layer.input.eltwise
    if layer.input.operands > 2:
        keys["operands"] = layer.input.operands
    if not layer.input.pool_first:
        keys["pool_first"] = "false"
    pool = layer.input.pool
    if pool:
        rows, columns = pool.window
        keys[f"{pool.kind}_pool"] = rows if is_conv1d(layer.op) or rows == columns else [rows, columns]
        keys["pool_stride"] = pool.stride[0]
        if pool.dilation[0] > 1:
            keys["pool_dilation"] = pool.dilation[0]
    return keys


def _operation_keys(layer: PlannedLayer) -> Keys:
    op = layer.op
    if op is None:
        return {"operation": "passthrough"}
    keys: Keys = {}
    if layer.flattens:
        keys["flatten"] = "true"
    if isinstance(op, ops.Conv | ops.ConvTranspose):
        keys |= _convolution_keys(op)
    else:
        keys["operation"] = "linear"
    keys["activate"] = _ACTIVATIONS[op.rescale.activation if op.rescale else None]
    keys["quantization"] = "binary" if has_binary_weights(op) else op.weight_bits
    if layer.is_wide:
        keys["output_width"] = 32
    return keys


def _convolution_keys(op: ops.Conv | ops.ConvTranspose) -> Keys:
    keys: Keys
    if isinstance(op, ops.ConvTranspose):
        keys = {"operation": "convtranspose2d", "kernel_size": sizes_text(op.kernel), "pad": op.padding[0]}
    else:
        operation = "conv1d" if is_conv1d(op) else "conv2d"
        keys = {"operation": operation, "kernel_size": sizes_text(op.kernel), "pad": op.padding[0][0]}
        if max(op.dilation) > 1 and max(op.kernel) > 1:  # the generator refuses dilation for a kernel of 1
            keys["dilation"] = op.dilation[0]
    if op.groups > 1:
        keys["groups"] = op.groups
    return keys


def _last_keys(plan: Plan, layer: PlannedLayer, weight_owner: PlannedLayer) -> Keys:
    """Where its weights and bias are kept, and whether it is an output."""
    keys: Keys = {}
    if weight_owner is not layer:
        keys["weight_source"] = weight_owner.name
    if layer in plan.bias_quadrants:
        keys["bias_group"] = [plan.bias_quadrants[layer]]
    if layer.is_output:
        keys["output"] = "true"
    return keys
