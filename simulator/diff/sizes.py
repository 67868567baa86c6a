"""Sizes in a form in which 1D and 2D layers can be compared. To the chip, 1D data is an image with one column."""

from bittrue.files.values import Shape


def as_2d(sizes: Shape) -> Shape:
    """A kernel, a stride or a dilation, for rows and columns."""
    return (*sizes, 1, 1)[:2]


def as_image_shape(shape: Shape) -> Shape:
    """A tensor's shape with at least channels, rows and columns."""
    return (*shape, 1, 1)[: max(3, len(shape))]


def effective_steps(steps: Shape, counts: Shape) -> Shape:
    """A stride or a dilation, with 1 for each axis on which it has no effect.

    `counts` are the output's sizes for a stride, and the kernel's for a dilation. One position takes no step.
    """
    return tuple(step if count > 1 else 1 for step, count in zip(as_2d(steps), as_2d(counts)))
