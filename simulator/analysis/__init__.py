"""Running a model on a user's data: how that data is read, the model's score, and its quantization noise.

- Reading data: `input_shapes`, `encoded_or_real` and `model_inputs`.
- Writing outputs to a file: `running`.
- Scoring: `evaluation` drives it. `scored_outputs` says which numbers are scored, `metrics` which metric is used, and
  `scores` and `own_metric` keep the totals. `float_models` runs the float model beside the quantized one.
- Noise by layer: `sensitivity`, which compares the model with its float `twin`.
"""
