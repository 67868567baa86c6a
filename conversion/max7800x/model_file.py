"""The source of a conversion's `model.py`. Of the user's text it holds only layer names, as letters and digits."""

from collections.abc import Collection, Mapping, Sequence

from bittrue.conversion.python_text import expression
from bittrue.conversion.result import Conversion
from bittrue.graph.graph import Graph
from bittrue.importer.model_file import stored_encoding
from bittrue.importer.model_file.functions import CONVERTED_HEADER
from bittrue.layers.capture.graph_module import Call, glue_call

FACTORY = "converted"

_TEMPLATE = '''{header}, for the {device}.

`encode` turns the float model's input into the chip's integers, and `decode` turns the outputs back.
{calibration}"""

import torch
{functional}from torch import nn

import bittrue
from bittrue import ai8x

DEVICE = "{device}"
models = [{{"name": "{factory}"}}]


def bits(width):
    return {{"weight_bits": width, "bias_bits": width, "quantize_activation": True}}


class Converted(nn.Module):
    def __init__(self):
        super().__init__()
{layers}

    def forward(self, {inputs}):
{statements}
        return {outputs}


def {factory}():
    return Converted()


# An input is round((x - origin) / scale), clipped to -128..127 and put through its layout. An output is y * scale, put
# through the host's calls. Commands read this as data, for as long as encode and decode below stay as they are.
{encoding}'''


def _forward(graph: Graph, inputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The statements of `forward`, and the variables that it returns. A variable is reused once its tensor is dead."""
    # Each entry of `graph.calls` has the nodes of one layer, or one node of glue.
    last_reader: dict[str, str | None] = {tensor: nodes[-1].name for nodes in graph.calls for tensor in nodes[0].inputs}
    last_reader |= {output.tensor: None for output in graph.outputs}
    variables = dict(zip(graph.inputs, inputs))  # by tensor
    statements = []
    for nodes in graph.calls:
        last = nodes[-1]
        call = Call(f"self.{last.name}") if last.layer else glue_call(last.op, graph.operand(last).shape)
        value = expression(call, [variables[tensor] for tensor in nodes[0].inputs])
        variables = {tensor: name for tensor, name in variables.items() if last_reader.get(tensor) != last.name}
        candidates = ("x", "y", "z", *(f"y{number}" for number in range(len(variables))))
        variables[last.name] = next(name for name in candidates if name not in variables.values())
        statements.append(f"{variables[last.name]} = {value}")
    return statements, [variables[output.tensor] for output in graph.outputs]


def _indented(lines: Sequence[str], depth: int) -> str:
    return "\n".join("    " * depth + line for line in lines)


def source_text(result: Conversion, constructors: Mapping[str, Call], identity_layers: Collection[str]) -> str:
    """`identity_layers` names those of the `constructors` that only the network description runs."""
    layers = []
    for name, call in constructors.items():
        remark = "  # an identity that network.yaml needs" if name in identity_layers else ""
        layers.append(f"self.{name} = {expression(call)}{remark}")

    inputs = ["x"] if len(result.inputs) == 1 else [f"x{index}" for index in range(len(result.inputs))]
    forward, returned = _forward(result.model._graph, inputs)
    uses_functional = any("= F." in line for line in forward)
    return _TEMPLATE.format(
        header=CONVERTED_HEADER,
        device=result.device,
        calibration="" if result.calibration_kind is None else f"{result.calibration_kind.sentence}\n",
        factory=FACTORY,
        functional="import torch.nn.functional as F\n" if uses_functional else "",
        layers=_indented(layers, 2),
        inputs=", ".join(inputs),
        statements=_indented(forward, 2),
        outputs=", ".join(returned),
        encoding=stored_encoding.source_text(result.encoding),
    )
