"""The job for a MAX7800x model.

Addresses come from a placed description. That may be the model itself. Otherwise the two are compared as by `diff`,
whose matching tells which of the model's tensors each output layer holds. The model's glue after those tensors, such
as a detector's transpositions and joins, is then followed to its outputs.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from bittrue.exporter.firmware import max7800x
from bittrue.exporter.firmware.c_text import as_plain_text
from bittrue.exporter.firmware.program import ModelOutput, Program
from bittrue.exporter.firmware.selection import Selection
from bittrue.files import InputError, MismatchError, PathLike, UnsupportedError, muted
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.encoding import Encoding, InputEncoding, OutputDecoding, Reshape, Sensor
from bittrue.graph.encoding.layout import move_of
from bittrue.graph.model import Model
from bittrue.importer.checkpoint.reader import Checkpoint, as_checkpoint, read_checkpoint
from bittrue.layers.capture.captured import Captured
from bittrue.simulator import probes
from bittrue.simulator.describe import describing, trial_placement
from bittrue.simulator.diff import diffing
from bittrue.simulator.diff.matching import Matching
from bittrue.simulator.firmware.job import Job, OtherForm, encoding_of_conversion
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.description import Description
from bittrue.targets.max7800x.description_file import read_description
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement import cautions
from bittrue.targets.max7800x.placement.check import check, first_fault
from bittrue.targets.max7800x.placement.steps import Network, Step

_TRAINING_UNIT = 1 / 128  # what one of the chip's 8-bit steps is worth while a model trains
_PIXELS = Sensor("uint8", scale=_TRAINING_UNIT, offset=-1.0)  # as --input-range uint8 reads them


@dataclass(frozen=True)
class DescriptionFile:
    path: Path
    checkpoint: PathLike | None  # None to take a module's own weights


def _require_placed(description: Description) -> None:
    if not description.is_placed:
        raise InputError(
            f"{description.path}: has no placement, so its addresses are not known. Write one with bittrue describe."
        )


def _weights_for(model: Model, file: DescriptionFile) -> Checkpoint:
    if file.checkpoint is not None:
        return read_checkpoint(file.checkpoint)
    if not isinstance(model, Captured):
        raise InputError(
            f"{file.path}: needs its weights, which this kind of model does not give. Name the description as MODEL, "
            "with its checkpoint in -c."
        )
    return as_checkpoint(model.module.state_dict(), Path("the model"))


def _planned(model: Model) -> tuple[Description, Checkpoint]:
    planned, _ = describing.placed(model, shares_weights=model.conversion is None)
    checkpoint = describing.checkpoint_of(planned, "network", model.target.name)
    return trial_placement.parsed(planned.text("network")), as_checkpoint(checkpoint, Path(describing.CHECKPOINT))


def _matched(model: Model, description: Description, checkpoint: Checkpoint) -> tuple[Matching, Described]:
    _require_placed(description)
    comparison = diffing.diff(model, description, checkpoint, [probes.uniform(model.input_shapes, 1, seed=0)])
    if not comparison:
        causes = [f"layer {difference.layer}: {difference.message}" for difference in comparison.differences]
        cause = causes[0] if causes else comparison.first
        raise MismatchError(
            f"{description.path}: is not the model, so nothing was written: {cause} "
            "bittrue diff lists every difference, and bittrue describe writes a description that has none."
        )
    with muted():
        matching, _, described = diffing.match(model, description, checkpoint)
    assert described is not None, "diff has found that it builds"
    return matching, described


def _held_tensors(matching: Matching, layers: dict[str, Selection]) -> dict[int, Selection]:
    """By the key of its expression, each tensor that an output layer holds, whole or as a part of a concatenation."""
    sizes = {matching.modelled[name].key: math.prod(value.shape) for name, value in matching.model.values.items()}
    held = {}
    for label, selection in layers.items():
        expression = matching.described[label]
        held[expression.key] = selection
        keys = [part.key for part in expression.concatenated_parts]
        if all(key in sizes for key in keys):
            ends = np.cumsum([sizes[key] for key in keys])
            for key, codes in zip(keys, np.split(selection.codes.ravel(), ends[:-1])):
                held.setdefault(key, replace(selection, codes=codes))
    return held


def _selection_of(matching: Matching, held: dict[int, Selection], tensor: str) -> Selection:
    """One of the model's tensors, from those that the chip holds."""
    graph = matching.model
    key = matching.modelled[tensor].key
    if key in held:
        return held[key].moved([Reshape(graph.values[tensor].shape)])
    node = graph.by_name.get(tensor)
    if node is None:
        raise UnsupportedError(
            "the model returns values of its input, which the chip does not put out. Take that out of the model."
        )
    operands = list(map(partial(_selection_of, matching, held), node.inputs))
    match node.op:
        case ops.Concat():
            return Selection.joined(operands, node.op.axis)
        case ops.Clamp():
            return operands[0].adjusted(node.op)
        case ops.Rescale() if node.op.is_left_shift:
            return operands[0].adjusted(node.op)
        case ops.Reshape() | ops.Transpose() | ops.Take() | ops.Pad():
            return operands[0].moved([move_of(node.op)])
    raise UnsupportedError(
        f"{node.layer or node.name}: the description leaves this {type(node.op).__name__} to the host, for which no C "
        "is written. Add it to the description, or take it out of the model."
    )


