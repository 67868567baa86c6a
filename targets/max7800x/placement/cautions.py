"""What the generator does that its user would not expect, and what the placement check does not cover."""

import math
from collections.abc import Iterable, Iterator

from bittrue.files import listing
from bittrue.targets.max7800x.placement.layout import LANES, by_quadrant, has_holes, lowest, members
from bittrue.targets.max7800x.placement.rules import quadrants_used
from bittrue.targets.max7800x.placement.steps import Network, Step


def _about(steps: Iterable[Step], text: str) -> Iterator[str]:
    if names := listing(step.layer.label for step in steps):
        yield f"layer {names}: {text}"


def other_numbers(network: Network) -> Iterator[str]:
    """Where the generator's known answer is not what the description says, probably by mistake."""
    steps, differs = network.steps, "so its known answer may differ from what bittrue computes."
    dilated = [step for step in steps if max(step.pool.dilation) > 1]
    yield from _about(
        (x for x in dilated if x.layer.operation == "conv1d" or set(x.pool.window) != {2}),
        f"the generator gets dilated pooling wrong in 1D and for windows other than 2, {differs}",
    )
    unpadded = [step for step in steps if "pad" not in step.layer.written]
    if any(step.layer.operation == "conv1d" for step in unpadded):
        yield from _about(
            (x for x in unpadded if x.layer.operation in ("conv2d", "convtranspose2d")),
            f"a Conv1d without pad makes the generator drop the default padding of columns, {differs} Write pad out.",
        )
    if network.model.round_avg:
        yield from _about(
            (x for x in steps if x.layer.operation == "conv1d" and x.layer.avg_pool),
            f"the generator does not round the averages of a Conv1d, {differs}",
        )


def unloads_wrongly(network: Network) -> list[Step]:
    outputs = network.outputs
    return [
        step
        for step in outputs
        if len({x.is_wide for x in outputs}) > 1
        or step.layer.write_gap
        or lowest(step.out_mask) % LANES
        or has_holes(step.out_mask)
        or (step.is_wide and step.result[0] % LANES and math.prod(step.result[1:]) > 1)
    ]


def traps(network: Network) -> Iterator[str]:
    if not network.is_newer:
        yield from _about(
            (step for step in network.streaming if step.has_bias),
            "the vendor warns that a bias in a streaming layer might not work on this chip. Run the known-answer "
            "test on a board, or train without that bias.",
        )
    outputs, departing = network.outputs, unloads_wrongly(network)
    yield from _about(
        departing,
        "cnn_unload returns other values or another order for an output that has a write_gap, starts inside an "
        "instance, is wide with several pixels and a partial group of 4 channels, or stands beside one of another "
        "width. Read data memory directly.",
    )
    yield from _about(
        (x for x in outputs if x.is_wide and x.result[0] > 1 and math.prod(x.result[1:]) > 1 and not departing),
        "cnn_unload returns a wide output by groups of 4 channels, then pixels, then channels, and not as (C, H, W).",
    )
    if len(outputs) > 1:
        total = sum(math.prod(step.result) for step in outputs)
        yield f"cnn_unload needs room for {total:,} values, and CNN_NUM_OUTPUTS counts only the last layer's."
    for output in network.model.graph.outputs:
        if output.exponent:
            yield (
                f"layer {output.tensor}: the generator ignores its final scale of 2^{output.exponent}, so the softmax "
                "of --softmax is not the model's. Apply the scale first."
            )


def _changes_lanes(step: Step) -> bool:
    return any(a % LANES != b % LANES for a, b in zip(members(step.mask), members(step.out_mask)))


def not_checked(network: Network) -> Iterator[str]:
    steps, used = network.steps, quadrants_used(network)
    cases = {
        **{key: [x for x in steps if getattr(x.layer, key)] for key in ("calcx4", "readahead", "tcalc")},
        "output_processors with holes, or that start inside an instance": [
            x for x in steps if x.op and (has_holes(x.out_mask) or lowest(x.out_mask) % LANES)
        ],
        "a passthrough that changes lanes": [x for x in steps if not x.op and _changes_lanes(x)],
        "a folded Conv1d with gaps or a wide output": [
            x for x in steps if x.fold and (x.is_wide or x.layer.write_gap or x.layer.read_gap)
        ],
        "a transposed convolution that pools or streams": [
            x for x in steps if x.is_transposed and (x.pools or x.layer.streaming)
        ],
        "writing to a quadrant that no layer reads": [
            x for x in steps if any(part and index not in used for index, part in enumerate(by_quadrant(x.out_mask)))
        ],
    }
    for what, found in cases.items():
        if found:
            yield f"Not checked: {what}, in layer {listing(step.layer.label for step in found)}."
    if "unload" in network.description.written:
        yield "Not checked: unload."
