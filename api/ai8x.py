"""The ai8x interface: the layers and functions that model files and training scripts use."""

import importlib
import sys
from types import ModuleType

from bittrue.layers import fused as _fused
from bittrue.layers import setting as _setting
from bittrue.layers.arithmetic.quantizer import quantile
from bittrue.layers.conv import Conv1d, Conv2d
from bittrue.layers.elementary import Abs, AvgPoolFloor, Clamp, Empty, Floor, FloorQat, Quantize, Round, RoundQat
from bittrue.layers.eltwise import Add, BitwiseOr, BitwiseXor, Eltwise, Sub
from bittrue.layers.fused import *  # noqa: F403
from bittrue.layers.linear import FusedLinearAbs, FusedLinearReLU, FusedSoftwareLinearReLU, Linear, SoftwareLinear
from bittrue.layers.modes import fuse_bn_layers, initiate_qat, onnx_export_prep, update_model
from bittrue.layers.parts import (
    ID3,
    AvgPoolFloorFunction,
    FloorFunction,
    FloorONNX,
    FloorQatONNX,
    One,
    OutputScale,
    OutputScaleONNX,
    OutputShiftLimit,
    OutputShiftONNX,
    OutputShiftPassthrough,
    QuantizationFunction,
    QuantizeONNX,
    RoundFunction,
    RoundQatONNX,
    Scaler,
    ScalerONNX,
    WeightScale,
    WeightScaleONNX,
    quantize_clamp,
    quantize_clamp_parameters,
    quantize_clamp_pool,
)
from bittrue.layers.setting import DevAI84, DevAI85, DevAI87, Device, set_device
from bittrue.layers.training.calibration import (
    apply_scales,
    init_hist,
    init_threshold,
    pre_qat,
    release_hist,
    stat_collect,
    update_optimizer,
)
from bittrue.layers.training.thresholds import (
    calc_q_error,
    calc_threshold,
    histogram,
    init_threshold_module,
    register_hist_hooks,
    release_hist_hooks,
)
from bittrue.layers.transforms import bayer_filter, fold, normalize, unfold_batch
from bittrue.layers.weighted import QuantizationAwareModule, get_activation

__all__ = [
    "ID3", "Abs", "Add", "AvgPoolFloor", "AvgPoolFloorFunction", "BitwiseOr", "BitwiseXor", "Clamp", "Conv1d", "Conv2d",
    "DevAI84", "DevAI85", "DevAI87", "Device", "Eltwise", "Empty", "Floor", "FloorFunction", "FloorONNX", "FloorQat",
    "FloorQatONNX", "FusedLinearAbs", "FusedLinearReLU", "FusedSoftwareLinearReLU", "Linear", "One", "OutputScale",
    "OutputScaleONNX", "OutputShiftLimit", "OutputShiftONNX", "OutputShiftPassthrough", "QuantizationAwareModule",
    "QuantizationFunction", "Quantize", "QuantizeONNX", "Round", "RoundFunction", "RoundQat", "RoundQatONNX", "Scaler",
    "ScalerONNX", "SoftwareLinear", "Sub", "WeightScale", "WeightScaleONNX", "apply_scales", "bayer_filter",
    "calc_q_error", "calc_threshold", "fold", "fuse_bn_layers", "get_activation", "histogram", "init_hist",
    "init_threshold", "init_threshold_module", "initiate_qat", "install", "normalize", "onnx_export_prep", "pre_qat",
    "quantile", "quantize_clamp", "quantize_clamp_parameters", "quantize_clamp_pool", "register_hist_hooks",
    "release_hist", "release_hist_hooks", "set_device", "stat_collect", "unfold_batch", "update_model",
    "update_optimizer",
]  # fmt: skip
__all__ += [name for name, kind in vars(_fused).items() if getattr(kind, "__module__", "") == _fused.__name__]

dev: _setting.Setting | None  # what `set_device` chose; None before it is called


class _Module(ModuleType):
    dev = property(lambda _: _setting.current(), lambda _, setting: _setting.make_current(setting))

    def __reduce__(self) -> tuple[object, ...]:  # a model file's globals are pickled with its classes
        return importlib.import_module, (__name__,)


sys.modules[__name__].__class__ = _Module


def install() -> None:
    """Make `import ai8x` and `import ai8x_blocks` find bittrue's, in this process."""
    for name in ("ai8x", "ai8x_blocks"):
        sys.modules[name] = importlib.import_module(f"bittrue.{name}")
