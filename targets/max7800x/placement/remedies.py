"""Values that mend a fault, found by trying them."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from bittrue.targets.max7800x.description import BUFFER, INPUT
from bittrue.targets.max7800x.placement import streaming
from bittrue.targets.max7800x.placement.data_memory import buffer_layout
from bittrue.targets.max7800x.placement.layout import LANES, PROCESSORS, lowest, mask_text, members, processors_for
from bittrue.targets.max7800x.placement.steps import Fault, Network, Step

Edit = Mapping[tuple[int, str], int | str | None]  # by layer and key; None removes the key
_FIELDS = {"processors": "mask", "output_processors": "out_mask", "in_offset": "in_offset", "out_offset": "out_offset"}
_MOST_TRIALS = 400
_WORK = 4 * 10**8  # values to follow in all trials together, which bounds their time


def applied(network: Network, edit: Edit) -> Network:
    layers = list(network.description.layers)
    for (index, key), value in edit.items():
        layers[index] = replace(layers[index], **{key: value}, written={**layers[index].written, key: (key, value)})  # type: ignore[arg-type]
    return Network(network.model, replace(network.description, layers=tuple(layers)))


def _fewest(network: Network, edit: Edit) -> Edit:
    """The keys to write for these values to hold, and for no other default to change."""
    wanted = {(x.layer.index, key): getattr(x, name) for x in network.steps for key, name in _FIELDS.items()} | dict(
        edit
    )

    def unmet(trial: Network, keys: tuple[str, ...]) -> Edit:
        found = {(i, key): getattr(trial.steps[i], _FIELDS[key]) for i, key in wanted if key in keys}
        return {at: wanted[at] for at, value in found.items() if value != wanted[at]}

    others = {
        (i, key): x
        for (i, key), x in edit.items()
        if key not in _FIELDS and (getattr(network.steps[i].layer, key) or 0) != (x or 0)
    }
    first = {**unmet(network, ("processors", "out_offset")), **others}
    return {**first, **unmet(applied(network, first), ("output_processors", "in_offset"))}


def _together(network: Network, index: int) -> tuple[set[int], list[Step]]:
    """The layers whose results lie in one arrangement with this one's, and those that read any of them."""
    writers = {index}
    while True:
        readers = [step for step in network.steps if writers & {*step.layer.in_sequences}]
        if (more := {i for step in readers for i in step.layer.in_sequences}) <= writers:
            return writers, readers
        writers |= more


def _agreements(network: Network, step: Step) -> Iterator[Edit]:
    """Let a layer read where its sources write, or them write where it reads."""
    index, buffer = step.layer.index, buffer_layout(network)
    if buffer and (step.layer.buffer_shift or step.layer.buffer_insert):
        frame = buffer.pixels - step.layer.buffer_insert if step.layer.buffer_insert else 0
        yield {
            (index, "out_offset"): 4 * (buffer.start + frame * buffer.pixel_step),
            (index, "output_processors"): buffer.mask,
        }
    if buffer and BUFFER in step.layer.in_sequences:
        start = buffer.start + step.layer.buffer_shift * buffer.pixel_step
        yield {(index, "in_offset"): 4 * start, (index, "processors"): buffer.mask}
    if step.layer.in_sequences == (INPUT,) and index:
        yield {(index, "in_offset"): network.steps[0].in_offset, (index, "processors"): network.steps[0].mask}
    if min(step.layer.in_sequences) < 0:
        return
    sources = [network.steps[i] for i in step.layer.in_sequences]
    first, gap = sources[0], sources[0].layer.write_gap or 0
    crop = 4 * step.layer.in_crop[0] * first.result[2] * first.output.pixel_step
    union = sum({1 << x for source in sources for x in members(source.out_mask)})
    reading = {(index, "in_offset"): min(x.out_offset for x in sources) + crop, (index, "processors"): union}
    yield reading
    yield {**reading, (index, "read_gap"): gap if len(sources) == 1 else 0}
    writing: dict[tuple[int, str], int] = {}
    own, start = members(step.mask), step.in_offset - crop
    side_by_side = step.operands == 1 and sum(x.result[0] for x in sources) == step.shape[0] <= PROCESSORS
    in_a_row = step.operands == 1 and len(sources) > 1 and first.result[0] == step.shape[0]
    for source in sources:
        at, count = source.layer.index, source.result[0]
        writing[at, "output_processors"] = sum(1 << x for x in own[:count]) or 1 if side_by_side else step.mask
        writing[at, "out_offset"] = start
        writing[at, "write_gap"] = (step.layer.read_gap or 0) if side_by_side or in_a_row else len(sources) - 1
        own = own[count:]
        start += 0 if side_by_side else 4 * source.output.pixels * source.out_passes if in_a_row else 4
    yield writing


