"""Element-wise layers."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bittrue.graph import ops
from bittrue.layers import parts
from bittrue.layers.arithmetic import simulate, traceable
from bittrue.layers.arithmetic.training_mode import TOP
from bittrue.layers.base import ChipLayer, widened
from bittrue.layers.constraints import Limits
from bittrue.layers.setting import using
from bittrue.layers.weighted import constant

Kind = Literal["add", "sub", "xor", "or"]


def _bitwise(kind: Kind, *operands: Tensor) -> Tensor:
    """On the chip's bytes, of values as training has them."""
    integers = simulate.combine(ops.Elementwise.saturating(kind), tuple(widened(operand) * 128 for operand in operands))
    return integers.to(operands[0].dtype) / 128


def _xor(a: Tensor, b: Tensor) -> Tensor:
    return _bitwise("xor", a, b)


def _or(a: Tensor, b: Tensor) -> Tensor:
    return _bitwise("or", a, b)


_FUNCTIONS: dict[Kind, Callable[..., Tensor]] = {"add": torch.add, "sub": torch.sub, "xor": _xor, "or": _or}
_KINDS: dict[Callable[..., Tensor], Kind] = {torch.bitwise_xor: "xor", torch.bitwise_or: "or"}
_KINDS |= {function: kind for kind, function in _FUNCTIONS.items()}


class Eltwise(ChipLayer):
    """Combines 2 to 16 operands from left to right, and saturates once, at the end."""

    kind: Kind

    def __init__(self, f: Callable[..., Tensor], clamp_activation: bool = False) -> None:
        super().__init__()
        if f not in _KINDS:
            raise Limits(self).fail("f", f, "torch.add, torch.sub, torch.bitwise_xor and torch.bitwise_or")
        self.kind = _KINDS[f]
        self.activation_threshold = constant(0.0)
        self.clamps = bool(clamp_activation)
        self._exponent = 0.0

    def set_clamp(self, clamp_activation: bool) -> None:
        """Whether the result saturates while training. In simulate mode it always does."""
        self.clamps = bool(clamp_activation)
        self.refresh()

    @property
    def f(self) -> Callable[..., Tensor]:
        return _FUNCTIONS[self.kind]

    @property
    def clamp(self) -> nn.Module:
        with using(self.setting):
            return parts.quantize_clamp(False, clamp_activation=self.clamps)[1]

    @property
    def exponent(self) -> float:
        return self._exponent

    def set_exponent(self, exponent: float) -> None:
        self._exponent = exponent
        self.refresh()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """The ai8x interface has no key for either of these, so one is kept in the metadata and one is rare."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["clamps"] = self.clamps
        if self._exponent:  # only a calibrated network that ends in this layer has one
            destination[prefix + "final_scale"] = torch.tensor(self._exponent)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        self.clamps = local_metadata.get("clamps", self.clamps)
        if prefix + "activation_threshold" in state_dict:
            self._exponent = float(state_dict.pop(prefix + "final_scale", 0.0))
        state_dict.setdefault(prefix + "activation_threshold", self.activation_threshold.data)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)

    def operations(self) -> dict[str, ops.Op]:
        return {"op": ops.Elementwise.saturating(self.kind)}

    def integer(self, *operands: Tensor) -> Tensor:
        return simulate.combine(ops.Elementwise.saturating(self.kind), tuple(map(widened, operands))).contiguous()

    def real(self, *operands: Tensor) -> Tensor:
        y = functools.reduce(self.f, operands)
        if self.clamps:
            y = y.clamp(-1.0, TOP)
        return y * 2.0**self._exponent if self._exponent else y

    def traceable(self, form: traceable.Form) -> traceable.Frozen | None:
        simulating = self.setting.simulate
        if not simulating and self.kind in ("add", "sub") and form.saturates:
            return None
        own = traceable.Form(form.rounds, form.saturates and (simulating or self.clamps))
        step = traceable.Eltwise(ops.Elementwise.saturating(self.kind), own)
        frozen = traceable.Frozen({"op": step}, form, (1, 1) if simulating else (128, 1 / 128), self._exponent)
        return frozen.to(self.activation_threshold.device)


class Add(Eltwise):
    kind = "add"

    def __init__(self) -> None:
        super().__init__(torch.add)


class Sub(Eltwise):
    kind = "sub"
    sub = staticmethod(torch.sub)

    def __init__(self) -> None:
        super().__init__(torch.sub)


class BitwiseXor(Eltwise):
    kind = "xor"
    bitwise_xor = staticmethod(_xor)

    def __init__(self) -> None:
        super().__init__(torch.bitwise_xor)


class BitwiseOr(Eltwise):
    kind = "or"
    bitwise_or = staticmethod(_or)

    def __init__(self) -> None:
        super().__init__(torch.bitwise_or)
