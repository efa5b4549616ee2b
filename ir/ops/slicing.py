"""Taking tensors apart along an axis, and joining them."""

from typing import Any

from liverange.ir.graph import Node
from liverange.ir.ops.base import (
    KERNELS,
    Backward,
    Conflict,
    Context,
    Op,
    View,
    normal_axis,
    register,
    replaced,
)
from liverange.ir.ops.sources import Fill
from liverange.ir.ops.typed import divided
from liverange.ir.strides import Strides
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor, TensorType, Undetermined

# Exporters write "to the end" as the largest int32 or int64.
_ENDLESS = 2**31 - 1


def _position(index: Dim, size: Dim, least: int) -> Dim:
    """Where an index lands: counted from the end if negative, and clamped to the axis."""
    most = size + least
    if isinstance(index, int) and not isinstance(size, int) and abs(index) >= _ENDLESS:
        return most if index > 0 else least
    from_start = index if index == 0 and not least else dims.minimum(index, most)
    from_end = dims.maximum(index + size, least)
    return dims.select(dims.is_less(index, 0), from_end, from_start)


def slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if step == 0:
        raise Conflict("a step is 0")
    if dims.less_equal(step, -1):
        if end in (_ENDLESS, 2**63 - 1):  # To ONNX Runtime they mean "to the end" either way.
            end = -1 - _ENDLESS
        span = dims.maximum(_position(start, size, -1), 0) - _position(end, size, -1)
        return dims.ceil_divide(dims.maximum(dims.minimum(span, size), 0), -step)
    return dims.ceil_divide(_span(size, start, end), step)


def _span(size: Dim, start: Dim, end: Dim) -> Dim:
    """From `start` to `end`. It names the size once where it can, so slices in a row stay short."""
    is_open = isinstance(end, int) and end >= _ENDLESS and not isinstance(size, int)
    if isinstance(start, int) and abs(start) < _ENDLESS and isinstance(end, int):
        left = size - start if start >= 0 else dims.minimum(size, -start)
        if is_open or -_ENDLESS < end < 0:
            span = left if is_open else left + end
            return span if start <= 0 and is_open else dims.maximum(span, 0)
        if start >= 0 and 0 <= end < _ENDLESS:
            return dims.maximum(dims.minimum(size, end) - start, 0)
    span = _position(end, size, 0) - _position(start, size, 0)
    if isinstance(start, int) and -_ENDLESS < start < 0 and _position(end, size, 0) == size:
        return dims.minimum(size, -start)
    return span if span == size else dims.maximum(span, 0)


@register("DynamicSlice")
@register()
class Slice(Op):
    view = View.STRIDED

    def infer(
        self,
        ctx: Context,
        x: TensorType,
        starts: TensorType | None = None,
        ends: TensorType | None = None,
        axes: TensorType | None = None,
        steps: TensorType | None = None,
    ) -> TensorType:
        if x.known_shape is None:
            return x.like()
        try:
            firsts, lasts = self.sizes("starts", starts) or (), self.sizes("ends", ends) or ()
            chosen = self.ints("axes", axes) or range(len(firsts))
            strides = self.sizes("steps", steps) or (1,) * len(firsts)
        except Undetermined:
            return x.like(ctx.unknown(size) for size in x.shape)
        shape = list(x.shape)
        cuts: list[Any] = [slice(None)] * x.rank
        followed = x.value is not None
        for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
            size = shape[normal_axis(axis, x.rank)]
            if start is None or end is None or step is None or dims.less_equal(0, step) is None:
                shape[axis] = ctx.unknown(size)
            else:
                shape[axis] = slice_length(size, start, end, step)
            followed &= all(isinstance(part, int) for part in (start, end, step))
            cuts[axis] = slice(start, end, step)
        values = x.array()[(*cuts, ...)] if followed else None
        agrees = values is not None and values.shape == tuple(shape)
        return x.like(shape).with_values(values if agrees else None)

    def strides(self, node: Node, given: Strides) -> Strides:
        axes, steps = (x.type if x else None for x in (*node.inputs, None, None, None, None)[3:5])
        strides = list(given)
        by = self.sizes("steps", steps) or ()
        for axis, step in zip(self.ints("axes", axes) or range(len(by)), by):
            stride = strides[axis]
            strides[axis] = None if stride is None or step is None else stride * step
        return tuple(strides)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(SliceGrad(of=self, shape=back.inputs[0].shape), back.grad)


