"""Graph operations as modules of constants and plain torch calls, which any ONNX exporter can trace."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files.values import HIGHEST, LOWEST
from bittrue.graph import ops
from bittrue.graph.passes import rewrites
from bittrue.layers.arithmetic import kernels


@dataclass(frozen=True)
class Form:
    """What an exported layer keeps of the chip's arithmetic."""

    rounds: bool = True
    saturates: bool = True
    # For a model in training, whose export the vendor's YAML writer reads: it takes every Add, Abs, Relu and bias for a
    # step of the network's, and a Clip at this limit for a wide output.
    wide_limit: float | None = None

    @property
    def is_for_yaml_writer(self) -> bool:
        return self.wide_limit is not None


def _half_up(x: Tensor) -> Tensor:
    """Round half up. It avoids an Add, which the vendor's YAML writer would take for a step of the network."""
    return torch.ceil(torch.floor(x * 2) * 0.5)


class _Step(nn.Module):
    def keep(self, name: str, values: np.ndarray) -> None:
        """Hold a constant without adding a key to the model's state dict."""
        self.register_buffer(name, torch.from_numpy(np.array(values, order="C")), persistent=False)


class Pool(_Step):
    def __init__(self, op: ops.Pool, form: Form) -> None:
        super().__init__()
        self.op = op
        self.form = form

    def forward(self, x: Tensor) -> Tensor:
        if self.op.kind == "max":
            return kernels.max_pool(self.op, x)
        mean = kernels.mean_pool(self.op, x)
        if not self.form.rounds:
            return mean
        if not self.form.is_for_yaml_writer:
            return kernels.round_mean(self.op, mean)
        sign = torch.sign(mean)
        # The factor outweighs float32's error, and moves the mean to no other multiple of 1 / (2 * area).
        magnitude = mean * sign * (1 + 2.0**-18)
        rounded = _half_up(magnitude) if self.op.rounding else torch.floor(magnitude)
        return sign * rounded


class Weighted(_Step):
    weight: Tensor
    bias: Tensor

    def __init__(
        self, op: ops.Weighted, module: kernels.Operation, weight: np.ndarray, form: Form, input_magnitude: int
    ) -> None:
        """`weight` is the operation's, laid out as `module` takes it."""
        super().__init__()
        self.step = op.rescale
        self.form = form
        self.apply_weights = functools.partial(kernels.apply_weights, module)
        self.scale = 2.0**-self.step.dropped_bits if self.step else 1.0
        self.in_float64 = form.rounds and not op.fits_float32(input_magnitude)
        self.parts = 0
        self.has_bias = op.bias is not None or not form.is_for_yaml_writer
        if not form.rounds:
            self.keep("weight", (weight * self.scale).astype(np.float32))
            self.keep("bias", (op.offsets * self.scale).astype(np.float32))
            return
        dtype = np.float64 if self.in_float64 else np.float32
        rounding_half = self.step.half if self.step and not form.is_for_yaml_writer else 0
        self.keep("bias", (op.offsets + rounding_half).astype(dtype))
        if self.in_float64 and isinstance(op, ops.Convolution):
            self._split(op, weight)
        else:
            self.keep("weight", weight.astype(dtype))

    def _split(self, op: ops.Convolution, weight: np.ndarray) -> None:
        """ONNX Runtime has no float64 convolution, so sum runs of channels that float32 holds."""
        channels = np.arange(op.weight.shape[1] * op.groups).reshape(op.groups, -1)
        for index, part in enumerate(rewrites.float32_parts(op)):
            chosen = channels[:, part].ravel()
            self.keep(f"channels{index}", chosen)
            selected = weight[chosen] if isinstance(op, ops.ConvTranspose) else weight[:, part]
            self.keep(f"weight{index}", selected.astype(np.float32))
            self.parts += 1
        self.bias = self.bias.reshape(-1, *[1] * len(op.kernel))

    def _accumulate(self, x: Tensor) -> Tensor:
        if not self.parts:
            bias = self.bias if self.has_bias else None
            return self.apply_weights(x.double() if self.in_float64 else x, self.weight, bias)
        total = self.bias
        for index in range(self.parts):
            chosen = x.index_select(1, self.get_buffer(f"channels{index}"))
            total = total + self.apply_weights(chosen, self.get_buffer(f"weight{index}"), None).double()
        return total

    def forward(self, x: Tensor) -> Tensor:
        with kernels.plain_sums(x):
            y = self._accumulate(x)
        if self.step is None:
            return y.contiguous()
        if self.form.rounds:
            y = y * self.scale
            y = _half_up(y) if self.form.is_for_yaml_writer else torch.floor(y)  # otherwise the bias holds the half
        if self.in_float64:
            y = y.float()  # only values that saturate are too large for it
        if self.form.saturates:
            y = y.clamp(*map(float, self.step.limits))
        if self.step.activation == "relu" and (self.form.is_for_yaml_writer or not self.form.saturates):
            y = y.relu()
        return (y.abs() if self.step.activation == "abs" else y).contiguous()


class Eltwise(_Step):
    table: Tensor

    def __init__(self, op: ops.Elementwise, form: Form) -> None:
        super().__init__()
        self.kind = op.kind
        self.form = form
        if op.kind in ("xor", "or"):
            self.keep("table", rewrites.bitwise_table(op))

    def _look_up(self, a: Tensor, b: Tensor) -> Tensor:
        # ONNX does not say how a cast rounds, so it gets whole numbers.
        row, column = ((operand + 128.5).floor().clamp(0.0, 255.0).long() for operand in (a, b))
        return self.table[row * 256 + column].float()

    def forward(self, *operands: Tensor) -> Tensor:
        if self.kind in ("xor", "or"):
            return functools.reduce(self._look_up, operands)
        total = functools.reduce(torch.add if self.kind == "add" else torch.sub, operands)
        return total.clamp(float(LOWEST), float(HIGHEST)) if self.form.saturates else total


class Frozen(nn.Module):
    """A layer's steps in a row. `gains` take a layer in training from its real values to integers and back."""

    def __init__(self, steps: dict[str, nn.Module], form: Form, gains: tuple[float, float], exponent: float) -> None:
        super().__init__()
        self.form = form
        self.gains = gains
        self.exponent = exponent
        self.is_wide = any(isinstance(step, Weighted) and step.step is None for step in steps.values())
        for name, step in steps.items():
            self.add_module(name, step)

    def forward(self, *operands: Tensor) -> Tensor:
        before, after = self.gains
        if before != 1:
            operands = tuple(operand * before for operand in operands)
        for step in self.children():
            operands = (step.forward(*operands),)  # not a call, so that the nodes are named after the layer
        y = operands[0] if after == 1 else operands[0] * after
        limit = self.form.wide_limit
        return y.clamp(-limit, limit) if limit and self.form.saturates and self.is_wide else y
