"""What an inspection finds, and its JSON form."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from bittrue.files.values import Shape
from bittrue.simulator.builds.hazard import Hazard
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.onnx_runtime.target import ONNX_RUNTIME
from bittrue.targets.tflite_micro.arena.estimate import Arena
from bittrue.targets.tflite_micro.arena.kernels import Core

if TYPE_CHECKING:
    from bittrue.targets.max7800x.fit import Violation
    from bittrue.targets.max7800x.placement.check import Placement

_OTHER_BUILDS = "another build of tflite-micro, CMSIS-NN or ESP-NN"
_UNCHECKED_BUILDS = "against CMSIS-NN, ESP-NN or any build but the default device's, so hazards there are unknown"
_SAME_ON_EVERY_CPU = "No hazards: every layer is proven to give these results in ONNX Runtime on x86 and on Arm64."
_SINGLE_ROUNDING = (
    "Single rounding is not counted: that build option changes nearly every layer, and has its own devices."
)


@dataclass(frozen=True)
class NetworkInput:
    shape: Shape
    type: str
    scale: float | None  # None where the target keeps no scales
    zero_point: int


@dataclass(frozen=True, kw_only=True)
class Row:
    """One layer, as its target counts them. What it lacks, or what only training will tell, is None."""

    name: str
    includes: tuple[str, ...] = ()  # the model's pooling and element-wise layers that a chip fuses into this one
    operation: str
    inputs: tuple[str, ...]  # the names of the tensors that it reads
    input_shapes: tuple[Shape, ...]
    output_shape: Shape
    type: str  # this and the next two are those of its result
    scale: float | None
    zero_point: int
    weight_bits: int | None = None
    shift: int | None = None  # a chip's total shift: output_shift + 8 - weight_bits
    macs: int = 0
    # In a file, all of its constants. On a chip, its share of weight memory, which holds no biases, and which is 0
    # where an earlier layer has the same weights.
    weight_bytes: int = 0
    accumulator_bound: int | None = None  # no input takes a partial sum past this magnitude
    cycles: int | None = None


@dataclass(frozen=True)
class ChipFit:
    """The part of an inspection that only a MAX7800x has."""

    device: Device
    violations: tuple["Violation", ...]
    placement: "Placement | None"
    placement_checked: bool  # in full; for a description, its own placement and not one that was planned

    @property
    def verdict(self) -> str:
        name = self.device.name
        if self.violations:
            return f"Does not fit the {name}: {len(self.violations)} limit(s) broken."
        if self.placement_checked:
            return f"Within the limits of the {name}, and every value is where it is read."
        if not self.device.capacity:
            return f"Within the limits of the {name} that are known."
        return f"Within the limits of the {name}. The placement is not checked, or only in part: see the notes."

    @property
    def limits(self) -> dict[str, int | None]:
        """The most that the chip allows of each total. None where it has no limit, or none is known."""
        capacity = self.device.capacity
        return {
            "layers": capacity.layers if capacity else None,
            "weight_bytes": capacity.weight_bytes if capacity else None,
            "bias_values": capacity.bias_values if capacity else None,
            "macs": None,
        }

    def message(self, violation: "Violation") -> str:
        """The place, the cause and the remedy."""
        breach = violation.breach
        if not violation.cause:
            figure = _with_separators(breach.figure)
            limit = _with_separators(breach.limit)
            cause = f"{breach.what}: {figure}, and the {self.device.name} allows {limit}."
            return f"{violation.layer}: {cause} {breach.remedy}"
        where = violation.layer
        if self.placement:
            description = self.placement.network.description.path
            where = f"{description}:{violation.line}: layer {violation.layer}"
        return f"{where}: {violation.cause} {breach.remedy}"


def _with_separators(figure: object) -> str:
    return f"{figure:,}" if isinstance(figure, int) else str(figure)


@dataclass(frozen=True)
class ArenaEstimate:
    """The RAM that tflite-micro needs for the network."""

    by_core: dict[Core, Arena]
    basis: str  # what the figures rest on

    @property
    def used_bytes(self) -> int:
        """On a Cortex-M4."""
        return self.by_core[Core.CORTEX_M4].used_bytes

    def summary(self) -> list[str]:
        lines = []
        for core, arena in self.by_core.items():
            line = f"Estimated arena on a {core.value.title()}: {arena.used_bytes:,} bytes"
            if arena.setup_bytes > arena.used_bytes:
                line += f", and up to {arena.sufficient_bytes:,} during AllocateTensors()"
            lines.append(f"{line}.")
        return [*lines, self.basis]

    def to_json(self) -> dict[str, Any]:
        cores = {
            core.value: {"used_bytes": arena.used_bytes, "sufficient_bytes": arena.sufficient_bytes}
            for core, arena in self.by_core.items()
        }
        return {**cores, "basis": self.basis}


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """It is true if the network fits, whatever hazards it has. A target without limits fits any network."""

    device: str
    inputs: tuple[NetworkInput, ...]
    layers: tuple[Row, ...]
    # Always layers, macs and weight_bytes. A chip adds bias_values, and cycles where there is an estimate. A target
    # that places nothing adds peak_activation_bytes, and arena_bytes where there is an estimate.
    totals: dict[str, int]
    notes: tuple[str, ...]
    chip: ChipFit | None = None
    hazards: list[Hazard] | None = None  # None if they were not looked for, as there are no operators to judge
    arena: ArenaEstimate | None = None
    unchecked: tuple[str, ...] = ()  # the operators and types whose hazards on other builds are unknown

    @property
    def fits(self) -> bool:
        return not (self.chip and self.chip.violations)

    def __bool__(self) -> bool:
        return self.fits

    @property
    def limits(self) -> dict[str, int | None]:
        return self.chip.limits if self.chip else {}

    @property
    def violations(self) -> list[str]:
        """A message for each limit that is broken."""
        if self.chip is None:
            return []
        return [self.chip.message(violation) for violation in self.chip.violations]

    @property
    def placement(self) -> "Placement | None":
        return self.chip.placement if self.chip else None

    @property
    def memory_summary(self) -> list[str]:
        """Sentences on a chip's placement, or on the arena."""
        if self.placement:
            return list(self.placement.summary())
        return self.arena.summary() if self.arena else []

    @property
    def hazard_verdict(self) -> str | None:
        """None if hazards were not looked for."""
        if self.hazards is None:
            return None
        layers = {hazard.layer for hazard in self.hazards}
        if self.device == ONNX_RUNTIME.name:
            in_some = (
                f"Hazards in {len(layers)} layer(s), which ONNX Runtime can compute differently, depending on the CPU."
            )
            return in_some if layers else _SAME_ON_EVERY_CPU
        sentences = []
        if layers:
            sentences.append(f"Hazards in {len(layers)} layer(s), which can differ on {_OTHER_BUILDS}.")
        if self.unchecked:
            sentences.append(f"Not checked {_UNCHECKED_BUILDS}: {', '.join(self.unchecked)}.")
        if not sentences:
            sentences.append(f"No hazards: no layer is known to differ on {_OTHER_BUILDS}.")
        return " ".join([*sentences, _SINGLE_ROUNDING])

    @property
    def is_free_of_hazards(self) -> bool:
        return not (self.hazards or self.unchecked)

    def _hazards_as_json(self) -> list[dict[str, Any]] | None:
        if self.hazards is None:
            return None
        return [
            {"layer": hazard.layer, "where": list(hazard.where), "cause": hazard.cause, "remedy": hazard.remedy}
            for hazard in self.hazards
        ]

    def _violations_as_json(self) -> list[dict[str, Any]]:
        if self.chip is None:
            return []
        return [
            {
                "layer": violation.layer,
                "line": violation.line,
                **asdict(violation.breach),
                "message": self.chip.message(violation),
            }
            for violation in self.chip.violations
        ]

    def to_json(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "fits": self.fits,
            "placement_checked": self.chip is not None and self.chip.placement_checked,
            "inputs": [asdict(network_input) for network_input in self.inputs],
            "layers": [asdict(row) for row in self.layers],
            "totals": {**self.totals, "cycles": self.totals.get("cycles")},
            "limits": self.limits,
            "violations": self._violations_as_json(),
            "hazards": self._hazards_as_json(),
            "unchecked": list(self.unchecked),
            "arena": self.arena.to_json() if self.arena else None,
            "options": self.placement.options if self.placement else [],
            "notes": list(self.notes),
        }
