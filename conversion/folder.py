"""The files of `bittrue convert`: a float model's, in, and a converted model's, out."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from bittrue.files import InputError, PathLike, brief, listing, muted
from bittrue.files.output_folders import FolderKind
from bittrue.files.samples import InputFiles
from bittrue.importer.checkpoint.reader import Checkpoint, read_checkpoint
from bittrue.importer.checkpoint.weights import drop_folded_batchnorm, is_optional
from bittrue.importer.model_file import factories
from bittrue.importer.model_file.functions import CONVERTED_HEADER
from bittrue.importer.source import split_source
from bittrue.importer.weight_budget import POLICY_HEADER
from bittrue.layers import setting
from bittrue.targets.max7800x.devices import Device

MODEL, CHECKPOINT = "model.py", "quantized.pth.tar"
DESCRIPTION, POLICY = "network.yaml", "policy.yaml"
GENERATOR_SAMPLE = "generator_sample.npy"  # where the generator wants the sample in another shape
QAT_CHECKPOINT = "qat.pth.tar"  # with the float weights, to train on from
TFLITE_MODEL = "model.tflite"
FINE_TUNED = "fine_tuned"  # among the extras of a quantized checkpoint that was trained after its conversion


def _contains(path: Path, mark: str) -> bool:
    return path.is_file() and mark.encode() in path.read_bytes()


def _find_unrecorded(folder: Path) -> dict[str, bool]:
    """The files of a conversion that has no record. Nothing shows whether its weights have been fine-tuned."""
    marks = {
        MODEL: CONVERTED_HEADER,
        DESCRIPTION: "Written by bittrue convert",
        TFLITE_MODEL: "bittrue.conversion",
    }
    names = [name for name, mark in marks.items() if _contains(folder / name, mark)]
    if MODEL in names:
        names += [CHECKPOINT, QAT_CHECKPOINT, GENERATOR_SAMPLE, *sample_names(16)]
        if _contains(folder / POLICY, POLICY_HEADER.strip()):
            names.append(POLICY)
    return {name: False for name in names if (folder / name).is_file()}


# One kind for both targets, so that a conversion for one removes the files of the other.
_FIXED_NAMES = (MODEL, CHECKPOINT, QAT_CHECKPOINT, DESCRIPTION, POLICY, GENERATOR_SAMPLE, TFLITE_MODEL)
FOLDER = FolderKind("convert", "|".join([*map(re.escape, _FIXED_NAMES), r"sample\d*\.npy"]), _find_unrecorded)


def _fill(model: nn.Module, checkpoint: Checkpoint, path: Path) -> None:
    """Under the keys as they are stored: the reader's names are those of chip layers."""
    own = model.state_dict()
    converted = {stored: checkpoint.state[name] for name, stored in checkpoint.stored_keys.items()}
    state = {}
    for key, value in checkpoint.stored.items():
        bare = key.replace("_orig_mod.", "")
        name = next((x for x in (key, bare, bare.removeprefix("module.")) if x in own), key)
        state[name] = value if isinstance(value, Tensor) else converted.get(key, value)
    missing = [key for key in own if key not in state and not is_optional(key)]
    problems = [f"it lacks {listing(missing, 4)}"] if missing else []
    if extra := [key for key in state if key not in own]:
        problems.append(f"the model has no place for {listing(extra, 4)}")
    if not problems:
        try:
            model.load_state_dict(state, strict=False)
        except RuntimeError as error:
            problems = [line.strip() for line in str(error).splitlines()[1:4]] or [brief(error)]
    if problems:
        raise InputError(
            f"{checkpoint.path}: does not fit the model in {path}:\n  " + "\n  ".join(problems) + "\n"
            "Give the float model's own weights, and the factory's arguments as --arg NAME=VALUE."
        )


@contextmanager
def float_model(
    name: str, weights: PathLike, args: Mapping[str, Any], provided: Mapping[str, ModuleType], device: Device
) -> Iterator[nn.Module]:
    """The model of `MODEL.py[:factory]`, with its neighbours importable for as long as it is used."""
    path, factory = split_source(name)
    if path.suffix.lower() != ".py":
        raise InputError(
            f"{path}: is not a model file. Name the .py file that defines the float model, or its .onnx file."
        )
    with muted():  # of keys that clash once they are renamed for chip layers
        checkpoint = read_checkpoint(weights)
    checkpoint.require_finite()
    if any(key.endswith(".output_shift") for key in checkpoint.state):
        if not checkpoint.plain_layers:
            raise InputError(
                f"{weights}: is of chip layers already, so there is nothing to convert. Use bittrue export."
            )
        if checkpoint.is_quantized:
            raise InputError(f"{weights}: is quantized, and conversion needs the float weights. Give the trained one.")
    with setting.using(setting.Setting(device, enforce_limits=False)), factories.imported(path, provided) as module:
        model = factories.build(factories.find_factory(module, path, factory, checkpoint.arch), path, {}, args)
        drop_folded_batchnorm(model, checkpoint)
        _fill(model, checkpoint, path)
        yield model


def calibration_batches(paths: Sequence[PathLike]) -> Iterator[tuple[Any, ...]]:
    files = InputFiles(paths)
    for array in files.arrays:
        if len(array.shape) < 2:
            raise InputError(f"{array}: has shape {array.shape}. Give a batch of inputs, along the first axis.")
    return files.raw_batches([array.shape[1:] for array in files.arrays])


def require_inputs(model: nn.Module, count: int, path: PathLike) -> None:
    """Each file is an input. In Python, what `forward` has no use for is taken for labels."""
    try:
        inspect.signature(model.forward).bind(*range(count))
    except TypeError as error:
        raise InputError(
            f"{path}: the calibration has {count} input(s), which forward does not take ({error}). "
            "Give --calibration once for each input."
        ) from error


def sample_names(count: int) -> list[str]:
    return [f"sample{index or ''}.npy" for index in range(count)]


def names_for_a_chip(input_count: int, has_policy: bool) -> list[str]:
    """Every file that a conversion for a MAX7800x may write, as far as is known before it is made."""
    names = [MODEL, CHECKPOINT, QAT_CHECKPOINT, DESCRIPTION, GENERATOR_SAMPLE, *sample_names(input_count)]
    return [*names, POLICY] if has_policy else names
