"""A small detector for the chip. Its two outputs each join two wide heads, whose channel counts are odd."""

import numpy as np
import torch
import yaml

MODEL = """\
import torch
from torch import nn

import ai8x


class Detector(nn.Module):
    def __init__(self, **bits):
        super().__init__()
        self.fine = ai8x.FusedConv2dReLU(3, 8, 3, padding=1, **bits)
        self.coarse = ai8x.FusedMaxPoolConv2dReLU(8, 8, 3, padding=1, **bits)
        self.fine_scores = ai8x.Conv2d(8, 3, 1, wide=True, **bits)
        self.fine_boxes = ai8x.Conv2d(8, 5, 1, wide=True, **bits)
        self.coarse_scores = ai8x.Conv2d(8, 3, 1, wide=True, **bits)
        self.coarse_boxes = ai8x.Conv2d(8, 5, 1, wide=True, **bits)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        scores = self.fine_scores(fine), self.coarse_scores(coarse)
        boxes = self.coarse_boxes(coarse), self.fine_boxes(fine)
        return tuple(torch.cat([y.flatten(2).transpose(1, 2) for y in heads], 1) for heads in (boxes, scores))


def detector(pretrained=False, weight_bits=None, bias_bits=None, quantize_activation=False, **kwargs):
    return Detector(weight_bits=weight_bits, bias_bits=bias_bits, quantize_activation=quantize_activation, bias=True)
"""
_WEIGHTS = {"fine": (8, 3, 3, 3), "coarse": (8, 8, 3, 3)}
_WEIGHTS |= {f"{size}_{head}": (n, 8, 1, 1) for size in ("fine", "coarse") for head, n in (("scores", 3), ("boxes", 5))}
_FIRST_LAYERS = {
    "hwc": {"processors": 0x7},
    "chw": {"processors": 0x111, "data_format": "CHW"},
    "inside an instance": {"processors": 0x38, "in_offset": 0x40},
    "chw by fifo": {"processors": 0x1_0001_0001, "data_format": "CHW"},
}
LOADINGS = list(_FIRST_LAYERS)


def _head(source, in_offset, out_offset, processors):
    placement = {"processors": 0xFF, "output_processors": processors, "in_offset": in_offset, "out_offset": out_offset}
    operation = {"op": "conv2d", "kernel_size": "1x1", "pad": 0, "output_width": 32}
    return {**placement, **operation, "in_sequences": [source], "output": True}


def write(folder, loading="hwc"):
    """`model.py` with its checkpoint, a sample and a description. Returns the arguments that name the model."""
    numbers = np.random.RandomState(0)
    state = {}
    for name, shape in _WEIGHTS.items():
        settings = {"output_shift": -2 if shape[2] == 3 else 0, "weight_bits": 8, "bias_bits": 8}
        settings |= {"quantize_activation": 1, "adjust_output_shift": 0, "final_scale": name == "coarse_boxes"}
        state |= {f"{name}.{key}": torch.tensor([float(value)]) for key, value in settings.items()}
        state[f"{name}.op.weight"] = torch.tensor(numbers.randint(-128, 128, shape)).float()
        state[f"{name}.op.bias"] = torch.tensor(numbers.randint(-20, 20, shape[0]) * 128).float()
    layers = [
        {**_FIRST_LAYERS[loading], "out_offset": 0x1000, "output_processors": 0xFF, "activate": "ReLU"},
        {"processors": 0xFF, "out_offset": 0x2000, "max_pool": 2, "pool_stride": 2, "activate": "ReLU"},
        _head(0, 0x1000, 0x3000, 0x7),
        _head(0, 0x1000, 0x4000, 0x1F0),
        _head(1, 0x2000, 0x5000, 0x700),
        _head(1, 0x2000, 0x6000, 0x1F),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(MODEL)
    (folder / "network.yaml").write_text(yaml.safe_dump({"arch": "detector", "dataset": "none", "layers": layers}))
    torch.save({"arch": "detector", "epoch": 0, "state_dict": state}, folder / "quantized.pth.tar")
    np.save(folder / "sample.npy", numbers.randint(-128, 128, (3, 6, 5)).astype(np.int64))
    return [folder / "model.py", "-c", folder / "quantized.pth.tar", "--sample", folder / "sample.npy"]
