"""The scales and zero points of a network's *ports*: its inputs and outputs.

No computed value depends on them, yet they decide how real data becomes the network's integers, and what its results
mean. So comparisons check them beside the values. An ONNX file that holds no graph states them in its metadata.
"""

import json
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Self

from bittrue.files.tflite.model import Network, Tensor
from bittrue.graph.graph import Graph

if TYPE_CHECKING:
    import onnx


@dataclass(frozen=True)
class Quantization:
    """The integer q stands for `scale * (q - zero_point)`. A port of floats or of a chip's integers has no scale."""

    scale: float | None = None
    zero_point: int = 0


def _of_tensor(tensor: Tensor) -> Quantization:
    if tensor.dtype.startswith("float"):  # runtimes ignore a scale there
        return Quantization()
    return Quantization(tensor.scale, tensor.zero_point)


@dataclass(frozen=True)
class PortQuantization:
    inputs: list[Quantization]
    outputs: list[Quantization]

    @classmethod
    def of_graph(cls, graph: Graph) -> Self:
        output_values = [graph.values[output.tensor] for output in graph.outputs]
        return cls(
            inputs=[Quantization(value.scale, value.zero_point) for value in graph.inputs.values()],
            outputs=[Quantization(value.scale, value.zero_point) for value in output_values],
        )

    @classmethod
    def of_tflite(cls, network: Network) -> Self:
        return cls(inputs=list(map(_of_tensor, network.inputs)), outputs=list(map(_of_tensor, network.outputs)))

    @classmethod
    def from_label(cls, text: str) -> Self:
        """`text` is the value of the metadata key that `add_label` writes."""
        stored = json.loads(text)
        return cls(
            inputs=[Quantization(**port) for port in stored["inputs"]],
            outputs=[Quantization(**port) for port in stored["outputs"]],
        )

    def add_label(self, file: "onnx.ModelProto") -> None:
        file.metadata_props.add(key="bittrue.quantization", value=json.dumps(asdict(self), separators=(",", ":")))
