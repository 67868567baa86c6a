"""The planner's entry point: `plan` runs its stages in order. The package's docstring lists them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import partial

from bittrue.exporter.description import fusing, grouping, naming, search, writing
from bittrue.exporter.description.annealing import Plan
from bittrue.exporter.description.chip import as_image
from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.fusion_limits import FusionLimits
from bittrue.exporter.description.planned_layers import PlannedLayer, has_binary_weights
from bittrue.exporter.description.weights import CheckpointWeights, checkpoint_weights, weight_owners
from bittrue.files import UnsupportedError, listing, sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.graph.model import Model
from bittrue.graph.passes.glue_folding import with_glue_folded
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.devices import device_of


@dataclass(frozen=True, kw_only=True)
class Planned:
    """All that is needed to write a description, its checkpoint and its sample."""

    plan: Plan
    input_shape: Shape  # in which the generator wants the sample
    reshapes_input: bool  # whether that is another shape than the model's
    weights: dict[str, CheckpointWeights]  # by the layer's name, in the order of the description
    final_scales: dict[str, int]  # the exponent of each output that has one
    host: tuple[str, ...]  # sentences on what is left to the firmware

    def text(self, arch: str, remarks: tuple[str, ...] = ()) -> str:
        """The description. The remarks become comments at its top."""
        return writing.description_text(self.plan, arch, (*remarks, *self.host), self.reshapes_input)


def unplannable(model: Model) -> str | None:
    """Why the planner cannot take the model, whether or not the chip could. None if it can."""
    if device_of(model).capacity is None:
        return f"bittrue does not know the memories of the {model.target.name}"
    if len(model.input_shapes) != 1:
        return f"a description has one input, and the model has {len(model.input_shapes)}"
    if isinstance(model, Described) and model.description.buffer:
        return "bittrue does not place rolling buffers"
    return None


def plan(model: Model, shares_weights: bool = True) -> Planned:
    """Plan a description for a model whose operations are each within the device's limits, or raise `NoFitError`.

    Without `shares_weights`, layers get their own weights even if those are equal now, so that training can part them.
    """
    reason = unplannable(model)
    if reason:
        raise UnsupportedError(
            f"{reason}, so no description can be written. Write it by hand, and check it with inspect."
        )
    capacity = device_of(model).capacity
    assert capacity
    is_max78002 = capacity.memory.second_generation

    weights_key = partial(_weights_key, model, shares_weights)
    fused = fusing.fuse(with_glue_folded(model.graph), FusionLimits(is_max78002), weights_key)
    network = grouping.group(fused.network_input, fused.layers, has_read_gap=is_max78002)
    layers = network.layers
    naming.give_unique_names(layers)
    _keep_one_kind_of_single_bits(layers)
    _require_layer_count(layers, capacity.layers)
    placed = search.place(network, capacity)

    model_shape = model.input_shapes[0]
    loaded_shape = network.network_input.shape
    reshapes_input = loaded_shape != as_image(model_shape)
    is_1d = len(model_shape) == 2 and not reshapes_input  # the generator wants such a sample without a column axis
    owners = weight_owners(layers)
    return Planned(
        plan=placed,
        input_shape=model_shape if is_1d else loaded_shape,
        reshapes_input=reshapes_input,
        weights={layer.name: checkpoint_weights(layer.op) for layer in layers if layer.op and owners[layer] is layer},
        final_scales={layer.name: layer.final_exponent for layer in layers if layer.final_exponent},
        host=_host_remarks(model, network, fused.host_steps, reshapes_input),
    )


def _weights_key(model: Model, shares_weights: bool, node: Node) -> Hashable:
    """Equal for two nodes if their layers can use one copy of the weights."""
    if not shares_weights:
        return node.name
    op = node.op
    assert isinstance(op, ops.Weighted)
    dilation = op.dilation if isinstance(op, ops.Conv) else None
    # A description without a checkpoint has placeholders for weights. Only a weight_source makes two of those equal.
    weight_source = None
    if isinstance(model, Described) and model.is_blank:
        weight_source = model.description.sharing(model.origins[node.name])[-1].index
    return type(op).__name__, op.weight.shape, op.weight.tobytes(), op.weight_bits, dilation, weight_source


def _keep_one_kind_of_single_bits(layers: list[PlannedLayer]) -> None:
    """The chip cannot mix binary weights with 1-bit weights of -1 and 0, so those are then stored in 2 bits."""
    if not any(layer.op and has_binary_weights(layer.op) for layer in layers):
        return
    for layer in layers:
        if layer.op and layer.op.weight_bits == 1 and not has_binary_weights(layer.op):
            layer.op = replace(layer.op, weight_bits=2)


def _require_layer_count(layers: list[PlannedLayer], limit: int) -> None:
    if len(layers) > limit:
        added = sum(1 for layer in layers if layer.why_added)
        cause = f"the network takes {len(layers)} layers, {added} of them added, and the chip runs {limit}."
        raise NoFitError(layers[limit].name, cause, "Remove layers, or skip connections.")


def _host_remarks(
    model: Model, network: grouping.GroupedNetwork, host_steps: list[str], reshapes_input: bool
) -> tuple[str, ...]:
    remarks = []
    if reshapes_input:
        shape = sizes_text(network.network_input.shape)
        remarks.append(f"The host loads the input as {shape}, with its values in the same order.")

    outputs = [layer for layer in network.layers if layer.is_output]
    opening = "The chip puts out, in this order" if len(outputs) > 1 else "The chip puts out"
    remarks.append(f"{opening}: {', '.join(map(_output_in_words, outputs))}.")
    for output in outputs:
        if output.final_exponent:
            remarks.append(f"The host multiplies {output.name} by 2^{output.final_exponent}, its final scale.")

    remaining_steps = [*host_steps, str(model.tail)] if model.tail else host_steps
    if remaining_steps:
        remarks.append(f"The host does the rest, as the model does: {listing(remaining_steps)}.")
    return tuple(remarks)


def _output_in_words(output: PlannedLayer) -> str:
    width = ", 32-bit" if output.is_wide else ""
    return f"{output.name} ({sizes_text(output.shape)}{width})"
