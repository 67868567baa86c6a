"""A model against the known answer in a generated folder, and against what a board printed."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bittrue.files import InputError
from bittrue.files.values import Arrays, Batch
from bittrue.graph import interpreter, ops
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare.results import Check, Comparison, Tally, TensorResult
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.firmware import answers
from bittrue.targets.max7800x.firmware.folder import Folder
from bittrue.targets.max7800x.placement import rules
from bittrue.targets.max7800x.placement.check import is_checked
from bittrue.targets.max7800x.placement.steps import Network


def _chip_outputs(model: Model, batch: Batch) -> Arrays:
    tensors = interpreter.run(model.graph, batch)
    return [tensors[output.tensor] for output in model.graph.outputs]


def against_folder(model: Model, sample: Batch, folder: Folder) -> Comparison:
    if not (isinstance(model, Described) and is_checked(model)):
        raise InputError(
            f"{folder.answer}: lists addresses, which only a placed description explains. Name that as MODEL."
        )
    network, check, unclaimed = Network(model, model.description), Check(str(folder.answer)), dict(folder.expected)
    if any(fault.key.endswith("processors") for fault in rules.placing(network)):
        raise InputError(
            f"{model.description.path}: its processors are wrong, so addresses mean nothing. bittrue inspect says why."
        )
    tensors = interpreter.run(model.graph, sample)
    for step in network.answered:
        computed = tensors[step.layer.label]
        instance, word, lane = step.output.cells()
        first, width = answers.address(network.capacity.memory, instance, word) + lane, 4 if step.is_wide else 1
        found = np.array([[unclaimed.pop(at + byte, -1) for byte in range(width)] for at in first.ravel().tolist()])
        listed = (found >= 0).all(1).reshape(computed.shape)
        theirs = found.astype(np.uint8).view(f"<i{width}").reshape(computed.shape)
        check.tensors.append(tensor := TensorResult(step.layer.label, "output"))
        tensor.add(computed, np.where(listed, theirs, computed), 0)
        tensor.compared = int(listed.sum())
        if not listed.all():
            check.notes.append(
                f"The file lists only {tensor.compared:,} of layer {tensor.name}'s {listed.size:,} values."
            )
    if unclaimed:
        check.tensors.append(TensorResult("bytes where the description has no output", "output"))
        check.tensors[-1].add(np.zeros((1, 0)), np.zeros((1, len(unclaimed))), 0)
        check.tensors[-1].compared = check.tensors[-1].differing = len(unclaimed)
        check.notes.append(f"The first is at {min(unclaimed):#x}. Was the folder generated from this description?")
    unknown = "The folder does not note the generator's options. Give any --no-bias or --avg-pool-rounding yourself."
    return Comparison([check], 1, [unknown] * (folder.round_avg is None and not check))


def against_print_out(model: Model, batches: Iterable[Batch], path: Path) -> Comparison | None:
    """None if the file is no print-out. Firmware that runs one input again and again is compared each time."""
    if path.suffix.lower() in (".onnx", ".tflite") or not (path.is_file() and model.has_graph):
        return None
    graph = model.graph
    last = [node.op for node in graph.needed_for(x.tensor for x in graph.outputs) if node.layer][-1:]
    wide = any(isinstance(op, ops.Weighted) and op.requantize is None for op in last)
    if (printed := answers.read_print_out(path, [graph.values[x.tensor].shape for x in graph.outputs], wide)) is None:
        return None
    count, computed, given = len(printed.values), [], 0
    for batch in batches:
        if given < count:
            computed += _chip_outputs(model, tuple(x[: count - given] for x in batch))
        given += len(batch[0])
    if count > given != 1:
        raise InputError(
            f"{path}: has {count} results, for {given} inputs. Give those that the board ran, with --inputs."
        )
    tally = Tally(str(path), printed.notes)
    tally.add(Run([np.broadcast_to(np.concatenate(computed), printed.values.shape)]), Run([printed.values]), count, ())
    return Comparison(
        [tally.check], count, [f"{path} has results for the first {count} of {given} inputs."] * (count < given)
    )
