"""Normalisations, alone and fused with a residual sum or an embedding."""

from collections.abc import Sequence
from typing import ClassVar

from liverange.ir import dtypes
from liverange.ir.dtypes import FLOAT32, INT32, DType
from liverange.ir.graph import Node
from liverange.ir.ops.base import Context, normal_axis, register
from liverange.ir.ops.typed import Inputs, Operands, Typed, present, ranked
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType


@register("InstanceNormalization", "LRN", domain="com.ms.internal.nhwc")
@register("BranchwiseRMSNorm", "GatedRMSNorm", "GroupNorm", domain="com.microsoft")
@register("GroupNormalization", "InstanceNormalization", "LRN")
@register("LpNormalization", "MeanVarianceNormalization")
class Norm(Typed):
    def flops(self, node: Node) -> Dim:
        return 5 * node.writes[0].type.size


def _statistics(shape: Shape, axis: int) -> Shape:
    axis = normal_axis(axis, len(shape))
    return shape[:axis] + (1,) * (len(shape) - axis)


@register()
class LayerNormalization(Norm):
    """Further outputs are the statistics of each row."""

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [*super().output_dtypes(inputs), dtypes.dtype(self.attrs.get("stash_type", 1))]

    def shapes(self, ctx: Context, x: TensorType, *factors: TensorType | None) -> list[Shape]:
        for factor in factors:
            if factor is not None and factor.known_shape is not None and factor.rank == 1:
                self._expect_fit(ctx, x, factor.size)
        return [x.shape] + [_statistics(x.shape, self.attrs.get("axis", -1))] * 2

    def _expect_fit(self, ctx: Context, x: TensorType, length: Dim) -> None:
        if normal_axis(self.attrs.get("axis", -1), x.rank) == x.rank - 1:
            reason = f"its scale and bias are for rows of {length}"
            ctx.require_zero([length - x.shape[-1], length - 1], reason)


@register("RMSNormalization", "SimplifiedLayerNormalization")
class RMSNormalization(LayerNormalization):
    dtypes = (1,)


@register("BatchNormalization", domain="com.ms.internal.nhwc")
@register()
class BatchNormalization(Typed):
    """Further outputs are the statistics of each channel, when it trains."""

    dtypes = (0, 3)
    operands = (0, 3)
    in_place = True

    def shapes(self, ctx: Context, x: TensorType, mean: TensorType) -> list[Shape]:
        if x.rank > 1 and mean.known_shape is not None and not self.domain:
            ctx.same(x.shape[1], mean.shape[0], f"it is for {mean.shape[0]} channels")
        return [x.shape] + ([] if mean.known_shape is None else [mean.shape] * 4)

    def flops(self, node: Node) -> Dim:
        return 2 * node.writes[0].type.size


@register("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain="com.microsoft")
class SkipNorm(Norm):
    """Gives the result, two statistics, and the sum before it is normalised."""

    dtypes = (0, FLOAT32, FLOAT32, 0)
    operands = (0,)

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [x.shape, *[_statistics(x.shape, -1)] * 2, x.shape]


@register(domain="com.microsoft")
class SkipGroupNorm(Norm):
    operands = (0,)

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [x.shape] * 2


@register(domain="com.microsoft")
class EmbedLayerNormalization(Norm):
    """Gives the result, the length of each row of the mask, and the sum of the embeddings."""

    dtypes = (2, INT32, 2)
    operands: ClassVar[Operands] = (0, 2, 3, 8)

    def shapes(
        self,
        ctx: Context,
        ids: TensorType,
        words: TensorType,
        places: TensorType,
        positions: TensorType | None = None,
    ) -> list[Shape]:
        batch, length = ranked(ids, 2)
        if positions is None:
            most = present(places).shape[0]
            ctx.require_at_least(most, length, f"it has embeddings for {most} positions")
        embedded = (batch, length, ranked(words, 2)[1])
        return [embedded, (batch,), embedded]


@register(domain="com.microsoft")
class QEmbedLayerNormalization(EmbedLayerNormalization):
    dtypes = (8, INT32, 8)
    operands = (0, 2, 3)
