"""Choosing the range of each channel, and the exponent of each layer's weights.

A "range" is the float value that 128 stands for on the chip. In the units of quantization-aware training, which the
chip layers compute in, every range is 1. A layer's float weights can absorb any ranges of its input and output
channels, but the chip then rounds them all with one power of two, the layer's "exponent".

- `shared_scales.py` finds the values that must have the same range, and gives each such set a number, its "slot".
  All ranges of a network are then one vector, indexed by slot.
- `ranges.py` fills that vector, from the calibration and from estimates of the noise that `weights.py` makes.
- `tuning.py` tries several such vectors on real inputs, and keeps the one with the least noise.
"""
