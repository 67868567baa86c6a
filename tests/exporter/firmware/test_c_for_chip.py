"""The chip's loading and unloading, on a mock of its bus, against the code of the vendor's generator.

`data/generator-firmware.json` has checksums of what that code did, so that most of this runs without the generator.
"""

import json
import re
import shutil
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn

import bittrue
from bittrue.importer.checkpoint.reader import read_checkpoint
from bittrue.importer.source import Source
from bittrue.simulator.loading.sources import open_source
from bittrue.targets.max7800x.firmware.answers import read_known_answer
from bittrue.targets.max7800x.firmware.sample_data import Packing
from bittrue.targets.max7800x.placement.cautions import known_answer_deviations
from bittrue.targets.max7800x.placement.steps import Network

from helpers import c_programs as c
from helpers import detector, random_descriptions
from helpers.chip_mock import Board, known_answer, vendor_source
from helpers.common import DATA, NETWORKS, SHARED, Net, network_options, noise, small_net, use
from helpers.generator import digest, generate, needs_generator

pytestmark = [c.needs_compiler, pytest.mark.filterwarnings("ignore::bittrue.BittrueWarning")]

RECORDED = DATA / "generator-firmware.json"
LOADERS = {"--fifo": "net_load_fifo", "--fast-fifo": "net_load_fast_fifo"}
DETECTORS = {
    "detector": ("hwc", []),
    "detector, chw": ("chw", []),
    "detector, inside an instance": ("inside an instance", []),
    "detector, fifo": ("hwc", ["--fifo"]),
    "detector, chw by fifo": ("chw by fifo", ["--fifo"]),
    "detector, fast fifo": ("hwc", ["--riscv", "--fast-fifo"]),
}
SEEDS = [f"seed {seed}" for seed in range(0, 240, 2)]


@dataclass
class Case:
    """A folder with network.yaml, quantized.pth.tar and sample.npy, and perhaps the model.py that they describe."""

    folder: object
    device: str = "MAX78000"
    options: list = field(default_factory=list)  # for the generator
    loading: dict = field(default_factory=dict)  # further arguments of `bittrue.load`
    has_model_file: bool = True

    def __post_init__(self):
        self.sample = np.load(self.folder / "sample.npy").astype(np.int8)
        self.checkpoint = self.folder / "quantized.pth.tar"
        rounds, no_bias = self.loading.get("avg_pool_rounding", False), self.loading.get("no_bias", ())
        source = Source(self.folder / "network.yaml", self.checkpoint, self.device, round_avg=rounds, no_bias=no_bias)
        described = open_source(source, [(self.sample.shape,)])
        self.network = Network(described, described.description)
        needed = bittrue.inspect(described).placement.options
        self.options = ["--device", self.device, *dict.fromkeys([*needed, *self.options])]

    def write_c(self):
        """Returns the integers of the model's outputs, ahead of their final scales, and its numbers in training."""
        example = self.sample[None]
        model_file = self.folder / ("model.py" if self.has_model_file else "network.yaml")
        description = self.folder / "network.yaml" if self.has_model_file else None
        arguments = {"checkpoint": self.checkpoint, "example": example, "device": self.device, **self.loading}
        bittrue.firmware(model_file, self.folder / "c", description=description, **arguments)
        source = Source(model_file, self.checkpoint, self.device, self.loading.get("args", {}))
        model = open_source(source, [(self.sample.shape,)]) if self.has_model_file else self.network.model
        outputs = model.simulate((example,)).outputs
        return c.flat([y / 2.0**output.exponent for y, output in zip(outputs, model.graph.outputs)])[0]

    @property
    def loader(self):
        return next((LOADERS[option] for option in reversed(self.options) if option in LOADERS), "net_load")

    @property
    def unloaded_bytes(self):
        return sum(np.prod(step.output_shape) * (4 if step.is_wide else 1) for step in self.network.outputs)


