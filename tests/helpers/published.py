"""The vendor's published descriptions, with random weights of the recorded shapes."""

import json

import numpy as np
import torch
import yaml

from helpers.common import SHARED

_FILE = SHARED / "known-answers" / "placement.json"
KNOWN = json.loads(_FILE.read_text()) if _FILE.exists() else {"descriptions": {}, "edits": []}
PUBLISHED = {name: x for name, x in KNOWN["descriptions"].items() if "--start-layer" not in x["options"]}
_WITHOUT_WEIGHTS = ("none", "passthrough", "add", "sub", "xor", "or")


def content(name):
    return yaml.safe_load((SHARED / "descriptions" / name).read_text())


def write(name, folder, description=None):
    """Returns the arguments that name it as a model."""
    description, numbers, state = description or content(name), np.random.RandomState(0), {}
    kinds = [
        next((layer[key].lower() for key in ("operation", "op", "convolution") if key in layer), "conv2d")
        for layer in description["layers"]
        if "weight_source" not in layer
    ]
    kinds = [kind for kind in kinds if kind not in _WITHOUT_WEIGHTS]
    for index, (weights, kind) in enumerate(zip(PUBLISHED[name]["weights"], kinds)):
        shape, top = weights["shape"], 2 ** (weights["bits"] - 1)
        state[f"l{index}.op.weight"] = torch.tensor(numbers.randint(-top, top, shape)).float()
        if weights["bias"]:
            state[f"l{index}.op.bias"] = torch.tensor(
                top * numbers.randint(-99, 99, shape["transpose" in kind])
            ).float()
        state[f"l{index}.weight_bits"] = torch.tensor([float(weights["bits"])])
        state[f"l{index}.output_shift"] = torch.tensor([-2.0])
    (folder / name).write_text(yaml.safe_dump(description, sort_keys=False))
    torch.save({"state_dict": state, "arch": description["arch"], "epoch": 0}, folder / "published.pth.tar")
    shape = ",".join(map(str, PUBLISHED[name]["input_shape"]))
    return [
        folder / name,
        "-c",
        folder / "published.pth.tar",
        "--input-shape",
        shape,
        "--device",
        PUBLISHED[name]["device"],
    ]
