"""Rounding weights so that the layers' results, and not the weights, stay close to the float model's.

Layer after layer, the weights are refitted by least squares, to give the float model's results from what the quantized
layers ahead really put out. They are then rounded one input at a time, and the weights that are not yet rounded make up
for each error, as in GPTQ (Frantar et al., 2022).

`refitting.py` goes through the network, and keeps what lowers the noise on inputs that the fit has not seen.
`patches.py` writes a layer of any geometry as a matrix product, and `solver.py` fits and rounds such a matrix. Each
target describes its own arithmetic with a subclass of `QuantizedNetwork`, from `network.py`.
"""
