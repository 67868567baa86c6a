"""Seeded descriptions that are placed naively, half of which then get a random edit."""

import random
from collections import namedtuple

import numpy as np
import torch
import yaml

Tensor = namedtuple("Tensor", "index channels rows columns offset mask")


def count_for(channels):
    passes = -(-channels // 64)
    return channels if passes == 1 else -(-channels // (4 * passes)) * 4


class Maker:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.RandomState(seed)
        self.newer, self.is_1d = self.chance(0.45), self.chance(0.25)
        self.layers, self.state, self.top = [], {}, 0

    def chance(self, share):
        return self.random.random() < share

    def pick(self, *choices):
        return self.random.choice(choices)

    def mask(self, channels):
        count = count_for(channels)
        first = self.pick(0, 4 * self.random.randint(0, (64 - count) // 4))
        return 2**count - 1 << (self.random.randint(0, 64 - count) if self.chance(0.04) else first)

    def room(self, words):
        offset, self.top = self.top + 128, self.top + 128 + 4 * words + 128
        return offset

    def channels(self):
        return self.pick(1, 3, 4, 6, 8, 8, 12, 16, 20, 32, 64, 72, 100, 128, 136)

    def weights(self, shape, outputs, keys):
        name, bits = f"l{len(self.layers)}", self.pick(8, 8, 8, 4, 2, 1)
        weight = self.numbers.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape)
        if self.chance(0.04):
            weight = self.numbers.choice([-1, 1], shape) * self.pick(0, 1, 1) * (bits > 1)
        self.state[f"{name}.op.weight"] = torch.tensor(weight).float()
        if self.chance(0.6):
            self.state[f"{name}.op.bias"] = torch.tensor(
                self.numbers.randint(-30, 30, outputs) * 2 ** (bits - 1)
            ).float()
        self.state[f"{name}.weight_bits"] = torch.tensor([float(bits)])
        self.state[f"{name}.output_shift"] = torch.tensor([float(self.pick(-3, -2, -1))])
        if self.chance(0.2):
            keys["quantization"] = bits

    def add(self, sources, keys, shape, offset=None, mask=None, gap=0, reading=None):
        first, (channels, rows, columns) = sources[0], shape
        wide = 4 if keys.get("output_width") == 32 else 1
        offset = self.room(rows * columns * -(-channels // 64) * wide * 2) if offset is None else offset
        mask = mask or self.mask(channels)
        layer = {"processors": reading or first.mask, "output_processors": mask}
        layer |= {"in_offset": first.offset, "out_offset": offset, **keys, **({"write_gap": gap} if gap else {})}
        if [x.index for x in sources] != [len(self.layers) - 1]:
            layer["in_sequences"] = [x.index for x in sources]
        self.layers.append(layer)
        return Tensor(len(self.layers) - 1, *shape, offset, mask)

    def pooling(self, x, keys, share=0.3):
        if min(x.rows, 9 if self.is_1d else x.columns) < 3 or not self.chance(share):
            return x.rows, x.columns
        window, stride = self.pick((2, 2), (2, 2), (3, 2), (2, 1), (3, 3), (1, 2))
        keys |= {self.pick("max_pool", "avg_pool"): window, "pool_stride": stride}
        return (x.rows - window) // stride + 1, 1 if self.is_1d else (x.columns - window) // stride + 1

    def conv(self, sources, channels=None, same=False, keys=(), inputs=None, **where):
        x, keys, channels = sources[0], dict(keys), channels or self.channels()
        inputs = inputs or x.channels
        rows, columns = (x.rows, x.columns) if same else self.pooling(x, keys)
        if "eltwise" in keys and "pool_stride" in keys and self.chance(0.4):
            keys["pool_first"] = False
        groups = inputs if self.newer and inputs > 1 and (channels == inputs or not same) and self.chance(0.2) else 1
        channels = inputs if groups > 1 else channels
        keys |= {"activate": self.pick("ReLU", "None", "None", "Abs"), **({"groups": groups} if groups > 1 else {})}
        if self.is_1d:
            taps, gap = (
                self.pick((1, 1), (3, 1), (5, 1)) if same else (self.random.randint(1, 4), self.pick(1, 1, 2, 5))
            )
            pad = taps // 2 if same else self.pick(0, 0, min(1, taps - 1))
            taps, gap, pad = (taps, gap if taps > 1 else 1, pad) if rows + 2 * pad > (taps - 1) * gap else (1, 1, 0)
            keys |= {"operation": "conv1d", "kernel_size": taps, "pad": pad, "dilation": gap}
            rows, shape = rows + 2 * pad - (taps - 1) * gap, (channels, inputs // groups, taps)
        elif not same and groups == 1 and max(rows, columns) < 5 and self.chance(0.2):
            pad = self.pick(0, 1, 1)
            keys |= {"operation": "convtranspose2d", "kernel_size": "3x3", "pad": pad}
            rows, columns, shape = 2 * (rows - pad) + 2, 2 * (columns - pad) + 2, (inputs, channels, 3, 3)
        else:
            side = 1 if inputs * channels > 5000 and self.chance(0.8) else self.pick(1, 3, 3)
            pad = side // 2 if same or side == 1 or min(rows, columns) < 3 else self.pick(0, 1, 1, 2)
            keys |= {"operation": "conv2d", "kernel_size": f"{side}x{side}", "pad": pad}
            rows, columns = rows + 2 * pad - side + 1, columns + 2 * pad - side + 1
            shape = (channels, inputs // groups, side, side)
        self.weights(shape, channels, keys)
        return self.add(sources, keys, (channels, rows, columns), **where)

    def passthrough(self, sources, keys=(), share=0.7, **where):
        x, keys = sources[0], {"operation": "none", **dict(keys)}
        return self.add(sources, keys, (x.channels, *self.pooling(x, keys, share)), mask=x.mask, **where)

    def residual(self, x):
        count = self.pick(2, 2, 3)
        offset, place = self.room(x.rows * x.columns * -(-x.channels // 64) * count), {"gap": count - 1}
        parts = [self.passthrough([x], share=0, offset=offset, **place)]
        parts += [
            self.conv([x], x.channels, True, offset=offset + 4 * k, mask=x.mask, **place) for k in range(1, count)
        ]
        keys = {"eltwise": self.pick("add", "add", "sub", "xor", "or"), "operands": count}
        return self.conv(parts, keys=keys) if self.chance(0.4) else self.passthrough(parts, keys, 0.3)

    def concatenation(self, x):
        channels = self.pick(4, 6, 8, 16, 32, 40, 56, 64)
        offset, mask = self.room(2 * x.rows * x.columns), 2**channels - 1
        if channels > 32:
            parts = [self.conv([x], channels, True, offset=offset + 4 * k, mask=mask, gap=1) for k in range(2)]
        else:
            parts = [
                self.conv([x], channels, True, offset=offset, mask=mask << k * -(-channels // 4) * 4) for k in range(2)
            ]
        return self.conv(parts, inputs=2 * channels, reading=parts[0].mask | parts[1].mask)

    def head(self, x):
        outputs, features = self.pick(2, 5, 10, 70), x.channels * x.rows * x.columns
        keys = {"operation": "mlp", "flatten": features > x.channels, "output_width": self.pick(8, 32, 32)}
        self.weights((outputs, features), outputs, keys)
        return self.add([x], keys, (outputs, 1, 1))

    def network(self):
        streams = not self.is_1d and self.chance(0.2)
        channels = self.pick(1, 3, 4, 8) if streams or self.chance(0.7) else self.channels()
        rows, columns = (self.random.randint(6, 30), 1) if self.is_1d else (self.random.randint(3, 9) for _ in range(2))
        chw = channels <= 4 and self.chance(0.3)
        step = (16 if streams else 4) if chw else None
        mask = sum(1 << step * i for i in range(channels)) if chw else self.mask(channels)
        mask = (0xF000F if channels == 8 else 2**channels - 1) if streams and not chw else mask
        x = Tensor(-1, channels, rows, columns, self.room(rows * columns * 8), mask)
        self.sample = self.numbers.randint(-128, 128, (channels, rows, columns)[: 3 - self.is_1d])
        x = self.conv([x], keys={"data_format": "CHW" if chw else "HWC", "streaming": streams})
        for _ in range(self.pick(0, 1, 2) * streams):
            self.room(200)
            x = self.conv([x], self.pick(4, 8, 16), keys={"streaming": True})
        for _ in range(self.random.randint(0, 3)):
            kind = self.pick(self.conv, self.conv, self.passthrough, self.residual, self.concatenation)
            x = kind(x if kind in (self.residual, self.concatenation) else [x])
            if self.chance(0.1):
                self.layers[-1]["output"] = True
        if x.channels * x.rows * x.columns < 2000 and self.chance(0.5):
            self.head(x)
        elif self.chance(0.4):
            self.conv([x], self.pick(2, 4, 8), keys={"output_width": 32})
            self.layers[-1]["activate"] = "None"
        if any(layer.get("output") for layer in self.layers) and self.chance(0.7):
            self.layers[-1]["output"] = True

    def edit(self):
        layer, other = self.pick(*self.layers), self.pick(*self.layers)
        offset = self.pick(0, other["in_offset"], other["out_offset"], 0x7F00, 0x13F00) + self.pick(
            0, 0, 4, -4, 2, -64, 64
        )
        key, value = self.pick(
            *[("in_offset", max(offset, 0)), ("out_offset", max(offset, 0))] * 2,
            *[(key, layer[key] << self.pick(1, 4, 16) & 2**64 - 1 or 1) for key in ("processors", "output_processors")],
            (self.pick("processors", "output_processors"), other["processors"]),
            (self.pick("write_gap", "read_gap"), self.pick(0, 1, 2, 16)),
            (self.pick("streaming", "pool_first", "output", "flatten"), self.pick(True, False, "false")),
            ("bias_group", self.pick(0, 3, [1, 2])),
            ("output_shift", self.pick(-16, 0, 1, 9)),
            ("in_sequences", self.pick(-1, 0, [0, 0])),
            (self.pick("in_channels", "pad", "kernel_size", "in_dim"), self.pick(1, 3, 8)),
            *[(self.pick(*layer), None)] * 3,
        )
        layer.pop(key) if value is None else layer.update({key: value})


def write(seed, folder):
    """Returns the device and the generator's options that change numbers."""
    maker = Maker(seed)
    maker.network()
    if seed % 2:
        maker.edit()
    folder.mkdir(parents=True, exist_ok=True)
    content = {"arch": "random", "dataset": "random", "layers": maker.layers}
    (folder / "network.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    torch.save({"arch": "random", "epoch": 0, "state_dict": maker.state}, folder / "quantized.pth.tar")
    np.save(folder / "sample.npy", maker.sample.astype(np.int64))
    no_bias = (0, len(maker.layers) - 1) if maker.chance(0.1) else ()
    return "MAX78002" if maker.newer else "MAX78000", no_bias, maker.chance(0.2)
