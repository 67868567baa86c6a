"""The files of `bittrue convert`: a float model's, in, and a converted model's, out."""

import inspect
import re
import zlib
from collections.abc import Container, Iterator, Mapping, Sequence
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
from bittrue.importer.convert import source
from bittrue.importer.model_file import factories
from bittrue.importer.source import split_source
from bittrue.layers import setting
from bittrue.targets.max7800x.devices import Device

MODEL, CHECKPOINT = "model.py", "quantized.pth.tar"
_SEAL = b"\n\n# Checksum as written: "
DESCRIPTION, POLICY = "network.yaml", "policy.yaml"
GENERATOR_SAMPLE = "generator_sample.npy"  # where the generator wants the sample in another shape
QAT_CHECKPOINT = "qat.pth.tar"  # with the float weights, to train on from
TFLITE_MODEL = "model.tflite"


def _find_unrecorded(folder: Path) -> dict[str, bool]:
    """The files of a conversion that has no record. Nothing shows whether its weights have been fine-tuned."""
    names = []
    model_file = folder / MODEL
    if model_file.is_file() and model_file.read_bytes().startswith(source.HEADER.encode()):
        names += [MODEL, CHECKPOINT, QAT_CHECKPOINT, DESCRIPTION, POLICY, GENERATOR_SAMPLE, *sample_names(16)]
    tflite_file = folder / TFLITE_MODEL
    if tflite_file.is_file() and b"bittrue.conversion" in tflite_file.read_bytes():
        names.append(TFLITE_MODEL)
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


def sealed(body: bytes) -> bytes:
    return body + _SEAL + f"{zlib.crc32(body):08x}\n".encode()


def _is_ours(path: Path) -> bool:
    """The model files of release 0.1 have no seal."""
    content = path.read_bytes() if path.is_file() else b""
    if path.name == DESCRIPTION or (path.name == MODEL and _SEAL.strip() in content):
        return content == sealed(content.rpartition(_SEAL)[0])
    return bool(content)


def outdated(folder: Path, written: Container[str]) -> list[str]:
    """An earlier conversion's files that do not go with these."""
    return [name for name in (DESCRIPTION, GENERATOR_SAMPLE) if name not in written and _is_ours(folder / name)]


def require_free(folder: Path, sources: Sequence[Path]) -> None:
    """Only an earlier conversion's files may be replaced."""
    ours = [folder / name for name in (MODEL, CHECKPOINT, GENERATOR_SAMPLE, *sample_names(16))]
    present, header = [path for path in ours if path.exists()], source.HEADER.encode()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file. Name a folder to write.")
    if used := [
        path
        for path in (*ours, folder / DESCRIPTION, folder / POLICY)
        if path.resolve() in {other.resolve() for other in sources}
    ]:
        raise InputError(
            f"{used[0]}: is named in this command, and would be overwritten. Choose another folder or name."
        )
    if present and not (ours[0].is_file() and ours[0].read_bytes().startswith(header)):
        raise InputError(
            f"{present[0]}: is no earlier conversion's, and would be overwritten. Write to another folder."
        )
    require_replaceable(folder / MODEL)


def require_replaceable(path: Path) -> None:
    if path.exists() and not _is_ours(path):
        raise InputError(f"{path}: was edited, or is no conversion's, and would be overwritten. Move it away first.")
