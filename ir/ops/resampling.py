"""Operators that give an image, or any tensor, other extents: resizing, padding and tiling."""

import functools
from collections.abc import Sequence
from typing import Any

from liverange.ir import dtypes, scalars
from liverange.ir.ops.base import Conflict, Context, normal_axis, register, replaced
from liverange.ir.ops.elementwise import stored_as
from liverange.ir.ops.typed import Typed, divided, ranked, size_in, sizes_in
from liverange.ir.ops.windows import Spatial
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType


def _axes(chosen: Sequence[int] | None, rank: int) -> list[int]:
    return [normal_axis(axis, rank) for axis in chosen or range(rank)]


def _with_sizes(ctx: Context, x: Shape, axes: Sequence[int], sizes: Sequence[Dim | None]) -> Shape:
    changed = dict(zip(axes, sizes))
    return ctx.shape(changed.get(axis, size) for axis, size in enumerate(x))


def _times(size: Dim, scale: Scalar) -> Scalar:
    """Runtimes scale sizes in float32, which can fall just short of a whole number."""
    return stored_as(scalars.multiply(size, scale), dtypes.FLOAT32)


def _is_given(x: TensorType | None) -> bool:
    """Older opsets omit an input by passing an empty tensor."""
    return x is not None and x.known_shape != (0,)


@register("Resize", domain="com.ms.internal.nhwc")
@register()
class Resize(Typed):
    rounds = True

    def shape(
        self,
        ctx: Context,
        x: TensorType,
        region: TensorType | None = None,
        scales: TensorType | None = None,
        sizes: TensorType | None = None,
    ) -> Shape:
        axes = _axes(self.attrs.get("axes"), x.rank)
        old = [x.shape[axis] for axis in axes]
        if sizes is not None and _is_given(sizes):
            return _with_sizes(ctx, x.shape, axes, self._fitted(old, sizes_in(sizes, len(axes))))
        factors = self._factors(region if self.opset < 11 else scales, len(axes))
        new = [
            size if by == 1 else scalars.floor(_times(size, by)) for size, by in zip(old, factors)
        ]
        return _with_sizes(ctx, x.shape, axes, new)

    def _factors(self, scales: TensorType | None, count: int) -> Sequence[Scalar]:
        if scales is None or not _is_given(scales):
            raise Conflict("it has neither scales nor sizes")
        if scales.small_shape is None:
            return (None,) * count
        if len(scales.elements()) != count:
            raise Conflict(f"it has {len(scales.elements())} scales for {count} axes")
        return scales.elements()

    def _fitted(self, old: Sequence[Dim], asked: Sequence[Dim | None]) -> Sequence[Dim | None]:
        policy = self.attrs.get("keep_aspect_ratio_policy", "stretch")
        if policy == "stretch":
            return asked
        # Rounding keeps order, so the choice among the scales can wait until after it.
        pick = scalars.smaller if policy == "not_larger" else scalars.larger
        scales = [stored_as(scalars.divide(*pair), dtypes.FLOAT32) for pair in zip(asked, old)]
        return [
            scalars.floor(functools.reduce(pick, (_nearest(_times(size, by)) for by in scales)))
            for size in old
        ]


def _nearest(value: Scalar) -> Scalar:
    return scalars.floor(scalars.add(value, 0.5))


@register("Upsample", domain="com.microsoft.nchwc")
@register()
class Upsample(Resize):
    def shapes(self, ctx: Context, x: TensorType, scales: TensorType | None = None) -> list[Shape]:
        if scales is None:
            oldest = 1, 1, self.attrs.get("height_scale"), self.attrs.get("width_scale")
            scales = TensorType.vector(self.attrs.get("scales", oldest), dtypes.FLOAT32)
        return [self.shape(ctx, x, scales, scales)]


