"""Operators that give the same elements another shape or order."""

from typing import ClassVar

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
)
from liverange.ir.strides import Strides
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr, Shape, product
from liverange.ir.symbolic.facts import unless_empty
from liverange.ir.tensors import Tensor, TensorType, Undetermined


@register()
class Identity(Op):
    view: ClassVar[View | None] = View.FLAT

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.grad


@register(domain=KERNELS)
class Copy(Identity):
    """The same elements in storage of their own, as `contiguous()` gives for a strided view."""

    view = None


class Reshaping(Op):
    """The same elements in the same order."""

    view = View.FLAT

    def infer(self, ctx: Context, x: TensorType, how: TensorType | None = None) -> TensorType:
        try:
            return x.like(self.new_shape(ctx, x, how)).with_values(x.value)
        except Undetermined:
            return TensorType(x.dtype, None)

    def new_shape(self, ctx: Context, x: TensorType, how: TensorType | None) -> list[Dim]:
        raise NotImplementedError

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Reshape(shape=back.inputs[0].shape), back.grad)


@register()
class Reshape(Reshaping):
    def new_shape(self, ctx: Context, x: TensorType, how: TensorType | None) -> list[Dim]:
        asked = list(self.sizes("shape", how) or ())
        self._assume_sizes(ctx, asked, x.known_shape or ())
        if not self.attrs.get("allowzero"):
            kept = x.known_shape or (None,) * len(asked)
            asked = [kept[axis] if size == 0 else size for axis, size in enumerate(asked)]
        if asked.count(-1) > 1:
            raise Conflict("the new shape has -1 twice")
        open_axes = [axis for axis, size in enumerate(asked) if size in (None, -1)]
        if x.known_shape is None:
            return list(ctx.shape(None if size == -1 else size for size in asked))
        asked = [size and self._plainer(ctx, size, x) for size in asked]
        # The element count determines one unknown size: the -1 if there is one.
        settled = asked.index(-1) if -1 in asked else open_axes[-1] if open_axes else None
        shape = [1 if size is None or size == -1 else size for size in asked]
        for axis in open_axes:
            if axis != settled:  # Each is bounded by the remaining element count.
                shape[axis] = ctx.unknown(_quotient(x.size, product(shape) or 1))
        reason = f"it cannot take the shape {asked}, which may have a size frozen at export"
        given = product(shape)
        if settled is not None and given != 0:
            exact = dims.exact_quotient(x.size, given)
            shape[settled] = _quotient(x.size, given) if exact is None else exact
        gap = product(shape) - x.size
        if ctx.facts.are_assumed and isinstance(gap, Expr) and dims.equal(gap, 0) is False:
            ctx.constraints.append(((gap,), reason))  # It may run where assumptions do not hold.
        else:
            ctx.require_zero([gap], reason)
        return shape

    def _assume_sizes(self, ctx: Context, asked: list[Dim | None], own: Shape) -> None:
        """Assume that a computed entry is positive, since 0 and -1 have special meanings."""
        for axis, size in enumerate(asked):
            if isinstance(size, Expr) and (size,) != own[axis : axis + 1]:
                ctx.assume_at_least(
                    ctx.facts.simplify(size), 0 if self.attrs.get("allowzero") else 1
                )

    def _plainer(self, ctx: Context, size: Dim, x: TensorType) -> Dim:
        """Match an exporter's truncating division to an input size. They differ only if empty."""
        size = ctx.facts.simplify(size)
        plain = unless_empty(size, *x.shape)
        return ctx.same(plain, size, "its input is empty, and its new shape is for one that is not")


def _quotient(count: Dim, part: Dim) -> Dim:
    """Of two counts of elements, which are not negative although their expressions may be."""
    return count // (part if dims.less_equal(0, part) else dims.maximum(part, 1))


@register()
class Flatten(Reshaping):
    def new_shape(self, ctx: Context, x: TensorType, how: TensorType | None) -> list[Dim]:
        axis = self.attrs.get("axis", 1)
        axis = axis if axis == x.rank else normal_axis(axis, x.rank)
        return [product(x.shape[:axis]), product(x.shape[axis:])]


@register()
class Squeeze(Reshaping):
    def new_shape(self, ctx: Context, x: TensorType, how: TensorType | None) -> list[Dim]:
        axes = self.ints("axes", how)
        if not axes:
            if any(dims.equal(size, 1) is None for size in x.shape):
                raise Undetermined  # The rank depends on the binding.
            return [size for size in x.shape if not dims.equal(size, 1)]
        dropped = {normal_axis(axis, x.rank) for axis in axes}
        for axis in sorted(dropped):
            ctx.same(x.shape[axis], 1, f"axis {axis} must have size 1")
        return [size for axis, size in enumerate(x.shape) if axis not in dropped]


@register()
class Unsqueeze(Reshaping):
    def new_shape(self, ctx: Context, x: TensorType, how: TensorType | None) -> list[Dim]:
        axes = self.ints("axes", how) or ()
        shape = list(x.shape)
        for axis in sorted(normal_axis(axis, x.rank + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return shape


@register()
class Transpose(Op):
    view = View.STRIDED

    def permutation(self, rank: int) -> tuple[int, ...]:
        return tuple(self.attrs.get("perm") or reversed(range(rank)))

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        if x.known_shape is None:
            return x.like(ctx.shape(None for _ in self.attrs["perm"]) if self.attrs else None)
        order = self.permutation(x.rank)
        if sorted(order) != list(range(x.rank)):
            raise Conflict(f"perm {list(order)} does not order {x.rank} axes")
        result = x.like(x.shape[axis] for axis in order)
        return result.with_values(x.array().transpose(order)) if x.value else result

    def strides(self, node: Node, given: Strides) -> Strides:
        return tuple(given[axis] for axis in self.permutation(len(given)))

    def gradient(self, back: Backward, index: int) -> Tensor:
        order = self.permutation(back.grad.type.rank)
        return back.emit(Transpose(perm=tuple(map(order.index, range(len(order))))), back.grad)


@register()
class Expand(Op):
    view = View.STRIDED

    def infer(self, ctx: Context, x: TensorType, shape: TensorType | None = None) -> TensorType:
        try:
            asked = ctx.shape(self.sizes("shape", shape) or ())
            result = x.like(ctx.broadcast(x.shape, asked))
        except Undetermined:
            return TensorType(x.dtype, None)
        if x.value is None or result.small_shape is None:
            return result
        import numpy as np

        return result.with_values(np.broadcast_to(x.array(), result.small_shape))

    def strides(self, node: Node, given: Strides) -> Strides:
        """An axis that is repeated has a stride of 0."""
        before, after = node.reads[0].shape, node.writes[0].shape
        added = len(after) - len(before)
        sizes = zip(before, after[added:], given)
        kept = (stride if old == new else 0 if old == 1 else None for old, new, stride in sizes)
        return (*[0] * added, *kept)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.grad
