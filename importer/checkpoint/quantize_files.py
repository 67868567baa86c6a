"""What `quantize` reads and writes: the trained checkpoint in any form, the quantized one, and its policy."""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from bittrue.files import PathLike, atomic_file, muted, write_file
from bittrue.files.outputs import Kind, Overwrite
from bittrue.importer import weight_budget
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.post_training import quantized
from bittrue.importer.checkpoint.quantizing import Options, Quantization, is_result_of_quantize
from bittrue.importer.checkpoint.reader import Checkpoint, as_checkpoint, read_checkpoint
from bittrue.importer.modules import require_module
from bittrue.layers import modes

Trained = PathLike | Mapping[str, Any] | nn.Module  # a checkpoint's file, its content, or the module itself


def policy_beside(output: PathLike) -> Path:
    name = re.sub(r"(\.pth\.tar|\.pth|\.pt|\.tar|\.ckpt)$", "", Path(output).name)
    return Path(output).parent / f"{name}.policy.yaml"


def _is_quantized_checkpoint(path: Path) -> bool:
    with muted():
        return is_result_of_quantize(read_checkpoint(path))


_QUANTIZED = Kind("an earlier result of bittrue quantize", _is_quantized_checkpoint)


def require_free(output: PathLike, policy: Path | None, overwrite: Overwrite) -> None:
    """Refuse, before any work, unless both files may be written."""
    overwrite.protecting(policy).require_file(output, _QUANTIZED)
    if policy is not None:
        overwrite.require_file(policy, weight_budget.POLICY_FILE)


def save(result: Quantization, output: PathLike, policy: Path | None) -> None:
    """The checkpoint takes its place last, so that it stays as it was if the policy cannot be written."""
    with atomic_file(output) as stream:
        stream.write(unpickle.to_bytes(result.checkpoint))
        if policy is not None and result.policy is not None:
            write_file(policy, weight_budget.policy_text(result.policy))


def _checkpoint_of(trained: Trained) -> Checkpoint:
    if isinstance(trained, nn.Module):
        state = copy.deepcopy(modes.unwrap(trained).state_dict())  # or training on would change the result
        trained = {"state_dict": state}
    if isinstance(trained, Mapping):
        return as_checkpoint(trained, Path("the checkpoint"))
    return read_checkpoint(trained)


def quantize_and_save(
    trained: Trained,
    output: PathLike | None,
    options: Options,
    model: nn.Module | None,
    batches: Iterable[Any] | None,
    force: bool,
) -> Quantization:
    """Without `output`, nothing is written. A module that is given as `trained` is its own model."""
    if not isinstance(trained, str | os.PathLike | Mapping):
        require_module(trained, "quantize")
    if model is not None:
        require_module(model, "quantize")
    policy = None
    if output is not None:
        if options.max_weight_bytes is not None:
            policy = policy_beside(output)
        inputs = (Path(trained),) if isinstance(trained, str | os.PathLike) else ()
        require_free(output, policy, Overwrite(force, inputs))
    if isinstance(trained, nn.Module):
        model = trained
    result = quantized(_checkpoint_of(trained), options, None if model is None else modes.unwrap(model), batches)
    if output is not None:
        save(result, output, policy)
    return result
