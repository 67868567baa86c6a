"""Reading a float TFLite file, by translating it into an ONNX graph that `from_onnx` then reads as any other.

- `opening.py` refuses the files that are not float models, and runs the steps. LiteRT runs the file itself, to tell
  its shapes and constants, and to judge the translation.
- `dilations.py` puts together the dilated convolutions that TensorFlow's converter has left in three operators.
- `forms.py` and `image_forms.py` write each kind of operator as ONNX nodes.
"""
