"""Models and data that several test files use."""

import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import bittrue
from bittrue import ai8x
from bittrue.importer.checkpoint import unpickle
from bittrue.importer.checkpoint.reader import read_checkpoint
from bittrue.precision.torch_versions import torchscript_options

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("BITTRUE_SHARED", ROOT.parent / "shared")).resolve()
NETWORKS = ["autoencoder", "catsdogs", "cifar10", "kws20", "mnist", "mobile", "ssd", "unet"]
needs_shared = pytest.mark.skipif(not (SHARED / "networks").is_dir(), reason="the shared material is absent")

needs_dynamo = pytest.mark.skipif(not torchscript_options(), reason="this torch has one exporter")
exporters = pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=needs_dynamo)], ids=["script", "dynamo"])

KNOWN = json.loads((DATA / "layers.json").read_text())


def _makes_links():
    """Windows needs a privilege for that, and Wine reports success but makes none."""
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        Path(folder, "link").symlink_to("target")
        return Path(folder, "link").is_symlink()
    return False


needs_links = pytest.mark.skipif(not _makes_links(), reason="symbolic links cannot be made here")


def bits(width=8):
    return {"weight_bits": width, "bias_bits": width, "quantize_activation": True}


def use(device=85, simulate=True, round_avg=False):
    ai8x.set_device(device, simulate, round_avg, verbose=False)


@functools.cache
def _known_arrays():
    return np.load(DATA / "layers.npz")


def known_layer(name):
    """A known-answer case: the layer, its inputs and the right output."""
    case, arrays = KNOWN[name], _known_arrays()

    def tupled(value):
        return tuple(value) if isinstance(value, list) else value

    use(case["device"], True, case["round_avg"])
    kwargs = {key: tupled(value) for key, value in case["kwargs"].items()}
    if case["weight_bits"]:
        kwargs |= bits(case["weight_bits"])
    layer = getattr(ai8x, case["layer"])(*map(tupled, case["args"]), **kwargs)
    if case["weight_bits"]:
        state = {
            f"op.{part}": torch.tensor(arrays[f"{name}/{part}"])
            for part in ("weight", "bias")
            if f"{name}/{part}" in arrays
        }
        layer.load_state_dict({**layer.state_dict(), **state, "output_shift": torch.tensor([case["output_shift"]])})
    inputs = tuple(arrays[f"{name}/input{index}"] for index in range(16) if f"{name}/input{index}" in arrays)
    return layer, inputs, arrays[f"{name}/expected"]


def network_options(name):
    return json.loads((SHARED / "networks" / "cases.json").read_text())[name]


def network_arguments(name, model="model.py", checkpoint="quantized.pth.tar", folder=None):
    """How the command line names a shared network."""
    folder, options = folder or SHARED / "networks" / name, network_options(name)
    extra = [
        x for key, value in options.get("args", {}).items() for x in ("--arg", f"{key}={value}") if model == "model.py"
    ]
    return [
        folder / model,
        "-c",
        folder / checkpoint,
        "--sample",
        folder / "sample.npy",
        "--device",
        options["device"],
        *extra,
    ]


@functools.cache
def network(name):
    """A shared network and its answers."""
    folder = SHARED / "networks" / name
    expected = dict(np.load(folder / "expected.npz"))
    model = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", expected["input"], **network_options(name))
    return model, expected


def outputs_of(expected):
    return [expected[key] for key in sorted(expected) if key.startswith("output")]


