"""Conversion for tflite-micro, to a standard int8 TFLite file.

- `rules.py` reads torch calls as the float graph's nodes, with the further ones in `nodes.py`. It gathers the rules
  in `arithmetic_rules.py`, in `pooling_rules.py`, and in `functions/` for the functions that become tables.
- `int16_forms.py` rewrites the nodes that need it if the activations have 16 bits.
- `scales.py` chooses the scale and zero point of each activation, and `weights.py` the scales of each layer's weights.
- `refitting.py` lets `rounding/` refit the weights, and `four_bits.py` tells the user what 4-bit ones mean.
- `coarse_results.py` and `lost_scales.py` see to a quantized model's own scales.
- `lowering/` writes the nodes as TFLite operators.
- `portable/` replaces the operators that some build of tflite-micro computes differently, or gets wrong.
- `quantizing.py` runs those steps, reads the file back as any other, and measures its noise.
"""
