"""The combinations, masks and offsets that the generator refuses, or builds into something else."""

import itertools
import math
from collections.abc import Iterator

from bittrue.graph import ops
from bittrue.graph.graph import input_name
from bittrue.targets.max7800x.description import BUFFER, INPUT
from bittrue.targets.max7800x.placement.layout import (
    LANES,
    QUADRANT,
    by_quadrant,
    has_holes,
    lowest,
    members,
    processors_for,
)
from bittrue.targets.max7800x.placement.steps import Fault, Network, Step, image

_OWN_LAYER = "Give the element-wise step a layer of its own, with operation: none."
_MOST_SHIFT = 15
Finding = tuple[str, str, str]  # key, cause and remedy


def _combinations(step: Step, network: Network) -> Iterator[Finding]:
    layer, count, several = step.layer, step.operands, step.passes > 1
    if count > 1 and layer.operation == "conv1d":
        yield "eltwise", "the generator refuses an element-wise step in a Conv1d.", _OWN_LAYER
    if count > 2 and not layer.pool_first:
        yield "pool_first", f"pool_first: false takes two operands, and it has {count}.", "Pool in the next layer."
    if count > 1 and network.is_newer and step.has_bias:
        yield "eltwise", "on this chip, a convolution with a bias cannot have an element-wise step.", _OWN_LAYER
    if count > 1 and not network.is_newer and several and count * step.passes > 4 and (step.op or step.pools):
        cause = f"{count} operands of {step.passes} passes cannot be fused with pooling or a convolution on this chip."
        yield "eltwise", cause, _OWN_LAYER
    if not (network.is_newer or step.op) and several and step.pool.area > 1 and step.pooled != (1, 1):
        cause = "on this chip, a passthrough layer pools more than 64 channels only to 1x1."
        yield (
            "max_pool" if layer.max_pool else "avg_pool",
            cause,
            "Pool in the next convolution, or in an identity layer.",
        )
    if step.fold and (step.pools or layer.streaming):
        yield "dilation", "a Conv1d that is dilated past 9 taps cannot pool or stream.", "Do that in the layer before."
    if isinstance(step.op, ops.Conv) and step.op.kernel == (1,) and step.op.dilation != (1,):
        yield "dilation", "the generator refuses dilation for a kernel of 1.", "Remove it."
    if step.stored and abs(step.stored.shift) > _MOST_SHIFT:
        cause = f"its total shift is {step.stored.shift}, and the generator takes ±{_MOST_SHIFT} even in a wide layer."
        yield "output_shift", cause, "Set output_shift: 0, as a wide layer ignores it."
    if step.stored and step.stored.axes == 2 and layer.operation != "linear" and not layer.flatten:
        yield "operation", "its weights are those of a linear layer.", "Set operation: linear, without kernel_size."
    if layer.flatten:
        yield from _flattening(step)


def _flattening(step: Step) -> Iterator[Finding]:
    channels, pixels = step.shape[0], math.prod(step.shape[1:])
    if pixels * step.passes > 256:
        yield "flatten", f"it flattens {pixels} pixels in {step.passes} passes, and 256 in all can be.", "Pool first."
    if channels != (whole := step.passes * processors_for(channels)):
        cause = f"it flattens {channels} channels, which do not fill their {step.passes} passes."
        yield "flatten", cause, f"Give the layer before {whole} channels."
    if step.layer.streaming:
        yield "streaming", "a layer that flattens cannot stream.", "Remove streaming."
    elif step.widened or step.layer.operation == "conv1d" or step.is_depthwise:
        yield "flatten", f"the generator cannot flatten in this {step.layer.operation} layer.", "Set operation: linear."


def _sizes(step: Step, network: Network) -> Iterator[Finding]:
    rows, columns = (2 * size for size in step.grid) if step.is_transposed else step.grid
    if not (network.is_newer or step.op) and step.operands > 1 and step.passes > 1 and step.operands * step.passes > 4:
        rows *= step.passes
    padded = [size + 2 * pad * (not network.is_newer) for size, pad in zip((rows, columns), step.padding)]
    if not step.layer.flatten and max(padded) > (most := network.capacity.side + 1):
        yield (
            "pad",
            f"the chip has to count {max(padded):,} rows or columns in it, and can count {most:,}.",
            "Use a smaller input.",
        )


