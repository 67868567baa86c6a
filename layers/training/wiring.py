"""Find which chip layers feed which, through any glue between them. `scales.py` needs that to choose their scales.

`from_run` watches a forward pass. `from_code` uses torch.fx, for a model that has no known input.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from bittrue.files import InputError, brief
from bittrue.layers.base import ChipLayer
from bittrue.layers.capture import movement
from bittrue.layers.capture.recorder import trace
from bittrue.layers.capture.tracing import tensors_in

Source = ChipLayer | None  # None stands for the network's inputs and for constants: their scale is given

# f(2x) = 2 f(x), so these work at any scale. Modules go by their class's name in lower case.
_HOMOGENEOUS = movement.MOVES | movement.COPIES | movement.DROPOUTS | {
    *("cat", "concat", "concatenate", "stack", "pad", "interpolate", "upsample", "relu", "abs", "neg", "mean"),
    *("identity", "maximum", "minimum", "getitem", "pixelshuffle", "zeros_like", "new_zeros"),
    *(f"{kind}{gap}pool{axes}d" for kind in ("max", "avg", "adaptive_avg") for gap in ("", "_") for axes in (1, 2)),
}  # fmt: skip


@dataclass(frozen=True)
class Flow:
    """Where a tensor's values come from."""

    sources: frozenset[Source] = frozenset()
    fixed: frozenset[Source] = frozenset()  # those that pass through something which depends on their scale


_GIVEN = Flow(frozenset([None]))


def _constants(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Flow]:
    """A call's constant operands. Zeros are the same at every scale, and indices have none."""
    if name == "pad":
        padding_value = args[3] if len(args) > 3 else kwargs.get("value")
        if padding_value:
            return [_GIVEN]
    if any(tensor.is_floating_point() and tensor.any() for tensor in tensors_in((args, kwargs))):
        return [_GIVEN]
    return []


@dataclass
class Wiring:
    feeds: dict[ChipLayer, Flow] = field(default_factory=dict)  # what each layer is fed, in all of its calls
    outputs: frozenset[Source] = frozenset()

    def follow(self, layer: ChipLayer | None, name: str, inputs: Sequence[Flow]) -> Flow:
        """The flow of one call's result. The call is a chip layer, or else the torch function or module `name`."""
        sources = frozenset[Source]().union(*(flow.sources for flow in inputs))
        fixed = frozenset[Source]().union(*(flow.fixed for flow in inputs))
        if layer is not None:
            earlier = self.feeds.get(layer, Flow())
            self.feeds[layer] = Flow(sources | earlier.sources, fixed | earlier.fixed)
            return Flow(frozenset([layer]))
        scales_along = name in _HOMOGENEOUS or name.strip("_") in _HOMOGENEOUS
        sums_tensors = name.strip("_") in ("add", "sub", "iadd", "isub") and len(inputs) > 1
        return Flow(sources, fixed if scales_along or sums_tensors else sources)


def from_run(model: nn.Module, example: Sequence[Tensor]) -> Wiring:
    traced = trace(model, example)
    wiring = Wiring()
    flows = dict.fromkeys(traced.inputs, _GIVEN)
    for step in traced.steps:
        inputs = [*(flows[ref] for ref in step.inputs), *_constants(step.name, step.args, step.kwargs)]
        flows |= dict.fromkeys(step.outputs, wiring.follow(step.layer, step.name, inputs))
    wiring.outputs = frozenset().union(*(flows[ref].sources for ref in traced.outputs if ref))
    return wiring


class _LayersAsLeaves(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return isinstance(m, ChipLayer) or super().is_leaf_module(m, module_qualified_name)


def from_code(model: nn.Module) -> Wiring:
    """For a model that has not been run, and so has no known input."""
    holder = nn.Sequential(model)
    wiring = Wiring()
    try:
        nodes = _LayersAsLeaves().trace(holder if isinstance(model, ChipLayer) else model).nodes
    except Exception as error:
        raise InputError(f"the model's wiring is not known ({brief(error)}). Run it once after init_hist.") from error
    flows: dict[Any, Flow] = {}
    for node in nodes:
        inputs = [flows[source] for source in node.all_input_nodes]
        if node.op == "output":
            wiring.outputs = frozenset().union(*(flow.sources for flow in inputs))
        elif node.op == "call_module":
            module = model if isinstance(model, ChipLayer) else model.get_submodule(node.target)
            flows[node] = wiring.follow(
                module if isinstance(module, ChipLayer) else None, type(module).__name__.lower(), inputs
            )
        elif node.op in ("placeholder", "get_attr"):
            flows[node] = _GIVEN
        else:
            name = getattr(node.target, "__name__", node.target)
            inputs += _constants(name, node.args, node.kwargs)
            flows[node] = Flow() if name in ("size", "getattr") else wiring.follow(None, name, inputs)
    return wiring
