"""Which tensors must lie together, and on which processors relative to each other. Copies are added where needed."""

import math
from dataclasses import dataclass, field, replace

from bittrue.exporter.description.cutting import Cut
from bittrue.exporter.description.entries import Entry, NoFitError, Reading, passes, width


@dataclass(frozen=True)
class Seat:
    """A tensor's place in the stretch of memory that it shares with those that are read with it."""

    group: tuple[Entry, ...]
    word: int = 0
    gap: int = 0
    processor: int = 0


def _seats(entry: Entry) -> list[Seat]:
    """For the sources of a layer that has several."""
    reading = entry.reading
    parts, total = reading.sources, reading.shape[0]
    if reading.eltwise:
        return [Seat(parts, k, len(parts) - 1) for k in range(len(parts))]
    channels, across = parts[0].shape[0], width(total)
    if (step := 4 * math.ceil(channels / 4)) * (len(parts) - 1) + channels <= 64:
        return [Seat(parts, processor=k * step) for k in range(len(parts))]
    if total > 64 and across % step == 0 and step == channels:
        return [Seat(parts, k * step // across, passes(total) - 1, k * step % across) for k in range(len(parts))]
    if reading.shape[1:] == (1, 1) and channels % across == 0 and width(channels) == across:
        return [Seat(parts, k * channels // across) for k in range(len(parts))]
    cause = f"it reads {len(parts)} parts of {channels} channels, which cannot be written as passes of {across}."
    raise NoFitError(entry.name, cause, "Use parts of 16, 32 or 64 channels that fill their passes, and train again.")


@dataclass
class Arrangement:
    source: Entry
    entries: list[Entry]
    seats: dict[Entry, Seat] = field(default_factory=dict)
    anchors: dict[Entry, tuple[Entry, int]] = field(
        default_factory=dict
    )  # whose processors it follows, and by how many more

    def tie(self, a: Entry, b: Entry, distance: int) -> bool:
        """Let b's processors start so far after a's, if nothing speaks against that."""
        (root, here), (other, there) = self.anchors[a], self.anchors[b]
        if root is other:
            return there - here == distance
        moved = {x: at for x, (anchor, at) in self.anchors.items() if anchor is root}
        moved |= {x: at - there + here + distance for x, (anchor, at) in self.anchors.items() if anchor is other}
        first = min(moved.values())
        if any(at - first + width(x.shape[0]) > 64 for x, at in moved.items()):
            return False
        self.anchors |= {x: (root, at - first) for x, at in moved.items()}
        return True


def _may_sit(source: Entry, seat: Seat, entries: list[Entry], has_read_gap: bool) -> bool:
    if source.is_input or (source.fold and (seat.gap or (source.op and source.op.weight.shape[2] == 3))):
        return False
    alone = [entry for entry in entries if entry.reading.sources == (source,)]
    can_skip = has_read_gap and source.shape[0] <= 64 and not any(x.fold or x.flattens for x in alone)
    groups = {(x.reading.sources, bool(x.reading.eltwise)) for x in entries}
    has_others = sum(sources.count(source) for sources, _ in groups) > 1
    return not seat.gap or not (source.is_output or source.fold or (has_others and not can_skip))


def _with_copies(cut: Cut, has_read_gap: bool) -> Arrangement:
    """A tensor is written once, in one layout."""
    result, known = Arrangement(cut.source, []), dict[tuple[object, ...], Reading]()
    for entry in cut.entries:
        reading = entry.reading
        key = (reading.sources, bool(reading.eltwise))
        if len(reading.sources) > 1 and key not in known:
            seats, parts, readers = _seats(entry), list[Entry](), [*cut.entries, *result.entries]
            for source, seat in zip(reading.sources, seats):
                if source in result.seats or source in parts or not _may_sit(source, seat, readers, has_read_gap):
                    reason = f"a copy in the layout that the {reading.eltwise or 'concatenation'} reads"
                    result.entries.append(
                        source := Entry(f"{source.name}_copy", source.whole, source.shape, reason=reason)
                    )
                parts.append(source)
            result.seats |= {part: replace(seat, group=tuple(parts)) for part, seat in zip(parts, seats)}
            known[key] = replace(reading, sources=tuple(parts))
        entry.reading = replace(reading, sources=known.get(key, reading).sources)
        result.entries.append(entry)
    return result


def arrange(cut: Cut, has_read_gap: bool) -> Arrangement:
    result = _with_copies(cut, has_read_gap)
    for entry in (cut.source, *result.entries):
        result.seats.setdefault(entry, Seat((entry,)))
        result.anchors[entry] = entry, 0
    for entry, seat in result.seats.items():
        result.tie(seat.group[0], entry, seat.processor)
    for entry in result.entries:
        if entry.op is None and not result.tie(entry.reading.sources[0], entry, 0):
            if entry.reading.eltwise:  # which cannot always have a convolution after it
                return arrange(_split(cut, result, entry), has_read_gap)
            entry.make_identity("a passthrough layer cannot move data to other processors")
    for entry in result.entries:
        if entry.is_depthwise:  # which is faster in place
            result.tie(entry.reading.sources[0], entry, 0)
    return result


def _split(cut: Cut, done: Arrangement, entry: Entry) -> Cut:
    """With the layer's step in one layer, and its result moved in another."""
    step = Entry(entry.name, entry.reading, entry.shape)
    entry.name, entry.reading = f"{entry.name}_moved", step.whole
    entry.make_identity("a passthrough layer cannot move data to other processors")
    at = done.entries.index(entry)
    return replace(cut, entries=[*done.entries[:at], step, *done.entries[at:]])
