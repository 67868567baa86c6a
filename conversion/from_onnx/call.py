"""A node's operands and attributes. An operand that depends on the inputs is a tensor, and any other an array."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bittrue.conversion.from_torch.annotations import attach_scales
from bittrue.files import UnsupportedError
from bittrue.files.values import Array

NO_LIMIT = 1e38  # exporters write float32's largest value for a limit that is left out


@dataclass(frozen=True)
class Call:
    operands: Sequence[Any]  # None for one that is left out
    attributes: dict[str, Any]
    opset: int
    results: int  # how many the node has
    fixed_batch: int | None  # that the file was exported with
    weight_steps: Array | None = None  # the scale of each value of its second operand, if the file quantizes that

    @property
    def x(self) -> Tensor:
        return self.tensor(0)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.tensor(index) for index in range(len(self.operands))]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def tensor(self, index: int) -> Any:
        value = self.operands[index] if index < len(self.operands) else None
        return torch.from_numpy(np.array(value, np.float32)) if isinstance(value, np.ndarray) else value

    def mask(self, index: int) -> Any:
        """Like `tensor`, but a boolean constant stays boolean."""
        value = self.operands[index] if index < len(self.operands) else None
        if isinstance(value, np.ndarray) and value.dtype == bool:
            return torch.from_numpy(value.copy())
        return self.tensor(index)

    def tensor_or_number(self, index: int) -> Any:
        """A lone constant is a number, as it is in a model's own code."""
        value = self.operands[index]
        is_lone = isinstance(value, np.ndarray) and value.size == 1 and value.ndim < 2
        return value.item() if is_lone else self.tensor(index)

    def numbers(self, index: int, attribute: str = "", default: Any = None) -> Any:
        """An operand as a list. Older opsets have many as an attribute."""
        value = self.operands[index] if index < len(self.operands) else None
        if isinstance(value, Tensor):
            raise UnsupportedError(f"its operand {index} depends on the input. Export the model with a constant there.")
        return self.get(attribute, default) if value is None or not value.size else value.ravel().tolist()

    def weight(self, outputs_axis: int) -> Any:
        """With the steps of its output channels, if the file has it quantized that way."""
        tensor = self.tensor(1)
        if self.weight_steps is not None:
            rows = np.moveaxis(self.weight_steps, outputs_axis, 0).reshape(self.weight_steps.shape[outputs_axis], -1)
            if (rows == rows[:, :1]).all():
                attach_scales(tensor, torch.tensor(rows[:, 0]))
        return tensor


def picked(x: Tensor, axis: int, indices: Any) -> Tensor:
    return x.index_select(axis, torch.from_numpy(np.array(indices, np.int64)))
