"""A quantized ONNX file whose weights are being trained."""

import copy
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from bittrue.files import InputError, onnx_tensors
from bittrue.files.onnx_reading import read_onnx
from bittrue.files.values import Array
from bittrue.graph.model import Model
from bittrue.importer.onnx.quantized.reading import read_quantized
from bittrue.layers.trainable.stored import Rounded, Stored, WeightFile
from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile
from bittrue.simulator.loading.exports_and_onnx import quantized_onnx_model
from bittrue.simulator.training.new_hazards import warn_of_new_hazards
from bittrue.simulator.training.onnx_constants import ConstantFinder, Operand, Place


def _new_values(place: Place, old: Array, constant: Stored, new: Rounded) -> Array:
    """In the type and the shape of the operand's `old` values."""
    before = constant.original
    if place.form == "scales":
        scales, scales_before = (x.ravel()[: old.size].reshape(old.shape) for x in (new.scales, before.scales))
        return np.where(scales == scales_before, old, scales)
    if place.form == "integers":  # the difference leaves any zero point as it is
        change = (new.integers - before.integers).reshape(old.shape)
        return np.asarray(old.astype(np.int64) + change).astype(old.dtype)
    is_unchanged = (new.integers == before.integers) & (new.scales == before.scales)
    reals = (new.integers * new.scales.astype(np.float64)).astype(old.dtype)
    return np.where(is_unchanged.reshape(old.shape), old, reals.reshape(old.shape))


def _final_readers(graph: onnx.GraphProto, name: str, readers: Mapping[str, list[Operand]]) -> list[Operand]:
    """The operands that get a tensor, either at once or through copies. An output of the file counts as one."""
    found = []
    for operand in readers.get(name, ()):
        is_copy = operand.node >= 0 and graph.node[operand.node].op_type in ("Identity", "Cast")
        found += _final_readers(graph, graph.node[operand.node].output[0], readers) if is_copy else [operand]
    return found


def _stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            tensors[node.output[0]] = node.attribute[0].t
    return tensors


class _Writer:
    """Gives operands new values. No node is added or removed, so that the layers keep their names."""

    def __init__(self, file: onnx.ModelProto) -> None:
        self.file = copy.deepcopy(file)
        self._graph = self.file.graph
        self._stored = _stored_tensors(self._graph)
        self._readers: dict[str, list[Operand]] = defaultdict(list)
        for index, node in enumerate(self._graph.node):
            for position, name in enumerate(node.input):
                self._readers[name].append(Operand(index, position))
        for port in self._graph.output:
            self._readers[port.name].append(Operand(-1, -1))
        self._names = {*self._readers, *self._stored, *(name for node in self._graph.node for name in node.output)}

    def _add_initializer(self, name: str, values: Array) -> str:
        while name in self._names:
            name += "_trained"
        self._names.add(name)
        tensor = onnx_tensors.from_array(values, name)
        self._graph.initializer.append(tensor)
        if self.file.ir_version < 4:  # such a file must list its initializers as inputs
            self._graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, values.shape))
        return name

    def write(self, origin: str, wanted: Mapping[Operand, Array]) -> None:
        """These operands all come from `origin`. It is overwritten, unless one of its readers is to keep it."""
        groups: dict[bytes, list[Operand]] = defaultdict(list)
        for operand, values in wanted.items():
            groups[values.tobytes()].append(operand)
        is_free = origin in self._stored and wanted.keys() >= set(_final_readers(self._graph, origin, self._readers))
        for number, operands in enumerate(groups.values()):
            values = wanted[operands[0]]
            if is_free and number == 0:
                self._stored[origin].CopyFrom(onnx_tensors.from_array(values, self._stored[origin].name))
                continue
            name = self._add_initializer(origin, values)
            for operand in operands:
                self._graph.node[operand.node].input[operand.position] = name


class OnnxWeights(WeightFile):
    def __init__(self, model: Model) -> None:
        assert isinstance(model.file, QuantizedOnnxFile)
        self.original = model
        self._runner = model.file
        self.source = Path(model.file.name).absolute()
        read = read_quantized(model.file.model, model.file.name, [model.input_shapes])
        finder = ConstantFinder(read)
        self.batch_size = read.batch_size
        self.constants = list(finder.places)
        self.uses = finder.uses
        self._ordered_file = read.file
        self._places = finder.places
        operands = {place.operand for places in finder.places.values() for place in places}
        self._old_values = {operand: finder.values_of(operand) for operand in operands}
        self._origins = {operand: finder.name_of(finder.origin(operand)) for operand in operands}

    def _file(self, changed: Mapping[Stored, Rounded]) -> onnx.ModelProto:
        by_origin: dict[str, dict[Operand, Array]] = defaultdict(dict)
        for constant, new in changed.items():
            for place in self._places[constant]:
                old = self._old_values[place.operand]
                values = _new_values(place, old, constant, new)
                if values.tobytes() != old.tobytes():
                    by_origin[self._origins[place.operand]][place.operand] = values
        writer = _Writer(self._ordered_file)
        for origin, wanted in by_origin.items():
            writer.write(origin, wanted)
        return writer.file

    def model_to_train(self, changed: Mapping[Stored, Rounded]) -> Model:
        return read_quantized(self._file(changed), self._runner.name, [self.original.input_shapes]).model

    def model(self, changed: Mapping[Stored, Rounded]) -> Model:
        name = f"{self._runner.name} as trained"
        return quantized_onnx_model(self._file(changed), name, [self.original.input_shapes])

    def content_for(self, path: Path, changed: Mapping[Stored, Rounded]) -> bytes:
        if path.suffix.lower() != ".onnx":
            raise InputError(f"{path}: the model is saved as the quantized ONNX file that it is. Name a .onnx file.")
        if not changed:
            return bytes(self._runner.model.SerializeToString())
        model = self.model(changed)
        warn_of_new_hazards(self.original, model)
        assert isinstance(model.file, QuantizedOnnxFile)
        return bytes(model.file.model.SerializeToString())

    def _untrained_part(self, file: onnx.ModelProto) -> tuple[object, ...]:
        """The file's nodes, and the values of those constants of the source that training leaves as they are."""
        nodes = sorted((node.op_type, *node.output) for node in file.graph.node)
        stored = _stored_tensors(file.graph)
        untrained = sorted(_stored_tensors(self._ordered_file.graph).keys() - self._origins.values())
        return nodes, [onnx_tensors.to_array(stored[name]).tobytes() for name in untrained]

    def is_alike(self, path: Path) -> bool:
        return self._untrained_part(read_onnx(path)) == self._untrained_part(self._ordered_file)
