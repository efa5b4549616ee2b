"""Pooling over windows, whole images and regions, and its inverse."""

from liverange.ir import dtypes
from liverange.ir.graph import Node
from liverange.ir.ops.base import Context, register
from liverange.ir.ops.typed import Typed, ranked, sizes_in
from liverange.ir.ops.windows import Spatial, Window
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import TensorType


@register("AveragePool", "MaxPool", domain="com.microsoft.nchwc")
@register("AveragePool", "LpPool", "MaxPool", "QLinearAveragePool", domain="com.ms.internal.nhwc")
@register("MaxpoolWithMask", "NhwcMaxPool", "QLinearAveragePool", domain="com.microsoft")
@register("AveragePool", "LpPool", "MaxPool")
class Pool(Spatial):
    dtypes = (0, dtypes.INT64)
    operands = (0,)

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        batch, channels, sizes = self.split(x)
        windows = self.windows(self.attrs["kernel_shape"], len(sizes))
        counts = [self._count(ctx, *each) for each in zip(sizes, windows)]
        return [self.join(batch, channels, counts)] * 2

    def _count(self, ctx: Context, size: Dim, window: Window) -> Dim:
        if self.pads_to_same:
            # With dilation ONNX Runtime 1.32 gives less, and so fails ONNX's own tests.
            return dims.ceil_divide(size, window.stride)
        room = size + window.before + window.after - window.reach
        if isinstance(room, int) and -2 * window.stride < room < 0:
            # ONNX Runtime divides towards zero, and so accepts an input that is a little too small.
            # For a symbolic size that case is assumed away, which keeps a `max` out of later sizes.
            return 1 - (-room // window.stride)
        if not isinstance(room, int):
            ctx.assume_at_least(room, 0)
        if self.attrs.get("ceil_mode"):
            # A last window that would start in the padding is dropped, at every opset.
            room = dims.minimum(room + window.stride - 1, size + window.before - 1)
        ctx.require_at_least(room, 0, "its input is smaller than its window")
        return room // window.stride + 1

    def flops(self, node: Node) -> Dim:
        return node.writes[0].type.size * product(self.attrs["kernel_shape"])


@register("GlobalAveragePool", "GlobalMaxPool", domain="com.microsoft.nchwc")
@register("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", domain="com.ms.internal.nhwc")
@register("QLinearGlobalAveragePool", domain="com.microsoft")
@register("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
class GlobalPool(Spatial):
    operands = (0,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        batch, channels, sizes = self.split(x)
        return self.join(batch, channels, [1] * len(sizes))

    def flops(self, node: Node) -> Dim:
        return node.reads[0].type.size


@register("MaxUnpool", domain="com.ms.internal.nhwc")
@register()
class MaxUnpool(Spatial):
    operands = (0, 2)

    def shape(self, ctx: Context, x: TensorType, stated: TensorType | None) -> Shape:
        if stated is not None:
            return ctx.shape(sizes_in(stated, x.rank))
        batch, channels, sizes = self.split(x)
        windows = self.windows(self.attrs["kernel_shape"], len(sizes))
        spread = [(n - 1) * w.stride + w.reach - w.before - w.after for n, w in zip(sizes, windows)]
        return self.join(batch, channels, spread)


@register("MaxRoiPool", "RoiAlign")
class RegionPool(Typed):
    operands = (0, 1)

    def shape(self, ctx: Context, x: TensorType, regions: TensorType) -> Shape:
        stated = self.attrs.get("output_height", 1), self.attrs.get("output_width", 1)
        return ranked(regions, 2)[0], ranked(x, 4)[1], *self.attrs.get("pooled_shape", stated)


@register(domain="com.microsoft")
class CropAndResize(Typed):
    operands = (0, 1, 3)

    def shape(self, ctx: Context, x: TensorType, regions: TensorType, size: TensorType) -> Shape:
        return ranked(regions, 2)[0], ranked(x, 4)[1], *ctx.shape(sizes_in(size, 2))
