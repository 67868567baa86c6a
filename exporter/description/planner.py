"""The planner's steps in a row."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace

from bittrue.exporter.description import arranging, cutting, search, writing
from bittrue.exporter.description.entries import Entry, NoFitError, image
from bittrue.files import UnsupportedError, listing, sizes_text
from bittrue.files.values import Shape
from bittrue.graph import ops
from bittrue.graph.graph import Node
from bittrue.graph.model import Model
from bittrue.graph.passes.glue_folding import with_glue_folded
from bittrue.targets.max7800x.described import Described
from bittrue.targets.max7800x.devices import device_of


@dataclass(frozen=True)
class Planned:
    plan: search.Plan
    input_shape: Shape  # as the generator wants the sample
    reshapes_input: bool
    weights: dict[str, writing.Weights]  # in the order of the description
    final_scales: dict[str, int]
    host: tuple[str, ...]  # what is left to the firmware

    def text(self, arch: str, remarks: tuple[str, ...] = ()) -> str:
        return writing.text_of(self.plan, arch, (*remarks, *self.host), self.reshapes_input)


def unplannable(model: Model) -> str | None:
    """Why the planner cannot take the model, whether or not the chip could."""
    if device_of(model).capacity is None:
        return f"bittrue does not know the memories of the {model.target.name}"
    if len(model.input_shapes) != 1:
        return f"a description has one input, and the model has {len(model.input_shapes)}"
    return (
        "bittrue does not place rolling buffers" if isinstance(model, Described) and model.description.buffer else None
    )


def _with_one_kind_of_single_bits(entries: list[Entry]) -> None:
    """Weights of -1 and 0 cannot stand beside binary ones, unless they are stored in 2 bits."""
    narrow = [(x, x.op) for x in entries if x.op and x.op.weight_bits == 1]
    for entry, op in narrow if any(op.weight.max() > 0 for _, op in narrow) else ():
        entry.op = op if op.weight.max() > 0 else replace(op, weight_bits=2)


def _host(model: Model, cut: cutting.Cut, entries: list[Entry], reshapes_input: bool) -> Iterator[str]:
    outputs = [entry for entry in entries if entry.is_output]
    if reshapes_input:
        yield f"The host loads the input as {sizes_text(cut.source.shape)}, with its values in the same order."
    described = ", ".join(f"{x.name} ({sizes_text(x.shape)}{', 32-bit' * x.is_wide})" for x in outputs)
    yield f"The chip puts out{', in this order' * (len(outputs) > 1)}: {described}."
    for entry in (entry for entry in outputs if entry.exponent):
        yield f"The host multiplies {entry.name} by 2^{entry.exponent}, its final scale."
    if steps := [*cut.host_steps, *([str(model.tail)] if model.tail else [])]:
        yield f"The host does the rest, as the model does: {listing(steps)}."


def plan(model: Model, shares_weights: bool = True) -> Planned:
    """Each operation must be within the device's limits."""
    capacity = device_of(model).capacity
    if (reason := unplannable(model)) or not capacity:
        raise UnsupportedError(
            f"{reason}, so no description can be written. Write it by hand, and check it with inspect."
        )

    def weights_of(node: Node) -> Hashable:
        op = node.op
        assert isinstance(op, ops.Weighted)
        blank = (
            isinstance(model, Described)
            and model.is_blank
            and model.description.sharing(model.origins[node.name])[-1].index + 1
        )
        return (
            type(op).__name__,
            op.weight.shape,
            op.weight.tobytes(),
            op.weight_bits,
            getattr(op, "dilation", None),
            blank if shares_weights else node.name,
        )

    cut = cutting.cut(with_glue_folded(model.graph), device_of(model), weights_of)
    arrangement = arranging.arrange(cut, has_read_gap=capacity.memory.second_generation)
    entries = arrangement.entries
    writing.name_entries(entries)
    _with_one_kind_of_single_bits(entries)
    if len(entries) > capacity.layers:
        added = sum(bool(entry.reason) for entry in entries)
        cause = f"the network takes {len(entries)} layers, {added} of them added, and the chip runs {capacity.layers}."
        raise NoFitError(entries[capacity.layers].name, cause, "Remove layers, or skip connections.")
    placed, reshapes = search.place(arrangement, capacity), cut.source.shape != image(model.input_shapes[0])
    weights = {
        x.name: writing.weights_of(x.op) for x, owner in writing.weight_sources(entries).items() if x is owner and x.op
    }
    scales = {entry.name: entry.exponent for entry in entries if entry.exponent}
    shape = cut.source.shape if reshapes or len(model.input_shapes[0]) != 2 else model.input_shapes[0]
    return Planned(placed, shape, reshapes, weights, scales, tuple(_host(model, cut, entries, reshapes)))
