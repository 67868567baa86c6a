import copy
import itertools
import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn import functional

import bittrue
from bittrue import ai8x
from bittrue.importer.checkpoint.reader import read_checkpoint
from bittrue.layers.capture.captured import capture
from bittrue.simulator import probes
from bittrue.simulator.diff.diffing import diff
from bittrue.targets.max7800x.description_file import read_description

from helpers.common import (
    SHARED,
    Net,
    assert_same,
    bits,
    forward,
    needs_shared,
    network,
    network_arguments,
    randomize,
    use,
)
from helpers.descriptions import DEMO_DESCRIPTION, describe, save

FAITHFUL = ["catsdogs", "cifar10", "kws20", "mnist", "ssd", "unet"]


def diff_arguments(name):
    return ["diff", *network_arguments(name), "--description", SHARED / "networks" / name / "network.yaml"]


@needs_shared
@pytest.mark.parametrize("name", FAITHFUL)
def test_the_published_descriptions_are_their_models(cli, name):
    assert "are equal on 10 inputs" in cli(*diff_arguments(name)).out


@needs_shared
def test_the_autoencoder_has_a_relu_too_many(cli, tmp_path):
    printed = cli(*diff_arguments("autoencoder"), "--json", tmp_path / "d.json", status=1).out
    assert "(en_lin2 in the model): activation: the description has ReLU" in printed
    result = json.loads((tmp_path / "d.json").read_text())
    (found,) = result["differences"]
    lines = (SHARED / "networks/autoencoder/network.yaml").read_text().splitlines()
    assert "activate: ReLU" in lines[found["line"] - 1]
    assert (found["layer"], found["fix"], result["first"]["model_layer"]) == ("3", "Set activate: None.", "en_lin2")
    assert result["first"]["value"] == 0 > result["first"]["model_value"]


def single_edits(entry, index):
    """Changes to one layer: a key and its new value, with None to remove it."""
    pool = next((key for key in ("max_pool", "avg_pool") if key in entry), None)
    sources = entry.get("in_sequences")
    yield {"activate": "Abs" if index % 2 else "None" if entry.get("activate") == "ReLU" else "ReLU"}
    yield {"pad": (entry.get("pad", 0) + 1) % 3}
    yield {"output_width": 40 - entry.get("output_width", 8)}
    yield {"output_shift": 3}
    yield {"in_sequences": index - 2} if index else {"stride": 2}
    if pool:
        yield {pool: None, "avg_pool" if pool == "max_pool" else "max_pool": entry[pool]}
        yield {pool: entry[pool] + 1}
        yield {pool: None}
        yield {"pool_stride": None}
    else:
        yield {"max_pool": 2}
    if sources is not None:
        yield {"in_sequences": sources[::-1] if isinstance(sources, list) and len(sources) > 1 else None}
    yield [
        {"output": not entry.get("output")},
        {"kernel_size": "1x1" if entry.get("kernel_size", "3x3") == "3x3" else 2},
        {"quantization": 4},
        {"in_crop": [1, 0]},
        {"dilation": 2},
    ][index % 5]
    if entry.get("flatten"):
        yield {"flatten": None}
    if entry.get("operation") == "convtranspose2d":
        yield {"operation": "conv2d"}


@pytest.mark.sampled(every=3)
@needs_shared
@pytest.mark.parametrize("name", FAITHFUL)
def test_every_single_edit_is_found_at_its_layer_or_changes_nothing(tmp_path, name):
    (model, expected), folder = network(name), SHARED / "networks" / name
    x, weights = expected["input"], folder / "quantized.pth.tar"
    graph, checkpoint = capture(model, [x.shape[1:]]), read_checkpoint(weights)
    placement = ("processors", "output_processors", "in_offset", "out_offset")
    entries = yaml.safe_load((folder / "network.yaml").read_text())["layers"]
    entries = [{key: value for key, value in entry.items() if key not in placement} for entry in entries]
    original, path, found = forward(bittrue.load(folder / "network.yaml", weights, x), x), tmp_path / "n.yaml", 0

    def differences(layers):
        path.write_text("layers:\n" + "".join(f"- {json.dumps(layer)}\n" for layer in layers))  # one to a line
        return diff(graph, read_description(path), checkpoint, []).differences

    for index, entry in enumerate(entries):
        edits = list(single_edits(entry, index))
        if len(entries) > 10:  # to save time, each layer gets its rewirings and a third of the rest
            edits = [x for n, x in enumerate(edits) if "in_sequences" in x or (n + index) % 3 == 0]
        for edit in edits:
            layers = copy.copy(entries)
            layers[index] = {key: value for key, value in (entry | edit).items() if value is not None}
            layers[-1] = {**layers[-1], "output": True}
            if reported := differences(layers):
                found += 1
                # A passthrough layer is named in the message of the layer that reads through it.
                places = [d.line == index + 2 or f"on line {index + 2})" in d.message for d in reported]
                assert any(places), (index, edit, reported)
            else:
                assert_same(forward(bittrue.load(path, weights, x), x), original)
        if all("in_sequences" not in entry for entry in entries):
            assert differences(entries[:index] + entries[index + 1 :])
    assert found >= 3 * len(entries)


