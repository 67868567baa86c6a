"""Watching a model run: which layers and torch functions it calls, and on which tensors.

Running the model, rather than reading its code, takes any Python in `forward` in its stride.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from bittrue.graph.errors import BittrueError, InputError, brief, place
from bittrue.layers.base import ChipLayer, chip_layers, label

Compute = Callable[..., Tensor]
# Receives the name of the call, the layer, the layer's own computation, and the operands.
Interceptor = Callable[[str, ChipLayer, Compute, tuple[Tensor, ...]], Tensor]

# These hand a tensor's values to Python, where nothing can follow them.
_ESCAPES = frozenset(
    ["item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__int__", "__float__", "__index__"]
)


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
    """What is inside nested tuples, lists and dicts, in order."""
    if isinstance(tree, Mapping | tuple | list):
        for branch in tree.values() if isinstance(tree, Mapping) else tree:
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
    if type(tree) in (tuple, list):
        return type(tree)(map_leaves(function, branch) for branch in tree)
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

    @property
    def inputs(self) -> list[Ref]:
        return [leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Ref)]

    @property
    def layer(self) -> ChipLayer | None:
        return self.target if isinstance(self.target, ChipLayer) else None

    @property
    def in_plain_layer(self) -> bool:
        """Whether it is the work of one of torch's own layers."""
        return self.layer is None and any(
            kind.__module__.startswith("torch.")
            and kind not in (nn.Module, object, nn.Sequential, nn.ModuleList, nn.ModuleDict)
            for kind in type(self.module).__mro__
        )

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def __str__(self) -> str:
        if self.layer is not None:
            return self.name
        if self.in_plain_layer:
            return f"{label(self.path)} (nn.{type(self.module).__name__})"
        return f"'{self.name}' in {self.path or type(self.module).__name__}.forward"


