"""What the generator accepts in one layer. A combination that it refuses, or gets wrong, is split into two layers."""

from dataclasses import dataclass

from bittrue.exporter.description.chip import PROCESSORS, passes_for
from bittrue.exporter.description.planned_layers import LayerInput, folded_row_length, is_conv1d, is_depthwise
from bittrue.graph import ops

_MOST_ELTWISE_WORDS = 4  # of one pixel, over all operands and passes, on the MAX78000


@dataclass(frozen=True)
class FusionLimits:
    is_max78002: bool

    def eltwise_must_stand_alone(self, pending: LayerInput) -> bool:
        """On the MAX78000, a deep element-wise operation can have neither pooling nor weights in its layer."""
        if self.is_max78002 or not pending.eltwise:
            return False
        passes = passes_for(pending.channels)
        return passes > 1 and passes * pending.operands > _MOST_ELTWISE_WORDS

    def can_add_pooling(self, pending: LayerInput, pool: ops.Pool) -> bool:
        if pending.pool or self.eltwise_must_stand_alone(pending):
            return False
        if pending.eltwise:  # this takes pool_first: false, which needs two operands and a real window
            return pending.operands <= 2 and pool.area > 1
        return True

    def can_add_weights(self, pending: LayerInput, op: ops.Weighted) -> bool:
        if pending.eltwise and not self._weights_can_follow_eltwise(pending, op):
            return False
        if pending.has_holes and is_depthwise(op):
            return False
        return pending.pool is None or _weights_can_follow_pooling(pending, pending.pool, op)

    def _weights_can_follow_eltwise(self, pending: LayerInput, op: ops.Weighted) -> bool:
        if is_conv1d(op) or isinstance(op, ops.Linear) or self.eltwise_must_stand_alone(pending):
            return False
        has_bias = bool(op.offsets.any())
        return not (self.is_max78002 and has_bias)

    def why_no_passthrough(self, pending: LayerInput) -> str | None:
        """Why a layer without weights cannot store this, or None if it can."""
        pools_to_an_image = pending.pool is not None and pending.pool.area > 1 and pending.pooled_shape[1:] != (1, 1)
        if pools_to_an_image and pending.channels > PROCESSORS and not self.is_max78002:
            return "a passthrough layer cannot pool more than 64 channels"
        if pending.has_holes:
            return "a passthrough layer cannot close the gaps between these parts"
        return None


def _weights_can_follow_pooling(pending: LayerInput, pool: ops.Pool, op: ops.Weighted) -> bool:
    if is_conv1d(op):
        # In a Conv1d, the generator neither rounds an average nor dilates a window.
        is_simple_pooling = not pool.rounding and pool.dilation == (1, 1)
        has_one_column = pending.shape[2] == 1
        return is_simple_pooling and has_one_column and not folded_row_length(op)
    if isinstance(op, ops.Linear):  # a layer that flattens cannot pool
        return pending.pooled_shape[1:] == (1, 1)
    return not isinstance(op, ops.ConvTranspose)
