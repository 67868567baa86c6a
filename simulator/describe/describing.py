"""Writes a model as the three files that the vendor's generator builds firmware from.

The planner (`exporter/description/`) cuts the model into the chip's layers and places them in memory. Its text is then
read back with the new checkpoint and compared with the model, so a description that differs is never written.
"""

import io
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.naming import safe_name
from bittrue.exporter.description.planner import Planned
from bittrue.files import MismatchError, muted, shell
from bittrue.files.output_folders import FolderKind
from bittrue.files.outputs import Overwrite
from bittrue.files.seals import with_unix_line_endings
from bittrue.files.values import HIGHEST, LOWEST, Array, Batch
from bittrue.graph.conversion_record import ENCODING_LINE
from bittrue.graph.model import Model
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.reader import as_checkpoint
from bittrue.importer.conversion_record import DESCRIBED_FROM_CONVERSION
from bittrue.simulator.describe import trial_placement
from bittrue.simulator.diff.diffing import diff
from bittrue.targets.max7800x import fit, stages
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement.check import Placement

DESCRIPTION = "network.yaml"
CHECKPOINT = "quantized.pth.tar"
SAMPLE = "sample.npy"
FILES = (DESCRIPTION, CHECKPOINT, SAMPLE)


@dataclass(frozen=True)
class DescribeResult:
    folder: Path
    device: str
    layers: int
    options: list[str]  # that the generator needs
    command: str  # to run in the generator's folder
    cycles: int | None  # None where the generator has no estimate
    notes: list[str]  # the memory used, what is left to the host, and the generator's traps

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "folder": str(self.folder)}


def _state_of(planned: Planned, arch: str) -> dict[str, Any]:
    """The checkpoint's entries, in the order of the description's layers, which is how the generator takes them."""
    state: dict[str, Any] = {}
    for name, weights in planned.weights.items():
        state[f"{name}.output_shift"] = [weights.output_shift]
        state[f"{name}.weight_bits"] = [weights.bits]
        state[f"{name}.bias_bits"] = [8]
        state[f"{name}.quantize_activation"] = [1]
        state[f"{name}.adjust_output_shift"] = [0]
        state[f"{name}.op.weight"] = weights.weight
        if weights.bias is not None:
            state[f"{name}.op.bias"] = weights.bias

    layers = trial_placement.parsed(planned.text(arch)).layers
    weight_sources = {layer.label: layer.weight_source for layer in layers}
    for name, exponent in planned.final_scales.items():
        source_index = weight_sources[name]  # a layer that shares another's weights has no entries of its own
        owner = name if source_index is None else layers[source_index].label
        state[f"{owner}.final_scale"] = [exponent]
    return state


def checkpoint_of(planned: Planned, arch: str, device: str) -> dict[str, Any]:
    state = _state_of(planned, arch)
    tensors = {key: torch.from_numpy(np.array(value, np.float32, order="C")) for key, value in state.items()}
    if not tensors:  # a network without weights; an empty checkpoint would be refused
        tensors = {"none": torch.zeros(1)}
    return {"arch": arch, "epoch": 0, "extras": {"device": device}, "state_dict": tensors}


def _random_input(model: Model) -> Array:
    return np.random.RandomState(0).randint(LOWEST, HIGHEST + 1, model.input_shapes[0]).astype(np.int8)


def _remarks(model: Model, placement: Placement, writer: str) -> tuple[str, ...]:
    """The lines of the description's opening comment."""
    options = " ".join(placement.options) or "none"
    remarks = [f"Written by bittrue {writer} for the {model.target.name}.", f"Generator options: {options}"]
    if model.conversion is not None:
        if writer != "convert":
            remarks.append(DESCRIBED_FROM_CONVERSION)
        remarks += model.conversion.sentences()
        # The description of a conversion shares the encoding of the model file beside it, which users may edit.
        if writer != "convert" and model.encoding is not None:
            encoding = model.encoding if _returns_its_last_layer(model) else replace(model.encoding, outputs=())
            remarks.append(ENCODING_LINE + encoding.to_text())
    return tuple(remarks)


def _returns_its_last_layer(model: Model) -> bool:
    """Whether the model's outputs are the description's: there is one, and nothing follows the layer that makes it."""
    graph = model.graph
    last_node = graph.by_name.get(graph.outputs[0].tensor)
    return len(graph.outputs) == 1 and model.tail is None and last_node is not None and last_node.layer is not None


