"""Watching a model run. Running it, rather than reading its code, copes with any Python in `forward`.

A trace stands for other inputs only if Python learns nothing about these. So a call may give tensors, or answer one of
a few questions about shape and type, and every other is an escape.
"""

import functools
import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bittrue.files import BittrueError, InputError, brief
from bittrue.layers.base import ChipLayer, chip_layers
from bittrue.layers.capture import batch_size, movement
from bittrue.layers.capture.tracing import (
    Compute,
    Escape,
    Interceptor,
    Ref,
    Step,
    Trace,
    intercepted,
    leaves,
    map_leaves,
    paths,
    tensors_in,
)
from bittrue.precision.torch_versions import hides_lone_indices

_SIZES = frozenset(["shape", "size", "numel", "nelement", "nbytes", "stride", "__len__"])
_HARMLESS = {
    *("dim", "ndim", "ndimension", "dtype", "type", "result_type", "element_size", "itemsize", "layout", "names"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_quantized", "is_sparse", "is_nested", "is_mkldnn"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_mps", "is_meta", "is_xpu"),
    *("requires_grad", "grad", "grad_fn", "is_leaf", "retain_grad", "register_hook"),
}
_READS_VALUES = "reads a tensor's values into Python"


@dataclass
class Observations:
    """What one pass tells a second one, at another batch size."""

    batch: int
    sizes: list[Any] = field(default_factory=list)  # the answer to each question about a size, in order
    namespaces: list[batch_size.Namespace] = field(default_factory=list)  # of the code that called `len`
    storages: list[StorageWeakRef] = field(default_factory=list)  # that were filled from the inputs


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def _caller() -> FrameType:
    """The innermost frame that is neither torch's nor this module's."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_globals is globals() or frame.f_globals.get("__name__", "").startswith("torch.")):
        frame = frame.f_back
    return frame


def _as_python_index(kernel: Any, args: Any) -> tuple[Any, ...] | None:
    """For the kernel of `x[tensor]`, `x[number]` or `x[None]`, the same index as a tuple. None for any other."""
    if kernel is torch.ops.aten.index.Tensor:
        return tuple(slice(None) if part is None else part for part in args[1])
    if kernel is torch.ops.aten.select.int and args[1] == 0:
        return (args[2],)
    if kernel is torch.ops.aten.unsqueeze.default and args[1] == 0:
        return (None,)
    return None


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, inputs: Sequence[Tensor], earlier: Observations | None) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, object, Ref]] = {}  # holds each tensor, so that its id is not reused
        self._sharing: dict[int, list[Ref]] = defaultdict(list)  # by storage
        self._writes: Counter[int] = Counter()  # by storage. A tensor's version misses those through `.data`
        self._sized: dict[int, Tensor] = {}  # constants that were made from the batch size
        self._of_fixed_shape: set[Step] = set()
        self._running: list[tuple[str, nn.Module]] = [("", model)]
        self._paused = False
        self._drew = False
        self._call: Step | None = None
        self._layers = set(chip_layers(model).values())
        self._thread = threading.get_ident()
        self._earlier = earlier
        self.seen = Observations(len(inputs[0]))
        self._state = {storage.cdata for storage in earlier.storages} if earlier else set()
        self._watch = batch_size.Watch(self.seen.batch, self._decides_by_batch_size)
        self.trace = Trace([self._bind(x, None) for x in inputs])

    def _stamp(self, tensor: Tensor) -> object:
        return _storage(tensor), self._writes[_storage(tensor)]

    def _bind(self, tensor: Tensor, step: Step | None) -> Ref:
        ref = Ref(tuple(tensor.shape), tensor.dtype, step)
        self._known[id(tensor)] = (tensor, self._stamp(tensor), ref)
        storage = _storage(tensor)
        constants = tensors_in(step.args) if step else ()
        is_new = storage not in self._sharing and storage not in map(_storage, constants)
        if (is_new or self._writes[storage]) and tensor.layout is torch.strided:
            self.seen.storages.append(StorageWeakRef(tensor.untyped_storage()))
        self._sharing[storage].append(ref)
        return ref

    def refer(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return batch_size.plain(leaf)
        if _storage(leaf) in self._state:
            self._escape(self._step("a tensor"), "is kept from an earlier call")
        _, stamp, ref = self._known.get(id(leaf), (None, None, None))
        if ref is None and _storage(leaf) not in self._sharing:
            return leaf
        if self._stamp(leaf) != stamp:
            sharing = list(self._sharing.get(_storage(leaf), ()))
            self._record(self._step("a write through a view", None, (ref or sharing[0], sharing)), [leaf])
        return self._known[id(leaf)][2]

    def _step(self, name: str, target: Any = None, args: Any = (), kwargs: Any = None) -> Step:
        operands = map_leaves(self.refer, args), map_leaves(self.refer, kwargs or {})
        return Step(name, target, *operands, *self._running[-1])

    def _record(self, step: Step, results: list[Tensor]) -> None:
        step.outputs = [self._bind(result, step) for result in results]
        self.trace.steps.append(step)

    def _escape(self, step: Step, cause: str) -> None:
        self.trace.escapes.append(Escape(step, cause))

    def _decides_by_batch_size(self) -> None:
        self._escape(self._step("a comparison or calculation"), "depends on the batch size")

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        before = self._paused
        self._paused = True
        try:
            yield
        finally:
            self._paused = before

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return func(*args, **kwargs or {})
        name = func.__self__.__name__ if func.__name__ in ("__get__", "__set__") else func.__name__
        sized = any(isinstance(x, batch_size.Growing) or id(x) in self._sized for x in leaves((args, kwargs)))
        args, kwargs = map_leaves(batch_size.plain, (args, kwargs or {})) if sized else (args, kwargs or {})
        step = self._step(name, func, args, kwargs)
        if step.inputs and name == "__setitem__" and isinstance(step.args[0], Tensor):
            step.args = (step.args[0].clone(), *step.args[1:])  # as it was before this write
        result, written = self._run(step, args, kwargs)
        results = tensors_in(result) or written[: 1 if name == "__setitem__" else None]
        if name in _SIZES:
            return self._size(step, result)
        if self._drew and not step.inputs:
            self._record(self._step(name, None, (self.trace.inputs,)), results)  # so that it is no constant
        elif name not in _HARMLESS and not all(x is None or isinstance(x, Tensor) for x in leaves(result)):
            if step.inputs or sized:
                self._escape(step, _READS_VALUES if step.inputs else "depends on the batch size")
        elif step.inputs and results:
            if type(result) in (tuple, list):  # whose length Python can see
                self._require_fixed_shape(step)
            self._record(step, results)
        elif step.inputs and name not in _HARMLESS:
            self._escape(step, _READS_VALUES)
        elif sized:
            self._sized |= {id(x): x for x in results}
        return result

    def _run(self, step: Step, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
        """The call's result, and the operands that it wrote to."""
        writes = [(x, self._writes[_storage(x)]) for x in tensors_in((args, kwargs))]
        self._call = step
        self._drew = False
        try:
            result = step.target(*args, **kwargs)
        except Exception:
            if step.inputs:  # `forward` may catch this
                self._escape(step, "fails for some inputs")
            raise
        finally:
            self._call = None
        return result, [x for x, count in writes if self._writes[_storage(x)] != count]

    def _require_fixed_shape(self, step: Step, of_results: bool = True) -> None:
        with self._unwatched():
            steps = [*self.trace.upstream(step.inputs), *([step] if of_results else [])]
            culprit = next(
                (x for x in steps if x not in self._of_fixed_shape and not movement.has_fixed_shape(x)), None
            )
        if culprit is None:
            self._of_fixed_shape.update(steps)
        else:
            self._escape(culprit, "gives a shape that may depend on a tensor's values, and Python reads that shape")

    def _size(self, step: Step, answer: Any) -> Any:
        """Where it differs from the earlier pass's, it is followed from here on."""
        self._require_fixed_shape(step, of_results=False)
        position = len(self.seen.sizes)
        caller = _caller()
        self.seen.sizes.append(answer)
        if step.name == "__len__":
            self.seen.namespaces.append(caller.f_globals)
        before = self._earlier.sizes[position] if self._earlier and position < len(self._earlier.sizes) else answer
        if self._earlier is None or before == answer or len([*leaves(before)]) != len([*leaves(answer)]):
            return answer
        if step.name == "__len__" and caller.f_code is not batch_size.length.__code__ and batch_size.can_decide(caller):
            self._decides_by_batch_size()
        more = self.seen.batch - self._earlier.batch
        sizes = [batch_size.Growing(x, (x - y) // more, self._watch) for x, y in zip(leaves(answer), leaves(before))]
        return type(answer)(sizes) if isinstance(answer, tuple) else sizes[0]

    def run_kernel(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Meets what a call does underneath, and the work of TorchScript and of extensions, which is no call here."""
        if self._paused:
            return kernel(*args, **kwargs)
        index = _as_python_index(kernel, args) if self._call is None and hides_lone_indices() else None
        if index is not None:
            with torch._C.DisableTorchFunction():
                return self.__torch_function__(Tensor.__getitem__, (), (args[0], index))
        with self._unwatched():
            self._drew |= torch.Tag.nondeterministic_seeded in kernel.tags
            parameters = kernel._schema.arguments
            named = {**dict(zip((x.name for x in parameters), args)), **kwargs}
            written = [named.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
            self._writes.update(map(_storage, tensors_in(written)))
            is_call = self._call is not None and self._call.inputs
            if not is_call and any(_storage(x) in self._sharing for x in tensors_in(named)):
                self._escape(self._step(kernel.overloadpacket.__name__), "is run by code that cannot be followed")
            return kernel(*args, **kwargs)

    def layer_call(self, stand_in: Interceptor, *call: Any) -> Tensor:
        name, layer, _, operands = call
        with self._unwatched():
            step = self._step(name, layer, operands)
            result = stand_in(*call)
            self._record(step, [result])
        return result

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


class _Kernels(TorchDispatchMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.run_kernel(func, args, kwargs or {})


def _run_layer(name: str, layer: ChipLayer, compute: Compute, operands: tuple[Tensor, ...]) -> Tensor:
    return compute(*operands)


def _remedy_for(error: Exception) -> str:
    """Tokens are traced in float32, so a look-up that the function mode misses fails on their type."""
    if hides_lone_indices() and isinstance(error, IndexError) and "tensors used as indices" in str(error):
        return "Before torch 2.4, bittrue cannot follow `table[tokens]`. Use nn.Embedding, or upgrade torch."
    return "Check the example's shape, and that the model takes any batch size."


def observe(
    model: nn.Module,
    inputs: Sequence[Tensor],
    stand_in: Interceptor,
    earlier: Observations | None = None,
    mode: AbstractContextManager[Any] | None = None,
) -> tuple[Trace, Observations]:
    """Run the model once. `stand_in` supplies each chip layer's result, of which only the shape and the type matter.

    With what was observed `earlier`, at the next smaller batch size, kept state and uses of that size are escapes too.
    A `mode` of torch's meets each call first, and what it calls in turn is recorded.
    """
    with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        recorder = _Recorder(model, inputs, earlier)
        for path, module in model.named_modules():
            if path and not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(functools.partial(recorder.enter, path)))
                stack.enter_context(module.register_forward_hook(recorder.leave))
        stack.enter_context(register_module_forward_pre_hook(recorder.note_stray))
        stack.enter_context(intercepted(model, functools.partial(recorder.layer_call, stand_in)))
        stack.enter_context(batch_size.len_followed(earlier.namespaces if earlier else ()))
        try:
            with recorder, _Kernels(recorder), mode or nullcontext():
                returned = model(*inputs)
        except BittrueError:
            raise
        except Exception as error:
            shapes = " and ".join(str(tuple(x.shape)) for x in inputs)
            failure = f"{recorder.position} fails on a batch of shape {shapes}: {brief(error)}"
            raise InputError(f"{failure}\n{_remedy_for(error)}") from error
        refs = [recorder.refer(result) for result in tensors_in(returned)]
        recorder._known.clear()  # now, rather than when the garbage collector comes by
    if not refs:
        raise InputError(
            f"{type(model).__name__}.forward returns no tensor. Return a tensor, or a tuple or list of them."
        )
    recorder.trace.outputs = [ref if isinstance(ref, Ref) else None for ref in refs]
    recorder.trace.output_names = list(paths(returned))
    return recorder.trace, recorder.seen


def trace(model: nn.Module, inputs: Sequence[Tensor], mode: AbstractContextManager[Any] | None = None) -> Trace:
    """With the chip layers computed."""
    with torch.inference_mode(False):
        return observe(model, [x.clone() for x in inputs], _run_layer, mode=mode)[0]
