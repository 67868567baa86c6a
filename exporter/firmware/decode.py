"""`net_decode`, and the two stages of it that are public too: `OutputDecoding` in C.

    net_arrange     the device's outputs as the model's, still as integers. Only where the two differ
    net_dequantize  those as real numbers, in the float model's layout. Only where the host has calls to make
    net_decode      the float model's outputs

Each reads the device's outputs itself, so none needs an array in between. Several outputs follow each other.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from bittrue.exporter.firmware import host_calls
from bittrue.exporter.firmware.assignments import assignments
from bittrue.exporter.firmware.c_text import (
    INDENT,
    Part,
    as_plain_text,
    c_type,
    comment,
    fill,
    float_literal,
    function,
    paragraphs,
    plus,
    suffix,
)
from bittrue.exporter.firmware.program import Program
from bittrue.exporter.firmware.selection import Selection, Source
from bittrue.files import UnsupportedError, listing, sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.encoding import HostCall, Pad
from bittrue.graph.ops.value import INT32_RANGE, clamp_range

_CLAMP = """\
static int32_t $net_clamp(int32_t value, int32_t low, int32_t high)
{
    return value < low ? low : value > high ? high : value;
}"""

_REAL = """\
static float $net_real${number}(int32_t value)
{
    static const float $net_output_scale = ${scale};
    volatile float steps = ${steps}; /* volatile, so that it is rounded to float32 */
    return steps * $net_output_scale;
}"""


def _read_text(program: Program, source: Source, position: str) -> str:
    text = f"{program.member(source.array)}_values[{position}]"
    for adjustment in source.adjustments:
        if isinstance(adjustment, ops.Clamp):
            low, high = clamp_range((adjustment.low, adjustment.high), INT32_RANGE)
            text = f"$net_clamp({text}, {low}, {high})"
        else:
            text = f"{text} * {2**adjustment.left_shift}"
    return text


def _pointers(program: Program, selections: Sequence[Selection]) -> list[str]:
    """They are found by their offsets, since `output` may be any array that has the structure's layout."""
    used = sorted({copies.source.array for selection in selections for copies in selection.copies()})
    lines = []
    for index in used:
        member = program.member(index)
        pointer_type = f"const {c_type(program.device_outputs[index].dtype)} *"
        address = "output" if index == 0 else f"((const char *)output + offsetof($net_output_t, {member}))"
        lines.append(f"{pointer_type}{member}_values = ({pointer_type}){address};")
    return lines or ["(void)output;"]


def _gathering(
    program: Program, selections: Sequence[Selection], target: str, convert: Callable[[object], str] = str
) -> str:
    """Statements that put the selections into `target`, one after another. `convert` is applied to each value."""

    def read(source: Source, position: str) -> str:
        return convert(_read_text(program, source, position))

    statements = _pointers(program, selections)
    offset = 0
    for selection in selections:
        statements.append(assignments(selection, target, read, literal=convert, offset=offset))
        offset += selection.size
    return "\n".join(statements)


def arranging_function(program: Program, selections: Sequence[Selection], signature: str) -> str:
    """A function from `output` to the integers `values`."""
    return function(signature, _gathering(program, selections, "values"))


def _needs_clamp(program: Program) -> bool:
    sources = [copies.source for output in program.outputs for copies in output.selection.copies()]
    return any(isinstance(adjustment, ops.Clamp) for source in sources for adjustment in source.adjustments)


def _output_type(program: Program) -> str:
    members = [
        f"{INDENT}{c_type(output.dtype)} {program.member(index)}[{output.size}]; /* {output.remark} */"
        for index, output in enumerate(program.device_outputs)
    ]
    return "\n".join(["/* What the device puts out. */", "typedef struct {", *members, "} $net_output_t;"])


def _size_macros(stem: str, shapes: Sequence[Shape], what: str) -> str:
    sizes = [math.prod(shape) for shape in shapes]
    texts = [sizes_text(shape) or "one number" for shape in shapes]
    if len(shapes) == 1:
        return f"#define $NET_{stem}_SIZE {sizes[0]} /* {what}: {texts[0]} */"
    lines = [f"#define $NET_{stem}_SIZE {sum(sizes)} /* {what}s, one after another */"]
    for index, offset in enumerate(itertools.accumulate(sizes[:-1], initial=0)):
        lines.append(f"#define $NET_{stem}{index}_OFFSET {offset}")
        lines.append(f"#define $NET_{stem}{index}_SIZE {sizes[index]} /* {texts[index]} */")
    return "\n".join(lines)


def has_host_calls(program: Program) -> bool:
    return any(decoding.host for decoding in program.encoding.outputs)


