"""Seeded networks with branches, sums and concatenations: what `describe` writes is the model."""

import json
import random
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import bittrue
from bittrue import ai8x
from bittrue.exporter.description.errors import NoFitError

from helpers.common import Net, bits, forward, noise, randomize, use
from helpers.generator import generate, needs_generator


def branching_network(seed):
    choices = random.Random(seed)

    def pick(*options):
        return choices.choice(options)

    device, axes, is_large = pick(85, 87), pick(1, 2, 2, 2), not seed % 8
    use(device, True, pick(False, False, True))
    sizes = [
        pick(60, 84, 100, 130) if is_large and axes == 2 else choices.randint(5, 9) * (5 - 2 * axes)
        for _ in range(axes)
    ]
    x = noise(1, pick(1, 3, 4) if is_large else pick(1, 3, 4, 16, 72), *sizes, seed=seed)
    kind, plan, layers, tensors = ai8x.Conv1d if axes == 1 else ai8x.Conv2d, [], {}, [torch.tensor(x).float()]

    def step(function, *reads):
        if isinstance(function, nn.Module):
            layers[f"layer{len(layers)}"] = function
        plan.append((function, reads))
        tensors.append(function(*(tensors[i] for i in reads)))
        return len(tensors) - 1

    def width():
        return pick(4, 8, 8) if is_large else pick(3, 4, 6, 8, 16, 20, 32, 48, 64, 72, 128)

    def conv(source, outputs, **more):
        channels = tensors[source].shape[1]
        kernel = 1 if channels * outputs > 4096 or (axes == 1 and channels > 64) else pick(1, 3)
        groups = channels if device == 87 and channels == outputs and pick(0, 1) else 1
        options = {"padding": kernel // 2, "bias": pick(True, False), "activation": pick(None, "ReLU", "ReLU", "Abs")}
        return step(
            kind(channels, outputs, kernel, groups=groups, **{**options, **bits(pick(1, 2, 4, 8, 8)), **more}), source
        )

    def pooling():
        return {"pooling": pick("Max", "Avg"), "pool_size": pick(1, 2, 2, 3), "pool_stride": pick(1, 2, 2)}

    def alike(last, dimensions):
        return [i for i, y in enumerate(tensors) if y.shape[dimensions:] == tensors[last].shape[dimensions:]]

    last = conv(0, width()) if is_large else 0
    for _ in range(choices.randint(2, 7)):
        channels, room = tensors[last].shape[1], min(tensors[last].shape[2:])
        choice = pick("conv", "pool", "sum", "sum", "concat", "concat", "relu", "up", "dilated", "crop")
        if (choice == "pool" and room > 3) or room > 90:
            last = conv(last, width(), **pooling()) if pick(0, 1) else step(kind(0, 0, None, **pooling()), last)
        elif choice == "sum":
            operands = [conv(last, channels), *(pick(*alike(last, 1)) for _ in range(pick(1, 1, 1, 2)))]
            last = step(
                pick(ai8x.Add, ai8x.Add, ai8x.Sub, ai8x.BitwiseXor, ai8x.BitwiseOr)(),
                *choices.sample(operands, len(operands)),
            )
        elif choice == "concat" and channels <= 64:
            parts = [conv(pick(*alike(last, 2)), channels), last, *[pick(*alike(last, 1))] * pick(0, 0, 0, 1, 2)]
            last = step(lambda *parts: torch.cat(parts, 1), *choices.sample(parts, len(parts)))
            last = pick(last, conv(last, width()))
        elif choice == "relu" and last:
            last = step(functional.relu, last)
        elif choice == "up" and axes == 2 and room < 6:
            last = step(ai8x.ConvTranspose2d(channels, 8, 3, stride=2, padding=1), last)
        elif choice == "dilated" and axes == 1 and room > 12:
            last = step(kind(channels, width(), pick(2, 3), dilation=pick(2, 5), padding=0), last)
        elif choice == "crop" and room > 4:
            last = step(lambda y: y[:, :, 1:-1], last)
        else:
            last = conv(last, width())
    ending = pick({}, {"wide": True, "activation": None})
    if tensors[last][0].numel() <= 2048 and pick(True, False):
        flat = step(lambda y: y.flatten(1), last)
        outputs = [step(ai8x.Linear(tensors[flat].shape[1], 7, bias=True, **ending), flat)]
    else:
        outputs = [conv(last, 4, **({} if is_large else ending))]
    outputs += [conv(pick(*range(1, last + 1)), 4)] if not (ending or is_large) and last and pick(0, 1) else []

    def run(self, x):
        values, own = [x], iter(layers)
        for function, reads in plan:
            values.append(
                (getattr(self, next(own)) if isinstance(function, nn.Module) else function)(*(values[i] for i in reads))
            )
        return tuple(values[i] for i in outputs)

    return randomize(Net(run, **layers), seed), x


def described(seed, folder):
    """The result with the model's outputs, or None if it does not fit."""
    model, x = branching_network(seed)
    try:
        return bittrue.describe(model, x, folder), [np.asarray(y).ravel() for y in forward(model, x)]
    except NoFitError as error:
        assert "report" not in str(error) and not folder.exists()
        return None


def by_size(outputs):
    return sorted(np.asarray(y).ravel().tolist() for y in outputs)


@pytest.mark.parametrize("first", range(0, 120, 20))
@pytest.mark.slow
def test_what_is_written_passes_the_check_and_is_the_model(first, cli, tmp_path):
    written = 0
    for seed in range(first, first + 20):
        if found := described(seed, folder := tmp_path / str(seed)):
            result, outputs = found
            rounding = [option for option in result.options if option == "--avg-pool-rounding"]
            files = [
                folder / "network.yaml",
                "-c",
                folder / "quantized.pth.tar",
                "--sample",
                folder / "sample.npy",
                *rounding,
            ]
            cli("inspect", *files, "--json", folder / "inspect.json")
            assert json.loads((folder / "inspect.json").read_text())["options"] == result.options
            assert not cli("run", *files, "--engine", "numpy", "-o", folder / "out.npz").err
            assert by_size(np.load(folder / "out.npz").values()) == by_size(outputs)
            written += 1
    assert written >= 12


@needs_generator
def test_the_generator_builds_it_with_the_same_answer(cli, tmp_path):
    found = {tmp_path / str(seed): described(seed, tmp_path / str(seed)) for seed in range(260)}
    results = {folder: x[0] for folder, x in found.items() if x}
    verdicts = generate([(folder, ["--device", x.device, *x.options]) for folder, x in results.items()])
    warnings.warn(f"{len(results)} of {len(found)} fit", stacklevel=1)
    assert len(results) >= 200 and [folder for folder, x in zip(results, verdicts) if not x] == []
    for (folder, result), verdict in zip(results.items(), verdicts):
        assert verdict["cycles"] == result.cycles
        cli("compare", folder / "network.yaml", "-c", folder / "quantized.pth.tar", "--against", folder / "firmware")
