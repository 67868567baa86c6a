"""Post-training quantization: from a float torch, ONNX or TFLite model to an integer model for a target.

`converter.convert` runs a conversion, in these steps:

1. Open the model. A torch model is copied. An ONNX file is wrapped as a torch module (`from_onnx/`), so that all later
   steps treat both alike. A TFLite file is translated to ONNX first (`from_tflite/`). A model that torch has
   quantized is made to run in float (`from_torch_ao/`).
2. Read the calibration once, and keep a bounded sample of it (`calibration.py`).
3. Trace one forward pass, and turn each torch call into nodes of the float graph (`from_torch/`). The float graph
   (`float_graph/`) still computes in float32, but only with operations that the target has.
4. Rewrite the graph for the target: fold batch normalization, fuse activations, and so on.
5. Check that the graph still computes what the model does. For an ONNX file, ONNX Runtime is asked too. Where an
   input's data is made from a sensor's integers, rewrite the graph once more so that it takes those (`sensor/`).
6. Choose scales from the calibration, refit and round the weights (`rounding/`), and build the integer model.
7. Measure the integer model (`reference.py` says against what), and return a `Conversion` (`result.py`). It has the
   model, the encodings of its inputs and outputs (`encoding.py`), and a method that writes its folder (`folder.py`).

Whatever depends on the target is a method of `TargetFamily` (`family.py`), which `max7800x/` and `tflite_micro/` each
implement. `from_files.convert_files` wraps a conversion in the loading and writing that `bittrue convert` needs.
"""
