"""Compare a model with a description: their structure, the description's placement, and their values.

A *misfit* is a place where the description's shapes or weights do not fit together. The importer goes on past one where
it can, so that the difference which caused it is found too.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from bittrue.files import InputError, listing, muted
from bittrue.files.values import Batch
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.graph.model import Model, Tail
from bittrue.graph.passes.glue_folding import with_glue_folded
from bittrue.importer.checkpoint.reader import Checkpoint
from bittrue.importer.description import loading
from bittrue.importer.description.checkpoint_weights import FromCheckpoint
from bittrue.importer.description.lowering import Lowering
from bittrue.importer.description.misfits import Misfit
from bittrue.importer.description.weight_sources import WeightSource
from bittrue.layers.setting import Setting
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.first_difference import find_first_difference
from bittrue.simulator.diff.identities import without_identities
from bittrue.simulator.diff.matching import Matching
from bittrue.simulator.diff.outputs import match_outputs
from bittrue.simulator.diff.result import Diff
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.description import Description
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement.cautions import known_answer_deviations, not_checked
from bittrue.targets.max7800x.placement.check import every_fault, is_checked, unchecked_placement
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.steps import Network

_UNTRAINED = "Without a checkpoint, only the structure is compared: not weights, bits, shifts, values or bias memory."


def _setting_of(model: Model) -> Setting:
    return Setting(device_of(model), simulate=True, round_avg=model.round_avg, enforce_limits=False)


def _without_bits_and_shifts(description: Description) -> Description:
    layers = tuple(replace(layer, quantization=None, output_shift=None) for layer in description.layers)
    return replace(description, layers=layers)


def _as_the_generator_loads_it(lowered: Lowering, setting: Setting, no_bias: Sequence[int]) -> Described | None:
    """The description as a model, for the placement check. None if it has a misfit."""
    if lowered.misfits:
        return None
    first_layer = lowered.description.layers[0]
    if first_layer.in_dim and not (any(first_layer.in_crop) or first_layer.eltwise):
        # The sample is then saved in the shape of `in_dim`, and not in that of the model's input.
        sample_shape = lowered.values[lowered.reads[0][0]].shape
        lowered = Lowering(lowered.weights, sample_shape, setting)
        if lowered.misfits:
            return None
    with muted():
        return loading.described(lowered, no_bias, setting.round_avg)


def _with_blank_weights(description: Description, untrained: Described, setting: Setting) -> Described:
    """The description with its own bits, and the channels that the model gives it. Memory use depends on both."""
    values = untrained.graph.values
    layers = tuple(replace(layer, out_channels=values[layer.label].shape[0]) for layer in description.layers)
    lowered = Lowering(WeightSource(replace(description, layers=layers)), untrained.input_shapes[0], setting)
    return untrained if lowered.misfits else loading.described(lowered, (), setting.round_avg)


def _match(model: Graph, lowered: Lowering, *, by_position: bool) -> tuple[Matching, list[ops.Op]]:
    """The matching, and the model's steps that the description leaves to the host."""
    matching = Matching(model, lowered, by_position=by_position)
    left_to_host = match_outputs(matching) if lowered.is_complete else []
    return matching, left_to_host


def _best_matching(model: Graph, lowered: Lowering) -> tuple[Matching, list[ops.Op]]:
    """Pair the layers by their weights or by their position, whichever leaves fewer differences.

    Layers in the wrong order show as wrong wiring in the first way, and as wrong weights in the second.
    """
    by_weights, left_by_weights = _match(model, lowered, by_position=False)
    if by_weights.differences:
        by_position, left_by_position = _match(model, lowered, by_position=True)
        if len(by_position.differences) <= len(by_weights.differences):
            return by_position, left_by_position
    return by_weights, left_by_weights


def _stops_early(matching: Matching) -> Difference | None:
    """The one difference of a description that is the model's first layers, with nothing else amiss."""
    lowered = matching.lowered
    unused = lowered.weights.left_over
    only_the_end_differs = all(difference.kind in ("output", "missing layer") for difference in matching.differences)
    if not unused or lowered.misfits or not only_the_end_differs:
        return None
    message = f"the description stops early: the model goes on with {listing(unused)}, whose weights are unused."
    fix = "Add those layers, or compute them on the host."
    return Site(lowered.description.layers[-1]).difference("stops early", message, fix)


