"""Integer networks as plain data, and the interpreter that defines what they compute. No torch.

Start with `graph.py` for the structure, `ops/` for the operations, and `interpreter.py` for their arithmetic.
"""
