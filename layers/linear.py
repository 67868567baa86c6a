"""Linear layers, on the chip and in software."""

from typing import Any

from torch import Tensor, nn

from bittrue.graph import ops
from bittrue.layers.arithmetic import parameters, quantizer, traceable
from bittrue.layers.arithmetic.training_mode import TOP
from bittrue.layers.constraints import Limits
from bittrue.layers.weighted import QuantizationAwareModule, WeightedLayer, get_activation


class Linear(QuantizationAwareModule):
    """A linear map and an activation. It has a bias only if `bias is True`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pooling: None = None,
        bias: bool | None = None,
        activation: str | None = None,
        wide: bool = False,
        batchnorm: None = None,
        weight_bits: int | None = None,
        bias_bits: int | None = None,
        quantize_activation: bool = False,
    ) -> None:
        limits = Limits(self)
        limits.require(limits.chip.linear, "op", "Linear", "linear layers in software", "Use SoftwareLinear.")
        if capacity := limits.chip.capacity:
            limits.sizes("in_features", in_features, range(1, capacity.flatten_values + 1), 1, "Pool first.")
            limits.sizes("out_features", out_features, range(1, capacity.linear_features + 1), 1)
        limits.one_of("pooling", pooling, (None,), "Pool in a layer of its own.")
        limits.one_of("batchnorm", batchnorm, (None,))
        limits.weights(in_features * out_features)
        op = nn.Linear(in_features, out_features, bias=bias is True)
        super().__init__(None, activation, wide, weight_bits, bias_bits, quantize_activation, op=op)


class FusedLinearReLU(Linear, activation="ReLU"):
    """Linear, ReLU."""


class FusedLinearAbs(Linear, activation="Abs"):
    """Linear, Abs."""


class FusedSoftwareLinearReLU(WeightedLayer):
    """A linear map that the AI84's processor computes: no shift, the bias as stored, and 16-bit results."""

    input_magnitude = 2**15

    def __init__(self, in_features: int, out_features: int, bias: bool | None = None, relu: bool = True) -> None:
        super().__init__()
        Limits(self).weights(in_features * out_features)
        self.op = nn.Linear(in_features, out_features, bias=bias is True)
        self.activate = get_activation("ReLU" if relu else None)
        self._widen()

    def rescale(self) -> ops.Rescale:
        return ops.Rescale.from_shift(0, self.activation, self.setting.FC_ACTIVATION_BITS)

    def quantize_parameters(self) -> None:
        self.store(quantizer.quantize_values(self.op.weight, self.op.bias, 8, 1.0))

    def weighted_op(self) -> ops.Weighted:
        bias = None if self.op.bias is None else parameters.whole(self.op.bias)
        return parameters.weighted_op(self.op, self.op.weight, bias, 8, self.rescale())

    def operations(self) -> dict[str, ops.Op]:
        return {"op": self.weighted_op()}

    def integer(self, *operands: Tensor) -> Tensor:
        return self._apply_integers(operands[0])

    def real(self, *operands: Tensor) -> Tensor:
        return self.activate(self.op(*operands)).clamp(-1.0, TOP)

    def traceable(self, form: traceable.Form) -> traceable.Frozen | None:
        return self._freeze(form, (1, 1)) if self.setting.simulate else None


class SoftwareLinear(FusedSoftwareLinearReLU):
    """The same without the ReLU."""

    def __init__(self, in_features: int, out_features: int, **kwargs: Any) -> None:
        kwargs["relu"] = False
        super().__init__(in_features, out_features, **kwargs)