@register("Pad", domain="com.microsoft")
@register()
class Pad(Typed):
    def shape(
        self,
        ctx: Context,
        x: TensorType,
        pads: TensorType | None = None,
        fill: TensorType | None = None,
        axes: TensorType | None = None,
    ) -> Shape:
        if axes is not None and axes.value is None and _is_given(axes):
            return ctx.shape(None for _ in x.shape)
        chosen = _axes(None if axes is None else axes.ints(), x.rank)
        sizes: list[Dim | None] = []
        for axis, (before, after) in zip(chosen, self._margins(pads, len(chosen))):
            size = None if before is None or after is None else x.shape[axis] + before + after
            if size is not None and size != x.shape[axis]:
                ctx.require_at_least(size, 0, f"it crops more than axis {axis} has")
            sizes.append(size)
        return _with_sizes(ctx, x.shape, chosen, sizes)

    def _margins(self, pads: TensorType | None, count: int) -> list[tuple[Any, Any]]:
        if pads is None:
            pads = TensorType.vector(self.attrs.get("pads") or self.attrs.get("paddings", ()))
        ends = sizes_in(pads, 2 * count)
        return list(zip(ends[:count], ends[count:]))

    def values(self, x: TensorType, *rest: TensorType | None) -> Any:
        pads, fill, axes = (*rest, None, None, None)[:3]
        if x.rank != 1 or axes is not None or self.attrs.get("mode", "constant") != "constant":
            return None
        ((before, after),) = self._margins(pads, 1)
        if not all(isinstance(end, int) and end >= 0 for end in (before, after)):
            return None
        value = self.attrs.get("value", 0) if fill is None else (fill.value or (None,))[0]
        return (value,) * before + x.elements() + (value,) * after


@register()
class CenterCropPad(Typed):
    def shape(self, ctx: Context, x: TensorType, sizes: TensorType) -> Shape:
        axes = _axes(self.attrs.get("axes"), x.rank)
        return _with_sizes(ctx, x.shape, axes, sizes_in(sizes, len(axes)))


@register()
class Tile(Typed):
    def shape(
        self, ctx: Context, x: TensorType, repeats: TensorType, axis: TensorType | None = None
    ) -> Shape:
        if axis is not None:  # The first version repeats along one axis.
            (along,) = axis.ints()
            return replaced(x.shape, along, x.shape[along] * size_in(ctx, repeats))
        counts = ctx.shape(sizes_in(repeats, x.rank))
        return tuple(size * count for size, count in zip(x.shape, counts))

    def values(self, x: TensorType, repeats: TensorType, axis: TensorType | None = None) -> Any:
        import numpy as np

        known = repeats.value and all(isinstance(count, int) for count in repeats.value)
        return np.tile(x.array(), repeats.ints()) if known and axis is None else None


@register("DepthToSpace", domain="com.ms.internal.nhwc")
@register()
class DepthToSpace(Spatial):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        block = self.attrs["blocksize"]
        batch, channels, sizes = self.split(x)
        channels = divided(ctx, channels, block ** len(sizes), "the channels")
        return self.join(batch, channels, [size * block for size in sizes])


@register("SpaceToDepth", domain="com.ms.internal.nhwc")
@register()
class SpaceToDepth(Spatial):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        block = self.attrs["blocksize"]
        batch, channels, sizes = self.split(x)
        smaller = [divided(ctx, size, block, "each spatial size") for size in sizes]
        return self.join(batch, channels * block ** len(sizes), smaller)


@register("GridSample", domain="com.microsoft")
@register("GridSample", domain="com.ms.internal.nhwc")
@register()
class GridSample(Spatial):
    def shape(self, ctx: Context, x: TensorType, grid: TensorType) -> Shape:
        batch, channels, _ = self.split(x)
        batch = ctx.same(batch, ranked(grid, x.rank)[0], "the image and the grid differ in batch")
        return self.join(batch, channels, grid.shape[1:-1])


@register()
class AffineGrid(Typed):
    def shape(self, ctx: Context, theta: TensorType, image: TensorType) -> Shape:
        sizes = image.sizes()[2:]
        return ranked(theta, 3)[0], *ctx.shape(sizes), len(sizes)


@register(domain="com.microsoft")
class UnfoldTensor(Typed):
    def shape(self, ctx: Context, x: TensorType) -> Shape:
        axis, width = normal_axis(self.attrs.get("dim", -1), x.rank), self.attrs["size"]
        ctx.require_at_least(x.shape[axis], width, "its input is smaller than its window")
        count = (x.shape[axis] - width) // self.attrs.get("step", 1) + 1
        return *replaced(x.shape, axis, count), width
