"""From a model file and a checkpoint to a module of chip layers."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from bittrue.files import BittrueError, InputError, listing, muted, place, values, warn
from bittrue.files.samples import Belief, ambiguous_shape
from bittrue.files.values import MAX_TENSOR_VALUES, Shape
from bittrue.importer.checkpoint import quantizing, weights
from bittrue.importer.checkpoint.reader import Checkpoint, read_checkpoint
from bittrue.importer.model_file import arguments, factories, pickling
from bittrue.importer.source import Source, split_source
from bittrue.layers import modes, setting
from bittrue.layers.arithmetic.parameters import pool_op
from bittrue.layers.capture import captured, deploy
from bittrue.layers.capture.tracing import Trace, tensors_in
from bittrue.layers.weighted import QuantizationAwareModule

Shapes = tuple[Shape, ...]  # one for each input
_PLAIN_POOLS = {nn.MaxPool1d: "Max", nn.MaxPool2d: "Max", nn.AvgPool1d: "Avg", nn.AvgPool2d: "Avg"}


def load(
    source: Source, possible: Sequence[Shapes], provided: Mapping[str, ModuleType], belief: Belief = "likely"
) -> tuple[nn.Module, Shapes]:
    """`possible` are the shapes that the sample may stand for. Without a checkpoint, the weights are arbitrary."""
    path, name = split_source(source.model)
    checkpoint = None if source.checkpoint is None else read_checkpoint(source.checkpoint)
    if checkpoint is not None:
        checkpoint.require_finite()
    own = source.setting(checkpoint and checkpoint.extra("device"))
    with setting.using(own), factories.imported(path, provided) as module:
        factory = factories.find_factory(module, path, name, checkpoint.arch if checkpoint else None)
        errors = []
        working = []
        for shapes in _likeliest_first(possible, checkpoint):
            try:
                for shape in shapes:
                    values.check_size(shape)
                model = _construct(factory, path, source, shapes[0], checkpoint)
                with place(path):
                    working.append((model, shapes, captured.trace_shapes(model, shapes)))
            except BittrueError as error:
                errors.append((error, shapes[0]))
                continue
            if belief == "named" or _suits_chip(working[-1][2]):
                break
        if not working:
            raise _explained(*errors[0], checkpoint)
        model, shapes, trace = working[-1] if _suits_chip(working[-1][2]) else working[0]
        if belief == "open" and _suits_chip(trace):
            _require_one_reading(model, shapes, possible)
        _adopt_plain_pools(model, trace)
        _finish(model, shapes, source, checkpoint)
    pickling.enable(model)
    return model, shapes


def _suits_chip(trace: Trace) -> bool:
    """Whether each layer gets one tensor for each input, and a linear layer one vector."""
    return all(
        ref.shape[0] == trace.inputs[0].shape[0]
        and not (isinstance(getattr(step.layer, "op", None), nn.Linear) and math.prod(ref.shape[1:-1]) > 1)
        for step in trace.layer_steps
        for ref in step.inputs
    )


def _require_one_reading(model: nn.Module, shapes: Shapes, possible: Sequence[Shapes]) -> None:
    for other in (other for other in possible if math.prod(other[0]) != math.prod(shapes[0])):
        try:
            if not _suits_chip(captured.trace_shapes(model, other)):
                continue
        except BittrueError:
            continue
        raise ambiguous_shape(shapes, other)


def _first_weight(checkpoint: Checkpoint | None) -> Shape:
    return tuple(checkpoint.state[checkpoint.layers[0] + "op.weight"].shape) if checkpoint and checkpoint.layers else ()


def _likeliest_first(possible: Sequence[Shapes], checkpoint: Checkpoint | None) -> list[Shapes]:
    """A convolution's weight tells how many axes and channels an input has."""
    weight = _first_weight(checkpoint)
    if len(weight) < 3:
        return list(possible)
    return sorted(possible, key=lambda shapes: (len(shapes[0]) != len(weight) - 1, shapes[0][0] != weight[1]))


