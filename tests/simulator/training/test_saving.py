"""What a trained module computes is what its saved file computes, in the simulator and on the file's own runtime."""

import platform
import shutil

import numpy as np
import onnx
import pytest
import torch

import bittrue
from bittrue.files import c_arrays

from helpers import int8_files, int16_files, more_operators, onnx_layers, quantized_exports, stateful_files
from helpers.common import DATA, SHARED, assert_same, needs_shared
from helpers.int8_files import Maker, on_micro
from helpers.litert import packed, unpacked
from helpers.quantized_onnx import inputs_for, on_runtime
from helpers.training import arrays, shake, train

on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="Arm64 rounds sums differently")


def opened(content, folder, **options):
    (folder / "net.tflite").write_bytes(content)
    return bittrue.trainable(folder / "net.tflite", **options)


def saved_content(module, folder):
    return module.save(folder / "tuned.tflite", force=True).read_bytes()


def require_as_on_micro(module, content, inputs):
    for found, expected in zip(arrays(module(inputs)), on_micro(content, inputs), strict=True):
        assert np.array_equal(found, np.reshape(expected, found.shape))


def without_constants(content):
    """The file with its constants' values and scales left out."""
    model = unpacked(content)
    for tensor in model.subgraphs[0].tensors:
        if model.buffers[tensor.buffer].data is not None and tensor.quantization is not None:
            tensor.quantization.scale = None
            model.buffers[tensor.buffer].data = np.zeros_like(model.buffers[tensor.buffer].data)
    return packed(model)


def batch_matmul(seed):
    maker = more_operators.MoreMaker(seed, "int8")
    x = maker.input([1, 3, 6], scale=0.05)
    weights = maker.tensor([1, 6, 6], "int8", 0.004, 0, maker.numbers.randint(-127, 128, (1, 6, 6)))
    return maker.content(maker.add("BATCH_MATMUL", [x, weights], maker.tensor([1, 3, 6], scale=0.1), adjY=seed == 1))


NETWORKS = {
    "int8": (int8_files.small_network, int8_files.inputs_for),
    "int16": (lambda seed: int16_files.small_network(seed, None, int16_files.WEIGHTED), int16_files.inputs_for),
    **{
        case: (lambda seed, case=case: int16_files.single_operator(case, seed), int8_files.inputs_for)
        for case in int16_files.WITH_INT4
    },
    "BATCH_MATMUL": (batch_matmul, int8_files.inputs_for),
    "several images": (lambda seed: more_operators.seeded_file("CONV_2D", "int8", seed), int8_files.inputs_for),
    **{
        name: (make, lambda content, count: (stateful_files.stream_for(content, count),))
        for name, make in stateful_files.MAKERS.items()
    },
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_tflite_file_equals_tflite_micro_before_and_after_training(name, tmp_path):
    make, make_inputs = NETWORKS[name]
    changed = 0
    for seed in range(3):
        content = make(seed)
        inputs = make_inputs(content, 4)
        module = opened(content, tmp_path, sequence=True if name in stateful_files.MAKERS else None)
        assert saved_content(module, tmp_path) == content
        require_as_on_micro(module, content, inputs)
        shake(module).reset()
        tuned = saved_content(module, tmp_path)
        require_as_on_micro(module, tuned, inputs)
        assert without_constants(tuned) == without_constants(content)
        changed += tuned != content
    assert changed


def shared_files():
    patterns = ("int8*/*.tflite", "cases/*/net.tflite", "cases/*/net.cc")
    paths = [path for pattern in patterns for path in sorted(SHARED.glob(pattern)) if "float" not in path.parent.name]
    return [pytest.param(path, id=f"{path.parent.name}/{path.name}") for path in paths]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("path", shared_files())
def test_the_shared_files_equal_tflite_micro_before_and_after_training(path, tmp_path):
    sequence = bittrue.load(path).has_state
    module = bittrue.trainable(path, sequence=sequence)
    content = saved_content(module, tmp_path)
    make_inputs = int16_files.inputs_for if module.input_types == ("int16",) else int8_files.inputs_for
    inputs = make_inputs(content, 1 if "mobilenet" in path.name else 6)
    require_as_on_micro(module, content, inputs)
    train(module, inputs, steps=1).reset()
    tuned = saved_content(module, tmp_path)
    assert tuned != content
    require_as_on_micro(module, tuned, inputs)
    module.reset()
    assert_same(
        arrays(module(inputs)),
        bittrue.Simulator(bittrue.load(tmp_path / "tuned.tflite", sequence=sequence)).run(inputs),
    )


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(x, marks=[] if x.startswith(("conv1d", "resnet.ao")) else pytest.mark.slow)
        for x in quantized_exports.NAMES
    ],
)
def test_a_quantized_onnx_file_equals_the_simulator_before_and_after_training(name, tmp_path):
    source = quantized_exports.FOLDER / f"{name}.onnx"
    (x,), (expected,) = quantized_exports.answers(name)
    module = bittrue.trainable(source)
    assert np.array_equal(module(x[:8])[0].detach(), expected[:8])
    assert module.save(tmp_path / "same.onnx").read_bytes() == source.read_bytes()

    path = train(module, x[:8], steps=1, rate=0.01).save(tmp_path / "tuned.onnx")
    tuned = bittrue.Simulator(bittrue.load(path)).run(x[:8])
    assert_same(arrays(module(x[:8])), tuned)
    assert not np.array_equal(tuned[0], expected[:8])
    before, after = onnx.load(source).graph, onnx.load(path).graph
    assert [node.op_type for node in after.node] == [node.op_type for node in before.node]
    onnx.checker.check_model(path)
    hazards = [{(x.layer, x.cause) for x in bittrue.inspect(each).hazards} for each in (source, path)]
    assert hazards[1] <= hazards[0]


