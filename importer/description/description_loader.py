"""A description as a torch module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import values
from bittrue.files.errors import InputError, listing, warn
from bittrue.graph import ops
from bittrue.graph.graph import input_name
from bittrue.graph.ops import Shape
from bittrue.importer.description import operations
from bittrue.importer.description.lowering import Draft
from bittrue.importer.description.misfits import Misfit
from bittrue.importer.description.weight_sources import Supply
from bittrue.targets.max7800x.description import INPUT, Description, Layer


def _moved(op: ops.Op, *operands: Tensor) -> Tensor:
    if isinstance(op, ops.Reshape):
        return operands[0].reshape(-1, *op.shape)
    if isinstance(op, ops.Take):  # always of a run
        return operands[0].narrow(op.axis + 1, op.indices[0], len(op.indices))
    assert isinstance(op, ops.Concat)
    return torch.cat(operands, op.axis + 1)


class DescribedNetwork(nn.Module):
    """Its children are called as the description's layers are. It returns a tuple if there are several outputs."""

    def __init__(self, draft: Draft) -> None:
        super().__init__()
        self.description, self.origins, self._steps = draft.description, draft.origins, draft.steps
        # add_module refuses names with a dot, and those of a module's own attributes.
        self._modules.update(draft.modules)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # which may be a layer's name too
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        tensors = {input_name(0): x}
        for step in self._steps:
            operands = [tensors[name] for name in step.inputs]
            if step.glue is None:
                tensors[step.name] = self._modules[step.name](*operands)  # type: ignore[misc]
            else:
                tensors[step.name] = _moved(step.glue, *operands)
        outputs = tuple(tensors[layer.label] for layer in self.description.layers if layer.output)
        return outputs if len(outputs) > 1 else outputs[0]


def _input_rank(description: Description) -> int | None:
    """That of the first convolution's input, unless something reshapes it on the way."""
    for layer in description.layers:
        if layer.in_dim or layer.flatten or layer.operation == "linear":
            break
        if layer.has_weights:
            return operations.AXES[layer.operation] + 1
    return None


def best_draft(supply: Supply, possible: Sequence[tuple[Shape, ...]]) -> Draft:
    """For the first of the shapes that a sample may stand for that fits, or else for the likeliest."""
    description, rank = supply.description, _input_rank(supply.description)
    if len(possible[0]) != 1:
        raise InputError(f"{description.path}: a description has one input, and {len(possible[0])} were given.")
    shapes = sorted((shape for (shape,) in possible if len(shape) <= 3), key=lambda shape: len(shape) != rank)
    if not shapes:
        raise InputError(f"{description.path}: the chip takes (C, H, W) or (C, L), and the input is {possible[0][0]}.")
    drafts = []
    for shape in shapes:
        values.check_size(shape)
        drafts.append(Draft(description, supply, shape))
        if not drafts[-1].misfits:
            return drafts[-1]
    return drafts[0]


def _said(description: Description, misfit: Misfit) -> str:
    return f"{description.path}:{misfit.line}: layer {misfit.layer.label}: {misfit.cause} {misfit.remedy}".strip()


def _require_fit(draft: Draft) -> None:
    miscount, found = draft.supply.miscount(), draft.misfits[:1]
    if miscount:  # the first layer that its weights do not fit is near the one that is missing or spare
        found = [miscount, *(x for x in found if x.layer.index < miscount.layer.index)]
    if not found:
        return
    lines = [_said(draft.description, misfit) for misfit in found]
    first = next((node.op for node in draft.graph.nodes if isinstance(node.op, ops.Weighted)), None)
    if isinstance(first, ops.Conv) and draft.shape[0] != draft.shape[-1] == first.weight.shape[1] * first.groups:
        lines.append(f"The input, {draft.shape}, looks channels-last: pass --layout hwc, or move the channels first.")
    raise InputError("\n".join(lines))


def _copied_layers(description: Description, layer: Layer) -> list[Layer]:
    """The layers that computed the values which this one puts out; itself, unless it only moves them."""
    wanted, found = {layer.index}, []
    for earlier in reversed(description.layers):
        if earlier.index in wanted and (earlier.has_weights or earlier.eltwise or operations.pools(earlier)):
            found.append(earlier)
        elif earlier.index in wanted:
            wanted.update(earlier.in_sequences)
    return [] if INPUT in wanted else found


def _place_final_scales(draft: Draft) -> None:
    """The checkpoint has a final scale on the model's last layer, and the description may copy that layer's result."""
    description, outputs = draft.description, [x for x in draft.description.layers if x.output]
    sources = {layer.label: _copied_layers(description, layer) for layer in outputs}
    weightless = sorted({(x.index, x.label) for found in sources.values() for x in found if not x.has_weights})
    scales = draft.supply.weightless_scales()
    if len(scales) == len(weightless):
        for (_, label), scale in zip(weightless, scales):
            draft.modules[label].set_exponent(scale)
    elif scales:
        warn(f"{description.path}: the checkpoint's final scales of layers without weights match no output here.")
    moved = {label: {draft.modules[x.label].exponent for x in found} for label, found in sources.items()}
    for source in (x for found in sources.values() for x in found):
        draft.modules[source.label].set_exponent(0.0)
    for label, exponents in moved.items():
        if len(exponents) == 1:
            draft.modules[label].set_exponent(*exponents)
        elif exponents:
            parts = listing(x.label for x in reversed(sources[label]))
            warn(f"{description.path}: output {label} joins {parts}, whose final scales differ, so none is applied.")


def build_network(draft: Draft) -> DescribedNetwork:
    _require_fit(draft)
    _place_final_scales(draft)
    draft.supply.announce()
    return DescribedNetwork(draft).eval()
