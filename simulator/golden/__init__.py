"""Golden sets: a model's recorded inputs and results, and the checks against them.

`operations.py` has the three entry points: record, check and update. `store.py` reads and writes a set's files,
`vectors/` chooses its inputs, and `fingerprint/` describes what no input may show, such as every weight.
"""
