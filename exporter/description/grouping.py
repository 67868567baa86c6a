"""Which tensors must lie together in memory, and how their processors relate.

The chip moves no data to add or concatenate tensors. Their writers must put them where the reader expects them, so the
sources of such a layer form a *group*: they share one stretch of data memory, and each has its `Position` in it.
A tensor is written once, in one layout. If its readers need different layouts, a layer that copies it is added.

Some tensors also cannot choose their processors freely. The members of a group lie at fixed distances from each other,
and a passthrough layer writes to the processors that it reads. Such tensors are *tied*, and the search moves each set
of tied tensors as one.

A `PlannedLayer` also stands for the tensor that it writes. `chip.py` explains passes, instances and lanes.
"""

from dataclasses import dataclass, replace

from bittrue.exporter.description.chip import PROCESSORS, processor_count
from bittrue.exporter.description.concatenation import part_places
from bittrue.exporter.description.errors import NoFitError
from bittrue.exporter.description.planned_layers import LayerInput, PlannedLayer

_CANNOT_MOVE = "a passthrough layer cannot move data to other processors"

Group = tuple[PlannedLayer, ...]


@dataclass(frozen=True)
class Position:
    """A tensor's place within its group. A tensor that is only read alone is a group of one."""

    group: Group
    word: int = 0  # its first word, counted from the group's start
    gap: int = 0  # its write_gap: the words that it leaves to the others after each of its own
    processor: int = 0  # its first processor, counted from the group's first


@dataclass(frozen=True)
class Tie:
    """A tensor's place within its set of tied tensors."""

    tied_set: PlannedLayer  # one member stands for the whole set
    processor: int  # the tensor's first processor, counted from the set's first


@dataclass(frozen=True)
class GroupedNetwork:
    network_input: PlannedLayer
    layers: list[PlannedLayer]
    positions: dict[PlannedLayer, Position]  # these two cover the input and every layer
    ties: dict[PlannedLayer, Tie]


def group(network_input: PlannedLayer, layers: list[PlannedLayer], has_read_gap: bool) -> GroupedNetwork:
    """The given layers are changed in place. `has_read_gap` says whether a layer can skip words as it reads."""
    layers, positions = _form_groups(layers, has_read_gap)
    ties = {}
    for tensor in (network_input, *layers):
        positions.setdefault(tensor, Position(group=(tensor,)))
        ties[tensor] = Tie(tied_set=tensor, processor=0)
    for tensor, position in positions.items():
        _try_to_tie(ties, position.group[0], tensor, distance=position.processor)

    # A layer without weights is a passthrough. If it cannot be tied to its source, it gets identity weights.
    for layer in layers:
        if layer.op is not None or _try_to_tie(ties, layer.input.sources[0], layer, distance=0):
            continue
        if layer.input.eltwise:  # not every element-wise layer can take weights, so start again with two layers
            return group(network_input, _with_separate_move(layers, layer), has_read_gap)
        layer.make_identity(_CANNOT_MOVE)

    for layer in layers:
        if layer.is_depthwise:  # it is faster on the same processors, but does not need them
            _try_to_tie(ties, layer.input.sources[0], layer, distance=0)
    return GroupedNetwork(network_input, layers, positions, ties)


def _layout_key(layer_input: LayerInput) -> tuple[Group, bool]:
    """Layers for which this is equal expect their sources in the same layout."""
    return layer_input.sources, bool(layer_input.eltwise)


def _form_groups(
    layers: list[PlannedLayer], has_read_gap: bool
) -> tuple[list[PlannedLayer], dict[PlannedLayer, Position]]:
    """The layers with the copies that they need, and the positions in all groups of several tensors."""
    with_copies: list[PlannedLayer] = []
    positions: dict[PlannedLayer, Position] = {}
    groups: dict[tuple[Group, bool], Group] = {}
    for layer in layers:
        layout = _layout_key(layer.input)
        if len(layer.input.sources) > 1 and layout not in groups:
            wanted_positions = _source_positions(layer)
            all_layers = [*layers, *with_copies]
            members: list[PlannedLayer] = []
            for source, position in zip(layer.input.sources, wanted_positions):
                is_in_a_group = source in positions or source in members
                if is_in_a_group or not _can_be_written_at(position, source, all_layers, has_read_gap):
                    copy = _copy_for(layer, source)
                    with_copies.append(copy)
                    members.append(copy)
                else:
                    members.append(source)
            groups[layout] = tuple(members)
            for member, position in zip(members, wanted_positions):
                positions[member] = replace(position, group=groups[layout])
        if layout in groups:
            layer.input = replace(layer.input, sources=groups[layout])
        with_copies.append(layer)
    return with_copies, positions


