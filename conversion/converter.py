"""Running a conversion. The package's docstring lists the steps."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bittrue.conversion import calibration, poor_results
from bittrue.conversion.calibration import Calibration, Samples
from bittrue.conversion.calibration_files import CalibrationFiles
from bittrue.conversion.family import Job, TargetFamily, WeightRequest
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Glue, Input, QdqPair
from bittrue.conversion.from_onnx import qdq_notes, runtime_check
from bittrue.conversion.from_onnx.module import OnnxModel
from bittrue.conversion.from_onnx.opening import open_onnx
from bittrue.conversion.from_tflite.opening import open_tflite
from bittrue.conversion.from_torch import exported, reading_check, refusals, trace_reader
from bittrue.conversion.from_torch.private_model import private_model
from bittrue.conversion.from_torch_ao.model import TorchQuantizedModel, is_quantized_by_torch
from bittrue.conversion.max7800x.family import Max7800xFamily
from bittrue.conversion.result import Conversion
from bittrue.conversion.sensor import finding, formulas, keeping
from bittrue.conversion.tflite_micro.family import TFLiteMicroFamily
from bittrue.conversion.tflite_micro.scales import noise_within_input_ranges
from bittrue.files import BittrueError, InputError, PathLike, UnsupportedError
from bittrue.graph.target import Target
from bittrue.importer.source import names_tflite
from bittrue.targets.max7800x.devices import Device
from bittrue.targets.tflite_micro.target import MicroBuild

_TRACED_INPUTS = 2  # more than one, so that the batch axis shows
_INPUTS_THAT_SHOW_SATURATION = 32


def family_of(target: Target, portable: bool = True, activation_bits: int = 8) -> TargetFamily:
    """This is the only place where conversion asks which kind of target it has."""
    if activation_bits not in (8, 16):
        raise InputError(f"--activation-bits (activation_bits) is {activation_bits!r}. Choose 8 or 16.")
    if isinstance(target, Device):
        if activation_bits != 8:
            raise InputError(
                f"the activations of the {target.name} have 8 bits. Leave out --activation-bits (activation_bits), "
                "or add --device tflite-micro."
            )
        if not portable:
            raise InputError(
                f"--no-portable (portable=False) is about the builds of tflite-micro, and the device is {target.name}. "
                "Leave it out, or add --device tflite-micro."
            )
        return Max7800xFamily(target)
    if isinstance(target, MicroBuild):
        return TFLiteMicroFamily(target, portable, int(activation_bits))
    raise UnsupportedError(f"there is no conversion for {target.name}. Choose a MAX7800x or tflite-micro.")


def open_file(path: PathLike, family: TargetFamily) -> OnnxModel:
    """An ONNX or TFLite file as a torch module."""
    source = open_tflite(path) if names_tflite(path) else open_onnx(path)
    return OnnxModel(source, family.reading_rules.advice)


def convert(
    model: nn.Module | PathLike,
    batches: Any,
    target: Target,
    weights: WeightRequest,
    portable: bool = True,
    activation_bits: int = 8,
    sensor: str | Sequence[str | None] | None = None,
) -> Conversion:
    """Convert a torch model, or an ONNX or TFLite file. `batches` is the calibration, as `bittrue.convert` takes it."""
    family = family_of(target, portable, activation_bits)
    family.check_request(weights)
    sensor_requests = formulas.parse_requests(sensor)
    # The caller's random state is restored: layers draw weights as they are built, and a data loader draws its order.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        if isinstance(model, str | os.PathLike):
            module: nn.Module = open_file(model, family)
        else:
            module = private_model(model)
        if isinstance(batches, str | os.PathLike):
            batches = CalibrationFiles([batches])
        if isinstance(batches, CalibrationFiles):
            if not sensor_requests:
                batches.warn_if_unscaled()
            batches = batches.batches(module)
        job = _read(module, batches, family, weights, sensor_requests)
        result = family.quantize(job)
        if job.qdq_file is not None:
            runtime_check.check_rounding(job.qdq_file, job.samples, result.snr)
        poor_results.check_outputs(result, job, family)
        return result


def _read(
    model: nn.Module,
    batches: Any,
    family: TargetFamily,
    weights: WeightRequest,
    sensor_requests: Sequence[formulas.Request],
) -> Job:
    """Read the model as a float graph, rewrite that for the target, and check it against the model."""
    qdq_file = model if isinstance(model, OnnxModel) and model.is_quantized else None
    torch_model = TorchQuantizedModel(model) if is_quantized_by_torch(model) else None
    quantized_model = qdq_file or torch_model
    has_own_scales = quantized_model is not None and family.keeps_qdq_scales
    if batches is None and not has_own_scales:
        raise InputError(
            "there is no calibration. Add --calibration X.npy, 64 or more real inputs; in Python, an iterable of "
            "batches."
        )

    with _naming_refused_modules(model, family):
        given = None if batches is None else calibration.gather(batches, model)
    given, sensors = finding.find_sensors(given, sensor_requests)
    with _naming_refused_modules(model, family):
        example = _example(model, given)
        if quantized_model is not None and not has_own_scales:
            quantized_model.drop_scales(calibration.some(example, _INPUTS_THAT_SHOW_SATURATION))
    if isinstance(model, OnnxModel) and model.source.simplified is not None:
        source = model.source.simplified([x.numpy() for x in example])
        model = model if source is None else OnnxModel(source, family.reading_rules.advice)
    if torch_model is not None and has_own_scales and calibration.is_placeholder(example):
        given = None
    try:
        graph, samples = _checked_graph(model, example, given, family)
    except BittrueError:
        # A file that moves its batch axis, or merges it with others, has its fixed batch size in shapes and constants
        # where no other size can be put for it. To see which saturation a file relies on takes a larger batch.
        if not (isinstance(model, OnnxModel) and model.fixed_batch) or (model.is_quantized and not has_own_scales):
            raise
        model.keep_fixed_batch()
        graph, samples = _checked_graph(model, example, given, family)
    if torch_model is not None:
        torch_model.note_unused_quantizers(graph)
    job = Job(graph, samples, given is not None, qdq_file, weights, torch_model)
    return _with_integers_of_sensors(job, sensors, family) if any(sensors) else job


def _with_integers_of_sensors(job: Job, sensors: Sequence[finding.FoundSensor | None], family: TargetFamily) -> Job:
    """Keeping a sensor's integers can cost a layer. That must not be what stops a network from fitting the device."""

    def rewritten(approach: keeping.Approach) -> tuple[Job, bool]:
        """A copy of the job, and whether it has a further layer."""
        graph = copy.deepcopy(job.graph)
        pairs = [(node, found) for node, found in zip(graph.inputs, sensors) if found and node.index_counts is None]
        keepers = [family.integer_keeper(graph, node, found, approach) for node, found in pairs]
        with_own_scale = job.torch_model.inputs_without_zero_point(graph, job.samples) if job.torch_model else []
        keeping.keep_integers(graph, keepers, job.samples, with_own_scale)
        return replace(job, graph=graph), any(keeper.adds_layer for keeper in keepers)

    preferred, has_further_layer = rewritten("add the layer")
    if not has_further_layer or family.fits(preferred):
        return preferred
    for approach in ("pad in encode", "give the integers up"):
        other, _ = rewritten(approach)
        if family.fits(other):
            return other
    return preferred


