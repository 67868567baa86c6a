"""A TFLite file whose weights are being trained."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bittrue.files import BittrueError, InputError, PathLike, c_arrays
from bittrue.files.tflite import patching
from bittrue.files.tflite.model import Network, Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.graph.model import Model
from bittrue.importer.source import split_source, tflite_content
from bittrue.importer.tflite import float_tail
from bittrue.importer.tflite.reading import to_graph
from bittrue.layers.trainable.stored import Rounded, Stored, WeightFile
from bittrue.simulator.analysis.python_batches import require_no_real_data
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.loading.integer_files import standard_model
from bittrue.simulator.training.new_hazards import warn_of_new_hazards
from bittrue.simulator.training.tflite_constants import trained_constants
from bittrue.targets.tflite_micro.target import MicroBuild


def _with_values(tensor: Tensor, constant: Stored, new: Rounded) -> Tensor:
    integers = new.integers + tensor.values - constant.original.integers  # with any zero point added again
    if tensor.dtype == "int4":
        data = Tensor.int4_constant(tensor.name, integers).data
    else:
        data = Tensor.constant(tensor.name, integers.astype(tensor.dtype)).data
    assert data is not None and tensor.data is not None
    data = np.concatenate([data, tensor.data[len(data) :]])  # a buffer may be longer than its values
    scales, scales_before = (np.resize(x.scales, len(tensor.scales)) for x in (new, constant.original))
    return replace(tensor, data=data, scales=np.where(scales == scales_before, tensor.scales, scales))


def _holds(name: PathLike, content: bytes) -> bool:
    """A model may have been loaded long ago, or in another folder."""
    try:
        return tflite_content(name) == content
    except BittrueError:
        return False


class TFLiteWeights(WeightFile):
    def __init__(self, model: Model, name: PathLike | None) -> None:
        """`name` is the path by which the model was opened, or None if it has never been a file."""
        assert isinstance(model.file, StandardFile)
        self.original = model
        self._name = name
        self._content = model.file.content
        self._network = read_network(self._content)
        self._tensors, self.uses = trained_constants(self._network, model.graph)
        self.constants = list(dict.fromkeys(self._tensors.values()))

        self.source = None
        self._c_source = None
        self._array_name = None
        if name is not None and _holds(name, self._content):
            path, self._array_name = split_source(name)
            self.source = path.absolute()
            self._c_source = path.read_bytes() if path.suffix.lower() in c_arrays.SUFFIXES else None

    def require_encoded(self, inputs: tuple[Any, ...]) -> None:
        if self.original.conversion is not None:
            require_no_real_data(self.original.encoding, inputs, "module")

    def _new_tensors(self, changed: Mapping[Stored, Rounded]) -> dict[Tensor, Tensor]:
        return {tensor: _with_values(tensor, x, changed[x]) for tensor, x in self._tensors.items() if x in changed}

    def model_to_train(self, changed: Mapping[Stored, Rounded]) -> Model:
        """It is read from the tensors, which spares writing and parsing the file at every step."""
        new = self._new_tensors(changed)
        operators = [
            replace(operator, inputs=tuple(new.get(x, x) if x else None for x in operator.inputs))
            for operator in self._network.operators
        ]
        assert isinstance(self.original.target, MicroBuild)
        graph = to_graph(float_tail.without_tail(replace(self._network, operators=operators)), self.original.target)
        return replace(self.original, lowered=graph, file=None)

    def content(self, changed: Mapping[Stored, Rounded]) -> bytes:
        return patching.with_constants(self._content, list(self._new_tensors(changed).values()))

    def model(self, changed: Mapping[Stored, Rounded]) -> Model:
        original = self.original
        name = f"{self._name or 'model.tflite'} as trained"
        model = standard_model(self.content(changed), name, original.target.name)
        assert model is not None
        return replace(model, conversion=original.conversion, sequence=original.sequence)

    def content_for(self, path: Path, changed: Mapping[Stored, Rounded]) -> bytes:
        suffix = path.suffix.lower()
        if suffix not in (".tflite", *c_arrays.SUFFIXES):
            raise InputError(
                f"{path}: the model is saved as the TFLite file that it is. Name a .tflite file, or a C source such as "
                "model.cc. For ONNX, use bittrue.export."
            )
        content = self._content
        if changed:
            model = self.model(changed)
            warn_of_new_hazards(self.original, model)
            assert isinstance(model.file, StandardFile)
            content = model.file.content
        return content if suffix == ".tflite" else self._as_c_source(path, content)

    def _as_c_source(self, path: Path, content: bytes) -> bytes:
        if self._c_source is None:
            return c_arrays.new_source(re.sub(r"\W|^(?=\d)", "_", path.stem, flags=re.ASCII) + "_tflite", content)
        if content == self._content:
            return self._c_source
        return c_arrays.with_model(self._c_source, self._array_name, self._content, content)

    def _untrained_part(self, network: Network) -> list[object]:
        """The network's operators and tensors, without the values and the scales of those that are trained here."""
        trained = {tensor.number for tensor in self._tensors}
        part: list[object] = [operator.kind for operator in network.operators]
        for tensor in network.tensors:
            part.append((tensor.name, tensor.shape, tensor.dtype))
            if tensor.number not in trained:
                part.append((tensor.scales.tobytes(), None if tensor.data is None else tensor.data.tobytes()))
        return part

    def is_alike(self, path: Path) -> bool:
        if path.suffix.lower() == ".tflite":
            content = path.read_bytes()
        else:
            content = c_arrays.read_model(path, self._array_name)
            if path.read_bytes() != self._as_c_source(path, content):  # it has other code too
                return False
        return self._untrained_part(read_network(content)) == self._untrained_part(self._network)
