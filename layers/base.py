"""What every chip layer has in common."""

import functools
from typing import Any

from torch import Tensor, nn

from bittrue.graph import ops
from bittrue.layers import setting
from bittrue.layers.arithmetic.traceable import Form, Frozen
from bittrue.layers.constraints import Limits


class ChipLayer(nn.Module):
    """A module that the chip computes: in real numbers while it trains, and in integers in simulate mode."""

    frozen: Frozen | None

    def __init__(self) -> None:
        super().__init__()
        self.setting = setting.for_new_layer()
        self.frozen = None
        self.register_load_state_dict_post_hook(_after_loading)

    def __init_subclass__(cls, *, depthwise: bool = False, batchnorm: str | None = None, **fixed: str) -> None:
        """A fused class states only the arguments that it settles: `class FusedX(X, activation="ReLU")`."""
        super().__init_subclass__()
        if not (fixed or depthwise or batchnorm):
            return
        inherited = cls.__init__

        @functools.wraps(inherited)
        def __init__(self: ChipLayer, *args: Any, **kwargs: Any) -> None:
            settled = {**fixed, "groups": args[0] if args else kwargs.get("in_channels")} if depthwise else fixed
            for argument, value in settled.items():
                Limits(self).one_of(argument, kwargs.setdefault(argument, value), (value,), "Use its base class.")
            if batchnorm:
                kwargs.setdefault("batchnorm", batchnorm)
            inherited(self, *args, **kwargs)

        cls.__init__ = __init__  # type: ignore[method-assign]

    def forward(self, *operands: Tensor) -> Tensor:
        return self.compute(*operands)

    def compute(self, *operands: Tensor) -> Tensor:
        """The layer's result, final scale included. Capture and the engines intercept this method."""
        if self.frozen is not None:
            y = self.frozen.forward(*operands)
            return y * 2.0**self.frozen.exponent if self.frozen.exponent else y
        if not self.setting.simulate:
            return self.real(*operands)
        y = self.integer(*operands)
        exponent = self.exponent
        return y * 2.0**exponent if exponent else y

    def real(self, *operands: Tensor) -> Tensor:
        """Float mode and quantization-aware training."""
        raise NotImplementedError

    def integer(self, *operands: Tensor) -> Tensor:
        """Simulate mode, without the final scale."""
        raise NotImplementedError

    def operations(self) -> dict[str, ops.Op]:
        """What the chip does for this layer, in order, by the name of each step."""
        raise NotImplementedError

    def traceable(self, form: Form) -> Frozen | None:
        """This layer without autograd functions or Python branches on values; None if it has none anyway."""
        raise NotImplementedError

    @property
    def exponent(self) -> float:
        """The final scale's power of two."""
        return 0.0

    @property
    def training_unit(self) -> float:
        """What one of the chip's steps is worth in this layer's output while it trains."""
        return 1 / 128

    @property
    def needs_float64(self) -> bool:
        """Whether simulate mode returns float64, because float32 might not hold the result."""
        return False

    def set_exponent(self, exponent: float) -> None:
        raise NotImplementedError

    def after_loading(self, missing_keys: list[str]) -> None:
        self.refresh()

    def refresh(self) -> None:
        """Take up changes to the layer's flags and parameters."""
        if self.frozen is not None:
            self.frozen = self.traceable(self.frozen.form)


def _after_loading(layer: ChipLayer, incompatible_keys: Any) -> None:
    layer.after_loading(incompatible_keys.missing_keys)


def is_narrow(values: Tensor) -> bool:
    """Whether it has a float type below float32, such as bfloat16, which rounds the chip's larger integers."""
    return values.is_floating_point() and values.element_size() < 4


def widened(x: Tensor) -> Tensor:
    return x.float() if is_narrow(x) or not x.is_floating_point() else x


def chip_layers(model: nn.Module) -> dict[str, ChipLayer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, ChipLayer)}


def label(name: str) -> str:
    """What a module is called in results and messages. A model that is a single layer has no name of its own."""
    return name or "layer"
