"""What a file's name promises, so that an output is not written under the name of another format."""

from pathlib import Path

from bittrue.files.errors import warn

_KINDS = {
    "a network description": (".yaml", ".yml"),
    "a checkpoint": (".pt", ".pth", ".tar", ".ckpt"),
    "an ONNX model": (".onnx",),
    "a TFLite model": (".tflite",),
    "another tool's model": (".h5", ".keras", ".safetensors", ".ort", ".pte", ".mlmodel"),
    "a single NumPy array": (".npy",),
    "NumPy arrays": (".npz",),
    "source code": (".py", ".c", ".cc", ".cpp", ".h", ".hpp"),
    "a text file": (".txt", ".csv", ".json", ".xml", ".html", ".md"),
}
_BY_SUFFIX = {suffix: kind for kind, suffixes in _KINDS.items() for suffix in suffixes}


def foreign_kind(path: Path, proper: str) -> str | None:
    """What the name stands for, if that is another format than the suffix `proper` does."""
    kind = _BY_SUFFIX.get(path.suffix.lower())
    return None if kind == _BY_SUFFIX[Path("x" + proper).suffix] else kind


def warn_if_foreign(path: Path, what: str, proper: str) -> None:
    if kind := foreign_kind(path, proper):
        warn(f"{path}: is the name of {kind}, and it gets {what}. Name it {path.stem}{proper}.")