def _wiring(step: Step, network: Network) -> Iterator[Finding]:
    """The generator works out a layer's input in its own way."""
    layer, steps, named = step.layer, network.steps, "in_sequences" in step.layer.written
    given, last = image(network.model.graph.values[input_name(0)].shape), steps[-1]
    if not layer.index and (step.operands * step.shape[0], *step.shape[1:]) != given:
        cause = f"it reads the input as {step.operands} of {step.shape}, and the generator loads a sample of {given}."
        yield "in_dim", cause, "Save the sample in that shape, and remove in_dim, in_crop and in_sequences here."
    if any(layer.in_crop) and not (layer.in_dim and layer.in_crop[1]):
        yield "in_crop", "in_crop needs in_dim, and must drop a row at the end.", "Add in_dim, and crop both ends."
    if any(index >= 0 and steps[index].layer.buffer_shift for index in layer.in_sequences):
        yield "in_sequences", "it reads a layer that only shifts the buffer.", "Name its source in in_sequences."
    if BUFFER in layer.in_sequences:
        if len(layer.in_sequences) > 1 or not (layer.buffer_shift or layer.operation == "conv1d"):
            yield "in_sequences", "the generator reads the buffer rightly only in a Conv1d, alone.", "Use such a layer."
        elif step is last and len(steps) > 1 and math.prod(steps[-2].result[1:]) != math.prod(step.shape[1:]):
            yield "in_sequences", "the generator fails if the last layer reads the buffer.", "Add a passthrough layer."
        return
    sources = [given if index == INPUT else steps[index].result for index in layer.in_sequences]
    counts = [(last.result[0] if last.op else 0) if i == INPUT else steps[i].result[0] for i in layer.in_sequences]
    if len(set(counts)) > 1:
        cause = f"the generator refuses in_sequences whose channels differ, and counts {counts} here."
        copy = INPUT in layer.in_sequences and len({x[0] for x in sources}) == 1
        yield "in_sequences", cause, "Copy the input in a passthrough layer." if copy else "Give all one width."
    pixels, joined = math.prod(step.shape[1:]), sum(math.prod(x[1:]) for x in sources)
    if named and layer.in_dim and layer.index and pixels + sum(layer.in_crop) * step.shape[2] != joined:
        cause = f"the generator wants in_dim to have the {joined:,} pixels of all in_sequences together."
        yield "in_dim", cause, "Remove it, or reshape in a layer of its own."
    wanted = step.shape[0] * (pixels if layer.flatten else 1)
    derived = wanted if not named else sources[0][0] if layer.eltwise else sum(x[0] for x in sources)
    if (found := layer.in_channels or derived) != wanted:
        yield (
            "in_channels",
            f"the generator counts {found} input channels, and it has {wanted}.",
            f"Set in_channels: {wanted}.",
        )


def _whole_network(network: Network) -> Iterator[Fault]:
    steps, most = network.steps, network.capacity.layers
    hidden = sum(network.is_newer and a.operands > 1 and bool(b.layer.avg_pool) for a, b in itertools.pairwise(steps))
    if len(steps) + hidden > most:
        more = f" and {hidden} hidden one(s), for average pooling after an element-wise step" * bool(hidden)
        cause = f"the description has {len(steps)} layers{more}, and the chip runs {most}."
        yield Fault(steps[most - hidden].layer, "", cause, "Remove layers, or fuse pooling into convolutions.")
    narrow = {step.stored.binary: step for step in steps if step.stored and step.stored.bits == 1}
    if len(narrow) > 1:
        cause = (
            f"it has 1-bit weights, and layer {narrow[True].layer.label} binary ones. The chip has one kind at a time."
        )
        yield Fault(narrow[False].layer, "quantization", cause, "Set quantization: 2 in one of the two kinds.")
    shifted = None
    for layer in (step.layer for step in steps):
        if layer.buffer_insert > 1:
            yield Fault(layer, "buffer_insert", "the generator fails on more than one new frame.", "Insert one.")
        if shifted and BUFFER in layer.in_sequences:
            cause = f"it reads the buffer after layer {shifted.label} shifts it, and before a new frame is in."
            yield Fault(layer, "in_sequences", cause, "Put the layer with buffer_insert first.")
        shifted = layer if layer.buffer_shift else None if layer.buffer_insert else shifted


def structure(network: Network) -> Iterator[Fault]:
    """What no other placement mends."""
    for step in network.steps:
        for rule in (_combinations, _sizes, _wiring):
            yield from (Fault(step.layer, *finding) for finding in rule(step, network))
    yield from _whole_network(network)


def quadrants_used(network: Network) -> list[int]:
    masks = [*(step.mask for step in network.steps), network.steps[-1].out_mask]
    return sorted({index for mask in masks for index, part in enumerate(by_quadrant(mask)) if part})


def _counts(step: Step, network: Network) -> Iterator[Fault]:
    def miscounted(key: str, mask: int, channels: int) -> Iterator[Fault]:
        if mask.bit_count() != (wanted := processors_for(channels)):
            cause = f"its {key} are {mask.bit_count()}, and {channels} channels take {wanted}."
            yield Fault(step.layer, key, cause, others=tuple(i for i in step.layer.in_sequences if i >= 0))

    yield from miscounted("processors", step.mask, step.shape[0])
    following = network.steps[step.layer.index + 1 : step.layer.index + 2]
    if step.layer.output_processors or all(x.mask.bit_count() == processors_for(x.shape[0]) for x in following):
        yield from miscounted("output_processors", step.out_mask, step.result[0])


