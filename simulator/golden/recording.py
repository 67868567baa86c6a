"""Recording what a model computes."""

import ast
import io
import os
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx

from bittrue.graph.devices import find_device
from bittrue.graph.errors import InputError, UnsupportedError
from bittrue.importer import arrays
from bittrue.importer.loader import Source
from bittrue.importer.model_file import split_source
from bittrue.layers.capture import Captured
from bittrue.layers.deploy import setting_of
from bittrue.layers.setting import Setting
from bittrue.simulator import module_runner, test_data, verified
from bittrue.simulator.golden import store
from bittrue.simulator.golden.fingerprint import fingerprint, tail
from bittrue.simulator.golden.vectors import Vectors

_LIBRARIES = ("bittrue", "torch", "onnx", "onnxruntime", "onnxsim", "numpy")


def libraries() -> dict[str, str]:
    def version(name: str) -> str:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:  # installed under another name, as onnxruntime-gpu is
            return "unknown"

    return {name: version(name) for name in _LIBRARIES}


def options_of(captured: Captured) -> dict[str, Any]:
    return {"device": captured.device.name, "avg_pool_rounding": setting_of(captured.module).round_avg}


def _literal(name: str, value: Any) -> str:
    """JSON would turn a tuple into a list."""
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError) as error:
        raise InputError(f"args: {name}={value!r} is no Python literal, so a golden set cannot store it.") from error
    return repr(value)


def describe_source(source: Source, folder: Path) -> dict[str, Any]:
    path, factory = split_source(source.model)
    assert source.checkpoint is not None
    files = {"model": path, "checkpoint": Path(source.checkpoint)}
    # A link to a file stays a link; the folders are resolved, as `..` follows the real ones.
    relative = {
        key: Path(os.path.relpath(x.parent.resolve() / x.name, folder.resolve())).as_posix() for key, x in files.items()
    }
    arguments = {name: _literal(name, value) for name, value in sorted(source.args.items())}
    checksums = {key: store.sha256(file.read_bytes()) for key, file in files.items()}
    return {**relative, "factory": factory, "args": arguments, "checksums": checksums}


def source_of(golden: store.GoldenSet) -> Source | None:
    sources, options = golden.manifest["sources"], golden.manifest["options"]
    if sources is None:
        return None
    model, checkpoint = map(str, store.source_files(golden.folder, sources))
    arguments = {name: ast.literal_eval(text) for name, text in sources["args"].items()}
    setting = Setting(find_device(options["device"]), True, options["avg_pool_rounding"])
    return Source(f"{model}:{sources['factory']}" if sources["factory"] else model, checkpoint, setting, arguments)


def _export(captured: Captured, vectors: Vectors) -> tuple[str, onnx.ModelProto]:
    try:
        mode, file = "integer", verified.build(captured, vectors.inputs, "integer", verified.Options())
    except UnsupportedError:
        mode, file = "full", verified.build(captured, vectors.inputs, "full", verified.Options())
    return mode, onnx.load_from_string(file.content)


def record(captured: Captured, vectors: Vectors, sources: dict[str, Any] | None, folder: Path) -> None:
    mode, model = _export(captured, vectors)
    run = module_runner.simulate(captured, vectors.inputs, layers=True)
    if mode == "integer":
        outputs = module_runner.before_tail(captured, vectors.inputs, run)
        described = [{"final_scale": output.exponent, "host": False} for output in captured.graph.outputs]
    elif any(y.shape[:1] != (len(vectors.origins),) for y in run.outputs):
        raise UnsupportedError("an output has no entry for each input of the batch, so it cannot be recorded by input.")
    else:
        outputs = run.outputs
        described = [{"final_scale": 0, "host": hosted} for hosted in captured.lowered.hosted]
    layers = io.BytesIO()
    arrays.write_npz(layers, [{f"layer/{name}": values for name, values in run.layers.items()}], compress=True)
    manifest = {
        "sources": sources,
        "options": options_of(captured),
        "libraries": libraries(),
        "mode": mode,
        "inputs": len(vectors.inputs),
        "outputs": described,
        "stops_before_tail": mode == "integer" and captured.has_tail,
        "tail": tail(captured),
        "vectors": vectors.origins,
        "coverage": vectors.coverage,
        "layers": fingerprint(captured),
    }
    store.write(
        folder, manifest, {**test_data.as_files(model, vectors.inputs, outputs), store.LAYERS: layers.getvalue()}
    )
