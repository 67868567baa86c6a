"""Moving a whole model from one mode to another, in place."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from bittrue.files import place, suggest, warn
from bittrue.layers import setting
from bittrue.layers.arithmetic import quantizer
from bittrue.layers.arithmetic.traceable import Form
from bittrue.layers.base import ChipLayer, chip_layers, label
from bittrue.layers.elementary import Rounding
from bittrue.layers.eltwise import Eltwise
from bittrue.layers.weighted import QuantizationAwareModule


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any wrappers for data parallelism or compilation."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif isinstance(inner := model._modules.get("_orig_mod"), nn.Module):
            model = inner
        else:
            return model


def update_model(m: nn.Module) -> None:
    """Give every layer the current device and mode, and take up any change to its flags."""
    now = setting.current()
    aware = []
    for module in m.modules():
        if now is not None and isinstance(module, ChipLayer | Rounding):
            module.setting = setting.for_new_layer()
        if isinstance(module, ChipLayer):
            module.refresh()
        if isinstance(module, QuantizationAwareModule) and module.op is not None:
            aware.append(module.is_quantization_aware)
    if any(aware):  # checkpoints have no key that says so
        _saturate_eltwise(m)


def _saturate_eltwise(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Eltwise):
            module.set_clamp(True)


def _is_ready_for_qat(layer: QuantizationAwareModule) -> bool:
    """Whether its outputs were fitted to the chip's range: by calibration, or by training with saturation."""
    signs = (layer.activation_threshold, layer.final_scale, layer.clamp_activation, layer.quantize_activation)
    return layer.calibrated or layer.setting.simulate or any(map(bool, signs))


def initiate_qat(m: nn.Module, qat_policy: Mapping[str, Any], export: bool = False) -> None:
    """Start quantization-aware training with the policy's weight bits and shift quantile."""
    overrides = qat_policy.get("overrides") or {}
    layers = chip_layers(unwrap(m))
    for name in overrides:
        if name not in layers:
            warn(f"the policy's override '{name}' matches no layer, and is ignored. {suggest(name, layers)}")
    weighted = [x for x in layers.values() if isinstance(x, QuantizationAwareModule) and x.op is not None]
    if weighted and not export and not any(map(_is_ready_for_qat, weighted)):
        warn(
            "initiate_qat: the model was never calibrated, so every activation past ±1 will saturate from now on, "
            "which can cost most of the accuracy. Call ai8x.pre_qat(model, train_loader, args, qat_policy) first, "
            "or bittrue.prepare_qat in place of both."
        )
    for name, layer in layers.items():
        if isinstance(layer, QuantizationAwareModule):
            own = {"shift_quantile": 1.0, **qat_policy, **(overrides.get(name) or {})}
            with place(label(name)):
                layer.init_module(
                    own.get("weight_bits"), own.get("weight_bits"), True, True, own["shift_quantile"], export
                )
    _saturate_eltwise(m)


def fold_layer(layer: QuantizationAwareModule) -> None:
    bn: Any = layer.bn
    op = layer.op
    groups = op.groups if isinstance(op, nn.ConvTranspose2d) else None
    weight, bias = quantizer.fold_batchnorm(op.weight.data, op.bias.data, bn.state_dict(), bn.eps, groups)
    op.weight.data = weight
    op.bias.data = bias
    layer.bn = None
    layer.refresh()


def fuse_bn_layers(m: nn.Module) -> None:
    """Fold each layer's batch normalization into its weights and bias."""
    for layer in m.modules():
        if isinstance(layer, QuantizationAwareModule) and layer.bn is not None and layer.op is not None:
            fold_layer(layer)


def onnx_export_prep(m: nn.Module, simplify: bool = False, remove_clamp: bool = False) -> None:
    """Swap the autograd functions for traceable variants, so that `torch.onnx.export` computes what `m` does.

    `simplify` leaves out the rounding, and with it `remove_clamp` leaves out the saturation too.
    """
    form = Form(rounds=not simplify, saturates=not (simplify and remove_clamp))
    frozen = {}
    for name, layer in chip_layers(m).items():
        with place(label(name)):
            frozen[layer] = layer.traceable(form)
    for layer, variant in frozen.items():
        layer.frozen = variant
    for module in m.modules():
        if isinstance(module, Rounding):
            module.traceable = True
            module.simplified = simplify
