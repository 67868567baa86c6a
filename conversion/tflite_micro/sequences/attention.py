"""Attention: products of two activations, and a softmax with a constant mask."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Glue, Node, Weighted, glue_op
from bittrue.conversion.from_torch import common_rules
from bittrue.conversion.from_torch.decomposing import Decomposition
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal
from bittrue.conversion.tflite_micro.nodes import Builtin, builtin_kind
from bittrue.conversion.tflite_micro.sequences.chains import Chain
from bittrue.conversion.tflite_micro.sequences.constants import HIDING_OFFSET
from bittrue.conversion.tflite_micro.sequences.formulas import Arithmetic, Composite, Recipe, Value
from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref


@dataclass(eq=False, kw_only=True)
class MatrixProduct(Node):
    """`left @ right`, for stacks of matrices of one rank. Its inputs are the operands that are not constant."""

    constants: tuple[Tensor | None, Tensor | None] = (None, None)

    def operands(self, computed: Sequence[Any]) -> list[Any]:
        remaining = iter(computed)
        return [next(remaining) if constant is None else constant for constant in self.constants]

    def compute(self, *operands: Tensor) -> Tensor:
        return torch.matmul(*self.operands(operands))


# Decompositions


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """A vector is a matrix of one row or column."""
    if right.ndim == 1:
        return _matmul(left, right[:, None]).squeeze(-1)
    if left.ndim == 1:
        return torch.matmul(left[None], right).squeeze(-2)
    return torch.matmul(left, right)


def _baddbmm(added: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = torch.matmul(batch1, batch2) * alpha
    return product + added * beta if beta else product


def _letters(term: str, rank: int) -> str:
    """An einsum's term, with digits for the axes of its ellipsis. Those count from the last, as they broadcast."""
    count = rank - len(term.replace("...", ""))
    return term.replace("...", "".join(map(str, reversed(range(count)))))


def _arranged(x: Tensor, letters: str, groups: Sequence[str]) -> Tensor:
    """With one axis for each group of letters. An axis that no group names is summed."""
    wanted = "".join(groups)
    summed = [axis for axis, letter in enumerate(letters) if letter not in wanted]
    if summed:
        x = x.sum(summed)
        letters = "".join(letter for letter in letters if letter in wanted)
    sizes = dict(zip(letters, x.shape))
    x = x.permute([letters.index(letter) for letter in wanted if letter in sizes])
    return x.reshape([math.prod(sizes.get(letter, 1) for letter in group) for group in groups])


def _einsum(equation: Any, *operands: Any) -> Tensor:
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(tensors) > 2:
        raise Refusal("converts only with an equation and one or two operands. Write it so, in several calls.")
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = [_letters(term, x.ndim) for term, x in zip(given.split(","), tensors)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Refusal("takes a diagonal. Pick those values by indexing.")
    every = "".join(terms)
    ellipsis = "".join(sorted({letter for letter in every if letter.isdigit()}, reverse=True))
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in every if letter.isalpha() and every.count(letter) == 1))
    result = result.replace("...", ellipsis)
    if len(tensors) == 1:
        return _arranged(tensors[0], terms[0], result)

    # The result's first axis is usually the batch, so it is never a row or a column. Nor are axes merged into those.
    left, right = terms
    summed = "".join(letter for letter in left if letter in right and letter not in result)
    row = "".join(letter for letter in left if letter in result[1:] and letter not in right)[-1:]
    column = "".join(letter for letter in right if letter in result[1:] and letter not in left)[-1:]
    stacked = [letter for letter in result if letter not in row + column]
    first = _arranged(tensors[0], left, [*stacked, row, summed])
    second = _arranged(tensors[1], right, [*stacked, summed, column])
    product = torch.matmul(first, second)
    kept = [size for size, letter in zip(product.shape, [*stacked, row, column]) if letter]
    return _arranged(product.reshape(kept), "".join(stacked) + row + column, result)


def _attention_weights(query: Tensor, key: Tensor, masks: Sequence[Tensor], scale: float | None = None) -> Tensor:
    """A boolean mask is True where it hides."""
    scores = torch.matmul(query, key.transpose(-2, -1)) * (query.shape[-1] ** -0.5 if scale is None else scale)
    for mask in masks:
        scores = scores.masked_fill(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1)


def _scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p:
        raise Refusal("drops values in evaluation mode too. Pass dropout_p=0 unless self.training.")
    masks = []
    if attn_mask is not None:
        masks.append(~attn_mask if attn_mask.dtype == torch.bool else attn_mask)
    if is_causal:
        masks.append(torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).triu(1))
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    return torch.matmul(_attention_weights(query, key, masks, scale), value)


