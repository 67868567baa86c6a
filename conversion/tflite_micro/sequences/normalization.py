"""Layer, RMS, group and instance normalization.

Each is read as the call `unit_rows`, on a tensor that has one row for each set of values that is normalized. The factor
and the offset that follow are ordinary arithmetic with constants, which the next layer takes in if it can.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import wrap_torch_function

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Node
from bittrue.conversion.from_torch.decomposing import Decomposition
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro.nodes import Builtin, builtin_kind
from bittrue.conversion.tflite_micro.sequences.chains import Chain
from bittrue.conversion.tflite_micro.sequences.formulas import Arithmetic, Composite, Recipe, Value
from bittrue.files.values import Shape

_LONGEST_ROW = 2**15 - 1  # past it, the kernels' sums of squares can overflow
_TRIED_VARIANCES = (0.0, 1e-9, 1e-6, 1e-3, 0.3, 1e3, 1e6, 1.0)


@dataclass(frozen=True)
class _UnitRows:
    """The formulas of `unit_rows`. Means are linear layers, which all builds compute alike."""

    length: int
    eps: float
    centres: bool

    def _centred(self, arithmetic: Arithmetic, x: Value) -> Value:
        if not self.centres:
            return x
        negated_mean = arithmetic.linear("mean", x, torch.full((1, self.length), -1 / self.length), torch.zeros(1))
        return arithmetic.add("centred", x, negated_mean)

    def _squared_length(self, arithmetic: Arithmetic, x: Value) -> Value:
        squares = arithmetic.mul("squares", x, x)
        return arithmetic.linear("sum", squares, torch.ones(1, self.length), torch.full((1,), self.length * self.eps))

    def with_one_operator(self, arithmetic: Arithmetic, x: Value) -> list[Value]:
        """It suits rows of any strength. But it leaves out `eps`, and its steps are coarse for long rows."""
        return [arithmetic.function("L2_NORMALIZATION", "result", self._centred(arithmetic, x))]

    def with_root(self, arithmetic: Arithmetic, x: Value) -> list[Value]:
        """It suits rows of any length, if they are about equally strong."""
        x = self._centred(arithmetic, x)
        factor = arithmetic.function("RSQRT", "factor", self._squared_length(arithmetic, x))
        return [arithmetic.mul("result", x, factor)]

    def with_two_roots(self, arithmetic: Arithmetic, x: Value) -> list[Value]:
        """RSQRT takes only int8. A second one corrects the first, and has an operand near 1."""
        x = self._centred(arithmetic, x)
        total = self._squared_length(arithmetic, x)
        estimate = _root_in_int8(arithmetic, "estimate", total)
        remainder = arithmetic.mul("remainder", arithmetic.mul("length", total, estimate), estimate)
        factor = arithmetic.mul("factor", estimate, _root_in_int8(arithmetic, "correction", remainder))
        return [arithmetic.mul("result", x, factor)]

    def recipe(self) -> Recipe:
        return Recipe("NORMALIZATION", [self.with_one_operator, self.with_root], self.with_two_roots)


def _root_in_int8(arithmetic: Arithmetic, name: str, x: Value) -> Value:
    with arithmetic.in_int8():
        root = arithmetic.function("RSQRT", f"{name} in int8", arithmetic.cast(f"operand of {name}", x))
    return arithmetic.cast(name, root)


@wrap_torch_function(lambda x, *_: (x,))
def unit_rows(x: Tensor, eps: float, centres: bool) -> Tensor:
    """A call that a trace shows as one step. It gives each row the length 1, or less for the sake of `eps`."""
    if centres:
        x = x - x.mean(-1, keepdim=True)
    return x * (x.square().sum(-1, keepdim=True) + x.shape[-1] * eps).rsqrt()


def read_unit_rows(builder: NodeBuilder) -> Node:
    _, eps, centres = builder.step.args
    operand = builder.operand
    if not operand.shape:
        raise Refusal("normalizes across the inputs of a batch. Leave the batch axis out of its shape.")
    length = operand.shape[-1]
    if length == 1 and centres:
        raise Refusal("normalizes each value by itself, which always gives zero. Normalize over several values.")
    if length > _LONGEST_ROW:
        raise Refusal(
            f"normalizes {length:,} values together, and the kernels' sums can overflow past {_LONGEST_ROW:,}. "
            "Use more groups or batch normalization, and train again."
        )
    return builder.add(Composite, [operand], operand.shape, recipe=_UnitRows(length, eps, centres).recipe())


# Decompositions


def _normalized(x: Tensor, rows: Tensor, weight: Any, bias: Any, eps: float, centres: bool = True) -> Tensor:
    """`rows` is `x` in another shape."""
    gain = math.sqrt(rows.shape[-1]) * (1.0 if weight is None else weight)
    result = unit_rows(rows, eps, centres).reshape(x.shape) * gain
    return result if bias is None else result + bias


def _layer_norm(
    input: Tensor, normalized_shape: Shape, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    return _normalized(input, input.flatten(-len(normalized_shape)), weight, bias, eps)


def _rms_norm(input: Tensor, normalized_shape: Shape, weight: Any = None, eps: float | None = None) -> Tensor:
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    return _normalized(input, input.flatten(-len(normalized_shape)), weight, None, eps, centres=False)


def _group_norm(
    input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    weight, bias = (None if x is None else x.reshape(-1, *[1] * (input.ndim - 2)) for x in (weight, bias))
    return _normalized(input, input.reshape(len(input), num_groups, -1), weight, bias, eps)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if use_input_stats:
        return _group_norm(input, input.shape[1], weight, bias, eps)
    return functional.batch_norm(input, running_mean, running_var, weight, bias, training=False, eps=eps)


DECOMPOSITIONS: dict[str, Decomposition] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
}


# Rewrites: a normalization that is written out, by hand or by an exporter, gets the same node.


def _mean_axes(node: Node) -> Shape | None:
    return node.options["axes"] if isinstance(node, Builtin) and node.kind == "MEAN" else None


def _without_mean(node: Node) -> tuple[Node, Shape | None]:
    """For `x - x.mean(axes)`, x and the axes. For any other node, itself and None."""
    if builtin_kind(node) == "SUB":
        operand, mean = node.inputs
        if _mean_axes(mean) and mean.inputs == [operand]:
            return operand, _mean_axes(mean)
    return node, None


def _as_inverse_root(chain: list[Node]) -> tuple[float, float] | None:
    """The gain and the eps with which these pointwise nodes compute `gain / sqrt(v + eps)`, if there are such."""
    variances = torch.tensor(_TRIED_VARIANCES, dtype=torch.float64)
    values = variances.reshape(-1, *[1] * len(chain[0].shape))
    for node in chain:
        values = node.compute(values)
    factors = values.flatten(1)[:, 0]
    inverse_squares = factors**-2
    gain = float((variances[-1] / (inverse_squares[-1] - inverse_squares[0])).sqrt())
    eps = float(inverse_squares[0]) * gain**2
    return (gain, eps) if torch.allclose(factors, gain * (variances + eps).rsqrt(), rtol=1e-5, atol=0) else None


def _replace_written_out(graph: FloatGraph, product: Node, dividend: Node, factor: Node) -> bool:
    """If the product is a normalization, add nodes that take its place."""
    chain: list[Node] = []
    while factor.is_pointwise and len(factor.inputs) == 1:
        chain.insert(0, factor)
        factor = factor.inputs[0]
    axes = _mean_axes(factor)
    if not chain or not axes or builtin_kind(factor.inputs[0]) != "MUL":
        return False
    gains = torch.ones(product.shape)
    if type(dividend) is Affine and not dividend.offset.any():
        gains, dividend = dividend.gain, dividend.inputs[0]
    operand, centred_axes = _without_mean(dividend)
    is_own_variance = all(_without_mean(x) == (operand, centred_axes) for x in factor.inputs[0].inputs)
    length = math.prod(operand.shape[axis] for axis in axes)
    root = _as_inverse_root(chain) if is_own_variance and centred_axes in (None, axes) else None
    if root is None or length > _LONGEST_ROW:
        return False

    gain, eps = root
    new = Chain(operand, named_after=product)
    order = (*(axis for axis in range(len(operand.shape)) if axis not in axes), *axes)
    new.transpose(order)
    transposed_shape = new.last.shape
    new.reshape((*transposed_shape[: -len(axes)], length))
    new.add(Composite, recipe=_UnitRows(length, eps, centres=centred_axes is not None).recipe())
    new.reshape(transposed_shape)
    new.transpose(transposes.inverse(order))
    new.add(Affine, gain=gains * gain * math.sqrt(length), offset=torch.zeros(product.shape))
    new.replace(graph, product)
    graph.note(product.origin, "it ends a normalization, which is written as one layer")
    return True


def fuse_normalizations(graph: FloatGraph) -> None:
    for node in list(graph.nodes):
        if builtin_kind(node) == "MUL" and not _replace_written_out(graph, node, *node.inputs):
            _replace_written_out(graph, node, *reversed(node.inputs))
    graph.drop_unused()