@functools.cache
def reference():
    """The vendor's layer library."""
    sys.path.append(str(SHARED / "reference"))
    spec = importlib.util.spec_from_file_location("reference_ai8x", SHARED / "reference" / "ai8x.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_onnx(model, inputs, optimize=True):
    """Plain ONNX Runtime, with nothing of bittrue's."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        str(model) if isinstance(model, Path) else model.SerializeToString(), options
    )
    dtypes = {"tensor(float)": np.float32, "tensor(int8)": np.int8, "tensor(uint8)": np.uint8}
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    return session.run(
        None, {port.name: np.asarray(x).astype(dtypes[port.type]) for port, x in zip(session.get_inputs(), inputs)}
    )


def torch_export(model, x, path, dynamo, **options):
    exporter = {"dynamo": True} if dynamo else torchscript_options()
    torch.onnx.export(model, (x,), str(path) if isinstance(path, Path) else path, verbose=False, **exporter, **options)


def assert_same(actual, expected):
    assert len(actual) == len(expected) > 0
    for found, wanted in zip(actual, expected):
        assert found.shape == wanted.shape
        np.testing.assert_array_equal(found, wanted)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape).astype(np.int8)


def forward(model, x, device="cpu"):
    """The module's own outputs, as a list of arrays."""
    with torch.no_grad():
        y = model(*(torch.tensor(part).float().to(device) for part in (x if isinstance(x, tuple) else (x,))))
    return [part.cpu().numpy() for part in (y if isinstance(y, tuple | list) else (y,))]


def randomize(model, seed=0, extreme=False):
    """Give a model in simulate mode integer parameters, with shifts that keep its values lively."""
    rng = np.random.default_rng(seed)
    for layer in model.modules():
        if getattr(layer, "op", None) is None:
            continue
        top, weight = 2 ** (layer.bits - 1), layer.op.weight
        drawn = rng.choice([-top, top - 1], weight.shape) if extreme else rng.integers(-top, top, weight.shape)
        weight.data = torch.tensor(drawn).float()
        if layer.op.bias is not None:
            layer.op.bias.data = torch.tensor(rng.integers(-16 * top, 16 * top, layer.op.bias.shape)).float()
        if hasattr(layer, "output_shift"):
            layer.output_shift.data.fill_(-round(np.log2(weight[0].numel()) / 2) + rng.integers(0, 2))
    return model.eval()


class Net(nn.Module):
    """A module from its children and a function of (self, *inputs)."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def small_net(tail=None, seed=0):
    """For inputs of (3, 8, 8)."""
    use()

    def function(self, x):
        y = self.fc(self.conv2(self.conv1(x)).flatten(1))
        return tail(y) if tail else y

    layers = {
        "conv1": ai8x.FusedConv2dReLU(3, 8, 3, padding=1, **bits()),
        "conv2": ai8x.FusedAvgPoolConv2d(8, 4, 3, padding=1, **bits(4)),
        "fc": ai8x.Linear(64, 5, bias=True, wide=True, **bits()),
    }
    return randomize(Net(function, **layers), seed)


def random_network(seed):
    """A seeded network with pooling, branches, shifts, bit widths and extreme weights, and an input for it."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    use(87, True, pick(False, True))
    axes = pick(1, 2, 2)
    kind = ai8x.Conv1d if axes == 1 else ai8x.Conv2d
    x = noise(3, pick(1, 3, 4, 17), *rng.integers(9, 15, axes) * (3 - axes), seed=seed)
    x[0] = np.where(x[0] < 0, -128, 127)
    stages, y = [], torch.tensor(x).float()

    def conv(channels, outputs, **more):
        kernel = pick(1, 3)
        options = {"padding": kernel // 2, "bias": pick(True, False), "activation": pick(None, "ReLU", "ReLU", "Abs")}
        padding = {"padding": 0} if axes == 1 and channels > 64 else {}
        return more.pop("kind", kind)(
            channels, outputs, 1 if padding else kernel, **{**options, **bits(pick(1, 2, 4, 8, 8)), **more, **padding}
        )

    for _ in range(rng.integers(2, 6)):
        channels, outputs, room = y.shape[1], pick(1, 4, 6, 16), min(y.shape[2:])
        choice = pick("conv", "pool", "pool", "depthwise", "eltwise", "concat", "up")
        if choice == "pool" and room >= 5:
            pooling = {"pooling": pick("Max", "Avg", "Avg"), "pool_size": pick(1, 2, 3, 5), "pool_stride": pick(1, 2)}
            stage = pick(conv(channels, outputs, **pooling), kind(0, 0, None, **pooling))
        elif choice == "depthwise":
            stage = conv(channels, channels, groups=channels)
        elif choice == "eltwise":
            join = pick(ai8x.Add, ai8x.Add, ai8x.Sub, ai8x.BitwiseXor, ai8x.BitwiseOr)()
            function = pick(lambda s, x: s.join(s.a(x), x), lambda s, x: s.join(x, s.a(x), s.a(s.a(x))))
            stage = Net(function, a=conv(channels, channels), join=join)
        elif choice == "concat":
            stage = Net(lambda s, x: torch.cat((s.a(x), x, s.b(x)), 1), a=conv(channels, outputs), b=conv(channels, 3))
        elif choice == "up" and axes == 2 and 3 <= room <= 14:
            groups = pick(1, channels)
            stage = conv(
                channels, groups * pick(1, 3), kind=ai8x.ConvTranspose2d, stride=2, groups=groups, padding=pick(0, 1, 2)
            )
        else:
            stage = conv(channels, outputs, padding=pick(1, 2))
        stages.append(stage)
        y = stage(y)
    ending = {"wide": True, "activation": None} if pick(True, False) else {}
    if y[0].numel() <= 4096 and pick(True, False):
        stages += [nn.Flatten(), ai8x.Linear(y[0].numel(), 7, bias=True, **bits(pick(2, 8)), **ending)]
    else:
        stages.append(conv(y.shape[1], 5, **ending))
    model = randomize(nn.Sequential(*stages), seed, extreme=seed % 3 == 0)
    stages[-1].final_scale.data.fill_(pick(0, 0, -2, 3))
    if seed % 5 == 0:
        layer = pick(*(x for x in model.modules() if getattr(x, "op", None) is not None))
        layer.output_shift.data.fill_(int(rng.integers(-15, 16)) - 8 + layer.bits)
    return model, x


def torchrun(*arguments):
    """Two processes on loopback."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run([*launch, *arguments], capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def edit_checkpoint(path, edit):
    """Call `edit` on a checkpoint's state dict, and save it again."""
    checkpoint = read_checkpoint(path)
    edit(checkpoint.stored)
    Path(path).chmod(0o644)
    Path(path).write_bytes(unpickle.to_bytes(checkpoint.content))