def _explained(error: BittrueError, shape: Shape, checkpoint: Checkpoint | None) -> BittrueError:
    weight = _first_weight(checkpoint)
    if len(weight) < 3 or (len(shape) == len(weight) - 1 and shape[0] == weight[1]):
        return error
    hint = " It looks channels-last: pass --layout hwc, or move the channels first." if shape[-1] == weight[1] else ""
    wanted = f"({weight[1]}, {'length' if len(weight) == 3 else 'height, width'})"
    return type(error)(f"{error}\nThe sample has shape {shape}, and the checkpoint's first layer takes {wanted}.{hint}")


def _guesses(source: Source, shape: Shape, checkpoint: Checkpoint | None) -> Iterator[dict[str, Any]]:
    """The arguments that the trainer may have called the factory with, the likeliest first."""
    simulate = source.simulate
    known = {
        "pretrained": False,
        "num_channels": shape[0],
        "dimensions": (*shape[1:], 1, 1)[:2] if len(shape) <= 3 else shape[1:],
        "weight_bits": 8 if simulate else None,
        "bias_bits": 8 if simulate else None,
        "quantize_activation": simulate,
    }
    classes: list[dict[str, Any]] = [{}]
    biases: list[dict[str, Any]] = [{}, {"bias": True}, {"bias": False}]
    if checkpoint is not None and checkpoint.layers:
        classes.insert(0, {"num_classes": len(checkpoint.state[checkpoint.layers[-1] + "op.weight"])})
        first = checkpoint.layers[0] + "op.bias" in checkpoint.state
        biases = [{"bias": first}, {"bias": not first}]
    defaults = {key: value for key, value in known.items() if key not in ("num_channels", "dimensions")}
    for base, count, bias in itertools.product((known, defaults), classes, biases):
        yield {**base, **count, **bias}


@contextmanager
def _bounded_trial_runs() -> Iterator[None]:
    """A constructor may run its layers to find their sizes, which for a huge input would fill the memory."""
    thread = threading.get_ident()

    def check(layer: nn.Module, operands: tuple[Any, ...]) -> None:
        op = layer.op if isinstance(layer, QuantizationAwareModule) else layer
        if threading.get_ident() == thread and isinstance(op, nn.Conv1d | nn.Conv2d | nn.ConvTranspose2d):
            size = max((op.out_channels * math.prod(x.shape[2:]) for x in tensors_in(operands)), default=0)
            if size > MAX_TENSOR_VALUES:
                raise InputError(
                    f"the constructor runs a layer that gives {size:,} values, past the limit of "
                    f"{MAX_TENSOR_VALUES:,}. Use a smaller input."
                )

    with register_module_forward_pre_hook(check):
        yield


def _construct(
    factory: factories.Factory, path: Path, source: Source, shape: Shape, checkpoint: Checkpoint | None
) -> nn.Module:
    """The model that the checkpoint fits."""

    def build(guess: Mapping[str, Any]) -> nn.Module:
        with muted(), _bounded_trial_runs():
            model = factories.build(factory, path, guess, source.args).float().eval()
        if checkpoint is not None:
            weights.drop_folded_batchnorm(model, checkpoint)
        return model

    failure: BittrueError | None = None
    attempts = []
    for guess in _guesses(source, shape, checkpoint):
        unknown = [name for name in arguments.required(factory) if name not in {*guess, *source.args}]
        for trial in (guess, *([guess | dict.fromkeys(unknown, arguments.TRIAL)] if unknown and checkpoint else [])):
            try:
                model = build(trial)
            except BittrueError as error:
                failure = failure or error
                continue
            if checkpoint is None or not ((problems := weights.disagreements(model, checkpoint)) or unknown):
                return model
            attempts.append((problems, trial, unknown))
    attempts.sort(key=lambda attempt: len(attempt[0]))
    for _, trial, unknown in attempts[:1]:
        assert checkpoint is not None
        if solved := _solved(factory, build, trial, unknown, source.args, checkpoint):
            return solved
    if failure and (not attempts or attempts[0][2]):
        raise failure
    assert checkpoint is not None
    nearest = attempts[0][0]
    more = f"\n  and {len(nearest) - 5} more" if len(nearest) > 5 else ""
    raise InputError(
        f"{checkpoint.path}: does not fit the model in {path}:\n  " + "\n  ".join(nearest[:5]) + f"{more}\n"
        "Check that it is of this architecture, and give the factory the arguments that it was trained with, "
        "such as --arg num_classes=N (args= in Python)."
    )


