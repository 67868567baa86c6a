"""Resource variables, which streaming models keep their past in, as tensors that last between inferences.

VAR_HANDLE, ASSIGN_VARIABLE and CALL_ONCE compute nothing, so they become no layers. They are followed here, once, and
each READ_VARIABLE is given the tensor that it finds as its operand: a variable tensor, or what was assigned before it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bittrue.files import InputError, UnsupportedError, place
from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.values import Array, without_batch_axis
from bittrue.graph.definition import Activation, Variable
from bittrue.importer.tflite import naming
from bittrue.importer.tflite.layer_builder import LayerBuilder, NetworkBuilder

WITHOUT_A_LAYER = ("CALL_ONCE", "VAR_HANDLE", "ASSIGN_VARIABLE")
# Which operands of an operator may be variable tensors.
LASTING_OPERANDS = {"READ_VARIABLE": (0,), "SVDF": (4,), "UNIDIRECTIONAL_SEQUENCE_LSTM": (18, 19)}
# Gives the bytes of the result of an operator whose one operand is this constant.
Evaluate = Callable[[Operator, Tensor], Array]
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_MOST_CONVERSIONS = 256
TYPES = ("int8", "uint8", "int16", "float32")


@dataclass(eq=False)
class _Resource:
    name: str
    initial: Tensor | None = None  # the constant that CALL_ONCE assigns
    assigned: list[Tensor] = field(default_factory=list)  # in each inference, in order
    variable: Tensor | None = None  # what an inference finds in it, if it reads before it assigns


def _require_same_form(resource: _Resource, first: Tensor, second: Tensor) -> None:
    if (first.dtype, without_batch_axis(first.shape)) != (second.dtype, without_batch_axis(second.shape)):
        raise InputError(
            f"the variable '{resource.name}' holds {first.dtype} of shape {first.shape}, and also {second.dtype} of "
            f"shape {second.shape}."
        )


def _initial_bytes(resource: _Resource) -> Array:
    """tflite-micro fills each byte of a variable that CALL_ONCE leaves out with the zero point of what it is given."""
    if resource.initial is not None:
        return resource.initial.values.reshape(-1).view(np.uint8)
    first = resource.assigned[0]
    return np.full(math.prod(first.shape) * np.dtype(first.dtype).itemsize, first.zero_point % 256, np.uint8)


class _Resources:
    """Follows the operators that work on resource variables, in their order."""

    def __init__(self, network: Network, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._converted: dict[Tensor | None, Tensor] = {}  # the results in the subgraphs, as constants
        self._called: set[int] = set()
        self._subgraphs = network.further_subgraphs
        self._by_name: dict[str, dict[str, _Resource]] = {}  # by name, and then by container
        self._by_handle: dict[Tensor | None, _Resource] = {}
        self._has_begun = False  # whether the inference has read or assigned a variable

    def _handle(self, operator: Operator) -> None:
        name, container = operator.options.get("sharedName"), operator.options.get("container", "")
        if name is None or len(operator.outputs) != 1:
            raise InputError("it needs the name of a variable, and one result.")
        containers = self._by_name.setdefault(name, {})
        self._by_handle[operator.outputs[0]] = containers.setdefault(container, _Resource(name))
        if "" in containers and len(containers) > 1:
            raise InputError(f"'{name}' is named with a container and without, so it may be one variable or two.")

    def _resource(self, operator: Operator, operands: int, results: int) -> _Resource:
        if len(operator.inputs) != operands or len(operator.outputs) != results or None in operator.inputs:
            raise InputError(f"it needs {operands} operand(s) and {results} result(s).")
        if operator.inputs[0] not in self._by_handle:
            raise InputError("its first operand is not the result of a VAR_HANDLE before it.")
        return self._by_handle[operator.inputs[0]]

    def _assignment(self, operator: Operator) -> tuple[_Resource, Tensor]:
        resource = self._resource(operator, operands=2, results=0)
        value = operator.inputs[1]
        assert value is not None
        if value.dtype not in TYPES:
            raise UnsupportedError(f"the variable '{resource.name}' holds {value.dtype}, which bittrue does not take.")
        return resource, value

    def _convert(self, operator: Operator) -> None:
        if len(operator.inputs) != 1 or len(operator.outputs) != 1 or operator.inputs[0] is None:
            raise InputError(f"the {operator.kind} in its subgraph needs one operand and one result.")
        if len(self._converted) == _MOST_CONVERSIONS:
            raise UnsupportedError(f"its subgraph converts more than {_MOST_CONVERSIONS} constants.")
        constant = self._converted.get(operator.inputs[0], operator.inputs[0])
        self._converted[operator.outputs[0]] = replace(operator.outputs[0], data=self._evaluate(operator, constant))

    def _initialize(self, operator: Operator) -> None:
        number = operator.options.get("initSubgraphIndex", 0)
        if not 1 <= number <= len(self._subgraphs):
            raise InputError(f"it calls subgraph {number}, which is not one of the file's further subgraphs.")
        if self._has_begun:
            raise UnsupportedError("it comes after a variable was used, so the first inference differs from the rest.")
        if number in self._called:
            raise InputError(f"it calls subgraph {number} a second time.")
        self._called.add(number)
        for step in self._subgraphs[number - 1].operators:
            if step.kind == "VAR_HANDLE":
                self._handle(step)
            elif step.kind == "ASSIGN_VARIABLE":
                resource, value = self._assignment(step)
                resource.initial = self._converted.get(value, value)
            elif step.kind in _CONVERSIONS:
                self._convert(step)
            else:
                raise UnsupportedError(f"its subgraph has {step.kind}, and may only convert and assign constants.")

    def _read(self, operator: Operator) -> Tensor:
        resource = self._resource(operator, operands=1, results=1)
        result = operator.outputs[0]
        if not resource.assigned and resource.variable is None:
            resource.variable = replace(result, name=resource.name, is_variable=True, number=-1)
        found = resource.assigned[-1] if resource.assigned else resource.variable
        assert found is not None
        _require_same_form(resource, found, result)
        return found

    def follow(self, operator: Operator) -> Operator:
        """The operator, or for a READ_VARIABLE one whose operand is what it finds."""
        if operator.kind == "VAR_HANDLE":
            self._handle(operator)
        elif operator.kind == "CALL_ONCE":
            self._initialize(operator)
        elif operator.kind == "ASSIGN_VARIABLE":
            resource, value = self._assignment(operator)
            resource.assigned.append(value)
            self._has_begun = True
        elif operator.kind == "READ_VARIABLE":
            self._has_begun = True
            return replace(operator, inputs=(self._read(operator),))
        return operator

    def finish(self) -> dict[Tensor, Tensor]:
        """Give each variable tensor its initial value. Returns what the inference leaves in those that it changes."""
        left = {}
        for resource in dict.fromkeys(self._by_handle.values()):
            values = [tensor for tensor in (resource.initial, *resource.assigned) if tensor is not None]
            for value in values:
                _require_same_form(resource, resource.variable or values[0], value)
            if resource.variable is None:
                continue
            if not values:
                raise InputError(f"the variable '{resource.name}' is read, and nothing is ever assigned to it.")
            resource.variable.data = _initial_bytes(resource)
            if resource.assigned:
                left[resource.variable] = resource.assigned[-1]
        return left


def resolve(
    network: Network, operators: dict[int, Operator], evaluate: Evaluate
) -> tuple[dict[int, Operator], dict[Tensor, Tensor]]:
    """The operators that become layers, and for each variable the tensor that an inference leaves in it."""
    resources = _Resources(network, evaluate)
    remaining = {}
    for index, operator in operators.items():
        with place(naming.describe(index, operator)):
            followed = resources.follow(operator)
        if operator.kind not in WITHOUT_A_LAYER:
            remaining[index] = followed
    return remaining, resources.finish()


def read_variable(layer: LayerBuilder) -> str:
    (found,) = layer.operands(1)
    if found.is_variable:
        return layer.reshape(layer.read_state(found, found.values), layer.result.shape or (1,))
    return layer.read(found)


def assign_states(builder: NetworkBuilder, left: dict[Tensor, Tensor]) -> None:
    """Once all layers are there, say what each inference leaves in the resource variables."""
    assigned = {}
    for variable, value in left.items():
        if value not in builder.names:
            raise UnsupportedError(
                f"the variable '{variable.name}' is left with '{value.name}', which is not computed."
            )
        builder.states[variable] = replace(builder.states[variable], written=builder.names[value])
        assigned[builder.states[variable].read] = Activation(builder.names[value], value.shape)
    for name, definition in builder.definitions.items():
        found = definition.operands[0] if definition.kind == "READ_VARIABLE" else None
        if isinstance(found, Variable) and found.state in assigned:
            builder.definitions[name] = replace(definition, operands=(replace(found, assigned=assigned[found.state]),))
