"""Random descriptions, valid and broken, against the verdicts of the vendor's generator."""

import json
import warnings

import numpy as np
import pytest

from bittrue import BittrueError
from bittrue.graph import interpreter
from bittrue.importer.source import Source
from bittrue.simulator.inspection.inspecting import inspect_model
from bittrue.simulator.loading.sources import open_source
from bittrue.targets.max7800x.firmware.answers import address
from bittrue.targets.max7800x.placement.cautions import known_answer_deviations

from helpers import random_descriptions
from helpers.common import DATA
from helpers.generator import digest, generate, needs_generator

COUNT = 600
VERDICTS = DATA / "generator-verdicts.json"


def judge(seed, folder):
    """The generator's options, and what bittrue expects of it: None, or the verdict, which may lack the answer."""
    device, no_bias, rounds = random_descriptions.write(seed, folder)
    sample = np.load(folder / "sample.npy")
    files = folder / "network.yaml", folder / "quantized.pth.tar"
    source = Source(*files, device, round_avg=rounds, enforce_limits=False, no_bias=no_bias)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = open_source(source, [(sample.shape,)])
        except BittrueError:
            return ["--device", device], None
    result = inspect_model(model, trained=True)
    options = ["--device", device, *(result.placement.options if result.placement else ())]
    if result.violations or not result.placement:
        return options, None
    network, tensors, expected = result.placement.network, interpreter.run(model.graph, (sample[None],)), {}
    for step in network.answered:
        instance, word, lane = step.output_layout.cells()
        first = (address(network.capacity.memory, instance, word) + lane).ravel().tolist()
        for byte in range(4 if step.is_wide else 1):
            expected |= {
                at + byte: x >> 8 * byte & 255 for at, x in zip(first, tensors[step.layer.label].ravel().tolist())
            }
    verdict = {"cycles": result.totals.get("cycles"), "answer": digest(expected)}
    return options, {"cycles": verdict["cycles"]} if any(known_answer_deviations(network)) else verdict


def disagreements(expected, verdicts):
    return [seed for seed, ours in expected.items() if ours and not ours.items() <= (verdicts[seed] or {}).items()]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("first", range(0, COUNT, 100))
def test_what_passes_was_built_with_the_same_answer_and_cycles(first, tmp_path):
    verdicts = json.loads(VERDICTS.read_text())
    expected = {seed: judge(seed, tmp_path)[1] for seed in range(first, first + 100)}
    assert not disagreements(expected, verdicts)
    assert 40 < sum(map(bool, expected.values())) < 90


@needs_generator
def test_the_recorded_verdicts_are_the_generators(tmp_path):
    judged = {seed: judge(seed, tmp_path / str(seed)) for seed in range(COUNT)}
    verdicts = generate([(tmp_path / str(seed), options) for seed, (options, _) in judged.items()])
    (tmp_path / VERDICTS.name).write_text(json.dumps(verdicts))
    assert not disagreements({seed: ours for seed, (_, ours) in judged.items()}, verdicts)
    assert verdicts == json.loads(VERDICTS.read_text()), f"If the descriptions changed, copy {tmp_path / VERDICTS.name}"
