"""A conversion as a model file. Of the user's text it holds only layer names, cut down to letters and digits."""

from collections.abc import Mapping, Sequence

from bittrue.conversion.encoding import Decoding, Encoding, Numbers
from bittrue.conversion.python_text import expression
from bittrue.graph.conversion_record import CalibrationKind
from bittrue.graph.graph import Graph
from bittrue.importer.model_file.functions import CONVERTED_HEADER
from bittrue.layers.capture.graph_module import Call, glue_call

FACTORY = "converted"

_TEMPLATE = '''{header}, for the {device}.

`encode` turns the float model's input into the chip's integers, and `decode` turns the outputs back.
{calibration}"""

import torch
{functional}from torch import nn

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


def encode({inputs}):
    """Batches of floats, as the chip's input."""
{encodings}
    return {inputs}


def decode(outputs):
    """The list that bittrue.Simulator.run returns, as the float model's outputs."""
{decodings}
    return [{decoded}]
'''


def _encoding(name: str, encoding: Encoding) -> list[str]:
    def constant(numbers: Numbers) -> str:
        return f"torch.tensor({numbers!r})" + f".reshape({encoding.by_channel})" * isinstance(numbers, list)

    x = f"torch.as_tensor({name}).float()"
    shifted = f"({x} - {constant(encoding.offset)})" if encoding.offset else x
    rounded = f"torch.round({shifted} / {constant(encoding.scale)}).clamp(-128, 127).to(torch.int8)"
    lines = [f"{name} = {text}" for text in (rounded, *(expression(call, [name]) for call in encoding.layout))]
    check = [  # picking values would hide another size
        f"if tuple(torch.as_tensor({name}).shape[1:]) != {encoding.shape}:",
        f'    raise ValueError("{name} is no batch of {encoding.shape}")',
    ]
    return check * bool(encoding.layout) + lines


def _forward(graph: Graph, inputs: Sequence[str]) -> tuple[list[str], list[str]]:
    """The statements, and what is returned. A variable is used again after its tensor's last reader."""
    last_use: dict[str, object] = {x: nodes[-1].name for nodes in graph.calls for x in nodes[0].inputs}
    last_use |= {output.tensor: None for output in graph.outputs}
    variables, statements = dict(zip(graph.inputs, inputs)), []
    for first, last in ((nodes[0], nodes[-1]) for nodes in graph.calls):
        call = Call(f"self.{last.name}") if last.layer else glue_call(last.op, graph.operand(last).shape)
        text = expression(call, [variables[x] for x in first.inputs])
        variables = {tensor: name for tensor, name in variables.items() if last_use.get(tensor) != last.name}
        spare = ("x", "y", "z", *(f"y{n}" for n in range(len(variables))))
        variables[last.name] = next(name for name in spare if name not in variables.values())
        statements.append(f"{variables[last.name]} = {text}")
    return statements, [variables[output.tensor] for output in graph.outputs]


def model_file(
    graph: Graph,
    device: str,
    layers: Mapping[str, Call],
    added: Mapping[str, Call],
    encodings: Sequence[Encoding],
    outputs: Sequence[Decoding],
    calibration_kind: CalibrationKind | None,
) -> str:
    """`added` are layers that only the description runs."""
    inputs = ["x"] if len(encodings) == 1 else [f"x{index}" for index in range(len(encodings))]
    (statements, returned), decodings = _forward(graph, inputs), []
    for index, decoding in enumerate(outputs):
        decodings.append(f"y{index} = torch.as_tensor(outputs[{index}]).float() * {decoding.scale!r}")
        decodings += [f"y{index} = {expression(call, [f'y{index}'])}" for call in decoding.host]

    encoded = [line for pair in zip(inputs, encodings) for line in _encoding(*pair)]
    remark = "  # an identity that network.yaml needs"
    made = [
        f"self.{name} = {expression(call)}" + remark * (name in added) for name, call in {**layers, **added}.items()
    ]

    def block(lines: Sequence[str], depth: int) -> str:
        return "\n".join("    " * depth + line for line in lines)

    return _TEMPLATE.format(
        header=CONVERTED_HEADER,
        device=device,
        calibration="" if calibration_kind is None else f"{calibration_kind.sentence}\n",
        factory=FACTORY,
        functional="import torch.nn.functional as F\n"
        * any("= F." in line for line in (*statements, *encoded, *decodings)),
        layers=block(made, 2),
        inputs=", ".join(inputs),
        statements=block(statements, 2),
        outputs=", ".join(returned),
        encodings=block(encoded, 1),
        decodings=block(decodings, 1),
        decoded=", ".join(f"y{index}" for index in range(len(outputs))),
    )
