"""Check that the nodes read from a float model compute what that model does.

The model runs again, on other inputs and at another batch size than were traced. Outputs are compared ahead of the
host's tail, because an argmax or a saturated softmax would hide a difference. The tail is then checked on the model's
own values, where no tie can tip an index.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bittrue.conversion import calibration
from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.graph import FloatGraph, FloatOutput
from bittrue.conversion.from_torch import refusals
from bittrue.conversion.from_torch.host_tail import TAIL_FUNCTIONS, PartCall
from bittrue.files import InputError, UnsupportedError, brief, listing
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import relative_noise

_CHECKED_INPUTS = 5
_MOST_MISREAD = 1e-6  # relative noise between the model and its nodes: far above float32's, far below a byte's


def difference(expected: Tensor, found: Tensor, slack: float = 0.0) -> float:
    """The relative noise between tensors of any type, without the differences of `slack` or less.

    It is infinite, and never NaN, if the shapes differ, or any integer, or any value that is not finite.
    """
    if found.shape != expected.shape:
        return math.inf
    is_integer = not expected.is_floating_point()
    expected = expected.double()
    found = found.double()
    if is_integer:
        return 0.0 if torch.equal(expected, found) else math.inf
    agrees = torch.isclose(found, expected, rtol=0, atol=slack, equal_nan=True)
    finite = expected.isfinite() & found.isfinite()
    if not (agrees | finite).all():
        return math.inf
    return relative_noise(expected[finite], expected.where(agrees, found)[finite])


class TailOperands(TorchFunctionMode):
    """Keeps the operand of every call with which a host's tail can start."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__.strip("_") in TAIL_FUNCTIONS and args and isinstance(args[0], Tensor):
            self.operands.append(args[0].clone())  # the call may work in place
        return func(*args, **(kwargs or {}))


def _is_read_correctly(output: FloatOutput, found: Tensor, expected: Tensor, tail_operands: Sequence[Tensor]) -> bool:
    """`found` is what the nodes give ahead of the output's tail, and `expected` is what the model returns."""
    if not output.host:
        return difference(expected, found) <= _MOST_MISREAD
    # Where tails are joined, the model never has their operands in one tensor. None of them ends in an argmax.
    is_joined = any(isinstance(call, PartCall) for call in output.host)
    for operand in [found] if is_joined else tail_operands:
        if difference(operand, found) > _MOST_MISREAD:
            continue
        result = operand
        for call in output.host:
            result = call(result)
        if difference(expected, result) <= _MOST_MISREAD:
            return True
    return False


def check_reading(model: nn.Module, graph: FloatGraph, samples: Samples, only_batch: int | None = None) -> None:
    """Refuse a model whose outputs are not those of the graph that was read from it.

    `only_batch` is for a model that takes no other batch size.
    """
    size = only_batch or _CHECKED_INPUTS
    inputs = calibration.some(samples, size * math.ceil(_CHECKED_INPUTS / size))
    for batch in zip(*(x.split(size) for x in inputs)):
        _check_batch(model, graph, batch)


def _check_batch(model: nn.Module, graph: FloatGraph, batch: Samples) -> None:
    try:
        with TailOperands() as tails:
            expected = tensors_in(model(*(x.clone() for x in batch)))
    except Exception as error:
        raise InputError(
            f"{refusals.title(model)}.forward fails on a batch of {len(batch[0])}: {brief(error)}\n"
            "Make it take any batch size."
        ) from error
    found = graph.run(batch)
    has_same_outputs = len(expected) == len(found)
    for index, output in enumerate(graph.outputs):
        if not (has_same_outputs and _is_read_correctly(output, found[index], expected[index], tails.operands)):
            raise UnsupportedError(
                f"{refusals.title(model)}: output {index} is not what the calls seen in forward compute. Does it keep "
                "state, draw random numbers, depend on the batch size, or amplify float32's rounding, as a "
                "normalization of equal values does? Make it a function of each input alone."
            )


def outputs_and_tail_operands(model: nn.Module, batch: Sequence[Tensor]) -> list[Tensor]:
    """Without indices, which a tie may tip. The tensors that they are taken from stand for them."""
    with TailOperands() as tails:
        outputs = tensors_in(model(*(x.clone() for x in batch)))
    return [y for y in (*outputs, *tails.operands) if y.is_floating_point()]


def check_input_types(model: nn.Module, samples: Samples, dtypes: Sequence[torch.dtype]) -> None:
    """Refuse a model that gives other results on the calibration's own types than on float32, in which it is read.

    Integers wrap around, and a model may scale its input only if that has a certain type.
    """
    others = [str(dtype).removeprefix("torch.") for dtype in dtypes if not dtype.is_floating_point]
    if not others:
        return
    floats = calibration.some(samples, _CHECKED_INPUTS)
    typed = [x if dtype.is_floating_point else x.to(dtype) for x, dtype in zip(floats, dtypes)]
    try:
        on_own_types = outputs_and_tail_operands(model, typed)
    except Exception:
        return  # the model takes only floats, so the calibration can be meant in only one way
    on_floats = outputs_and_tail_operands(model, floats)
    differences = (difference(expected, found) for expected, found in zip(on_own_types, on_floats))
    if len(on_own_types) != len(on_floats) or max(differences, default=0.0) > _MOST_MISREAD:
        raise UnsupportedError(
            f"{refusals.title(model)}: computes one thing on the calibration as {listing(dict.fromkeys(others))}, and "
            "another on the same values as float32. If it is meant to take floats, give the calibration as float32. "
            "If it is meant to take integers, start forward with x.float(), and do not let it depend on the dtype."
        )
