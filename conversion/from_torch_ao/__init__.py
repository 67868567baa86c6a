"""Models that torch has quantized: prepared or converted, in eager mode, with FX or with PT2E.

Such a model is read as a QDQ file is: as a float model whose activations saturate at given ranges, and whose weights
carry given scales. Nothing here imports torch.ao.quantization or torchao, whose classes are known by their names.

- `quantizer.py` has the numbers with which a tensor is rounded, and reads them from torch's calls and tensors.
- `prepared.py` reads them from fake quantizers and observers, and freezes those.
- `kernels.py` has the float form of each of a converted model's quantized kernels.
- `float_run.py` runs a model with all its quantization taken apart into those pieces.
- `checkpoints.py` builds the quantized tensors in a converted model's state dict.
- `notes.py` words what the user is told about scales that are not kept.
- `model.py` holds the model twice: as it is read, and as it was given, which the noise is measured against.
"""
