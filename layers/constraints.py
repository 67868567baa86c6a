"""The limits that layer constructors enforce."""

from collections.abc import Sequence
from typing import Any

from bittrue.files import ConstraintError, in_words
from bittrue.files.values import MAX_TENSOR_VALUES
from bittrue.layers.setting import for_new_layer
from bittrue.targets.max7800x.devices import WIDTHS

Size = int | tuple[int, ...]


def named(choice: Any) -> Any:
    """None for an option that model code switches off in another way, as with `batchnorm=False`."""
    return None if not choice or choice in ("None", "none") else choice


class Limits:
    """Checks the arguments of one layer against the current device."""

    def __init__(self, layer: object) -> None:
        self._layer = type(layer).__name__
        self._setting = for_new_layer()
        self.chip = self._setting.chip

    def fail(self, argument: str, value: object, limit: str, remedy: str = "") -> ConstraintError:
        return ConstraintError(
            f"{self._layer} has {argument}={value!r}, and the {self.chip.name} supports only {limit}. {remedy}".strip()
        )

    def require(self, holds: bool, argument: str, value: object, limit: str, remedy: str = "") -> None:
        if not holds and self._setting.enforce_limits:
            raise self.fail(argument, value, limit, remedy)

    def one_of(self, argument: str, value: Any, allowed: Sequence[Any], remedy: str = "") -> None:
        """For an argument that no device could take otherwise."""
        if value not in allowed:
            raise self.fail(argument, value, f"{argument} {in_words(allowed)}", remedy)

    def sizes(self, argument: str, value: Any, allowed: Sequence[int], axes: int, remedy: str = "") -> tuple[int, ...]:
        """Check a size that is given once or for each axis, and return it for each axis."""
        each = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
        if len(each) != axes or not all(hasattr(size, "__index__") for size in each):
            raise self.fail(argument, value, "an integer" + (" or a pair of integers" if axes == 2 else ""))
        self.require(all(size in allowed for size in each), argument, value, f"{argument} {in_words(allowed)}", remedy)
        return each

    def square(self, argument: str, value: Any, allowed: Sequence[int], axes: int, remedy: str = "") -> None:
        each = self.sizes(argument, value, allowed, axes, remedy)
        self.require(len(set(each)) == 1, argument, value, f"the same {argument} on both axes")

    def pooling(self, kind: str, size: Size, stride: Size, dilation: Size, axes: int) -> None:
        self.one_of("pooling", kind, ("Max", "Avg", None))
        self.sizes("pool_size", size, self.chip.pool_windows[kind], axes)
        self.square("pool_stride", stride, self.chip.pool_strides[kind], axes)
        most = self.chip.pool_dilation if kind == "Max" else 1
        self.sizes("pool_dilation", dilation, range(1, most + 1), axes, "The MAX78002 can dilate max pooling.")

    def weights(self, count: int) -> None:
        """Holds even where the device's limits are not enforced, so that nothing huge is allocated."""
        if count > MAX_TENSOR_VALUES:
            raise ConstraintError(
                f"{self._layer} would have {count:,} weights, past the limit of {MAX_TENSOR_VALUES:,}. "
                "Use a smaller input, or fewer channels."
            )

    def groups(self, groups: int, in_channels: int, out_channels: int) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise self.fail("groups", groups, f"groups that divide both {in_channels} and {out_channels} channels")
        remedy = "Depthwise layers need the MAX78002: set_device(87, ...), or --device MAX78002."
        self.require(groups == 1 or self.chip.depthwise, "groups", groups, "groups 1", remedy)

    def output(self, activation: str | None, wide: bool) -> None:
        self.one_of("activation", activation, self.chip.activations)
        if wide and activation is not None:
            raise self.fail("activation", activation, "activation None with wide=True", "Drop one of the two.")

    def batchnorm(self, batchnorm: str | None, bias: bool) -> None:
        self.one_of("batchnorm", batchnorm, ("Affine", "NoAffine", None))
        if batchnorm and not bias:
            raise self.fail("bias", bias, "batchnorm that is folded into a bias", "Set bias=True.")

    def quantization(self, weight_bits: int | None, bias_bits: int | None, quantize_activation: bool) -> None:
        if not (weight_bits or bias_bits or quantize_activation):  # float mode
            return
        remedy = "Give weight_bits, bias_bits and quantize_activation=True together, or none of them."
        self.one_of("weight_bits", weight_bits, WIDTHS, remedy)
        self.one_of("bias_bits", bias_bits, WIDTHS, remedy)
        self.one_of("quantize_activation", bool(quantize_activation), (True,), remedy)
