"""What keeps a well-formed description from being built. `diff` lists these, and loading stops at the first."""

from dataclasses import dataclass

from bittrue.files import BittrueError
from bittrue.files.values import Shape
from bittrue.targets.max7800x.description import BUFFER, Layer


@dataclass(frozen=True)
class Misfit:
    layer: Layer
    line: int
    cause: str
    remedy: str


class MisfitError(BittrueError):
    """A misfit that leaves nothing to go on with."""

    def __init__(self, layer: Layer, key: str, cause: str, remedy: str) -> None:
        super().__init__(f"{cause} {remedy}")
        self.misfit = Misfit(layer, layer.line_of(key), cause, remedy)


def written(sizes: Shape) -> str:
    """Sizes as a description has them."""
    return str(sizes[0]) if len(set(sizes)) == 1 else str(list(sizes))


def per_axis(layer: Layer, key: str, axes: int, default: int = 1) -> Shape:
    sizes = getattr(layer, key) or (default,)
    if axes == 1 and sizes[-1] not in (sizes[0], 0, 1):
        raise MisfitError(layer, key, f"{key} is {list(sizes)}, and the data has one axis.", "Give one number.")
    return (*sizes, *sizes)[:axes]


_NOT_WITHOUT_WEIGHTS = {"activate": None, "output_width": 8}
_ONLY_IN_CONVOLUTIONS = {"kernel_size": 1, "pad": 0, "stride": 1, "dilation": 1, "output_pad": 0}
_FIXED_SIZES = dict.fromkeys(("none", "linear"), _ONLY_IN_CONVOLUTIONS) | {
    **{kind: {"output_pad": 0} for kind in ("conv1d", "conv2d")},
    "convtranspose2d": {"stride": 2, "output_pad": 1, "dilation": 1},
}


def contradictions(layer: Layer) -> list[Misfit]:
    """The keys that ask for what the layer's operation cannot do."""
    found = []

    def add(key: str, cause: str, remedy: str = "Remove it.") -> None:
        found.append(Misfit(layer, layer.line_of(key), cause, remedy))

    kind = f"a {layer.operation} layer" if layer.has_weights else "a layer without weights"
    for key, size in _FIXED_SIZES[layer.operation].items():
        if set(getattr(layer, key) or ()) - {size}:
            add(key, f"{key} is {written(getattr(layer, key))}, and in {kind} it is always {size}.")
    for key, default in _NOT_WITHOUT_WEIGHTS.items():
        if not layer.has_weights and getattr(layer, key) != default:
            add(key, f"{key} is {getattr(layer, key)}, which only a layer with weights can have.")
    if layer.groups != 1 and layer.operation in ("none", "linear"):
        add("groups", f"{kind} has no groups.")
    if layer.output_shift and not layer.has_weights:
        add("output_shift", f"{kind} is not shifted.")
    if layer.flatten and not layer.has_weights:
        add("flatten", "flatten is for a linear layer.", "Move it to that layer.")
    if layer.has_weights and layer.activate and layer.output_width == 32:
        add(
            "activate", f"it has {layer.activate} and output_width 32, and a wide layer has no activation.", "Drop one."
        )
    if layer.buffer_shift and (layer.has_weights or layer.buffer_insert or layer.in_sequences != (BUFFER,)):
        add("buffer_shift", "buffer_shift is for a passthrough layer that reads the buffer alone.", "Give it one.")
    if "operands" in layer.lines and not layer.eltwise:
        add("operands", "operands is for an element-wise operation.", "Add eltwise, or remove it.")
    if set(layer.pool_dilation) != {1} and not (layer.max_pool or layer.avg_pool):
        add("pool_dilation", "pool_dilation is for pooling.", "Add max_pool or avg_pool, or remove it.")
    return found
