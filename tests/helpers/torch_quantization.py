"""Models in each of the forms that torch's quantization gives them."""

import copy

import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization import quantize_fx

SHAPE = (3, 8, 8)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8))
        self.sum = torch.ao.nn.quantized.FloatFunctional()
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 16), nn.ReLU(), nn.Linear(16, 10))
        for norm in (self.stem[1], self.branch[1]):
            nn.init.uniform_(norm.weight, -2, 2)

    def forward(self, x):
        x = self.stem(self.quant(x))
        return self.dequant(self.head(self.sum.add_relu(self.branch(x), x)))

    def fused(self):
        groups = [["stem.0", "stem.1", "stem.2"], ["branch.0", "branch.1"], ["head.2", "head.3"]]
        return tq.fuse_modules_qat(self, groups)


def fake_quantizers(activation_bits=8, weight_bits=8, per_channel=True, kind=tq.FakeQuantize):
    activation = kind.with_args(observer=tq.MovingAverageMinMaxObserver, quant_min=0, quant_max=2**activation_bits - 1)
    weight = kind.with_args(
        observer=tq.MovingAveragePerChannelMinMaxObserver if per_channel else tq.MovingAverageMinMaxObserver,
        qscheme=torch.per_channel_symmetric if per_channel else torch.per_tensor_symmetric,
        quant_min=-(2 ** (weight_bits - 1)),
        quant_max=2 ** (weight_bits - 1) - 1,
        dtype=torch.qint8,
    )
    return tq.QConfig(activation, weight)


def observed(model, x):
    """It has seen some batches, and is in evaluation mode. Its observers are still on, as users leave them."""
    with torch.no_grad():
        for batch in [x] * 12:
            model(batch)
    return model.eval()


def prepared(model, qconfig, x):
    model.qconfig = qconfig
    return observed(tq.prepare_qat(model.train()), x)


def prepared_with_fx(model, x, backend="qnnpack"):
    return observed(quantize_fx.prepare_qat_fx(model.train(), tq.get_default_qat_qconfig_mapping(backend), (x,)), x)


def outputs_of(model, x):
    """With the scales that it has now."""
    frozen = copy.deepcopy(model)
    frozen.apply(tq.disable_observer)
    with torch.no_grad():
        return frozen(x)
