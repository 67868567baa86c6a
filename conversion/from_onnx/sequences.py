"""ONNX's recurrent layers, attention and normalizations as torch calls."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.from_onnx.call import Call
from bittrue.files import UnsupportedError
from bittrue.precision.torch_versions import rms_norm

# For each of torch's gates, its place among ONNX's
_GATE_ORDERS = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
_LAYERS: dict[tuple[str, ...], Callable[..., Any]] = {  # by kind and activations
    ("LSTM", "Sigmoid", "Tanh", "Tanh"): torch.lstm,
    ("GRU", "Sigmoid", "Tanh"): torch.gru,
    ("RNN", "Tanh"): torch.rnn_tanh,
    ("RNN", "Relu"): torch.rnn_relu,
}
_LENGTHS, _FIRST_STATE, _PEEPHOLES = 4, 5, 7  # places among a recurrent layer's operands


def _constant(call: Call, index: int) -> Tensor | None:
    if index < len(call.operands) and isinstance(call.operands[index], Tensor):
        raise UnsupportedError(f"its operand {index} depends on the input. Export the model with a constant there.")
    return call.tensor(index)


def _torch_layer(call: Call, kind: str, directions: int) -> Callable[..., Any]:
    """The function that computes the node, which must be a layer that torch has."""
    usual = next(key[1:] for key in _LAYERS if key[0] == kind)
    names = [name.decode() if isinstance(name, bytes) else name for name in call.get("activations", usual * directions)]
    own = names[: len(usual)]
    if (kind, *own) not in _LAYERS or names[: len(usual) * directions] != own * directions:
        raise UnsupportedError(f"has the activations {', '.join(names)}. Use {', '.join(usual)}, and train again.")
    peepholes = _constant(call, _PEEPHOLES)
    if call.get("clip") is not None or call.get("input_forget") or (peepholes is not None and peepholes.any()):
        raise UnsupportedError("has peepholes, coupled gates or clipping. Use a plain layer, and train again.")
    if call.get("layout"):
        raise UnsupportedError("has layout=1, which ONNX Runtime does not run. Transpose its input, and use layout=0.")
    lengths = _constant(call, _LENGTHS)
    if lengths is not None and (lengths != len(call.x)).any():
        raise UnsupportedError("has sequences of several lengths, and a converted model has one. Leave those out.")
    return _LAYERS[kind, *own]


def _gru_with_reset_first(x: Tensor, hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """One direction of the GRU that resets its state ahead of the linear layer. torch has none, so it is a loop."""
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    size = hidden.shape[-1]
    gate_weight, candidate_weight = hidden_weight.split(2 * size)
    outputs = []
    for from_input in functional.linear(x, input_weight, input_bias + hidden_bias):
        gates = (from_input[:, : 2 * size] + functional.linear(hidden, gate_weight)).sigmoid()
        reset_gate, update_gate = gates.chunk(2, 1)
        candidate = (from_input[:, 2 * size :] + functional.linear(reset_gate * hidden, candidate_weight)).tanh()
        hidden = candidate + update_gate * (hidden - candidate)
        outputs.append(hidden)
    return torch.stack(outputs)


def _recurrent(call: Call, kind: str) -> list[Tensor]:
    direction = call.get("direction", "forward")
    directions = 2 if direction == "bidirectional" else 1
    layer = _torch_layer(call, kind, directions)
    x = call.x.flip(0) if direction == "reverse" else call.x
    input_weights, hidden_weights, biases = (_constant(call, index) for index in (1, 2, 3))
    assert input_weights is not None and hidden_weights is not None
    _, rows, size = hidden_weights.shape
    biases = torch.zeros(directions, 2 * rows) if biases is None else biases
    order = torch.arange(rows).reshape(-1, size)[list(_GATE_ORDERS[kind])].flatten()
    weights = [
        [part[order] for part in (input_weights[index], hidden_weights[index], *biases[index].chunk(2))]
        for index in range(directions)
    ]
    given = [call.tensor(_FIRST_STATE + index) for index in range(2 if kind == "LSTM" else 1)]
    state = [torch.zeros(directions, x.shape[1], size) if part is None else part for part in given]
    # torch's kernels do not check these, and would write past their memory.
    expected = [(directions, rows, x.shape[2]), (directions, 2 * rows), *[(directions, x.shape[1], size)] * len(state)]
    if [part.shape for part in (input_weights, biases, *state)] != expected or len(hidden_weights) != directions:
        raise UnsupportedError("its weights or its first state do not suit its input. Export the model again.")

    if kind == "GRU" and not call.get("linear_before_reset"):
        outputs = [_gru_with_reset_first(x, state[0][0], weights[0])]
        last = [outputs[0][-1]]
        if directions == 2:
            outputs.append(_gru_with_reset_first(x.flip(0), state[0][1], weights[1]).flip(0))
            last.append(outputs[1][0])
        joined, last_state = torch.cat(outputs, 2), [torch.stack(last)]
    else:
        parameters = [weight for of_direction in weights for weight in of_direction]
        first_state = state if kind == "LSTM" else state[0]
        joined, *last_state = layer(x, first_state, parameters, True, 1, 0.0, False, directions == 2, False)
    joined = joined.flip(0) if direction == "reverse" else joined
    return [joined.unflatten(2, (directions, size)).transpose(1, 2), *last_state]


def _scaled(call: Call, normalized: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """With the node's factor and offset, which get this shape."""
    factor, offset = (x if x is None or shape is None else x.reshape(shape) for x in map(call.tensor, (1, 2)))
    return normalized * factor if offset is None else normalized * factor + offset


