"""`bittrue.describe`."""

import io
import shlex
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bittrue._load import AnyModel, as_model, example_for
from bittrue.exporter.description.entries import NoFitError
from bittrue.exporter.description.planner import Planned
from bittrue.exporter.description.writing import word
from bittrue.files import InputError, MismatchError, PathLike, existing, listing, muted, write_folder
from bittrue.files.values import HIGHEST, LOWEST, Array
from bittrue.graph.model import Model
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.reader import as_checkpoint
from bittrue.simulator.analysis import trial_placement
from bittrue.simulator.diff.report import diff
from bittrue.targets.max7800x import fit, stages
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
    options, noise = " ".join(placement.options) or "none", _noise(model)
    remarks = f"Written by bittrue {writer} for the {model.target.name}.", f"Generator options: {options}"
    text = planned.text(checkpoint["arch"], remarks)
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


def _seal(*contents: bytes) -> bytes:
    return f"\n# Checksum of the three files as written: {zlib.crc32(b''.join(contents)):08x}\n".encode()


def _is_as_written(folder: Path) -> bool:
    if not all((folder / name).is_file() for name in FILES):
        return False
    text, *others = (existing(folder / name, "file").read_bytes() for name in FILES)
    body = text[: -len(_seal())]
    return text == body + _seal(body, *others)


def placed(model: Model, shares_weights: bool = True) -> tuple[Planned, Placement]:
    for x in fit.check(model.graph, stages.fewest_stages(model.graph), placed=True).violations:
        cause = f"{x.breach.what}: {x.breach.figure}, and the {model.target.name} allows {x.breach.limit}."
        raise NoFitError(x.layer, cause, x.breach.remedy)
    return trial_placement.placed(model, shares_weights)


def describe(model: AnyModel, example: Any, folder: PathLike, *, arch: str = "network") -> DescribeResult:
    """Write `network.yaml`, `quantized.pth.tar` and `sample.npy`, from which the vendor's generator builds the model.

    `example` is a batch, whose first input becomes the sample; an exported file needs none. The description is
    placed, checked and compared with the model first. If the model does not fit, an error says why, and nothing is
    written. `arch` names the network in the files.
    """
    opened, home, arch = as_model(model, example), Path(folder), word(arch)
    if (taken := [name for name in FILES if (home / name).exists()]) and not _is_as_written(home):
        raise InputError(
            f"{home}: has {listing(taken)}, edited or not from describe, which would be lost. Name a new folder."
        )
    planned, placement = placed(opened)
    sample = _noise(opened) if example is None else example_for(opened, example)[0][0]
    device, options = opened.target.name, placement.options
    checkpoint = checkpoint_of(planned, arch, device)
    text = proven_text(opened, planned, placement, checkpoint, sample, "describe")
    body, *others = text.encode(), unpickle.to_bytes(checkpoint), sample_bytes(sample.reshape(planned.input_shape))
    write_folder(home, dict(zip(FILES, (body + _seal(body, *others), *others))))
    notes = [*placement.summary(), *planned.host, *placement.notes]
    words = command(home.resolve(), device, options)
    return DescribeResult(home, device, len(placement.network.steps), options, words, placement.total_cycles, notes)
