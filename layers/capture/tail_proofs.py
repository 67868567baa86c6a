"""Which outputs of the host's tail may differ between torch and ONNX by more than a float's last bits.

The last bits of a function such as sigmoid depend on the runtime. A *decision*, which turns floats into integers or
truth values, can make another class or another verdict of that. A decision is therefore *unproven*, unless its
operands are exact, or it is an argmax whose operand is known to keep the order of a chip layer's integers.
A sort's positions are unproven too, because torch and ONNX order equal values differently.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bittrue.graph.graph import Graph
from bittrue.layers.capture import movement
from bittrue.layers.capture.tracing import Ref, Step, Trace

_ROUNDING_TO_INTEGERS = {"floor", "ceil", "round", "trunc", "fix", "sign", "sgn", "floor_divide", "floordiv"}
_SELECTING_VALUES = {"topk", "sort", "kthvalue", "median", "gather", "take_along_dim", "masked_fill"}
# Softmax turns logits this far apart into results that differ by many units in the last place of a float32.
_LEAST_LOGIT_GAP = 2.0**-18
# The rounding of a float32 product or quotient moves a value of so many gaps by a quarter of a gap at most.
_MOST_GAPS_TO_SCALE = 2**21


@dataclass(frozen=True)
class UnprovenStep:
    step: Step
    cause: str  # follows the step's name in a sentence

    def __str__(self) -> str:
        return f"{self.step} {self.cause}"


@dataclass(frozen=True)
class _Spacing:
    """In every runtime, two values are equal if the layer's integers are, and otherwise at least `gap` apart."""

    gap: float
    magnitude: float  # the largest, in gaps


def _constant_factor(step: Step) -> float | None:
    """The magnitude of the number that the step multiplies its one tensor by, if that is all it does."""
    name = step.name.strip("_")
    if len(step.args) != 2 or step.kwargs or not isinstance(step.args[0], Ref):
        return None
    number = step.args[1]
    if not isinstance(number, int | float) or not 2.0**-32 <= abs(number) <= 2.0**32:
        return None
    if name in ("mul", "rmul", "imul", "multiply"):
        return abs(number)
    if name in ("div", "truediv", "itruediv", "divide", "true_divide"):
        return 1 / abs(number)
    return None


def _is_power_of_two(factor: float) -> bool:
    mantissa, _ = math.frexp(factor)
    return mantissa == 0.5


def _spacing_of(tensor: Ref, graph: Graph | None) -> _Spacing | None:
    """None unless the tensor holds one layer's integers, which were only moved and multiplied by constants."""
    step = tensor.step
    if step is None:
        return None
    if step.layer is not None:
        if graph is None or step.name not in graph.values:
            return None
        return _Spacing(gap=2.0 ** int(step.layer.exponent), magnitude=graph.values[step.name].magnitude)
    if not step.inputs:
        return None
    before = _spacing_of(step.inputs[0], graph)
    if before is None or step.name in movement.MOVES or movement.is_copy(step):
        return before
    factor = _constant_factor(step)
    if factor is None:
        return None
    if _is_power_of_two(factor):
        return _Spacing(before.gap * factor, before.magnitude)
    if before.magnitude > _MOST_GAPS_TO_SCALE:
        return None
    return _Spacing(before.gap * factor / 2, before.magnitude * 2)


def _axis_of(step: Step) -> int | None:
    axis = step.argument(1, "dim", step.kwargs.get("axis"))
    rank = len(step.inputs[0].shape)
    return axis % rank if isinstance(axis, int) and rank else None


def _is_proven_argmax(step: Step, graph: Graph | None) -> bool:
    """Whether the step finds the position of a layer's largest integer, even though floats lie between them."""
    if step.name not in ("argmax", "max") or len(step.inputs) != 1:
        return False
    scores = step.inputs[0]
    while scores.step is not None and movement.is_copy(scores.step):
        scores = scores.step.inputs[0]
    if _spacing_of(scores, graph) is not None:
        return True
    softmax = scores.step
    if softmax is None or softmax.layer or softmax.name not in ("softmax", "log_softmax"):
        return False
    if _axis_of(step) is None or _axis_of(step) != _axis_of(softmax) or scores.dtype != softmax.inputs[0].dtype:
        return False
    # Softmax subtracts the largest logit first, so all of the largest give exp(0), and all others clearly less.
    logits = _spacing_of(softmax.inputs[0], graph)
    return logits is not None and logits.gap >= _LEAST_LOGIT_GAP


def _rounds_alike(step: Step) -> bool:
    """Whether every runtime gives the same floats for the same operands."""
    name = step.name.strip("_")
    if movement.is_exact(step) or name in _ROUNDING_TO_INTEGERS | _SELECTING_VALUES:
        return True
    factor = _constant_factor(step)
    return factor is not None and _is_power_of_two(factor)


def _decisions_of(step: Step) -> list[Ref]:
    """The step's results that can jump when its operands change in their last bits."""
    if step.name.strip("_") in _ROUNDING_TO_INTEGERS or step.kwargs.get("rounding_mode"):
        return step.outputs
    return [result for result in step.outputs if not result.dtype.is_floating_point]


def unproven_steps(trace: Trace, tail: Sequence[Step], graph: Graph | None) -> list[UnprovenStep]:
    """The tail's unproven decisions and sorts whose results are used, in order."""
    used = {*trace.outputs, *(operand for step in tail for operand in step.inputs)} - {None}
    inexact_floats: set[Ref] = set()
    unproven = []
    for step in tail:
        reads_inexact_floats = not inexact_floats.isdisjoint(step.inputs)
        if reads_inexact_floats or not _rounds_alike(step):
            inexact_floats.update(result for result in step.outputs if result.dtype.is_floating_point)
        decides = not used.isdisjoint(_decisions_of(step))
        if movement.positions_with_ties(step) in used:
            unproven.append(UnprovenStep(step, "orders equal values in one way in torch, and in another in ONNX"))
        elif reads_inexact_floats and decides and not _is_proven_argmax(step, graph):
            unproven.append(UnprovenStep(step, "decides by floats whose last bits depend on the runtime"))
    return unproven
