"""Converting float TFLite files, against LiteRT on the file itself."""

import json

import numpy as np
import pytest

import bittrue
from bittrue.conversion.from_tflite import forms
from bittrue.files.tflite.reader import read_network

from helpers.common import DATA, assert_same
from helpers.conversion import decibels
from helpers.float_tflite import FloatFile, on_litert
from helpers.int8_files import on_micro

CASE = DATA / "cases" / "float-tflite"
IMAGE = (8, 10, 3)


def classifier(file):
    x = file.pool("MAX", file.conv(file.input, 8, activation="RELU"), 2, 2)
    y = file.conv(file.conv(x, -8, activation="RELU6"), 8, (1, 1))
    x = file.op("ADD", x, y, fusedActivationFunction="RELU")
    x = file.dense(file.flatten(file.conv(x, 8, stride=2)), 16, "RELU")
    return [file.op("SOFTMAX", file.dense(x, 5), beta=1.0)]


def mobile_block(file):
    x = file.op("PAD", file.input, [[0, 0], [0, 1], [0, 1], [0, 0]], shape=(9, 11, 3))
    x = file.op("HARD_SWISH", file.conv(x, -6, stride=2, padding="VALID"))
    squeezed = file.op("MEAN", x, [1, 2], shape=[6])
    x = file.op("MUL", x, file.reshape(file.op("LOGISTIC", file.dense(squeezed, 6)), 1, 1, 1, 6))
    x = file.op("PRELU", file.op("GELU", file.conv(x, 4, dilation=2)), file.floats(4, 5, 4))
    x = file.pool("AVERAGE", x, 2, 1, "SAME")
    x = file.op("GELU", file.pool("AVERAGE", x, 3, 2, "SAME"), approximate=True)
    return [file.dense(file.op("REDUCE_MAX", x, [1, 2], shape=[4]), 3)]


def decoder(file):
    x = file.conv(file.input, 4, activation="RELU_N1_TO_1")
    results = []
    for padding, size in (("SAME", (16, 20)), ("VALID", (17, 21))):
        operands = (1, *size, 4), file.weight(4, 3, 3, 4), x, file.floats(4)
        results.append(file.op("TRANSPOSE_CONV", *operands, shape=(*size, 4), padding=padding, strideH=2, strideW=2))
    for kind in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        for options in ({"alignCorners": False}, {"alignCorners": True}, {"halfPixelCenters": True}):
            results.append(file.op(kind, x, [16, 15], shape=(16, 15, 4), **options))
    results.append(file.op("DEPTH_TO_SPACE", x, shape=(16, 20, 1), blockSize=2))
    results.append(file.op("SPACE_TO_DEPTH", x, shape=(4, 5, 16), blockSize=2))
    return [*results, file.op("LOCAL_RESPONSE_NORMALIZATION", x, radius=1, bias=1.0, alpha=0.3, beta=0.75)]


def moves(file):
    x = file.conv(file.input, 4)
    halves = file.add("SPLIT", [3, x], *(file.tensor((1, 8, 10, 2)) for _ in range(2)), numSplits=2)
    _, right = file.add("SPLIT_V", [x, [3, -1], 2], file.tensor((1, 8, 3, 4)), file.tensor((1, 8, 7, 4)), numSplits=2)
    rows = file.add("UNPACK", [x], *(file.tensor((1, 10, 4)) for _ in range(8)), num=8, axis=1)
    masks = {"beginMask": 1, "endMask": 13, "shrinkAxisMask": 2}
    return [
        right,
        file.op("CONCATENATION", halves[1], file.input, shape=(8, 10, 5), axis=-1),
        file.op("PACK", rows[5], rows[2], shape=(10, 2, 4), valuesCount=2, axis=2),
        file.op("STRIDED_SLICE", x, [0, -1, 1, 0], [0] * 4, [1, 1, 2, 1], shape=(5, 4), **masks),
        file.op("STRIDED_SLICE", x, [0, 1], [0, 3], [1, 1], shape=(8, 10, 2), ellipsisMask=1),
        file.op("SLICE", x, [0, 1, 2, 0], [-1, 3, 4, -1], shape=(3, 4, 4)),
        file.op("MIRROR_PAD", x, [[0, 0], [1, 2], [2, 0], [0, 0]], shape=(11, 12, 4), mode=1),
        file.op("TRANSPOSE", x, [0, 2, 3, 1], shape=(10, 4, 8)),
        file.op("REVERSE_V2", x, [-2]),
        file.op("TILE", x, [1, 2, 1, 1], shape=(16, 10, 4)),
        file.op("GATHER", x, [3, 0], shape=(8, 10, 2), axis=3),
    ]


