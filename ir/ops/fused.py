"""Fused activations and the other small operators that ONNX Runtime's optimiser leaves."""

from collections.abc import Sequence

from liverange.ir import dtypes
from liverange.ir.ops.base import Context, Op, View, normal_axis, register, replaced
from liverange.ir.ops.sources import Range
from liverange.ir.ops.typed import Typed, divided
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType

MICROSOFT = "com.microsoft"


@register("Affine", "GeGLU", "ImageScaler", "ParametricSoftplus", "ScaledTanh", "SwiGLU")
@register("BiasAdd", "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "ScaledSiLU", domain=MICROSOFT)
class Activation(Typed):
    """Elementwise. Further inputs broadcast to the shape of the first."""

    in_place = True


@register("SampleOp", domain=MICROSOFT)
@register("BiasSoftmax", "GatedAdd", "Inverse", "MoE", "MoEPacked", "QMoE", domain=MICROSOFT)
class SameShape(Typed):
    """The result has the type of the first input."""


@register(domain=MICROSOFT)
class NGramRepeatBlock(Typed):
    dtypes = (1,)
    operands = (1,)


@register("BiasSplitGelu", domain=MICROSOFT)
class Gated(Typed):
    """One half of each row gates the other."""

    def shape(self, ctx: Context, x: TensorType, other: TensorType | None = None) -> Shape:
        return replaced(x.shape, -1, divided(ctx, x.shape[-1], 2, "the last axis"))


@register("SwiGLU", domain=MICROSOFT)
class GatedOrPaired(Gated):
    def shape(self, ctx: Context, x: TensorType, other: TensorType | None = None) -> Shape:
        return super().shape(ctx, x) if other is None else x.shape


@register(domain=MICROSOFT)
class LinearAttentionGate(Typed):
    operands = (0,)

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [x.shape] * 2


@register("ComplexMul", "ComplexMulConj", domain=MICROSOFT)
class ComplexProduct(Typed):
    def shape(self, ctx: Context, a: TensorType, b: TensorType) -> Shape:
        return ctx.broadcast(a.shape, b.shape)


@register(domain=MICROSOFT)
class IsAllFinite(Typed):
    dtypes = (dtypes.BOOL,)

    def shape(self, ctx: Context, *inputs: TensorType) -> Shape:
        return ()


@register(domain=MICROSOFT)
class ExpandDims(Typed):
    view = View.FLAT

    def shape(self, ctx: Context, x: TensorType, axis: TensorType) -> Shape:
        at = normal_axis(axis.ints()[0], x.rank + 1)
        return *x.shape[:at], 1, *x.shape[at:]


@register(domain=MICROSOFT)
class TorchEmbedding(Typed):
    operands = (0, 1)

    def shape(self, ctx: Context, table: TensorType, indices: TensorType) -> Shape:
        return *indices.shape, *table.shape[1:]


@register("Range", domain=MICROSOFT)
class RangeWithOptionalStep(Range):
    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        return super().infer(ctx, *(*inputs, TensorType.vector([1]))[:3])


@register("MemcpyFromHost", "MemcpyToHost")
class Memcpy(Op):
    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x


@register(domain="com.microsoft.nchwc")
class ReorderInput(Typed):
    """Channels are stored in blocks as wide as the processor's vectors, and padded to fill them.

    A block holds 8 floats or 16. The importer sets `block` from the file's convolutions.
    """

    def shape(self, ctx: Context, x: TensorType) -> Sequence[Dim]:
        batch, *sizes = x.shape
        channels = sizes.pop(-1 if self.attrs.get("channels_last") else 0)
        block = self.attrs.get("block", 16)
        return batch, dims.ceil_divide(channels, block) * block, *sizes


@register(domain="com.microsoft.nchwc")
class ReorderOutput(Typed):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        batch, _, *sizes = x.shape
        channels = self.attrs["channels"]
        return (
            (batch, *sizes, channels)
            if self.attrs.get("channels_last")
            else (batch, channels, *sizes)
        )
