"""The steps of a conversion for a MAX7800x, in order."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from bittrue.conversion.calibration import Samples
from bittrue.conversion.encoding import Decoding, Encoding, Numbers
from bittrue.conversion.family import Job
from bittrue.conversion.float_graph import statistics
from bittrue.conversion.float_graph.nodes import Input, Node, Output, Weighted, rows
from bittrue.conversion.float_graph.transposes import inverse
from bittrue.conversion.max7800x import assembly, bit_widths, glue_layers
from bittrue.conversion.max7800x.scaling import final_layers, tuning
from bittrue.conversion.max7800x.scaling.ranges import Scaler
from bittrue.conversion.result import Conversion
from bittrue.files import warn
from bittrue.graph import ops
from bittrue.graph.graph import Graph
from bittrue.importer.policy import read_policy
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.graph_module import Call, glue_call
from bittrue.precision.noise import decibels, relative_noise
from bittrue.targets.max7800x import fit, stages
from bittrue.targets.max7800x.devices import Device


class Converted(NamedTuple):
    result: Conversion
    constructors: dict[str, Call]


def _numbers(values: Tensor) -> Numbers:
    each = (rows(values, 0)[:, 0] + 0.0).tolist()  # without negative zeros
    return each[0] if len(set(each)) == 1 else each


def _measured(
    result: Conversion, scaler: Scaler, ranges: Tensor, built: assembly.Assembled, probe: Samples
) -> Conversion:
    """Compare the chip layers themselves with the float model."""
    results: dict[Node, Tensor] = {}

    def keep(node: Node, _layer: nn.Module, _inputs: Any, y: Tensor) -> None:
        results[node] = y * built.gains[node] * ranges[scaler.ties.values[node]]

    model, network = result.model, scaler.network
    hooks = [
        model.get_submodule(name).register_forward_hook(functools.partial(keep, x)) for x, name in built.names.items()
    ]
    outputs = replace(result, outputs=tuple(replace(y, host=()) for y in result.outputs)).predict(probe)
    for hook in hooks:
        hook.remove()

    def ratio(exact: Tensor, found: Tensor) -> float:
        return decibels(relative_noise(exact, found))

    noise = {built.names[node]: ratio(y, results[node]) for node, _, y in network.walk(probe) if node in results}
    return replace(result, noise=noise, snr=[ratio(*pair) for pair in zip(network.run(probe), outputs)])


def _encoding(x: Input, scaler: Scaler, ranges: Tensor) -> Encoding:
    layout = [glue_call(ops.Transpose(x.order), ())] * bool(x.order)
    layout += [node.call for node in glue_layers.encoded_glue(scaler.network, x)]
    shape = tuple(x.shape[axis] for axis in inverse(x.order)) if x.order else x.shape
    scale, offset = _numbers(ranges[scaler.ties.values[x]] / 128 / x.gain), _numbers(-x.offset / x.gain)
    return Encoding(shape, scale, offset, x.order[0] if x.order else 0, tuple(layout))


def _decoding(output: Output, scaler: Scaler, ranges: Tensor, built: assembly.Assembled) -> Decoding:
    maker = next(iter(final_layers.makers(output.node)))  # all of an output's are alike in this
    unit = 2 ** (6 + scaler.fitters[maker].bits) if isinstance(maker, Weighted) and maker in scaler.wide else 128
    scale = float(ranges[scaler.ties.values[output.node]].max()) * built.gains[maker] / unit
    names = sorted(built.names[x] for x in final_layers.makers(output.node) if x in built.names)
    raw = {name: scale * 2.0 ** built.layers[name].exponent for name in names}
    return Decoding(scale, unit, output.host, raw_scales=raw)


def _warn_unless_it_fits(graph: Graph, device: Device, oversized: list[str]) -> None:
    broken = [
        f"{x.layer}: {x.breach.what}: {x.breach.figure}, and it allows {x.breach.limit}"
        for x in fit.check(graph, device, stages.fewest_stages(graph, device)).violations
    ]
    if broken or oversized:
        unloadable = "\nUntil that is mended, only inspect loads its model file." * bool(oversized)
        warn(
            f"the converted model does not fit the {device.name}. bittrue inspect lists every limit, "
            "with a remedy." + "".join(f"\n  {line}" for line in (broken or oversized)[:4]) + unloadable
        )


def _follow(policy: Any, scaler: Scaler, device: Device) -> dict[Node, float]:
    """Gives the scaler the policy's bits. Returns the quantiles that it names: the others are chosen as ever."""
    draft = assembly.assemble(scaler, tuning.first_plan(scaler), device)
    settings = read_policy(policy, draft.model)
    common = {"weight_bits": settings["weight_bits"]}
    common |= {"shift_quantile": settings["shift_quantile"]} if settings["shift_quantile"] < 1 else {}
    own = {node: common | settings["overrides"].get(draft.names[node], {}) for node in scaler.layers}
    scaler.use_bits({node: x["weight_bits"] for node, x in own.items()})
    return {node: x["shift_quantile"] for node, x in own.items() if "shift_quantile" in x and node.role == "trained"}


def _policy(scaler: Scaler, built: assembly.Assembled) -> dict[str, Any]:
    layers = {built.names[node]: built.layers[built.names[node]] for node in scaler.layers}
    own = {name: {"weight_bits": x.bits, "shift_quantile": float(x.shift_quantile)} for name, x in layers.items()}
    return {"weight_bits": 8, "overrides": own}


def convert(job: Job, device: Device) -> Converted:
    network, samples, widths = job.graph, job.samples, job.weights
    scaler, probe = Scaler(network, samples, int(widths.bits)), statistics.probe(network, samples)
    quantiles = {} if widths.policy is None else _follow(widths.policy, scaler, device)
    if widths.max_bytes is not None:
        scaler.use_bits(bit_widths.within_budget(scaler, probe, widths.max_bytes))
    for last in (node for node in network.nodes if node in scaler.wide):
        network.note(last.origin, "it ends the network, so its output is wide")
    plan = tuning.best_plan(scaler, probe)
    built = assembly.assemble(scaler, plan, device, quantiles)
    result = Conversion(
        built.model,
        device.name,
        tuple(_encoding(x, scaler, plan.ranges) for x in network.inputs),
        tuple(_decoding(output, scaler, plan.ranges, built) for output in network.outputs),
        network.rewrites,
        types={name: type(layer).__name__ for name, layer in built.layers.items()},
        policy=None if widths.max_bytes is None else _policy(scaler, built),
        calibration_kind=job.calibration_kind,
    )
    shapes = [x.shape for x in built.model._graph.inputs.values()]
    _warn_unless_it_fits(capture(built.model, shapes).graph, device, built.oversized)
    return Converted(_measured(result, scaler, plan.ranges, built, probe), built.constructors)
