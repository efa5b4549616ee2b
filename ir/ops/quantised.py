"""Quantising, dequantising and packing, and operators that work on quantised tensors."""

from collections.abc import Sequence
from typing import ClassVar

from liverange.ir import dtypes
from liverange.ir.dtypes import FLOAT32, INT8, INT32, INT64, UINT8, DType
from liverange.ir.ops.base import Context, normal_axis, register, replaced
from liverange.ir.ops.reduce import Reduce
from liverange.ir.ops.slicing import Concat
from liverange.ir.ops.typed import Inputs, Operands, Typed, nth, present, size_in
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType


@register("QuantizeLinear", domain="com.microsoft")
@register()
class QuantizeLinear(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        zero = nth(inputs, 2)
        return [zero.dtype if zero else dtypes.dtype(self.attrs.get("output_dtype") or UINT8)]


@register("DequantizeLinear", domain="com.microsoft")
@register()
class DequantizeLinear(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("output_dtype") or present(inputs[1]).dtype)]


@register()
class DynamicQuantizeLinear(Typed):
    required_outputs = 3

    def infer(self, ctx: Context, x: TensorType) -> list[TensorType]:
        return [x.like(dtype=UINT8), TensorType(FLOAT32, ()), TensorType(UINT8, ())]


@register()
class DequantizePacked(Typed):
    def infer(self, ctx: Context, x: TensorType) -> list[TensorType]:
        return [x.like(self.attrs["shape"], dtypes.dtype(self.attrs.get("output_dtype", 1)))]


@register()
class BitCast(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs["to"])]


@register()
class Pack(Typed):
    """Codes of a few bits, or groups of digits, stored end to end in words."""

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("output_type", UINT8))]

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        axis, group = (
            normal_axis(self.attrs.get("axis", -1), x.rank),
            self.attrs.get("group_size", 1),
        )
        # A group's index must fit an int64, so a longer one is wrong, and not worth a huge power.
        bits = self.attrs.get("bits") or (self.attrs["radix"] ** min(group, 64) - 1).bit_length()
        word = self.output_dtypes([x])[0].bits
        words = dims.ceil_divide(dims.ceil_divide(x.shape[axis], group) * bits, word)
        return replaced(x.shape, axis, words)


@register()
class Unpack(Typed):
    dtypes = (UINT8,)

    def shape(self, ctx: Context, x: TensorType, count: TensorType) -> Shape:
        return replaced(x.shape, self.attrs.get("axis", -1), size_in(ctx, count))


@register(domain="com.microsoft")
class GatherBlockQuantized(Typed):
    dtypes = (2,)
    operands = (0, 1)

    def shape(self, ctx: Context, data: TensorType, indices: TensorType) -> Shape:
        # Bytes hold several values each, along the last axis.
        packed = 8 // self.attrs.get("bits", 4) if data.dtype == UINT8 else 1
        whole = replaced(data.shape, -1, data.shape[-1] * packed)
        return replaced(whole, self.attrs.get("gather_axis", 0), *indices.shape)


@register(domain="com.microsoft")
class GatherPacked(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("output_dtype", 1))]

    def shape(self, ctx: Context, data: TensorType, indices: TensorType) -> Shape:
        return *indices.shape, self.attrs["K"]


@register("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", domain="com.microsoft")
@register("QOrderedGelu", "QOrderedLayerNormalization", domain="com.microsoft")
class QuantisedFunction(Typed):
    """The same shape and dtype, under another scale."""


@register("QLinearAdd", "QLinearMul", domain="com.microsoft")
class QuantisedElementwise(Typed):
    operands: ClassVar[Operands] = (0, 3)
    in_place = True

    def shape(self, ctx: Context, *operands: TensorType) -> Shape:
        return ctx.broadcast(*(x.shape for x in operands))


@register(domain="com.microsoft")
class QLinearWhere(QuantisedElementwise):
    dtypes = (1,)
    operands = (0, 1, 4)


@register(domain="com.microsoft")
class MulInteger(QuantisedElementwise):
    dtypes = (INT32,)
    operands = (0, 2)


@register(domain="com.microsoft")
class QLinearConcat(Typed):
    """After the result's scale and zero point, each part comes with its own two."""

    dtypes = (1,)

    def shape(self, ctx: Context, *inputs: TensorType) -> Sequence[Dim]:
        return Concat(**self.attrs).infer(ctx, *inputs[2::3]).shape


@register(domain="com.microsoft")
class QLinearReduceMean(Typed):
    operands = (0,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        return Reduce(**self.attrs).infer(ctx, x).shape


@register(domain="com.microsoft")
class ReduceSumInteger(QLinearReduceMean):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(f"{present(inputs[0]).dtype.kind}32")]


@register(domain="com.microsoft")
class QuantizeWithOrder(Typed):
    dtypes = (INT8,)


@register(domain="com.microsoft")
class DequantizeWithOrder(BitCast):
    """`to` is the dtype of the result."""


@register(domain="com.microsoft")
class QuantizeBFP(Typed):
    """Gives bytes in a format that the hardware chooses, and the shape and strides to restore."""

    dtypes = (UINT8, INT64)
    required_outputs = 3

    def infer(self, ctx: Context, x: TensorType) -> list[TensorType]:
        data = TensorType(UINT8, (ctx.unknown(x.nbytes),))
        return [data, TensorType.vector(x.shape), TensorType(INT64, (x.rank,))]


@register(domain="com.microsoft")
class DequantizeBFP(Typed):
    operands = (1,)

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("dtype", 1))]

    def shape(self, ctx: Context, shape: TensorType) -> Shape:
        return ctx.shape(shape.sizes())
