"""What a forward pass did: its calls of chip layers and of torch functions, and the tensors between them."""

import functools
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from bittrue.files import place
from bittrue.graph.graph import upstream
from bittrue.layers.base import ChipLayer, chip_layers, label

_SEQUENCES = (tuple, list)  # `tuple | list` would be built anew for each leaf of each traced call
Compute = Callable[..., Tensor]
# Receives the name of the call, the layer, the layer's own computation, and the operands.
Interceptor = Callable[[str, ChipLayer, Compute, tuple[Tensor, ...]], Tensor]


@contextmanager
def intercepted(model: nn.Module, interceptor: Interceptor) -> Iterator[None]:
    """Route one forward pass's chip layers through `interceptor`. A layer's second call is named `name#2`."""
    calls: Counter[str] = Counter()

    def route(name: str, layer: ChipLayer, *operands: Tensor) -> Tensor:
        calls[name] += 1
        call = name if calls[name] == 1 else f"{name}#{calls[name]}"
        with place(call):
            return interceptor(call, layer, functools.partial(type(layer).compute, layer), operands)

    layers = chip_layers(model)
    try:
        for name, layer in layers.items():
            vars(layer)["compute"] = functools.partial(route, label(name), layer)
        yield
    finally:
        for layer in layers.values():
            vars(layer).pop("compute", None)


def leaves(tree: Any) -> Iterator[Any]:
    """What is inside nested tuples, lists, dicts and slices, in order."""
    if isinstance(tree, _SEQUENCES):
        for branch in tree:
            yield from leaves(branch)
    elif isinstance(tree, slice):
        yield from (tree.start, tree.stop, tree.step)
    elif isinstance(tree, Mapping):
        for branch in tree.values():
            yield from leaves(branch)
    else:
        yield tree


def paths(tree: Any, prefix: str = "") -> Iterator[str]:
    """Where each tensor lies in nested containers, in the order of `tensors_in`: `['boxes'][0]`, or `.scores`."""
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from paths(branch, f"{prefix}[{key!r}]")
    elif isinstance(tree, tuple | list):
        fields = getattr(tree, "_fields", None)
        for index, branch in enumerate(tree):
            yield from paths(branch, f"{prefix}.{fields[index]}" if fields else f"{prefix}[{index}]")
    elif isinstance(tree, Tensor):
        yield prefix


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, tuple | list):
        return (tuple if isinstance(tree, tuple) else list)(map_leaves(function, branch) for branch in tree)
    if isinstance(tree, slice):
        return slice(*map(function, leaves(tree)))
    return function(tree)


@dataclass(eq=False)
class Ref:
    """A tensor that depends on the model's inputs."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    step: "Step | None" = field(repr=False)  # None for an input


@dataclass(eq=False)
class Step:
    """A call of a chip layer or of a torch function, with a `Ref` in place of each traced tensor."""

    name: str  # of the layer's call, or of the function
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    path: str  # of the innermost module that was running
    module: nn.Module
    outputs: list[Ref] = field(default_factory=list)

    @functools.cached_property
    def inputs(self) -> list[Ref]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Ref)]

    @property
    def layer(self) -> ChipLayer | None:
        return self.target if isinstance(self.target, ChipLayer) else None

    @property
    def in_plain_layer(self) -> bool:
        """Whether it is the work of one of torch's own layers."""
        containers = (nn.Module, object, nn.Sequential, nn.ModuleList, nn.ModuleDict)
        kinds = (kind for kind in type(self.module).__mro__ if kind not in containers)
        return self.layer is None and any(kind.__module__.startswith("torch.") for kind in kinds)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def __str__(self) -> str:
        if self.layer is not None:
            return self.name
        if self.in_plain_layer:
            return f"{label(self.path)} (nn.{type(self.module).__name__})"
        what = self.name if self.target is None and " " in self.name else f"'{self.name}'"
        return f"{what} in {self.path or type(self.module).__name__}.forward"


@dataclass(frozen=True)
class Escape:
    """Something that may make `forward` take another path for another batch."""

    step: Step
    cause: str  # follows the step's name in a sentence

    def __str__(self) -> str:
        return f"{self.step} {self.cause}"


@dataclass
class Trace:
    inputs: list[Ref]
    steps: list[Step] = field(default_factory=list)
    outputs: list[Ref | None] = field(default_factory=list)  # None for one that does not depend on the inputs
    output_names: list[str] = field(default_factory=list)  # as `paths` gives them
    escapes: list[Escape] = field(default_factory=list)
    strays: list[str] = field(default_factory=list)  # calls of chip layers that are no submodules of the model

    @property
    def layer_steps(self) -> list[Step]:
        return [step for step in self.steps if step.layer is not None]

    @property
    def squeezes_batch_axis(self) -> bool:
        """Whether a batch of one would lose that axis. The engines and the exporters see to that."""
        squeezes = (step for step in self.steps if step.name.startswith("squeeze"))
        return any({None, 0, -len(x.inputs[0].shape)} & {*leaves(x.argument(1, "dim"))} for x in squeezes)

    def upstream(
        self, refs: Sequence[Ref | None], through_layers: bool = True, stop: Container[Ref] = ()
    ) -> list[Step]:
        """The steps that these tensors depend on, in order, leaving out what only those in `stop` do."""

        def reads(step: Step) -> list[Step | None]:
            return [ref.step for ref in step.inputs if ref not in stop] if through_layers or not step.layer else []

        return upstream(self.steps, (ref.step for ref in refs if ref is not None), lambda step: step, reads)

    @property
    def feeding_layers(self) -> list[Step]:
        """The steps in mid-network: those whose result reaches a chip layer."""
        return self.upstream([ref for step in self.layer_steps for ref in step.inputs])
