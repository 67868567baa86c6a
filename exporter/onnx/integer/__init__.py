"""Any graph as exact ONNX, with 8-bit weights and activations.

`writer.py` walks the graph and chooses a form for each operation. `general_forms.py` has one that always holds, in
int64. `shift_forms.py` has faster ones, on ONNX's 8-bit operators, for operations that only shift.
For operations that compute in float32, `float_forms.py` has the general forms. `kernel_forms.py` and
`lookup_forms.py` have the fast ones.
"""
