"""Functions of one value that tflite-micro has no kernel for, such as GELU or a square root. Each becomes a table.

- `nodes.py` has the float graph's node for such a function.
- `rules.py` reads torch calls as these nodes, and powers, norms and variances as products with them.
- `decompositions.py` writes out the calls that are short formulas of those, such as a cosine similarity.
- `merging.py` makes one function of a formula that is written out in several calls.

`lowering/tables.py` writes the table, and the operators that look values up in it. For int16 activations, it has
`lowering/interpolation.py` do that.
"""
