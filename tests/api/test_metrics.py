"""`evaluate` beyond classes: IoU, MSE, users' metrics, the float model beside the chip's, and converted models."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from sklearn import metrics
from torch import nn

import bittrue
from bittrue import ai8x

from helpers.common import Net, bits, forward, noise, randomize, torch_export, torchrun, use
from helpers.int8_files import inputs_for, on_micro, small_network

RNG = np.random.default_rng
X = noise(70, 3, 4, 6)


def segmenter(channels=5):
    use()
    return randomize(ai8x.Conv2d(3, channels, 1, **bits()))


def pieces(x, labels, rows=9):
    return [(x[at : at + rows], labels[at : at + rows]) for at in range(0, len(x), rows)]


def iou(labels, predicted):
    return metrics.jaccard_score(labels.ravel(), predicted.ravel(), average="macro")


def mse(labels, y):
    return metrics.mean_squared_error(labels.ravel().astype(float), y.ravel().astype(float))


def evaluated(cli, *arguments):
    cli("evaluate", *arguments, "--json", "result.json")
    return json.loads(Path("result.json").read_text())


def test_iou_is_scikit_learns_over_the_classes_that_occur():
    model = segmenter(7)
    model.op.weight.data[5:] = model.op.weight.data[0]  # these lose every tie, so are never predicted
    predicted = forward(model, X)[0].argmax(1)
    labels = np.where(RNG(0).random(predicted.shape) < 0.5, predicted, 5)
    labels[labels == 2] = 1
    assert {*labels.flat} ^ {*predicted.flat} == {2, 5}
    result = bittrue.evaluate(model, X, pieces(X, labels), metric="iou")
    assert result.metrics == {"iou": iou(labels, predicted)}
    assert result.top1 == metrics.accuracy_score(labels.ravel(), predicted.ravel())


@pytest.mark.parametrize(("ignored", "dtype"), [(255, np.uint8), (-1, np.int64), (0, np.float32)])
@pytest.mark.parametrize("channels", [28, 30])
def test_ignored_labels_and_folded_outputs(ignored, dtype, channels):
    model = segmenter(channels)
    scores = ai8x.unfold_batch(torch.tensor(forward(model, X)[0]), 2).numpy()
    labels = RNG(0).integers(0, 7, (70, 8, 12)).astype(dtype)
    labels[:10] = labels[:, 2] = ignored
    kept, options = labels != ignored, {"ignore_label": ignored, "unfold": 2}
    result = bittrue.evaluate(model, X, pieces(X, labels), metric="iou", **options)
    assert result.metrics["iou"] == iou(labels[kept], scores.argmax(1)[kept])
    ranked = np.argsort(-np.moveaxis(scores, 1, -1)[kept], 1, kind="stable")
    assert result.top5 == (ranked[:, :5] == labels[kept][:, None]).any(1).mean()


def test_mse_is_scikit_learns():
    (y,) = forward(model := segmenter(), X)
    for labels in (noise(*y.shape, seed=1), noise(*y.shape, seed=2) / 4):  # sums that float64 holds
        result = bittrue.evaluate(model, X, pieces(X, labels), metric="mse")
        assert result.metrics == {"mse": mse(labels, y)}
    assert result.to_json()["confusion"] is result.top1 is result.float_metrics is None


def test_mse_does_not_depend_on_the_order():
    labels = RNG(0).normal(size=(70, 5, 4, 6)) * 10.0 ** RNG(1).uniform(2, 4, (70, 1, 1, 1))
    orders = [(RNG(rows).permutation(70), rows) for rows in range(1, 9)]
    found = [bittrue.evaluate(segmenter(), X, pieces(X[x], labels[x], rows), metric="mse") for x, rows in orders]
    assert len({result.metrics["mse"] for result in found}) == 1


def test_standard_int8_has_its_classes_last(tmp_path):
    (tmp_path / "net.tflite").write_bytes(content := small_network(3, "int8", ["CONV_2D"]))
    (x,), model = (inputs := inputs_for(content, 9)), bittrue.load(tmp_path / "net.tflite")
    y = on_micro(content, inputs)[0]
    labels = np.roll(y.argmax(-1), 1, 0)
    assert y.ndim == 4
    assert bittrue.evaluate(model, None, [(x, labels)], metric="iou").metrics["iou"] == iou(labels, y.argmax(-1))
    assert bittrue.evaluate(model, None, [(x, ~y)], metric="mse").metrics["mse"] == mse(~y, y)


class Hits:
    def __init__(self):
        self.reset()

    def reset(self):
        self.hits = 0

    def update(self, y, labels):
        self.hits += (y.argmax(1) == labels).sum()

    def compute(self):
        return self.hits


def test_a_users_metric_as_an_object_a_class_or_a_factory():
    labels, model, own = RNG(0).integers(0, 5, (70, 4, 6)), segmenter(), Hits()
    hits = metrics.accuracy_score(labels.ravel(), forward(model, X)[0].argmax(1).ravel(), normalize=False)
    for metric in (own, own, Hits, lambda: Hits()):
        assert bittrue.evaluate(model, X, pieces(X, labels), metric=metric).metrics == {"Hits": hits}


OWN = """
class Sums:
    totals = 0

    def update(self, outputs, labels):
        import neighbour

        self.totals += neighbour.torch.stack([x.sum() for x in (*outputs, *labels)])

    def compute(self):
        return {"sums": self.totals, "none": float("nan")}
