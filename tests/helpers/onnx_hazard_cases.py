"""Quantized files of one layer each, with inputs that show any departure of ONNX Runtime."""

import numpy as np
import onnx

import bittrue
from bittrue.simulator.compare import comparison, quantized_files

from helpers.quantized_onnx import Bytes, FileMaker, inputs_for


def byte_input(maker, *shape, **options):
    element_type = onnx.TensorProto.INT8 if maker.signed else onnx.TensorProto.UINT8
    maker.inputs.append(onnx.helper.make_tensor_value_info(f"x{len(maker.inputs)}", element_type, ["n", *shape]))
    return Bytes(maker.inputs[-1].name, *maker.parameters(**options))


def every_pair(maker, kind):
    """The file, and one input that has all 65,536 pairs."""
    operands = [byte_input(maker, 256, 256) for _ in range(2)]
    file = maker.model(maker.group(kind, *operands, about=0.07 if kind == "Add" else 0.2))
    dtype = np.int8 if maker.signed else np.uint8
    return file, tuple(grid[None].astype(dtype) for grid in np.indices((256, 256)))


def hard_swish(maker):
    """Its scales put many results on a tie."""
    scale = maker.pick(0.03, 0.05, 0.1, 0.06, maker.scale())
    x = maker.real(byte_input(maker, 256, scale=scale))
    form = maker.pick("HardSigmoid", "HardSwish", "spelt out")
    y = (
        maker.node("HardSwish", x)
        if form == "HardSwish"
        else maker.node("HardSigmoid", x, alpha=maker.pick(0.2, 1 / 6))
    )
    y = maker.node("Mul", x, y) if form == "spelt out" else y
    file = maker.model(maker.quantize(y, scale=maker.pick(0.004, 0.01, 0.02, 0.04)))
    return file, (np.arange(256).astype(np.int8 if maker.signed else np.uint8)[None],)


def _average(maker):
    x = maker.input(4, 12, 12)
    size = maker.pick(2, 3)
    return maker.group("AveragePool", x, parameters=maker.pick(x[1:], None), kernel_shape=[size, size])


def _after_conv(maker):
    """A broadcast Add between two convolutions, where the runtime may keep the channels last."""
    x = maker.weighted("Conv", maker.input(1, 16, 16), (8, 1, 1, 1))
    return maker.weighted("Conv", maker.group("Add", maker.input(8, 1, 1), x), (8, 1, 1, 1), group=8)


LAYERS = {
    "conv": lambda m: m.weighted("Conv", m.input(5, 6, 6), (7, 5, 3, 3), pads=[1, 1, 1, 1]),
    "depthwise": lambda m: m.weighted("Conv", m.input(16, 6, 6), (16, 1, 3, 3), group=16),
    "gemm": lambda m: m.weighted("Gemm", m.input(40), (9, 40), transB=1),
    "matmul": lambda m: m.weighted("MatMul", m.input(3, 40), (40, 9), axis=1),
    "attention": lambda m: m.group("MatMul", m.input(6, 20), m.input(20, 6), about=1.0),
    "average": _average,
    "global average": lambda m: m.group("GlobalAveragePool", m.input(30, 2, 2)),
    "softmax": lambda m: m.group(
        "Softmax", m.input(30, 3), parameters=m.parameters(scale=1 / 256, zero_point=0), axis=-1
    ),
    "sigmoid": lambda m: m.group("Sigmoid", m.input(300), about=0.004),
    "broadcast add": _after_conv,
}
EXHAUSTIVE = {"add": lambda m: every_pair(m, "Add"), "mul": lambda m: every_pair(m, "Mul"), "hard swish": hard_swish}


def case(name, seed):
    """A file and its inputs. The seed also takes turns with the types and the forms."""
    maker = FileMaker(seed, signed=bool(seed % 2), qoperators=bool(seed & 2))
    if name in EXHAUSTIVE:
        return EXHAUSTIVE[name](maker)
    file = maker.model(LAYERS[name](maker))
    return file, inputs_for(file, 24, seed)


def judge(file, inputs, path):
    """The first layer that differs on this machine or None, and the layers with a hazard that applies to it."""
    onnx.save(file, path)
    model = bittrue.load(path)
    (check,) = comparison.compare_with(model, [inputs], [model.file]).checks
    here = quantized_files.places_here()
    listed = {hazard.layer for hazard in bittrue.inspect(model).hazards if here & set(hazard.where)}
    return check.first and check.first.name, listed
