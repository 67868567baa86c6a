"""Reading a float TFLite file, by translating it into an ONNX graph that `from_onnx` then reads as any other.

- `opening.py` refuses the files that are not float models, and runs the steps.
- `litert_run.py` runs the file itself on LiteRT, which tells its shapes and constants, and judges the translation.
- `dilations.py` puts together the dilated convolutions that TensorFlow's converter has left in three operators.
- `forms.py` and `image_forms.py` write each kind of operator as ONNX nodes.
"""