def _multi_head_attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward`, whose sequences are (time, batch, features)."""
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    call = SimpleNamespace(**bound.arguments)
    if call.query.ndim != 3:
        raise Refusal("takes the batch for one sequence. Give it tensors of (batch, time, features).")
    if call.static_k is not None or call.static_v is not None or (call.training and call.dropout_p):
        raise Refusal("has static keys or values, or drops values in evaluation mode too. Use nn.MultiheadAttention.")
    batch = call.query.shape[1]
    heads = call.num_heads

    def by_head(x: Tensor, weight: Tensor, bias: Tensor | None, last_row: Tensor | None = None) -> Tensor:
        rows = [functional.linear(x.transpose(0, 1), weight, bias)]
        if last_row is not None:
            rows.append(last_row.expand(batch, 1, -1))
        joined = torch.cat(rows, 1) if len(rows) > 1 else rows[0]
        return joined.unflatten(-1, (heads, -1)).transpose(1, 2)

    separate = (call.q_proj_weight, call.k_proj_weight, call.v_proj_weight)
    weights = separate if call.use_separate_proj_weight else call.in_proj_weight.chunk(3)
    biases = (None,) * 3 if call.in_proj_bias is None else call.in_proj_bias.chunk(3)
    sequences = (call.query, call.key, call.value)
    query, key, value = map(by_head, sequences, weights, biases, (None, call.bias_k, call.bias_v))
    if call.add_zero_attn:
        key, value = (functional.pad(x, (0, 0, 0, 1)) for x in (key, value))

    masks = []
    if call.attn_mask is not None:
        masks.append(call.attn_mask if call.attn_mask.ndim == 2 else call.attn_mask.unflatten(0, (batch, heads)))
    if call.key_padding_mask is not None:
        masks.append(call.key_padding_mask[:, None, None])
    added_keys = key.shape[2] - call.key.shape[0]
    if added_keys:
        masks = [functional.pad(mask, (0, added_keys)) for mask in masks]
    attention = _attention_weights(query, key, masks)
    mixed = torch.matmul(attention, value).transpose(1, 2).flatten(2)
    result = functional.linear(mixed, call.out_proj_weight, call.out_proj_bias).transpose(0, 1)
    if not call.need_weights:
        return result, None
    return result, attention.mean(1) if call.average_attn_weights else attention


DECOMPOSITIONS: dict[str, Decomposition] = {
    **dict.fromkeys(("matmul", "__matmul__", "bmm", "mm", "mv"), _matmul),
    "baddbmm": _baddbmm,
    "einsum": _einsum,
    "scaled_dot_product_attention": _scaled_dot_product_attention,
    "multi_head_attention_forward": _multi_head_attention,
}


# Reading rules


def _with_last_axes_swapped(builder: NodeBuilder, node: Node) -> Node:
    rank = len(node.shape)
    return builder.glue(ops.Transpose((*range(rank - 2), rank - 1, rank - 2)), node)


def read_matmul(builder: NodeBuilder) -> Node:
    step = builder.step
    rank = len(step.outputs[0].shape)
    operands = [builder.argument(0, "input"), builder.argument(1, "other")]
    if isinstance(operands[1], Tensor) and operands[1].ndim == 2:
        return common_rules.matmul(builder)
    if rank < 3 or any(len(tensor.shape) != rank for tensor in step.inputs):
        raise Refusal("multiplies across the inputs of a batch. Keep the batch as the first axis of both operands.")

    constants = [None if isinstance(x, Ref) else common_rules.constant_operand(builder, x) for x in operands]
    nodes = [builder.nodes[tensor] for tensor in step.inputs]
    for side, constant in enumerate(constants):
        if constant is None or math.prod(constant.shape[:-2]) > 1:
            continue
        matrix = constant.reshape(constant.shape[-2:])
        if side == 1:
            return builder.add(Weighted, nodes, builder.result_shape, kind="Linear", weight=matrix.T.contiguous())
        columns = _with_last_axes_swapped(builder, nodes[0])
        product = builder.add(Weighted, [columns], (*columns.shape[:-1], len(matrix)), kind="Linear", weight=matrix)
        return _with_last_axes_swapped(builder, product)

    padded = tuple(None if x is None else x.reshape((1,) * (rank - 1 - x.ndim) + x.shape).clone() for x in constants)
    return builder.add(MatrixProduct, nodes, builder.result_shape, constants=padded)


# Rewrites


def _uniform_gain(node: Node) -> float | None:
    """The factor of a node that only multiplies all values by one positive number."""
    if type(node) is not Affine or node.offset.any() or not 0 < node.gain.min() == node.gain.max():
        return None
    return float(node.gain.max())


def scale_after_products(graph: FloatGraph) -> None:
    """A factor on queries or keys moves behind their product, where a softmax takes it at no cost."""
    for product in [node for node in graph.nodes if isinstance(node, MatrixProduct)]:
        factor = 1.0
        for node in list(product.inputs):
            while isinstance(node, Glue) and len(node.inputs) == 1 and graph.only_reader(node):
                node = node.inputs[0]
            gain = _uniform_gain(node)
            if gain is not None and graph.only_reader(node):
                factor *= gain
                graph.bypass(node)
        if factor != 1:
            gains = torch.tensor(factor).expand(product.shape)
            new = Chain(product, named_after=product)
            new.add(Affine, gain=gains, offset=0 * gains)
            graph.insert_after(product, new.last)


@dataclass(frozen=True)
class _Softmax:
    """The formula of a softmax along the last axis."""

    gain: float
    hidden: Tensor | None

    def __call__(self, arithmetic: Arithmetic, scores: Value) -> list[Value]:
        return [arithmetic.softmax("probabilities", scores, self.gain, self.hidden)]


def _feeds_product(graph: FloatGraph, node: Node) -> bool:
    readers = graph.readers(node)
    return any(isinstance(x, MatrixProduct) or (isinstance(x, Glue) and _feeds_product(graph, x)) for x in readers)


def _arithmetic_ahead_of(softmax: Node) -> tuple[list[Node], Tensor, Tensor]:
    """The arithmetic with constants that leads to it, last first. Also its gain and offset, in the softmax's shape."""
    chain = []
    node = softmax.inputs[0]
    while type(node) is Affine or isinstance(glue_op(node), ops.Reshape | ops.Transpose):
        chain.append(node)
        node = node.inputs[0]
    gain = torch.ones(1, *node.shape)
    offset = torch.zeros(1, *node.shape)
    for link in reversed(chain):
        if isinstance(link, Affine):
            gain = gain * link.gain
            offset = torch.where(link.gain == 0, 0, offset * link.gain) + link.offset
        else:
            gain, offset = link.compute(gain), link.compute(offset)
    return chain, gain[0], offset[0]


def _without_repeats(values: Tensor) -> Tensor:
    """With size 1 on each axis but the last along which nothing changes."""
    for axis in range(values.ndim - 1):
        first = values.narrow(axis, 0, 1)
        if bool((values == first).all()):
            values = first
    return values


def _take_in_constants(graph: FloatGraph, softmax: Builtin) -> None:
    chain, gain, offset = _arithmetic_ahead_of(softmax)
    hidden = offset <= HIDING_OFFSET
    axis = softmax.options["axis"]
    if not hidden.any() and not _feeds_product(graph, softmax):
        return
    if hidden.all(axis).any():
        raise UnsupportedError(f"{softmax.origin}: its mask hides a whole row. Let each row attend to some position.")

    new = Chain(chain[-1].inputs[0] if chain else softmax.inputs[0], named_after=softmax)
    for link in reversed(chain):
        if isinstance(link, Glue):
            new.glue(link.op)
    factor = float(gain[~hidden].abs().max()) or 1.0
    gain = gain.masked_fill(hidden, factor) / factor
    offset = offset.masked_fill(hidden, 0) / factor
    if offset.any() or (gain != 1).any():
        new.add(Affine, gain=gain, offset=offset)
    order = (*(other for other in range(len(softmax.shape)) if other != axis), axis)
    formula = _Softmax(factor, _without_repeats(hidden.permute(order)) if hidden.any() else None)
    new.transpose(order)
    new.add(Composite, recipe=Recipe("SOFTMAX", [formula], formula))
    new.transpose(transposes.inverse(order))
    new.replace(graph, softmax)


def fuse_softmaxes(graph: FloatGraph) -> None:
    """The softmax of an attention takes over the factor and the mask ahead of it."""
    for node in list(graph.nodes):
        if isinstance(node, Builtin) and builtin_kind(node) == "SOFTMAX":
            _take_in_constants(graph, node)
    graph.drop_unused()
    for node in graph.nodes:
        if isinstance(node, Affine) and not torch.isfinite(node.offset).all():
            raise UnsupportedError(
                f"{node.origin}: has an infinite constant, which converts only as the mask of a softmax. "
                "Put the softmax right after it, or use a finite value."
            )
