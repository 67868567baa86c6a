"""Load a network description with its checkpoint as a model.

A description does not state its input's shape. So it is *lowered* to a graph (`lowering.py`) for each shape that the
data may have, until one gives no *misfit*: a layer whose shapes or weights do not fit together. The checkpoint's final
scales are then put on the outputs. A *final scale* is the power of two by which the host multiplies an output.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from bittrue.files import InputError, listing, place, values, warn
from bittrue.files.samples import Belief, Shapes, ambiguous_shape
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Output, upstream
from bittrue.importer.description import operations
from bittrue.importer.description.lowering import Lowering
from bittrue.importer.description.misfits import Misfit
from bittrue.importer.description.weight_sources import WeightSource
from bittrue.importer.source import Source, split_source
from bittrue.layers.setting import Setting
from bittrue.targets.max7800x import stored_weights
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.description import Description, Layer
from bittrue.targets.max7800x.description_file import read_description


def _input_rank(description: Description) -> int | None:
    """The rank of the network's input, as the first convolution implies it. None if it is reshaped before that."""
    for layer in description.layers:
        if layer.in_dim or layer.flatten or layer.operation == "linear":
            break
        if layer.has_weights:
            return operations.AXES[layer.operation] + 1
    return None


def _only_fitting_lowering(lowered: Lowering, shapes: Sequence[Shape], setting: Setting) -> Lowering:
    """Refuse data that fits both as one input and as a batch, unless the description tells which is meant."""
    description = lowered.description
    fitting = [lowered]
    for shape in shapes:
        if math.prod(shape) == math.prod(lowered.shape) or math.prod(shape) > values.MAX_TENSOR_VALUES:
            continue
        other = Lowering(lowered.weights, shape, setting)
        if not other.misfits:
            fitting.append(other)
    # Prefer the shapes that suit the first convolution, and then those with a channel for each of its processors.
    rank = _input_rank(description)
    fitting = [lowering for lowering in fitting if len(lowering.shape) == rank] or fitting
    processor_count = (description.layers[0].processors or 0).bit_count()
    fitting = [lowering for lowering in fitting if lowering.shape[0] == processor_count] or fitting
    for other in fitting[1:]:
        if math.prod(other.shape) != math.prod(fitting[0].shape):
            raise ambiguous_shape((fitting[0].shape,), (other.shape,))
    return fitting[0]


def _candidate_shapes(description: Description, possible: Sequence[Shapes], belief: Belief) -> list[Shape]:
    """The shapes to try, those that suit the first convolution first.

    A 2D convolution also takes (C, L), as (C, L, 1). So that an image which does not fit is not run as a batch of its
    rows, that is tried only if the data cannot be an image, or if the user has settled the shape.
    """
    if len(possible[0]) != 1:
        raise InputError(f"{description.path}: a description has one input, and {len(possible[0])} were given.")
    rank = _input_rank(description)
    shapes = [shape for (shape,) in possible if len(shape) <= 3]
    if not shapes:
        raise InputError(f"{description.path}: the chip takes (C, H, W) or (C, L), and the input is {possible[0][0]}.")
    of_that_rank = [shape for shape in shapes if len(shape) == rank]
    if rank == 3 and belief == "open" and of_that_rank:
        return of_that_rank
    return [*of_that_rank, *(shape for shape in shapes if len(shape) != rank)]


def _best_lowering(
    weights: WeightSource, possible: Sequence[Shapes], setting: Setting, belief: Belief = "likely"
) -> Lowering:
    """The lowering for the first possible shape that fits. If none does, that for the likeliest, with its misfits."""
    shapes = _candidate_shapes(weights.description, possible, belief)
    misfitting = []
    for index, shape in enumerate(shapes):
        values.check_size(shape)
        lowered = Lowering(weights, shape, setting)
        if lowered.misfits:
            misfitting.append(lowered)
        elif belief != "open" or weights.is_blank:  # blank weights fit any shape, and nothing is computed with them
            return lowered
        else:
            return _only_fitting_lowering(lowered, shapes[index + 1 :], setting)
    return misfitting[0]


def _misfit_message(description: Description, misfit: Misfit) -> str:
    return f"{description.path}:{misfit.line}: layer {misfit.layer.label}: {misfit.cause} {misfit.remedy}".strip()


def _looks_channels_last(lowered: Lowering) -> bool:
    """Whether the input's last axis, and not its first, has the channels that the first convolution takes."""
    first = next((node.op for node in lowered.graph.nodes if isinstance(node.op, ops.Weighted)), None)
    if not isinstance(first, ops.Conv):
        return False
    channels = first.weight.shape[1] * first.groups
    return lowered.shape[0] != channels and lowered.shape[-1] == channels


def _require_fit(lowered: Lowering) -> None:
    """Report the first misfit, and whether the checkpoint has another number of layers than the description."""
    reported = lowered.misfits[:1]
    miscount = lowered.weights.miscount()
    # Weights that are left over are no error in themselves: the description may stop early.
    if miscount and (reported or not lowered.weights.left_over):
        # An earlier misfit is kept, since it lies near the layer that is missing or spare.
        earlier = [misfit for misfit in reported if misfit.layer.index < miscount.layer.index]
        reported = [miscount, *earlier]
    if not reported:
        return
    lines = [_misfit_message(lowered.description, misfit) for misfit in reported]
    if _looks_channels_last(lowered):
        lines.append(f"The input, {lowered.shape}, looks channels-last: pass --layout hwc, or move the channels first.")
    raise InputError("\n".join(lines))


