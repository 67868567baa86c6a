"""Open a model that is named by a file: a model file, a description, an export or a standard int8 file.

Neither a model file nor a description tells the shape of its input, and an example can often be read in several ways,
such as with or without a batch axis. So the caller gives *candidate shapes*, and the first that fits is taken.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bittrue.files import InputError, c_arrays, listing, muted, samples, values
from bittrue.files.arrays import stored_arrays
from bittrue.files.values import Shape
from bittrue.graph.conversion_record import ConversionRecord
from bittrue.graph.model import Model, require_runnable
from bittrue.graph.ops import FloatAverage, Pool
from bittrue.importer import conversion_record
from bittrue.importer.source import Source, kind_of, split_source
from bittrue.simulator.analysis.python_batches import has_fractions
from bittrue.simulator.builds.hazards import warn_of_uncertain_layers
from bittrue.simulator.loading.converted import find_coding
from bittrue.simulator.loading.integer_files import open_model
from bittrue.simulator.loading.objects import AnyModel, as_model, keep_shapes_with
from bittrue.simulator.loading.provided_modules import provided
from bittrue.targets.finding import find_target
from bittrue.targets.onnx_runtime.target import ONNX_RUNTIME

if TYPE_CHECKING:
    from torch import nn

# Each candidate has a shape for every input of the model. The likeliest candidate comes first.
CandidateShapes = Sequence[tuple[Shape, ...]]


def require_weights(source: Source) -> None:
    """Refuse a model file or a description that comes without a checkpoint."""
    if source.checkpoint is None and kind_of(source.model) != "export":
        raise InputError(
            f"{source.model}: no checkpoint is given, and its weights would be random. Add -c FILE (checkpoint= in "
            "Python)."
        )


def _require_shapes(candidates: CandidateShapes) -> None:
    if not candidates:
        raise InputError("the input's shape is not known. Give --sample X.npy, or --input-shape such as 3,32,32.")


def _is_quantized_onnx_file(model: Model) -> bool:
    from bittrue.simulator.engines.quantized_onnx_file import QuantizedOnnxFile  # this needs ONNX Runtime

    return isinstance(model.file, QuantizedOnnxFile)


def _may_have_averages(model: Model) -> bool:
    if not model.has_graph or _is_quantized_onnx_file(model):
        return True
    operations = [node.op for node in model.graph.nodes]
    return any(isinstance(op, FloatAverage) or (isinstance(op, Pool) and op.kind == "avg") for op in operations)


def _open_integer_file(source: Source, candidates: CandidateShapes, belief: samples.Belief) -> Model:
    """An ONNX or TFLite file settles its own weights, device, rounding and shapes. Options must agree with it."""
    path, factory = split_source(source.model)
    names_an_array = path.suffix.lower() in c_arrays.SUFFIXES
    if source.checkpoint is not None or source.args or (factory and not names_an_array):
        raise InputError(
            f"{path}: holds its own weights and has no factory. Give it without a checkpoint or arguments."
        )
    model = open_model(source.model, source.device, candidates)
    if source.device is not None:
        wanted = find_target(source.device).name
        if wanted != model.target.name:
            if _is_quantized_onnx_file(model):
                raise InputError(
                    f"{path}: is computed for the device {model.target.name}, not {wanted}. Leave the device out, or "
                    f"make a model for that one with bittrue convert --device {wanted}."
                )
            raise InputError(
                f"{path}: was exported for the {model.target.name}, not the {wanted}. Leave the device out."
            )
    if source.round_avg and not model.round_avg and _may_have_averages(model):
        raise InputError(f"{path}: its averages are as it was exported. Leave out avg-pool-rounding, or export again.")
    if belief == "named" and candidates and model.input_shapes not in candidates:
        raise InputError(f"{path}: takes inputs of shape {listing(model.input_shapes)}, not {listing(candidates[0])}.")
    return model


def _with_stored_shapes(
    source: Source, candidates: CandidateShapes, belief: samples.Belief
) -> tuple[CandidateShapes, samples.Belief]:
    """A converted model's encoding tells its shapes, unless the data has another size, which it may take too.

    A folder that has no stored encoding tells them by its samples.
    """
    record = conversion_record.read_record(source.model)
    if record is None or record.encoding is None:
        sample_paths = [] if source.folder is None else source.folder.samples
        if candidates or not sample_paths:
            return candidates, belief
        sample_shapes = [array.shape for path in sample_paths for array in stored_arrays(path).values()]
        return samples.shapes_for(sample_shapes), "likely"
    own_shapes = record.encoding.encoded_shapes
    if not candidates or own_shapes in candidates or record.encoding.shapes in candidates:
        return [own_shapes], "likely"
    return candidates, belief


def load_module(
    source: Source, candidates: CandidateShapes, belief: samples.Belief = "likely"
) -> "tuple[nn.Module, tuple[Shape, ...]]":
    """The torch module that a model file defines, and the candidate shapes that it turned out to take."""
    from bittrue.importer.model_file import model_loader

    if kind_of(source.model) != "code":
        raise InputError(f"{source.model}: does not tell how it was trained. Name the .py file.")
    candidates, belief = _with_stored_shapes(source, candidates, belief)
    _require_shapes(candidates)
    return model_loader.load(source, candidates, provided(), belief)


def _import_model(source: Source, candidates: CandidateShapes, belief: samples.Belief) -> Model:
    kind = kind_of(source.model)
    if kind == "export":
        return _open_integer_file(source, candidates, belief)
    if kind == "description":
        from bittrue.importer.description import loading

        candidates, belief = _with_stored_shapes(source, candidates, belief)
        _require_shapes(candidates)
        return loading.load(source, candidates, belief)
    from bittrue.layers.capture.captured import capture

    module, shapes = load_module(source, candidates, belief)
    return capture(module, shapes, to_run=source.enforce_limits)


def _with_sequence(model: Model, source: Source) -> Model:
    """A description's inputs each start afresh by default, and so do those of an export without ports for the state."""
    if source.sequence not in (None, False, True):
        raise InputError(f"sequence is {source.sequence!r}. Give True or False.")
    if source.sequence and not model.has_state:
        raise InputError(f"{source.model}: has no rolling buffer or other state to carry along. Leave out --sequence.")
    if source.sequence is not None:
        return model.with_sequence(bool(source.sequence))
    if model.file is not None and model.file.has_state and model.has_state:
        return replace(model, sequence=None)
    return model


