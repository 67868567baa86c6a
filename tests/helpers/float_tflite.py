"""Float TFLite files with the operators that Keras's converter writes, and what LiteRT gives for them."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from bittrue.files.tflite.model import Network, Operator, Tensor
from bittrue.files.tflite.writer import write_network


class FloatFile:
    """Shapes are given without the batch axis, which has size 1."""

    def __init__(self, shape, weights="float32"):
        """`weights` is their type: float32, float16, or int8 as dynamic-range quantization writes them."""
        self.tensors, self.operators = [], []
        self.weight_type = weights
        self.random = np.random.default_rng(0)
        self.input = self.tensor((1, *shape))

    def tensor(self, shape, dtype="float32"):
        self.tensors.append(Tensor(f"t{len(self.tensors)}", tuple(shape), dtype))
        return self.tensors[-1]

    def constant(self, values, dtype="int32"):
        self.tensors.append(Tensor.constant(f"t{len(self.tensors)}", np.asarray(values, dtype)))
        return self.tensors[-1]

    def add(self, kind, inputs, *results, **options):
        operands = tuple(x if isinstance(x, Tensor | None) else self.constant(x) for x in inputs)
        self.operators.append(Operator(kind, operands, results, options))
        return results if len(results) > 1 else results[0]

    def op(self, kind, *inputs, shape=None, **options):
        return self.add(kind, inputs, self.tensor(inputs[0].shape if shape is None else (1, *shape)), **options)

    def floats(self, *shape, spread=0.2):
        values = self.random.normal(0, spread, shape)
        if self.weight_type == "float16":
            return self.add("DEQUANTIZE", [self.constant(values, "float16")], self.tensor(shape))
        return self.constant(values, "float32")

    def weight(self, *shape, axis=0):
        spread = (shape[axis] / np.prod(shape)) ** 0.5
        if self.weight_type != "int8":
            return self.floats(*shape, spread=spread)
        weight = self.constant(self.random.integers(-127, 128, shape), "int8")
        weight.set_quantization(np.float32(self.random.uniform(0.5, 1, shape[axis]) * spread / 64), axis=axis)
        return weight

    def conv(self, x, outputs, kernel=(3, 3), stride=1, padding="SAME", activation="NONE", dilation=1):
        """It is depthwise if `outputs` is negative."""
        batch, *sizes, channels = x.shape
        spans = [1 if padding == "SAME" else (taps - 1) * dilation + 1 for taps in kernel]
        result = self.tensor((batch, *((n - span) // stride + 1 for n, span in zip(sizes, spans)), abs(outputs)))
        options = {"padding": padding, "strideH": stride, "strideW": stride, "fusedActivationFunction": activation}
        options |= {"dilationHFactor": dilation, "dilationWFactor": dilation}
        if outputs > 0:
            return self.add(
                "CONV_2D", [x, self.weight(outputs, *kernel, channels), self.floats(outputs)], result, **options
            )
        operands = [x, self.weight(1, *kernel, -outputs, axis=3), self.floats(-outputs)]
        return self.add("DEPTHWISE_CONV_2D", operands, result, depthMultiplier=-outputs // channels, **options)

    def pool(self, kind, x, window, stride, padding="VALID"):
        sizes = [(n - (1 if padding == "SAME" else window)) // stride + 1 for n in x.shape[1:3]]
        options = {"filterHeight": window, "filterWidth": window, "strideH": stride, "strideW": stride}
        return self.op(f"{kind}_POOL_2D", x, shape=(*sizes, x.shape[3]), padding=padding, **options)

    def dense(self, x, outputs, activation="NONE"):
        operands = x, self.weight(outputs, x.shape[-1]), self.floats(outputs)
        options = {"keepNumDims": True, "fusedActivationFunction": activation}
        return self.op("FULLY_CONNECTED", *operands, shape=(*x.shape[1:-1], outputs), **options)

    def reshape(self, x, *shape):
        return self.add("RESHAPE", [x, shape], self.tensor(shape))

    def flatten(self, x):
        """As Keras writes it for a free batch axis."""
        size = int(np.prod(x.shape))
        shape = self.add("SHAPE", [x], self.tensor([len(x.shape)], "int32"), outType=2)
        batch = self.add("STRIDED_SLICE", [shape, [0], [1], [1]], self.tensor((), "int32"), shrinkAxisMask=1)
        wanted = self.add("PACK", [batch, size], self.tensor([2], "int32"), valuesCount=2)
        return self.op("RESHAPE", x, wanted, shape=[size])

    def save(self, path, *outputs):
        path.write_bytes(write_network(Network(self.tensors, [self.input], list(outputs), self.operators, {})))
        return path


def on_litert(path, inputs):
    """Each output for a batch, from the default kernels. Each input gets a new interpreter, and so a fresh state."""
    rows = []
    for row in inputs:
        interpreter = Interpreter(str(path))
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
        interpreter.invoke()
        rows.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return [np.concatenate(parts) for parts in zip(*rows)]
