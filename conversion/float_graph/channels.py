"""Looking at a tensor channel by channel."""

from torch import Tensor


def channel_rows(values: Tensor, axis: int) -> Tensor:
    """A matrix with one row for each channel, which holds all of that channel's values."""
    if values.ndim == 0:
        return values.reshape(1, 1)
    return values.movedim(axis, 0).reshape(values.shape[axis], -1)


def per_channel(values: Tensor, axis: int) -> Tensor | None:
    """The one value that each channel has throughout, or None if some channel has several."""
    rows = channel_rows(values, axis)
    is_uniform = bool((rows == rows[:, :1]).all())
    return rows[:, 0] if is_uniform else None
