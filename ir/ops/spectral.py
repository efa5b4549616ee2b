"""Fourier transforms, their windows and mel filters. A last axis of 2 holds a complex number."""

from collections.abc import Sequence

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.base import Context, normal_axis, register, replaced
from liverange.ir.ops.typed import Inputs, Typed, ranked, size_in
from liverange.ir.symbolic.dims import Shape
from liverange.ir.tensors import TensorType


@register("BlackmanWindow", "HammingWindow", "HannWindow")
class SignalWindow(Typed):
    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [dtypes.dtype(self.attrs.get("output_datatype", 1))]

    def shape(self, ctx: Context, size: TensorType, *rest: TensorType) -> Shape:
        return (size_in(ctx, size),)


@register()
class MelWeightMatrix(SignalWindow):
    def shape(self, ctx: Context, size: TensorType, *rest: TensorType) -> Shape:
        return size_in(ctx, rest[0]) // 2 + 1, size_in(ctx, size)


@register()
class DFT(Typed):
    def shape(
        self,
        ctx: Context,
        x: TensorType,
        length: TensorType | None = None,
        axis: TensorType | None = None,
    ) -> Shape:
        default = self.attrs.get("axis", 1 if self.opset < 20 else -2)
        along = normal_axis(default if axis is None else axis.ints()[0], x.rank)
        given = None if length is None else size_in(ctx, length)
        if self.attrs.get("onesided") and self.attrs.get("inverse"):  # Back to a real signal.
            size = 2 * (x.shape[along] - 1) if given is None else given
            return *replaced(x.shape, along, size)[:-1], 1
        size = x.shape[along] if given is None else given
        bins = size // 2 + 1 if self.attrs.get("onesided") else size
        return *replaced(x.shape, along, bins)[:-1], 2


@register()
class STFT(Typed):
    def shape(
        self,
        ctx: Context,
        signal: TensorType,
        step: TensorType,
        window: TensorType | None = None,
        length: TensorType | None = None,
    ) -> Shape:
        batch, samples = ranked(signal, 2, 3)[:2]
        if window is not None and window.known_shape is not None:
            frame = window.size
        elif window is None and length is None:
            frame = samples
        else:
            frame = ctx.unknown(samples) if length is None else size_in(ctx, length, samples)
        ctx.require_at_least(samples, frame, "its signal is shorter than a frame")
        hop = step.sizes()[0] if step.value else None
        room = samples - frame
        frames = (ctx.unknown(room) if hop is None else room // hop) + 1
        return batch, frames, frame // 2 + 1 if self.attrs.get("onesided", 1) else frame, 2


@register("Irfft", "Rfft", domain="com.microsoft")
class OneSidedTransform(Typed):
    """Along the last axis. A spectrum has a further axis for the real and imaginary parts."""

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        if self.name == "Rfft":
            return *x.shape[:-1], x.shape[-1] // 2 + 1, 2
        return *x.shape[:-2], 2 * (x.shape[-2] - 1)