@register(domain=KERNELS)
class SliceGrad(Op):
    """Zeros of `shape`, with the input where the slice `of` took it from."""

    def infer(self, ctx: Context, grad: TensorType) -> TensorType:
        return grad.like(self.attrs["shape"])


@register()
class Concat(Op):
    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        # Runtimes pass over an empty vector whatever the others' rank.
        parts = [x for x in inputs if x.known_shape != (0,)] or [inputs[0]]
        ranked = [x for x in parts if x.known_shape is not None]
        if not ranked:
            return parts[0].like()
        axis, shape = normal_axis(self.attrs.get("axis", 1), ranked[0].rank), list(ranked[0].shape)
        for x in ranked[1:]:
            if x.rank != len(shape):
                raise Conflict("the ranks differ")
            for i, size in enumerate(x.shape):
                if i != axis:
                    shape[i] = ctx.same(shape[i], size, f"axis {i} differs between the inputs")
        shape[axis] = dims.cancelled(dims.total(x.shape[axis] for x in ranked))
        if len(ranked) < len(parts):
            shape[axis] = shape[axis] + ctx.unknown()
        result = ranked[0].like(shape)
        if result.small_shape is None or any(x.small_shape is None for x in parts):
            return result
        import numpy as np

        return result.with_values(np.concatenate([x.array() for x in parts], axis))

    def gradient(self, back: Backward, index: int) -> Tensor:
        axis = self.attrs["axis"]
        sizes = tuple(x.shape[axis] for x in back.inputs)
        return back.emit_all(Split(axis=axis, split=sizes), back.grad)[index]


@register()
class Split(Op):
    view = View.STRIDED

    def infer(
        self, ctx: Context, x: TensorType, split: TensorType | None = None
    ) -> list[TensorType]:
        if x.known_shape is None:
            return [x.like()] * ctx.output_count
        axis = normal_axis(self.attrs.get("axis", 0), x.rank)
        sizes = self._part_sizes(ctx, x.shape[axis], split)
        parts = [x.like(replaced(x.shape, axis, size)) for size in sizes]
        if x.value is None or any(part.small_shape is None for part in parts):
            return parts
        import numpy as np

        arrays = np.split(x.array(), np.cumsum(np.array(sizes[:-1], dtype=int)), axis)
        return [part.with_values(array) for part, array in zip(parts, arrays)]

    def strides(self, node: Node, given: Strides) -> Strides:
        return given

    def _part_sizes(self, ctx: Context, whole: Dim, split: TensorType | None) -> list[Dim]:
        asked = self.sizes("split", split)
        if not asked:
            count = self.attrs.get("num_outputs", ctx.output_count)
            if ctx.output_count and count != ctx.output_count:
                raise Conflict(f"num_outputs is {count}, but it has {ctx.output_count} outputs")
            if self.opset < 18:
                return [divided(ctx, whole, count, "the axis")] * count
            each = dims.ceil_divide(whole, count)
            ctx.require_at_least(whole, each * (count - 1), f"it is too short for {count} parts")
            return [each] * (count - 1) + [whole - each * (count - 1)]
        sizes = [ctx.unknown(whole) if size is None else size for size in asked]
        if None not in asked:
            ctx.same(dims.total(sizes), whole, f"the parts {sizes} do not add up to the axis")
        return sizes

    def gradient(self, back: Backward, index: int) -> Tensor:
        parts = [
            grad or back.emit(Fill(type=output.type.like(), value=0.0))
            for grad, output in zip(back.grads, back.outputs)
        ]
        return back.emit(Concat(axis=self.attrs.get("axis", 0)), *parts)
