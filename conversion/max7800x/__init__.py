"""Conversion for the MAX78000 and MAX78002, to a module of chip layers that can be trained on.

- `rules/` reads torch calls as nodes in the geometries that the chip has.
- `rewriting/` fuses activations and constants into layers, and removes glue.
- `scaling/` chooses the range of each channel and the exponent of each layer's weights.
- `assembly.py` builds the chip layers, and `quantizing.py` runs the last two steps and measures the noise.
- `result.py` writes the folder, with the model file from `model_file.py`.
"""
