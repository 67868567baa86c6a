"""Descriptions as models. The answers are the shared networks', or are worked out here in torch and NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import bittrue
from bittrue.files.errors import BittrueWarning, InputError
from bittrue.targets.max7800x.description_file import read_description

from helpers.common import NETWORKS, SHARED, assert_same, forward, needs_shared, network_arguments, noise, run_onnx
from helpers.descriptions import DEMO_DESCRIPTION, describe

DESCRIBED = [name for name in NETWORKS if name != "mobile"]


@pytest.mark.sampled(every=3)
@needs_shared
@pytest.mark.parametrize("name", DESCRIBED)
def test_run_gives_the_known_layers_and_the_exports_are_exact(cli, tmp_path, name):
    folder = SHARED / "networks" / name
    expected = np.load(folder / ("expected-network.npz" if name == "autoencoder" else "expected.npz"))
    np.save(tmp_path / "x.npy", expected["input"])
    arguments = [*network_arguments(name, "network.yaml"), "--inputs", tmp_path / "x.npy"]
    cli("run", *arguments, "--layers", "-o", tmp_path / "y.npz")
    found, layers = np.load(tmp_path / "y.npz"), read_description(folder / "network.yaml").layers
    assert_same(
        [found[f"layer/{layer.label}"].squeeze() for layer in layers if layer.has_weights],
        [expected[key].squeeze() for key in expected if key.startswith("layer/")],
    )
    assert sum(key.startswith("output") for key in found) == (8 if name == "ssd" else 1)
    if name not in ("ssd", "autoencoder"):  # whose models reshape their outputs
        assert_same([found["output0"]], [expected["output0"]])
    for mode in ("full", "integer"):
        cli("export", *network_arguments(name, "network.yaml"), "--mode", mode, "-o", tmp_path / "net.onnx")
        outputs = [found[key] for key in found if key.startswith("output")]
        assert_same(run_onnx(tmp_path / "net.onnx", expected["input"]), outputs)


@needs_shared
@pytest.mark.parametrize("name", ["kws20", "ssd", "unet"])
def test_a_trained_checkpoint_is_quantized_on_the_way_in(name):
    folder = SHARED / "networks" / name
    x = np.load(folder / "sample.npy")[None]
    with pytest.warns(BittrueWarning, match="quantized on the way in"):
        trained = bittrue.load(folder / "network.yaml", folder / "trained.pth.tar", x)
    assert_same(forward(trained, x), forward(bittrue.load(folder / "network.yaml", folder / "quantized.pth.tar", x), x))


def test_a_description_stands_for_the_model_in_commands(cli, demo, tmp_path):
    path = tmp_path / "Network.YML"
    path.write_text(DEMO_DESCRIPTION)
    for model, result in ((path, "a.npz"), ("model.py", "b.npz")):
        cli("run", model, *demo[1:], "--inputs", "inputs.npy", "--layers", "-o", result)
    described, modelled = np.load("a.npz"), np.load("b.npz")
    assert [key[6:] for key in described if "/" in key] == ["first", "second", "third/add", "third", "3", "4"]
    assert_same(list(described.values()), list(modelled.values()))
    assert "no factory" in cli("run", f"{path}:digits", *demo[1:], "-o", "a.npz", status=2).err


def weights(*shape, top=128, seed=1):
    return torch.tensor(np.random.default_rng(seed).integers(-top, top, shape)).float()


def state(name, weight, **more):
    flags = {"output_shift": -2, "weight_bits": 8, **more}
    bias = {f"{name}.op.bias": flags.pop("bias")} if "bias" in flags else {}
    return {f"{name}.op.weight": weight, **bias, **{f"{name}.{k}": torch.tensor([float(v)]) for k, v in flags.items()}}


def narrow(sums, shift=-2):
    return torch.floor(sums * 2.0**shift / 128 + 0.5).clamp(-128, 127)


@pytest.fixture
def load(tmp_path):
    def load_layers(layers, stored, x, **options):
        torch.save({"state_dict": stored or {"pool.output_shift": torch.zeros(1)}}, tmp_path / "c.pth")
        return bittrue.load(describe(tmp_path / "net.yaml", layers), tmp_path / "c.pth", x, **options)

    return load_layers


W, W1, WL, WT = weights(4, 4, 3, 3), weights(5, 4, 9), weights(3, 4 * 6 * 8), weights(4, 2, 3, 3)
A, B = state("a", W), torch.tensor([-300.0, 0, 129, 5000])
COPY = {"op": "none"}


def conv(x, shift=-2, weight=W, **options):
    return narrow(functional.conv2d(x, weight, **{"padding": 1, **options}), shift)


def pooled(x):
    return functional.max_pool2d(x, 2)


def bitwise(function):
    return lambda x: function(x.to(torch.int8), conv(x).to(torch.int8)).float()


def joined(**keys):
    return [{}, {"op": "none", "in_sequences": ["input", 0], **keys}]


CASES = {
    "defaults": ([{}], A, conv),
    "bias": ([{"activate": "abs"}], state("a", W, bias=B), lambda x: conv(x, bias=B // 128 * 128).abs().clamp(max=127)),
    "geometry": ([{"pad": 2, "dilation": 2, "stride": 2}], A, lambda x: conv(x, padding=2, dilation=2, stride=2)),
    "depthwise": ([{"conv_groups": 4}], state("a", W[:, :1]), lambda x: conv(x, weight=W[:, :1], groups=4)),
    "transposed": (
        [{"op": "ConvTranspose2d", "stride": 2, "output_pad": 1}],
        state("a", WT),
        lambda x: narrow(functional.conv_transpose2d(x, WT, None, 2, 1, 1)),
    ),
    "conv1d after in_dim": (
        [{"op": "conv1d", "in_dim": 48, "in_channels": 4, "out_channels": 5}],
        state("a", W1),
        lambda x: narrow(functional.conv1d(x.flatten(2), W1, padding=1)),
    ),
    "1D pooling and crop": (
        [{**COPY, "in_dim": [48]}, {"op": "conv1d", "in_crop": [3, 0], "max_pool": [3, 1], "pool_stride": 2}],
        state("a", W1),
        lambda x: narrow(functional.conv1d(functional.max_pool1d(x.flatten(2)[..., 3:], 3, 2), W1, padding=1)),
    ),
    "in_dim with other channels": (
        [{**COPY, "in_dim": [3, 8], "in_channels": 8}],
        {},
        lambda x: x.reshape(-1, 8, 3, 8),
    ),
    "crop": ([{"in_crop": [1, 2]}], A, lambda x: conv(x[:, :, 1:-2])),
    "wide linear": ([{"op": "fc", "flatten": True, "output_width": 32}], state("a", WL), lambda x: x.flatten(1) @ WL.T),
    "pooled linear": (
        [{"op": "linear", "avg_pool": [6, 8]}],
        state("a", W[:, :, 0, 0]),
        lambda x: narrow((x.sum((2, 3)) / 48).trunc() @ W[:, :, 0, 0].T),
    ),
    "linear weights in a 1x1 convolution": (
        [{"kernel_size": "1x1", "pad": 0, "flatten": True}],
        state("a", WL),
        lambda x: narrow(x.flatten(1) @ WL.T)[..., None, None],
    ),
    "pool_stride is 1": ([{**COPY, "max_pool": 2}], {}, lambda x: functional.max_pool2d(x, 2, 1)),
    "a stride alone": ([{**COPY, "pool_stride": 2}], {}, lambda x: x[..., ::2, ::2]),
    "dilated average": (
        [{**COPY, "avg_pool": [2, 1], "pool_dilation": 3}],
        {},
        lambda x: ((x[:, :, :3] + x[:, :, 3:]) / 2).trunc(),
    ),
    "concatenation": (joined(), A, lambda x: torch.cat((x, conv(x)), 1)),
    "sub": (joined(op="Sub"), A, lambda x: (x - conv(x)).clamp(-128, 127)),
    "xor": (joined(op="bitwise_xor"), A, bitwise(torch.bitwise_xor)),
    "or": (joined(eltwise="BitwiseOr"), A, bitwise(torch.bitwise_or)),
    "three operands": (
        joined(op="add", in_sequences=[-1, 0, 0], operands=3),
        A,
        lambda x: (x + 2 * conv(x)).clamp(-128, 127),
    ),
    "stacked operands": ([{"op": "sub"}], {}, lambda x: (x[:, :2] - x[:, 2:]).clamp(-128, 127)),
    "pool first": (
        joined(op="add", max_pool=2, pool_stride=2),
        A,
        lambda x: (pooled(x) + pooled(conv(x))).clamp(-128, 127),
    ),
    "pool last": (
        joined(op="add", max_pool=2, pool_stride=2, pool_first=False),
        A,
        lambda x: pooled((x + conv(x)).clamp(-128, 127)),
    ),
    "output_shift": ([{"output_shift": -4}], A, lambda x: conv(x, -4)),
    "quantization": (
        [{"quantization": 4}],
        state("a", W // 16, bias=B),
        lambda x: conv(x, 2, W // 16, bias=B // 128 * 128),
    ),
    "binary": (
        [{"quantization": "Binary"}],
        state("a", (W >= 0) * 2.0 - 1, weight_bits=1),
        lambda x: conv(x, 5, (W >= 0) * 2.0 - 1),
    ),
    "weight_source": (
        [
            {"name": "a", "output_shift": -3},
            {**COPY, "weight_source": "none"},
            {"weight_source": "A", "activate": "relu"},
        ],
        A,
        lambda x: conv(conv(x, -3), -3).relu(),
    ),
    "outputs": ([{"output": True}, {**COPY, "in_sequences": -1, "output": True}], A, lambda x: (conv(x), x)),
    "final scale": ([{}], state("a", W, final_scale=-3), lambda x: conv(x) / 8),
    "final scale through a copy": ([{}, COPY], state("a", W, final_scale=2), lambda x: conv(x) * 4),
    "final scale of pooling": (
        [{}, {**COPY, "max_pool": 2, "pool_stride": 2}],
        {**A, "pool.final_scale": torch.tensor(1.0)},
        lambda x: pooled(conv(x)) * 2,
    ),
}


@pytest.mark.filterwarnings("ignore:.*the generator gets dilated pooling wrong")
@pytest.mark.parametrize("case", CASES)
def test_each_key_computes_what_the_spec_says(load, tmp_path, case):
    layers, stored, answer = CASES[case]
    x = noise(3, 4, 6, 8)
    model, wanted = load(layers, stored, x, device="MAX78002"), answer(torch.tensor(x).float())
    wanted = [y.numpy() for y in (wanted if isinstance(wanted, tuple) else (wanted,))]
    assert_same(forward(model, x), wanted)
    if case in (
        "crop",
        "stacked operands",
        "dilated average",
        "outputs",
        "pooled linear",
        "final scale through a copy",
    ):
        bittrue.export(model, x, tmp_path / "net.onnx")
        assert_same(run_onnx(tmp_path / "net.onnx", x), wanted)
    for engine in ("numpy", "onnxruntime"):
        assert_same(bittrue.Simulator(model, x, engine).run(x), wanted)


def test_any_name_will_do_for_a_layer(load, tmp_path):
    names = ["a.b", "a", "with space", "forward", "training", "_modules", "output0", "é[red]", "description"]
    x = noise(2, 4, 6, 8)
    layers = [{"name": names[0]}, *({"name": name, **COPY} for name in names[1:])]
    model = load([*layers, {"name": "op", "op": "xor", "in_sequences": [-1, "A"], "max_pool": 2}], A, x).train().eval()
    assert list(bittrue.Simulator(model, x).layers(x)) == [*names, "op/pool0", "op/pool1", "op"]
    for mode in ("full", "integer"):
        bittrue.export(model, x, tmp_path / "net.onnx", mode=mode)
        assert bittrue.compare(model, x, tmp_path / "net.onnx")


def test_1d_inputs_may_have_a_last_axis_of_one(load):
    x = noise(2, 4, 12)
    model = load([COPY, {"op": "conv1d"}], state("a", W1), x[..., None])
    assert_same(forward(model, x), [narrow(functional.conv1d(torch.tensor(x).float(), W1, padding=1)).numpy()])


def test_overrides_apply_to_a_trained_checkpoint(load):
    x, real = noise(2, 4, 6, 8), W / 128 * 0.99
    with pytest.warns(BittrueWarning, match="trained checkpoint"):
        model = load([{"quantization": 4, "output_shift": -3}], state("a", real), x)
    integers = torch.floor(real * 8 + 0.5).clamp(-8, 7)
    assert_same(forward(model, x), [conv(torch.tensor(x).float(), 1, integers).numpy()])


@pytest.mark.parametrize(
    ("layers", "stored", "line", "words"),
    [
        ([{"pad": 0, "kernel_size": "1x1"}], A, 3, "kernel_size is 1x1, .* Set kernel_size: 3x3"),
        ([{"pad": 0, "op": "conv1d"}], A, 3, "Set operation: conv2d"),
        ([{"pad": 1}, {"pad": 1}], A, 3, "has 2 layer.s. with weights, and .*c.pth has 1"),
        ([{"pad": 1}], state("b", WT) | A, 2, "has 1 layer.s. with weights, .* a would be left over"),
        ([{"pad": 1}, {"pad": 1}], state("b", WT) | A, 2, "with the weights of b, it takes 2 channels"),
        ([{"op": "mlp"}], state("a", WL), 2, "Add flatten: true"),
        ([{"op": "mlp", "flatten": True, "pad": 1}], state("a", WL), 4, "always 0"),
        ([{**COPY, "activate": "relu"}], {}, 3, "only a layer with weights"),
        ([{"output_width": 32, "activate": "relu"}], A, 3, "a wide layer has no activation"),
        ([{"pad": 1, "output_width": 32}, COPY], A, 3, "32 bits wide, and layer 1 reads it"),
        ([{"pad": 1, "quantization": 4}], A, 3, "4-bit weights span"),
        ([{"pad": 1, "quantization": "binary"}], A, 3, "not all weights"),
        ([{"pad": 1, "output_shift": 16}], A, 3, "within -15..15"),
        ([{"pad": 1, "groups": 4}], state("a", W[:, :1]), 3, "MAX78002"),
        ([{"pad": 1, "out_channels": 5}], A, 3, "Set out_channels: 4"),
        ([{"pad": 1, "in_channels": 5}], A, 3, "Set in_channels: 4"),
        ([{"pad": 1, "in_dim": [5, 5]}], A, 3, "in_dim is"),
        ([{"pad": 1, "in_crop": [3, 3]}], A, 3, "drops 6 rows of 6"),
        ([{"pad": 60000}], A, 2, "past the limit"),
        ([{"max_pool": 7}], A, 2, "does not fit"),
        ([{"pad": 0}, {"in_sequences": [-1, 0], **COPY}], A, 3, "differ in more than channels"),
        ([{"pad": 1}, {"in_sequences": [-1, 0, 0], "op": "add"}], A, 3, "Set operands: 3"),
    ],
)
def test_what_does_not_fit_is_an_error_with_its_line(load, layers, stored, line, words):
    with pytest.raises(InputError, match=f"net.yaml:{line}: layer .: .*{words}"):
        load(layers, stored, noise(2, 4, 6, 8))


def test_a_channels_last_sample_is_recognized(load):
    with pytest.raises(InputError, match="looks channels-last"):
        load([{}], A, noise(2, 6, 8, 4))