def _computes(layer: Layer) -> bool:
    return layer.has_weights or bool(layer.eltwise) or operations.pools(layer)


def _producers(description: Description, output: Layer) -> list[Layer]:
    """The layers that compute this output's values: the layer itself, or those whose results it only copies.

    Empty if some of the values are copied from the network's input or from the rolling buffer.
    """

    def copied_from(layer: Layer) -> Sequence[int]:
        return () if _computes(layer) else layer.in_sequences

    path = upstream(description.layers, [output.index], lambda layer: layer.index, copied_from)
    if any(index < 0 for layer in path for index in copied_from(layer)):
        return []
    return [layer for layer in path if _computes(layer)]


def _scales_of_weightless_layers(lowered: Lowering, producers: Sequence[Layer]) -> dict[str, float]:
    """The final scales of pooling and element-wise layers. They are paired with the checkpoint's in order."""
    weightless = sorted({(layer.index, layer.label) for layer in producers if not layer.has_weights})
    stored = lowered.weights.weightless_scales()
    if len(stored) == len(weightless):
        return {label: scale for (_, label), scale in zip(weightless, stored)}
    if stored:
        path = lowered.description.path
        warn(f"{path}: the checkpoint's final scales of layers without weights match no output here.")
    return {}


def _scales_moved_to_outputs(lowered: Lowering) -> dict[str, float]:
    """The checkpoint has a final scale on the model's last layer, and the description may copy that layer's result."""
    description = lowered.description
    producers_by_output = {layer.label: _producers(description, layer) for layer in description.layers if layer.output}
    all_producers = [layer for producers in producers_by_output.values() for layer in producers]
    stored = lowered.final_scales | _scales_of_weightless_layers(lowered, all_producers)

    scales = stored | {layer.label: 0.0 for layer in all_producers}
    for label, producers in producers_by_output.items():
        exponents = {stored.get(layer.label, 0.0) for layer in producers}
        if len(exponents) == 1:
            scales[label] = exponents.pop()
        elif exponents:
            parts = listing(layer.label for layer in producers)
            warn(f"{description.path}: output {label} joins {parts}, whose final scales differ, so none is applied.")
    return scales


def _final_scales(lowered: Lowering) -> dict[str, int]:
    """The exponent of each final scale, by the layer's label. A layer that another one reads cannot have one."""
    layers = lowered.description.layers
    scales = _scales_moved_to_outputs(lowered)
    with place(lowered.description.path):
        for scale in scales.values():
            stored_weights.check_final_scale(scale)
    inner = {layers[index].label for reader in layers for index in reader.in_sequences if index >= 0}
    stored_weights.warn_of_inner_scales(label for label, scale in scales.items() if scale and label in inner)
    return {label: int(scale) for label, scale in scales.items() if label not in inner}


def described(lowered: Lowering, no_bias: Sequence[int] = (), round_avg: bool = False) -> Described:
    """The model of a lowering that has no misfits, with its final scales."""
    scales = _final_scales(lowered)
    nodes = tuple(replace(node, exponent=scales.get(node.name, 0)) for node in lowered.graph.nodes)
    outputs = tuple(Output(output.tensor, scales.get(output.tensor, 0)) for output in lowered.graph.outputs)
    return Described.of(
        replace(lowered.graph, nodes=nodes, outputs=outputs),
        lowered.device,
        round_avg=round_avg,
        no_bias=no_bias,
        is_blank=lowered.weights.is_blank,
        description=lowered.description,
        origins=lowered.origins,
        reads=lowered.reads,
        stored=lowered.stored,
        buffer_states=lowered.buffer_states,
    )


def load(source: Source, possible: Sequence[tuple[Shape, ...]], belief: Belief = "likely") -> Described:
    """Without a checkpoint, the weights are zeros."""
    from bittrue.importer.checkpoint.reader import read_checkpoint  # these need torch
    from bittrue.importer.description.checkpoint_weights import FromCheckpoint

    path, name = split_source(source.model)
    if name:
        raise InputError(f"{source.model}: a description has no factory. Leave out ':{name}'.")
    description = read_description(path)
    if unused := [key for key in source.args if key != "num_classes"]:
        warn(f"{path}: a description has no factory, so nothing takes the argument {listing(unused)}.")
    checkpoint = None if source.checkpoint is None else read_checkpoint(source.checkpoint)
    classes = source.args.get("num_classes")
    weights = (
        FromCheckpoint(description, checkpoint, source.no_bias) if checkpoint else WeightSource(description, classes)
    )
    if isinstance(weights, FromCheckpoint) and source.enforce_limits:
        weights.require_runnable()
    setting = source.setting(checkpoint and checkpoint.extra("device"))
    lowered = _best_lowering(weights, possible, setting, belief)
    _require_fit(lowered)
    model = described(lowered, source.no_bias, source.round_avg)
    weights.announce()
    return model