def dilated(file):
    pieces = file.add("SPACE_TO_BATCH_ND", [file.input, [2, 3], [[2, 2], [3, 5]]], file.tensor((6, 6, 6, 3)))
    convolved = file.conv(pieces, 4, padding="VALID")
    x = file.op("BATCH_TO_SPACE_ND", convolved, [2, 3], [[0, 0], [0, 2]], shape=(8, 10, 4))
    return [file.op("ADD", x, file.floats(4), fusedActivationFunction="RELU")]


def dilated_sequence(file):
    x = file.reshape(file.input, 1, 80, 3)
    pieces = file.add("SPACE_TO_BATCH_ND", [x, [4], [[8, 0]]], file.tensor((4, 22, 3)))
    convolved = file.conv(file.add("EXPAND_DIMS", [pieces, -3], file.tensor((4, 1, 22, 3))), 5, (1, 3), padding="VALID")
    x = file.op("BATCH_TO_SPACE_ND", file.reshape(convolved, 4, 20, 5), [4], [[0, 0]], shape=(80, 5))
    return [file.dense(file.op("ELU", x), 2)]


def converted(path, device, shape=IMAGE, least_decibels=27):
    x = np.random.default_rng(1).normal(size=(72, *shape)).astype(np.float32)
    result = bittrue.convert(path, [x[8:]], device)
    for expected, found in zip(on_litert(path, x[:8]), result.predict(x[:8]), strict=True):
        assert decibels(expected, found.detach().numpy()) > least_decibels
    if device == "tflite-micro":
        (written,) = result.save(path.parent / "out")
        encoded = result.encode(x[:8])
        assert_same(bittrue.Simulator(result.model).run(encoded), on_micro(written.read_bytes(), [encoded.numpy()]))
    return result


@pytest.mark.slow
@pytest.mark.parametrize("build", [mobile_block, decoder, moves, dilated, dilated_sequence])
def test_each_kind_of_operator(build, tmp_path):
    file = FloatFile(IMAGE)
    converted(file.save(tmp_path / "net.tflite", *build(file)), "tflite-micro")


@pytest.mark.parametrize("weights", ["float32", "float16", "int8"])
def test_a_classifier_keeps_its_layout(weights, tmp_path):
    file = FloatFile(IMAGE, weights)
    result = converted(file.save(tmp_path / "net.tflite", *classifier(file)), "tflite-micro")
    assert result.model.input_shapes == (IMAGE,)
    kinds = {operator.kind for operator in read_network((tmp_path / "out" / "model.tflite").read_bytes()).operators}
    assert kinds == {"CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D", "ADD", "RESHAPE", "SOFTMAX"}
    assert any("quantized already" in line for line in result.rewrites) == (weights == "int8")


def test_a_classifier_is_described_for_the_chip(tmp_path):
    file = FloatFile(IMAGE)
    result = converted(file.save(tmp_path / "net.tflite", *classifier(file)), "MAX78000")
    result.save(tmp_path / "out", np.ones((1, *IMAGE), np.float32))
    assert (tmp_path / "out" / "network.yaml").exists()


def lstm_file(path, cell_clip):
    file = FloatFile((12, 3))
    states = [file.tensor((1, 6)) for _ in range(2)]
    for state in states:
        state.is_variable = True
    weights = [file.floats(6, features, spread=0.6) for features in (3, 6) for _ in range(4)]
    biases = [file.floats(6) for _ in range(4)]
    operands = [file.input, *weights, None, None, None, *biases, None, None, *states, None, None, None, None]
    steps = file.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, shape=(12, 6), fusedActivationFunction=4, cellClip=cell_clip
    )
    last = file.op("STRIDED_SLICE", steps, [0, -1], [0, 0], [1, 1], shape=[6], beginMask=1, endMask=1, shrinkAxisMask=2)
    return file.save(path, file.dense(last, 4))


