"""The hazards of a quantized ONNX file: the layers that ONNX Runtime may compute differently from the device.

`hazards.py` is the way in. It asks the runtime's optimizer which kernel runs each layer on x86 and on Arm64, and
`placed_layer.py` holds the answer for one layer. The rules are in `products.py` for sums of products, in
`merged_pairs.py` for quantizations that the optimizer merges, and in `rounding.py` for the rest.
"""
