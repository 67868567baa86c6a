"""The whole placement check, and the forms in which the commands ask for its result.

The rules on syntax and structure are always applied. If they leave a placement that can be followed, the rules on
memory are applied in *phases*, each of which relies on those before it. At the first fault, a remedy is searched for.
The check then goes on with that remedy applied, so that faults which only follow from the first are not listed.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum

from bittrue.files import warn
from bittrue.targets.max7800x import fit
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.description import Description
from bittrue.targets.max7800x.devices import device_of
from bittrue.targets.max7800x.placement import (
    bias_memory,
    cautions,
    cycles,
    data_memory,
    edits,
    overlap,
    placing_rules,
    remedies,
    streaming,
    structure_rules,
    syntax,
    weight_memory,
)
from bittrue.targets.max7800x.placement.extents import extents
from bittrue.targets.max7800x.placement.fault import Fault
from bittrue.targets.max7800x.placement.layout import WORD_BYTES
from bittrue.targets.max7800x.placement.masks import QUADRANTS
from bittrue.targets.max7800x.placement.steps import Network
from bittrue.targets.max7800x.placement.weight_memory import WeightAllocation

_MOST_REMEDIES = 5
_NO_REMEDY = "No offset or mask that was tried mends this. Check in_sequences, or let bittrue describe place it anew."
# If one of these is not readable, the placement is not known.
_PLACING_KEYS = {"processors", "in_offset", "out_offset", "write_gap", "read_gap", "bias_group"}


class _Phase(IntEnum):
    PLACING = 0
    STREAMING = 1
    DATA = 2
    WEIGHTS = 3
    BIASES = 4


_RULES: dict[_Phase, Callable[[Network], Iterable[Fault]]] = {
    _Phase.PLACING: placing_rules.faults,
    _Phase.STREAMING: streaming.faults,
    _Phase.DATA: data_memory.faults,
    _Phase.WEIGHTS: lambda network: weight_memory.allocate(network).faults,
    _Phase.BIASES: lambda network: bias_memory.allocate(network).faults,
}


@dataclass
class Placement:
    """The result of the check. The last three fields stay empty where a fault keeps them from being known."""

    network: Network
    faults: list[Fault]
    notes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # that the generator needs
    cycles: list[int] = field(default_factory=list)  # of each layer, on the MAX78000 only
    weights: WeightAllocation = field(default_factory=WeightAllocation)
    bias_bytes: list[int] = field(default_factory=list)  # that are used in each quadrant

    @property
    def total_cycles(self) -> int | None:
        return cycles.START_UP_CYCLES + sum(self.cycles) if self.cycles else None

    def summary(self) -> list[str]:
        """Lines of text on the memory, the time and the generator's options that the network needs."""
        lines = []
        if self.bias_bytes:
            lines.append(self._memory_line())
        if self.total_cycles:
            lines.append(self._cycles_line(self.total_cycles))
        lines.append(f"Generator options: {' '.join(self.options) or 'none'}")
        return lines

    def _memory_line(self) -> str:
        capacity = self.network.capacity
        data_words = max(extent.stop for extent in extents(self.network))
        weight_words = max((block.start + block.words for block in self.weights.blocks.values()), default=0)
        return (
            f"Memory: data up to byte {WORD_BYTES * data_words:,} of {WORD_BYTES * capacity.tensor_words:,}, "
            f"weights up to word {weight_words:,} of {capacity.memory.first_weight_words:,}, "
            f"biases up to byte {max(self.bias_bytes):,} of {capacity.bias_values // QUADRANTS:,}."
        )

    def _cycles_line(self, total: int) -> str:
        milliseconds = 1000 * total / cycles.CLOCK_HZ
        line = f"Cycles: {total:,}, which is {milliseconds:.3g} ms at 50 MHz, without loading and unloading."
        if self.network.streaming_steps:
            line += " Streaming layers are a guess."
        return line


def is_checked(model: object) -> bool:
    """Whether the model has a placement of its own, for a chip whose memories are known."""
    return isinstance(model, Described) and model.description.is_placed and bool(device_of(model).capacity)


def check(model: Described, within_limits: bool = True, search: bool = True) -> Placement:
    """Check a description's placement.

    `within_limits` says whether each layer is one that the chip can run; if not, memory is not followed.
    Without `search`, no remedies are searched for, and the rules on memory stop at their first fault.
    """
    network = Network(model, model.description)
    syntax_faults = list(syntax.faults(model.description))
    structure_faults = list(structure_rules.faults(network))
    result = Placement(network, syntax_faults + structure_faults)

    placement_is_known = not any(fault.key in _PLACING_KEYS for fault in syntax_faults)
    if within_limits and placement_is_known and not structure_faults:
        if search:
            result.faults += _faults_with_remedies(network)
        elif failure := _first_failure(network):
            result.faults.append(failure.fault)
        if not any(placing_rules.faults(network)):
            _add_resources(result)

    result.options = _generator_options(network, is_sound=within_limits and not result.faults)
    result.notes = [*cautions.traps(network), *cautions.not_checked(network)]
    return result


