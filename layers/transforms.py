"""Input transforms. Their names are the ai8x interface's."""

from typing import Any

import torch
from torch import Tensor

from bittrue.files import InputError


class normalize:
    """Maps 0..1 to -128..127 if `args.act_mode_8bit`, and otherwise to the same values divided by 128."""

    def __init__(self, args: Any) -> None:
        self.args = args

    def __call__(self, img: Tensor) -> Tensor:
        integers = torch.clamp(torch.round((img - 0.5) * 256), -128, 127)
        return integers if self.args.act_mode_8bit else integers / 128


class fold:
    """Trades resolution for channels: (C, H, W) to (r * r * C, H / r, W / r), by interlacing."""

    def __init__(self, fold_ratio: int) -> None:
        self.fold_ratio = fold_ratio

    def __call__(self, img: Tensor) -> Tensor:
        ratio = self.fold_ratio
        channels, height, width = img.shape
        if height % ratio or width % ratio:
            raise InputError(f"fold: {height}x{width} is no multiple of fold_ratio={ratio}. Crop or pad the image.")
        cells = img.reshape(channels, height // ratio, ratio, width // ratio, ratio)
        return cells.permute(2, 4, 0, 1, 3).flatten(0, 2)


def unfold_batch(img_batch: Tensor, fold_ratio: int) -> Tensor:
    """Undoes `fold`, for a batch."""
    ratio = fold_ratio
    _, folded, height, width = img_batch.shape
    channels = folded // ratio**2
    cells = img_batch[:, : channels * ratio**2].reshape(-1, ratio, ratio, channels, height, width)
    return cells.permute(0, 3, 4, 1, 5, 2).reshape(-1, channels, height * ratio, width * ratio)


class bayer_filter:
    """Keeps one colour of each pixel of an RGB image, as a sensor with a GBRG mosaic does."""

    def __call__(self, img: Tensor) -> Tensor:
        rows, columns = (torch.arange(size, device=img.device) % 2 for size in img.shape[1:])
        colour = 1 + columns - rows[:, None]
        return img.gather(0, colour[None]).float()
