"""Embeddings. An input that holds their indices stays whole numbers, and is an int32 in the file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from bittrue.conversion.float_graph import transposes
from bittrue.conversion.float_graph.channels import per_channel
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.float_graph.nodes import Affine, Glue, Input, Node, Refused, glue_op
from bittrue.conversion.from_torch.batch_axis import MIXES_BATCH
from bittrue.conversion.from_torch.decomposing import Decomposition
from bittrue.conversion.from_torch.node_builder import NodeBuilder, Refusal, Rule
from bittrue.files import UnsupportedError
from bittrue.graph import ops
from bittrue.layers.capture.tracing import Ref

_INDEX_TYPES = (torch.int32, torch.int64)
_MOST_ROWS = 2**24  # float32 holds every index up to this


@dataclass(eq=False, kw_only=True)
class Lookup(Node):
    """A row of the table for each value of an input. As in the file, an index out of range gets the nearest row."""

    table: Tensor

    def compute(self, *operands: Tensor) -> Tensor:
        return look_up(operands[0], self.table)


@dataclass(eq=False, kw_only=True)
class _Cast(Node):
    """A cast to integers. Only a lookup may read it, and that takes the operand's whole numbers itself."""


@wrap_torch_function(lambda indices, table: (indices, table))
def look_up(indices: Tensor, table: Tensor) -> Tensor:
    """A call that a trace shows as one step. It takes indices in float32 too, in which models are traced."""
    return table[indices.long().clamp(0, len(table) - 1)]


# Decompositions


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, norm_type: float = 2.0, **_: Any
) -> Tensor:
    if max_norm is not None:
        weight = weight.renorm(norm_type, 0, max_norm)
    return look_up(input, weight)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    padding_idx: int | None = None,
    **_: Any,
) -> Tensor:
    if input.ndim != 2 or offsets is not None:
        raise Refusal("has offsets, and a converted model takes bags of one size. Give each input a row of indices.")
    if padding_idx is not None and mode != "sum":
        raise Refusal("leaves padding_idx out of a mean or a maximum. Use mode='sum', and train again.")
    if padding_idx is not None:
        weight = weight.index_fill(0, torch.tensor(padding_idx % len(weight)), 0)
    rows = _embedding(input, weight, max_norm=max_norm, norm_type=norm_type)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    if mode == "max":
        return rows.amax(1)
    return rows.sum(1) if mode == "sum" else rows.mean(1)


def _index(tensor: Tensor, index: Any) -> Tensor:
    """`table[tokens]`, where the tokens are traced in float32."""
    if isinstance(index, Tensor) and index.is_floating_point():
        return look_up(index, tensor)
    return tensor[index]


DECOMPOSITIONS: dict[str, Decomposition] = {
    "embedding": _embedding,
    "embedding_bag": _embedding_bag,
    "__getitem__": _index,
}


# Reading rules


def read_cast(other_uses: Rule | None, builder: NodeBuilder) -> Any:
    (operand,) = builder.step.inputs
    if builder.step.outputs[0].dtype in _INDEX_TYPES and operand.dtype != torch.bool:
        return builder.add(_Cast, [builder.nodes[operand]], builder.result_shape)
    if other_uses is None:
        raise Refusal("changes the type of its values. Keep them in float32.")
    return other_uses(builder)


def read_look_up(builder: NodeBuilder) -> Node:
    """All of the input is looked up, and then the rows are moved as their indices were. So no int32 is ever moved."""
    indices, table = builder.step.args[:: -1 if builder.function == "getitem" else 1]
    if builder.function == "getitem" and not (isinstance(indices, Ref) and isinstance(table, Tensor)):
        raise Refusal(MIXES_BATCH)
    if isinstance(table, Ref) or table.ndim != 2 or len(table) > _MOST_ROWS:
        raise Refusal(f"needs a fixed matrix of at most {_MOST_ROWS:,} rows as its table. Use nn.Embedding.")
    if not torch.isfinite(table).all():
        raise Refusal("its table holds NaN or infinity. Training diverged: go back to an earlier checkpoint.")
    moves: list[Glue] = []
    source = builder.nodes[indices]
    while isinstance(source, _Cast) or isinstance(glue_op(source), ops.Reshape | ops.Transpose | ops.Take):
        if isinstance(source, Glue):
            moves.insert(0, source)
        source = source.inputs[0]
    if isinstance(source, Refused):
        return Refused(name="", origin="", inputs=[], shape=builder.result_shape)
    if type(source) is not Input:
        raise Refusal("has indices that the model computes. Compute them on the host, and give them as an input.")

    is_used = torch.zeros(source.shape, dtype=torch.bool)
    is_used.view(-1)[transposes.source_positions(moves).ravel() if moves else slice(None)] = True
    counts = torch.full(source.shape, _MOST_ROWS) if source.index_counts is None else source.index_counts
    source.index_counts = torch.where(is_used, counts.clamp(max=len(table)), counts)

    width = table.shape[1]
    rows = builder.add(Lookup, [source], (*source.shape, width), table=table.detach().float().clone())
    for move in moves:
        op = move.op
        if isinstance(op, ops.Reshape):
            op = ops.Reshape((*op.shape, width))
        elif isinstance(op, ops.Transpose):
            op = ops.Transpose((*op.order, len(op.order)))
        rows = builder.glue(op, rows)
    return rows


# Rewrites


def require_only_lookups(graph: FloatGraph) -> None:
    """Refuse any other use of indices, and any other cast to integers."""
    for node in graph.nodes:
        if isinstance(node, _Cast):
            raise UnsupportedError(f"{node.origin}: casts values to integers. Do that on the host, after the model.")
    for node in graph.inputs:
        if node.index_counts is not None and not all(isinstance(reader, Lookup) for reader in graph.readers(node)):
            raise UnsupportedError(
                f"{node.origin}: is used both as indices and as numbers, and the file has one type for it. "
                "Give the indices and the numbers as two inputs."
            )


def fold_gains_into_tables(graph: FloatGraph) -> None:
    """Transformers multiply their embeddings by the root of their width."""
    for node in [node for node in graph.nodes if isinstance(node, Lookup)]:
        reader = graph.only_reader(node)
        gains = per_channel(reader.gain, -1) if type(reader) is Affine and not reader.offset.any() else None
        if gains is not None:
            assert isinstance(reader, Affine)
            node.table = node.table * gains
            graph.bypass(reader)