def shared_weights(maker):
    """Two layers have one tensor of weights, whose scale is also that of an activation."""
    x = maker.input(8)
    weights = maker.weights((8, 8))._replace(scale=x.scale, zero_point=maker.stored(128))
    return maker.group("MatMul", maker.group("MatMul", x, weights, about=30), weights, about=500)


ONNX = {
    **{make.__name__: make for make in (onnx_layers.conv, onnx_layers.gemm, onnx_layers.small_network, shared_weights)},
    **{make.__name__: make for make in (onnx_layers.fake_quantized_weights, onnx_layers.bias_scale_slightly_off)},
}


@on_x86
@pytest.mark.parametrize("name", ONNX)
def test_a_trained_onnx_file_equals_onnx_runtime(name, tmp_path):
    for seed in range(4):
        is_qoperator = seed % 2 == 1 and "_weights" not in name.replace("shared_weights", "") and "bias" not in name
        file = onnx_layers.file_of(ONNX[name], seed, qoperators=is_qoperator)
        onnx.save(file, tmp_path / "net.onnx")
        module = shake(bittrue.trainable(tmp_path / "net.onnx"))
        path = module.save(tmp_path / "tuned.onnx", force=True)
        inputs = inputs_for(file, 8)
        assert_same(arrays(module(inputs)), on_runtime(onnx.load(path), inputs))
        activation_scales = [
            [x.value.scale for x in each.graph.layers] for each in (module, bittrue.load(tmp_path / "net.onnx"))
        ]
        assert activation_scales[0] == activation_scales[1]


def real_weights(path):
    return [op.weight * op.weight_scales.reshape(-1, 1) for op in weighted_ops(path)]


def weighted_ops(path):
    return [node.op for node in bittrue.load(path).graph.nodes if hasattr(node.op, "weight")]


def two_layers(share, scales=(0.004,)):
    """Two linear layers, whose weights or biases are one tensor, or lie in one buffer."""
    maker = Maker(0)
    x = maker.input([1, 8], scale=0.0437, zero=3)
    weights, biases = [], []
    for _ in range(2):
        weights.append(maker.tensor([8, 8], "int8", scales, 0, maker.numbers.randint(-127, 128, (8, 8))))
        biases.append(maker.tensor([8], "int32", np.multiply(scales, 0.0437), 0, np.zeros(8)))
    if share == "weight tensor":
        weights[1] = weights[0]
    elif share == "bias tensor":
        biases[1] = biases[0]
    elif share == "buffers":
        weights[1].buffer, biases[1].buffer = weights[0].buffer, biases[0].buffer
        weights[1].quantization.scale = np.multiply(scales, 1.001).tolist()
    for weight, bias in zip(weights, biases):
        x = maker.add("FULLY_CONNECTED", [x, weight, bias], maker.tensor([1, 8], scale=0.0437, zero=3))
    return maker.content(x)


