"""What lies between and after the layers, as an expression for each layer's operand and each of the model's outputs.

An expression starts from inputs and layers, as in `gt(softmax(<fc>, dim=1), 0.5)`. Golden sets store these, so the
text is fixed for a format version. That is why the names of torch's functions are listed here, and not taken from
capture, which may learn more of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bittrue.graph.graph import input_name
from bittrue.layers.capture.tracing import Ref, Step, Trace, map_leaves, tensors_in
from bittrue.simulator.golden.fingerprint import calls
from bittrue.simulator.golden.fingerprint.arrangement import Labels, Origin, Sources, shortened

_MOVES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "T", "t", "mT"),
    *("getitem", "setitem", "narrow", "select", "index_select", "gather", "unfold"),
    *("split", "split_with_sizes", "tensor_split", "chunk", "unbind"),
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "column_stack", "pad"),
    *("flip", "fliplr", "roll", "repeat", "tile", "expand", "expand_as", "broadcast_to", "repeat_interleave"),
    *("pixel_shuffle", "pixel_unshuffle"),
}


class TraceExpressions:
    """For the host's tail, and for a model that has no graph."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._sources = trace, Sources(batch=trace.inputs[0].shape[0])
        self._origins: dict[Ref, Origin] = {ref: f"<{input_name(i)}>" for i, ref in enumerate(trace.inputs)}

    def _text(self, ref: Ref) -> str:
        return shortened(self._sources.text(self._origins[ref]))

    def _moved(self, step: Step) -> list[Labels] | None:
        def labelled(leaf: Any) -> Any:
            if isinstance(leaf, Ref):
                return torch.tensor(self._sources.labels(self._origins[leaf], leaf.shape))
            is_data = isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf is step.argument(0, "input"))
            return leaf.detach().to(torch.complex128, copy=True) if is_data else leaf

        if step.name.strip("_") not in _MOVES or len({ref.dtype for ref in (*step.inputs, *step.outputs)}) > 1:
            return None
        args = map_leaves(labelled, step.args)
        try:
            result = step.target(*args, **map_leaves(labelled, step.kwargs))
        except (RuntimeError, IndexError, TypeError):  # labels are no indices: the inputs decide what moves where
            return None
        return [x.numpy() for x in tensors_in(args[0] if result is None else result)]

    def _results(self, step: Step) -> Sequence[Origin]:
        if step.layer is not None:
            return [f"<{step.name}>"]
        if (source := calls.copied(step)) is not None:
            return [self._origins[source]]
        if (moved := self._moved(step)) is not None:
            return moved
        text = calls.describe(step, self._text)
        return [text] if len(step.outputs) == 1 else [f"{text}[{index}]" for index in range(len(step.outputs))]

    def _texts(self, values: Sequence[Any]) -> list[str]:
        for step in self._trace.upstream([x for x in values if isinstance(x, Ref)], through_layers=False):
            if step.outputs[0] not in self._origins:
                self._origins.update(zip(step.outputs, self._results(step), strict=True))
        return [self._text(x) if isinstance(x, Ref) else calls.constant(x) for x in values]

    def operands(self) -> dict[str, list[str]]:
        return {step.name: self._texts(step.args) for step in self._trace.layer_steps}

    def outputs(self, results: Sequence[Any]) -> list[str]:
        """`results` are what the model returned. Only they tell the outputs that do not depend on the inputs."""
        return self._texts([ref or result for ref, result in zip(self._trace.outputs, results)])
