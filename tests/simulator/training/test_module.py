"""A trainable model is a torch module like any other, and serves wherever a loaded model does."""

import copy
import pickle
import shutil
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import bittrue

from helpers import int8_files, quantized_exports, stateful_files
from helpers.common import DATA, assert_same, torchrun
from helpers.training import arrays, shake, train

TARGETS = ["tflite-micro", "MAX78000"]
ONNX_NAME = "resnet.qdq_s8s8"


def float_model():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 4)]
    return nn.Sequential(*layers), torch.randn(32, 3, 4, 4)


def converted(device):
    model, x = float_model()
    return bittrue.convert(model, [x], device), x


@pytest.fixture(params=["onnx", *TARGETS])
def case(request):
    """A module that has been trained a little, and a batch for it."""
    if request.param == "onnx":
        module = bittrue.trainable(quantized_exports.FOLDER / f"{ONNX_NAME}.onnx")
        x = torch.from_numpy(quantized_exports.answers(ONNX_NAME)[0][0][:4])
    else:
        result, real = converted(request.param)
        module, x = bittrue.trainable(result), result.encode(real[:4])
    return train(module, x, rate=0.01), x


def test_it_equals_the_simulator_however_it_is_called(case):
    module, x = case
    expected = bittrue.Simulator(module).run(x)
    assert_same(arrays(module(x)), expected)
    assert_same(arrays(module((x.numpy(),))), expected)
    assert_same(arrays(module(x[:1].double())), [expected[0][:1]])
    with torch.autocast("cpu"):
        (y,) = module(x)
    assert_same(arrays([y]), expected)
    y.sum().backward()
    with torch.no_grad():
        assert_same(arrays(module.eval()(x)), expected)
    with torch.inference_mode():
        assert_same(arrays(module(x)), expected)
    module.train()(x)[0].mul_(2).sum().backward()

    torch.set_default_dtype(torch.float64)
    try:
        assert_same(arrays(module.double()(x)), expected)
        module.zero_grad()
        module(x)[0].sum().backward()
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_empty_batch_gives_gradients_of_zero(case):
    module, x = case
    module.zero_grad()
    (y,) = module(x[:0])
    assert y.shape == (0, *module(x)[0].shape[1:])
    y.sum().backward()
    assert all(not parameter.grad.any() for parameter in module.parameters() if parameter.requires_grad)


def test_copies_are_equal_and_independent(case):
    module, x = case
    expected = arrays(module(x))
    state = copy.deepcopy(module.state_dict())
    copies = [copy.deepcopy(module), pickle.loads(pickle.dumps(module)), bittrue.trainable(module)]
    assert not np.array_equal(arrays(train(module, x, rate=0.05)(x)), expected)
    module.load_state_dict(state)
    for each in (*copies, module):
        assert_same(arrays(each(x)), expected)
        assert_same(bittrue.Simulator(each).run(x), expected)


def test_the_inputs_get_gradients_and_frozen_parameters_none(case):
    module, x = case
    module.requires_grad_(False).zero_grad()
    leaf = x.float().requires_grad_()
    module(leaf)[0].square().sum().backward()
    assert leaf.grad.any()
    assert all(parameter.grad is None for parameter in module.parameters())


def test_nothing_is_made_on_the_default_device():
    """On a GPU, such a tensor would meet others from the module's device."""
    module = bittrue.trainable(quantized_exports.FOLDER / "mbv2.qdq_u8u8.onnx")
    (x,), (expected,) = quantized_exports.answers("mbv2.qdq_u8u8")
    with torch.device("meta"):
        (y,) = module(x[:2])
        y.sum().backward()
    assert_same(arrays([y]), [expected[:2]])


def test_inputs_are_checked_as_the_simulator_checks_them():
    result, x = converted("tflite-micro")
    with pytest.raises(bittrue.BittrueError, match="no int8"):
        result.model(result.encode(x) / 128)
    with pytest.raises(bittrue.BittrueError, match="has shape"):
        result.model(result.encode(x)[:, :2])


