"""`FloatRun`: one forward pass of a quantized model, in which every tensor is a float one.

A weight is rounded as in the model, and gets its scales attached. An activation is not rounded: it is handed to a
function, together with its quantizer. That function decides what a trace shows in its place.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bittrue.conversion.from_torch.annotations import attach_scales
from bittrue.conversion.from_torch_ao import kernels
from bittrue.conversion.from_torch_ao.prepared import StandIn, stand_in_call
from bittrue.conversion.from_torch_ao.quantizer import Quantizer
from bittrue.files import UnsupportedError
from bittrue.layers.capture.tracing import map_leaves, tensors_in

_RELUS = ("relu", "relu6")
_LAYERS = ("linear", "conv1d", "conv2d")
_TRANSPOSED_LAYERS = ("conv_transpose1d", "conv_transpose2d")
# On a converted model's quantized tensors, these round their result to their operand's steps,
_KEEP_SCALE = (
    *("avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d", "mean"),
    *("interpolate", "cat", "concat", "leaky_relu", "gelu"),
)
# and these to steps of their own choice.
_CHOOSE_SCALE = ("sigmoid", "tanh", "hardsigmoid")
_DYNAMIC = (
    "the model quantizes its activations dynamically, with a scale for each input, and a device's scales are fixed. "
    "Give the float model that it was made from."
)


@dataclass(frozen=True)
class Activation:
    """What is known of a tensor that depends on the model's inputs."""

    values: Tensor
    is_input: bool = False
    follows_relu: bool = False
    stored_with: Quantizer | None = None  # if the converted model has integers here


OnActivation = Callable[[Activation, Quantizer], Tensor]


def _name_of(function: Any) -> tuple[str, str]:
    """The namespace of an operator in `torch.ops`, or else an empty one, and the function's name."""
    if isinstance(function, torch._ops.OpOverload):
        function = function.overloadpacket
    if isinstance(function, torch._ops.OpOverloadPacket):
        namespace, _, name = function._qualified_op_name.partition("::")
        return namespace, name
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return "", name.strip("_")


def _chosen_quantizer(function: Any, args: Sequence[Any], kwargs: dict[str, Any], operand: Activation) -> Quantizer:
    """Ask torch how a kernel quantizes its result, by calling it on a single value in place of the operand."""
    stored = operand.stored_with
    assert stored is not None
    single = torch.quantize_per_tensor(torch.zeros(1), float(stored.scales), int(stored.zero_points), stored.dtype)
    args, kwargs = map_leaves(lambda leaf: single if leaf is operand.values else leaf, (args, kwargs))
    return Quantizer.of_tensor(function(*args, **kwargs))


