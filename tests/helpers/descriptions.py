"""Descriptions and checkpoints for tests, written on the spot."""

from pathlib import Path

import torch
import yaml

DEMO_DESCRIPTION = """\
arch: digits
dataset: digits
layers:
  - name: first
    activate: ReLU
    processors: 0x0000.0000.0000.0001
  - name: second
    activate: ReLU
  - name: third
    in_sequences: [first, second]
    eltwise: add
    pool_first: false
    max_pool: 2
    pool_stride: 2
    activate: ReLU
  - avg_pool: 2
    pool_stride: 2
    activate: ReLU
  - op: mlp
    flatten: true
    output_width: 32
"""


def describe(path, layers, **top):
    Path(path).write_text(yaml.safe_dump({**top, "layers": layers}, sort_keys=False, default_flow_style=False))
    return Path(path)


def save(path, model):
    torch.save({"state_dict": model.state_dict()}, path)
    return Path(path)