def _moves(network: Network, index: int) -> Iterator[Edit]:
    """Put a result, or the input, at another offset."""
    writers, readers = _together(network, index)
    if BUFFER in writers:
        return
    steps, size = network.steps, network.capacity.tensor_words
    own = [steps[0].loaded(steps[0].operands - 1) if i == INPUT else steps[i].written for i in writers]
    start = min(steps[0].loaded().start if i == INPUT else steps[i].written.start for i in writers)
    length = max(x.stop for x in own) - start
    rings = streaming.rings(network)
    length = next((x.words + 1 for x in rings if x.step.layer.index == index + 1), length)
    spans = [(x.start, x.stop) for x in (steps[0].loaded(), buffer_layout(network), *(y.written for y in steps)) if x]
    spans += [(x.start - 1, x.start + x.words + 1) for x in rings]
    starts = [0, size // 2, *sorted({-(-b // 64) * 64 for _, b in spans}), size - length]
    starts += [*sorted({b for _, b in spans}), *(a - length for a, _ in spans)]
    if index >= 0:  # on its own input, far enough ahead
        step = steps[index]
        starts.append(
            step.in_offset // 4 - step.output.pixel_step * (step.padding[0] * step.out_grid[1] + step.padding[1] + 1)
        )
    for new in dict.fromkeys(x for x in starts if 0 <= x <= size - length):
        edit = {(i, "out_offset"): steps[i].out_offset // 4 * 4 + 4 * (new - start) for i in writers if i >= 0}
        yield edit | {(x.layer.index, "in_offset"): x.in_offset // 4 * 4 + 4 * (new - start) for x in readers}


def _other_processors(network: Network, index: int) -> Iterator[Edit]:
    """Put a result that is read alone, or the input, on other processors."""
    writers, readers = _together(network, index)
    steps = network.steps
    channels = steps[0].shape[0] if index == INPUT else steps[index].result[0]
    count, chw = processors_for(channels), index == INPUT and steps[0].layer.data_format == "CHW"
    run = sum(1 << LANES * i for i in range(count)) if chw else 2**count - 1
    before = lowest(steps[0].mask if index == INPUT else steps[index].out_mask) // LANES * LANES
    masks = [streaming.fifo_mask(channels, chw)] if index == INPUT and network.streaming else []
    masks += [run << first for first in (before, *range(0, PROCESSORS, LANES))]
    if index >= 0:
        masks.insert(0, steps[index].mask)
    for mask in dict.fromkeys(x for x in masks if x < 2**PROCESSORS and x.bit_count() == count):
        edit = {(i, "output_processors"): mask for i in writers if i >= 0}
        yield edit | {(x.layer.index, "processors"): mask for x in readers}


def _candidates(network: Network, fault: Fault) -> Iterator[Edit]:
    index, steps = fault.layer.index, network.steps
    involved = [i for i in dict.fromkeys((index, *fault.others)) if 0 <= i < len(steps)]
    readers = [x.layer.index for x in steps if {*involved} & {*x.layer.in_sequences}]
    rolling = [x.layer.index for x in steps if x.layer.buffer_shift or x.layer.buffer_insert]
    for i in dict.fromkeys((*involved, *readers, *rolling)):
        yield from _agreements(network, steps[i])
    if fault.key in ("write_gap", "read_gap", "bias_group"):
        yield {(index, fault.key): None}
    if fault.key == "data_format":
        yield {(index, fault.key): "HWC"}
    for i in dict.fromkeys((*involved, max(index - 1, 0), min(index + 1, len(steps) - 1))) if network.streaming else ():
        yield {(i, "streaming"): not steps[i].layer.streaming}
    sources = [i for i in fault.layer.in_sequences if i != BUFFER]
    tensors = dict.fromkeys(
        [index, *fault.others, *sources] if fault.key.startswith("out") else [*fault.others, *sources, index]
    )
    kinds = (_other_processors, _moves) if "processors" in fault.key else (_moves, _other_processors)
    for kind, tensor in itertools.product(kinds, tensors):
        yield from kind(network, tensor) if tensor < len(steps) else ()


def in_words(network: Network, edit: Edit, here: int) -> str:
    parts = []
    for (index, key), value in sorted(edit.items()):
        layer = network.steps[index].layer
        where = "" if index == here else f" in layer {layer.label} (line {layer.line_of(key)})"
        text = str(value).lower() if key == "streaming" else str(value)
        if isinstance(value, int) and key in _FIELDS:
            text = mask_text(value) if "processors" in key else f"{value:#06x}"
        parts.append(f"remove {key}{where}" if value is None else f"set {key}: {text}{where}")
    text = ", and ".join(parts)
    return f"{text[0].upper()}{text[1:]}."


def search(network: Network, fault: Fault, progress: Callable[[Network], tuple[int, ...] | None]) -> Edit | None:
    """`progress` tells how far a network gets before its first fault, or None if it has none."""
    work = sum(step.output.channels * step.output.pixels for step in network.steps[len(network.streaming) :])
    best, reached, tried = None, progress(network) or (), list[Edit]()
    for candidate in _candidates(network, fault):
        if len(tried) >= min(_MOST_TRIALS, _WORK // (work + 1)):
            break
        if (edit := _fewest(network, candidate)) and edit not in tried:
            tried.append(edit)
            if (found := progress(applied(network, edit))) is None:
                return edit
            if found > reached:
                best, reached = edit, found
    return best