@pytest.mark.parametrize(("share", "count"), [("weight tensor", 3), ("bias tensor", 3), ("buffers", 4)])
def test_what_layers_share_is_saved_for_each(share, count, tmp_path):
    module = shake(opened(two_layers(share), tmp_path))
    assert len(list(module.parameters())) == count
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_()
    content = saved_content(module, tmp_path)
    require_as_on_micro(module, content, int8_files.inputs_for(content, 16))
    first, second = weighted_ops(tmp_path / "tuned.tflite")
    assert np.array_equal(first.weight, second.weight) == (share == "weight tensor")
    assert np.array_equal(first.bias, second.bias) == (share == "bias tensor")


def test_only_the_scales_grow_whose_weights_or_bias_outgrow_them(tmp_path):
    scales = np.linspace(0.004, 0.005, 8, dtype=np.float32)
    module = opened(two_layers("nothing", scales), tmp_path)
    layer = module.layers["0_fully_connected"]
    with torch.no_grad():
        layer.weight[0, 0] = 2
        layer.weight[1] /= 2
        layer.bias[2] = 1e6
    content = saved_content(module, tmp_path)
    op, _ = weighted_ops(tmp_path / "tuned.tflite")
    assert (op.weight_scales != scales).nonzero()[0].tolist() == [0, 2]
    assert op.weight[0, 0] > 120
    steps = op.weight_scales.astype(np.float64)
    assert (np.abs(op.weight * steps[:, None] - layer.weight.detach().numpy()) <= 0.5001 * steps[:, None]).all()
    assert np.allclose(op.bias * steps * 0.0437, layer.bias.detach())
    bias_tensor = unpacked(content).subgraphs[0].tensors[2]
    assert np.allclose(bias_tensor.quantization.scale, steps * 0.0437, rtol=1e-6)


def test_a_bias_that_float32_does_not_hold_stays_as_it_is(tmp_path):
    maker = Maker(0)
    x = maker.input([1, 2], scale=0.05, zero=0)
    weights = maker.tensor([2, 2], "int8", 1e-9, 0, [[1, 2], [3, 4]])
    bias = maker.tensor([2], "int32", 5e-11, 0, [2**30 + 77, -(2**30) - 5])
    module = opened(maker.content(maker.add("FULLY_CONNECTED", [x, weights, bias], maker.tensor([1, 2]))), tmp_path)
    module.layers["0_fully_connected"].weight.data *= 2
    saved_content(module, tmp_path)
    assert weighted_ops(tmp_path / "tuned.tflite")[0].bias.tolist() == [2**30 + 77, -(2**30) - 5]


def test_a_scale_that_grows_brings_no_hazard(tmp_path):
    """Builds form the multiplier of a linear layer with one scale in float32 or in float64."""
    maker = Maker(0)
    x = maker.input([1, 200], scale=0.0437, zero=3)
    weights = maker.tensor([1, 200], "int8", 2.0**-8, 0, maker.numbers.randint(-127, 128, (1, 200)))
    y = maker.tensor([1, 1], scale=1.37, zero=0)
    module = opened(maker.content(maker.add("FULLY_CONNECTED", [x, weights, None], y)), tmp_path)
    for _ in range(20):
        module.layers["0_fully_connected"].weight.data *= 1.05
        assert bittrue.inspect(module).hazards == []


SOURCES = {
    "xxd": lambda entries, size: (
        f"// mine\nunsigned char net[{size}] = {{{entries}}};\nunsigned int net_len = {size};\n"
    ),
    "macro": lambda entries, size: (
        f"// mine\r\n#define net {{ \\\r\n{entries} }}\r\nint net_len = {size}; /* {{ */\r\n"
    ),
}


