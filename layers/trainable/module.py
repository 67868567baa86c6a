"""An integer model as a torch module, with real weights as its parameters.

Whenever the parameters have changed, they are rounded into the model's file, and the importer reads that anew. The
forward pass runs the graph that it gives. So what is evaluated is what `save` writes, by construction.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bittrue.files import InputError, PathLike, UnsupportedError, values
from bittrue.graph import ops, stream
from bittrue.graph.graph import Output
from bittrue.graph.model import HoldsModel, Model
from bittrue.graph.passes import states
from bittrue.layers.trainable import exact, tail
from bittrue.layers.trainable.forward import ForwardPass, Signal, TrainedFields, with_value
from bittrue.layers.trainable.saving import save_file
from bittrue.layers.trainable.stored import Stored, WeightFile, round_all


class _Together(torch.autograd.Function):
    """Returns its operands. If one of them gets a gradient, they all do, if only of zeros.

    So DistributedDataParallel finds no unused parameter where a loss leaves out one of the model's outputs.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        return tuple(parameter.clone() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


class _Snapshot:
    """All that follows from one set of values of the parameters."""

    def __init__(self, file: WeightFile, parameters: Sequence[Tensor]) -> None:
        self._file = file
        self._parameters = [parameter.detach().clone() for parameter in parameters]
        arrays = [parameter.cpu().double().numpy() for parameter in self._parameters]
        self.changed = round_all(dict(zip(file.constants, arrays)))

    def is_of(self, parameters: Sequence[Tensor]) -> bool:
        """Compares values, since a write through `.data` or NumPy leaves no other trace."""
        pairs = zip(parameters, self._parameters)
        return all((new.device, new.dtype) == (old.device, old.dtype) and torch.equal(new, old) for new, old in pairs)

    @cached_property
    def model(self) -> Model:
        return self._file.model(self.changed) if self.changed else self._file.original

    @cached_property
    def model_to_train(self) -> Model:
        try:
            return self._file.model_to_train(self.changed) if self.changed else self._file.original
        except InputError as error:
            raise InputError(
                f"the weights have left what the device can compute: {error} Go back to an earlier state_dict, and "
                "lower the learning rate."
            ) from error

    def steps_per_unit(self, constant: Stored) -> np.ndarray:
        """By how much each integer rises with its real value."""
        scales = self.changed.get(constant, constant.original).scales.astype(np.float64)
        return np.divide(1, scales, out=np.zeros_like(scales), where=scales > 1e-30)


def _as_signal(given: Any, checked: np.ndarray, device: torch.device) -> Signal:
    has_gradient = isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled()
    return Signal(exact.as_tensor(checked, device), given.to(device, torch.float32) if has_gradient else None)


def _joined(steps: Sequence[Signal]) -> Signal:
    has_gradient = any(step.real is not None for step in steps)
    real = torch.cat([step.as_float() for step in steps]) if has_gradient else None
    return Signal(torch.cat([step.exact for step in steps]), real)


def _as_output(signal: Signal, value: ops.Value) -> Tensor:
    """In the narrowest float type that holds it."""
    needs_float64 = value.dtype != "float32" and value.magnitude > ops.FLOAT32_EXACT
    result = signal.exact.to(torch.float64 if needs_float64 else torch.float32, copy=True).contiguous()
    return result if signal.real is None else with_value(signal.real, result)


def device_of(module: nn.Module, inputs: Sequence[Any]) -> torch.device:
    """That of the parameters, or else that of the inputs."""
    tensors = (x for x in (*module.parameters(), *inputs) if isinstance(x, Tensor))
    device = next((x.device for x in tensors), torch.device("cpu"))
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the forward pass cannot be exact on a '{device.type}' device. Use the CPU or CUDA.")
    return device


