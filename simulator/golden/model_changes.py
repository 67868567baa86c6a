"""What has changed in a model since a set was recorded, even if none of the set's vectors shows it.

The model's fingerprint is taken again and compared with the manifest: the inputs' scales, each layer's parameters and
operands, the expression of each output, and the options.
"""

from collections.abc import Iterator
from itertools import zip_longest

from bittrue.files.values import Arrays
from bittrue.graph import in_onnx
from bittrue.graph.model import Model
from bittrue.graph.port_quantization import PortQuantization
from bittrue.simulator.compare.results import Change
from bittrue.simulator.golden.fingerprint import taking
from bittrue.simulator.golden.fingerprint.changes import Fingerprint, layer_changes
from bittrue.simulator.golden.sources import options_of, recorded_port_quantization
from bittrue.simulator.golden.store import GoldenSet

Returns = list[dict[str, str]]  # for each of the model's outputs, its name and its expression (`value`)


def has_tail_in_other_form(golden: GoldenSet, model: Model) -> bool:
    """Whether one tail is a file's nodes and the other a module's code, so that their expressions do not compare."""
    if not golden.has_tail or model.tail is None:
        return False
    return bool(model.tail.file) != bool(golden.tail_checksum)


def _changed_inputs(golden: GoldenSet, model: Model) -> Iterator[Change]:
    """No layer shows the scale of an input that is first reshaped. A chip's inputs have no scale."""
    if golden.has_simulate_mode or not model.has_graph:
        return
    recorded = recorded_port_quantization(golden).inputs
    current = PortQuantization.of_graph(model.graph).inputs
    for index, (before, now) in enumerate(zip(recorded, current)):
        if before.scale != now.scale:
            yield Change("parameter", "scale", f"input{index}: scale changed from {before.scale} to {now.scale}")
        if before.zero_point != now.zero_point:
            text = f"input{index}: zero_point changed from {before.zero_point} to {now.zero_point}"
            yield Change("parameter", "zero_point", text)


def _comparable_fingerprints(golden: GoldenSet, model: Model) -> tuple[Fingerprint, Fingerprint]:
    """The layers' recorded fingerprint and their current one, in the same form."""
    recorded = golden.manifest["layers"]
    if golden.version == 1:
        return recorded, taking.layers_of_format_1(model)
    current = taking.layers(model)
    have_definitions = all("kind" in fields for fields in (*recorded.values(), *current.values()))
    if golden.has_simulate_mode or have_definitions:
        return recorded, current
    # Format 2 hashed the classes of its release, and exports of that release lack their operators' definitions.
    # The set's stored model has the graph that was recorded, so the layers' bodies can be compared instead.
    stored_graph, _ = in_onnx.extract(golden.model)
    return taking.layers_in_graph(stored_graph, by_body=True), taking.layers_in_graph(model.graph, by_body=True)


def _changed_returns(recorded: Returns, current: Returns, has_names: bool) -> Iterator[Change]:
    recorded_names = [f"result{output['name']}" for output in recorded]
    current_names = [f"result{output['name']}" for output in current]
    if len(recorded) != len(current) or (has_names and recorded_names != current_names):
        text = f"the outputs' names changed from {', '.join(recorded_names)} to {', '.join(current_names)}"
        yield Change("parameter", "output_names", text)
    for index, (before, now) in enumerate(zip(recorded, current)):
        if before["value"] != now["value"]:
            text = f"output{index} changed from {before['value']} to {now['value']}"
            yield Change("parameter", f"output{index}", text)


def _changed_tail_calls(golden: GoldenSet, model: Model) -> Iterator[Change]:
    recorded = golden.manifest["tail"]
    current = taking.tail(model)
    if recorded != current:
        before = ", ".join(recorded) or "nothing"
        now = ", ".join(current) or "nothing"
        yield Change("parameter", "tail", f"the host's tail changed from {before} to {now}")


def _changed_outputs(golden: GoldenSet, model: Model, outputs: Arrays) -> Iterator[Change]:
    """The names of the tail's calls depend on their spelling, so they decide only where no expressions compare."""
    if golden.version == 1 or has_tail_in_other_form(golden, model):
        yield from _changed_tail_calls(golden, model)
        return
    has_names = model.file is None  # a file's outputs have only their order
    changes = list(_changed_returns(golden.manifest["returns"], taking.returns(model, outputs), has_names))
    if changes:
        yield from _changed_tail_calls(golden, model)
        yield from changes


def _changed_states(golden: GoldenSet, model: Model) -> Iterator[Change]:
    if not golden.is_sequence:
        return
    current = taking.states(model.graph) if model.is_sequence else []
    for index, (before, now) in enumerate(zip_longest(golden.manifest["states"], current, fillvalue="nothing")):
        if before != now:
            yield Change("parameter", f"state{index}", f"state {index} changed from {before} to {now}")


def changes_in(golden: GoldenSet, model: Model, outputs: Arrays, stored_output_count: int) -> list[Change]:
    """`outputs` are the model's on the set's inputs. A file of the set's mode would have `stored_output_count`."""
    changes = list(_changed_inputs(golden, model))
    changes += layer_changes(*_comparable_fingerprints(golden, model))
    recorded_count = len(golden.manifest["outputs"])
    if stored_output_count != recorded_count:
        text = f"the number of outputs changed from {recorded_count} to {stored_output_count}"
        changes.append(Change("parameter", "outputs", text))
    changes += _changed_states(golden, model)
    changes += _changed_outputs(golden, model, outputs)
    for name, value in options_of(model).items():
        recorded = golden.manifest["options"].get(name)
        if recorded != value:
            changes.append(Change("option", name, f"option {name} changed from {recorded} to {value}"))
    return changes
