"""What a conversion asks of a family of targets. `converter.py` calls the methods in the order given here."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Input, Weighted
from bittrue.conversion.from_onnx.module import OnnxModel
from bittrue.conversion.from_torch.trace_reader import ReadingRules
from bittrue.conversion.from_torch_ao.model import TorchQuantizedModel
from bittrue.conversion.reference import Reference
from bittrue.conversion.result import Conversion
from bittrue.conversion.sensor.finding import FoundSensor
from bittrue.conversion.sensor.keeping import Approach, IntegerKeeper
from bittrue.files import PathLike
from bittrue.graph.conversion_record import CalibrationKind


@dataclass(frozen=True)
class WeightRequest:
    """How many bits the user wants the weights to have."""

    bits: int = 8
    max_bytes: int | None = None  # a budget, within which each layer gets bits of its own
    policy: Mapping[str, Any] | PathLike | None = None  # a QAT policy, which gives each layer's bits


@dataclass(frozen=True)
class Job:
    """A float model that is ready to be quantized."""

    graph: FloatGraph
    samples: Samples  # the inputs to measure on
    is_calibrated: bool  # False if the samples are only noise, which the model's own scales make sufficient
    qdq_file: OnnxModel | None  # the file that the graph was read from, if that is a QDQ file
    weights: WeightRequest
    torch_model: TorchQuantizedModel | None = None  # the model that the graph was read from, if torch has quantized it

    @property
    def reference(self) -> Reference:
        return self.torch_model or Reference()

    @property
    def quantized_layers(self) -> set[Weighted]:
        """The layers whose weights came quantized, or with learned scales."""
        in_file = () if self.qdq_file is None else self.qdq_file.layers_with_quantized_weights()
        layers = [node for node in self.graph.nodes if isinstance(node, Weighted)]
        origins = {*in_file, *self.graph.given_weight_scales}
        return {layer for layer in layers if layer.weight_scales is not None or layer.origin in origins}

    @property
    def calibration_kind(self) -> CalibrationKind | None:
        """What kind of numbers the float model takes. Noise does not tell."""
        return CalibrationKind.of(inputs.numpy() for inputs in self.samples) if self.is_calibrated else None


class TargetFamily(ABC):
    """The steps of a conversion that depend on the target. An instance serves one target of the family."""

    reading_rules: ReadingRules
    activation_bits = 8
    type_of_tables = ""  # the entry of a conversion's `types` for a function that is looked up, if there are such
    keeps_qdq_scales: bool  # whether a quantized model's scales are used, so that it needs no calibration

    @abstractmethod
    def file_names(self, input_count: int, weights: WeightRequest) -> list[str]:
        """Every file that the conversion's folder may get, as far as is known before converting."""

    @abstractmethod
    def check_request(self, weights: WeightRequest) -> None:
        """Refuse weights that the target cannot have."""

    @abstractmethod
    def rewrite(self, graph: FloatGraph) -> None:
        """Change the graph in place, until all its nodes are ones that `quantize` takes."""

    @abstractmethod
    def integer_keeper(self, graph: FloatGraph, node: Input, sensor: FoundSensor, approach: Approach) -> IntegerKeeper:
        """What rewrites the graph so that this input's integers are its sensor's."""

    def fits(self, job: Job) -> bool:
        """Whether the device has room for the graph's layers."""
        return True

    @abstractmethod
    def quantize(self, job: Job) -> Conversion:
        """Choose the scales, build the integer model, and measure its noise."""

    @abstractmethod
    def cause_of_poor_outputs(self, result: Conversion, job: Job, poor_outputs: list[int]) -> str | None:
        """A cause and remedy for these outputs' noise, if there is one that only this family has."""

    def snr_with_more_bits(self, job: Job) -> list[float] | None:
        """The outputs' signal-to-noise ratios with 16-bit activations. None if the user cannot change to those."""
        return None
