"""Quantizing for a MAX7800x: choose the bits and the scales, assemble the chip layers, and measure their noise."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from bittrue.conversion import calibration
from bittrue.conversion.calibration import Samples
from bittrue.conversion.encoding import host_steps, one_or_per_channel
from bittrue.conversion.family import Job
from bittrue.conversion.float_graph import statistics, transposes
from bittrue.conversion.float_graph.graph import FloatOutput
from bittrue.conversion.float_graph.nodes import Input, Node, Weighted
from bittrue.conversion.from_onnx import qdq_notes
from bittrue.conversion.max7800x.assembly import Assembled, assemble
from bittrue.conversion.max7800x.result import ChipConversion
from bittrue.conversion.max7800x.rewriting.glue_removal import glue_left_to_encode
from bittrue.conversion.max7800x.scaling import budget, final_layers, learned, tuning
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.conversion.max7800x.scaling.refitting import ChipNetwork
from bittrue.conversion.noise_meter import Noise, NoiseMeter, checksum_of_weights
from bittrue.conversion.reference import Reference
from bittrue.conversion.rounding.refitting import refit
from bittrue.conversion.sensor.keeping import SensorInput, with_sensor
from bittrue.files import BittrueError, PathLike, muted, warn
from bittrue.graph.encoding import Encoding, InputEncoding, OutputDecoding
from bittrue.graph.encoding.layout import move_of, transposing
from bittrue.graph.model import Model
from bittrue.importer.policy import read_policy
from bittrue.layers.capture.captured import capture
from bittrue.precision.noise import decibels, relative_noise
from bittrue.simulator.describe import describing
from bittrue.targets.max7800x import fit, stages
from bittrue.targets.max7800x.devices import Device

_MOST_LISTED_LIMITS = 4
_DRAFT_INPUTS = 8
_DRAFT_BITS = 2  # for all weights of a draft, if a budget or a policy is yet to give each layer its own


def quantize(job: Job, device: Device) -> ChipConversion:
    graph = job.graph
    policy = job.weights.policy
    max_bytes = job.weights.max_bytes
    if job.qdq_file is not None:
        qdq_notes.note_chip_weights(graph, job.qdq_file.layers_with_quantized_weights())
    scaler = Scaler(graph, job.samples, int(job.weights.bits))
    probe = statistics.probe(graph, job.samples)

    quantiles = {} if policy is None else _apply_policy(policy, scaler, device)
    widths = {} if max_bytes is None else budget.widths_within_budget(scaler, probe, max_bytes)
    if widths:
        scaler.use_bits({layer: width.bits for layer, width in widths.items()})
    for node in graph.nodes:
        if node in scaler.wide:
            graph.note(node.origin, "it ends the network, so its output is wide")
    plan = _best_plan(job, scaler, probe)
    plan, probe = _with_refitted_weights(job, scaler, plan, quantiles, probe)
    assembled = assemble(scaler, plan, device, quantiles)
    _warn_unless_it_fits(assembled, device)

    encoding = Encoding(
        inputs=tuple(with_sensor(_encoding(node, scaler, plan.ranges), node) for node in graph.inputs),
        outputs=tuple(_decoding(output, scaler, plan.ranges, assembled) for output in graph.outputs),
    )
    result = ChipConversion(
        model=assembled.model,
        device=device.name,
        encoding=encoding,
        units=tuple(_unit(output, scaler, assembled) for output in graph.outputs),
        rewrites=graph.rewrites,
        meter=NoiseMeter(functools.partial(_noise, scaler, plan.ranges, assembled, job.reference, probe)),
        calibration_example=tuple(x[:1] for x in probe),
        types={name: type(layer).__name__ for name, layer in assembled.layers.items()},
        policy=None if max_bytes is None else _as_policy(scaler, assembled),
        calibration_kind=job.calibration_kind,
        _advice=graph.advice,
        _constructors=assembled.constructors,
        _policy_file=None if policy is None or isinstance(policy, Mapping) else Path(policy).absolute(),
    )
    budget.warn_if_ruinous(widths, result.meter.read(result).outputs)
    # This comes last, since running the layers updates the shifts that they store.
    return replace(result, _checksum_as_converted=checksum_of_weights(result.model))


def has_placement(job: Job, device: Device) -> bool:
    """Whether a draft of the network, with the simplest scales, can be placed on the chip."""
    has_own_bits = job.weights.policy is not None or job.weights.max_bytes is not None
    bits = _DRAFT_BITS if has_own_bits else int(job.weights.bits)
    graph = copy.deepcopy(job.graph)
    try:
        with muted():  # any warning would be about a network that the user does not get
            scaler = Scaler(graph, calibration.some(job.samples, _DRAFT_INPUTS), bits)
            draft = assemble(scaler, tuning.simplest_plan(scaler), device)
            describing.placed(_captured(draft), shares_weights=False)
    except BittrueError:
        return False
    return True


def _captured(assembled: Assembled) -> Model:
    return capture(assembled.model, [value.shape for value in assembled.model._graph.inputs.values()])


def _best_plan(job: Job, scaler: Scaler, probe: Samples) -> tuning.Plan:
    earlier_notes = len(job.graph.rewrites)
    plan = tuning.best_plan(scaler, probe)
    if job.torch_model is None:
        return plan
    with_learned_scales = learned.plan_with_learned_scales(scaler, job.torch_model, plan, probe)
    if with_learned_scales is not None:
        del job.graph.rewrites[earlier_notes:]  # which are about the other plan
        plan = with_learned_scales
    learned.note_lost_scales(scaler, job.torch_model, plan, probe)
    return plan


def _with_refitted_weights(
    job: Job, scaler: Scaler, plan: tuning.Plan, quantiles: Mapping[Node, float], probe: Samples
) -> tuple[tuning.Plan, Samples]:
    """The plan with better weights if there are such, and the inputs on which to measure its noise."""
    if all(bits == 8 for layer, bits in scaler.bits.items() if layer.role == "trained"):
        return plan, probe  # a refit would gain less than a few unseen inputs can tell, and at times lose
    network = ChipNetwork(scaler, plan, quantiles, job.quantized_layers)
    refitted = refit(network, job.samples)
    if refitted is None:
        return plan, probe
    return network.plan_with(refitted.parameters), refitted.unseen


def _apply_policy(policy: Mapping[str, Any] | PathLike, scaler: Scaler, device: Device) -> dict[Node, float]:
    """Give the scaler the policy's bits. Returns the `shift_quantile` of the layers for which the policy sets one."""
    draft = assemble(scaler, tuning.simplest_plan(scaler), device)  # a policy is checked against the layers' names
    settings = read_policy(policy, draft.model)
    for_all = {"weight_bits": settings["weight_bits"]}
    if settings["shift_quantile"] < 1:
        for_all["shift_quantile"] = settings["shift_quantile"]

    bits = {}
    quantiles: dict[Node, float] = {}
    for layer in scaler.layers:
        own = for_all | settings["overrides"].get(draft.names[layer], {})
        bits[layer] = own["weight_bits"]
        if "shift_quantile" in own and layer.role == "trained":
            quantiles[layer] = own["shift_quantile"]
    scaler.use_bits(bits)
    return quantiles