def proven_text(
    model: Model, planned: Planned, placement: Placement, checkpoint: dict[str, Any], sample: Array, writer: str
) -> str:
    """The description's text, once it is shown to equal the model. `writer` is the command that writes it."""
    text = planned.text(checkpoint["arch"], _remarks(model, placement, writer))
    test_inputs = np.unique(np.stack([sample, _random_input(model)]), axis=0)
    with muted():
        weights = as_checkpoint(checkpoint, Path(CHECKPOINT))
        comparison = diff(model, trial_placement.parsed(text), weights, [(test_inputs,)])
    if comparison:
        return text
    causes = [f"layer {difference.layer}: {difference.message}" for difference in comparison.differences]
    cause = causes[0] if causes else comparison.first
    raise MismatchError(f"the description would not be the model, so nothing was written: {cause} Please report this.")


def command(folder: Path, device: str, options: list[str], sample: str = SAMPLE) -> str:
    """The command line that has the vendor's generator build the folder's files."""
    words: list[shell.Word] = ["python", "ai8xize.py", "--device", device, "--test-dir", folder, "--prefix", "firmware"]
    words += ["--config-file", folder / DESCRIPTION]
    words += ["--checkpoint-file", folder / CHECKPOINT]
    words += ["--sample-input", folder / sample]
    return shell.command_line([*words, "--no-version-check", *options])


def sample_bytes(sample: Array) -> bytes:
    """The content of a `sample.npy`. The vendor's generator reads only int64."""
    stream = io.BytesIO()
    np.save(stream, sample.astype(np.int64))
    return stream.getvalue()


def _find_unrecorded(folder: Path) -> dict[str, bool]:
    """Release 0.1.0 kept no record, but ended the description with a checksum of all three files."""
    if not all((folder / name).is_file() and not (folder / name).is_symlink() for name in FILES):
        return {}
    text, checkpoint, sample = ((folder / name).read_bytes() for name in FILES)
    body, label, checksum = with_unix_line_endings(text).rpartition(b"\n# Checksum of the three files as written: ")
    if not label:
        return {}
    is_unchanged = checksum == b"%08x\n" % zlib.crc32(body + checkpoint + sample)
    return dict.fromkeys(FILES, is_unchanged)


FOLDER = FolderKind("describe", "|".join(map(re.escape, FILES)), _find_unrecorded)


def notes_on(planned: Planned, placement: Placement) -> list[str]:
    """The memory used, what is left to the host, and the generator's traps."""
    return [*placement.summary(), *planned.host, *placement.notes]


def placed(model: Model, shares_weights: bool = True) -> tuple[Planned, Placement]:
    """Plan and place the model. Raises `NoFitError` if it breaks one of the chip's limits, or finds no place."""
    device = device_of(model)
    fewest_stages = stages.fewest_stages(model.graph, device)
    violations = fit.check(model.graph, device, fewest_stages, placed=True).violations
    if violations:
        breach = violations[0].breach
        cause = f"{breach.what}: {breach.figure}, and the {model.target.name} allows {breach.limit}."
        raise NoFitError(violations[0].layer, cause, breach.remedy)
    return trial_placement.placed(model, shares_weights)


def write(
    model: Model, example: Batch | None, folder: Path, arch: str, overwrite: Overwrite, is_fine_tuned: bool = False
) -> DescribeResult:
    """The first input of the example becomes the sample. Without one, that is random.

    `is_fine_tuned` says that the weights may exist nowhere else, so no other weights replace them without force.
    """
    fine_tuned = [CHECKPOINT] if is_fine_tuned else []
    # The same weights may be written again. Whether they are the same shows only when they are written.
    FOLDER.require_free(folder, FILES, overwrite, identical=fine_tuned)
    planned, placement = placed(model)
    sample = _random_input(model) if example is None else example[0][0]
    device = model.target.name
    checkpoint = checkpoint_of(planned, safe_name(arch), device)
    contents = {
        DESCRIPTION: proven_text(model, planned, placement, checkpoint, sample, "describe").encode(),
        CHECKPOINT: unpickle.to_bytes(checkpoint),
        SAMPLE: sample_bytes(sample.reshape(planned.input_shape)),
    }
    FOLDER.write(folder, contents, overwrite, fine_tuned)
    return DescribeResult(
        folder=folder,
        device=device,
        layers=len(placement.network.steps),
        options=placement.options,
        command=command(folder.resolve(), device, placement.options),
        cycles=placement.total_cycles,
        notes=notes_on(planned, placement),
    )
