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
from bittrue.conversion.from_torch_ao.float_run import Activation, FloatRun, NormsWithChannelsFirst
from bittrue.conversion.from_torch_ao.quantizer import Quantizer
from bittrue.conversion.reference import Reference
from bittrue.files import BittrueError, InputError, brief, listing
from bittrue.importer.onnx.quantized.float_network import QuantizedActivation
from bittrue.layers.capture import deploy
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import relative_noise

_COMPARED_INPUTS = 3
_POOR_NOISE = 10**-1.8  # 18 dB, which leaves no room for the noise of a conversion
_SAME_VALUES = 1e-8  # relative noise between two float32 computations of one tensor


def _calls_fake_quantization(module: nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and any(name.startswith("fake_quantize_per_") for name in code.co_names)


def is_quantized_by_torch(model: nn.Module) -> bool:
    for module in model.modules():
        if prepared.is_fake_quantizer(module) or prepared.is_observer(module) or _calls_fake_quantization(module):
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
        self._without_data: list[str] = []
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
        if self._without_data:
            graph.note(listing(self._without_data, 4), "without a scale, as no data has been seen there, and left out")
        for name, text in self._notes:
            graph.note(name, text)

    def _frozen(self, name: str, module: nn.Module) -> nn.Module:
        if prepared.has_seen_no_data(module):
            self._without_data.append(name)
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

    def inputs_without_zero_point(self, graph: FloatGraph, samples: Samples) -> list[Node]:
        """The inputs whose own scale any target can hold."""
        quantizers = self.quantizers_in(graph, samples)
        return [x for x in graph.inputs if x in quantizers and quantizers[x].needs_no_zero_point(is_nonnegative=False)]

    def cause_of_poor_outputs(self, graph: FloatGraph, probe: Samples, poor_outputs: list[int]) -> str | None:
        """The cause and a remedy, if these outputs would be poor even without any noise from the conversion."""
        own = self.outputs(graph, probe)

        def are_poor(outputs: Sequence[Tensor]) -> bool:
            return all(relative_noise(own[index], outputs[index]) > _POOR_NOISE for index in poor_outputs)

        if not are_poor(graph.run(probe)):
            return None
        if are_poor(self._rounded_outputs(graph, probe)):
            return (
                "the model's quantized kernels or fake quantizers do not compute what float layers with its scales do, "
                "and the conversion follows those. Check the model's own accuracy. Convert the prepared or float model."
            )
        return (
            "that depends on just how the model rounds its activations, which the device does not copy. Check the "
            "accuracy. Fine-tune the result, whose forward pass is the device's."
        )

    def _rounded_outputs(self, graph: FloatGraph, probe: Samples) -> list[Tensor]:
        """The graph's outputs, if it rounds where the model does."""
        wanted = {output.node for output in graph.outputs}
        results = {node: result for node, result in self.layer_results(graph, probe) if node in wanted}
        return [results[output.node] for output in graph.outputs]

    def layer_results(self, graph: FloatGraph, probe: Samples) -> Iterator[tuple[Node, Tensor]]:
        quantizers = self.quantizers_in(graph, probe)

        def as_in_model(node: Node, result: Tensor) -> Tensor:
            return quantizers[node].rounded(result) if node in quantizers else result

        return ((node, result) for node, _, result in graph.walk(probe, as_in_model))

    def outputs(self, graph: FloatGraph, probe: Samples) -> list[Tensor]:
        """Those of the model itself. Where a tail is left to the host, they are the operand of its first call."""
        with self._failure_explained(), NormsWithChannelsFirst(), TailOperands() as tails:
            returned = tensors_in(self._as_given(*_as_model_inputs(graph, probe)))
        if not any(output.host for output in graph.outputs):
            return list(map(_real, returned))

        outputs = []
        for output, own, expected in zip(graph.outputs, returned, self._rounded_outputs(graph, probe)):
            operands = [_real(x) for x in tails.operands if x.shape == expected.shape] if output.host else [_real(own)]
            # Where tails are joined, the model never has their operands in one tensor.
            outputs.append(min(operands, key=lambda x: difference(expected, x), default=expected))
        return outputs
