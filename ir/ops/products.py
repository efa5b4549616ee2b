"""Matrix products that are no plain einsum: quantised, fused or grouped."""

from collections.abc import Sequence
from typing import ClassVar

from liverange.ir import dtypes
from liverange.ir.dtypes import FLOAT32, INT32, DType
from liverange.ir.graph import Node
from liverange.ir.ops.base import Conflict, Context, register
from liverange.ir.ops.einsum import MatMul
from liverange.ir.ops.typed import Inputs, Operands, Typed, nth, ranked, sizes_in
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import TensorType

MICROSOFT = "com.microsoft"


@register("DynamicQuantizeMatMul", "FusedGemm", "GemmFastGelu", domain=MICROSOFT)
@register("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", domain=MICROSOFT)
class Product(Typed):
    """A MatMul of two of its inputs, each perhaps transposed."""

    operands: ClassVar[Operands] = (0, 1)

    def shape(self, ctx: Context, a: TensorType, b: TensorType) -> Shape:
        left, right = a.like(self._turned(a.shape, "A")), b.like(self._turned(b.shape, "B"))
        return MatMul().infer(ctx, left, right).shape

    def _turned(self, shape: Shape, side: str) -> Shape:
        if len(shape) > 2 and self.attrs.get(f"transBatch{side}"):
            shape = (*shape[1:-1], shape[0], shape[-1])
        if len(shape) > 1 and self.attrs.get(f"trans{side}"):
            shape = (*shape[:-2], shape[-1], shape[-2])
        return shape

    def flops(self, node: Node) -> Dim:
        return 2 * node.writes[0].type.size * self._turned(self.operand_shapes(node)[0], "A")[-1]


@register("MatMulInteger16", domain=MICROSOFT)
@register()
class MatMulInteger(Product):
    dtypes = (INT32,)


@register(domain=MICROSOFT)
class MatMulIntegerToFloat(Product):
    dtypes = (2,)


@register()
class QLinearMatMul(Product):
    dtypes = (7,)
    operands = (0, 3)


@register(domain=MICROSOFT)
class QOrderedMatMul(Product):
    operands = (0, 2)


@register(domain=MICROSOFT)
class QGemm(Product):
    operands = (0, 3)

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        zero = nth(inputs, 8)
        return [FLOAT32 if zero is None else zero.dtype]


@register(domain=MICROSOFT)
class GemmFloat8(Product):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("dtype", 1))]


@register("MatMulBnb4", "MatMulNBits", "MatMulNBitsQLoRA", "MatMulPacked", domain=MICROSOFT)
class Projection(Typed):
    """`K` features to `N`, through a weight whose own shape is that of its packing."""

    operands: ClassVar[Operands] = (0,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        inner, outer = self.attrs["K"], self.attrs["N"]
        if not self.attrs.get("transB", 1):
            inner, outer = outer, inner
        return _projected(ctx, x, inner, outer)

    def flops(self, node: Node) -> Dim:
        return 2 * node.reads[0].type.size * node.writes[0].shape[-1]


def _projected(ctx: Context, x: TensorType, inner: Dim, outer: Dim) -> Shape:
    if not x.rank:
        raise Conflict("its input is a scalar")
    ctx.same(x.shape[-1], inner, f"its weights take {inner} features")
    return *x.shape[:-1], outer


@register("MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight", domain=MICROSOFT)
class RowProjection(Projection):
    """The weight has a row for each output feature."""

    operands = (0, 1)

    def shapes(self, ctx: Context, x: TensorType, weight: TensorType) -> list[Shape]:
        return [(*x.shape[:-1], ranked(weight, 2)[0])]


@register(domain=MICROSOFT)
class MatMulNBitsMlp(Projection):
    """A gate and an up projection at once. The second output is the residual sum."""

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        return [self.shape(ctx, x), x.shape]

    def flops(self, node: Node) -> Dim:
        return 2 * super().flops(node)


@register(domain=MICROSOFT)
class MatMulNBitsQkv(Typed):
    """The three projections before attention, and the residual sum."""

    operands = (0,)
    required_outputs = 3

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        widths = (self.attrs[name] for name in ("Nq", "Nkv", "Nkv"))
        return [*(_projected(ctx, x, self.attrs["K"], width) for width in widths), x.shape]

    def flops(self, node: Node) -> Dim:
        width: int = self.attrs["Nq"] + 2 * self.attrs["Nkv"]
        return 2 * node.reads[0].type.size * width


@register()
class GroupedMatMul(Typed):
    """Each row times each of the experts' matrices that are chosen for it."""

    operands = (0, 1, 2)

    def shape(self, ctx: Context, x: TensorType, weights: TensorType, chosen: TensorType) -> Shape:
        _, inner, outer = ranked(weights, 3)
        if self.attrs.get("transB"):
            inner, outer = outer, inner
        rows, count = ranked(chosen, 2)
        ctx.same(ranked(x, 2)[1], inner, f"its weights take {inner} features")
        return ctx.same(x.shape[0], rows, "the tokens and their choices differ"), count, outer

    def flops(self, node: Node) -> Dim:
        return 2 * node.writes[0].type.size * node.reads[0].shape[1]


@register(domain=MICROSOFT)
class CDist(Typed):
    def shape(self, ctx: Context, a: TensorType, b: TensorType) -> Shape:
        ctx.same(ranked(a, 2)[1], ranked(b, 2)[1], "the points differ in their features")
        return a.shape[0], b.shape[0]

    def flops(self, node: Node) -> Dim:
        return 2 * product(node.writes[0].shape) * node.reads[0].shape[1]


@register()
class Det(Typed):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        ctx.same(x.shape[-1], x.shape[-2], "its matrices are not square")
        return x.shape[:-2]


@register(domain=MICROSOFT)
class SparseToDenseMatMul(Product):
    dtypes = (1,)


@register(domain=MICROSOFT)
class MatMulFpQ4(Typed):
    """The weight is a row of bytes, and its shape an input of its own."""

    operands = (0, 2)

    def shape(self, ctx: Context, x: TensorType, weight_shape: TensorType) -> Shape:
        return _projected(ctx, x, *ctx.shape(sizes_in(weight_shape, 2)))
