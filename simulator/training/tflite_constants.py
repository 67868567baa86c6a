"""Which of a TFLite file's constants are weights and biases, and where the importer puts their values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.graph.graph import Graph, Layer
from bittrue.importer.tflite import float_tail, naming
from bittrue.layers.trainable.stored import Rounded, Stored, Use, bias_for, is_a_plain_sum, numbered

_GATES = ("input", "forget", "cell", "output")
_BIAS_BITS = {"int16": 16, "int32": 32, "int64": 48}  # the kernels multiply no more than 48
_TABLE_POSITIONS = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1}  # the other operand has the indices
_WEIGHT_LIMITS = {"int4": (-8, 7), "int8": (-127, 127), "int16": (-32767, 32767)}


class _Weights(NamedTuple):
    """An operand that holds weights."""

    role: str
    tensor: Tensor
    input_scale: float | None  # of what they multiply. None for embeddings, which have the scale of their result
    bias: Tensor | None = None
    channel_axis: int = 0  # along which it may have a scale for each output


class _Field(NamedTuple):
    """Where the layer's body has some operands, as for a `Use`."""

    kind: type[ops.Op]
    ordinal: int
    name: str
    tensors: list[Tensor]
    positions: Array


_Layout = tuple[list[_Weights], list[_Field]]


def _one_layer(operator: Operator, arrange: Callable[[Array], Array], first: int = 0, channel_axis: int = 0) -> _Layout:
    """`first` is 1 for a transposed convolution, whose input comes after its weights and before its bias."""
    x, weights = operator.operand(2 * first), operator.operand(1)
    bias = operator.inputs[2 + first] if len(operator.inputs) > 2 + first else None
    fields = [_Field(ops.Weighted, 0, "weight", [weights], arrange(numbered(weights.shape)))]
    if bias is not None:
        fields.append(_Field(ops.Weighted, 0, "bias", [bias], numbered(bias.shape).ravel()))
    return [_Weights("weight", weights, x.scale, bias, channel_axis)], fields


def _batch_matmul(operator: Operator, layer: Layer) -> _Layout:
    if not any(isinstance(node.op, ops.Weighted) for node in layer.body):
        return [], []
    matrix_shape = operator.operand(1).shape[-2:]
    order = (0, 1) if operator.options.get("adjY") else (1, 0)
    return _one_layer(operator, lambda positions: positions.reshape(matrix_shape).transpose(order))


def _embeddings(operator: Operator, _: Layer) -> _Layout:
    table = operator.operand(_TABLE_POSITIONS[operator.kind])
    return [_Weights("weight", table, None)], [_Field(ops.Table, 0, "values", [table], numbered(table.shape).ravel())]


def _lstm(operator: Operator, _: Layer) -> _Layout:
    x, hidden = operator.operand(0), operator.operand(18)
    of_input, of_hidden, biases = ([operator.operand(first + gate) for gate in range(4)] for first in (1, 5, 12))
    operands = [_Weights(f"{gate}_weight", w, x.scale, bias) for gate, w, bias in zip(_GATES, of_input, biases)]
    operands += [_Weights(f"recurrent_{gate}_weight", w, hidden.scale) for gate, w in zip(_GATES, of_hidden)]
    fields = []
    for ordinal, name, tensors in ((0, "weight", of_input), (0, "bias", biases), (1, "weight", of_hidden)):
        units, *features = tensors[0].shape
        fields.append(_Field(ops.Weighted, ordinal, name, tensors, numbered((4 * units, *features))))
    return operands, fields


def _svdf(operator: Operator, _: Layer) -> _Layout:
    x, features, by_age, bias, state = (operator.operand(position) for position in range(5))
    (units,) = bias.shape
    order = numbered((units, operator.options["rank"])).T.ravel()
    operands = [_Weights("feature_weight", features, x.scale), _Weights("time_weight", by_age, state.scale, bias)]
    return operands, [
        _Field(ops.Weighted, 0, "weight", [features], numbered(features.shape)[order]),
        _Field(ops.Constant, -2, "values", [by_age], numbered(by_age.shape)[order].T.reshape(1, -1, units)),
        _Field(ops.Constant, -1, "values", [bias], np.tile(np.arange(units), (x.shape[0], 1, 1))),
    ]


