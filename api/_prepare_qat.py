"""`bittrue.prepare_qat`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from bittrue.files import PathLike
from bittrue.importer import qat_preparation


def prepare_qat(
    model: nn.Module, batches: Iterable[Any], policy: Mapping[str, Any] | PathLike, optimizer: Optimizer | None = None
) -> Optimizer | None:
    """Take a float model of chip layers to the start of quantization-aware training, in place.

    This folds batch normalization, calibrates on `batches` (inputs or `(input, label)` pairs, in -1..1), and applies
    the policy, a dict or a YAML file. It returns the optimizer, ready to go on. On an error nothing is changed.
    """
    return qat_preparation.prepare(model, batches, policy, optimizer)
