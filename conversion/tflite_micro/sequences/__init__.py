"""Sequence models for tflite-micro: recurrent layers, attention, normalization and embeddings.

- `recurrent.py`, `attention.py`, `normalization.py` and `embedding.py` each read one kind of layer. Most have a
  *decomposition* into simpler torch calls, and a reading rule for the one call among those that is new.
- `constants.py` reads the tensors that a model makes up, such as class tokens and positional encodings.
- `formulas.py` has the node for a layer that takes many operators, and chooses how precisely it is computed.
- `picks.py` and `chains.py` serve the rewrites of the float graph, and `reading.py` gathers those and the rules.

`lowering/sequences.py` writes the nodes as TFLite operators.
"""
