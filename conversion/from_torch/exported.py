"""A module from `torch.export`, such as PT2E quantizes, as one that makes torch's usual calls on any batch size."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from bittrue.conversion.from_torch.annotations import NamedModule
from bittrue.files.values import Shape
from bittrue.layers.capture import deploy

_CHECKS = ("_guards_fn", "_assert", "sym_constrain_range")  # the calls that hold a graph to its example's shapes
_RESHAPES = ("view", "reshape", "_unsafe_view")


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Tensor:
    """In evaluation mode, whichever mode it was exported in."""
    _training, _momentum, eps, _cudnn = settings
    return functional.batch_norm(x, mean, variance, weight, bias, training=mean is None, eps=eps)


def _instance_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Tensor:
    _uses_own_statistics, _momentum, eps, _cudnn = settings
    return functional.instance_norm(x, mean, variance, weight, bias, use_input_stats=mean is None, eps=eps)


def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _resize(mode: str, x: Tensor, size: Any, *options: Any) -> Tensor:
    *align_corners, factors = options
    return functional.interpolate(x, size, factors and tuple(factors), mode, *align_corners)


def _without_dropout(x: Tensor, *_: Any) -> Tensor:
    return functional.dropout(x, training=False)


# Any other operator has a function or a method of its own name, which takes the same arguments.
_PLAIN_FORMS: dict[str, Callable[..., Any]] = {
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "embedding": lambda weight, indices, *_: functional.embedding(indices, weight),
    "slice": _slice,
    "sym_size": Tensor.size,
    "_unsafe_view": Tensor.reshape,
    "upsample_nearest1d": partial(_resize, "nearest"),
    "upsample_nearest2d": partial(_resize, "nearest"),
    "upsample_bilinear2d": partial(_resize, "bilinear"),
    **dict.fromkeys(("dropout", "dropout_", "feature_dropout", "feature_dropout_"), _without_dropout),
}


class _Operator(NamedModule):
    """One call of the graph. As a module, it lends its name to the layer that it becomes."""

    def __init__(self, name: str, operator: Any) -> None:
        super().__init__(name)
        self._kind = operator.overloadpacket.__name__
        self._overload = operator._overloadname

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._kind in _PLAIN_FORMS:
            return _PLAIN_FORMS[self._kind](*args, **kwargs)
        for namespace in (torch._C._VariableFunctions, torch._C._nn, Tensor):
            if callable(getattr(namespace, self._kind, None)):
                return getattr(namespace, self._kind)(*args, **kwargs)
        return getattr(getattr(torch.ops.aten, self._kind), self._overload)(*args, **kwargs)


def _is_aten_call(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"


def _is_exported(module: nn.Module | None) -> TypeGuard[fx.GraphModule]:
    return isinstance(module, fx.GraphModule) and any(map(_is_aten_call, module.graph.nodes))


def _examples(module: fx.GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]


def input_shapes(module: nn.Module) -> list[Shape] | None:
    """Without the batch axis. None unless the module was exported, and all other sizes are fixed."""
    if not isinstance(module, fx.GraphModule) or not all(isinstance(x, Tensor) for x in _examples(module)):
        return None
    shapes = [tuple(example.shape[1:]) for example in _examples(module)]
    return shapes if all(type(size) is int for shape in shapes for size in shape) else None


def _free_batch_size(node: fx.Node, batch_size: int) -> None:
    """A reshape has the example's batch size among its arguments, unless that size was exported as dynamic."""
    result = node.meta.get("val")
    has_fixed_shape = isinstance(result, Tensor) and all(type(size) is int for size in result.shape)
    if has_fixed_shape and result is not None and result.shape[:1] == (batch_size,):
        node.update_arg(1, [-1, *result.shape[1:]])


def _plain(copy: fx.GraphModule) -> fx.GraphModule:
    """The copy's graph is changed, and goes into a new module, since an exported one refuses evaluation mode."""
    graph = copy.graph
    batch_sizes = [x.shape[0] for x in _examples(copy) if isinstance(x, Tensor) and x.ndim]
    for node in list(graph.nodes):
        if not node.users and node.op != "output" and any(name in str(node.target) for name in _CHECKS):
            graph.erase_node(node)
        elif _is_aten_call(node):
            if node.target.overloadpacket.__name__ in _RESHAPES and batch_sizes and type(batch_sizes[0]) is int:
                _free_batch_size(node, batch_sizes[0])
            name = node.name
            while hasattr(copy, name):
                name += "_"
            copy.add_module(name, _Operator(node.name, node.target))
            node.op = "call_module"
            node.target = name
    return fx.GraphModule(copy, graph)


def with_plain_graphs(model: nn.Module) -> nn.Module:
    """The model itself, if no part of it was exported. Otherwise a copy, with those parts made plain."""
    if not any(map(_is_exported, model.modules())):
        return model
    copy = deploy.copy_of(model)
    if _is_exported(copy):
        return _plain(copy)
    for parent in list(copy.modules()):
        for name, child in parent._modules.items():
            if _is_exported(child):
                parent._modules[name] = _plain(child)
    return copy
