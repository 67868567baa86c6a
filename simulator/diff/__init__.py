"""Where a MAX7800x description and its model disagree, with the description's line and a fix.

Both become graphs. In names, *described* is the description's side, and *modelled* is the model's.

1. `identities.py` takes out layers that only copy.
2. `expressions.py` writes each tensor in a normal form, in which other spellings of the same steps are equal.
3. `matching.py` pairs the layers that have weights. `layer_settings.py` compares the settings of each pair, `wiring.py`
   what they read, and `outputs.py` what the two networks return. Each reports in the form of `differences.py`.
4. `first_difference.py` runs both graphs, to find the first pair whose values differ.

`diffing.py` takes these steps and adds the placement check. `result.py` has what it returns.
"""
