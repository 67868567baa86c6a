"""Keeping the integers that a float model's data is made from, such as a camera's pixels.

`finding.py` tells each input's sensor: the one that the user states (`formulas.py`), or the one that the calibration
shows. `keeping.py` then rewrites the float graph, so that the model's input is exactly `pixel - 128`.
"""