@dataclass
class Trace:
    inputs: list[Ref]
    steps: list[Step] = field(default_factory=list)
    outputs: list[Ref | None] = field(default_factory=list)  # None for one that does not depend on the inputs
    output_names: list[str] = field(default_factory=list)  # as `paths` gives them
    escapes: list[Step] = field(default_factory=list)  # calls that read values into Python
    strays: list[str] = field(default_factory=list)  # calls of chip layers that are no submodules of the model

    @property
    def layer_steps(self) -> list[Step]:
        return [step for step in self.steps if step.layer is not None]

    def upstream(
        self, refs: Sequence[Ref | None], through_layers: bool = True, stop: Container[Ref] = ()
    ) -> list[Step]:
        """The steps that these tensors depend on, in order, leaving out what only those in `stop` do."""
        needed = {ref.step for ref in refs if ref is not None}
        for step in reversed(self.steps):
            if step in needed and (through_layers or step.layer is None):
                needed.update(ref.step for ref in step.inputs if ref not in stop)
        return [step for step in self.steps if step in needed]

    @property
    def feeding_layers(self) -> list[Step]:
        """The steps in mid-network: those whose result reaches a chip layer."""
        return self.upstream([ref for step in self.layer_steps for ref in step.inputs])


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, object, Ref]] = {}  # holds each tensor, so that its id is not reused
        self._running: list[tuple[str, nn.Module]] = [("", model)]
        self._writes: Counter[int] = Counter()  # by storage, since `.data` counts its versions apart
        self._paused = False
        self._layers, self._thread = set(chip_layers(model).values()), threading.get_ident()
        self.trace = Trace([self._bind(x, None) for x in inputs])

    def _stamp(self, tensor: Tensor) -> object:
        storage = tensor.untyped_storage().data_ptr()
        return tensor._version, storage, self._writes[storage]

    def _bind(self, tensor: Tensor, step: Step | None) -> Ref:
        ref = Ref(tuple(tensor.shape), tensor.dtype, step)
        self._known[id(tensor)] = (tensor, self._stamp(tensor), ref)
        return ref

    def refer(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or id(leaf) not in self._known:
            return leaf
        _, stamp, ref = self._known[id(leaf)]
        if self._stamp(leaf) == stamp:
            return ref
        writers = [step.outputs for step in self.trace.steps if step.name.endswith("_")]
        self._record(self._step("a write through a view", None, (ref, writers), {}), [leaf])
        return self._known[id(leaf)][2]

    def _step(self, name: str, target: Any, args: Any, kwargs: Any) -> Step:
        return Step(name, target, map_leaves(self.refer, args), map_leaves(self.refer, kwargs), *self._running[-1])

    def _record(self, step: Step, results: list[Tensor]) -> None:
        step.outputs = [self._bind(result, step) for result in results]
        self.trace.steps.append(step)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused:
            return func(*args, **kwargs)
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        step = self._step(name, func, args, kwargs)
        if step.inputs and name == "__setitem__" and isinstance(step.args[0], Tensor):
            step.args = (step.args[0].clone(), *step.args[1:])  # as it was before this write
        versions = [(x, x._version) for x in args[:1] if isinstance(x, Tensor) and id(x) in self._known]
        result = func(*args, **kwargs)
        self._writes.update(x.untyped_storage().data_ptr() for x, version in versions if x._version != version)
        if step.inputs:
            if name in _ESCAPES:
                self.trace.escapes.append(step)
            elif results := tensors_in(args[0] if name == "__setitem__" else result):
                self._record(step, results)
        return result

    def layer_call(self, stand_in: Interceptor, *call: Any) -> Tensor:
        name, layer, _, operands = call
        self._paused = True
        try:
            step = self._step(name, layer, operands, {})
            result = stand_in(*call)
            self._record(step, [result])
            return result
        finally:
            self._paused = False

    def note_stray(self, module: nn.Module, *_: object) -> None:
        """Meets every module that is called in the process."""
        if threading.get_ident() == self._thread and isinstance(module, ChipLayer) and module not in self._layers:
            self.trace.strays.append(f"ai8x.{type(module).__name__} in {self.position}")

    def enter(self, path: str, module: nn.Module, *_: object) -> None:
        self._running.append((path, module))

    def leave(self, *_: object) -> None:
        self._running.pop()

    @property
    def position(self) -> str:
        path, module = self._running[-1]
        return path or f"{type(module).__name__}.forward"


def _run_layer(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
    return compute(*operands)


def trace(model: nn.Module, inputs: Sequence[Tensor], stand_in: Interceptor = _run_layer) -> Trace:
    """Run the model once. `stand_in` supplies each chip layer's result, of which only the shape matters."""
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        inputs = [x.clone() for x in inputs]
        recorder = _Recorder(model, inputs)
        for path, module in model.named_modules():
            if path:
                stack.enter_context(module.register_forward_pre_hook(functools.partial(recorder.enter, path)))
                stack.enter_context(module.register_forward_hook(recorder.leave))
        stack.enter_context(register_module_forward_pre_hook(recorder.note_stray))
        stack.enter_context(intercepted(model, functools.partial(recorder.layer_call, stand_in)))
        try:
            with recorder:
                returned = model(*inputs)
        except BittrueError:
            raise
        except Exception as error:
            shapes = " and ".join(str(tuple(x.shape)) for x in inputs)
            raise InputError(
                f"{recorder.position} fails on a batch of shape {shapes}: {brief(error)}\n"
                "Check the example's shape, and that the model takes any batch size."
            ) from error
        refs = [recorder.refer(result) for result in tensors_in(returned)]
    if not refs:
        raise InputError(
            f"{type(model).__name__}.forward returns no tensor. Return a tensor, or a tuple or list of them."
        )
    recorder.trace.outputs = [ref if isinstance(ref, Ref) else None for ref in refs]
    recorder.trace.output_names = list(paths(returned))
    return recorder.trace
