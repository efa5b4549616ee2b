"""Convolutions: plain, transposed, quantised, fused, and with a state carried between calls."""

from typing import ClassVar

from liverange.ir import dtypes
from liverange.ir.graph import Node
from liverange.ir.ops.base import Conflict, Context, register
from liverange.ir.ops.typed import Operands, Typed, divided, ranked, sizes_in
from liverange.ir.ops.windows import Spatial, Window
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import TensorType, Undetermined


@register("Conv", domain="com.microsoft.nchwc")
@register("Conv", domain="com.ms.internal.nhwc")
@register("FusedConv", "NhwcFusedConv", domain="com.microsoft")
@register()
class Conv(Spatial):
    operands = (0, 1)

    def shape(self, ctx: Context, x: TensorType, weight: TensorType) -> Shape:
        batch, channels, sizes = self.split(x)
        filters, depth, kernel = self.filters(weight)
        # In the blocked layout, both channel counts are padded, and differently.
        if self.domain != "com.microsoft.nchwc":
            wanted = depth * self.attrs.get("group", 1)
            ctx.same(channels, wanted, f"its weights take {wanted} channels")
        windows = self.windows(kernel, len(sizes))
        return self.join(batch, filters, [self._count(ctx, *each) for each in zip(sizes, windows)])

    def filters(self, weight: TensorType) -> tuple[Dim, Dim, Shape]:
        """Their number, the channels that each reads, and their spatial sizes."""
        return weight.shape[0], weight.shape[1], weight.shape[2:]

    def _count(self, ctx: Context, size: Dim, window: Window) -> Dim:
        if self.pads_to_same:
            return dims.ceil_divide(size, window.stride)
        padded = size + window.before + window.after
        ctx.require_at_least(padded, window.reach, "its input is smaller than its kernel")
        return (padded - window.reach) // window.stride + 1

    def flops(self, node: Node) -> Dim:
        return 2 * node.writes[0].type.size * product(self.operand_shapes(node)[1][1:])


@register(domain="com.microsoft")
class NhwcConv(Conv):
    """The only one whose weights have their channels last too."""

    def filters(self, weight: TensorType) -> tuple[Dim, Dim, Shape]:
        return weight.shape[0], weight.shape[-1], weight.shape[1:-1]


@register()
class ConvInteger(Conv):
    dtypes = (dtypes.INT32,)


@register("QLinearConv", domain="com.microsoft")
@register("QLinearConv", domain="com.ms.internal.nhwc")
@register()
class QLinearConv(Conv):
    dtypes = (7,)
    operands = (0, 3)


@register()
class DeformConv(Conv):
    """Its offsets move the taps, and change no size."""


@register("ConvTranspose", domain="com.ms.internal.nhwc")
@register()
class ConvTranspose(Spatial):
    operands: ClassVar[Operands] = (0, 1)

    def shape(self, ctx: Context, x: TensorType, weight: TensorType) -> Shape:
        batch, channels, sizes = self.split(x)
        ctx.same(channels, weight.shape[0], f"its weights take {weight.shape[0]} channels")
        filters = weight.shape[1] * self.attrs.get("group", 1)
        windows = self.windows(weight.shape[2:], len(sizes))
        if stated := self.attrs.get("output_shape"):
            return self.join(batch, filters, stated[-len(sizes) :])
        extras = self.attrs.get("output_padding") or (0,) * len(sizes)
        spread = [self._spread(ctx, *each) for each in zip(sizes, windows, extras, strict=True)]
        return self.join(batch, filters, spread)

    def _spread(self, ctx: Context, size: Dim, window: Window, extra: int) -> Dim:
        whole = (size - 1) * window.stride + window.reach + extra
        if self.pads_to_same:  # Padding only takes away.
            return dims.minimum(size * window.stride, whole)
        left = whole - window.before - window.after
        ctx.require_at_least(left, 1, "its pads leave no output")
        return left

    def flops(self, node: Node) -> Dim:
        x, weight = self.operand_shapes(node)[:2]
        return 2 * product(x) * product(weight[1:])


@register(domain="com.ms.internal.nhwc")
class QLinearConvTranspose(ConvTranspose):
    dtypes = (7,)
    operands = (0, 3)


@register(domain="com.microsoft")
class ConvTransposeWithDynamicPads(ConvTranspose):
    operands = (0, 1, 2)

    def shapes(
        self, ctx: Context, x: TensorType, weight: TensorType, pads: TensorType | None
    ) -> list[Shape]:
        attrs = self.attrs if pads is None else self.attrs | {"pads": pads.ints()}
        return [ConvTranspose(self.opset, **attrs).shape(ctx, x, weight)]


@register()
class Col2Im(Spatial):
    def shape(self, ctx: Context, x: TensorType, image: TensorType, block: TensorType) -> Shape:
        batch, rows, _ = ranked(x, 3)
        sizes = image.sizes()
        taps = product(ctx.shape(sizes_in(block, len(sizes))))
        return batch, divided(ctx, rows, taps, "axis 1"), *ctx.shape(sizes)


@register("CausalConvWithState", domain="com.microsoft")
@register()
class CausalConvWithState(Typed):
    """A depthwise convolution that also gives the history that its next call needs."""

    operands = (0, 1, 3)
    required_outputs = 2

    def shapes(
        self, ctx: Context, x: TensorType, weight: TensorType, past: TensorType | None
    ) -> list[Shape]:
        width = self.attrs.get("input_channels")
        result = (*x.shape[:-1], width) if width else x.shape
        state = self._first_state(result, weight) if past is None else past.shape
        captured = (x.shape[0], self.attrs.get("state_update_capacity", 0), weight.shape[0])
        return [result, state, captured]

    def _first_state(self, x: Shape, weight: TensorType) -> Shape:
        if len(x) < 3:
            raise Conflict("its input lacks an axis for the batch, the channels or time")
        if self.attrs.get("state_channels_last", -1) != -1:
            raise Undetermined
        needed = (weight.shape[-1] - 1) * self.attrs.get("dilation", 1)
        length = self.attrs.get("state_length") or needed
        state = (x[0], length, *x[2:]) if self.attrs.get("channels_last") else (*x[:-1], length)
        return (self.attrs["state_window"], *state) if self.attrs.get("state_window") else state

    def flops(self, node: Node) -> Dim:
        return 2 * node.writes[0].type.size * product(node.reads[1].shape[1:])


@register(domain="com.microsoft")
class VarlenCausalConvWithState(Typed):
    """The same on the tokens of a whole batch, one sequence after another."""

    operands = (0, 4)
    required_outputs = 2

    def shapes(self, ctx: Context, x: TensorType, start: TensorType) -> list[Shape]:
        batch, channels, _ = ranked(start, 3)
        return [x.shape, start.shape, (batch, self.attrs.get("state_update_capacity", 0), channels)]