def _with_written_out_encoding(record: ConversionRecord, source: Source, model: Model) -> ConversionRecord:
    """A model file of an earlier release has its encoding only as statements, which leave the shapes to the model."""
    if record.encoding is not None or kind_of(source.model) != "code":
        return record
    from bittrue.importer.model_file.written_out_encoding import read_encoding

    path, _ = split_source(source.model)
    return replace(record, encoding=read_encoding(path.read_bytes(), model))


def _check_placement(model: Model) -> None:
    from bittrue.targets.max7800x.described import Described
    from bittrue.targets.max7800x.placement.check import warn_of_faults

    assert isinstance(model, Described)
    warn_of_faults(model)


def open_source(source: Source, candidates: CandidateShapes, belief: samples.Belief = "likely") -> Model:
    """The model of any kind of file. `belief` says how sure the candidates are.

    If the source does not enforce limits, the model is only to be inspected, and may be too large to run.
    """
    kind = kind_of(source.model)
    if source.no_bias and kind != "description":
        raise InputError(f"{source.model}: --no-bias counts the layers of a description. Leave it out, or name one.")
    if kind != "export" and str(source.device).lower() == ONNX_RUNTIME.name:
        raise InputError(
            f"{source.model}: the device {ONNX_RUNTIME.name} is only for a quantized ONNX file. Leave it out."
        )
    model = _import_model(source, candidates, belief)
    conversion = conversion_record.read_record(source.model)
    if conversion is not None:
        model = replace(model, conversion=_with_written_out_encoding(conversion, source, model))
    if source.enforce_limits and model.has_graph and kind != "code":  # the capture of code has checked its sizes
        require_runnable(model.input_shapes, (node.value.shape for node in model.graph.nodes))
        if kind == "description" and source.checks_placement:
            _check_placement(model)
    warn_of_uncertain_layers(model)
    return _with_sequence(model, source)


def _encoded_by_code(source: Source, example: Any) -> Any:
    """A real example of a folder that has no stored encoding goes through its `encode`, which may change the shape."""
    if source.folder is None or not any(map(has_fractions, values.as_arrays(example))):
        return example
    coding = find_coding(source.model)
    return example if coding is None or coding.encoding is not None else coding.encoded(coding.floats(example))


def _shapes_from_example(source: Source, example: Any) -> CandidateShapes:
    candidates = []
    if example is not None:
        example = _encoded_by_code(source, example)
        candidates = samples.shapes_for([array.shape for array in values.as_arrays(example)], batched_first=True)
    if not candidates and kind_of(source.model) != "export" and not _with_stored_shapes(source, [], "likely")[0]:
        raise InputError("the example is missing or has no axes. Give a batch of inputs.")
    return candidates


def open_with_example(source: Source, example: Any) -> Model:
    """`open_source` for a caller in Python, who gives a batch in place of shapes. An ONNX or TFLite file needs none."""
    candidates = _shapes_from_example(source, example)
    states_shapes = kind_of(source.model) == "export" and conversion_record.read_record(source.model) is None
    belief: samples.Belief = "named" if states_shapes else "likely"  # a conversion's example may be in either layout
    return open_source(source, candidates, belief)


def _keep_conversion_with(module: "nn.Module") -> None:
    """Store on a converted module what its file says of the conversion, so that a pickled copy has it too."""
    from bittrue.importer.model_file import functions

    record = conversion_record.of_module(module)
    if record is not None:
        conversion_record.attach(module, record)
        functions.keep_with(module)


def _keep_written_out_encoding_with(module: "nn.Module", source: Source) -> None:
    record = conversion_record.of_module(module)
    if record is not None and record.encoding is None:
        with muted():  # loading the module has given the warnings
            conversion_record.attach(module, _with_written_out_encoding(record, source, as_model(module, None)))


def load_for_python(source: Source, example: Any) -> AnyModel:
    """What `bittrue.load` returns: a torch module of chip layers where there can be one, and otherwise a `Model`."""
    require_weights(source)
    kind = kind_of(source.model)
    if kind == "code" and not (source.no_bias or source.sequence):  # `open_source` refuses those two for code
        module, shapes = load_module(source, _shapes_from_example(source, example))
        _keep_conversion_with(module)
        if source.folder is not None:
            keep_shapes_with(module, shapes)
            _keep_written_out_encoding_with(module, source)
        return module
    model = open_with_example(source, example)
    if kind == "export" or source.sequence:
        return model
    from bittrue.layers.capture.graph_module import as_module

    module = as_module(model)
    if model.conversion is not None:
        conversion_record.attach(module, model.conversion)
    if source.folder is not None:
        keep_shapes_with(module, model.input_shapes)
    return module
