"""Estimate the arena that tflite-micro needs for a model, on each core, and say what the figures rest on."""

from bittrue.files.tflite.model import Network
from bittrue.files.tflite.reader import read_network
from bittrue.graph.model import Model
from bittrue.simulator.builds.rereading import network_of
from bittrue.simulator.engines.litert.standard_file import StandardFile
from bittrue.simulator.inspection.result import ArenaEstimate
from bittrue.targets.tflite_micro.arena.estimate import can_estimate, estimate_arena, has_unusable_offline_plan
from bittrue.targets.tflite_micro.arena.kernels import Core

_BASIS = (
    "The estimate follows the allocations of tflite-micro of 2026-08 with CMSIS-NN: the tensors as its planner lays "
    "them out, the kernels' buffers, and its own records. Weights stay in flash. Other builds differ, so read "
    "arena_used_bytes() on yours."
)
_FOLLOWS_PLAN = "The file's offline memory plan is followed."
_UNUSABLE_PLAN = "The file's offline memory plan does not suit its tensors, and is left out."
_NO_FILE = "It is for the file that bittrue export --mode tflite writes from this model."


def _estimate(network: Network, *remarks: str) -> ArenaEstimate | None:
    if not can_estimate(network):
        return None
    by_core = {core: estimate_arena(network, core) for core in Core}
    basis = [_BASIS, *remarks]
    if has_unusable_offline_plan(network):
        basis.append(_UNUSABLE_PLAN)
    elif by_core[Core.CORTEX_M4].follows_offline_plan:
        basis.append(_FOLLOWS_PLAN)
    return ArenaEstimate(by_core, " ".join(basis))


def arena_of(model: Model) -> ArenaEstimate | None:
    """None if the model has no TFLite operators, or has state, int16 activations or 4-bit weights."""
    if isinstance(model.file, StandardFile):
        # The graph lacks what takes memory and changes no result: unused tensors, shape operators and a memory plan.
        return _estimate(read_network(model.file.content))
    network = network_of(model)
    return None if network is None else _estimate(network, _NO_FILE)
