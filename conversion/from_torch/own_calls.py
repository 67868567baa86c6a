"""Operations of ONNX and TFLite files that torch has no call for. A trace shows each as one step, under its name."""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from bittrue.files.values import Shape


@wrap_torch_function(lambda images, *_: (images,))
def interpolate_from_corner(images: Tensor, size: Shape) -> Tensor:
    """Bilinear resizing in which pixel `i` of the result lies at `i * old / new`, as in TensorFlow 1 and Upsample."""
    for axis, new in zip((2, 3), size):
        old = images.shape[axis]
        positions = torch.arange(new, dtype=torch.float64, device=images.device) * old / new
        before = positions.long()
        after = (before + 1).clamp(max=old - 1)
        fractions = (positions - before).to(images.dtype).reshape(-1, *[1] * (3 - axis))
        images = images.index_select(axis, before).lerp(images.index_select(axis, after), fractions)
    return images