def _last_axes_norm(call: Call, function: Callable[..., Tensor]) -> Tensor:
    return _scaled(call, function(call.x, call.x.shape[call.get("axis", -1) :], eps=call.get("epsilon", 1e-5)))


def _group_norm(call: Call, groups: int) -> Tensor:
    """Before opset 21, GroupNormalization has a factor for each group."""
    x = call.x
    normalized = functional.group_norm(x, groups, eps=call.get("epsilon", 1e-5))
    count = call.tensor(1).numel()
    by_factor = normalized if count == x.shape[1] else normalized.reshape(len(x), count, -1)
    return _scaled(call, by_factor, (-1, *[1] * (by_factor.ndim - 2))).reshape(x.shape)


def _attention(call: Call) -> Tensor:
    if any(operand is not None for operand in call.operands[4:]) or call.get("softcap"):
        raise UnsupportedError("has a cache, lengths of keys or a cap on its scores. Export it without those.")
    query, key, value = map(call.tensor, range(3))
    has_head_axis = query.ndim == 4
    if not has_head_axis:
        query = query.unflatten(2, (call.get("q_num_heads"), -1)).transpose(1, 2)
        key, value = (x.unflatten(2, (call.get("kv_num_heads"), -1)).transpose(1, 2) for x in (key, value))
    mask = call.mask(3)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
    if call.get("is_causal"):
        causal = torch.full((query.shape[2], key.shape[2]), -math.inf).triu(1)
        mask = causal if mask is None else mask + causal
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    result = functional.scaled_dot_product_attention(query, key, value, mask, scale=call.get("scale"))
    return result if has_head_axis else result.transpose(1, 2).flatten(2)


def look_up(call: Call) -> Tensor:
    """A Gather from a constant. Negative indices are not taken."""
    axis = call.get("axis", 0) % call.x.ndim
    if axis or call.x.ndim != 2:
        raise UnsupportedError("looks up values that are not whole rows of a matrix. Use nn.Embedding.")
    return functional.embedding(call.tensor(1).long(), call.x)


OPERATORS: dict[str, Callable[[Call], Any]] = {
    **{kind: functools.partial(_recurrent, kind=kind) for kind in _GATE_ORDERS},
    "Attention": _attention,
    "Einsum": lambda call: torch.einsum(call.get("equation"), *call.tensors),
    "GroupNormalization": lambda call: _group_norm(call, call.get("num_groups")),
    "InstanceNormalization": lambda call: _group_norm(call, call.x.shape[1]),
    # Exporters guard against a row that a mask hides whole. A model in which that happens is refused.
    "IsNaN": lambda call: np.zeros(call.x.shape, bool),
    "LayerNormalization": lambda call: _last_axes_norm(call, functional.layer_norm),
    "RMSNormalization": lambda call: _last_axes_norm(call, rms_norm),
}