def _copy_for(reader: PlannedLayer, source: PlannedLayer) -> PlannedLayer:
    reason = f"a copy in the layout that the {reader.input.eltwise or 'concatenation'} reads"
    return PlannedLayer(f"{source.name}_copy", source.as_input, source.shape, why_added=reason)


def _source_positions(reader: PlannedLayer) -> list[Position]:
    """Where a layer with several sources expects each of them."""
    parts = reader.input.sources
    count = len(parts)
    if reader.input.eltwise:  # the operands are interleaved, word by word
        return [Position(parts, word=index, gap=count - 1) for index in range(count)]

    part_channels = parts[0].channels
    places = part_places(count, part_channels, is_one_pixel=reader.input.shape[1:] == (1, 1))
    if places is None:
        pass_channels = processor_count(reader.input.channels)
        cause = (
            f"it reads {count} parts of {part_channels} channels, which cannot be written as passes of {pass_channels}."
        )
        remedy = "Use parts of 16, 32 or 64 channels that fill their passes, and train again."
        raise NoFitError(reader.name, cause, remedy)
    return [Position(parts, place.word, place.gap, place.processor) for place in places]


def _can_be_written_at(
    position: Position, source: PlannedLayer, layers: list[PlannedLayer], has_read_gap: bool
) -> bool:
    """Whether the source itself can take this position. If not, a copy of it does."""
    if source.is_network_input or source.writes_leading_junk:
        return False
    if position.gap == 0:
        return True
    if source.is_output or source.is_folded:
        return False
    layouts = {_layout_key(layer.input) for layer in layers}
    has_other_readers = sum(sources.count(source) for sources, _ in layouts) > 1
    if not has_other_readers:
        return True
    # The other readers have to skip the gaps.
    sole_source_of = [layer for layer in layers if layer.input.sources == (source,)]
    can_all_skip = not any(layer.is_folded or layer.flattens for layer in sole_source_of)
    return has_read_gap and source.channels <= PROCESSORS and can_all_skip


def _try_to_tie(ties: dict[PlannedLayer, Tie], first: PlannedLayer, second: PlannedLayer, distance: int) -> bool:
    """Let `second` start `distance` processors after `first`, by merging their sets.

    Returns False, and changes nothing, if that contradicts earlier ties or needs more processors than there are.
    """
    first_tie = ties[first]
    second_tie = ties[second]
    if first_tie.tied_set is second_tie.tied_set:
        return second_tie.processor - first_tie.processor == distance

    shift_of_second_set = first_tie.processor + distance - second_tie.processor
    starts = {}
    for tensor, tie in ties.items():
        if tie.tied_set is first_tie.tied_set:
            starts[tensor] = tie.processor
        elif tie.tied_set is second_tie.tied_set:
            starts[tensor] = tie.processor + shift_of_second_set
    lowest = min(starts.values())
    stop = max(start + processor_count(tensor.channels) for tensor, start in starts.items())
    if stop - lowest > PROCESSORS:
        return False
    for tensor, start in starts.items():
        ties[tensor] = Tie(first_tie.tied_set, start - lowest)
    return True


def _with_separate_move(layers: list[PlannedLayer], layer: PlannedLayer) -> list[PlannedLayer]:
    """Split a layer in two: a new one does its work, and it becomes an identity that moves the result."""
    worker = PlannedLayer(layer.name, layer.input, layer.shape)
    layer.name = f"{layer.name}_moved"
    layer.input = worker.as_input
    layer.make_identity(_CANNOT_MOVE)
    index = layers.index(layer)
    return [*layers[:index], worker, *layers[index:]]
