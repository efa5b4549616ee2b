"""Operators that make a tensor from attributes or from sizes."""

import math

from liverange.ir import dtypes, scalars
from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Conflict, Context, Op, register
from liverange.ir.ops.elementwise import stored_as
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import TensorType, Undetermined

_LITERALS = {"int": dtypes.INT64, "float": dtypes.FLOAT32, "string": dtypes.STRING}


@register()
class Constant(Op):
    """Its output counts as a weight."""

    def infer(self, ctx: Context) -> TensorType:
        ((name, value),) = self.attrs.items()
        if isinstance(value, TensorType):
            return value
        dtype = _LITERALS[name.removeprefix("value_").removesuffix("s")]
        if isinstance(value, tuple):
            return TensorType.vector(value, dtype)
        return TensorType(dtype, ()).with_values([value])


@register()
class Shape(Op):
    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        if x.known_shape is None:
            return TensorType(dtypes.INT64, (ctx.unknown(),))
        sizes = x.shape[self.attrs.get("start", 0) : self.attrs.get("end")]
        # Exporters compare sizes with -1, so it must show that they are not negative.
        return TensorType.vector(dims.maximum(size, 0) for size in sizes)


@register()
class Size(Op):
    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return TensorType(dtypes.INT64, ()).with_values(None if x.known_shape is None else [x.size])


@register()
class ConstantOfShape(Op):
    def infer(self, ctx: Context, shape: TensorType) -> TensorType:
        fill: TensorType = self.attrs.get("value") or TensorType.vector([0.0], dtypes.FLOAT32)
        try:
            result = fill.like(ctx.shape(shape.sizes()))
        except Undetermined:
            return TensorType(fill.dtype, None)
        if fill.value is None or result.small_shape is None:
            return result
        return result.with_values(fill.value[:1] * math.prod(result.small_shape))


@register()
class Range(Op):
    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        start, limit, delta = ((x.value or (None,))[0] for x in inputs)
        if delta == 0:
            raise Conflict("its step is 0")
        span = scalars.subtract(limit, start)
        if inputs[0].dtype.kind == "float":
            span = stored_as(span, inputs[0].dtype)
        steps = scalars.ceil(scalars.divide(span, delta))
        result = inputs[0].like([ctx.unknown() if steps is None else dims.maximum(steps, 0)])
        if result.small_shape is None:
            return result
        offsets: list[Scalar] = [scalars.multiply(delta, i) for i in range(*result.small_shape)]
        return result.with_values([scalars.add(start, offset) for offset in offsets])


@register(domain=KERNELS)
class Fill(Op):
    """A tensor of `type` that holds `value`, or for a name such as "causal" that pattern."""

    def infer(self, ctx: Context) -> TensorType:
        kind: TensorType = self.attrs["type"]
        return kind

    def flops(self, node: Node) -> Dim:
        return 0