def caveats(program: Program) -> list[str]:
    """Where `net_decode` is not the float model's end, or not Python's to the bit."""
    notes = []
    for index, decoding in enumerate(program.encoding.outputs):
        which = "" if len(program.outputs) == 1 else f" for output {index}"
        inexact = host_calls.inexact_calls(decoding.host)
        if inexact:
            notes.append(
                f"$net_decode is NOT EXACT{which}: it computes {listing(dict.fromkeys(inexact))} with the C library, "
                "whose last bit may differ from Python's. $net_dequantize stops before that, and is exact."
            )
        if decoding.left_out:
            calls = listing(map(as_plain_text, decoding.left_out))
            notes.append(f"$net_decode STOPS EARLY{which}: the model goes on with {calls}.")
    return notes


def _dequantizing_function(program: Program, index: int, signature: str) -> str:
    decoding = program.encoding.outputs[index]
    output = program.outputs[index]
    if any(isinstance(move, Pad) for move in decoding.layout):
        raise UnsupportedError("the layout of an output pads it, which C cannot follow. Convert the model again.")
    selection = output.selection.moved(decoding.layout)
    if decoding.scale is None and not output.exponent:
        return function(signature, _gathering(program, [selection], "y", "(float){}".format))

    number = suffix(index, len(program.outputs))
    # The final scale is a power of two, so it can be taken into the scale without changing a bit.
    scale = (1.0 if decoding.scale is None else decoding.scale) * 2.0**output.exponent
    steps = f"(float)value{plus(-decoding.zero_point)}"
    real = fill(_REAL, number=number, scale=float_literal(scale), steps=steps)
    body = _gathering(program, [selection], "y", f"$net_real{number}({{}})".format)
    return paragraphs([real, function(signature, body)])


def _calls_in_turn(stem: str, shapes: Sequence[Shape]) -> str:
    offsets = itertools.accumulate(map(math.prod, shapes[:-1]), initial=0)
    return "\n".join(f"$net_{stem}{index}(output, y{plus(offset)});" for index, offset in enumerate(offsets))


def _stage(stem: str, shapes: Sequence[Shape], write: Callable[[int, str], str]) -> str:
    """The public function `stem`. `write` gives the function for one output, from its index and its signature."""
    parameters = "(const void *output, float *y)"
    if len(shapes) == 1:
        return write(0, f"void $net_{stem}{parameters}")
    functions = [write(index, f"static void $net_{stem}{index}{parameters}") for index in range(len(shapes))]
    return paragraphs([*functions, function(f"void $net_{stem}{parameters}", _calls_in_turn(stem, shapes))])


def _arranging_part(program: Program) -> Part:
    signature = "void $net_arrange(const void *output, int32_t *values)"
    selections = [output.selection for output in program.outputs]
    macros = _size_macros("VALUES", [selection.codes.shape for selection in selections], "the integer model's output")
    remark = comment("The device's outputs as the integers of Simulator.run, in its order, ahead of any final scale.")
    return Part(paragraphs([macros, f"{remark}\n{signature};"]), arranging_function(program, selections, signature))


def _host_part(program: Program, shapes: Sequence[Shape]) -> Part:
    """`net_dequantize`, and the definition of the `net_decode` that goes on from there."""

    def host_function(index: int, signature: str) -> str:
        first_call = f"$net_dequantize{suffix(index, len(shapes))}(output, {{}});"
        steps = program.encoding.outputs[index].host
        return function(signature, host_calls.host_statements(steps, shapes[index], first_call))

    steps = [step for decoding in program.encoding.outputs for step in decoding.host]
    names = listing(dict.fromkeys(step.name for step in steps if isinstance(step, HostCall))) or "steps"
    remark = comment(f"As $net_decode, but it stops before the host's {names}.")
    macros = _size_macros("DEQUANTIZED", shapes, "the network's output")
    decoded_shapes = [decoding.decoded_shape for decoding in program.encoding.outputs]
    definitions = [
        _stage("dequantize", shapes, lambda index, signature: _dequantizing_function(program, index, signature)),
        _stage("decode", decoded_shapes, host_function),
    ]
    declaration = f"{remark}\nvoid $net_dequantize(const void *output, float *y);"
    return Part(paragraphs([macros, declaration]), paragraphs(definitions))


def decoding_part(program: Program, output_origin: str) -> Part:
    """`output_origin` completes the sentence "`output` is ..."."""
    decodings = program.encoding.outputs
    macros = _size_macros("Y", [decoding.decoded_shape for decoding in decodings], "the float model's output")
    remarks = [f"From the device's output to the float model's. output is {output_origin}.", *caveats(program)]
    declaration = "\n".join([*map(comment, remarks), "void $net_decode(const void *output, float *y);"])
    parts = [Part(paragraphs([_output_type(program), macros, declaration]), _CLAMP if _needs_clamp(program) else "")]

    shapes = [decoding.without_host().decoded_shape for decoding in decodings]
    if has_host_calls(program):
        parts.append(_host_part(program, shapes))
    else:
        decode = _stage("decode", shapes, lambda index, signature: _dequantizing_function(program, index, signature))
        parts.append(Part("", decode))
    if program.has_own_order:
        parts.append(_arranging_part(program))
    return Part(paragraphs(part.declarations for part in parts), paragraphs(part.definitions for part in parts))