def _solved(
    factory: factories.Factory,
    build: Callable[[Mapping[str, Any]], nn.Module],
    guess: dict[str, Any],
    unknown: list[str],
    given: Mapping[str, Any],
    checkpoint: Checkpoint,
) -> nn.Module | None:
    """The model with the arguments that the checkpoint's shapes decide. They must decide all that are `unknown`."""

    def shapes_with(changes: Mapping[str, Any]) -> dict[str, Shape] | None:
        try:
            return {key: tuple(x.shape) for key, x in build({**guess, **changes}).state_dict().items()}
        except BittrueError:
            return None

    model = build(guess)
    sizes = arguments.whole_numbers(factory, model, guess)
    free = {name: x for name, x in sizes.items() if name not in {*given, "num_channels", "weight_bits", "bias_bits"}}
    wanted = {key: tuple(x.shape) for key, x in weights.own_state(model, checkpoint).items()}
    found = {name: guess[name] for name in unknown} | arguments.solve(free, wanted, shapes_with)
    if any(shapes_with(found) == shapes_with({**found, name: 2 * found[name]}) for name in unknown):
        return None
    if not found or weights.disagreements(model := build({**guess, **found}), checkpoint):
        return None
    if others := [f"{name}={value}" for name, value in found.items() if name != "num_classes"]:
        warn(f"{checkpoint.path}: its shapes need {listing(others)}, so the factory gets that. --arg says it for sure.")
    return model


def _adopt_plain_pools(model: nn.Module, trace: Trace) -> None:
    """A description deploys a plain pooling layer as chip pooling, so that is what it is taken for."""
    plain: dict[Any, str] = {x.module: str(x) for x in trace.feeding_layers if type(x.module) in _PLAIN_POOLS}
    adopted = {}
    for pool, name in plain.items():
        padding = pool.padding if isinstance(pool.padding, tuple | list) else (pool.padding,)
        if any(padding) or pool.ceil_mode or getattr(pool, "divisor_override", None) or pool_op(pool, False).area > 256:
            raise InputError(
                f"{name}: pools with padding, ceil_mode, a divisor or a window past 16x16, and the chip has none "
                "of these. Use ai8x.MaxPool2d or ai8x.AvgPool2d."
            )
        adopted[pool] = QuantizationAwareModule(_PLAIN_POOLS[type(pool)], pool=pool)
    for parent in list(model.modules()):
        for name, child in parent._modules.items():
            if child in adopted:
                parent._modules[name] = adopted[child]
    if plain:
        warn(f"{listing(plain.values())}: plain pooling between chip layers is taken as the chip's, as it is deployed.")


def _finish(model: nn.Module, shapes: Shapes, source: Source, checkpoint: Checkpoint | None) -> None:
    if checkpoint is not None:
        weights.fill(model, checkpoint)
    quantized = checkpoint is not None and (checkpoint.is_quantized or not checkpoint.layers)
    if not source.simulate:
        if checkpoint is not None and checkpoint.is_quantized:
            raise InputError(f"{checkpoint.path}: is quantized already, and a trained checkpoint is needed here.")
        modes.update_model(model)
        deploy.keep_setting(model.eval())
        return
    if not quantized:
        quantizing.quantize_model(model, Path(source.checkpoint or source.model))
    if checkpoint is not None:
        (weights.check_quantized if quantized else weights.announce_quantizing)(checkpoint)
    captured.settle(model.eval(), shapes, strict=True)
