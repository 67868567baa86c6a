"""The default engine. Python lowers a graph to a program of steps, and the C kernels in kernels/ run that program.

Read `backend.py` first. `lowering.py` has a rule for each operation, and docs/native.md gives the overview.
"""
