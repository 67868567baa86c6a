"""The *hazards* of a TFLite model: the layers that another build of tflite-micro computes differently, or gets wrong.

There are two sources. The rows of the builds say where their arithmetic departs from that of the model's own, and a
layer is listed unless it is proven to be unaffected. What the libraries get wrong is in the target's `defects.py`.

Single rounding is a build option that changes nearly every layer, so it is never a hazard.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from bittrue.files import BittrueError, warn
from bittrue.files.tflite.model import Network, Operator
from bittrue.graph import serialize
from bittrue.graph.model import Model
from bittrue.importer.tflite import division, naming, rearranging, reductions
from bittrue.importer.tflite.layer_builder import value_of
from bittrue.simulator.builds.equivalence import compute_alike
from bittrue.simulator.builds.hazard import PRECISION_CAUSE, Hazard
from bittrue.simulator.builds.rereading import layer_on, network_of
from bittrue.targets.tflite_micro import checked, defects, older_means, tables
from bittrue.targets.tflite_micro.arithmetic import Arithmetic
from bittrue.targets.tflite_micro.target import BUILDS, TFLITE_MICRO, MicroBuild, kernel_of

_PLAIN_NAMES = {"halfPixelCenters": "half-pixel centres", "fusedActivationFunction": "the fused activation"}
_MEAN_REMEDY = "Use AVERAGE_POOL_2D, or a depthwise convolution with equal weights."
_COMPILER_CAUSE = (
    "its results are not known to be exact, as a rare one moves by one step if the compiler fuses a multiplication "
    "with an addition. GCC does so for a Cortex-M4F, and the simulation does not"
)
_OPTION_REMEDIES = {
    "halfPixelCenters": "Resize by a whole factor, or without half-pixel centres.",
    "fusedActivationFunction": "Make the activation an operator of its own.",
}


class _Departure(NamedTuple):
    cause: str
    remedy: str


def _departure(operator: Operator, own: MicroBuild, other: MicroBuild) -> _Departure | None:
    """How the rows of two builds differ for this operator. Of several differences, it is the most harmful."""
    kernel = kernel_of(operator)
    if (kernel in own.first_scale_only) != (kernel in other.first_scale_only):
        return _Departure(
            "older builds take channel 0's weight scale for every channel",
            "Quantize its weights with one scale, or make it a 1x1 convolution.",
        )
    for kind, option in own.ignored_options ^ other.ignored_options:
        if kind == operator.kind and operator.options.get(option):
            return _Departure(f"older builds ignore {_PLAIN_NAMES[option]}", _OPTION_REMEDIES[option])
    if operator.kind == "MEAN" and own.mean_kernel != other.mean_kernel:
        return _Departure(
            "older builds round a mean differently, mostly in float32, where the compiler can move a tie",
            _MEAN_REMEDY,
        )
    if own.arithmetic(kernel).precision != other.arithmetic(kernel).precision:
        return _Departure(
            PRECISION_CAUSE,
            "Name your build with --device, or change a scale in its last bits until both agree.",
        )
    return None


def _mean_depends_on_compiler(operator: Operator) -> bool:
    """Whether an older build's result changes if its compiler fuses a multiplication with an addition."""
    operand = operator.inputs[0]
    assert operand is not None
    (result,) = operator.outputs
    count = math.prod(operand.shape) // math.prod(result.shape)
    separate, fused = (
        older_means.from_stored_sum(value_of(operand), value_of(result), count, fused) for fused in (False, True)
    )
    return not serialize.are_equal(separate, fused)


def _elu_depends_on_library(operator: Operator) -> bool:
    """Whether a result changes if the C library's exponential is off in its last bit."""
    operand = operator.inputs[0]
    assert operand is not None
    x, y = value_of(operand), value_of(operator.outputs[0])
    lower, higher = (
        tables.tabulate(partial(tables.elu, error=error), x, y, Arithmetic()) for error in (-(2**-24), 2**-24)
    )
    return not serialize.are_equal(lower, higher)