def _miscount(matching: Matching) -> Misfit | None:
    """The misfit of a description that has more or fewer layers with weights than the checkpoint."""
    lowered = matching.lowered
    if lowered.weights.left_over and not lowered.misfits and not matching.differences:
        return None  # the model does not use those weights either
    return lowered.weights.miscount()


def _as_differences(kind: str, problems: Iterable[Misfit | Fault], matched: Mapping[str, str]) -> list[Difference]:
    differences = []
    for problem in problems:
        label = problem.layer.label
        differences.append(Difference(kind, label, matched.get(label), problem.line, problem.cause, problem.remedy))
    return differences


def _structural_differences(matching: Matching, matched: Mapping[str, str]) -> tuple[list[Difference], bool]:
    """The differences to report, and whether each layer got the weights that were meant for it."""
    early_stop = _stops_early(matching)
    if early_stop:
        return [early_stop], True
    misfits = matching.lowered.misfits
    miscount = _miscount(matching)
    if miscount is None:
        return [*matching.differences, *_as_differences("does not build", misfits, matched)], True
    # From some layer on, each has another's weights. Only the first difference and the first misfit mean anything.
    earlier_misfits = [misfit for misfit in misfits[:1] if misfit.layer.index < miscount.layer.index]
    unbuilt = _as_differences("does not build", [miscount, *earlier_misfits], matched)
    return [*matching.differences[:1], *unbuilt], False


def _notes_on_host(left_to_host: Sequence[ops.Op], tail: Tail | None) -> list[str]:
    """What the model computes after the description's outputs is lost unless the firmware does it."""
    steps = []
    if any(isinstance(op, ops.Clamp) for op in left_to_host):
        steps.append("a ReLU or clamp")
    if tail:
        steps.append(str(tail))
    if not steps:
        return []
    return [f"The model goes on with {listing(steps)}, which the description leaves to the host. That is not compared."]


def _check_placement(described: Described, matched: Mapping[str, str]) -> tuple[list[Difference], list[str]]:
    """The placement's faults as differences, and the notes that go with them."""
    network = Network(described, described.description)
    notes = list(known_answer_deviations(network))
    if not is_checked(described):
        return [], notes
    return _as_differences("placement", every_fault(described), matched), [*notes, *not_checked(network)]


def match(
    model: Model, description: Description, checkpoint: Checkpoint, no_bias: Sequence[int] = ()
) -> tuple[Matching, list[ops.Op], Described | None]:
    """The matching, the model's steps that are left to the host, and the description as a model if it builds."""
    model_graph = with_glue_folded(model.graph)
    setting = _setting_of(model)
    lowered = Lowering(FromCheckpoint(description, checkpoint, no_bias), model.input_shapes[0], setting)
    described = _as_the_generator_loads_it(lowered, setting, no_bias)
    lowered.graph = without_identities(lowered, model_graph)
    return *_best_matching(model_graph, lowered), described


def diff(
    model: Model,
    description: Description,
    checkpoint: Checkpoint,
    batches: Iterable[Batch] | None,
    no_bias: Sequence[int] = (),
) -> Diff:
    """A difference in structure counts even if no input shows it. Without `batches`, the weights are untrained."""
    if len(model.input_shapes) != 1:
        raise InputError(
            f"{description.path}: a description has one input, and the model has {len(model.input_shapes)}."
        )
    is_trained = batches is not None
    compared = description if is_trained else _without_bits_and_shifts(description)
    matching, left_to_host, described = match(model, compared, checkpoint, no_bias)
    lowered = matching.lowered
    matched = {lowered.origins[pair.described.name].label: pair.model_layer for pair in matching.pairs}
    differences, weights_line_up = _structural_differences(matching, matched)
    notes = _notes_on_host(left_to_host, model.tail)

    count = 0
    first = None
    if described is not None and weights_line_up:
        if not is_trained:
            described = _with_blank_weights(description, described, _setting_of(model))
        faults, placement_notes = _check_placement(described, matched)
        differences += faults
        notes += placement_notes
        count, first = find_first_difference(matching, batches or ())
    if not description.is_placed:
        notes.append(unchecked_placement(description))
    if not is_trained:
        notes.append(_UNTRAINED)
    return Diff(
        path=description.path,
        differences=tuple(sorted(differences, key=lambda difference: difference.line)),
        matched=matched,
        inputs=count,
        first=first,
        notes=tuple(notes),
        builds=described is not None and weights_line_up,
    )