"""


def test_a_metric_file_gets_several_outputs_and_labels(cli, demo):
    model = Net(lambda s, x: (s.a(x), s.b(x)), a=segmenter(2), b=segmenter(3))
    bittrue.export(model, X, "net.onnx", "integer")
    Path("own").mkdir()
    Path("own/metric.py").write_text(OWN)
    Path("own/neighbour.py").write_text("import torch")
    np.save("x.npy", X)
    np.savez("y.npz", label0=np.arange(70), label1=np.ones((70, 4)))
    found = evaluated(cli, "net.onnx", "--inputs", "x.npy", "--labels", "y.npz", "--metric", "own/metric.py:Sums")
    sums = [*(y.sum() for y in forward(model, X)), 2415, 280]
    assert found["metrics"] == {"none": None, **{f"sums[{index}]": x for index, x in enumerate(sums)}}


def returning(value):
    return SimpleNamespace(update=lambda y, labels: None, compute=lambda: value)


CLASSES = np.zeros((70, 4, 6), int)


@pytest.mark.parametrize(
    ("labels", "options", "words"),
    [
        (CLASSES, {"metric": "io"}, "Did you mean 'iou'"),
        (CLASSES + 255, {"metric": "iou"}, "--ignore-label"),
        (CLASSES, {"metric": "iou", "ignore_label": 0}, "every label is 0"),
        (CLASSES, {"ignore_label": [0, 1]}, "one whole number"),
        (CLASSES.swapaxes(1, 2), {"metric": "iou"}, "labels of shape"),
        (np.zeros((70, 8, 12)), {"metric": "iou"}, "--unfold 2"),
        (CLASSES, {"unfold": 0}, "unfold is 0"),
        (CLASSES, {"unfold": 3}, "at least 9 channels"),
        (CLASSES, {"metric": "mse"}, "a label for each value"),
        (np.zeros((70, 4, 6, 5)), {"metric": "mse"}, "a label for each value"),
        (np.full((70, 5, 4, 6), np.nan), {"metric": "mse"}, "NaN"),
        (CLASSES, {"metric": "mse", "ignore_label": 0}, "only the metrics"),
        (CLASSES, {"metric": 3}, "without the methods"),
        (CLASSES, {"metric": iou}, "making the metric raised TypeError"),
        (CLASSES[:, :3], {"metric": Hits}, "Hits.update raised RuntimeError"),
        (CLASSES, {"metric": returning("good")}, "gives a str"),
        (CLASSES, {"metric": returning({})}, "no number"),
        (CLASSES, {"float_model": nn.Conv2d(3, 5, 1)}, "bittrue.convert"),
    ],
)
def test_wrong_options(labels, options, words):
    with pytest.raises(bittrue.BittrueError, match=words):
        bittrue.evaluate(segmenter(), X, [(X, labels)], **options)


def test_built_in_metrics_import_no_torch(demo):
    bittrue.export(segmenter(8), X, "net.onnx", "integer")
    np.save("x.npy", X.astype(np.float32))
    np.save("iou.npy", np.zeros((70, 8, 12)))
    np.save("mse.npy", np.zeros((70, 2, 8, 12)))
    commands = [f"evaluate net.onnx --inputs x.npy --labels {x}.npy --metric {x} --unfold 2" for x in ("iou", "mse")]
    script = f"import sys, bittrue.cli as c; assert not any(c.main(x.split()) for x in {commands})"
    subprocess.run([sys.executable, "-c", script + "; assert 'torch' not in sys.modules"], check=True)


def trained_and_chip(wide):
    """The middle layer has 2-bit weights."""
    use(85, False)
    last = ai8x.Conv2d(16, 4, 1, bias=False, wide=wide)  # a bias would decide the class
    layers = [ai8x.FusedConv2dReLU(3, 16, 1, bias=False), ai8x.Conv2d(16, 16, 1, bias=False), last]
    chip = copy.deepcopy(trained := nn.Sequential(*layers).eval())
    bittrue.prepare_qat(chip, [X / 128], {"overrides": {"1": {"weight_bits": 2}}})
    return trained, chip


@pytest.mark.parametrize("wide", [False, True])
def test_the_float_model_is_scored_in_the_chips_numbers(wide):
    trained, chip = trained_and_chip(wide)
    (real,), (y,) = forward(trained, X / 128), bittrue.Simulator(chip, X).run(X)
    labels = np.roll(real.argmax(1), 1, 2)
    result = bittrue.evaluate(chip, X, pieces(X, labels), metric="iou", float_model=trained)
    assert result.float_metrics["iou"] == iou(labels, real.argmax(1)) != result.metrics["iou"]

    unit = 2.0 ** np.round(np.log2((y * real).sum() / np.square(real).sum()))
    result = bittrue.evaluate(chip, X, [(X, real * unit)], metric="mse", float_model=trained)
    assert result.float_metrics["mse"] == 0 < result.metrics["mse"]


def test_sensitivity_gives_the_score_lost_to_each_layer():
    trained, chip = trained_and_chip(wide=True)
    labels = forward(trained, X / 128)[0].argmax(1)
    result = bittrue.sensitivity(trained, chip, pieces(X, labels))
    lost = {layer.name: layer.lost["top1"] for layer in result.layers}
    assert (result.float_metrics["top1"], max(lost, key=lost.get)) == (1, "1")
    assert "top1 lost" in str(result)

    first = bittrue.Simulator(chip, X).layers(X)["0"] / 128 * 2 ** float(chip[0].activation_threshold)
    by_iou = bittrue.sensitivity(trained, chip, pieces(X, labels), metric="iou")
    expected = 1 - iou(labels, forward(trained[1:], first)[0].argmax(1))
    assert next(x.lost for x in by_iou.layers if x.name == "0") == {"iou": expected} != {"iou": 0}

    y = bittrue.Simulator(chip, X).run(X)[0]
    assert bittrue.sensitivity(trained, chip, [(X, y)]).layers[0].lost is None  # these labels are no classes
    closer = bittrue.sensitivity(trained, chip, [(X, y)], metric="mse")  # to the chip's own output
    assert closer.layers[0].lost["mse"] < 0
    with pytest.raises(bittrue.BittrueError, match="no labels"):
        bittrue.sensitivity(trained, chip, [X], metric="mse")


def test_float_on_the_command_line(cli, demo):
    data = [*demo, "--inputs", "inputs.npy", "--labels", "labels.npy", "--float", "trained.pth.tar"]
    found = evaluated(cli, *data)
    assert found["metrics"] == {"top1": found["top1"], "top5": found["top5"]}
    assert found["float_metrics"]["top1"] > 0.95
    assert "top1 lost" in cli("compare", *data, "--json", "c.json", "--html", "c.html").out
    noise = json.loads(Path("c.json").read_text())["sensitivity"]
    assert noise["float_metrics"] == found["float_metrics"]
    assert 0 < max(abs(layer["lost"]["top1"]) for layer in noise["layers"]) < 0.05
    assert "both --float and --labels" in cli("compare", *data[:-2], status=2).err


PLAIN = """
from torch import nn

