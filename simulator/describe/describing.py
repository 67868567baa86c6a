"""A model as the three files that the vendor's generator builds firmware from."""

import io
import re
import shlex
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.naming import safe_name
from bittrue.exporter.description.planner import Planned
from bittrue.files import MismatchError, muted
from bittrue.files.output_folders import FolderKind
from bittrue.files.outputs import Overwrite
from bittrue.files.seals import with_unix_line_endings
from bittrue.files.values import HIGHEST, LOWEST, Array, Batch
from bittrue.graph.model import Model
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.reader import as_checkpoint
from bittrue.importer.conversion_record import DESCRIBED_FROM_CONVERSION
from bittrue.simulator.describe import trial_placement
from bittrue.simulator.diff.diffing import diff
from bittrue.targets.max7800x import fit, stages
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement.check import Placement

DESCRIPTION, CHECKPOINT, SAMPLE = FILES = ("network.yaml", "quantized.pth.tar", "sample.npy")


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


def checkpoint_of(planned: Planned, arch: str, device: str) -> dict[str, Any]:
    state: dict[str, Array] = {}
    for name, x in planned.weights.items():
        flags = {"output_shift": x.output_shift, "weight_bits": x.bits, "bias_bits": 8, "quantize_activation": 1}
        state |= {f"{name}.{flag}": np.array([value]) for flag, value in {**flags, "adjust_output_shift": 0}.items()}
        state |= {f"{name}.op.weight": x.weight} | ({} if x.bias is None else {f"{name}.op.bias": x.bias})
    owners = {x.label: x for x in trial_placement.parsed(planned.text(arch)).layers}
    for name, exponent in planned.final_scales.items():
        source = owners[name].weight_source
        state[f"{name if source is None else list(owners)[source]}.final_scale"] = np.array([exponent])
    tensors = {key: torch.from_numpy(np.array(value, np.float32, order="C")) for key, value in state.items()}
    return {"arch": arch, "epoch": 0, "extras": {"device": device}, "state_dict": tensors or {"none": torch.zeros(1)}}


def _noise(model: Model) -> Array:
    return np.random.RandomState(0).randint(LOWEST, HIGHEST + 1, model.input_shapes[0]).astype(np.int8)


def proven_text(
    model: Model, planned: Planned, placement: Placement, checkpoint: dict[str, Any], sample: Array, writer: str
) -> str:
    options = " ".join(placement.options) or "none"
    remarks = [f"Written by bittrue {writer} for the {model.target.name}.", f"Generator options: {options}"]
    if model.conversion is not None:
        if writer != "convert":
            remarks.append(DESCRIBED_FROM_CONVERSION)
        remarks += model.conversion.sentences()
    noise = _noise(model)
    text = planned.text(checkpoint["arch"], tuple(remarks))
    with muted():
        weights = as_checkpoint(checkpoint, Path(CHECKPOINT))
        result = diff(model, trial_placement.parsed(text), weights, [(np.unique(np.stack([sample, noise]), axis=0),)])
    if not result:
        found = next((f"layer {x.layer}: {x.message}" for x in result.differences), result.first)
        raise MismatchError(
            f"the description would not be the model, so nothing was written: {found} Please report this."
        )
    return text


def command(folder: Path, device: str, options: list[str], sample: str = SAMPLE) -> str:
    files = {"--config-file": DESCRIPTION, "--checkpoint-file": CHECKPOINT, "--sample-input": sample}
    words = [word for option, name in files.items() for word in (option, str(folder / name))]
    start = ["python", "ai8xize.py", "--device", device, "--test-dir", str(folder), "--prefix", "firmware"]
    return shlex.join([*start, *words, "--no-version-check", *options])


def sample_bytes(sample: Array) -> bytes:
    np.save(stream := io.BytesIO(), sample.astype(np.int64))  # the type that the vendor's code generator reads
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
    device = device_of(model)
    for x in fit.check(model.graph, device, stages.fewest_stages(model.graph, device), placed=True).violations:
        cause = f"{x.breach.what}: {x.breach.figure}, and the {model.target.name} allows {x.breach.limit}."
        raise NoFitError(x.layer, cause, x.breach.remedy)
    return trial_placement.placed(model, shares_weights)


def write(model: Model, example: Batch | None, folder: Path, arch: str, overwrite: Overwrite) -> DescribeResult:
    """The first input of the example becomes the sample. Without one, that is noise."""
    FOLDER.require_free(folder, FILES, overwrite)
    planned, placement = placed(model)
    sample = _noise(model) if example is None else example[0][0]
    device = model.target.name
    checkpoint = checkpoint_of(planned, safe_name(arch), device)
    contents = {
        DESCRIPTION: proven_text(model, planned, placement, checkpoint, sample, "describe").encode(),
        CHECKPOINT: unpickle.to_bytes(checkpoint),
        SAMPLE: sample_bytes(sample.reshape(planned.input_shape)),
    }
    FOLDER.write(folder, contents, overwrite)
    return DescribeResult(
        folder=folder,
        device=device,
        layers=len(placement.network.steps),
        options=placement.options,
        command=command(folder.resolve(), device, placement.options),
        cycles=placement.total_cycles,
        notes=notes_on(planned, placement),
    )
