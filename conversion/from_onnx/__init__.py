"""An ONNX file as a torch module, so that conversion reads it as it does any other model.

- `opening.py` reads the file as a `SourceFile`, and has `old_opsets.py` raise an old one.
- `module.py` is the torch module, and `ports.py` has its inputs. A `NodeModule` runs each node.
- `operators.py` has the table of torch calls for ONNX's operators, which each get a `Call`. It gathers those in
  `functions.py`, `movement.py`, `norms.py`, `resizing.py` and `windows.py`.
  `sequences.py` has those that only tflite-micro takes.
- `saturation.py` and `qdq_notes.py` deal with what a quantized file rounds.
- `runtime_check.py` compares the module with ONNX Runtime, which `reference.py` runs.
"""
