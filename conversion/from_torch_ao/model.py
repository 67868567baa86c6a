"""`TorchQuantizedModel`: a model that torch has quantized, both as it is read and as it was given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.conversion import calibration
from bittrue.conversion.calibration import Samples
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Node
from bittrue.conversion.from_onnx import saturation
from bittrue.conversion.from_torch import refusals
from bittrue.conversion.from_torch.reading_check import TailOperands, difference, outputs_and_tail_operands
from bittrue.conversion.from_torch_ao import prepared
from bittrue.conversion.from_torch_ao.float_run import Activation, FloatRun
from bittrue.conversion.from_torch_ao.quantizer import Quantizer
from bittrue.conversion.reference import Reference
from bittrue.files import BittrueError, InputError, brief
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation
from bittrue.layers.base import label
from bittrue.layers.capture import deploy
from bittrue.layers.capture.tracing import tensors_in

_COMPARED_INPUTS = 3
_SAME_VALUES = 1e-8  # relative noise between two float32 computations of one tensor


def is_quantized_by_torch(model: nn.Module) -> bool:
    for module in model.modules():
        if prepared.is_fake_quantizer(module) or prepared.is_observer(module):
            return True
        classes = [kind for kind in type(module).__mro__ if not kind.__name__.endswith("FloatFunctional")]
        if any(kind.__module__.startswith("torch.ao.nn.") and ".quantized." in kind.__module__ for kind in classes):
            return True
        if isinstance(module, torch.fx.GraphModule) and any("quantize" in str(x.target) for x in module.graph.nodes):
            return True
    return False


def _real(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _as_model_inputs(graph: FloatGraph, samples: Samples) -> list[Tensor]:
    """They are copies, since a model may work in place."""
    return [x.clone() for x in calibration.with_indices(samples, [node.index_counts for node in graph.inputs])]


class TorchQuantizedModel(Reference):
    def __init__(self, private_copy: nn.Module) -> None:
        """The copy becomes `module`, which is the one to trace. There, each quantizer is a `saturation.quantized`."""
        self._notes: dict[tuple[str, str], None] = {}  # each is a quantizer's name and a sentence, in their order
        prepared.replace_all(private_copy, self._frozen)
        self._as_given = deploy.copy_of(private_copy)
        prepared.replace_all(self._as_given, lambda _, part: nn.Identity() if prepared.is_observer(part) else part)

        self.module = private_copy
        prepared.replace_all(self.module, prepared.StandIn)
        self.module.register_forward_pre_hook(self._start_run, prepend=True)
        self.module.register_forward_hook(self._end_run, always_call=True)

        self._run: FloatRun | None = None
        self._seen: list[tuple[Tensor, Quantizer]] = []  # the activations that the latest run quantized
        self._activations: dict[tuple[float, ...], QuantizedActivation] = {}
        self._limits: dict[int, saturation.Limits] = {}  # for each of those, if the scales are dropped
        self._saturation_threshold: float | None = None  # while it is set, `_limits` are chosen from the values

    @property
    def has_activation_scales(self) -> bool:
        """The module must have run."""
        return bool(self._seen)

    def _note(self, name: str, text: str) -> None:
        self._notes[name, text] = None

    def note_unused_quantizers(self, graph: FloatGraph) -> None:
        """The module must have run."""
        for name, text in self._notes:
            graph.note(name, text)

    def _frozen(self, name: str, module: nn.Module) -> nn.Module:
        if prepared.has_seen_no_data(module):
            self._note(label(name), "it has seen no data, so it has no scale, and is left out")
            return nn.Identity()
        prepared.freeze(module)
        return module

    def _start_run(self, _module: nn.Module, inputs: Any) -> None:
        self._seen = []
        self._run = FloatRun(tensors_in(inputs), self._saturated, self._note)
        self._run.__enter__()

    def _end_run(self, *_: Any) -> None:
        if self._run is not None:
            self._run.__exit__(None, None, None)
        self._run = None

    def _saturated(self, activation: Activation, quantizer: Quantizer) -> Tensor:
        """What a trace shows in the quantizer's place."""
        x = activation.values
        index = len(self._seen)
        self._seen.append((x.clone(), quantizer))
        # Tensors that share a scale must get the same integers too, or they would be requantized.
        numbers = (float(quantizer.scales), float(quantizer.zero_points), quantizer.low, quantizer.high)
        given = self._activations.setdefault(numbers, quantizer.as_activation(activation.follows_relu))
        if self._saturation_threshold is not None:
            maker: saturation.Maker = "input" if activation.is_input else "other"
            limits = saturation.limits_to_keep(x, given, maker, self._saturation_threshold)
            self._limits[index] = limits if quantizer.rounds else saturation.UNLIMITED
        elif index in self._limits:
            return saturation.clamped(x.clone(), self._limits[index])
        result: Tensor = saturation.quantized(x, given)
        return result

    @contextmanager
    def _failure_explained(self) -> Iterator[None]:
        try:
            yield
        except BittrueError:
            raise
        except Exception as error:
            raise InputError(
                f"{refusals.title(self.module)}.forward fails on the calibration: {brief(error)}\n"
                "Check the calibration's shape, and that the model runs on the CPU at any batch size."
            ) from error

    def drop_scales(self, batch: Sequence[Tensor]) -> None:
        """From here on, `module` is a float model, with the saturation that the batch shows it to rely on."""

        def run(threshold: float | None) -> list[Tensor]:
            self._saturation_threshold = threshold
            with self._failure_explained():
                return outputs_and_tail_operands(self.module, batch)

        saturation.choose_limits(run)

    def quantizers_in(self, graph: FloatGraph, samples: Samples) -> dict[Node, Quantizer]:
        """The nodes whose result the model rounds. Rewriting has moved and fused them, so their values identify them.

        A node may have taken in a ReLU or a saturation after its quantizer, which both commute with the rounding.
        """
        batch = calibration.some(samples, _COMPARED_INPUTS)
        self.module(*_as_model_inputs(graph, batch))
        candidates: dict[int, list[tuple[Tensor, Quantizer]]] = {}
        for values, quantizer in self._seen:
            ordered = values.flatten().sort().values  # a node may have its axes in another order
            saturated = quantizer.saturated(ordered)
            forms = (ordered, saturated, ordered.relu(), saturated.relu()) if quantizer.rounds else ()
            candidates.setdefault(len(ordered), []).extend((form, quantizer) for form in forms if form.any())

        found = {}
        for node, _, result in graph.walk(batch):
            ordered = result.flatten().sort().values
            for values, quantizer in candidates.get(len(ordered), []):
                if difference(values, ordered) < _SAME_VALUES:
                    found[node] = quantizer
                    break
        return found

    def layer_results(self, graph: FloatGraph, probe: Samples) -> Iterator[tuple[Node, Tensor]]:
        quantizers = self.quantizers_in(graph, probe)

        def as_in_model(node: Node, result: Tensor) -> Tensor:
            return quantizers[node].rounded(result) if node in quantizers else result

        return ((node, result) for node, _, result in graph.walk(probe, as_in_model))

    def outputs(self, graph: FloatGraph, probe: Samples) -> list[Tensor]:
        """Those of the model itself. Where a tail is left to the host, they are the operand of its first call."""
        with self._failure_explained(), TailOperands() as tails:
            returned = tensors_in(self._as_given(*_as_model_inputs(graph, probe)))
        if not any(output.host for output in graph.outputs):
            return list(map(_real, returned))

        wanted = {output.node for output in graph.outputs}
        in_graph = {node: result for node, result in self.layer_results(graph, probe) if node in wanted}
        outputs = []
        for output, own in zip(graph.outputs, returned):
            expected = in_graph[output.node]
            operands = [_real(x) for x in tails.operands if x.shape == expected.shape] if output.host else [_real(own)]
            # Where tails are joined, the model never has their operands in one tensor.
            outputs.append(min(operands, key=lambda x: difference(expected, x), default=expected))
        return outputs