@pytest.mark.parametrize("device", TARGETS)
def test_a_conversions_module_refuses_the_float_models_data(device):
    result, x = converted(device)
    module = bittrue.trainable(result)
    dark_images = torch.ones_like(result.encode(x), dtype=torch.uint8)
    for real in (x, dark_images):
        with pytest.raises(bittrue.BittrueError, match=r"module\.encoding\.encode"):
            module(real)


def test_the_device_decides_the_arithmetic(tmp_path):
    content = int8_files.single_operator("MEAN", 1)
    (tmp_path / "net.tflite").write_bytes(content)
    inputs = int8_files.inputs_for(content, 300)
    results = []
    for device in ("tflite-micro", "edge-impulse"):
        results.append(arrays(bittrue.trainable(tmp_path / "net.tflite", device=device)(inputs)))
        assert_same(results[-1], bittrue.Simulator(bittrue.load(tmp_path / "net.tflite", device=device)).run(inputs))
    assert not np.array_equal(*results)


def test_a_state_is_carried_from_call_to_call_and_gradients_go_back_through_it(tmp_path):
    content = stateful_files.lstm(0)
    path = tmp_path / "net.tflite"
    path.write_bytes(content)
    x = stateful_files.stream_for(content, 4) // 8
    with pytest.raises(bittrue.BittrueError, match="sequence=True"):
        bittrue.trainable(path)(x)
    module = shake(bittrue.trainable(path, sequence=True), 0.05)
    parts = [module(x[:1])[0], module(x[:0])[0], module(x[1:])[0]]
    assert_same(arrays([torch.cat(parts)]), bittrue.Simulator(module).run(x))
    parts[-1].sum().backward()
    module.reset()
    leaf = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    module(leaf)[0][1].sum().backward()
    assert leaf.grad[0].any()
    assert not leaf.grad[2:].any()


def test_what_cannot_be_trained_is_refused_with_a_remedy(demo):
    with pytest.raises(bittrue.BittrueError, match="trains as its own chip layers"):
        bittrue.trainable("model.py")
    with pytest.raises(bittrue.BittrueError, match="is a Linear"):
        bittrue.trainable(nn.Linear(2, 2))
    loaded = bittrue.load(DATA / "cases" / "c-array" / "net.cc")
    with pytest.raises(bittrue.BittrueError, match="device= goes with"):
        bittrue.trainable(loaded, device="arduino")
    with pytest.raises(bittrue.BittrueError, match="exported from"):
        bittrue.trainable(bittrue.export(loaded, None, "export.onnx").path)


@pytest.mark.parametrize("device", TARGETS)
def test_the_recipe_for_fine_tuning_reaches_the_model_the_figures_and_the_folder(device, tmp_path):
    model, x = float_model()
    result = bittrue.convert(model, [x], device)
    untouched = pickle.loads(pickle.dumps(result))
    snr, noise = result.snr, result.noise
    labels = torch.arange(len(x)) % 4
    optimizer = torch.optim.Adam(result.model.parameters(), 1e-3)
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(result.predict(x)[0], labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]

    with torch.no_grad():
        expected, (found,) = model(x), result.predict(x)
    measured = 10 * torch.log10(expected.square().sum() / (found - expected).square().sum())
    assert result.snr[0] == pytest.approx(float(measured), abs=0.01)
    assert result.snr[0] < snr[0] - 3
    assert result.noise.keys() == noise.keys()
    assert all(result.noise[name] < noise[name] for name in noise)
    assert untouched.snr == snr

    encoded = result.encode(x)
    simulated = bittrue.Simulator(result.model, encoded).run(encoded)
    assert_same(result.decode(simulated), [found.numpy()])
    paths = result.save(tmp_path / "tuned", x)
    assert_same(bittrue.Simulator(bittrue.load(*paths[:2], example=encoded), encoded).run(encoded), simulated)
    with pytest.raises(bittrue.BittrueError, match="fine-tuned"):
        untouched.save(tmp_path / "tuned", x)


