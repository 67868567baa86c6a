"""Train the demo's network: python examples/train_digits.py OUTPUT_FOLDER"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

from bittrue import ai8x
from bittrue.demo_data.model import digits
from bittrue.layers.deploy import weighted_layers

folder = Path(sys.argv[1])
torch.manual_seed(0)
data = load_digits()
order = np.random.default_rng(0).permutation(len(data.target))
images, labels = np.minimum(data.images[order, None] * 16 - 128, 127).astype(np.int8), data.target[order]
x, y = torch.tensor(images[450:]) / 128, torch.tensor(labels[450:])
ai8x.set_device(85, False, False)
model = digits()
for module in model.modules():
    if isinstance(module, torch.nn.BatchNorm2d):
        module.weight.data.fill_(0.25)  # keeps activations within -1..1
for stage in ("float", "qat"):
    if stage == "qat":
        ai8x.fuse_bn_layers(model)
        ai8x.initiate_qat(model, {"weight_bits": 8, "overrides": {"conv3": {"weight_bits": 4}}})
    optimizer = torch.optim.Adam(model.parameters(), 4e-3 if stage == "float" else 5e-4)
    for _ in range(12):
        for rows in torch.randperm(len(x)).split(32):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
for layer in weighted_layers(model).values():
    layer.quantize_parameters()
torch.save({"arch": "digits", "state_dict": model.state_dict()}, folder / "quantized.pth.tar")
np.save(folder / "inputs.npy", images[:450])
np.save(folder / "labels.npy", labels[:450].astype(np.int8))
np.save(folder / "sample.npy", images[0])