def case_named(name, folder):
    """None for a random description that bittrue refuses, or whose known answer is known to be wrong."""
    if name in DETECTORS:
        loading, options = DETECTORS[name]
        detector.write(folder, loading)
        return Case(folder, options=options)
    if name in NETWORKS:
        shutil.copytree(SHARED / "networks" / name, folder, copy_function=shutil.copyfile)
        # The generator's torch.load refuses the optimizer in a checkpoint, unless it has the old torch that it pins.
        stored = read_checkpoint(folder / "quantized.pth.tar")
        torch.save({"arch": stored.arch, "epoch": 0, "state_dict": dict(stored.stored)}, folder / "quantized.pth.tar")
        options = network_options(name)
        if not (folder / "network.yaml").exists():
            sample = np.load(folder / "sample.npy")[None]
            model = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", sample, **options)
            bittrue.describe(model, sample, folder / "described")
            return Case(folder / "described", options["device"], has_model_file=False)
        is_the_model = name != "autoencoder"  # whose description has a ReLU more
        loading = {"args": options.get("args", {})} if is_the_model else {}
        return Case(folder, options["device"], loading=loading, has_model_file=is_the_model)

    device, no_bias, rounds = random_descriptions.write(int(name.split()[1]), folder)
    loading = {"no_bias": no_bias, "avg_pool_rounding": rounds}
    sample = np.load(folder / "sample.npy")[None]
    try:
        fits = bittrue.inspect(
            folder / "network.yaml", sample, checkpoint=folder / "quantized.pth.tar", device=device, **loading
        )
    except bittrue.BittrueError:
        return None
    case = Case(folder, device, loading=loading, has_model_file=False) if fits else None
    return None if case is None or any(known_answer_deviations(case.network)) else case


def unloaded(function, size):
    buffer = np.zeros(size + 4096, np.uint8)
    function(c.pointer(buffer))
    return buffer


def what_bittrues_code_does(case, board, integers, answer):
    """Checks the outputs, and returns the checksums that the vendor's code must have too."""
    facts = {"load": board.effect_of(case.network, board.c[case.loader], case.sample), "answer": digest(answer)}
    board.clear(case.network)
    board.store(answer)
    output = unloaded(board.c.net_unload, case.unloaded_bytes)
    np.testing.assert_array_equal(c.apply(board.c.net_arrange, [output], len(integers), np.int32)[0], integers)
    if "or cnn_unload wrote" in (case.folder / "c" / "net.h").read_text():
        facts["unload"] = zlib.crc32(output[: case.unloaded_bytes])
    return facts


def check_against_record(name, folder):
    case = case_named(name, folder)
    integers = case.write_c()
    facts = what_bittrues_code_does(case, Board(case.folder / "c"), integers, known_answer(case.network, case.sample))
    assert facts == json.loads(RECORDED.read_text())[name]


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_is_loaded_and_read_as_the_generator_has_it(name, tmp_path):
    check_against_record(name, tmp_path)


@pytest.mark.slow
def test_random_descriptions_are_loaded_and_read_as_the_generator_has_it(tmp_path):
    names = [name for name in json.loads(RECORDED.read_text()) if name in SEEDS][:20]
    assert len(names) == 20
    for name in names:
        check_against_record(name, tmp_path / name)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="the shared networks are absent")
@pytest.mark.parametrize("name", [name for name in NETWORKS if name != "mobile"])
def test_the_shared_networks_are_loaded_and_read_as_the_generator_has_it(name, tmp_path):
    check_against_record(name, tmp_path / name)


@needs_generator
@pytest.mark.parametrize("names", [list(DETECTORS), NETWORKS, SEEDS], ids=["detectors", "shared", "random"])
def test_against_the_generators_own_code(names, tmp_path):
    if names is NETWORKS and not SHARED.exists():
        pytest.skip("the shared networks are absent")
    cases = {name: case_named(name, tmp_path / name) for name in names}
    cases = {name: case for name, case in cases.items() if case is not None}
    assert all(generate([(case.folder, case.options) for case in cases.values()]))
    found = {}
    for name, case in cases.items():
        integers = case.write_c()
        firmware, folder = case.folder / "firmware", case.folder / "c"
        # The run file must compile with the real cnn.h, which takes one type from the SDK.
        (firmware / "mxc.h").write_text("typedef int mxc_gpio_regs_t;\n")
        c.run_compiler(*c.STRICT, "-fsyntax-only", "-I", firmware, folder / "net_run.c")
        (folder / "vendor.c").write_text(vendor_source(firmware))
        board = Board(folder, ["net.c", "vendor.c"], ["-Wno-error"])
        answer = read_known_answer(firmware / "sampleoutput.h")
        facts = what_bittrues_code_does(case, board, integers, answer)
        if "unload" in facts:
            assert facts["unload"] == zlib.crc32(unloaded(board.c.cnn_unload, case.unloaded_bytes)[:-4096]), name
        assert facts["load"] == board.effect_of(case.network, board.c.load_input), name
        found[name] = facts
    found.pop("mobile", None)  # its placement is the planner's, which may change
    (tmp_path / RECORDED.name).write_text(json.dumps(found))
    recorded = json.loads(RECORDED.read_text())
    assert found == {name: recorded.get(name) for name in found}, f"If they changed, take {tmp_path / RECORDED.name}"


