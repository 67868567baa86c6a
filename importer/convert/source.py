"""A conversion as a model file. Of the user's text it holds only layer names, cut down to letters and digits."""

from collections.abc import Sequence
from typing import Any

from bittrue.importer.convert.program import Call, Program
from bittrue.importer.convert.result import Conversion, Encoding, Numbers

HEADER = '"""Written by bittrue convert'
FACTORY = "converted"

_TEMPLATE = '''{header}, for the {device}.

`encode` turns the float model's input into the chip's integers, and `decode` turns the outputs back.
"""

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


def _index(part: Any) -> str:
    if not isinstance(part, slice):
        return repr(part)
    return f"{part.start or ''}:{part.stop or ''}" + (f":{part.step}" if (part.step or 1) > 1 else "")


def expression(call: Call, operands: Sequence[str] = ()) -> str:
    if call.function == "operator.getitem":
        return f"{operands[0]}[{', '.join(map(_index, call.args[0]))}]"
    options = dict(call.kwargs)
    widths = [f"**bits({options['weight_bits']})"] if "weight_bits" in options else []
    named = [f"{key}={value!r}" for key, value in options.items() if not key.endswith(("_bits", "_activation"))]
    first = [f"[{', '.join(operands)}]"] if call.takes_list else operands
    return f"{call.function}({', '.join([*first, *map(repr, call.args), *named, *widths])})"


def _encoding(name: str, encoding: Encoding) -> str:
    def constant(numbers: Numbers) -> str:
        shape = (-1, *[1] * (len(encoding.shape) - 1))
        return (
            f"torch.tensor({numbers!r}).reshape({shape})" if isinstance(numbers, list) else f"torch.tensor({numbers!r})"
        )

    x = f"torch.as_tensor({name}).float()"
    shifted = f"({x} - {constant(encoding.offset)})" if encoding.offset else x
    return f"{name} = torch.round({shifted} / {constant(encoding.scale)}).clamp(-128, 127).to(torch.int8)"


def model_file(result: Conversion) -> str:
    program: Program = result.model.program
    decodings = []
    for index, decoding in enumerate(result.outputs):
        decodings.append(f"y{index} = torch.as_tensor(outputs[{index}]).float() * {decoding.scale!r}")
        decodings += [f"y{index} = {expression(call, [f'y{index}'])}" for call in decoding.host]
    statements = [f"{line.result} = {expression(line.call, line.operands)}" for line in program.statements]

    def block(lines: Sequence[str], depth: int) -> str:
        return "\n".join("    " * depth + line for line in lines)

    return _TEMPLATE.format(
        header=HEADER,
        device=result.device,
        factory=FACTORY,
        functional="import torch.nn.functional as F\n" * any("= F." in line for line in (*statements, *decodings)),
        layers=block([f"self.{name} = {expression(call)}" for name, call in program.layers.items()], 2),
        inputs=", ".join(program.inputs),
        statements=block(statements, 2),
        outputs=", ".join(program.outputs),
        encodings=block([_encoding(*pair) for pair in zip(program.inputs, result.inputs)], 1),
        decodings=block(decodings, 1),
        decoded=", ".join(f"y{index}" for index in range(len(result.outputs))),
    )