def test_a_trained_conversion_serves_as_a_loaded_model_does(tmp_path):
    result, x = converted("tflite-micro")
    assert "DEPTHWISE_CONV_2D" not in result.types.values()
    encoded = result.encode(x)
    bittrue.golden.record(result.model, encoded[:2], tmp_path / "golden")
    shake(result.model)
    assert not bittrue.golden.check(tmp_path / "golden", model=result.model)
    assert bittrue.inspect(result.model).hazards == []
    exported = bittrue.export(result.model, None, tmp_path / "net.onnx").path
    assert bittrue.compare(result.model, encoded, exported)
    assert_same(bittrue.Simulator(bittrue.load(exported)).run(encoded), arrays(result.model(encoded)))
    labels = result.predict(x)[0].argmax(1)
    assert bittrue.evaluate(result, None, [(x, labels)]).top1 == 1
    assert bittrue.evaluate(result.model, None, [(x, labels)], input_range="real").top1 == 1


def test_the_portable_form_of_a_mean_is_not_trained():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4))
    result = bittrue.convert(model, [torch.randn(32, 3, 5, 5)], "tflite-micro")
    assert any("depthwise" in layer.name for layer in result.model.graph.layers)
    assert sum(x.numel() for x in result.model.parameters()) == sum(x.numel() for x in model.parameters())


def test_embeddings_are_trained_and_the_table_of_a_function_is_not():
    torch.manual_seed(0)
    tokens = torch.randint(5, (16, 3))
    model = nn.Sequential(nn.Embedding(6, 4), nn.GELU(), nn.Flatten(), nn.Linear(12, 2))
    result = bittrue.convert(model, [tokens], "tflite-micro")
    (table,) = (x for name, x in result.model.named_parameters() if "gather" in name)
    result.predict(tokens)[0].square().sum().backward()
    assert table.grad.any(1).tolist() == [True] * 5 + [False]


def test_a_module_for_the_chip_saves_the_conversions_folder(tmp_path):
    result, x = converted("MAX78000")
    encoded = result.encode(x)
    before = bittrue.Simulator(result.model, encoded).run(encoded)
    module = train(bittrue.trainable(result), encoded, rate=0.01)
    folder = module.save(tmp_path / "tuned")
    saved = bittrue.load(folder / "model.py", folder / "quantized.pth.tar", encoded)
    assert_same(bittrue.Simulator(saved, encoded).run(encoded), arrays(module(encoded)))
    assert_same(bittrue.Simulator(result.model, encoded).run(encoded), before)