@pytest.fixture
def edited(cli, demo):
    def run(old, new, status=1):
        assert old in DEMO_DESCRIPTION
        Path("net.yaml").write_text(DEMO_DESCRIPTION.replace(old, new))
        printed = cli("diff", *demo, "--description", "net.yaml", status=status)
        return printed.out + printed.err

    return run


@pytest.mark.parametrize(
    ("old", "new", "words", "fix"),
    [
        ("ReLU\n    proc", "Abs\n    proc", ":5: layer first (conv1 in the model): activation", "activate: ReLU"),
        ("processors: 0x0000.0000.0000.0001", "pad: 2", ":6: layer first (conv1 in the model): padding", "pad: 1"),
        ("max_pool", "avg_pool", ":13: layer third (conv3 in the model): pooling", "max_pool: 2 in place of avg_pool"),
        ("pool_stride: 2\n    activate: ReLU\n  - op", "activate: ReLU\n  - op", ":16: layer 3", "pool_stride: 2"),
        (
            "pool_first: false",
            "pool_first: true",
            ":12: layer third (conv3 in the model): pooling",
            "pool_first: false",
        ),
        ("output_width: 32", "output_width: 8", ":21: layer 4 (fc in the model): width", "output_width: 32"),
        (
            "processors: 0x0000.0000.0000.0001",
            "output_shift: 5",
            ":6: layer first (conv1 in the model): shift",
            "output_",
        ),
        (
            "first, second",
            "second, second",
            ":10: layer third (conv3 in the model): wiring",
            "in_sequences: [first, second]",
        ),
        ("eltwise: add", "eltwise: xor", ":11: layer third (conv3 in the model): element-wise", "Use add"),
        ("processors: 0x0000.0000.0000.0001", "output: true", ":6: layer first: output", "Remove output: true"),
        (
            "processors: 0x0000.0000.0000.0001",
            "in_dim: [4, 16]",
            ":6: layer first (conv1 in the model): shape",
            "[8, 8]",
        ),
        (
            "processors: 0x0000.0000.0000.0001",
            "in_crop: [0, 1]",
            ":6: layer first (conv1 in the model): crop",
            "Remove",
        ),
        ("flatten: true", "flatten: false", ":20: layer 4 (fc in the model): does not build", "Add flatten: true"),
        (
            "  - op: mlp\n    flatten: true\n    output_width: 32\n",
            "",
            "stops early: the model goes on with fc",
            "Add those layers",
        ),
    ],
)
def test_a_difference_has_its_line_and_its_fix(edited, old, new, words, fix):
    lines = edited(old, new).splitlines()
    assert fix in next(after for line, after in itertools.pairwise(lines) if words in line)


def test_all_differences_are_listed_even_past_a_broken_shape(edited):
    text = DEMO_DESCRIPTION.replace("max_pool: 2", "max_pool: 4").replace("output_width: 32", "activate: abs")
    printed = edited(DEMO_DESCRIPTION, text)
    assert all(f": {kind}: " in printed for kind in ("pooling", "does not build", "width", "activation"))
    assert "no values were compared" in printed


def test_the_first_layer_that_differs(edited):
    assert "The first layer that differs is third (conv3 in the model)" in edited("max_pool", "avg_pool")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("first, second", "1, 0"),
        ("0x0000.0000.0000.0001", "0xf0\n    write_gap: 1\n    streaming: true"),
        ("  - name: second", "  - op: none\n  - op: passthrough\n  - name: second"),
        ("output_width: 32", "output_width: 32\n    output_shift: 4"),
        ("    pool_first: false\n", "    op: none\n  - name: apart\n"),
    ],
)
def test_what_is_no_difference(edited, old, new):
    assert "The same: 5 layers match" in edited(old, new, 0)


def test_a_malformed_description_could_not_be_checked(edited):
    assert "net.yaml:13: unknown key 'maxpool'" in edited("max_pool", "maxpool", 2)


@pytest.fixture
def against(tmp_path):
    def run(function, layers, shape=(4, 8, 8), **children):
        model = randomize(Net(function, **children))
        model(torch.zeros(1, *shape))
        description, checkpoint = (
            describe(tmp_path / "n.yaml", layers),
            read_checkpoint(save(tmp_path / "c.pth", model)),
        )
        graph = capture(model, [shape])
        return diff(graph, read_description(description), checkpoint, [probes.default_batch([shape])])

    use(87)
    return run