def _training_unit(step: Step) -> float:
    return 2.0 ** -(6 + step.stored.bits) if step.is_wide and step.stored else _TRAINING_UNIT


def _training_decoding(network: Network, output: ModelOutput, shape: Shape) -> OutputDecoding:
    steps = [network.outputs[copies.source.array] for copies in output.selection.copies()]
    units = set(map(_training_unit, steps)) or {_TRAINING_UNIT}
    if len(units) > 1:
        raise UnsupportedError(
            "an output joins layers of different widths or weight bits, so no one scale leads back to the numbers of "
            "training. Return those layers as separate outputs, or name the description as MODEL."
        )
    return OutputDecoding(shape, units.pop())


def _encoding_of_training(model: Model, network: Network, outputs: list[ModelOutput]) -> Encoding:
    """For a model that was trained with chip layers, which then take -1..1."""
    (shape,) = model.input_shapes
    left_out = () if model.tail is None else tuple(dict.fromkeys(model.tail.calls))
    decodings = [_training_decoding(network, output, output.selection.codes.shape) for output in outputs]
    return Encoding(
        inputs=(InputEncoding(shape, _TRAINING_UNIT, sensor=_PIXELS),),
        outputs=tuple(replace(decoding, left_out=left_out) for decoding in decodings),
    )


def _own_selections(described: Described, layers: dict[str, Selection]) -> list[Selection]:
    return [layers[output.tensor] for output in described.graph.outputs]


def job_for(model: Model, file: DescriptionFile | None, subject: str) -> Job:
    """Without a `file`, a model that is no description gets the one that `describe` would write."""
    if device_of(model).capacity is None:
        raise UnsupportedError(f"the memory of the {model.target.name} is not known. Use a MAX78000 or MAX78002.")
    matching = None
    if isinstance(model, Described):
        if file is not None:
            raise InputError("MODEL is a description already. Leave out --description (description=).")
        _require_placed(model.description)
        described = model
    elif file is not None:
        matching, described = _matched(model, read_description(file.path), _weights_for(model, file))
    else:
        with muted():
            matching, described = _matched(model, *_planned(model))
    fault = first_fault(described)
    if fault:
        raise MismatchError(fault)

    placement = check(described, search=False)
    network = placement.network
    layers = max7800x.layer_selections(network)
    other_form = None
    if matching is None:
        selections = _own_selections(described, layers)
    else:
        held = _held_tensors(matching, layers)
        selections = [_selection_of(matching, held, output.tensor) for output in matching.model.outputs]
        other_form = OtherForm(described, _own_selections(described, layers))
    outputs = [ModelOutput(selection, output.exponent) for selection, output in zip(selections, model.graph.outputs)]

    if model.conversion is None:
        encoding = _encoding_of_training(model, network, outputs)
    elif model.tail is None:
        encoding = encoding_of_conversion(model)
    else:
        raise UnsupportedError(
            f"the converted model was edited to end in {model.tail}, which C cannot follow. Put that into the float "
            "model, and convert it again."
        )
    program = Program(subject, encoding, max7800x.device_outputs(network), tuple(outputs), has_own_order=True)
    notes = list(cautions.not_checked(network))
    origin = as_plain_text(described.description.path.name)
    if matching is not None and file is None:
        writer = "describe" if model.conversion is None else "convert"
        origin = f"the network.yaml that bittrue {writer} writes for this model"
        notes.append(
            f"The addresses are those of {origin}, and suit no other. If you generate cnn.c from a description of "
            "your own, name that in --description."
        )
    runtime = max7800x.runtime(network, origin, placement.options)
    return Job(model, program, runtime, tuple(notes), other_form)


def job_with_likely_description(model: Model, file: DescriptionFile, subject: str) -> Job:
    """For a description that was found beside the model, and not named. It serves only if it is the model's."""
    try:
        job = job_for(model, file, subject)
    except (InputError, MismatchError):
        job = job_for(model, None, subject)
        note = f"{file.path} is not used, since it is no placed description of this model. bittrue diff says why."
    else:
        note = (
            f"The addresses are those of {file.path}, which is this model's. If you generate cnn.c from another "
            "description, name that in --description."
        )
    return replace(job, notes=(note, *job.notes))
