"""Record what a model computes on chosen vectors: export it, run its reference, and write the set and its C headers."""

import io
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bittrue.exporter.modes import Options
from bittrue.files import UnsupportedError, arrays, listing, onnx_cases, warn
from bittrue.files.paths import remove_partials, write_file
from bittrue.files.values import Array, Arrays, Batch, split
from bittrue.graph.model import Model, Run, join
from bittrue.graph.port_quantization import PortQuantization
from bittrue.graph.stream import Stream
from bittrue.simulator.compare import comparison, tails, verified
from bittrue.simulator.engines.opening_files import every_way
from bittrue.simulator.golden import board, header, header_files, store
from bittrue.simulator.golden.finding import LAYERS, STORED_MODEL_MARK
from bittrue.simulator.golden.fingerprint import taking
from bittrue.simulator.golden.locations import to_stored_path
from bittrue.simulator.golden.sources import libraries, options_of
from bittrue.simulator.golden.vectors.choosing import Vectors
from bittrue.simulator.reference import open_reference


@dataclass(frozen=True)
class Provenance:
    """The manifest's entries that come from the model's files, and not from what it computes."""

    sources: dict[str, Any] | None
    coding: dict[str, str] | None
    firmware: board.FirmwareLayout | None


def _require_same_decisions(model: Model, inputs: Batch, content: bytes) -> None:
    """A stored model that includes an unproven tail must still give the recorded results, as others may run it."""
    if model.tail is None or not model.tail.tied:
        return
    result = comparison.compare_with(model, [inputs], [next(every_way(content, "mode full", model))])
    if not result:
        raise UnsupportedError(
            f"the host's tail ({model.tail}) decides in one way in torch, and in another in ONNX. "
            f"{result.checks[0]} Record a model that returns the values ahead of the sort or the decision."
        )


def _export(model: Model, inputs: Batch) -> tuple[str, onnx.ModelProto]:
    """The stored model and its mode: `integer`, or `full` if the model needs that."""
    try:
        mode = "integer"
        content = verified.build(model, inputs, mode, Options()).content
    except UnsupportedError:
        mode = "full"
        content = verified.build(model, inputs, mode, Options()).content
        _require_same_decisions(model, inputs, content)
    stored_model = onnx.load_from_string(content)
    stored_model.doc_string = STORED_MODEL_MARK
    return mode, stored_model


def _stored_outputs(model: Model, mode: str, inputs: Batch, run: Run) -> tuple[Arrays, list[dict[str, Any]]]:
    """The outputs of the stored model, and the manifest's entry for each."""
    if mode == "integer":
        entries = [{"final_scale": output.exponent, "host": False} for output in model.graph.outputs]
        return comparison.ahead_of_tail(model, inputs, run).outputs, entries
    if any(output.shape[:1] != (len(inputs[0]),) for output in run.outputs):
        raise UnsupportedError("an output has no entry for each input of the batch, so it cannot be recorded by input.")
    return run.outputs, [{"final_scale": 0, "host": is_hosted} for is_hosted in model.hosted]


def _tail_results(model: Model, run: Run) -> dict[int, Array]:
    """By output, the integers and truth values that the host computes."""
    return {
        index: output
        for index, (output, is_hosted) in enumerate(zip(run.outputs, model.hosted))
        if is_hosted and output.dtype.kind in "biu"
    }


def _is_constant(values: Array, count: int) -> bool:
    return count > 1 and values.shape[:1] == (count,) and bool((values == values[0]).all())


def _warn_if_constant(golden: store.GoldenSet) -> None:
    outputs = {f"output{index}": values for index, values in enumerate(golden.expected.outputs)}
    outputs |= {f"the host's output{index}": values for index, values in golden.tail_results.items()}
    constant_outputs = [name for name, values in outputs.items() if _is_constant(values, golden.count)]
    if not constant_outputs:
        return
    cause = f"{listing(constant_outputs)}: constant over all {golden.count} vectors, which hides most faults."
    constant_layers = [name for name, values in golden.expected.layers.items() if _is_constant(values, golden.count)]
    if constant_layers:
        cause += f" The first constant layer is {constant_layers[0]}."
    remedy = "Check the weights and shifts, or record inputs that the model tells apart (--inputs)."
    warn(f"{golden.folder}: {cause} {remedy}")