@dataclass(frozen=True)
class _Failure:
    phase: _Phase
    fault: Fault


def _first_failure(network: Network) -> _Failure | None:
    for phase, faults_of in _RULES.items():
        for fault in faults_of(network):
            return _Failure(phase, fault)
    return None


def _progress(network: Network) -> remedies.Progress | None:
    """How far the check gets, by which the search ranks its edits. None if it finds no fault."""
    failure = _first_failure(network)
    if failure is None:
        return None
    if failure.phase is _Phase.PLACING:  # these faults do not follow from each other, so fewer is better
        return (failure.phase, -len(list(placing_rules.faults(network))))
    fault = failure.fault
    layers_passed = fault.layer.index
    if fault.after_last_layer:
        layers_passed += len(network.steps)
    has_read_rightly = fault.key != "in_offset"
    return (failure.phase, layers_passed, has_read_rightly)


def _faults_with_remedies(network: Network) -> Iterator[Fault]:
    for _ in range(_MOST_REMEDIES):
        failure = _first_failure(network)
        if failure is None:
            return
        fault = failure.fault
        edit = None if fault.remedy else remedies.search(network, fault, _progress)
        if edit is None:
            yield from _remaining_faults(network, failure)
            return
        yield replace(fault, remedy=edits.in_words(network, edit, fault.layer.index))
        network = edits.applied(network, edit)


def _remaining_faults(network: Network, failure: _Failure) -> list[Fault]:
    """Where no edit leads on: all the faults of that phase. In data memory only the first, which causes the others."""
    faults = [failure.fault] if failure.phase is _Phase.DATA else _RULES[failure.phase](network)
    return [replace(fault, remedy=fault.remedy or _NO_REMEDY) for fault in faults]


def _add_resources(result: Placement) -> None:
    network = result.network
    result.weights = weight_memory.allocate(network)
    result.bias_bytes = bias_memory.allocate(network).used_bytes
    if not network.is_max78002 and not result.weights.faults:
        result.cycles = [cycles.layer_cycles(step, result.weights.blocks.get(step.index)) for step in network.steps]


def _generator_options(network: Network, is_sound: bool) -> list[str]:
    """`--overlap-data` silences a safety test of the generator's, so it is advised only for a sound placement."""
    model = network.model
    options = []
    if network.streaming_steps:
        options.append("--fifo")
    if is_sound and overlap.needs_overlap_option(network):
        options.append("--overlap-data")
    if network.description.buffer:
        options.append("--zero-sram")
    if model.round_avg and any(step.layer.avg_pool for step in network.steps):
        options.append("--avg-pool-rounding")
    if model.no_bias:
        options += ["--no-bias", ",".join(map(str, model.no_bias))]
    return options


def every_fault(model: Described, search: bool = True) -> list[Fault]:
    """The limits that single layers break, and then the faults of the placement."""
    layers = {layer.label: layer for layer in model.description.layers}
    broken_limits = []
    for violation in fit.check(model.graph, device_of(model), model.stages, placed=True).violations:
        breach = violation.breach
        cause = f"{breach.what}: {breach.figure}, and the limit is {breach.limit}."
        broken_limits.append(Fault(layers[violation.layer], "", cause, breach.remedy))
    return broken_limits + check(model, within_limits=not broken_limits, search=search).faults


def first_fault(model: Described) -> str | None:
    """Why the chip will not compute what a placed description says, with the place. None if no fault is known."""
    faults = every_fault(model, search=False) if is_checked(model) else []
    if not faults:
        return None
    fault = faults[0]
    where = f"{model.description.path}:{fault.line}: layer {fault.layer.label}"
    return f"{where}: {fault.cause} So the chip will not compute this. bittrue inspect gives a remedy."


def unchecked_placement(description: Description) -> str:
    """The note for a description that has too few masks to follow its values through memory."""
    placed = sum(layer.processors is not None for layer in description.layers)
    return (
        f"Not checked: the description's own placement in memory, as {placed} of its {len(description.layers)} layers "
        "have processors, and the generator needs them in all. bittrue describe writes a placement."
    )


def warn_of_faults(model: Described) -> None:
    """For the commands that compute what a description's layers say, and do not depend on its placement."""
    for caution in cautions.known_answer_deviations(Network(model, model.description)):
        warn(f"{model.description.path}: {caution}")
    fault = first_fault(model)
    if fault:
        warn(fault)