class Trainable(nn.Module, HoldsModel):
    """What `bittrue.trainable` returns for a TFLite or a quantized ONNX model.

    Its parameters are named like `layers.3_conv_2d.weight`, and have the layout that they have in the file.
    """

    def __init__(self, file: WeightFile) -> None:
        super().__init__()
        self._file = file
        self._snapshot: _Snapshot | None = None
        self.reset()
        self.layers = nn.ModuleDict({constant.layer: nn.Module() for constant in file.constants})
        with torch.inference_mode(False):
            for constant in file.constants:
                real = torch.from_numpy(constant.real_values().astype(np.float32))
                self.layers[constant.layer].register_parameter(constant.role, nn.Parameter(real))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_snapshot": None}

    def __getattr__(self, name: str) -> Any:
        """It stands in for a loaded model, and so has the attributes of its `integer_model` too, such as `graph`."""
        if not name.startswith("_") and (name in Model.__dataclass_fields__ or hasattr(Model, name)):
            return getattr(self.integer_model(), name)
        return super().__getattr__(name)

    def reset(self) -> None:
        """Go back to the initial state, to begin another sequence."""
        self._state: list[Tensor] | None = None
        self._inputs_seen = 0

    def _real_weights(self) -> list[Tensor]:
        return [getattr(self.layers[constant.layer], constant.role) for constant in self._file.constants]

    def _current(self) -> _Snapshot:
        parameters = self._real_weights()
        if self._snapshot is None or not self._snapshot.is_of(parameters):
            self._snapshot = _Snapshot(self._file, parameters)
        return self._snapshot

    def integer_model(self) -> Model:
        return self._current().model

    def is_trained(self) -> bool:
        """Whether any of its integers or scales differs from the source's."""
        return bool(self._current().changed)

    def content_for(self, path: Path) -> bytes:
        """What `save` would write there."""
        return self._file.content_for(path, self._current().changed)

    def save(self, path: PathLike, *, force: bool = False) -> Path:
        """Write the model's own kind of file. Only its weights, its biases and their scales differ from the source's.

        Unless `force` is set, it replaces only this model with other weights, or what this program has saved there. It
        never replaces the source, unless this program has saved that.
        """
        save_file(self._file, Path(path), self.content_for(Path(path)), force)
        return Path(path)

    def _trained_fields(self, snapshot: _Snapshot, device: torch.device) -> TrainedFields:
        """The graph's weights and biases as functions of the parameters, without the rounding."""
        if not torch.is_grad_enabled():
            return {}
        reals = dict(zip(self._file.constants, self._real_weights()))
        learning = [constant for constant, real in reals.items() if real.requires_grad]
        if learning:
            reals.update(zip(learning, _Together.apply(*(reals[constant] for constant in learning))))

        def in_steps(constant: Stored) -> Tensor:
            return (reals[constant].float() * exact.as_tensor(snapshot.steps_per_unit(constant), device)).flatten()

        fields = {}
        for use in self._file.uses:
            sources = torch.cat([in_steps(constant) for constant in use.sources])
            if sources.requires_grad:
                picked = sources.index_select(0, exact.as_tensor(use.positions.ravel(), device))
                for name in use.node_names(snapshot.model_to_train.graph):
                    fields[name, use.field] = picked.reshape(use.positions.shape)
        return fields

    def _in_sequence(
        self, model: Model, wanted: list[str], inputs: list[Signal], trained: TrainedFields
    ) -> list[Signal]:
        """One input after the other. Gradients flow back through the state as far as the first input of this call."""
        device = inputs[0].exact.device
        step_graph = states.with_states_as_ports(replace(model.graph, outputs=tuple(map(Output, wanted))))
        carried = self._state or [exact.as_tensor(x, device) for x in states.initial_values(model.graph)]
        state = [Signal(x.to(device, copy=True)) for x in carried]
        state_shapes = [(1, *model.graph.values[each.read].shape) for each in model.graph.states]
        steps = []
        for row in range(len(inputs[0].exact)):
            now = [signal.moved(itemgetter(slice(row, row + 1))) for signal in inputs]
            results = ForwardPass(step_graph, [*now, *state], trained).outputs()
            steps.append(results[: len(wanted)])
            written = zip(results[len(wanted) :], state_shapes)
            state = [new.moved(partial(torch.reshape, shape=shape)) for new, shape in written]
        self._state = [signal.exact for signal in state]
        return [_joined(parts) for parts in zip(*steps)]

    def _run(self, given: Sequence[Any], batch: values.Batch, carries_state: bool) -> list[Tensor]:
        device = device_of(self, given)
        snapshot = self._current()
        model = snapshot.model_to_train
        inputs = [_as_signal(x, checked, device) for x, checked in zip(given, batch)]
        trained = self._trained_fields(snapshot, device)
        wanted = list(model.tail.reads) if model.tail else [output.tensor for output in model.graph.outputs]
        if carries_state:
            signals = self._in_sequence(model, wanted, inputs, trained)
        else:
            signals = ForwardPass(replace(model.graph, outputs=tuple(map(Output, wanted))), inputs, trained).outputs()
        if model.tail:
            return tail.finish(model.tail, batch, dict(zip(wanted, signals)), self._file.batch_size)
        return [_as_output(signal, model.graph.values[name]) for name, signal in zip(wanted, signals)]

    def forward(self, *inputs: Any) -> list[Tensor]:
        """It takes what `Simulator.run` takes, and returns the same values as floats."""
        given = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], tuple) else inputs
        original = self._file.original
        self._file.require_encoded(tuple(given))
        batch = values.as_batch(tuple(given), original.input_shapes, original.input_types)
        if not len(batch[0]):  # a row of zeros gives the results' shapes, and zeros as the gradients
            zeros = tuple(np.zeros((1, *x.shape[1:]), x.dtype) for x in batch)
            return [y[:0] for y in self._run(zeros, zeros, carries_state=False)]
        stream.require_one_input(original, self._inputs_seen + len(batch[0]))
        outputs = self._run(given, batch, carries_state=original.sequence is True)
        self._inputs_seen += len(batch[0])
        return outputs
