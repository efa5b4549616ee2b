"""Operators that keep as many elements as their data says. Each size gets a symbol and a bound."""

from collections.abc import Sequence
from typing import Any

from liverange.ir import dtypes
from liverange.ir.ops.base import Context, normal_axis, register, replaced
from liverange.ir.ops.typed import Typed, ranked
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import TensorType


def _is_concrete(x: TensorType) -> bool:
    return x.value is not None and all(isinstance(e, int | float) for e in x.value)


def _count_true(ctx: Context, elements: Sequence[Scalar] | None, bound: Dim) -> Dim:
    if elements is None:
        return ctx.unknown(bound)
    sizes = [e if isinstance(e, dims.Expr) else None for e in elements]
    certain = sum(bool(e) for e in elements if isinstance(e, int | float))
    on_shapes = sum(1 - dims.is_equal(size, 0) for size in sizes if size is not None)
    unsure = sum(not isinstance(e, int | float | dims.Expr) for e in elements)
    return certain + on_shapes + ctx.unknown(unsure)


@register()
class NonZero(Typed):
    dtypes = (dtypes.INT64,)

    def shape(self, ctx: Context, x: TensorType) -> Shape:
        # ONNX Runtime treats a scalar as a vector, where the specification gives no row.
        return max(x.rank, 1), _count_true(ctx, x.value, x.size)

    def values(self, x: TensorType) -> Any:
        import numpy as np

        return np.array(np.atleast_1d(x.array()).nonzero()) if _is_concrete(x) else None


@register()
class Compress(Typed):
    def shape(self, ctx: Context, x: TensorType, condition: TensorType) -> Shape:
        whole = x.shape if "axis" in self.attrs else (x.size,)
        axis = normal_axis(self.attrs.get("axis", 0), len(whole))
        size, elements = whole[axis], condition.value
        if elements is not None and isinstance(size, int):
            elements = elements[:size]
        bound = size if condition.known_shape is None else dims.minimum(size, condition.size)
        return replaced(whole, axis, dims.minimum(_count_true(ctx, elements, bound), size))

    def values(self, x: TensorType, condition: TensorType) -> Any:
        if not _is_concrete(condition):
            return None
        axis = self.attrs.get("axis")
        size = len(x.elements()) if axis is None else x.array().shape[axis]
        return x.array().compress(condition.ints()[:size], axis)


def _distinct(ctx: Context, size: Dim) -> Dim:
    return ctx.unknown(size, low=1 if dims.less_equal(1, size) else 0)


@register()
class Unique(Typed):
    dtypes = (0, dtypes.INT64)

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        whole = x.shape if "axis" in self.attrs else (x.size,)
        axis = normal_axis(self.attrs.get("axis", 0), len(whole))
        if len(whole) == 1 and _is_concrete(x):
            count: Dim = len(set(x.elements()))
        else:
            count = _distinct(ctx, whole[axis])
        return [replaced(whole, axis, count), (count,), (whole[axis],), (count,)]


@register("Unique", domain="com.microsoft")
class UniqueWithCounts(Typed):
    dtypes = (0, dtypes.INT64)
    required_outputs = 3

    def shapes(self, ctx: Context, x: TensorType) -> list[Shape]:
        count = _distinct(ctx, x.size)
        return [(count,), (x.size,), (count,)]


@register()
class NonMaxSuppression(Typed):
    dtypes = (dtypes.INT64,)
    operands = (1, 2)

    def shape(self, ctx: Context, scores: TensorType, limit: TensorType | None) -> Shape:
        if limit is None:  # The limit is 0 unless given.
            return 0, 3
        if scores.known_shape is None:
            return ctx.unknown(), 3
        batch, classes, boxes = ranked(scores, 3)
        most = limit.sizes()[0] if limit.value else None
        kept = boxes if most is None else dims.minimum(boxes, dims.maximum(most, 0))
        return ctx.unknown(batch * classes * kept), 3


@register(domain="com.microsoft")
class DynamicTimeWarping(Typed):
    """The cheapest path through a matrix, from corner to corner."""

    dtypes = (dtypes.INT32,)

    def shape(self, ctx: Context, costs: TensorType) -> Shape:
        rows, columns = ranked(costs, 2, 3)[-2:]
        return 2, dims.maximum(rows, columns) + ctx.unknown(dims.minimum(rows, columns) - 1)


@register(domain="com.microsoft")
class BifurcationDetector(Typed):
    """Gives the tokens so far with those of the predicted ones that hold, and an index."""

    operands = (1, 2, 3)
    required_outputs = 2

    def shapes(
        self, ctx: Context, tokens: TensorType, index: TensorType, predicted: TensorType | None
    ) -> list[Shape]:
        more = 0 if predicted is None else ctx.unknown(ranked(predicted, 1)[0], low=1)
        return [(ranked(tokens, 1)[0] + more,), index.shape]
