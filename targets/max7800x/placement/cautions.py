"""Warnings that accompany the result of the placement check, and do not make it fail.

There are three kinds: where the generator's known answer differs from what the description says, where its firmware
behaves in a way that a user would not expect, and which features of the description the check does not cover.

The *known answer* is the output that the generator computes for the sample input, and that its firmware tests itself
against. A *wide* output has 32 bits. `masks.py` explains instances, lanes and quadrants.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from bittrue.files import listing
from bittrue.targets.max7800x.placement import masks
from bittrue.targets.max7800x.placement.masks import LANES
from bittrue.targets.max7800x.placement.steps import Network, Step

_MAY_DIFFER = "so its known answer may differ from what bittrue computes."


def _note_on(steps: Iterable[Step], text: str) -> Iterator[str]:
    """One note for all these steps, or none if there are no steps."""
    names = listing(step.layer.label for step in steps)
    if names:
        yield f"layer {names}: {text}"


def known_answer_deviations(network: Network) -> Iterator[str]:
    """Where the generator's known answer is not what the description says, probably by mistake."""
    steps = network.steps
    yield from _note_on(
        filter(_pools_with_wrong_dilation, steps),
        f"the generator gets dilated pooling wrong in 1D and for windows other than 2, {_MAY_DIFFER}",
    )
    without_pad = [step for step in steps if "pad" not in step.layer.written]
    if any(step.layer.operation == "conv1d" for step in without_pad):
        yield from _note_on(
            [step for step in without_pad if step.layer.operation in ("conv2d", "convtranspose2d")],
            f"a Conv1d without pad makes the generator drop the default padding of columns, {_MAY_DIFFER} "
            "Write pad out.",
        )
    if network.model.round_avg:
        yield from _note_on(
            [step for step in steps if step.layer.operation == "conv1d" and step.layer.avg_pool],
            f"the generator does not round the averages of a Conv1d, {_MAY_DIFFER}",
        )


def _pools_with_wrong_dilation(step: Step) -> bool:
    is_dilated = max(step.pool.dilation) > 1
    return is_dilated and (step.layer.operation == "conv1d" or step.pool.window != (2, 2))


def _has_irregular_output_mask(step: Step) -> bool:
    return masks.has_holes(step.output_mask) or masks.first_lane(step.output_mask) != 0


def unloads_wrongly(network: Network) -> list[Step]:
    """The outputs that the generated `cnn_unload` does not return as the vendor documents."""
    outputs = network.outputs
    has_mixed_widths = len({step.is_wide for step in outputs}) > 1
    if has_mixed_widths:
        return outputs
    return [step for step in outputs if _is_unloaded_wrongly(step)]


def _is_unloaded_wrongly(output: Step) -> bool:
    if output.layer.write_gap or _has_irregular_output_mask(output):
        return True
    has_partial_group = output.output_channels % LANES != 0
    return output.is_wide and has_partial_group and output.output_pixels > 1


def traps(network: Network) -> Iterator[str]:
    """Where the generated firmware does what its user would not expect."""
    if not network.is_max78002:
        yield from _note_on(
            [step for step in network.streaming_steps if step.has_bias],
            "the vendor warns that a bias in a streaming layer might not work on this chip. Run the known-answer "
            "test on a board, or train without that bias.",
        )
    yield from _unloading_traps(network)
    for output in network.model.graph.outputs:
        if output.exponent:
            yield (
                f"layer {output.tensor}: the generator ignores its final scale of 2^{output.exponent}, so its option "
                "--softmax would give other probabilities than the model. Apply the scale before any softmax, as the "
                "code of bittrue firmware does."
            )


def _unloading_traps(network: Network) -> Iterator[str]:
    outputs = network.outputs
    wrongly_unloaded = unloads_wrongly(network)
    if wrongly_unloaded:
        yield from _note_on(
            wrongly_unloaded,
            "cnn_unload returns other values or another order for an output that has a write_gap, starts inside an "
            "instance, is wide with several pixels and a partial group of 4 channels, or stands beside one of another "
            "width. Use the net_unload that bittrue firmware writes in its place.",
        )
    else:
        yield from _note_on(
            [step for step in outputs if step.is_wide and step.output_channels > 1 and step.output_pixels > 1],
            "cnn_unload returns a wide output by groups of 4 channels, then pixels, then channels, "
            "and not as (C, H, W).",
        )
    if len(outputs) > 1:
        total = sum(math.prod(step.output_shape) for step in outputs)
        yield f"cnn_unload needs room for {total:,} values, and CNN_NUM_OUTPUTS counts only the last layer's."


def not_checked(network: Network) -> Iterator[str]:
    """The features in use whose effect on memory is not known well enough to check it."""
    quadrants_used = set(network.quadrants_used)
    features: dict[str, Callable[[Step], object]] = {
        "calcx4": lambda step: step.layer.calcx4,
        "readahead": lambda step: step.layer.readahead,
        "tcalc": lambda step: step.layer.tcalc,
        "output_processors with holes, or that start inside an instance": lambda step: (
            not step.is_passthrough and _has_irregular_output_mask(step)
        ),
        "a passthrough that changes lanes": lambda step: step.is_passthrough and _changes_lanes(step),
        "a folded Conv1d with gaps or a wide output": lambda step: (
            step.is_folded and (step.is_wide or step.layer.write_gap or step.layer.read_gap)
        ),
        "a transposed convolution that pools or streams": lambda step: (
            step.is_transposed and (step.pools or step.layer.streaming)
        ),
        "writing to a quadrant that no layer reads": lambda step: masks.quadrants_in(step.output_mask) - quadrants_used,
    }
    for feature, is_used_by in features.items():
        labels = [step.layer.label for step in network.steps if is_used_by(step)]
        if labels:
            yield f"Not checked: {feature}, in layer {listing(labels)}."
    if "unload" in network.description.written:
        yield "Not checked: unload."


def _changes_lanes(step: Step) -> bool:
    pairs = zip(masks.processors_in(step.input_mask), masks.processors_in(step.output_mask))
    return any(read % LANES != written % LANES for read, written in pairs)
