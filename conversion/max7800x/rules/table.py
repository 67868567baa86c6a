"""The rule for each torch function that a MAX7800x can compute."""

from bittrue.conversion.float_graph.nodes import Activation, Node
from bittrue.conversion.from_torch import common_rules, spellings
from bittrue.conversion.from_torch.node_builder import NodeBuilder
from bittrue.conversion.max7800x.rules import convolutions, pooling


def _absolute(builder: NodeBuilder) -> Node:
    return builder.add(Activation, [builder.operand], builder.result_shape, function="Abs")


RULES = common_rules.RULES | spellings.by_name(
    {
        spellings.CONVOLUTION: convolutions.convolution,
        spellings.TRANSPOSED_CONVOLUTION: convolutions.transposed_convolution,
        spellings.MAX_POOLING: pooling.max_pool,
        spellings.AVERAGE_POOLING: pooling.avg_pool,
        spellings.ADAPTIVE_POOLING: pooling.adaptive_pool,
        spellings.REDUCTION: pooling.reduction,
        spellings.ABSOLUTE: _absolute,
    }
)
