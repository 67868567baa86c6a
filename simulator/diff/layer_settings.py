"""Compare the settings of a described step with those of the model's, and name the key to change."""

from collections.abc import Iterator

import numpy as np

from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.importer.description.misfits import written
from bittrue.simulator.diff.differences import Difference, Site
from bittrue.simulator.diff.sizes import as_2d, effective_steps

_ACTIVATE_VALUES = {"relu": "ReLU", "abs": "Abs", None: "None"}  # as a description spells them
_WIDE_BITS = 32


def weighted_op(node: Node) -> ops.Weighted:
    assert isinstance(node.op, ops.Weighted)
    return node.op


def _operation_name(op: ops.Weighted) -> str:
    """The value of the key `operation`."""
    if isinstance(op, ops.Conv):
        return f"conv{len(op.kernel)}d"
    return "convtranspose2d" if isinstance(op, ops.ConvTranspose) else "linear"


def _padding(op: ops.Weighted) -> Shape:
    """Before and after each axis that the operation has."""
    if isinstance(op, ops.Conv):
        return tuple(size for pair in op.padding for size in pair)
    if isinstance(op, ops.ConvTranspose):
        return (*op.padding, *op.padding)
    return (0,)


def _on_four_sides(padding: Shape) -> Shape:
    return (*padding, 0, 0, 0)[:4]


def _stride(op: ops.Weighted) -> Shape:
    return op.stride if isinstance(op, ops.Conv) else (1,)


def _dilation(op: ops.Weighted) -> Shape:
    return op.dilation if isinstance(op, ops.Conv) else (1,)


def _groups(op: ops.Weighted) -> int:
    return op.groups if isinstance(op, ops.Convolution) else 1


def _compare_padding(site: Site, described: ops.Weighted, modelled: ops.Weighted) -> Iterator[Difference]:
    actual = _padding(described)
    wanted = _padding(modelled)
    if _on_four_sides(actual) == _on_four_sides(wanted):
        return
    if written(actual) == written(wanted):  # the same number, on one axis here and on two there
        fix = f"Set operation: {_operation_name(modelled)}."
    elif len(set(wanted)) == 1:
        fix = f"Set pad: {wanted[0]}."
    else:
        fix = "Pad the model alike on all sides."
    yield site.contrast("padding", f"padding {written(actual)}", f"padding {written(wanted)}", fix, keys=["pad"])


def _compare_steps(
    site: Site, key: str, actual: Shape, wanted: Shape, *, actual_counts: Shape, wanted_counts: Shape
) -> Iterator[Difference]:
    """Of a stride or a dilation, where that has an effect."""
    if as_2d(actual) == as_2d(wanted):
        return
    if effective_steps(actual, actual_counts) == effective_steps(wanted, wanted_counts):
        return
    fix = f"Set {key}: {written(wanted)}."
    yield site.contrast(key, f"{key} {written(actual)}", f"{key} {written(wanted)}", fix, keys=[key])


def _compare_geometry(site: Site, described_node: Node, modelled_node: Node) -> Iterator[Difference]:
    described = weighted_op(described_node)
    modelled = weighted_op(modelled_node)
    if isinstance(described, ops.ConvTranspose) != isinstance(modelled, ops.ConvTranspose):
        wanted = _operation_name(modelled)
        fix = f"Set operation: {wanted}."
        yield site.contrast("operation", _operation_name(described), wanted, fix, keys=["operation"])
        return
    yield from _compare_padding(site, described, modelled)
    yield from _compare_steps(
        site,
        "stride",
        _stride(described),
        _stride(modelled),
        actual_counts=described_node.value.shape[1:],
        wanted_counts=modelled_node.value.shape[1:],
    )
    kernel = described.weight.shape[2:]
    yield from _compare_steps(
        site, "dilation", _dilation(described), _dilation(modelled), actual_counts=kernel, wanted_counts=kernel
    )
    if _groups(described) != _groups(modelled):
        fix = f"Set groups: {_groups(modelled)}."
        yield site.contrast(
            "groups", f"groups {_groups(described)}", f"groups {_groups(modelled)}", fix, keys=["groups"]
        )


def _output_bits(op: ops.Weighted) -> int:
    return op.rescale.bits if op.rescale else _WIDE_BITS


def _compare_width(site: Site, described: ops.Weighted, modelled: ops.Weighted) -> Iterator[Difference]:
    actual = _output_bits(described)
    wanted = _output_bits(modelled)
    if actual != wanted:
        fix = f"Set output_width: {wanted}." if wanted in (8, _WIDE_BITS) else "Leave this layer to the processor."
        yield site.contrast("width", f"an output of {actual} bits", f"one of {wanted}", fix, keys=["output_width"])


def _activation_text(value: str) -> str:
    return "no activation" if value == "None" else value


def _compare_activation(site: Site, modelled: ops.Weighted) -> Iterator[Difference]:
    actual = site.layer.activate or "None"
    wanted = _ACTIVATE_VALUES[modelled.rescale.activation if modelled.rescale else None]
    if actual != wanted:
        fix = f"Set activate: {wanted}."
        yield site.contrast("activation", _activation_text(actual), _activation_text(wanted), fix, keys=["activate"])


