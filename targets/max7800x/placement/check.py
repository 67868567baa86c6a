"""The whole placement check."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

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
    remedies,
    rules,
    streaming,
    syntax,
    weight_memory,
)
from bittrue.targets.max7800x.placement.extents import extents
from bittrue.targets.max7800x.placement.steps import Fault, Network

_MOST_REMEDIES = 5
_PLACING_KEYS = {"processors", "in_offset", "out_offset", "write_gap", "read_gap", "bias_group"}
_ELSEWHERE = "No offset or mask that was tried mends this. Check in_sequences, or let bittrue describe place it anew."
# Each needs those before it to hold.
_PHASES: tuple[Callable[[Network], Iterable[Fault]], ...] = (
    rules.placing,
    streaming.faults,
    data_memory.faults,
    lambda network: weight_memory.allocate(network).faults,
    lambda network: bias_memory.allocate(network)[1],
)


@dataclass
class Placement:
    network: Network
    faults: list[Fault]
    notes: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)  # that the generator needs
    cycles: list[int] = field(default_factory=list)  # of each layer
    weights: weight_memory.Allocation = field(default_factory=weight_memory.Allocation)
    bias_bytes: list[int] = field(default_factory=list)  # in each quadrant

    @property
    def total_cycles(self) -> int | None:
        return cycles.START_UP + sum(self.cycles) if self.cycles else None

    def summary(self) -> list[str]:
        """What it uses and needs."""
        lines, capacity = [], self.network.capacity
        if self.bias_bytes:
            data = max(extent.stop for extent in extents(self.network))
            weights = max((x.start + x.words for x in self.weights.blocks.values()), default=0)
            lines.append(
                f"Memory: data up to byte {4 * data:,} of {4 * capacity.tensor_words:,}, "
                f"weights up to word {weights:,} of {capacity.memory.first_weight_words:,}, "
                f"biases up to byte {max(self.bias_bytes):,} of {capacity.bias_values // 4:,}."
            )
        if count := self.total_cycles:
            guess = " Streaming layers are a guess." if self.network.streaming else ""
            time = f"{1000 * count / cycles.CLOCK:.3g} ms at 50 MHz"
            lines.append(f"Cycles: {count:,}, which is {time}, without loading and unloading.{guess}")
        return [*lines, f"Generator options: {' '.join(self.options) or 'none'}"]


def is_checked(model: object) -> bool:
    return isinstance(model, Described) and model.description.is_placed and bool(device_of(model).capacity)


def _first(network: Network) -> tuple[int, Fault] | None:
    return next(((phase, fault) for phase, rule in enumerate(_PHASES) for fault in rule(network)), None)


def _progress(network: Network) -> tuple[int, ...] | None:
    """Within a phase, the layer that is reached, and whether its reads are right."""
    if (found := _first(network)) is None:
        return None
    phase, fault = found
    if phase == 0:
        return 0, -len(list(rules.placing(network)))
    return (
        phase,
        fault.layer.index + len(network.steps) * fault.cause.startswith("at the end"),
        fault.key != "in_offset",
    )


def _with_remedies(network: Network) -> Iterator[Fault]:
    """Each remedy is taken as applied, so that faults which follow from the first are not listed."""
    for _ in range(_MOST_REMEDIES):
        if (found := _first(network)) is None:
            return
        phase, fault = found
        if fault.remedy or (edit := remedies.search(network, fault, _progress)) is None:
            rest = [fault] if _PHASES[phase] is data_memory.faults else _PHASES[phase](network)
            yield from (replace(x, remedy=x.remedy or _ELSEWHERE) for x in rest)
            return
        yield replace(fault, remedy=remedies.in_words(network, edit, fault.layer.index))
        network = remedies.applied(network, edit)


def _options(network: Network, is_sound: bool) -> Iterator[str]:
    model = network.model
    if network.streaming:
        yield "--fifo"
    if is_sound and data_memory.needs_overlap_option(network):
        yield "--overlap-data"
    if network.description.buffer:
        yield "--zero-sram"
    if model.round_avg and any(step.layer.avg_pool for step in network.steps):
        yield "--avg-pool-rounding"
    if model.no_bias:
        yield from ("--no-bias", ",".join(map(str, model.no_bias)))


def check(model: Described, within_limits: bool = True, search: bool = True) -> Placement:
    """Memory is followed only if each layer is `within_limits`. Without `search`, it stops at the first fault there."""
    network = Network(model, model.description)
    unreadable, unsound = list(syntax.faults(model.description)), list(rules.structure(network))
    result = Placement(network, unreadable + unsound)
    if within_limits and not unsound and _PLACING_KEYS.isdisjoint(fault.key for fault in unreadable):
        result.faults += _with_remedies(network) if search else [x[1] for x in [_first(network)] if x]
        if not any(rules.placing(network)):
            result.weights, result.bias_bytes = weight_memory.allocate(network), bias_memory.allocate(network)[0]
            if not (network.is_newer or result.weights.faults):
                result.cycles = [cycles.cycles(x, result.weights.blocks.get(x.layer.index)) for x in network.steps]
    result.options = list(_options(network, within_limits and not result.faults))
    result.notes = [*cautions.traps(network), *cautions.not_checked(network)]
    return result


def every_fault(model: Described, search: bool = True) -> list[Fault]:
    """The limits of each layer, and then the placement."""
    layers = {layer.label: layer for layer in model.description.layers}
    broken = [
        Fault(
            layers[x.layer],
            "",
            f"{x.breach.what}: {x.breach.figure}, and the limit is {x.breach.limit}.",
            x.breach.remedy,
        )
        for x in fit.check(model.graph, device_of(model), model.stages, placed=True).violations
    ]
    return broken + check(model, not broken, search).faults


def first_fault(model: Described) -> str | None:
    """Why the chip will not compute what a placed description says, with the place. None if nothing is known."""
    faults = every_fault(model, search=False) if is_checked(model) else []
    if not faults:
        return None
    where = f"{model.description.path}:{faults[0].line}: layer {faults[0].layer.label}"
    return f"{where}: {faults[0].cause} So the chip will not compute this. bittrue inspect gives a remedy."


def unchecked_placement(description: Description) -> str:
    """The note for a description that has too few masks to follow its values through memory."""
    placed = sum(layer.processors is not None for layer in description.layers)
    return (
        f"Not checked: the description's own placement in memory, as {placed} of its {len(description.layers)} layers "
        "have processors, and the generator needs them in all. bittrue describe writes a placement."
    )


def warn_of_faults(model: Described) -> None:
    """For the commands that compute what a description says, wherever it puts it."""
    for caution in cautions.other_numbers(Network(model, model.description)):
        warn(f"{model.description.path}: {caution}")
    if fault := first_fault(model):
        warn(fault)
