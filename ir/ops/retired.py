"""Experimental operators of opsets 1 to 9, which ONNX dropped and ONNX Runtime still reads."""

from typing import Any

from liverange.ir import dtypes
from liverange.ir.ops.base import Context, register
from liverange.ir.ops.typed import Typed, ranked
from liverange.ir.symbolic.dims import Shape
from liverange.ir.tensors import TensorType


@register()
class Crop(Typed):
    """Without a `scale`, which is the size to keep, it cuts off its borders."""

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        batch, channels, *sizes = ranked(x, 4)
        left, top, right, bottom = self.attrs["border"]
        inner = sizes[0] - top - bottom, sizes[1] - left - right
        kept = self.attrs.get("scale") or inner
        for size, margin, within, length in zip(sizes, (top, left), inner, kept):
            ctx.require_at_least(within, 0, "its borders are wider than its input")
            ctx.require_at_least(size - margin, length, "it keeps more than its input has")
        return batch, channels, *kept


@register("Scale")
class Scaled(Typed):
    in_place = True


@register()
class GRUUnit(Typed):
    """The next hidden state, which is shaped like the last."""


@register()
class GivenTensorFill(Typed):
    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> list[TensorType]:
        shape = self.attrs.get("shape")
        if shape is None and inputs:
            given = (
                ctx.shape(inputs[0].sizes())
                if self.attrs.get("input_as_shape")
                else inputs[0].shape
            )
            shape = (*given, *self.attrs.get("extra_shape", ()))
        return [TensorType(inputs[0].dtype if inputs else dtypes.FLOAT32, shape)]