def plain(classes):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, classes, 1))
"""
REAL = RNG(0).normal(3, 2, X.shape).astype(np.float32)
CONVERTED = ["out/model.py", "-c", "out/quantized.pth.tar", "--labels", "y.npy"]


@pytest.fixture
def converted(demo):
    """The conversion, its float model, and the outputs of both."""
    Path("plain.py").write_text(PLAIN)
    exec(PLAIN, scope := {})
    plain = scope["plain"](4).eval()
    torch.save(plain.state_dict(), "plain.pt")
    conversion = bittrue.convert(plain, [REAL])
    conversion.save("out", REAL)
    encoded = conversion.encode(REAL)
    (y,), (real,) = conversion.decode(bittrue.Simulator(conversion.model, encoded).run(encoded)), forward(plain, REAL)
    np.save("x.npy", REAL)
    np.save("y.npy", labels := np.roll(real.argmax(1), 1, 2))
    return SimpleNamespace(conversion=conversion, plain=plain, y=y, real=real, labels=labels, encoded=encoded.numpy())


def test_a_conversion_takes_float_data(converted):
    c = converted
    result = bittrue.evaluate(c.conversion, None, pieces(REAL, c.labels), metric="iou", float_model=c.plain)
    assert result.metrics["iou"] == iou(c.labels, c.y.argmax(1))
    assert result.float_metrics["iou"] == iou(c.labels, c.real.argmax(1)) != result.metrics["iou"]
    assert bittrue.evaluate(c.conversion, REAL, [(REAL, c.y)], metric="mse").metrics["mse"] == 0
    for x, words in ((REAL * np.nan, "NaN"), (REAL[:, :2], "shape")):
        with pytest.raises(bittrue.BittrueError, match=words):
            bittrue.evaluate(c.conversion, None, [(x, c.labels)])


def test_encode_and_decode_may_move_the_channels(converted):
    c = converted
    plain = c.plain

    class ChannelsLast(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.plain = plain

        def forward(self, x):
            return self.plain(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    last = bittrue.convert(ChannelsLast(), [np.moveaxis(REAL, 1, -1)])
    result = bittrue.evaluate(last, None, [(np.moveaxis(REAL, 1, -1), c.labels)], metric="iou")
    assert result.metrics["iou"] == iou(c.labels, c.y.argmax(1))


def test_an_output_whose_axes_have_one_size_is_scored_by_its_channels(converted):
    c, x = converted, REAL[..., :4]
    conversion, labels = bittrue.convert(c.plain, [x]), c.labels[..., :4]
    result = bittrue.evaluate(conversion, None, pieces(x, labels), metric="iou")
    assert result.metrics["iou"] == iou(labels, conversion.predict(x)[0].argmax(1).numpy())


def test_a_converted_file_takes_float_data(converted, cli):
    c = converted
    np.save("hwc.npy", np.moveaxis(REAL, 1, -1).astype(np.float64))
    np.save("encoded.npy", c.encoded)
    np.save("whole.npy", c.encoded.astype(np.float32))
    np.save("unit.npy", c.encoded / 128)
    for given in (
        "x.npy",
        "x.npy --sample out/sample.npy",
        "hwc.npy --layout hwc --sample out/sample.npy",
        "encoded.npy",
        "whole.npy --input-range chip",
        "unit.npy --input-range unit",
    ):
        found = evaluated(cli, *CONVERTED, "--metric", "iou", "--inputs", *given.split())
        assert found["metrics"]["iou"] == iou(c.labels, c.y.argmax(1)), given

    assert "--input-range real" in cli("evaluate", *CONVERTED, "--inputs", "whole.npy", status=2).err
    expected = bittrue.evaluate(c.conversion, None, [(c.encoded, c.labels)]).top1
    assert evaluated(cli, *CONVERTED, "--inputs", "whole.npy", "--input-range", "real")["top1"] == expected
    np.save("y.npy", c.y)
    assert evaluated(cli, *CONVERTED, "--inputs", "x.npy", "--metric", "mse")["metrics"] == {"mse": 0}


def test_integers_that_cannot_be_encoded_ones_get_advice_that_works(converted, cli):
    np.save("bytes.npy", x := (REAL * 20).clip(0, 255).astype(np.uint8))
    given = [*CONVERTED, "--inputs", "bytes.npy"]
    said = cli("evaluate", *given, status=2).err
    assert "--input-range real" in said and "uint8" not in said
    expected = bittrue.evaluate(converted.conversion, None, [(x, converted.labels)]).top1
    assert evaluated(cli, *given, "--input-range", "real")["top1"] == expected


@pytest.mark.parametrize("end", [torch.nn.Identity, torch.nn.Softplus])
def test_a_tflite_file_is_not_scored_without_what_it_leaves_to_the_host(end, demo, cli):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 3, 1), end())
    bittrue.convert(model, [REAL], "tflite-micro").save("out")
    np.save("x.npy", REAL)
    np.save("y.npy", *forward(model, REAL))
    assert evaluated(cli, "out", "--inputs", "x.npy", "--labels", "y.npy", "--metric", "mse")["metrics"]["mse"] < 1e-2

    # An earlier release stored no encoding, and only the names of the host's calls.
    file = Path("out/model.tflite")
    file.write_bytes(file.read_bytes().replace(b"bittrue.encoding", b"bittrue.whatever"))
    np.save("classes.npy", REAL.argmax(1))
    command = ["evaluate", "out/model.tflite", "--inputs", "x.npy", "--labels"]
    cli(*command, "classes.npy")  # softplus keeps the largest score
    is_cut_short = end is torch.nn.Softplus
    said = cli(*command, "x.npy", "--metric", "mse", status=2 if is_cut_short else 0).err
    assert ("leaves softplus to the host" in said) == is_cut_short


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("rows", [1, 4, "free", "weights"])
def test_a_converted_file_beside_its_float_model(rows, converted, cli):
    given = ["plain.pt", "--float-model", "plain.py:plain", "--arg", "classes=4"]
    if rows != "weights":
        free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}} if rows == "free" else {}
        torch_export(converted.plain, torch.tensor(REAL[: 1 if free else rows]), Path("plain.onnx"), False, **free)
        assert onnx.load("plain.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_value == (0 if free else rows)
        given = ["plain.onnx"]
    found = evaluated(cli, *CONVERTED, "--inputs", "x.npy", "--metric", "iou", "--float", *given)
    assert found["float_metrics"]["iou"] == iou(converted.labels, converted.real.argmax(1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrong_commands(converted, cli):
    np.save("encoded.npy", converted.encoded)
    np.save("narrow.npy", REAL[..., :4])
    torch_export(converted.plain, torch.zeros(1, 3, 8, 8), Path("other.onnx"), False)
    for given, words in {
        "x.npy --float plain.pt": "Add --float-model",
        "x.npy --float-model plain.py": "needs its weights",
        "x.npy --float other.onnx": "Give the file that was converted",
        "encoded.npy --float other.onnx": "on float inputs",
        "narrow.npy --sample out/sample.npy": "shape",
        "x.npy --inputs x.npy": "input",
        "x.npy --metric plain.py": "plain.py:NAME",
        "x.npy --metric plain.py:plan": "Did you mean 'plain'",
        "x.npy --metric absent.py:Map": "metric file",
        "x.npy --metric plain.py:plain --json plain.py": "overwritten",
    }.items():
        assert words in cli("evaluate", *CONVERTED, "--inputs", *given.split(), status=2).err, given


SHARING = """
import json, sys, types
import numpy as np, torch, bittrue