def conv(inputs=4, outputs=4, **options):
    return ai8x.Conv2d(inputs, outputs, 3, **{"padding": 1, **options}, **bits())


def kinds(result):
    return [(found.kind, found.layer) for found in result.differences]


def test_layers_that_are_defined_in_another_order_than_they_run(against):
    result = against(lambda s, x: s.c(s.a(s.b(x))), [{}, {}, {}], a=conv(), b=conv(), c=conv())
    assert kinds(result) == [("order of weights", "0"), ("order of weights", "1")]
    assert "stands where the model has b, and it gets the weights of a" in result.differences[0].message
    assert result.first.layer.label == "0"
    result = against(lambda s, x: s.a(s.b(x)), [{}, {}], a=conv(8, 4), b=conv(4, 8))
    assert ("order of weights", "0") in kinds(result)


def test_calls_of_a_shared_layer_match_by_their_inputs(against):
    def function(s, x):
        y = s.a(x)
        return s.head(y), s.head(x)

    layers = [{}, {"in_sequences": -1, "output": True}, {"in_sequences": 0, "weight_source": 1, "output": True}]
    result = against(function, layers, a=conv(), head=conv())
    assert result and result.matched == {"0": "a", "1": "head#2", "2": "head"}
    layers[2]["weight_source"] = 0
    assert kinds(against(function, layers, a=conv(), head=conv())) == [("order of weights", "2")]
    assert ("missing layer", "1") in kinds(against(function, layers[:2], a=conv(), head=conv()))


def test_a_difference_counts_even_if_no_input_shows_it(against):
    def function(s, x):
        s.b.op.weight.data.abs_()  # so b has nothing negative for a ReLU to remove
        return s.b(s.a(x))

    children = {"a": conv(activation="ReLU"), "b": conv(bias=False)}
    result = against(function, [{"activate": "relu"}, {"activate": "relu"}], **children)
    assert not result and result.first is None and kinds(result) == [("activation", "1")]


def test_other_spellings_of_the_same_network(against):
    def function(s, x):
        y = functional.relu(s.a(functional.pad(x, (1, 1, 1, 1))))
        y = s.b(torch.cat([functional.max_pool2d(part[:, :, 2:], 2) for part in (y, x)], 1))
        return s.fc(s.pool(y).flatten(1)).softmax(1)

    layers = [
        {"activate": "relu"},
        {"in_sequences": [0, -1], "in_crop": [2, 0], "max_pool": 2, "pool_stride": 2},
        {"op": "mlp", "avg_pool": [3, 4], "output": True},
        {"in_sequences": 0, "name": "never called"},
        {"in_sequences": 2, "op": "none", "output": True},
    ]
    children = {
        "a": conv(padding=0),
        "b": conv(8),
        "pool": ai8x.AvgPool2d((3, 4), 3),
        "fc": ai8x.Linear(4, 3, **bits()),
    }
    result = against(function, layers, **children, spare=conv())
    assert result and result.inputs == 9, result.differences


@pytest.mark.parametrize("kind", ["sub", "concat"])
def test_the_order_of_operands_matters_where_it_does(against, kind):
    def function(s, x):
        return s.b(s.sub(x, s.a(x)) if kind == "sub" else torch.cat((x, s.a(x)), 1))

    children = {"a": conv(), "sub": ai8x.Sub(), "b": conv(4 if kind == "sub" else 8)}
    join = {"eltwise": "sub"} if kind == "sub" else {}
    assert against(function, [{}, {"in_sequences": [-1, 0], **join}], **children)
    (found,) = against(function, [{}, {"in_sequences": [0, -1], **join}], **children).differences
    assert (found.kind, found.fix) == ("wiring", "Set in_sequences: [input, 0].")


def test_a_permutation_in_the_model_that_the_chip_lacks(against):
    def function(s, x):
        return s.fc(s.a(x).permute(0, 2, 3, 1).flatten(1))

    result = against(function, [{}, {"op": "mlp", "flatten": True}], a=conv(), fc=ai8x.Linear(256, 3, **bits()))
    assert "the model reads transpose(a)" in result.differences[0].message
    assert result.first.model_layer == "fc"


@pytest.mark.parametrize("pooling", [{}, {"max_pool": 2, "pool_stride": 2}])
def test_the_order_of_a_joined_output_counts_if_the_model_joins_it_too(against, pooling):
    def joined(s, x):
        y = torch.cat([s.a(x), s.b(x)], 1)
        return functional.max_pool2d(y, 2) if pooling else y

    def apart(s, x):
        return s.a(x), s.b(x)

    def run(function, *order):
        layers = [{}, {"in_sequences": -1}, {"op": "none", "in_sequences": list(order), **pooling}]
        return against(function, layers, a=conv(), b=conv())

    assert run(joined, 0, 1)
    for wrong in ((1, 0), (0, 1, 1)):
        (found,) = run(joined, *wrong).differences
        assert (found.kind, found.layer, found.fix) == ("wiring", "2", "Set in_sequences: [0, 1].")
    if not pooling:
        assert run(apart, 1, 0)
        assert kinds(run(apart, 0, 1, 1)) == [("output", "2")]


