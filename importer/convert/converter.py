"""The steps of a conversion, in order."""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import InputError, UnsupportedError, brief, in_words, listing, warn
from bittrue.importer.convert import assembly, final_layers, fusing, source
from bittrue.importer.convert.encoding import Decoding, Encoding, Numbers
from bittrue.importer.convert.float_graph import Glue, Input, Network, Node, Output, Weighted, rows
from bittrue.importer.convert.reading import mixed, refusals, trace_reader
from bittrue.importer.convert.result import Conversion
from bittrue.importer.convert.scaling import calibration, statistics, tuning
from bittrue.importer.convert.scaling.calibration import Samples
from bittrue.importer.convert.scaling.ranges import Scaler
from bittrue.layers.base import label
from bittrue.layers.capture import deploy
from bittrue.layers.capture.captured import capture
from bittrue.layers.capture.tracing import tensors_in
from bittrue.precision.noise import decibels, relative_noise
from bittrue.targets.max7800x import fit, stages
from bittrue.targets.max7800x.devices import WIDTHS, Device

_OBSERVERS = frozenset(["ObserverBase", "FakeQuantizeBase"])  # by name, as torch.ao.quantization is on its way out
_MOST_MISREAD = 1e-6  # relative noise between the model and its nodes: far above float32's, far below a byte's


def _float_copy(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model is a {type(model).__name__}, not a torch module. Give the float model itself.")
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError("the model is TorchScript, whose calls cannot be followed. Give the torch.nn model instead.")
    if packed := [label(name) for name, module in model.named_modules() if hasattr(module, "_packed_params")]:
        raise InputError(f"{listing(packed)}: quantized by torch already. Give the float model that it was made from.")
    if lazy := [name for name, x in model.state_dict(keep_vars=True).items() if nn.parameter.is_lazy(x)]:
        raise InputError(f"{listing(lazy, 4)}: lazy, and without values yet. Load the trained weights first.")
    copy = deploy.private_copy(model)
    for parent in list(copy.modules()):
        for name, child in parent._modules.items():
            if _OBSERVERS & {kind.__name__ for kind in type(child).__mro__}:
                parent._modules[name] = nn.Identity()
    return mixed.with_plain_layers(copy)


def _read(model: nn.Module, batches: Any, device: Device) -> tuple[Network, Samples]:
    try:
        samples = calibration.gather(batches, model)
        network = trace_reader.read(model, calibration.some(samples, 2), device)
    except InputError as error:
        if problems := refusals.by_class(model):  # such a model takes indices or states, not batches of floats
            raise refusals.refuse(model, device, problems) from error
        raise
    fusing.fuse(network)
    return network, samples


def _check_reading(model: nn.Module, network: Network, batch: Samples) -> None:
    """The nodes must compute what the model does, on other inputs and at another batch size than were traced."""
    try:
        expected = tensors_in(model(*(x.clone() for x in batch)))
    except Exception as error:
        raise InputError(
            f"{type(model).__name__}.forward fails on a batch of {len(batch[0])}: {brief(error)}\n"
            "Make it take any batch size."
        ) from error
    for index, (output, found) in enumerate(zip(network.outputs, network.run(batch))):
        found, wanted = Decoding(1.0, 1, output.host)(found), expected[index]
        if not wanted.is_floating_point():
            continue  # indices, which a tie may tip
        if found.shape != wanted.shape or relative_noise(wanted, found) > _MOST_MISREAD:
            raise UnsupportedError(
                f"{type(model).__name__}: output {index} is not what the calls seen in forward compute. Does it keep "
                "state, draw random numbers, or depend on the batch size? Make it a function of each input alone."
            )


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


def _decoding(output: Output, scaler: Scaler, ranges: Tensor, built: assembly.Assembled) -> Decoding:
    maker = next(iter(final_layers.makers(output.node)))  # all of an output's are alike in this
    unit = 2 ** (6 + scaler.fitters[maker].bits) if isinstance(maker, Weighted) and maker in scaler.wide else 128
    return Decoding(float(ranges[scaler.ties.values[output.node]].max()) * built.gains[maker] / unit, unit, output.host)


def _warn_unless_it_fits(result: Conversion, oversized: list[str]) -> None:
    graph = capture(result.model, [x.shape for x in result.inputs]).graph
    broken = [
        f"{x.layer}: {x.breach.what}: {x.breach.figure}, and it allows {x.breach.limit}"
        for x in fit.check(graph, stages.fewest_stages(graph)).violations
    ]
    if broken or oversized:
        unloadable = "\nUntil that is mended, only inspect loads its model file." * bool(oversized)
        warn(
            f"the converted model does not fit the {result.device}. bittrue inspect lists every limit, with a remedy."
            + "".join(f"\n  {line}" for line in (broken or oversized)[:4])
            + unloadable
        )


def _convert(model: nn.Module, batches: Any, device: Device, weight_bits: int) -> Conversion:
    network, samples = _read(model, batches, device)
    if all(isinstance(node, Input | Glue) for node in network.nodes):
        raise UnsupportedError(
            f"{type(model).__name__}: computes nothing that a chip layer could. Is it the right model?"
        )
    scaler = Scaler(network, samples, weight_bits)
    _check_reading(model, network, calibration.some(samples, 5))
    for last in (node for node in network.nodes if node in scaler.wide):
        network.note(last.origin, "it ends the network, so its output is wide")
    probe = statistics.probe(network, samples)
    plan = tuning.best_plan(scaler, probe)
    built = assembly.assemble(scaler, plan, device)
    inputs = tuple(
        Encoding(x.shape, _numbers(plan.ranges[scaler.ties.values[x]] / 128 / x.gain), _numbers(-x.offset / x.gain))
        for x in network.inputs
    )
    outputs = tuple(_decoding(output, scaler, plan.ranges, built) for output in network.outputs)
    text = source.model_file(built.model._graph, built.constructors, inputs, outputs)
    result = Conversion(built.model, device.name, inputs, outputs, network.rewrites, {}, [], text)
    _warn_unless_it_fits(result, built.oversized)
    return _measured(result, scaler, plan.ranges, built, probe)


def convert(model: Any, batches: Any, device: Device, weight_bits: int) -> Conversion:
    if isinstance(weight_bits, bool) or weight_bits not in WIDTHS:
        raise InputError(f"weight_bits is {weight_bits!r}, and the chip has {in_words(WIDTHS)}. Choose one of these.")
    if not device.linear:
        raise UnsupportedError(
            f"the {device.name} lacks layers that conversion needs. Use the MAX78000 or the MAX78002."
        )
    # Layers draw weights as they are built, and a data loader draws its order.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        return _convert(_float_copy(model), batches, device, int(weight_bits))