def score(labels, rows=9, model=bittrue.load("net.onnx"), x=np.load("x.npy"), **options):
    batches = [(x[at : at + rows], labels[at : at + rows]) for at in range(0, len(x), rows)]
    try:
        return bittrue.evaluate(model, None, batches, **options).metrics
    except bittrue.BittrueError as error:
        return str(error)

rng = np.random.default_rng(0)
real, classes = rng.normal(size=(70, 5, 4, 6)) * 99, rng.integers(0, 5, (70, 4, 6))
torch.manual_seed(0)
plain, floats = torch.nn.Conv2d(3, 5, 1), np.load("x.npy") / 99
conversion = bittrue.convert(plain, [floats])
found = [
    score(real, metric="mse"),
    score(classes, metric="iou", ignore_label=2),
    score(real / 99, model=conversion, x=floats, metric="mse", float_model=plain),
    score(real, metric=types.SimpleNamespace(update=lambda y, labels: None, compute=lambda: 1)),
]
if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1:
    open(sys.argv[1], "w").write(json.dumps(found))
"""


@pytest.mark.slow
def test_torchrun_gives_the_metrics_of_one_process(demo):
    bittrue.export(segmenter(), X, "net.onnx", "integer")
    np.save("x.npy", X)
    Path("sharing.py").write_text(SHARING)
    subprocess.run([sys.executable, "sharing.py", "one.json"], check=True)
    torchrun("sharing.py", "two.json")
    one, two = (json.loads(Path(name).read_text()) for name in ("one.json", "two.json"))
    assert all(isinstance(x, dict) for x in one)
    assert one[:3] == two[:3]
    assert "Evaluate in one" in two[3]