_LAYOUTS: dict[str, Callable[[Operator, Layer], _Layout]] = {
    "CONV_2D": lambda op, _: _one_layer(op, lambda at: at.transpose(0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": lambda op, _: _one_layer(op, lambda at: at.transpose(3, 0, 1, 2), channel_axis=3),
    "TRANSPOSE_CONV": lambda op, _: _one_layer(op, lambda at: at.transpose(0, 3, 1, 2)[..., ::-1, ::-1], first=1),
    "FULLY_CONNECTED": lambda op, _: _one_layer(op, lambda at: at),
    "BATCH_MATMUL": _batch_matmul,
    **dict.fromkeys(_TABLE_POSITIONS, _embeddings),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "SVDF": _svdf,
}


def _tokens(network: Network) -> set[Tensor | None]:
    """The inputs, and the int32 tensors that are computed from them with no activation in between."""
    tokens: set[Tensor | None] = set(network.inputs)
    for operator in network.operators:
        if not tokens.isdisjoint(operator.inputs):
            tokens.update(tensor for tensor in operator.outputs if tensor.dtype == "int32")
    return tokens


def _layouts(network: Network, graph: Graph) -> Iterator[tuple[str, _Layout]]:
    """For the layers whose weights can be trained. No other operator may read those, or it would change with them."""
    layers = {layer.name: layer for layer in graph.layers}
    exact_part = float_tail.without_tail(network)
    tokens = _tokens(exact_part)
    found = {}
    for index, operator in zip(naming.operator_indices(exact_part), exact_part.operators):
        if operator.kind in _TABLE_POSITIONS and tokens.isdisjoint(operator.inputs):
            continue  # a table that activations look up is a function, such as GELU
        if operator.kind in _LAYOUTS:
            (name,) = naming.layer_names(index, operator)
            found[name] = _LAYOUTS[operator.kind](operator, layers[name])

    def tensors_of(layout: _Layout) -> list[Tensor]:
        return [tensor for field in layout[1] for tensor in field.tensors]

    def is_learned(layout: _Layout) -> bool:
        is_stored = all(tensor.data is not None for tensor in tensors_of(layout))
        return is_stored and not all(is_a_plain_sum(x.tensor.values, x.tensor.shape[x.channel_axis]) for x in layout[0])

    found = {name: layout for name, layout in found.items() if is_learned(layout)}
    readings = Counter(tensor for operator in network.operators for tensor in operator.inputs)
    while True:
        known = Counter(tensor for layout in found.values() for tensor in tensors_of(layout))
        left_out = [name for name, layout in found.items() if any(readings[x] > known[x] for x in tensors_of(layout))]
        if not left_out:
            return iter(found.items())
        for name in left_out:
            del found[name]


def _identity(tensor: Tensor) -> Hashable:
    """Tensors that have one buffer and mean the same by it are one parameter, as in an unrolled recurrent layer."""
    assert tensor.data is not None
    return tensor.data.ctypes.data, tensor.shape, tensor.dtype, tensor.scales.tobytes(), tensor.zero_points.tobytes()


def _stored_weights(layer: str, readings: list[_Weights], can_grow: bool) -> Stored:
    role, tensor, _, _, channel_axis = readings[0]
    input_scales = [reading.input_scale for reading in readings]
    integers = tensor.values.astype(np.int64) - tensor.zero_point
    lowest, highest = _WEIGHT_LIMITS[tensor.dtype]
    low = min(lowest, int(tensor.values.min())) - tensor.zero_point
    # Equal scales stay equal, since older builds take the first for all channels of a linear layer.
    is_per_channel = np.ptp(tensor.scales) > 0 and len(tensor.scales) == tensor.shape[channel_axis]
    scales = tensor.scales if is_per_channel else tensor.scales[:1]
    scale_shape = [len(scales) if axis == channel_axis else 1 for axis in range(integers.ndim)]
    has_one_meaning = len({reading.channel_axis for reading in readings}) == 1 or not is_per_channel
    can_grow = can_grow and has_one_meaning and None not in input_scales
    original = Rounded(integers, scales.astype(np.float32).reshape(scale_shape))
    factors = tuple(dict.fromkeys(scale for scale in input_scales if scale is not None))
    return Stored(layer, role, original, low, highest - tensor.zero_point, can_grow, factors)


def trained_constants(network: Network, graph: Graph) -> tuple[dict[Tensor, Stored], list[Use]]:
    """Several tensors may have one `Stored`. `graph` is what the importer has made of the network."""
    layouts = dict(_layouts(network, graph))
    operands = [(layer, weights) for layer, (all_weights, _) in layouts.items() for weights in all_weights]
    readings: dict[Hashable, list[_Weights]] = defaultdict(list)
    partners: dict[Tensor | None, set[Hashable]] = defaultdict(set)  # the weights that each bias goes with
    for _, weights in operands:
        readings[_identity(weights.tensor)].append(weights)
        partners[weights.bias].add(_identity(weights.tensor))
    # A bias that several layers share could not follow the scale of just one of them.
    pinned = {key for bias, keys in partners.items() if bias is not None and len(keys) > 1 for key in keys}

    by_identity: dict[Hashable, Stored] = {}
    constants: dict[Tensor, Stored] = {}
    for layer, (role, tensor, input_scale, bias, _) in operands:
        key = _identity(tensor)
        if key not in by_identity:
            by_identity[key] = _stored_weights(layer, readings[key], can_grow=key not in pinned)
        stored = constants[tensor] = by_identity[key]
        if bias is None or input_scale is None or bias in constants:
            continue
        bias_key = (key, input_scale, _identity(bias))
        if bias_key not in by_identity:
            scale_indices = numbered(bias.shape) % stored.original.scales.size
            bias_role = role.replace("weight", "bias")
            bits = _BIAS_BITS[bias.dtype]
            by_identity[bias_key] = bias_for(stored, layer, bias_role, bias.values, bits, input_scale, scale_indices)
        constants[bias] = by_identity[bias_key]

    uses = [
        Use(
            layer,
            field.kind,
            field.ordinal,
            field.name,
            tuple(map(constants.__getitem__, field.tensors)),
            field.positions,
        )
        for layer, (_, fields) in layouts.items()
        for field in fields
    ]
    return constants, uses