def test_pooling_at_the_end_is_not_the_hosts(against):
    def function(s, x):
        return functional.max_pool2d(s.a(x), 2).flatten(1)

    assert against(function, [{}, {"op": "none", "max_pool": 2, "pool_stride": 2}], a=conv())
    assert kinds(against(function, [{}, {"op": "none"}], a=conv())) == [("pooling", "1")]


def test_a_relu_that_changes_nothing_is_no_difference(against):
    def function(s, x):
        return s.b(functional.relu(s.pool(s.a(x))))

    layers = [{"activate": "relu"}, {"max_pool": 2, "pool_stride": 2}]
    assert against(function, layers, a=conv(activation="ReLU"), pool=ai8x.MaxPool2d(2, 2), b=conv())


@pytest.mark.parametrize(("step", "name"), [("abs()", "abs"), ("clamp(min=0)", "a ReLU or clamp"), ("clone()", None)])
def test_what_is_left_to_the_host_is_named(cli, demo, step, name):
    Path("net.yaml").write_text(DEMO_DESCRIPTION)
    source = Path("model.py").read_text()
    Path("model.py").write_text(re.sub(r"(return self\.fc.*)", rf"\1.{step}", source))
    printed = cli("diff", *demo, "--description", "net.yaml").out
    assert f"goes on with {name}, which" in printed if name else "goes on" not in printed


@pytest.mark.parametrize("kind", ["add", "concat"])
def test_the_fix_for_a_pooled_operand_lists_all_operands(against, kind):
    def function(s, x):
        y = s.a(x)
        parts = [s.pool(y), s.pool(s.b(y))]
        return s.c(s.add(*parts) if kind == "add" else torch.cat(parts, 1))

    last = {"max_pool": 2, "pool_stride": 2, **({"eltwise": "add"} if kind == "add" else {})}
    children = {"a": conv(), "b": conv(), "c": conv(4 if kind == "add" else 8), "add": ai8x.Add()}
    children["pool"] = ai8x.MaxPool2d(2, 2)
    assert against(function, [{}, {}, {"in_sequences": [0, 1], **last}], **children)
    (found,) = against(function, [{}, {}, {"in_sequences": [-1, 1], **last}], **children).differences
    assert found.fix == "Set in_sequences: [0, 1]."


@pytest.mark.parametrize("pooling", ["max", "avg"])
def test_a_relu_may_follow_max_pooling_but_not_an_average(against, pooling):
    def function(s, x):
        return s.b(functional.relu(s.pool(s.a(x))))

    def run(activation):
        pool = (ai8x.MaxPool2d if pooling == "max" else ai8x.AvgPool2d)(2, 2)
        layers = [{"activate": activation}, {f"{pooling}_pool": 2, "pool_stride": 2}]
        return against(function, layers, a=conv(), pool=pool, b=conv())

    assert bool(run("relu")) == (pooling == "max")
    assert not run("none")


def test_a_relu_after_pooling_is_not_moved_past_another_reader(against):
    def function(s, x):
        y = functional.max_pool2d(s.a(x), 2)
        return s.b(functional.relu(y)), s.c(y)

    pooled = {"in_sequences": 0, "max_pool": 2, "pool_stride": 2, "output": True}
    assert not against(function, [{"activate": "relu"}, pooled, pooled], a=conv(), b=conv(), c=conv())


@pytest.mark.parametrize(
    ("step", "window", "stride"),
    [
        (lambda y: y[:, :, ::2, ::2], 1, 2),
        (lambda y: y[..., ::3, ::3], 1, 3),
        (lambda y: functional.max_pool2d(y, 2, 1)[..., ::2, ::2], 2, 2),
        (lambda y: y[..., 1::2, 1::2], None, 2),
        (lambda y: y[..., :5:2, :5:2], None, 2),
    ],
)
def test_a_strided_slice_is_pooling_with_a_window_of_one(against, step, window, stride):
    def run(stride):
        layers = [{}, {"max_pool": window or 1, "pool_stride": stride}]
        return against(lambda s, x: s.b(step(s.a(x))), layers, a=conv(), b=conv())

    assert bool(run(stride)) == (window is not None)
    wrong = run(stride + 1)
    assert kinds(wrong)[0] == ("pooling", "1")
    assert window is None or [x.fix for x in wrong.differences] == [f"Set pool_stride: {stride}."]


def test_a_strided_slice_of_an_output_is_the_hosts(against):
    assert against(lambda s, x: s.a(x)[..., ::2, ::2], [{}], a=conv())
