"""What the generated code has to do for one model, whatever runs the network."""

from dataclasses import dataclass

from bittrue.exporter.firmware.c_text import c_type, suffix
from bittrue.exporter.firmware.selection import Selection
from bittrue.graph.encoding import Encoding


@dataclass(frozen=True)
class DeviceOutput:
    """One array that the device fills: an output tensor of a TFLite file, or an output layer of a description."""

    dtype: str
    size: int
    remark: str  # plain text, for a comment


@dataclass(frozen=True)
class ModelOutput:
    """One of the arrays that `Simulator.run` returns: the selected values times 2**exponent."""

    selection: Selection  # from the device's outputs
    exponent: int = 0


@dataclass(frozen=True)
class Runtime:
    """The code that runs the network."""

    declarations: str
    definitions: str  # those that need only the C library
    files: dict[str, str]  # the others, by their names
    output_origin: str  # completes the sentence "`output` is ..."
    notes: tuple[str, ...] = ()  # for the user
    model_file: bytes = b""  # what the array `$net_model` holds, if there is one


@dataclass(frozen=True)
class Program:
    subject: str  # the model and its device, as plain text
    encoding: Encoding
    device_outputs: tuple[DeviceOutput, ...]
    outputs: tuple[ModelOutput, ...]
    # Whether the device's outputs differ from the model's in order or number, so that a function must arrange them
    has_own_order: bool

    def member(self, index: int) -> str:
        """The name of a device's output in `$net_output_t`."""
        return f"output{suffix(index, len(self.device_outputs))}"

    @property
    def input_names(self) -> list[str]:
        count = len(self.encoding.inputs)
        return [f"input{suffix(index, count)}" for index in range(count)]

    @property
    def run_signature(self) -> str:
        inputs = zip(self.encoding.inputs, self.input_names)
        parameters = [f"const {c_type(encoding.dtype)} *{name}" for encoding, name in inputs]
        return f"int $net_run({', '.join(parameters)}, $net_output_t *output)"
