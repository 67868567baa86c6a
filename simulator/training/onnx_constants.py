"""Which of a quantized ONNX file's constants are weights and biases, and where the importer puts their values."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import onnx

from bittrue.files.values import Array
from bittrue.graph import ops
from bittrue.importer.onnx.quantized import constants, qoperators
from bittrue.importer.onnx.quantized.call import attributes_of
from bittrue.importer.onnx.quantized.file_constants import FileConstants
from bittrue.importer.onnx.quantized.reading import QuantizedFile
from bittrue.importer.onnx.quantized.tensors import Constant, Reals
from bittrue.layers.trainable.stored import Rounded, Stored, Use, bias_for, is_a_plain_sum, numbered
from bittrue.targets.onnx_runtime.arithmetic import takes_bias

_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_INTEGER_LIMITS = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "uint4": (0, 15)}
_REDUCED_RANGE = 64  # quantizers keep int8 weights within this on request, so that AVX2's pairs of products fit int16


class Operand(NamedTuple):
    node: int  # its index in the file
    position: int


class Place(NamedTuple):
    """An operand that is to be given a trained constant in one of these forms."""

    operand: Operand
    form: Literal["integers", "reals", "scales"]


@dataclass
class _Reading:
    """One layer's use of quantized weights."""

    layer: str
    op: ops.Weighted
    input_scale: float
    integers: Operand  # the scale and the zero point follow it
    scale_axis: int
    positions: Array  # of the stored values, in the operation's layout
    bias: Operand | None
    bias_places: list[Place] = field(default_factory=list)  # empty for a bias that cannot be trained


def _outputs_first(node: onnx.NodeProto, array: Array) -> Array:
    kind = qoperators.FLOAT_KINDS.get(node.op_type, node.op_type)
    attributes = attributes_of(node)
    if kind == "ConvTranspose":
        return np.flip(ops.swap_channels(array, attributes.get("group", 1)), tuple(range(2, array.ndim)))
    return array if kind == "Conv" or attributes.get("transB") else array.T


