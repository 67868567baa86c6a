"""Removes a network's hazards, in rounds. A form can have a hazard of its own, which the next round finds."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from bittrue.conversion.tflite_micro.portable.forms import FORMS
from bittrue.conversion.tflite_micro.portable.replacement import Replacement
from bittrue.conversion.tflite_micro.portable.scales import move_a_scale
from bittrue.files import listing
from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.tflite.reader import read_network
from bittrue.files.tflite.writer import write_network
from bittrue.importer.tflite.naming import layer_names
from bittrue.simulator.builds.hazard import PRECISION_CAUSE, Hazard
from bittrue.simulator.builds.hazards import hazards_in
from bittrue.targets.tflite_micro.defects import MISCOMPILED_CAUSE, NO_INT16_CAUSE
from bittrue.targets.tflite_micro.target import TFLITE_MICRO

_MOST_ROUNDS = 64  # moving a scale helps about every other time, and can upset the next operator
_MOVED_SCALE = "a scale is larger by a few millionths, so that every build forms a multiplier with the same results"


@dataclass(frozen=True)
class RewrittenNetwork:
    network: Network
    # Each is a layer of the float model, with what was done to it or could not be.
    notes: list[tuple[str, str]] = field(default_factory=list)
    # For the result of each RESHAPE that was dropped, a tensor with the same bytes.
    stand_ins: dict[Tensor, Tensor] = field(default_factory=dict)

    def has_layer_with(self, tensor: Tensor) -> bool:
        """False for an input of the network."""
        return self.stand_ins.get(tensor, tensor) in self._layer_names

    def layer_with(self, tensor: Tensor) -> str:
        """The name of the file's layer that gives the bytes of this tensor of the original network."""
        return self._layer_names[self.stand_ins.get(tensor, tensor)]

    @cached_property
    def _layer_names(self) -> dict[Tensor, str]:
        operators = enumerate(self.network.operators)
        return {operator.outputs[0]: layer_names(index, operator)[0] for index, operator in operators}


def _hazards_by_operator(network: Network) -> dict[Operator, list[Hazard]]:
    """They are found in the written file, as `inspect` will find them."""
    operators = {layer_names(index, operator)[0]: operator for index, operator in enumerate(network.operators)}
    found: dict[Operator, list[Hazard]] = {}
    for hazard in hazards_in(read_network(write_network(network)), TFLITE_MICRO):
        found.setdefault(operators[hazard.layer], []).append(hazard)
    return found


def _float_layer_of(operator: Operator) -> str:
    """Constants are named "layer.role", and results "layer/kind" unless they are the network's outputs."""
    constants = [tensor for tensor in operator.inputs if tensor is not None and tensor.data is not None]
    if constants:
        return constants[0].name.rpartition(".")[0]
    return operator.outputs[0].name.partition("/")[0]


def _with_operators(network: Network, operators: Iterable[Operator]) -> Network:
    operators = list(operators)
    used = [tensor for operator in operators for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
    return replace(network, operators=operators, tensors=list(dict.fromkeys([*network.inputs, *used])))


def _without_needless_reshapes(network: Network) -> tuple[Network, dict[Tensor, Tensor]]:
    """A RESHAPE is a copy on a microcontroller, so one that only feeds others is dropped."""
    sources: dict[Tensor, Tensor] = {}
    operators = []
    for operator in network.operators:
        if operator.kind == "RESHAPE":
            operand, *shape = operator.inputs
            assert operand is not None
            sources[operator.outputs[0]] = sources.get(operand, operand)
            operator = replace(operator, inputs=(sources[operator.outputs[0]], *shape))
        operators.append(operator)
    needed = {*network.outputs, *(tensor for operator in operators for tensor in operator.inputs)}
    stand_ins = {result: source for result, source in sources.items() if result not in needed}
    return _with_operators(network, (x for x in operators if x.outputs[0] not in stand_ins)), stand_ins


class _Rewriter:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.notes: list[tuple[str, str]] = []
        self._float_layers = {operator: _float_layer_of(operator) for operator in network.operators}

    def _note(self, operator: Operator, text: str) -> None:
        self.notes.append((self._float_layers[operator], text))

    def _mended(self, operator: Operator, hazards: list[Hazard]) -> list[Operator] | None:
        """The operators that take its place, or None if nothing can be done."""
        if operator.outputs[0].dtype == "int16":
            # No form brings a missing kernel. Nor does moving a scale help: some product always lies near a tie.
            hazards = [hazard for hazard in hazards if hazard.cause not in (NO_INT16_CAUSE, PRECISION_CAUSE)]
        # Nor is a compiler's fault worth twice the bytes for every depthwise layer.
        hazards = [hazard for hazard in hazards if hazard.cause != MISCOMPILED_CAUSE]
        if not hazards:
            return None
        if all(hazard.is_of_precision for hazard in hazards):
            move_a_scale(self.network, operator)
            self._note(operator, _MOVED_SCALE)
            return [operator]
        new = Replacement(operator)
        form = FORMS[operator.kind](new) if operator.kind in FORMS else None
        if form is None:
            return None
        self._note(operator, form.explanation)
        operators = new.ending_in(form.result)
        self._float_layers |= dict.fromkeys(operators, self._float_layers[operator])
        return operators

    def run(self) -> None:
        hazards = _hazards_by_operator(self.network)
        for _ in range(_MOST_ROUNDS):
            mended = {operator: self._mended(operator, own) for operator, own in hazards.items()}
            if not any(mended.values()):
                break
            operators = (new for old in self.network.operators for new in mended.get(old) or [old])
            self.network = _with_operators(self.network, operators)
            hazards = _hazards_by_operator(self.network)
        for operator, own in hazards.items():
            for hazard in own:
                self._note(operator, f"it has no portable form. On {listing(hazard.where)}, {hazard.cause}")


def make_portable(network: Network) -> RewrittenNetwork:
    """`network` is as `TFLiteBuilder` makes one. The scales of its tensors may be changed in place."""
    rewriter = _Rewriter(network)
    rewriter.run()
    network, stand_ins = _without_needless_reshapes(rewriter.network)
    return RewrittenNetwork(network, rewriter.notes, stand_ins)