def _masks(step: Step, network: Network) -> Iterator[tuple[str, str]]:
    layer, pairs = step.layer, list(zip(by_quadrant(step.mask), by_quadrant(step.out_mask)))
    if not step.op and any(a.bit_count() != b.bit_count() or (b and has_holes(b)) for a, b in pairs):
        yield (
            "output_processors",
            "a passthrough layer must write to as many processors as it reads in each quadrant, side by side.",
        )
    if step.is_depthwise and lowest(step.out_mask) % LANES:
        yield "output_processors", "a depthwise layer's output must start at the first processor of an instance."
    if step.is_depthwise and lowest(step.mask) % LANES and step.mask >> lowest(step.mask) >> QUADRANT:
        yield "processors", "a depthwise layer that spans quadrants must start at the first processor of an instance."
    if (
        step.is_depthwise
        and step.is_wide
        and step.mask != step.out_mask
        and max(a.bit_count() for a, _ in pairs) > LANES
    ):
        yield "output_processors", "a wide depthwise layer must write to the processors that it reads."
    if step.is_wide and any(step.out_mask >> first & 15 not in (0, 1, 3, 7, 15) for first in range(0, 64, LANES)):
        yield "output_processors", "the generator loses values of a wide output that starts inside an instance."
    if layer.data_format == "CHW" and (layer.index or step.operands > 1):
        yield "data_format", "CHW is only for a first layer with one operand."
    elif layer.data_format == "CHW" and len({x // LANES for x in members(step.mask)}) < step.shape[0]:
        yield "processors", "with CHW, each channel needs an instance of its own, and four neighbours share one."
    masks = {network.steps[i].out_mask if i >= 0 else network.steps[0].mask for i in layer.in_sequences}
    if step.operands > 1 and len(masks) > 1:
        yield "in_sequences", "its operands lie on different processors."
    if layer.bias_group and (step.is_depthwise or not {*layer.bias_group} <= {*quadrants_used(network)}):
        yield (
            "bias_group",
            f"bias_group is for layers that are not depthwise, and quadrants in use: {quadrants_used(network)}.",
        )


def _offsets(step: Step, network: Network) -> Iterator[tuple[str, str]]:
    layer, size, most = step.layer, network.capacity.tensor_words, network.capacity.memory.write_step
    for key, offset in (("in_offset", step.in_offset), ("out_offset", step.out_offset)):
        if offset % 4 and key in layer.written:
            yield key, f"its {key}, {offset:#x}, is no multiple of 4."
    if layer.read_gap and not (network.is_newer and step.passes == 1):
        yield "read_gap", "read_gap needs the MAX78002, and at most 64 channels."
    if (stride := (step.out_passes if step.op else 1) * ((layer.write_gap or 0) + 1)) > most:
        yield "write_gap", f"its pixels are {stride} words apart, and the chip steps by {most} at most."
    ends = []
    if not layer.streaming:
        ends.append(("in_offset", "input", step.in_offset, step.read(step.operands - 1).stop))
    if not (layer.streaming and any(x.layer.index > layer.index for x in network.streaming)):
        ends.append(
            ("out_offset", "output", step.out_offset, step.written.stop + step.skipped * step.output.pixel_step)
        )
    for key, what, start, stop in ends:
        if stop > size:
            yield (
                key,
                f"its {what} takes {4 * stop - start:,} bytes from {start:#x}, and data memory ends at {4 * size:#x}.",
            )
    if step.written.start < 0:
        lead = step.out_offset - 4 * step.written.start
        yield "out_offset", f"with its dilation, it starts to write {lead} bytes before out_offset, which is below 0."
    loaded, pixel = step.loaded(step.operands - 1), 4 * step.passes * step.operands
    if not layer.index and step.passes > 1 and step.in_offset % pixel and 2 * loaded.start < loaded.stop + pixel:
        yield "in_offset", f"the generator loads this input only at a multiple of {pixel}."


def placing(network: Network) -> Iterator[Fault]:
    """What must hold before values can be followed through memory."""
    for step in network.steps:
        yield from _counts(step, network)
    for step, rule in itertools.product(network.steps, (_masks, _offsets)):
        sources = tuple(index for index in step.layer.in_sequences if index >= 0)
        yield from (Fault(step.layer, key, cause, others=sources) for key, cause in rule(step, network))
    if 0 not in quadrants_used(network):
        yield Fault(
            network.steps[0].layer, "processors", "no layer uses processors 0 to 15, and the generator needs that."
        )
    if buffer := network.description.buffer:
        words = buffer.frames * -(-buffer.channels // 64)
        fits = not buffer.offset % 4 and buffer.offset // 4 + words <= network.capacity.tensor_words
        if not fits or buffer.processors.bit_count() != processors_for(buffer.channels):
            count = processors_for(buffer.channels)
            cause = f"the buffer of line {buffer.line} needs {count} processors, and {4 * words} aligned bytes."
            yield Fault(network.steps[0].layer, "", cause, "Correct its processors or its offset.")
