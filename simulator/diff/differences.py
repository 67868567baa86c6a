"""How a description's layer differs from the model's, in words, with the key to change."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.importer.description.misfits import written
from bittrue.simulator.diff.terms import as_image, effective
from bittrue.targets.max7800x.description import Layer

_ACTIVATIONS = {"relu": "ReLU", "abs": "Abs", None: "None"}


@dataclass(frozen=True)
class Difference:
    kind: str
    layer: str  # of the description
    model_layer: str | None
    line: int
    message: str
    fix: str


@dataclass(frozen=True)
class Site:
    """Where differences are being looked for."""

    layer: Layer
    model_layer: str | None

    def say(self, kind: str, keys: str, message: str, fix: str) -> Difference:
        """`keys` are those that may be to blame, the likeliest first."""
        return Difference(kind, self.layer.label, self.model_layer, self.layer.line_of(*keys.split()), message, fix)

    def contrast(self, kind: str, keys: str, described: object, modelled: object, fix: str) -> Difference:
        return self.say(kind, keys, f"the description has {described}, and the model has {modelled}.", fix)


def _kind(op: ops.Weighted) -> str:
    if isinstance(op, ops.Conv):
        return f"conv{len(op.kernel)}d"
    return "convtranspose2d" if isinstance(op, ops.ConvTranspose) else "linear"


def _padding(op: ops.Weighted) -> Shape:
    """Before and after each axis that the operation has."""
    if isinstance(op, ops.Conv):
        return tuple(size for pair in op.padding for size in pair)
    return op.padding * 2 if isinstance(op, ops.ConvTranspose) else (0,)


def _geometry(site: Site, ours: Node, theirs: Node) -> Iterator[Difference]:
    a, b = ours.op, theirs.op
    assert isinstance(a, ops.Weighted) and isinstance(b, ops.Weighted)
    if isinstance(a, ops.ConvTranspose) != isinstance(b, ops.ConvTranspose):
        yield site.contrast("operation", "operation", _kind(a), _kind(b), f"Set operation: {_kind(b)}.")
        return
    first, second = _padding(a), _padding(b)
    if (*first, 0, 0, 0)[:4] != (*second, 0, 0, 0)[:4]:
        fix = f"Set pad: {second[0]}." if len(set(second)) == 1 else "Pad the model alike on all sides."
        fix = f"Set operation: {_kind(b)}." if written(first) == written(second) else fix
        yield site.contrast("padding", "pad", f"padding {written(first)}", f"padding {written(second)}", fix)
    extents = {"stride": (ours.value.shape[1:], theirs.value.shape[1:]), "dilation": (a.weight.shape[2:],) * 2}
    for key, (our_extent, their_extent) in extents.items():
        first, second = getattr(a, key, (1,)), getattr(b, key, (1,))
        if as_image(first) != as_image(second) and effective(first, our_extent) != effective(second, their_extent):
            fix = f"Set {key}: {written(second)}."
            yield site.contrast(key, key, f"{key} {written(first)}", f"{key} {written(second)}", fix)
    if (groups := getattr(a, "groups", 1)) != (wanted := getattr(b, "groups", 1)):
        yield site.contrast("groups", "groups", f"groups {groups}", f"groups {wanted}", f"Set groups: {wanted}.")


def same_parameters(a: ops.Op, b: ops.Op) -> bool:
    assert isinstance(a, ops.Weighted) and isinstance(b, ops.Weighted)
    return np.array_equal(a.weight.ravel(), b.weight.ravel()) and np.array_equal(a.offsets, b.offsets)


def _numbers(site: Site, a: ops.Weighted, b: ops.Weighted) -> Iterator[Difference]:
    """Of two layers that stand for the same one in the checkpoint."""
    same, bits = same_parameters(a, b), f"Set quantization: {b.weight_bits}, or remove it."
    if not same and a.bias is None and np.array_equal(a.weight.ravel(), b.weight.ravel()):
        yield site.contrast("bias", "", "no bias", "one", "Leave the layer out of --no-bias, or train it without one.")
    elif not same and a.weight_bits != b.weight_bits:
        yield site.contrast(
            "weights", "quantization", f"{a.weight_bits}-bit weights", f"{b.weight_bits}-bit ones", bits
        )
    elif not same and (_kind(a), getattr(a, "groups", 1)) == (_kind(b), getattr(b, "groups", 1)):
        fix = "Compare them on the quantized checkpoint, which bittrue quantize --model makes."
        yield site.say("weights", "weight_source", "its weights or biases are not the model's.", fix)
    elif a.rescale and b.rescale and a.rescale.total_shift != b.rescale.total_shift:
        fix = f"Set output_shift: {b.rescale.total_shift - 8 + a.weight_bits}, or remove it."
        if a.weight_bits != b.weight_bits and site.layer.output_shift is None:
            fix = bits if site.layer.quantization else f"Set quantization: {b.weight_bits}."
        shifts = (f"a total shift of {step.total_shift}" for step in (a.rescale, b.rescale))
        yield site.contrast("shift", "output_shift quantization weight_source", next(shifts), next(shifts), fix)


def of_weighted(site: Site, ours: Node, theirs: Node, own_weights: bool) -> Iterator[Difference]:
    """`ours` is the description's. Without `own_weights` it has another layer's, which is said elsewhere."""
    a, b = ours.op, theirs.op
    assert isinstance(a, ops.Weighted) and isinstance(b, ops.Weighted)
    yield from _geometry(site, ours, theirs)
    width, wanted_width = (op.rescale.bits if op.rescale else 32 for op in (a, b))
    if width != wanted_width:
        fix = f"Set output_width: {wanted_width}." if wanted_width in (8, 32) else "Leave this layer to the processor."
        yield site.contrast("width", "output_width", f"an output of {width} bits", f"one of {wanted_width}", fix)
    activation, wanted = site.layer.activate or "None", _ACTIVATIONS[b.rescale.activation if b.rescale else None]
    if activation != wanted:
        described, modelled = ("no activation" if x == "None" else x for x in (activation, wanted))
        yield site.contrast("activation", "activate", described, modelled, f"Set activate: {wanted}.")
    if own_weights:
        yield from _numbers(site, a, b)


def _pool_text(op: ops.Pool | None) -> str:
    if op is None:
        return "no pooling"
    dilation = f" and dilation {written(op.dilation)}" if max(op.dilation) > 1 else ""
    kind = "max" if op.kind == "max" else "average"
    return f"{kind} pooling of {written(op.window)} with stride {written(op.stride)}{dilation}"


def of_pooling(site: Site, ours: ops.Pool | None, theirs: ops.Pool | None) -> Difference:
    keys, fix = "max_pool avg_pool pool_stride", "Remove the pooling."
    if theirs is not None:
        wanted = {f"{theirs.kind}_pool": theirs.window, "pool_stride": theirs.stride}
        wanted |= {"pool_dilation": theirs.dilation} if max(theirs.dilation) > 1 else {}
        if ours is not None:
            found = {f"{ours.kind}_pool": ours.window, "pool_stride": ours.stride, "pool_dilation": ours.dilation}
            wanted = {k: x for k, x in {**wanted, "pool_dilation": theirs.dilation}.items() if found.get(k) != x}
        keys = f"{' '.join(wanted)} {keys}" if ours is None or ours.kind == theirs.kind else keys
        instead = f" in place of {ours.kind}_pool" if ours and ours.kind != theirs.kind else ""
        fix = f"Set {' and '.join(f'{key}: {written(sizes)}' for key, sizes in wanted.items())}{instead}."
    return site.contrast("pooling", keys, _pool_text(ours), _pool_text(theirs), fix)


def of_cropping(site: Site, ours: ops.Take | None, theirs: ops.Take | None, rows: int) -> Difference:
    """Both take a run of rows; the model's tensor has so many."""
    described, modelled = (f"rows {x.indices[0]} to {x.indices[-1]}" if x else "all rows" for x in (ours, theirs))
    fix = f"Set in_crop: [{theirs.indices[0]}, {rows - 1 - theirs.indices[-1]}]." if theirs else "Remove in_crop."
    return site.say("crop", "in_crop", f"the description takes {described}, and the model {modelled}.", fix)
