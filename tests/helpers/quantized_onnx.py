"""Seeded quantized ONNX files with awkward scales and zero points, and what ONNX Runtime's kernels give for them.

A seed gives the same numbers in either type. The file with uint8 activations and weights is the oracle, since the
runtime then has a kernel for every group, and none of them saturates, with or without VNNI.
"""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from bittrue.files import onnx_tensors


class Bytes(NamedTuple):
    """A quantized tensor: its name, and the names of its scale and its zero point."""

    name: str
    scale: str
    zero_point: str


class FileMaker:
    def __init__(self, seed, signed=False, qoperators=False, opset=17):
        self.random = np.random.RandomState(seed)
        self.signed = signed
        self.qoperators = qoperators
        self.opset = opset
        self.nodes = []
        self.inputs = []
        self.constants = {}

    def pick(self, *choices):
        return choices[self.random.randint(len(choices))]

    def constant(self, values, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(values, dtype)
        return name

    def integers(self, *values):
        return self.constant(values, np.int64)

    def stored(self, unsigned):
        """These uint8 values, or the int8 ones that stand for the same."""
        return self.constant(np.subtract(unsigned, 128), np.int8) if self.signed else self.constant(unsigned, np.uint8)

    def node(self, kind, *inputs, results=1, **attributes):
        outputs = [f"t{len(self.nodes)}_{index}" for index in range(results)]
        is_standard = onnx.defs.has(kind)
        self.nodes.append(
            helper.make_node(kind, inputs, outputs, domain=None if is_standard else "com.microsoft", **attributes)
        )
        return outputs[0] if results == 1 else outputs

    def scale(self, about=0.05):
        """Powers of two and round decimals put many results on a tie."""
        arbitrary = about * self.random.uniform(0.5, 2)
        return self.pick(arbitrary, arbitrary, 2.0 ** round(np.log2(arbitrary)), float(f"{arbitrary:.0e}"))

    def parameters(self, about=0.05, scale=None, zero_point=None):
        random_zero = self.pick(0, 1, 127, 128, 255, *self.random.randint(60, 200, 6))
        return self.constant(scale or self.scale(about)), self.stored(random_zero if zero_point is None else zero_point)

    def quantize(self, x, parameters=None, **options):
        parameters = parameters or self.parameters(**options)
        return Bytes(self.node("QuantizeLinear", x, *parameters), *parameters)

    def real(self, x, **attributes):
        return self.node("DequantizeLinear", *x, **attributes)

    def float_input(self, *shape, batch="n"):
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", TensorProto.FLOAT, [batch, *shape]))
        return self.inputs[-1].name

    def input(self, *shape, batch="n"):
        return self.quantize(self.float_input(*shape, batch=batch))

    def group(self, kind, *operands, about=0.05, parameters=None, **attributes):
        """An operator that has an integer kernel, in the file's form."""
        parameters = parameters or self.parameters(about)
        if not self.qoperators:
            return self.quantize(self.node(kind, *map(self.real, operands), **attributes), parameters)
        flat = [name for operand in operands for name in operand]
        inputs = (*parameters, *flat) if kind == "Concat" else (*flat, *parameters)
        attributes |= {"opset": self.opset} if kind == "Softmax" else {}
        return Bytes(self.node(f"QLinear{kind}", *inputs, **attributes), *parameters)

    def move(self, kind, x, *operands, **attributes):
        if self.qoperators:
            return x._replace(name=self.node(kind, x.name, *operands, **attributes))
        return self.quantize(self.node(kind, self.real(x), *operands, **attributes), x[1:])

    def weights(self, shape, axis=0):
        """With one scale or one for each channel, and symmetric or not."""
        count = shape[axis] if self.pick(False, True) else None
        scales = [self.scale(0.004) for _ in range(count)] if count else self.scale(0.004)
        zero_point = self.pick(128, 128, 0, 117, 200)
        return Bytes(
            self.stored(self.random.randint(0, 256, shape)),
            self.constant(scales),
            self.stored(np.full(count or (), zero_point)),
        )

    def weighted(self, kind, x, shape, axis=0, then=None, zero_point=None, **attributes):
        """`then` puts further float nodes ahead of the QuantizeLinear."""
        weights = self.weights(shape, axis)
        outputs = shape[axis]
        terms = np.prod(shape) / outputs
        parameters = self.parameters(self.constants[x.scale] * np.sqrt(terms) * 0.6, zero_point=zero_point)
        bias = self.constant(self.random.randint(-20000, 20000, outputs), np.int32)
        has_bias = kind != "MatMul" and self.pick(True, True, False)
        if self.qoperators:
            biases = [bias] if has_bias else []
            if kind == "Gemm":
                return Bytes(
                    self.node("QGemm", *x, *weights, *(biases or [""]), *parameters, **attributes), *parameters
                )
            return Bytes(self.node(f"QLinear{kind}", *x, *weights, *parameters, *biases, **attributes), *parameters)
        operands = [self.real(x), self.real(weights, axis=axis)]
        if has_bias:
            bias_scale = self.constant(self.constants[x.scale] * self.constants[weights.scale])
            operands.append(self.node("DequantizeLinear", bias, bias_scale, axis=0))
        y = self.node(kind, *operands, **attributes)
        return self.quantize(then(y) if then else y, parameters)

    def model(self, *outputs):
        names = [self.real(y) if isinstance(y, Bytes) else y for y in outputs]
        constants = [onnx_tensors.from_array(values, name) for name, values in self.constants.items()]
        ports = [helper.make_empty_tensor_value_info(name) for name in names]
        graph = helper.make_graph(self.nodes, "network", self.inputs, ports, constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def inputs_for(file, count, seed=0):
    """Noise over the whole range of each input's QuantizeLinear, much of it on or beside a tie."""
    random = np.random.RandomState(seed)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in file.graph.initializer}
    inputs = []
    for port in file.graph.input:
        shape = (count, *(axis.dim_value for axis in port.type.tensor_type.shape.dim[1:]))
        dtype = helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
        if dtype != np.float32:
            inputs.append(random.randint(0, 256, shape).astype(dtype))
            continue
        readers = [node for node in file.graph.node if node.op_type == "QuantizeLinear" and node.input[0] == port.name]
        scale, zero_point = (constants[name] for name in readers[0].input[1:]) if readers else (0.05, np.uint8(128))
        centre = int(zero_point) + (128 if zero_point.dtype == np.int8 else 0)
        steps = random.randint(-3, 259, shape) - centre + random.choice([0, 0.3, 0.5], shape)
        inputs.append((steps * scale).astype(np.float32))
    return tuple(inputs)


def on_runtime(file, inputs, **settings):
    """The file as it is, with the default optimizations."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    for key, text in settings.items():
        options.add_session_config_entry(f"session.{key}", text)
    session = onnxruntime.InferenceSession(file.SerializeToString(), options)
    ports = session.get_inputs()
    size = ports[0].shape[0] if isinstance(ports[0].shape[0], int) else len(inputs[0])
    batches = [
        session.run(None, {port.name: x[start : start + size] for port, x in zip(ports, inputs)})
        for start in range(0, len(inputs[0]), size)
    ]
    return [np.concatenate(parts) for parts in zip(*batches)]
