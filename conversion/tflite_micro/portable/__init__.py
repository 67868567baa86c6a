"""Rewrites a converted network until every build of tflite-micro computes it alike.

`rewriting.py` asks for the network's hazards, and replaces each operator that has one with a form from `forms.py`.
Where builds only form a multiplier in different precisions, `scales.py` moves a scale in its last bits instead.
"""