class Branches(nn.Module):
    """Its description needs an identity layer, and its outputs come from a wide layer."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Linear(256, 4)

    def forward(self, x):
        x = self.first(x).relu()
        return self.last(torch.cat([x, x + self.second(x).relu()], 1).flatten(1))


def test_a_folder_for_the_chip_trains_as_its_conversion_does(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(32, 3, 4, 4)
    result = bittrue.convert(Branches(), [x], "MAX78000")
    result.save(tmp_path / "net", x)
    assert "an identity" in (tmp_path / "net" / "model.py").read_text()
    encoded = result.encode(x)
    modules = {"of result": bittrue.trainable(result), "of folder": bittrue.trainable(tmp_path / "net")}
    modules["of folder"] = pickle.loads(pickle.dumps(modules["of folder"]))
    for name, module in modules.items():
        assert np.array_equal(module.encoding.encode(x), encoded)
        for seed in range(2):
            torch.manual_seed(seed)
            train(module, encoded, rate=0.01).save(tmp_path / name)
        assert_same(bittrue.Simulator(bittrue.load(tmp_path / name)).run(encoded), arrays(module(encoded)))
        assert_same(arrays(bittrue.trainable(tmp_path / name)(encoded)), arrays(module(encoded)))
        assert bittrue.diff(tmp_path / name)
    assert_same(*(arrays(module(encoded)) for module in modules.values()))
    for name in ("model.py", "network.yaml"):
        assert (tmp_path / "of folder" / name).read_text() == (tmp_path / "of result" / name).read_text()

    with pytest.raises(bittrue.BittrueError, match="the model was read from"):
        modules["of folder"].save(tmp_path / "net", force=True)
    shutil.copyfile(tmp_path / "of folder" / "quantized.pth.tar", tmp_path / "net" / "quantized.pth.tar")
    assert_same(arrays(bittrue.trainable(tmp_path / "net")(encoded)), arrays(modules["of folder"](encoded)))


@pytest.mark.parametrize("bits", [8, 4, 2, 1])
def test_a_folder_without_float_weights_trains_on_from_its_integers(bits, tmp_path):
    model, x = float_model()
    with warnings.catch_warnings(action="ignore"):  # of the noise that so few bits have
        result = bittrue.convert(model, [x], "MAX78000", bits)
    result.save(tmp_path, x)
    (tmp_path / "qat.pth.tar").unlink()
    module = bittrue.trainable(tmp_path)
    encoded = result.encode(x)
    assert_same(arrays(module(encoded)), bittrue.Simulator(result.model).run(encoded))
    assert torch.equal(module.layers(encoded / 128), result.model(encoded / 128))


def test_a_folder_of_an_earlier_release_is_trained_and_saved(tmp_path):
    folder = DATA / "release-d5b9320" / "converted" / "max78000"
    x = np.load(folder / "sample.npy")[None]
    module = bittrue.trainable(folder)
    before = bittrue.Simulator(bittrue.load(folder)).run(x)
    assert_same(arrays(module(x)), before)
    saved = bittrue.load(train(module, x, rate=0.02).save(tmp_path))
    assert_same(bittrue.Simulator(saved).run(x), arrays(module(x)))
    assert not np.array_equal(arrays(module(x)), before)
    assert bittrue.diff(tmp_path)


DISTRIBUTED = """
import torch
import bittrue

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
batches = torch.load("batches.pt")
for name in ("net.tflite", "chip.pt"):
    module = torch.load(name, weights_only=False) if name == "chip.pt" else bittrue.trainable(name)
    wrapped = torch.nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.Adam(wrapped.parameters(), 1e-2)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(batches[name][rank])[-1].square().mean().backward()
        optimizer.step()
    outputs = bittrue.Simulator(wrapped).run(batches[name][0])
    torch.save((module.state_dict(), torch.from_numpy(outputs[-1])), f"{name}.{rank}")
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_train_as_one(tmp_path, monkeypatch):
    """The TFLite file's last output does not depend on its second layer."""
    monkeypatch.chdir(tmp_path)
    content = int8_files.small_network(0, "int8", ["CONV_2D", "CONV_2D"])
    (tmp_path / "net.tflite").write_bytes(content)
    result, x = converted("MAX78000")
    modules = {"net.tflite": bittrue.trainable("net.tflite"), "chip.pt": bittrue.trainable(result)}
    torch.save(modules["chip.pt"], "chip.pt")
    batches = {"net.tflite": torch.from_numpy(int8_files.inputs_for(content, 8)[0]), "chip.pt": result.encode(x)}
    torch.save({name: batch.chunk(2) for name, batch in batches.items()}, "batches.pt")
    (tmp_path / "train.py").write_text(DISTRIBUTED)
    torchrun("train.py")
    for name, module in modules.items():
        (first, first_outputs), (second, second_outputs) = (torch.load(f"{name}.{rank}") for rank in range(2))
        assert all(torch.equal(first[key], second[key]) for key in first)
        assert torch.equal(first_outputs, second_outputs)
        assert any(not torch.equal(value, first[key]) for key, value in module.state_dict().items())