@pytest.mark.parametrize("share", ["nothing", "buffers"])
@pytest.mark.parametrize("form", [*SOURCES, "words", "string"])
def test_a_c_array_is_saved_in_its_own_source(form, share, tmp_path):
    content = two_layers(share)
    content += bytes(-len(content) % 4)
    if form == "words":
        text = SOURCES["xxd"](",".join(map(str, np.frombuffer(content, "<u4"))), len(content) // 4)
    elif form == "string":
        text = '// mine\nconst char net[] = "' + "".join(f"\\x{byte:02x}" for byte in content) + '";\n'
    else:
        text = SOURCES[form](",".join(map(str, content)), len(content))
    other = "char other[] = {" + ",".join(map(str, int8_files.small_network(0))) + "};\n"
    (tmp_path / "net.cc").write_bytes((text + other).encode())
    module = bittrue.trainable(f"{tmp_path / 'net.cc'}:net")
    assert module.save(tmp_path / "same.cc").read_bytes() == (text + other).encode()

    tuned = saved_content(shake(module), tmp_path)
    path = module.save(tmp_path / "tuned.cc")
    assert c_arrays.read_model(path, "net") == tuned
    assert path.read_text().startswith("// mine")
    assert path.read_text().endswith(other)
    assert form not in SOURCES or f"net_len = {len(tuned)};" in path.read_text()


def test_a_tflite_file_can_be_saved_as_a_c_array(tmp_path):
    module = shake(opened(two_layers("nothing"), tmp_path))
    assert c_arrays.read_model(module.save(tmp_path / "2nd model.cc")) == saved_content(module, tmp_path)


def test_save_replaces_neither_the_source_nor_another_model(tmp_path):
    content = two_layers("nothing")
    module = opened(content, tmp_path)
    path = shake(module).save(tmp_path / "new" / "tuned.tflite")
    first = path.read_bytes()
    assert shake(module).save(path).read_bytes() != first

    (tmp_path / "link.tflite").symlink_to(tmp_path / "net.tflite")
    for source in ("net.tflite", "link.tflite"):
        for each in (module, shake(bittrue.trainable(bittrue.load(tmp_path / "net.tflite")))):
            with pytest.raises(bittrue.BittrueError, match="the model was read from"):
                each.save(tmp_path / source, force=True)
    assert (tmp_path / "net.tflite").read_bytes() == content
    for other in (int8_files.single_operator("CONV_2D", 0), b"notes"):
        path.write_bytes(other)
        with pytest.raises(bittrue.BittrueError, match="force=True"):
            module.save(path)
        assert path.read_bytes() == other
        assert module.save(path, force=True).read_bytes() != other
    with pytest.raises(bittrue.BittrueError, match=r"Name a \.tflite file"):
        module.save(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    "source",
    [
        DATA / "cases" / "c-array" / "net.cc",
        quantized_exports.FOLDER / "resnet.qdq_s8s8.onnx",
        quantized_exports.FOLDER / "resnet.ao_x86.onnx",
        None,
    ],
    ids=["C array", "QDQ", "torch.ao", "TFLite"],
)
def test_save_replaces_the_same_model_with_other_weights(source, tmp_path):
    if source is None:
        source = tmp_path / "net.tflite"
        source.write_bytes(two_layers("nothing"))
    first, second = (shake(bittrue.trainable(source), 0.1, seed) for seed in range(2))
    path = shutil.copyfile(source, tmp_path / f"tuned{source.suffix}")
    first_content = first.save(path).read_bytes()
    assert first_content != source.read_bytes()
    of_earlier_run = shutil.copyfile(path, tmp_path / f"earlier{source.suffix}")
    assert second.save(of_earlier_run).read_bytes() == second.save(path).read_bytes() != first_content
    assert shake(bittrue.trainable(path), 0.1).save(path).read_bytes() != of_earlier_run.read_bytes()


def test_save_keeps_a_model_with_other_activation_scales_and_a_source_with_other_code(tmp_path):
    for source, other in (("resnet.qdq_s8s8", "resnet.qdq_u8s8_pc"), ("mbv2.qdq_u8u8", "conv1d.qdq_s8s8")):
        path = shutil.copyfile(quantized_exports.FOLDER / f"{other}.onnx", tmp_path / "other.onnx")
        with pytest.raises(bittrue.BittrueError, match="force=True"):
            bittrue.trainable(quantized_exports.FOLDER / f"{source}.onnx").save(path)
    source = DATA / "cases" / "c-array" / "net.cc"
    (tmp_path / "net.cc").write_bytes(source.read_bytes() + b"int main() {}\n")
    with pytest.raises(bittrue.BittrueError, match="force=True"):
        bittrue.trainable(source).save(tmp_path / "net.cc")


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30])
def test_parameters_that_have_diverged_are_named(value, tmp_path):
    module = opened(two_layers("nothing"), tmp_path)
    module.layers["1_fully_connected"].weight.data[0, 0] = value
    for action in (lambda: module(torch.zeros(1, 8)), lambda: module.save(tmp_path / "tuned.tflite")):
        with pytest.raises(bittrue.BittrueError, match=r"1_fully_connected\.weight: .*diverged"):
            action()
    assert not (tmp_path / "tuned.tflite").exists()


def test_a_stored_memory_plan_stays(tmp_path):
    source = DATA / "cases" / "offline-memory-plan" / "net.tflite"
    tuned = saved_content(shake(bittrue.trainable(source)), tmp_path)
    assert without_constants(tuned) == without_constants(source.read_bytes())