@pytest.mark.slow
@pytest.mark.parametrize(("cell_clip", "words"), [(10.0, "is left out"), (0.3, "to keep its clipping")])
def test_an_lstm_keeps_its_clipping_where_that_matters(cell_clip, words, tmp_path):
    result = converted(lstm_file(tmp_path / "net.tflite", cell_clip), "tflite-micro", shape=(12, 3))
    assert any(words in line for line in result.rewrites)


@pytest.mark.slow
def test_one_calibration_input_that_reaches_the_clipping_is_enough(tmp_path):
    path = lstm_file(tmp_path / "net.tflite", cell_clip=4.0)
    x = np.random.default_rng(0).normal(0, 0.1, (64, 12, 3)).astype(np.float32)
    assert any("is left out" in line for line in bittrue.convert(path, [x], "tflite-micro").rewrites)
    x[37] = (3, -3, 3)
    assert any("to keep its clipping" in line for line in bittrue.convert(path, [x], "tflite-micro").rewrites)


def test_the_command_takes_a_c_array(cli, tmp_path):
    entries = ", ".join(map(str, (CASE / "net.tflite").read_bytes()))
    (tmp_path / "net.cc").write_text(f"const unsigned char net[] = {{{entries}}};")
    options = "--calibration", CASE / "x.npy", "--device", "tflite-micro", "-o", tmp_path / "out"
    cli("convert", f"{tmp_path / 'net.cc'}:net", *options)
    result = bittrue.convert(CASE / "net.tflite", [np.load(CASE / "x.npy")], "tflite-micro")
    assert result.save(tmp_path / "again")[0].read_bytes() == (tmp_path / "out" / "model.tflite").read_bytes()
    assert decibels(np.load(CASE / "expected.npy"), result.predict(np.load(CASE / "x.npy"))[0].detach().numpy()) > 30


def test_the_float_file_is_scored_beside_the_result(cli, tmp_path):
    np.save(tmp_path / "labels.npy", np.load(CASE / "expected.npy").argmax(-1))
    bittrue.convert(CASE / "net.tflite", [np.load(CASE / "x.npy")], "tflite-micro").save(tmp_path / "out")
    data = "--inputs", CASE / "x.npy", "--labels", tmp_path / "labels.npy"
    command = "evaluate", tmp_path / "out" / "model.tflite", *data
    cli(*command, "--float", CASE / "net.tflite", "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["float_metrics"]["top1"] == 1
    assert "Give the float file" in cli(*command, "--float", tmp_path / "out" / "model.tflite", status=2).err


def test_a_misreading_is_caught_ahead_of_a_softmax(monkeypatch, tmp_path):
    file = FloatFile(IMAGE)
    path = file.save(tmp_path / "net.tflite", *classifier(file))
    monkeypatch.setitem(forms.FORMS, "ADD", forms.FORMS["MAXIMUM"])
    with pytest.raises(bittrue.BittrueError, match="differently from LiteRT"):
        converted(path, "tflite-micro")


def test_one_error_lists_the_operators_that_have_no_form(tmp_path):
    file = FloatFile(IMAGE)
    path = file.save(tmp_path / "net.tflite", file.op("WHILE", file.op("FLOOR_MOD", file.input, file.floats(1))))
    with pytest.raises(bittrue.BittrueError, match="(?s)operator 0 .FLOOR_MOD.*on the host.*WHILE.*unroll=True"):
        converted(path, "tflite-micro")


def test_a_file_that_litert_cannot_run_is_refused(tmp_path):
    file = FloatFile(IMAGE)
    path = file.save(tmp_path / "net.tflite", file.op("ADD", file.input, file.floats(7)))
    with pytest.raises(bittrue.BittrueError, match="LiteRT cannot run it"):
        converted(path, "tflite-micro")
