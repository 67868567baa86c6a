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
    """For the host's tail, and for a model that has no graph. Each tensor's origin is found when it is first needed."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._sources = Sources(batch=trace.inputs[0].shape[0])
        self._origins: dict[Ref, Origin] = {
            tensor: f"<{input_name(index)}>" for index, tensor in enumerate(trace.inputs)
        }

    def _tensor_text(self, tensor: Ref) -> str:
        return shortened(self._sources.text(self._origins[tensor]))

    def _run_on_labels(self, step: Step) -> list[Labels] | None:
        """The labels of the step's results. None unless it only moves values, in a way that no input decides."""

        def as_labels(argument: Any) -> Any:
            if isinstance(argument, Ref):
                return torch.tensor(self._sources.labels(self._origins[argument], argument.shape))
            if not isinstance(argument, Tensor):
                return argument
            holds_indices = not argument.is_floating_point() and argument is not step.argument(0, "input")
            return argument if holds_indices else argument.detach().to(torch.complex128, copy=True)

        dtypes = {tensor.dtype for tensor in (*step.inputs, *step.outputs)}
        if step.name.strip("_") not in _MOVES or len(dtypes) > 1:
            return None
        args = map_leaves(as_labels, step.args)
        try:
            result = step.target(*args, **map_leaves(as_labels, step.kwargs))
        except (RuntimeError, IndexError, TypeError):  # a traced tensor serves as an index, which labels cannot
            return None
        if result is None:  # an assignment, which changes its first argument
            result = args[0]
        return [labels.numpy() for labels in tensors_in(result)]

    def _origins_of_results(self, step: Step) -> Sequence[Origin]:
        if step.layer is not None:
            return [f"<{step.name}>"]
        copied = calls.copied_tensor(step)
        if copied is not None:
            return [self._origins[copied]]
        labels = self._run_on_labels(step)
        if labels is not None:
            return labels
        text = calls.call_text(step, self._tensor_text)
        if len(step.outputs) == 1:
            return [text]
        return [f"{text}[{index}]" for index in range(len(step.outputs))]

    def _expressions(self, values: Sequence[Any]) -> list[str]:
        """Each value is a traced tensor or a constant."""
        traced = [value for value in values if isinstance(value, Ref)]
        for step in self._trace.upstream(traced, through_layers=False):
            if step.outputs[0] not in self._origins:
                self._origins.update(zip(step.outputs, self._origins_of_results(step), strict=True))
        return [self._tensor_text(value) if isinstance(value, Ref) else calls.constant_text(value) for value in values]

    def operands(self) -> dict[str, list[str]]:
        """By the name of each layer."""
        return {step.name: self._expressions(step.args) for step in self._trace.layer_steps}

    def outputs(self, results: Sequence[Any]) -> list[str]:
        """`results` are what the model returned. Only they tell the outputs that do not depend on the inputs."""
        return self._expressions([traced or result for traced, result in zip(self._trace.outputs, results)])
