"""The tensors inside any float torch model, which are seen by watching its calls of torch functions.

A tensor's *number* counts the inputs, and then the float results of the calls in their order.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bittrue.files import InputError, brief
from bittrue.files.values import Arrays
from bittrue.layers.capture.tracing import tensors_in

_WITH_WEIGHTS = ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d", "linear", "matmul", "__matmul__")


class FloatRun(TorchFunctionMode):
    """One pass of the model. It keeps the `wanted` tensors, or all, and may put other values in place of one."""

    def __init__(
        self,
        model: nn.Module,
        inputs: Sequence[Tensor],
        wanted: Container[int] | None = None,
        replaced: tuple[int, Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.weights: dict[int, Tensor] = {}  # of convolutions and matrix products, by the number of their result
        self._wanted = wanted
        self._replaced = replaced
        self._count = 0
        try:
            with torch.no_grad():
                operands = [self._seen(x.clone()) for x in inputs]
                with self:
                    results = model(*operands)
        except Exception as error:
            raise InputError(
                f"the float model raised {type(error).__name__} on inputs of shape {tuple(inputs[0].shape)}: "
                f"{brief(error)}. Give the model that was quantized, and its data."
            ) from error
        self.outputs: Arrays = [y.numpy() for y in tensors_in(results)]

    def _seen(self, x: Tensor) -> Tensor:
        if self._replaced is not None and self._replaced[0] == self._count:
            x.copy_(self._replaced[1])
        if self._wanted is None or self._count in self._wanted:
            self.tensors[self._count] = x.clone()  # a later call may write to it
        self._count += 1
        return x

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._wanted is None and getattr(func, "__name__", "") in _WITH_WEIGHTS and len(args) > 1:
            self.weights[self._count] = args[1]
        for x in tensors_in(result):
            if x.is_floating_point():
                self._seen(x)
        return result
