"""Reads a quantized ONNX file from any tool, as ONNX Runtime's integer kernels compute it.

Such a file spreads one layer over several nodes: DequantizeLinear for each operand, a float operator, perhaps an
activation, and QuantizeLinear. The arithmetic is known only at the last of them. So `reading.py` walks the nodes and
gives each tensor a description from `tensors.py`, and each QuantizeLinear turns what it finds into a layer.

- `rules.py` lists the rule for each operator. `quantizing.py` has the rules for quantizing and dequantizing, and
  `qoperators.py` spells QLinearConv and its kin in those terms.
- `weighted.py`, `pooling.py`, `functions.py` and `movement.py` have the rules for the other operators.
- `constants.py` computes what does not depend on the inputs, such as shapes and quantized weights.
- `layers.py` adds each layer to the graph, and `tail.py` cuts out the float operators that are left at the end.

`convert` needs no exact arithmetic, and takes float layers too. It gets the file from `float_network.py`, as a float
network with the quantization told beside it. `qdq_form.py` and `file_constants.py` serve that.
"""