def _checked_graph(
    model: nn.Module, example: Samples, given: Calibration | None, family: TargetFamily
) -> tuple[FloatGraph, Samples]:
    """The rewritten graph, and the inputs to measure on."""
    only_batch = model.only_batch if isinstance(model, OnnxModel) else None
    with _naming_refused_modules(model, family):
        graph = trace_reader.read(model, calibration.some(example, only_batch or _TRACED_INPUTS), family.reading_rules)
    if isinstance(model, OnnxModel):
        for text in model.source.notes:
            graph.note(model.file_name, text)
    if isinstance(model, OnnxModel) and model.is_quantized:
        qdq_notes.note_integer_ports(graph, model.network.integer_ports.values())
    family.rewrite(graph)
    if all(isinstance(node, Input | Glue | QdqPair) for node in graph.nodes):
        raise UnsupportedError(
            f"{refusals.title(model)}: computes nothing that an integer layer could. Is it the right model?"
        )

    samples = noise_within_input_ranges(graph) if given is None else given.samples
    calibration.require_variation(samples)
    typed = calibration.with_indices(samples, [node.index_counts for node in graph.inputs])
    reading_check.check_reading(model, graph, typed, only_batch)
    if isinstance(model, OnnxModel):
        runtime_check.check_reading(model, samples)
    elif given is not None:  # unlike a file, a torch model does not declare the types of its inputs
        reading_check.check_input_types(model, typed, given.dtypes)
    return graph, samples


@contextmanager
def _naming_refused_modules(model: nn.Module, family: TargetFamily) -> Iterator[None]:
    """A model that takes indices or states fails on batches of floats. Its modules then tell the real cause."""
    advice = family.reading_rules.advice
    try:
        yield
    except InputError as error:
        problems = refusals.by_class(model, advice)
        if problems:
            raise refusals.refuse(model, advice, problems) from error
        raise


def _example(model: nn.Module, given: Calibration | None) -> Samples:
    """Inputs on which the model can run. Without a calibration, they have the shapes that it was exported with."""
    if isinstance(model, OnnxModel):
        return model.example(None if given is None else given.samples)
    if given is not None:
        return given.samples
    shapes = exported.input_shapes(model)
    if shapes is None:
        raise InputError(
            "there is no calibration, and the model does not tell the shape of its input. Add --calibration X.npy; in "
            "Python, an iterable of batches. If the model has all its scales, one input of zeros will do."
        )
    return tuple(torch.zeros(1, *shape) for shape in shapes)
