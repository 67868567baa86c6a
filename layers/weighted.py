"""The base classes of the chip layers that have weights or pool.

`QuantizationAwareModule` is the class from which the pooling, convolution and linear layers are made. It computes in
three ways: `real` is training on real numbers, `integer` is simulate mode, and `traceable` gives a frozen module for
the ONNX export. `operations` gives the same layer as the graph's operations. `base.py` chooses among the three ways.

Its settings are parameters, because the vendor's checkpoints store them so. A *wide* layer returns its 32-bit
accumulators, and not requantized bytes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bittrue.files import InputError, warn
from bittrue.files.values import LOWEST
from bittrue.graph import ops
from bittrue.layers import parts
from bittrue.layers.arithmetic import kernels, parameters, quantizer, simulate, traceable, training_mode
from bittrue.layers.base import ChipLayer, is_narrow, widened
from bittrue.layers.constraints import Limits, named
from bittrue.layers.elementary import Abs, Empty
from bittrue.layers.setting import using
from bittrue.targets.max7800x import stored_weights

FOLD_FIRST = "Call ai8x.fuse_bn_layers(model) before quantization-aware training, or before loading its checkpoint."
_FOLDED = "the checkpoint's batch normalization is folded in. Call ai8x.fuse_bn_layers(model) before loading it."


def get_activation(activation: str | None = None) -> nn.Module:
    if activation == "Abs":
        Limits(Abs()).output(activation, wide=False)
        return Abs()
    return nn.ReLU(inplace=True) if activation == "ReLU" else Empty()


class _FoldedKey(str):
    """A missing key that prints with an explanation, inside the error of `load_state_dict`.

    A message of our own in torch's list of errors would make it raise even with `strict=False`.
    """

    def __format__(self, _: str) -> str:
        return f"{self!s}: {_FOLDED}"


class WeightedLayer(ChipLayer):
    op: Any  # a kernels.Operation, or None in a layer that only pools
    activate: nn.Module
    input_magnitude = -LOWEST

    def __init__(self) -> None:
        super().__init__()
        self._prepared: simulate.PreparedWeights | None = None

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        return self.compute(x)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prepared": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """In simulate mode, `half()` and `bfloat16()` leave the layer as it is: they cannot hold a stored bias."""

        def keeping_integers(values: Tensor) -> Tensor:
            result = fn(values)
            return values.to(result.device) if self.setting.simulate and is_narrow(result) else result

        return super()._apply(keeping_integers, recurse)

    def _widen(self) -> None:
        """In simulate mode, convert a new layer to float32 if torch's default dtype has made it a 16-bit one."""
        if self.setting.simulate and self.op is not None and is_narrow(self.op.weight):
            self.float()

    @property
    def activation(self) -> Literal["relu", "abs"] | None:
        if isinstance(self.activate, nn.ReLU):
            return "relu"
        return "abs" if isinstance(self.activate, Abs) else None

    @property
    def bits(self) -> int:
        return 8

    def rescale(self) -> ops.Rescale | None:
        raise NotImplementedError

    def weighted_op(self) -> ops.Weighted:
        raise NotImplementedError

    @property
    def needs_float64(self) -> bool:
        return self.op is not None and self.rescale() is None and self.weighted_op().needs_float64

    def holds_integers(self) -> bool:
        return quantizer.looks_quantized(self.op.weight, still_adjusting=not self.setting.simulate)

    def quantize_parameters(self) -> None:
        """Replace the real parameters by the chip's."""
        raise NotImplementedError

    def store(self, values: quantizer.Quantized) -> None:
        """Replace `op` by a copy that has these parameters.

        The old one is not changed, since another layer may share it, or a parametrization may compute its weight.
        """
        plain: Any = object.__new__(parametrize.type_before_parametrizations(self.op))
        vars(plain).update({key: x for key, x in vars(self.op).items() if key not in ("weight", "bias")})
        vars(plain).update(_modules={}, _parameters={})
        plain.weight = nn.Parameter(values.weight)
        plain.register_parameter("bias", None if values.bias is None else nn.Parameter(values.bias))
        self.op = plain

    def _apply_integers(self, x: Tensor, pooling: ops.Pool | None = None) -> Tensor:
        sources = [part for part in (self.op.weight, self.op.bias) if part is not None]
        key = (self.rescale(), self.bits)
        if self._prepared is None or not self._prepared.still_holds(sources, key):
            op = self.weighted_op()
            with torch.inference_mode(False):  # the result outlives this call, and may meet autograd later
                weight = torch.tensor(parameters.torch_weight(op), device=self.op.weight.device)
                self._prepared = simulate.PreparedWeights(op, weight, sources, key, self.input_magnitude)
        return self._prepared(self.op, x, pooling)

    def _traceable_step(self, op: ops.Op, form: traceable.Form) -> nn.Module:
        if isinstance(op, ops.Pool):
            return traceable.Pool(op, form)
        assert isinstance(op, ops.Weighted)
        return traceable.Weighted(op, self.op, parameters.torch_weight(op), form, self.input_magnitude)

    def _freeze(self, form: traceable.Form, gains: tuple[float, float]) -> traceable.Frozen:
        steps = {name: self._traceable_step(op, form) for name, op in self.operations().items()}
        return traceable.Frozen(steps, form, gains, self.exponent).to(next(self.parameters()).device)