def _uncertainty(operator: Operator, build: MicroBuild) -> _Departure | None:
    """Why the build's own results for this operator depend on more than its source code, if they do."""
    if operator.kind == "MEAN" and reductions.averages_in_float(operator, build):
        return _Departure(_COMPILER_CAUSE, _MEAN_REMEDY) if _mean_depends_on_compiler(operator) else None
    if rearranging.pads_with_unset_value(operator):
        return _Departure(
            "the kernel pads with a value that it never sets, and not with the zero point. The simulation pads with a "
            "stored 0, as the kernel does in an arena that starts as zeros",
            "Clear the arena before you make the interpreter, or pad with a PAD operator ahead of this one.",
        )
    if division.shifts_too_far(operator):
        return _Departure(
            "for a zero or small dividend the kernel shifts by 32 bits or more, which C leaves undefined. The "
            "simulation gives the results of x86-64, which are far from the quotient, and other CPUs can differ",
            "Multiply by the reciprocal instead, with MUL.",
        )
    if operator.kind == "ELU" and _elu_depends_on_library(operator):
        return _Departure(
            "a result lies so near a tie that it depends on the last bit of the C library's exponential",
            "Change its result's scale slightly.",
        )
    return None


def _computes_alike(operator: Operator, own: MicroBuild, other: MicroBuild) -> bool:
    if operator.kind == "MEAN" and _mean_depends_on_compiler(operator):
        return False
    try:
        return compute_alike(layer_on(operator, own), layer_on(operator, other))
    except BittrueError:  # one of them cannot hold its multiplier
        return False


def _differences(layer: str, operator: Operator, own: MicroBuild, defective: set[str]) -> Iterator[Hazard]:
    """`defective` names the builds that have a hazard for this operator already."""
    where: dict[_Departure, list[str]] = {}
    for other in BUILDS.values():
        if other.single_rounding or other.name in defective:
            continue
        departure = _departure(operator, own, other)
        if departure and not _computes_alike(operator, own, other):
            where.setdefault(departure, []).append(other.name)
    for departure, names in where.items():
        yield Hazard(layer, tuple(names), departure.cause, departure.remedy, is_simulated=True)


def _own_hazards(layer: str, operator: Operator, own: MicroBuild) -> list[Hazard]:
    found = _uncertainty(operator, own)
    return [Hazard(layer, (own.name,), found.cause, found.remedy, is_simulated=False)] if found else []


def hazards_in(network: Network, build: MicroBuild) -> list[Hazard]:
    """For a network that this build takes, in the order of its layers."""
    own = replace(build, single_rounding=frozenset())
    hazards: list[Hazard] = []
    all_defects = defects.defects_in_order(network.operators)
    for index, operator, own_defects in zip(naming.operator_indices(network), network.operators, all_defects):
        if not operator.outputs:  # it only handles a variable
            continue
        layer = naming.layer_names(index, operator)[0]
        defective = {name for defect in own_defects for name in defect.where}
        hazards += _differences(layer, operator, own, defective)
        hazards += _own_hazards(layer, operator, own)
        hazards += [Hazard(layer, x.where, x.cause, x.remedy, is_simulated=False) for x in own_defects]
    return hazards


def hazards_of(model: Model) -> list[Hazard] | None:
    """None if they cannot be told, since the model has no TFLite operators."""
    network = network_of(model)
    if network is None or not isinstance(model.target, MicroBuild):
        return None
    return hazards_in(network, model.target)


def unchecked_in(model: Model) -> list[str]:
    """The model's operators and types that were checked only against the default device's reference kernels."""
    network = network_of(model)
    return checked.unchecked(network.operators) if network else []


def warn_of_uncertain_layers(model: Model) -> None:
    """Warn of each layer for which the model's own device is not known to be exact."""
    build = model.target
    if not isinstance(build, MicroBuild):
        return
    network = network_of(model)
    if network is None:
        return
    for index, operator in zip(naming.operator_indices(network), network.operators):
        if operator.outputs:
            for hazard in _own_hazards(naming.layer_names(index, operator)[0], operator, build):
                warn(str(hazard))
    unchecked = checked.unchecked(network.operators)
    if unchecked and build.name != TFLITE_MICRO.name:
        warn(
            f"not checked against the device {build.name}: {', '.join(unchecked)}. They are known to be exact only "
            f"for the device {TFLITE_MICRO.name}. Run a golden set on your own firmware to know."
        )
