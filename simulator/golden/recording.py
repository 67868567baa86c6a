"""Recording what a model computes."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from bittrue.exporter.modes import Options
from bittrue.files import UnsupportedError, arrays, listing, onnx_cases, warn
from bittrue.files.paths import remove_partials, write_file
from bittrue.files.values import Array
from bittrue.graph import interpreter
from bittrue.graph.model import Model, Run
from bittrue.simulator.compare import comparison, tails, verified
from bittrue.simulator.engines.opening_files import every_way
from bittrue.simulator.golden import board, header, header_files, store
from bittrue.simulator.golden.finding import LAYERS, STORED_MODEL
from bittrue.simulator.golden.fingerprint import taking
from bittrue.simulator.golden.sources import input_quantization, libraries, options_of
from bittrue.simulator.golden.vectors.choosing import Vectors


def _require_same_order_of_ties(captured: Model, vectors: Vectors, content: bytes) -> None:
    """A stored model that includes the tail must give the recorded results, or the set could never pass."""
    if captured.tail is None or not captured.tail.tied:
        return
    result = comparison.compare_with(captured, [vectors.inputs], [next(every_way(content, "mode full", captured))])
    if not result:
        raise UnsupportedError(
            f"the host's tail ({captured.tail}) orders equal values in one way in torch, and in another in ONNX. "
            f"{result.checks[0]} Record a model that returns the values ahead of the sort."
        )


def _export(captured: Model, vectors: Vectors) -> tuple[str, onnx.ModelProto]:
    try:
        mode, file = "integer", verified.build(captured, vectors.inputs, "integer", Options())
    except UnsupportedError:
        mode, file = "full", verified.build(captured, vectors.inputs, "full", Options())
        _require_same_order_of_ties(captured, vectors, file.content)
    model = onnx.load_from_string(file.content)
    model.doc_string = STORED_MODEL
    return mode, model


def _warn_if_constant(folder: Path, outputs: dict[str, Array], run: Run) -> None:
    count = len(next(iter(run.layers.values())))

    def is_constant(values: Array) -> bool:
        return count > 1 and values.shape[:1] == (count,) and bool((values == values[0]).all())

    if constant := [name for name, values in outputs.items() if is_constant(values)]:
        dead = next((f" The first constant layer is {name}." for name, y in run.layers.items() if is_constant(y)), "")
        warn(
            f"{folder}: {listing(constant)}: constant over all {count} vectors, which hides most faults.{dead} "
            "Check the weights and shifts, or record inputs that the model tells apart (--inputs)."
        )


def _write(golden: store.GoldenSet, files: dict[str, bytes], headers: Sequence[Path]) -> None:
    """A header in the set's folder is replaced together with the set, any other right after it."""
    home = golden.folder.resolve()
    texts = {path.resolve(): header.c_header(golden, path.name).encode() for path in headers}
    within = {x.relative_to(home).as_posix(): texts.pop(x) for x in list(texts) if home in x.parents and not x.is_dir()}
    store.write(golden.folder, golden.manifest, files, within)
    for path, text in texts.items():
        remove_partials(path)
        write_file(path, text)


def record(
    captured: Model,
    vectors: Vectors,
    sources: dict[str, Any] | None,
    folder: Path,
    c_header: Path | None,
    firmware: dict[str, Any] | None,
    write_header: bool = True,
) -> None:
    """The set names `c_header` even if it is not to be written. Any other header of bittrue's in the folder is."""
    mode, model = _export(captured, vectors)
    run = captured.simulate(vectors.inputs, layers=True)
    if mode == "integer":
        outputs = interpreter.outputs(captured.graph, interpreter.with_glue(captured.graph, vectors.inputs, run.layers))
        described = [{"final_scale": output.exponent, "host": False} for output in captured.graph.outputs]
    elif any(y.shape[:1] != (len(vectors.origins),) for y in run.outputs):
        raise UnsupportedError("an output has no entry for each input of the batch, so it cannot be recorded by input.")
    else:
        outputs = run.outputs
        described = [{"final_scale": 0, "host": x} for x in captured.hosted]
    stops_before_tail = mode == "integer" and captured.tail is not None
    hosted = enumerate(zip(run.outputs, captured.hosted)) if stops_before_tail else ()
    tail_results = {index: y for index, (y, is_hosted) in hosted if is_hosted and y.dtype.kind in "biu"}
    named = {f"output{index}": y for index, y in enumerate(outputs)}
    _warn_if_constant(folder, named | {f"the host's output{index}": y for index, y in tail_results.items()}, run)
    stored = {f"layer/{name}": values for name, values in run.layers.items()}
    stored |= {f"tail/output{index}": np.atleast_1d(values) for index, values in tail_results.items()}
    layers = io.BytesIO()
    arrays.write_npz(layers, [stored], compress=True)
    manifest = {
        "sources": sources,
        "options": options_of(captured),
        "libraries": libraries(),
        "mode": mode,
        "inputs": len(vectors.inputs),
        "input_quantization": input_quantization(captured.graph) if captured.has_graph else None,
        "outputs": described,
        "stops_before_tail": stops_before_tail,
        "tail": taking.tail(captured),
        "tail_nodes": list(tails.exported_forms(captured)) if captured.tail else [],
        "returns": taking.returns(captured, run.outputs),
        "c_header": c_header and store.path_from(folder, c_header),
        "vectors": vectors.origins,
        "coverage": vectors.coverage,
        "layers": taking.layers(captured),
        **({"firmware": firmware} if firmware else {}),
    }
    files = {**onnx_cases.as_files(model, vectors.inputs, outputs), LAYERS: layers.getvalue()}
    expected = Run(onnx_cases.stacked(files.__getitem__, "output", len(outputs), len(vectors.origins)), run.layers)
    headers = [*header_files.lying_in(folder), *([c_header] if c_header and write_header else [])]
    for path in headers:
        board.warn_unless_unloadable(firmware, path)
    _write(store.GoldenSet(folder, manifest, model, vectors.inputs, expected, tail_results), files, headers)