class ConstantFinder:
    def __init__(self, read: QuantizedFile) -> None:
        self._read = read
        self._nodes = list(read.file.graph.node)
        self._producers = {name: index for index, node in enumerate(self._nodes) for name in node.output}
        self._file_constants = FileConstants(read.file)
        self.places: dict[Stored, list[Place]] = {}
        self.uses: list[Use] = []
        self._find()

    def name_of(self, operand: Operand) -> str:
        names = self._nodes[operand.node].input
        return names[operand.position] if operand.position < len(names) else ""

    def values_of(self, operand: Operand) -> Array:
        tensor = self._read.tensors[self.name_of(operand)]
        assert isinstance(tensor, Constant)
        return tensor.values

    def _producer(self, operand: Operand) -> tuple[int, str]:
        """The index and the kind of the node that gives the operand. An initializer has no kind."""
        index = self._producers.get(self.name_of(operand), -1)
        return index, self._nodes[index].op_type if index >= 0 else ""

    def origin(self, operand: Operand) -> Operand:
        """The operand at the start of any nodes that only copy it. torch casts tensors to the type that they have."""
        index, kind = self._producer(operand)
        earlier = Operand(index, 0)
        is_copy = kind in ("Identity", "Cast") and self.values_of(earlier).dtype == self.values_of(operand).dtype
        return self.origin(earlier) if is_copy else operand

    def _dequantized(self, operand: Operand) -> tuple[int, Array] | None:
        """The DequantizeLinear behind any moves of a constant, and where those take each of its values from."""
        index, kind = self._producer(operand)
        if kind == "DequantizeLinear":
            return index, numbered(self.values_of(operand).shape)
        earlier = self._dequantized(Operand(index, 0)) if kind in (*constants.MOVES, "Identity") else None
        if earlier is None:
            return None
        node = self._nodes[index]
        call = self._file_constants.call(node)
        others = [call.constant(position) for position in range(1, len(call.operands))]
        results = constants.run_node(call, [earlier[1], *others])
        return earlier[0], results[list(node.output).index(self.name_of(operand))]

    def _added_bias(self, indices: tuple[int, ...], product: str) -> Operand | None:
        """The constant that an Add after a MatMul has."""
        for index in indices:
            names = list(self._nodes[index].input)
            if self._nodes[index].op_type == "Add" and product in names:
                return Operand(index, 1 - names.index(product))
        return None

    def _reading(self, layer: str, op: ops.Weighted, index: int) -> _Reading | None:
        node = self._nodes[index]
        assert op.weight_scales is not None
        if node.op_type in qoperators.LAYOUTS:
            integers = Operand(index, 3)
            axis = qoperators.weight_axis(node.op_type, attributes_of(node))
            positions = numbered(self.values_of(integers).shape)
            bias_position = qoperators.LAYOUTS[node.op_type].bias
            bias = None if bias_position is None else Operand(index, bias_position)
            input_scale = float(self.values_of(Operand(index, 1)).item())
        else:
            found = self._dequantized(Operand(index, 1))
            if found is None:
                return None
            integers, positions = Operand(found[0], 0), found[1]
            axis = attributes_of(self._nodes[found[0]]).get("axis", 1)
            bias = Operand(index, 2)
            if node.op_type == "MatMul":
                bias = self._added_bias(self._read.layers[layer].nodes, node.output[0])
            input_scale = self._input_scale(node)
        bias = None if op.bias is None else bias
        return _Reading(layer, op, input_scale, integers, axis, _outputs_first(node, positions), bias)

    def _input_scale(self, node: onnx.NodeProto) -> float:
        x = self._read.tensors[node.input[0]]
        if isinstance(x, Constant):
            assert x.stored is not None
            return float(x.stored.scales.flat[0])
        assert isinstance(x, Reals) and x.quantization is not None
        return float(x.quantization.scale)

    def _readings(self) -> Iterator[_Reading]:
        for layer in self._read.model.graph.layers:
            weighted = [node.op for node in layer.body if isinstance(node.op, ops.Weighted)]
            indices = self._read.layers[layer.name].nodes
            kinds = {i: qoperators.FLOAT_KINDS.get(self._nodes[i].op_type, self._nodes[i].op_type) for i in indices}
            products = [index for index, kind in kinds.items() if kind in _WITH_WEIGHTS]
            if len(weighted) == len(products) == 1 and not is_a_plain_sum(weighted[0].weight, len(weighted[0].weight)):
                reading = self._reading(layer.name, weighted[0], products[0])
                if reading is not None:
                    yield reading

    def _quantized_places(self, integers: Operand) -> list[Place]:
        """A file from quantization-aware training stores floats, and has a QuantizeLinear ahead of the integers."""
        scales = Place(Operand(integers.node, integers.position + 1), "scales")
        index, kind = self._producer(self.origin(integers))
        if kind == "QuantizeLinear":
            own_scales = Operand(index, 1)
            has_same_parameters = all(
                np.array_equal(
                    self._optional(Operand(index, offset)),
                    self._optional(Operand(integers.node, integers.position + offset)),
                )
                for offset in (1, 2)
            )
            if has_same_parameters:
                return [Place(Operand(index, 0), "reals"), Place(own_scales, "scales"), scales]
        return [Place(integers, "integers"), scales]

    def _optional(self, operand: Operand) -> Array:
        """A scale or a zero point, as a list. One that is left out is zero."""
        return self.values_of(operand).astype(np.float64).ravel() if self.name_of(operand) else np.zeros(1)

    def _bias_places(self, reading: _Reading) -> list[Place]:
        """Empty for a bias that has no value of its own for each output, or that has fewer than 32 bits."""
        bias, outputs = reading.bias, len(reading.op.weight)
        if bias is None or self.values_of(bias).size != outputs:
            return []
        if self._nodes[bias.node].op_type in qoperators.LAYOUTS:
            return [Place(bias, "integers")]
        found = self._dequantized(bias)
        if found is None:
            return [Place(bias, "reals")]
        integers = Operand(found[0], 0)
        scales, zero_points = (self._optional(Operand(found[0], position)) for position in (1, 2))
        assert reading.op.weight_scales is not None
        is_in_order = self.values_of(integers).size == outputs and (found[1].ravel() == np.arange(outputs)).all()
        if self.values_of(integers).dtype != np.int32 or zero_points.any() or not is_in_order:
            return []
        if len(scales) < self._optional(self._scale_operand(reading)).size:
            return []
        is_as_stored = takes_bias(scales, np.float32(reading.input_scale) * reading.op.weight_scales)
        return self._quantized_places(integers) if is_as_stored else []

    @staticmethod
    def _scale_operand(reading: _Reading) -> Operand:
        return Operand(reading.integers.node, reading.integers.position + 1)

    def _identity(self, places: list[Place]) -> Hashable:
        """Operands that come from one stored tensor, and mean the same by it, are one parameter."""
        node, position = places[0].operand
        parameters = [self._optional(Operand(node, position + offset)).tobytes() for offset in (1, 2)]
        return self.name_of(self.origin(places[0].operand)), *parameters

    def _stored_weights(self, reading: _Reading, can_grow: bool) -> Stored:
        stored = self.values_of(reading.integers)
        scale_operand = self._scale_operand(reading)
        scales = self.values_of(scale_operand)
        shape = [1] * stored.ndim
        if scales.size > 1:
            shape[reading.scale_axis] = scales.size
        zero_points = self._optional(scale_operand._replace(position=scale_operand.position + 1)).astype(np.int64)
        zero_points = zero_points.reshape(shape if zero_points.size > 1 else ())
        integers = stored.astype(np.int64)
        lowest, highest = _INTEGER_LIMITS[stored.dtype.name]
        if stored.dtype == np.int8:  # a file that keeps clear of what some CPUs get wrong, such as -128, stays so
            highest = _REDUCED_RANGE if np.abs(integers).max() <= _REDUCED_RANGE else highest
            lowest = min(-highest, int(integers.min()))
        original = Rounded(integers - zero_points, scales.reshape(shape))
        return Stored(reading.layer, "weight", original, lowest - zero_points, highest - zero_points, can_grow)

    def _add_bias(self, reading: _Reading, weights: Stored, known: dict[Hashable, Stored]) -> None:
        assert reading.op.bias is not None
        key = (weights, reading.input_scale, self.name_of(self.origin(reading.bias_places[0].operand)))
        if key not in known:
            scales = weights.original.scales
            scale_of_each = np.broadcast_to(numbered(scales.shape), weights.original.integers.shape).ravel()
            indices = scale_of_each[reading.positions.reshape(len(reading.positions), -1)[:, 0]]
            known[key] = bias_for(weights, reading.layer, "bias", reading.op.bias, 32, reading.input_scale, indices)
        self.places.setdefault(known[key], []).extend(reading.bias_places)
        self.uses.append(Use(reading.layer, ops.Weighted, 0, "bias", (known[key],), numbered(reading.op.bias.shape)))

    def _find(self) -> None:
        readings = list(self._readings())
        by_weights: dict[Hashable, list[_Reading]] = defaultdict(list)
        partners: dict[Operand, set[Hashable]] = defaultdict(set)  # the weights that go with each place of a bias
        for reading in readings:
            key = self._identity(self._quantized_places(reading.integers))
            by_weights[key].append(reading)
            reading.bias_places = self._bias_places(reading)
            for place in reading.bias_places:
                partners[place.operand].add((key, reading.input_scale))
        for reading in readings:
            if any(len(partners[place.operand]) > 1 for place in reading.bias_places):
                reading.bias_places = []

        known: dict[Hashable, Stored] = {}
        for group in by_weights.values():
            # A bias that stays as it is could not follow a new scale.
            can_grow = all(reading.op.bias is None or reading.bias_places for reading in group)
            weights = self._stored_weights(group[0], can_grow)
            self.places[weights] = [place for reading in group for place in self._quantized_places(reading.integers)]
            for reading in group:
                self.uses.append(Use(reading.layer, ops.Weighted, 0, "weight", (weights,), reading.positions))
                if reading.bias_places:
                    self._add_bias(reading, weights, known)
