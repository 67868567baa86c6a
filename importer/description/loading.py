"""A description and its weights as a model."""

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
    """That of the first convolution's input, unless something reshapes it on the way."""
    for layer in description.layers:
        if layer.in_dim or layer.flatten or layer.operation == "linear":
            break
        if layer.has_weights:
            return operations.AXES[layer.operation] + 1
    return None


def _one_reading(lowered: Lowering, shapes: Sequence[Shape], setting: Setting) -> Lowering:
    """Refuse data that fits both as one input and as a batch, unless the description tells which is meant."""
    description = lowered.description
    fitting = [lowered]
    for shape in shapes:
        if math.prod(shape) == math.prod(lowered.shape) or math.prod(shape) > values.MAX_TENSOR_VALUES:
            continue
        other = Lowering(lowered.weights, shape, setting)
        if not other.misfits:
            fitting.append(other)
    rank = _input_rank(description)
    fitting = [x for x in fitting if len(x.shape) == rank] or fitting
    processor_count = (description.layers[0].processors or 0).bit_count()
    fitting = [x for x in fitting if x.shape[0] == processor_count] or fitting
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
    """For the first of the shapes that a sample may stand for that fits, or else for the likeliest."""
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
            return _one_reading(lowered, shapes[index + 1 :], setting)
    return misfitting[0]


def _said(description: Description, misfit: Misfit) -> str:
    return f"{description.path}:{misfit.line}: layer {misfit.layer.label}: {misfit.cause} {misfit.remedy}".strip()


def _require_fit(lowered: Lowering) -> None:
    miscount, found = lowered.weights.miscount(), lowered.misfits[:1]
    if miscount and (
        found or not lowered.weights.left_over
    ):  # the first layer that its weights do not fit is near the one that is missing or spare
        found = [miscount, *(x for x in found if x.layer.index < miscount.layer.index)]
    if not found:
        return
    lines = [_said(lowered.description, misfit) for misfit in found]
    first = next((node.op for node in lowered.graph.nodes if isinstance(node.op, ops.Weighted)), None)
    if isinstance(first, ops.Conv) and lowered.shape[0] != lowered.shape[-1] == first.weight.shape[1] * first.groups:
        lines.append(f"The input, {lowered.shape}, looks channels-last: pass --layout hwc, or move the channels first.")
    raise InputError("\n".join(lines))


def _computes(layer: Layer) -> bool:
    return layer.has_weights or bool(layer.eltwise) or operations.pools(layer)


def _copied_layers(description: Description, layer: Layer) -> list[Layer]:
    """The layers that computed the values which this one puts out; itself, unless it only moves them."""
    path = upstream(
        description.layers, [layer.index], lambda x: x.index, lambda x: () if _computes(x) else x.in_sequences
    )
    return [] if any(min(x.in_sequences) < 0 and not _computes(x) for x in path) else list(filter(_computes, path))


def _final_scales(lowered: Lowering) -> dict[str, int]:
    """The checkpoint has a final scale on the model's last layer, and the description may copy that layer's result."""
    description, scales = lowered.description, dict(lowered.final_scales)
    sources = {x.label: _copied_layers(description, x) for x in description.layers if x.output}
    weightless = sorted({(x.index, x.label) for found in sources.values() for x in found if not x.has_weights})
    if len(stored := lowered.weights.weightless_scales()) == len(weightless):
        scales |= {label: scale for (_, label), scale in zip(weightless, stored)}
    elif stored:
        warn(f"{description.path}: the checkpoint's final scales of layers without weights match no output here.")
    moved = {label: {scales.get(x.label, 0) for x in found} for label, found in sources.items()}
    scales |= {x.label: 0 for found in sources.values() for x in found}
    for label, exponents in moved.items():
        if len(exponents) == 1:
            (scales[label],) = exponents
        elif exponents:
            parts = listing(x.label for x in sources[label])
            warn(f"{description.path}: output {label} joins {parts}, whose final scales differ, so none is applied.")
    read = {description.layers[i].label for x in description.layers for i in x.in_sequences if i >= 0}
    with place(description.path):
        for scale in scales.values():
            stored_weights.check_final_scale(scale)
    stored_weights.warn_of_inner_scales(label for label, scale in scales.items() if scale and label in read)
    return {label: int(scale) for label, scale in scales.items() if label not in read}


def described(lowered: Lowering, no_bias: Sequence[int] = (), round_avg: bool = False) -> Described:
    """Of a lowering without misfits."""
    scales, graph = _final_scales(lowered), lowered.graph
    nodes = tuple(replace(node, exponent=scales.get(node.name, 0)) for node in graph.nodes)
    graph = replace(graph, nodes=nodes, outputs=tuple(Output(x.tensor, scales.get(x.tensor, 0)) for x in graph.outputs))
    kept = {key: getattr(lowered, key) for key in ("description", "origins", "reads", "stored", "buffer_states")}
    return Described.of(
        graph, lowered.device, round_avg=round_avg, no_bias=no_bias, is_blank=lowered.weights.is_blank, **kept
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
    _require_fit(lowered := _best_lowering(weights, possible, setting, belief))
    model = described(lowered, source.no_bias, source.round_avg)
    weights.announce()
    return model