def constant(value: Any) -> nn.Parameter:
    values = torch.tensor(value)
    return nn.Parameter(values.float() if is_narrow(values) else values, requires_grad=False)


class QuantizationAwareModule(WeightedLayer):
    """Optional pooling, then an optional convolution or linear map with its scaling and activation."""

    calibrated = False  # a threshold of 0 does not show whether calibration has run

    def __init__(
        self,
        pooling: str | None = None,
        activation: str | None = None,
        wide: bool = False,
        weight_bits: int | None = None,
        bias_bits: int | None = None,
        quantize_activation: bool = False,
        pool: nn.Module | None = None,
        op: nn.Module | None = None,
        bn: nn.Module | None = None,
        shift_quantile: float = 1.0,
        clamp_activation: bool = False,
    ) -> None:
        super().__init__()
        pooling = named(pooling)
        activation = named(activation)
        Limits(self).output(activation, wide)
        self.pooling = pooling
        self.wide = wide
        self.activate = get_activation(activation)
        self.pool = pool
        self.op = op
        self.bn = bn
        # The order of these is the order of a checkpoint's keys.
        self.output_shift = constant([0.0])
        self.activation_threshold = constant(0.0)
        self.final_scale = constant(0.0)
        self.weight_bits = constant([0])
        self.bias_bits = constant([0])
        self.quantize_activation = constant([False])
        self.clamp_activation = constant([False])
        self.adjust_output_shift = constant([False])
        self.shift_quantile = constant([1.0])
        self._widen()
        self.init_module(weight_bits, bias_bits, quantize_activation, clamp_activation, shift_quantile)

    def init_module(
        self,
        weight_bits: int | None,
        bias_bits: int | None,
        quantize_activation: bool,
        clamp_activation: bool,
        shift_quantile: float,
        export: bool = False,
    ) -> None:
        """Set the widths and the training mode. With `export`, set only the weight bits."""
        Limits(self).quantization(weight_bits, bias_bits, quantize_activation)
        if export:
            self.weight_bits.data.fill_(weight_bits or int(self.weight_bits))  # what it computes stays as it is
            return
        self.assign(
            weight_bits=weight_bits or 0,
            bias_bits=bias_bits or 0,
            quantize_activation=bool(quantize_activation),
            clamp_activation=bool(quantize_activation or clamp_activation),
            adjust_output_shift=bool(quantize_activation) and not self.setting.simulate,
            shift_quantile=shift_quantile,
        )

    def __getattr__(self, name: str) -> Any:
        if name in parts.OF_A_LAYER and name not in self._modules:
            with using(self.setting):
                return parts.of_layer(self)[name]
        return super().__getattr__(name)

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return kernels.apply_weights(self.op, x, weight, bias)

    def assign(self, **values: float) -> None:
        """Change flag parameters in place, so that optimizers and wrappers that hold them stay valid."""
        for name, value in values.items():
            self.get_parameter(name).data.fill_(value)
        self.refresh()

    def refresh(self) -> None:
        self._flags = training_mode.Flags(
            int(self.weight_bits),
            int(self.bias_bits),
            bool(self.quantize_activation),
            bool(self.clamp_activation),
            bool(self.adjust_output_shift),
            float(self.shift_quantile),
        )
        super().refresh()

    set_functions = refresh

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Older checkpoints lack some flags, and store others with another shape or type."""
        if prefix + "quantize_activation" in state_dict:
            state_dict.setdefault(prefix + "clamp_activation", state_dict[prefix + "quantize_activation"])
        for name, own in self.named_parameters(recurse=False):
            stored = torch.as_tensor(state_dict.get(prefix + name, own.data))
            state_dict[prefix + name] = stored.reshape(own.shape).to(own.dtype) if stored.numel() == 1 else stored
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        has_norm = any(key.startswith(prefix + "bn.") for key in state_dict)
        if self.bn is not None and prefix + "op.weight" in state_dict and not has_norm:
            warn(_FOLDED)  # for strict=False, which raises nothing
            vars(self)["_lacks_norm"] = True

    def after_loading(self, missing_keys: list[str]) -> None:
        if vars(self).pop("_lacks_norm", False) and missing_keys and _FoldedKey not in map(type, missing_keys):
            missing_keys[-1] = _FoldedKey(missing_keys[-1])
        super().after_loading(missing_keys)

    @property
    def bits(self) -> int:
        return int(self.weight_bits) or 8

    @property
    def exponent(self) -> float:
        return float(self.final_scale)

    @property
    def training_unit(self) -> float:
        return 2.0 ** -(6 + self.bits) if self.wide and self.op is not None else 1 / 128

    def set_exponent(self, exponent: float) -> None:
        self.assign(final_scale=exponent)

    @property
    def is_quantization_aware(self) -> bool:
        return self._flags.quantize

    def holds_integers(self) -> bool:
        adjusting = bool(self.adjust_output_shift) or not (self.setting.simulate or self._flags.quantize)
        return quantizer.looks_quantized(self.op.weight, adjusting)

    def _quantized(self) -> tuple[quantizer.Quantized, float]:
        threshold = float(self.activation_threshold)
        quantile = float(self.shift_quantile)
        return quantizer.quantize_layer(self.op.weight, self.op.bias, self.bits, quantile, threshold)

    def quantize_parameters(self) -> None:
        values, shift = self._quantized()
        self.store(values)
        bits = self.bits
        self.assign(output_shift=shift, weight_bits=bits, bias_bits=bits, adjust_output_shift=0, quantize_activation=1)

    def rescale(self, output_shift: float | None = None) -> ops.Rescale | None:
        shift = self.output_shift.nan_to_num(0, 0, 0) if output_shift is None else output_shift
        return None if self.wide else ops.Rescale.from_shift(int(shift) + 8 - self.bits, self.activation)

    def weighted_op(self) -> ops.Weighted:
        weight = self.op.weight
        stored = self.op.bias
        shift = None
        if not self.setting.simulate:
            values, shift = self._quantized()
            weight = values.weight
            stored = values.bias
        bias = None if stored is None else stored_weights.accumulator_bias(parameters.whole(stored), self.bits)
        return parameters.weighted_op(self.op, weight, bias, self.bits, self.rescale(shift))

    def _pool_op(self) -> ops.Pool:
        return parameters.pool_op(self.pool, self.setting.round_avg)

    def operations(self) -> dict[str, ops.Op]:
        steps: dict[str, ops.Op] = {} if self.pool is None else {"pool": self._pool_op()}
        return steps if self.op is None else {**steps, "op": self.weighted_op()}

    def integer(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        if self.bn is not None:
            warn(f"{type(self).__name__}: simulate mode ignores batch normalization that is not folded. {FOLD_FIRST}")
        x = widened(x)
        pooling = None if self.pool is None else self._pool_op()
        if self.op is not None:
            y = self._apply_integers(x, pooling)
            # A loss takes float32, so in training a wide output has that type whenever it holds the values.
            if self.training and y.dtype is torch.float64 and y.float().double().equal(y):
                return y.float()
            return y
        return (simulate.pool(pooling, x) if pooling else x.clone()).contiguous()

    def traceable(self, form: traceable.Form) -> traceable.Frozen | None:
        if not (self.setting.simulate or (self._flags.quantize and self.bn is None)):
            return None
        if self.bn is not None:
            raise InputError(f"its batch normalization is not folded. {FOLD_FIRST}")
        if self.setting.simulate:
            return self._freeze(replace(form, wide_limit=None), (1, 1))
        return self._freeze(replace(form, wide_limit=self.setting.chip.wide_limit), (128, self.training_unit))

    def real(self, *operands: Tensor) -> Tensor:
        (x,) = operands
        if self.pool is not None:
            x = training_mode.pool(self._pool_op(), x, self._flags)
        if self.op is not None:
            x = self._real_weights(x)
        return x * quantizer.power_of_two(self.final_scale)

    def _real_weights(self, x: Tensor) -> Tensor:
        flags = self._flags
        dtype = x.dtype
        weight, bias, shift = training_mode.fitted_parameters(self.op, self.output_shift.detach(), flags)
        in_float64 = self.bn is None and training_mode.outgrows_float32(self.op, weight, flags)
        if in_float64:
            x = x.double()
            weight = weight.double()
            bias = None if bias is None else bias.double()
        y = training_mode.sums(self.op, x, weight, bias, exactly=flags.quantize and not self.training)
        if self.bn is not None:
            y = self.bn(y)
        if self.wide:
            y = training_mode.wide_output(y, self.setting.chip, flags)
        else:
            shift = quantizer.limit_shift(shift - self.activation_threshold, flags.weight_bits or 8)
            y = training_mode.narrow_output(y * quantizer.power_of_two(shift), self.activate, flags)
        return y.to(dtype) if in_float64 and (self.training or not self.wide) else y