class NormsWithChannelsFirst(TorchFunctionMode):
    """For running a converted model as it was given.

    torch's quantized convolutions store the channels last. On that layout, its kernel for instance and group
    normalization gives wrong results for large batches, which would count as the conversion's noise.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _name_of(func) in (("quantized", "instance_norm"), ("quantized", "group_norm")):
            args = (args[0].contiguous(), *args[1:])
        return func(*args, **(kwargs or {}))


class FloatRun(TorchFunctionMode):
    def __init__(self, inputs: Sequence[Tensor], on_activation: OnActivation, note: Callable[[str, str], None]) -> None:
        """`note` is told the name of each quantizer that cannot be used, and why."""
        super().__init__()
        self._on_activation = on_activation
        self._note = note
        # Both are keyed by a tensor's id, and hold the tensor, so that the id is not used again.
        self._activations = {id(x): Activation(x, is_input=True) for x in inputs}
        self._weights: dict[int, tuple[Tensor, Quantizer]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is stand_in_call:
            return self._stand_in(*args)
        namespace, name = _name_of(func)
        operands = [self._activations[id(x)] for x in tensors_in((args, kwargs)) if id(x) in self._activations]
        if not operands:
            return self._on_constants(func, name, args, kwargs)
        if namespace == "quantized":
            return self._kernel(func, name, args, kwargs, operands[0])
        if name.startswith("choose_qparams") or name.endswith("_dynamic"):
            raise UnsupportedError(_DYNAMIC)
        if name in ("dequantize", "dequantize_per_tensor", "dequantize_per_channel"):
            return self._keep(replace(operands[0], values=args[0].clone(), stored_with=None))
        if name == "is_quantized":
            return operands[0].stored_with is not None
        quantizer = _quantizer_of_call(name, args)
        if quantizer is not None:
            return self._quantize(operands[0], quantizer, name, is_stored=name.startswith("quantize"))
        return self._plain_call(func, name, args, kwargs, operands[0])

    def _keep(self, activation: Activation) -> Tensor:
        self._activations[id(activation.values)] = activation
        return activation.values

    def _quantize(self, activation: Activation, quantizer: Quantizer, name: str, is_stored: bool) -> Tensor:
        if quantizer.is_per_channel:
            self._note(name, "its scales are not kept, since an activation has only one on the device")
            values = activation.values.clone()
        else:
            values = self._on_activation(activation, quantizer)
        return self._keep(replace(activation, values=values, stored_with=quantizer if is_stored else None))

    def _stand_in(self, x: Tensor, stand_in: StandIn) -> Tensor:
        quantizer = stand_in.quantizer
        if quantizer is None and not stand_in.is_observer:
            self._note(stand_in.display_name, "its scale is not kept, since it rounds differently from torch's own")
        activation = self._activations.get(id(x))
        if activation is None:
            weight: Tensor = stand_in.original(x).clone()
            if quantizer is not None:
                self._weights[id(weight)] = (weight, quantizer)
            return weight
        if quantizer is None:
            return x
        return self._quantize(activation, quantizer, stand_in.display_name, is_stored=False)

    def _on_constants(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if name == "dequantize" and args[0].is_quantized:
            self._weights[id(result)] = (result, Quantizer.of_tensor(args[0]))
        elif not name.startswith("quantize") and (quantizer := _quantizer_of_call(name, args)):
            self._weights[id(result)] = (result, quantizer)
        return result

    def _kernel(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], operand: Activation) -> Tensor:
        if "dynamic" in name:
            raise UnsupportedError(_DYNAMIC)
        if name not in kernels.FLOAT_FORMS:
            raise UnsupportedError(
                f"the model calls torch's quantized kernel '{name}', which bittrue cannot read. Give the prepared "
                "model or the float one that it was made from."
            )
        if operand.stored_with is None:
            raise UnsupportedError(
                f"the model gives floats to torch's quantized kernel '{name}'. Put a QuantStub ahead of that layer "
                "before you prepare the model, so that it takes real values."
            )
        result = kernels.FLOAT_FORMS[name](*args, **kwargs)
        if result.scale is None:
            quantizer = _chosen_quantizer(function, args, kwargs, operand)
        else:
            quantizer = Quantizer.of_type(result.scale, result.zero_point, operand.stored_with.dtype)
        return self._quantize(Activation(result.values), quantizer, name, is_stored=True)

    def _plain_call(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], operand: Activation) -> Any:
        if name in (*_LAYERS, *_TRANSPOSED_LAYERS):
            self._attach_weight_scales(name, args, kwargs)
        result = function(*args, **kwargs)
        stored = operand.stored_with
        if stored is not None and name in (*_KEEP_SCALE, *_CHOOSE_SCALE):
            quantizer = stored if name in _KEEP_SCALE else _chosen_quantizer(function, args, kwargs, operand)
            return self._quantize(Activation(result), quantizer, name, is_stored=True)
        for values in tensors_in(result):
            self._keep(Activation(values, follows_relu=name in _RELUS, stored_with=stored))
        return result

    def _attach_weight_scales(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        weight = args[1] if len(args) > 1 else kwargs.get("weight")
        if id(weight) not in self._weights:
            return
        weight, quantizer = self._weights[id(weight)]
        if name in _TRANSPOSED_LAYERS:
            groups = args[6] if len(args) > 6 else kwargs.get("groups", 1)
            scales = quantizer.output_channel_scales(weight.shape[1] * groups, output_axis=1)
        else:
            scales = quantizer.output_channel_scales(len(weight), output_axis=0)
        if scales is not None:
            attach_scales(weight, scales)


def _quantizer_of_call(name: str, args: Sequence[Any]) -> Quantizer | None:
    """For a call that quantizes or dequantizes its first argument with the numbers in its others."""
    if name in ("quantize_per_tensor", "quantize_per_channel") and len(args) in (4, 5):  # to a quantized type
        return Quantizer.of_type(args[1], args[2], args[-1], axis=args[3] if len(args) == 5 else 0)
    if name in ("quantize_per_tensor", "dequantize_per_tensor", "fake_quantize_per_tensor_affine") and len(args) > 4:
        return Quantizer.of(*args[1:5])
    if name in ("quantize_per_channel", "dequantize_per_channel", "fake_quantize_per_channel_affine") and len(args) > 5:
        scales, zero_points, axis, low, high = args[1:6]
        return Quantizer.of(scales, zero_points, low, high, axis)
    return None