def simulated_board(folder, description, checkpoint, shape, options=(), spoil=None):
    """A board whose accelerator computes the description from the words that it was given."""
    described = open_source(Source(description, checkpoint), [(shape,)])
    network = Network(described, described.description)
    first = network.steps[0]
    board = Board(folder, ["net.c", "net_run.c", "net_selftest.c"], options)

    def accelerate():
        sample = Packing(first.input_mask, chw=first.reads_chw).unpack(board.loaded_words(network), first.input_shape)
        board.clear(network)
        answer = known_answer(network, sample)
        board.store(answer if spoil is None else spoil(answer))

    board.on_start(accelerate)
    return board


@pytest.mark.parametrize("recorded_from", ["model.py", pytest.param("network.yaml", marks=pytest.mark.slow)])
def test_the_self_test_passes_and_prints_what_golden_check_reads(recorded_from, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = detector.write(tmp_path)
    cli("golden", "record", recorded_from, *model[1:], "--vectors", 3, "-o", "set")
    printed = cli("firmware", *model, "--description", "network.yaml", "--golden", "set", "-o", "c")
    assert "cnn_unload returns them wrongly" in printed.out
    files = tmp_path / "c", "network.yaml", "quantized.pth.tar", (3, 6, 5)

    for options in ((), ["-DNET_FIFO"], ["-DNET_FAST_FIFO"]):
        status, log = simulated_board(*files, options).self_test()
        assert (status, log.splitlines()[-1]) == (0, "*** PASS ***")
    (tmp_path / "log.txt").write_text(log)
    cli("golden", "check", "set", "--outputs", "log.txt")

    status, log = simulated_board(
        *files, spoil=lambda answer: answer | {min(answer): answer[min(answer)] ^ 1}
    ).self_test()
    assert (status, log.splitlines()[-1]) == (1, "*** FAIL ***")
    (tmp_path / "log.txt").write_text(log)
    assert "3 of" in cli("golden", "check", "set", "--outputs", "log.txt", status=1).out


def test_a_trained_model_is_encoded_and_decoded_in_the_numbers_of_training(tmp_path):
    detector.write(tmp_path)
    case = Case(tmp_path)
    case.write_c()
    board = Board(tmp_path / "c")
    board.store(known_answer(case.network, case.sample))
    output = unloaded(board.c.net_unload, case.unloaded_bytes)
    found = c.apply(board.c.net_decode, [output], c.macro(tmp_path / "c", "NET_Y_SIZE"), np.float32)
    model = bittrue.load(tmp_path / "model.py", case.checkpoint, case.sample[None])
    c.assert_same_bits(found, c.flat(bittrue.Simulator(model, case.sample[None]).run(case.sample[None])) / 2**14)

    pixels = (case.sample.astype(np.int16) + 128).astype(np.uint8)
    for function, raw in ((board.c.net_encode, case.sample / np.float32(128)), (board.c.net_encode_sensor, pixels)):
        np.testing.assert_array_equal(c.apply(function, [raw], raw.size, np.int8)[0], case.sample.ravel())


def glued(m, x):
    y = m.first(x).relu()
    boxes = torch.cat([m.a(y).flatten(2), m.b(y).flatten(2)], 2).transpose(1, 2)
    return nn.functional.pad(boxes.flip(1), (1, 0)), m.c(y).flatten(1).softmax(1), y[:, 1:, ::2]


def test_a_conversion_from_raw_inputs_to_its_outputs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use(simulate=False)
    heads = {"a": nn.Conv2d(6, 5, 1), "b": nn.Conv2d(6, 5, 3), "c": nn.Conv2d(6, 3, 3)}
    x = torch.randn(8, 2, 9, 8)
    result = bittrue.convert(Net(glued, first=nn.Conv2d(2, 6, 5, 2, 2), **heads).eval(), [x])
    result.save("chip", x)
    np.save("x.npy", x[:2])
    cli("golden", "record", "chip", "--inputs", "x.npy", "--vectors", 4, "-o", "set")
    printed = cli("firmware", "chip", "--golden", "set", "-o", "c", "--json", "c.json")
    assert "NOT EXACT for output 1" in printed.err and "No raw data encodes to vector 2, 3" in printed.out
    assert json.loads((tmp_path / "c.json").read_text())["exact"] is False

    encoded = np.asarray(result.encode(x))
    board = simulated_board(tmp_path / "c", "chip/network.yaml", "chip/quantized.pth.tar", encoded.shape[1:])
    status, log = board.self_test()
    assert status == 0, log
    (tmp_path / "log.txt").write_text(log)
    cli("golden", "check", "set", "--outputs", "log.txt")

    outputs = [np.zeros(4096, np.uint8) for _ in encoded]
    for sample, output in zip(encoded, outputs):
        assert board.c.net_run(c.pointer(sample), c.pointer(output)) == 0
    expected = c.flat(result.without_tails().decode(bittrue.Simulator(result.model, encoded).run(encoded)))
    c.assert_same_bits(c.apply(board.c.net_dequantize, outputs, expected.shape[1], np.float32), expected)

    # The description names the same conversion.
    bittrue.firmware("chip/network.yaml", "again", checkpoint="chip/quantized.pth.tar")
    assert (tmp_path / "again" / "net.c").read_text() == (tmp_path / "c" / "net.c").read_text()

    model_file = tmp_path / "chip" / "model.py"
    text = model_file.read_text()
    for function, old in {"encode": "ENCODING.encode(*inputs)", "decode": "ENCODING.decode(outputs)"}.items():
        model_file.write_text(text.replace(old, f"{old}[::-1]"))
        assert f"{function} is Python code that was edited" in cli("firmware", "chip", "-o", "c", status=2).err


def test_clamps_and_padding_after_the_last_layer_are_followed(tmp_path):
    model = small_net(lambda y: nn.functional.pad(y.clamp(-2000, 12000), (1, 2)).clamp(min=7))
    x = noise(6, 3, 8, 8)
    assert bittrue.firmware(model, tmp_path, example=x).exact
    simulator = bittrue.Simulator(model, x)
    found = c.apply(c.library(tmp_path).net_arrange, simulator.layers(x)["fc"].astype(np.int32), 8, np.int32)
    np.testing.assert_array_equal(found, simulator.run(x)[0])
    assert {7, 12000} < set(found.ravel().tolist())


def test_a_softmax_in_the_models_own_code_is_labelled_as_left_out(tmp_path):
    with pytest.warns(bittrue.BittrueWarning, match="STOPS EARLY: the model goes on with softmax"):
        result = bittrue.firmware(small_net(lambda y: y.softmax(1)), tmp_path, example=noise(1, 3, 8, 8))
    assert not result.exact and "STOPS EARLY" in (tmp_path / "net.h").read_text()


def test_a_model_that_ends_in_a_softmax_is_tested_up_to_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = small_net(lambda y: y.softmax(1))
    x = noise(1, 3, 8, 8)
    bittrue.golden.record(model, x, "set", vectors=2)
    bittrue.describe(model, x, "chip")
    bittrue.firmware(model, "c", example=x, golden="set")
    status, log = simulated_board(tmp_path / "c", "chip/network.yaml", "chip/quantized.pth.tar", (3, 8, 8)).self_test()
    assert status == 0, log
    (tmp_path / "log.txt").write_text(log)
    assert bittrue.golden.check("set", outputs="log.txt")


def test_a_description_beside_the_model_is_used_if_it_is_the_models(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = detector.write(tmp_path, "inside an instance")
    assert "network.yaml, which is this model's" in cli("firmware", *model, "-o", "c").out
    assert "{0x50400040, 0x50408040}" in (tmp_path / "c" / "net.c").read_text()
    (tmp_path / "network.yaml").write_text((tmp_path / "network.yaml").read_text().replace("max_pool", "avg_pool"))
    printed = cli("firmware", *model, "-o", "c").out
    assert "network.yaml is not used" in printed and "that bittrue describe writes" in printed


def test_a_description_that_cannot_be_trusted_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = detector.write(tmp_path)
    text = (tmp_path / "network.yaml").read_text()
    (tmp_path / "other.yaml").write_text(text.replace("max_pool", "avg_pool"))
    assert "is not the model" in cli("firmware", *model, "--description", "other.yaml", "-o", "c", status=1).err
    (tmp_path / "overlapping.yaml").write_text(text.replace(f"out_offset: {0x6000}", f"out_offset: {0x3000}"))
    assert "will not compute this" in cli("firmware", "overlapping.yaml", *model[1:], "-o", "c", status=1).err
    (tmp_path / "unplaced.yaml").write_text(re.sub(r"(?m)^  \w*processors: .*\n", "", text))
    assert "has no placement" in cli("firmware", "unplaced.yaml", *model[1:], "-o", "c", status=2).err
    assert not (tmp_path / "c").exists()