def _have_same_weights(first: ops.Weighted, second: ops.Weighted) -> bool:
    return np.array_equal(first.weight.ravel(), second.weight.ravel())


def have_same_parameters(first: ops.Weighted, second: ops.Weighted) -> bool:
    """The same weights and biases, whatever their shapes are."""
    return _have_same_weights(first, second) and np.array_equal(first.offsets, second.offsets)


def _quantization_fix(modelled: ops.Weighted) -> str:
    return f"Set quantization: {modelled.weight_bits}, or remove it."


def _parameter_difference(site: Site, described: ops.Weighted, modelled: ops.Weighted) -> Difference | None:
    if have_same_parameters(described, modelled):
        return None
    if described.bias is None and _have_same_weights(described, modelled):
        return site.contrast("bias", "no bias", "one", "Leave the layer out of --no-bias, or train it without one.")
    if described.weight_bits != modelled.weight_bits:
        actual = f"{described.weight_bits}-bit weights"
        wanted = f"{modelled.weight_bits}-bit ones"
        return site.contrast("weights", actual, wanted, _quantization_fix(modelled), keys=["quantization"])
    if _operation_name(described) != _operation_name(modelled) or _groups(described) != _groups(modelled):
        return None  # the same weights are then laid out differently
    fix = "Compare them on the quantized checkpoint, which bittrue quantize --model makes."
    return site.difference("weights", "its weights or biases are not the model's.", fix, keys=["weight_source"])


def _shift_difference(site: Site, described: ops.Weighted, modelled: ops.Weighted) -> Difference | None:
    if described.rescale is None or modelled.rescale is None:
        return None
    actual = described.rescale.total_shift
    wanted = modelled.rescale.total_shift
    if actual == wanted:
        return None
    if described.weight_bits == modelled.weight_bits or site.layer.output_shift is not None:
        fix = f"Set output_shift: {wanted - 8 + described.weight_bits}, or remove it."
    elif site.layer.quantization:
        fix = _quantization_fix(modelled)
    else:
        fix = f"Set quantization: {modelled.weight_bits}."
    keys = ["output_shift", "quantization", "weight_source"]
    return site.contrast("shift", f"a total shift of {actual}", f"a total shift of {wanted}", fix, keys=keys)


def compare_weighted(
    site: Site, described_node: Node, modelled_node: Node, *, has_right_weights: bool
) -> Iterator[Difference]:
    """Without `has_right_weights`, the layer got another layer's, which is reported elsewhere."""
    described = weighted_op(described_node)
    modelled = weighted_op(modelled_node)
    yield from _compare_geometry(site, described_node, modelled_node)
    yield from _compare_width(site, described, modelled)
    yield from _compare_activation(site, modelled)
    if has_right_weights:
        difference = _parameter_difference(site, described, modelled) or _shift_difference(site, described, modelled)
        if difference:
            yield difference


def _pooling_text(op: ops.Pool | None) -> str:
    if op is None:
        return "no pooling"
    kind = "max" if op.kind == "max" else "average"
    text = f"{kind} pooling of {written(op.window)} with stride {written(op.stride)}"
    if max(op.dilation) > 1:
        text += f" and dilation {written(op.dilation)}"
    return text


def _pooling_keys(op: ops.Pool) -> dict[str, Shape]:
    return {f"{op.kind}_pool": op.window, "pool_stride": op.stride, "pool_dilation": op.dilation}


def _pooling_keys_to_set(described: ops.Pool | None, modelled: ops.Pool) -> dict[str, Shape]:
    wanted = _pooling_keys(modelled)
    if described is not None:
        actual = _pooling_keys(described)
        return {key: sizes for key, sizes in wanted.items() if actual.get(key) != sizes}
    if max(modelled.dilation) == 1:  # the default
        del wanted["pool_dilation"]
    return wanted


def pooling_difference(site: Site, described: ops.Pool | None, modelled: ops.Pool | None) -> Difference:
    """For poolings that differ. None stands for a side that does not pool."""
    keys = ["max_pool", "avg_pool", "pool_stride"]
    fix = "Remove the pooling."
    if modelled is not None:
        to_set = _pooling_keys_to_set(described, modelled)
        settings = " and ".join(f"{key}: {written(sizes)}" for key, sizes in to_set.items())
        if described is not None and described.kind != modelled.kind:
            fix = f"Set {settings} in place of {described.kind}_pool."
        else:
            fix = f"Set {settings}."
            keys = [*to_set, *keys]
    return site.contrast("pooling", _pooling_text(described), _pooling_text(modelled), fix, keys=keys)


def _rows_text(crop: ops.Take | None) -> str:
    return f"rows {crop.indices[0]} to {crop.indices[-1]}" if crop else "all rows"


def cropping_difference(site: Site, described: ops.Take | None, modelled: ops.Take | None, rows: int) -> Difference:
    """For runs of rows that differ. None stands for a side that takes all. The model's tensor has `rows` in all."""
    fix = "Remove in_crop."
    if modelled is not None:
        fix = f"Set in_crop: [{modelled.indices[0]}, {rows - 1 - modelled.indices[-1]}]."
    message = f"the description takes {_rows_text(described)}, and the model {_rows_text(modelled)}."
    return site.difference("crop", message, fix, keys=["in_crop"])