def _layers_file(layers: dict[str, Array], tail_results: dict[int, Array]) -> bytes:
    named = {f"{store.LAYER_PREFIX}{name}": values for name, values in layers.items()}
    named |= {f"{store.TAIL_PREFIX}{index}": np.atleast_1d(values) for index, values in tail_results.items()}
    stream = io.BytesIO()
    arrays.write_npz(stream, [named], compress=True)
    return stream.getvalue()


def _input_quantization(model: Model) -> list[dict[str, Any]] | None:
    if not model.has_graph:
        return None
    return [asdict(port) for port in PortQuantization.of_graph(model.graph).inputs]


def _write(golden: store.GoldenSet, files: dict[str, bytes], headers: list[Path]) -> None:
    """A header in the set's folder is replaced together with the set, and any other right after it."""
    folder = golden.folder.resolve()
    headers_inside = {}
    headers_outside = {}
    for path in headers:
        board.warn_unless_unloadable(golden.manifest.get("firmware"), path)
        text = header.c_header(golden, path.name).encode()
        real_path = path.resolve()
        if folder in real_path.parents and not real_path.is_dir():
            headers_inside[real_path.relative_to(folder).as_posix()] = text
        else:
            headers_outside[real_path] = text
    store.write(golden.folder, golden.manifest, files, headers_inside)
    for path, text in headers_outside.items():
        remove_partials(path)
        write_file(path, text)


def _run_with_states(model: Model, inputs: Batch) -> tuple[Run, Arrays, Arrays]:
    """The reference's run. For a sequence, also the states that each vector finds, and those that it leaves."""
    reference = open_reference(model)
    if not isinstance(reference, Stream):
        return reference.run(inputs, layers=True), [], []
    runs = []
    states = [reference.state]
    for vector in split(inputs, 1):
        runs.append(reference.run(vector, layers=True))
        states.append(reference.state)
    histories = [np.concatenate(rows) for rows in zip(*states)]
    return join(runs), [rows[:-1] for rows in histories], [rows[1:] for rows in histories]


def record(
    model: Model,
    vectors: Vectors,
    provenance: Provenance,
    folder: Path,
    c_header: Path | None,
    c_name: str | None,
    write_header: bool = True,
) -> None:
    """`model` has been through `with_reference`.

    The set names `c_header` even without `write_header`. Any other header of bittrue's in the folder is written again.
    `c_name` is what the headers' symbols start with.
    """
    inputs = vectors.inputs
    mode, stored_model = _export(model, inputs)
    run, states_found, states_left = _run_with_states(model, inputs)
    outputs, output_entries = _stored_outputs(model, mode, inputs, run)
    stops_before_tail = mode == "integer" and model.tail is not None
    tail_results = _tail_results(model, run) if stops_before_tail else {}
    manifest: store.Manifest = {
        "sources": provenance.sources,
        "coding": provenance.coding,
        "options": options_of(model),
        "libraries": libraries(),
        "mode": mode,
        "inputs": len(inputs),
        "input_quantization": _input_quantization(model),
        "outputs": output_entries,
        "stops_before_tail": stops_before_tail,
        "tail": taking.tail(model),
        "tail_nodes": list(tails.exported_forms(model)) if model.tail else [],
        "returns": taking.returns(model, run.outputs),
        "c_header": to_stored_path(folder, c_header) if c_header else None,
        "vectors": vectors.origins,
        "coverage": vectors.coverage,
        "layers": taking.layers(model),
    }
    if c_name:
        manifest["c_name"] = c_name
    if provenance.firmware:
        manifest["firmware"] = provenance.firmware
    if model.is_sequence:
        manifest["states"] = taking.states(model.graph)
    files = onnx_cases.as_files(stored_model, [*inputs, *states_found], [*outputs, *states_left])
    files[LAYERS] = _layers_file(run.layers, tail_results)

    # The headers are made from the outputs as the files hold them, in the stored model's types.
    outputs_in_files = onnx_cases.stacked(files.__getitem__, "output", len(outputs), len(vectors.origins))
    golden = store.GoldenSet(folder, manifest, stored_model, inputs, Run(outputs_in_files, run.layers), tail_results)
    _warn_if_constant(golden)
    headers = header_files.lying_in(folder)
    if c_header and write_header:
        headers.append(c_header)
    _write(golden, files, headers)