def _as_policy(scaler: Scaler, assembled: Assembled) -> dict[str, Any]:
    """A QAT policy with what was chosen for each layer."""
    overrides = {}
    for node in scaler.layers:
        name = assembled.names[node]
        layer = assembled.layers[name]
        overrides[name] = {"weight_bits": layer.bits, "shift_quantile": float(layer.shift_quantile)}
    return {"weight_bits": 8, "overrides": overrides}


def _warn_unless_it_fits(assembled: Assembled, device: Device) -> None:
    graph = _captured(assembled).graph
    broken_limits = [
        f"{violation.layer}: {violation.breach.what}: {violation.breach.figure}, and it allows {violation.breach.limit}"
        for violation in fit.check(graph, device, stages.fewest_stages(graph, device)).violations
    ]
    problems = broken_limits or assembled.oversized
    if not problems:
        return
    lines = [f"the converted model does not fit the {device.name}. bittrue inspect lists every limit, with a remedy."]
    lines += [f"  {problem}" for problem in problems[:_MOST_LISTED_LIMITS]]
    if assembled.oversized:
        lines.append("Until that is mended, only inspect loads its model file.")
    warn("\n".join(lines))


def _encoding(node: Input, scaler: Scaler, ranges: Tensor) -> InputEncoding:
    """It includes the normalization, the transposition and the glue that were folded into the input."""
    if isinstance(node, SensorInput):
        assert bool((ranges[scaler.slots.of_values[node]] == 128 * node.step).all())
        return node.encoding
    scale = one_or_per_channel(ranges[scaler.slots.of_values[node]] / 128 / node.gain)
    origin = one_or_per_channel(-node.offset / node.gain)
    layout = tuple(move_of(glue.op) for glue in glue_left_to_encode(scaler.graph, node))
    if not node.order:
        return InputEncoding(node.shape, scale, origin, layout=layout)
    float_shape = tuple(node.shape[axis] for axis in transposes.inverse(node.order))
    return InputEncoding(float_shape, scale, origin, axis=node.order[0], layout=(*transposing(node.order), *layout))


def _unit(output: FloatOutput, scaler: Scaler, assembled: Assembled) -> int:
    """What 1 in training is in simulate mode."""
    producer = next(iter(final_layers.producers(output.node)))  # they are all wide or all not
    if isinstance(producer, Weighted) and producer in scaler.wide:
        return int(2 ** (6 + assembled.layers[assembled.names[producer]].bits))
    return 128


def _decoding(output: FloatOutput, scaler: Scaler, ranges: Tensor, assembled: Assembled) -> OutputDecoding:
    producers = final_layers.producers(output.node)
    gain = assembled.gains[next(iter(producers))]  # they all have the same
    scale = float(ranges[scaler.slots.of_values[output.node]].max()) * gain / _unit(output, scaler, assembled)
    layer_names = sorted(assembled.names[node] for node in producers if node in assembled.names)
    raw_scales = {name: scale * 2.0 ** assembled.layers[name].exponent for name in layer_names}
    shape = output.node.shape
    return OutputDecoding(shape, scale, host=host_steps(output.host, shape), raw_scales=raw_scales)


def _noise(
    scaler: Scaler, ranges: Tensor, assembled: Assembled, reference: Reference, probe: Samples, result: ChipConversion
) -> Noise:
    """The signal-to-noise ratios that the chip layers themselves have against the reference."""
    on_chip: dict[Node, Tensor] = {}

    def keep(node: Node, _layer: nn.Module, _operands: Any, layer_result: Tensor) -> None:
        on_chip[node] = layer_result.cpu() * assembled.gains[node] * ranges[scaler.slots.of_values[node]]

    hooks = [
        assembled.layers[name].register_forward_hook(functools.partial(keep, node))
        for node, name in assembled.names.items()
    ]
    outputs = [y.cpu() for y in result.without_tails().predict(probe)]
    for hook in hooks:
        hook.remove()

    noise = {
        assembled.names[node]: decibels(relative_noise(exact, on_chip[node]))
        for node, exact in reference.layer_results(scaler.graph, probe)
        if node in on_chip
    }
    snr = [
        decibels(relative_noise(exact, found)) for exact, found in zip(reference.outputs(scaler.graph, probe), outputs)
    ]
    return Noise(noise, snr)
