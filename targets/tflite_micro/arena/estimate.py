"""Estimate a file's arena by going through the allocations that tflite-micro makes for it, in their order.

The arena is filled from both ends. The *head* has the computed tensors and the scratch buffers, which share bytes. The
*tail* has what lasts for good: a record of each tensor and operator, and the kernels' data. Weights stay in the file.

While it sets up, the runtime also works in the space that the head takes later. A network with small tensors may need
more for that than it uses afterwards.
"""

import math
from dataclasses import dataclass

import numpy as np

from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.targets.tflite_micro.arena.kernels import KERNELS, WITH_STATE, Core, Kernel
from bittrue.targets.tflite_micro.arena.planner import ALIGNMENT, Buffer, head_bytes, round_up

_OFFLINE_PLAN_ENTRY = "OfflineMemoryAllocation"
_LEFT_TO_THE_PLANNER = -1  # as an offset in that plan
_NEVER = -1  # as the step of a tensor that nothing touches

# The sizes of the runtime's structures on a 32-bit core, in bytes.
_WORD = 4
_ALLOCATORS = 132  # the allocator, the planner and the like
_TENSOR_RECORD = 12
_OPERATOR_RECORD = 32
_TENSOR_DESCRIPTION = 32
_QUANTIZATION_DESCRIPTION = 12
# These are needed only while it sets up.
_SCRATCH_REQUEST = 12
_SPARE_SCRATCH_REQUESTS = 12  # a count: room is kept for those of the next operator
_LIFETIME_RECORD = 24
_PLANNER_RECORD = 40

_BYTES_PER_VALUE = {"int16": 2, "float16": 2, "int32": 4, "uint32": 4, "float32": 4, "int64": 8, "float64": 8}


@dataclass(frozen=True)
class Arena:
    head_bytes: int
    tail_bytes: int
    setup_bytes: int  # the most that is in use during AllocateTensors(), or a little more
    follows_offline_plan: bool

    @property
    def used_bytes(self) -> int:
        """What the interpreter's `arena_used_bytes()` returns."""
        return self.head_bytes + self.tail_bytes

    @property
    def sufficient_bytes(self) -> int:
        """A size with which AllocateTensors() succeeds, if the arena is aligned to 16 bytes."""
        return round_up(max(self.used_bytes, self.setup_bytes))


class _Tail:
    def __init__(self) -> None:
        self.size = 0

    def allocate(self, size: int, alignment: int = ALIGNMENT) -> None:
        """The tail grows downward, so the padding comes after the size."""
        if size:
            self.size = round_up(self.size + size, alignment)


def tensor_bytes(tensor: Tensor) -> int:
    return math.prod(tensor.shape) * _BYTES_PER_VALUE.get(tensor.dtype, 1)


def description_bytes(tensor: Tensor) -> int:
    """A kernel or the application gets a tensor as a full description, with a counted list of its zero points."""
    if not len(tensor.scales):
        return _TENSOR_DESCRIPTION
    return _TENSOR_DESCRIPTION + _QUANTIZATION_DESCRIPTION + _WORD * (1 + len(tensor.scales))


def touched_tensors(operator: Operator) -> list[Tensor]:
    return [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]


def has_unusable_offline_plan(network: Network) -> bool:
    """Whether the file has a plan that is not one for its tensors. The estimate leaves such a plan out."""
    return _OFFLINE_PLAN_ENTRY in network.metadata and offline_plan(network) is None


def offline_plan(network: Network) -> list[int] | None:
    """The offset of each tensor. The entry is int32: a version, a subgraph, the count of tensors, and their offsets."""
    entry = network.metadata.get(_OFFLINE_PLAN_ENTRY)
    count = len(network.tensors)
    if entry is None or len(entry) < _WORD * (3 + count):
        return None
    _, _, listed, *offsets = np.frombuffer(entry.tobytes(), "<i4", 3 + count).tolist()
    return offsets if listed == count and min(offsets) >= _LEFT_TO_THE_PLANNER else None


def tensor_buffers(network: Network, plan: list[int] | None) -> list[Buffer]:
    """The inputs are written at step 0, and each operator is one further step. No operator works in place."""
    first_steps = dict.fromkeys(network.inputs, 0)
    last_steps = dict.fromkeys(network.inputs, 0)
    for step, operator in enumerate(network.operators, 1):
        for tensor in operator.outputs:
            first_steps.setdefault(tensor, step)
        for tensor in touched_tensors(operator):
            last_steps[tensor] = step
    for tensor in network.outputs:
        last_steps[tensor] = len(network.operators)

    buffers = []
    for number, tensor in enumerate(network.tensors):
        size = tensor_bytes(tensor)
        if tensor.data is None and size:
            offset = None if plan is None or plan[number] == _LEFT_TO_THE_PLANNER else plan[number]
            buffers.append(Buffer(size, first_steps.get(tensor, _NEVER), last_steps.get(tensor, _NEVER), offset))
    return buffers


def _scratch_request_bytes(count: int) -> int:
    return _SCRATCH_REQUEST * (count + _SPARE_SCRATCH_REQUESTS)


def can_estimate(network: Network) -> bool:
    """False for a network with state, int16 activations or 4-bit weights, whose kernels' buffers were not measured."""
    has_state = any(operator.kind in WITH_STATE for operator in network.operators)
    return not has_state and not any(tensor.dtype in ("int16", "int4") for tensor in network.tensors)


def estimate_arena(network: Network, core: Core) -> Arena:
    """For a network that the importer accepts. An operator that `KERNELS` lacks counts only with its tensors."""
    kernels = [KERNELS.get(operator.kind, Kernel()) for operator in network.operators]
    tail = _Tail()
    tail.allocate(_ALLOCATORS, _WORD)
    tail.allocate(_TENSOR_RECORD * len(network.tensors), _WORD)
    tail.allocate(_OPERATOR_RECORD * len(network.operators), _WORD)
    for kernel in kernels:
        tail.allocate(kernel.options_bytes, kernel.options_alignment)
    for kernel in kernels:
        tail.allocate(kernel.data_bytes)

    # The kernels are prepared, one at a time.
    setup_bytes = 0
    scratch: list[Buffer] = []
    for step, (operator, kernel) in enumerate(zip(network.operators, kernels), 1):
        requests = kernel.requests(operator, core)
        for size in requests.persistent:
            tail.allocate(size)
        scratch += [Buffer(size, step, step) for size in requests.scratch]
        descriptions = kernel.lookups * sum(map(description_bytes, touched_tensors(operator)))
        setup_bytes = max(setup_bytes, tail.size + _scratch_request_bytes(len(scratch)) + descriptions)
    tail.allocate(_WORD * len(scratch), _WORD)  # the address of each

    # The head is planned.
    plan = offline_plan(network)
    buffers = tensor_buffers(network, plan) + scratch
    lifetimes = _WORD + _LIFETIME_RECORD * (len(network.tensors) + len(scratch))
    planning = round_up(_scratch_request_bytes(len(scratch)) + lifetimes) + _PLANNER_RECORD * len(buffers)
    setup_bytes = max(setup_bytes, round_up(tail.size) + planning)

    # The inputs and the outputs are described for the application.
    for ports in (network.inputs, network.outputs):
        tail.allocate(_WORD * len(ports))
        tail.allocate(sum(map(description_bytes, ports)), _WORD)
    return Arena(head_bytes(buffers), tail.size, setup_bytes, follows_offline_plan=plan is not None)
