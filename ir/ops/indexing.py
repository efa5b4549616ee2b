"""Reading and writing elements at given indices."""

from collections.abc import Callable
from typing import Any

from liverange.ir import dtypes, scalars
from liverange.ir.graph import Node
from liverange.ir.ops.base import Conflict, Context, normal_axis, register, replaced
from liverange.ir.ops.typed import Typed, size_in
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import Array, TensorType


def _concrete(indices: TensorType) -> "Array | None":
    """The indices as an array of integers, if all are known."""
    if indices.value is None or not all(isinstance(index, int) for index in indices.value):
        return None
    return indices.array().astype("int64")


def _expect_within(ctx: Context, indices: TensorType, size: Dim) -> None:
    known = [index for index in indices.value or () if isinstance(index, int)]
    if known:
        farthest = max(known, key=lambda index: max(index + 1, -index))
        reason = f"index {farthest} is outside an axis of size {size}"
        ctx.require_at_least(size, max(farthest + 1, -farthest), reason)


@register()
class Gather(Typed):
    def shape(self, ctx: Context, data: TensorType, indices: TensorType) -> Shape:
        axis = normal_axis(self.attrs.get("axis", 0), data.rank)
        _expect_within(ctx, indices, data.shape[axis])
        return replaced(data.shape, axis, *indices.shape)

    def values(self, data: TensorType, indices: TensorType) -> Any:
        places = _concrete(indices)
        if places is None:
            return None
        return data.array().take(places.ravel(), self.attrs.get("axis", 0))


@register()
class GatherElements(Typed):
    def shape(self, ctx: Context, data: TensorType, indices: TensorType) -> Shape:
        if data.known_shape is not None and data.rank != indices.rank:
            raise Conflict("the data and the indices differ in rank")
        return indices.shape

    def values(self, data: TensorType, indices: TensorType) -> Any:
        places = _concrete(indices)
        return None if places is None else data.array()[_along(places, self.attrs.get("axis", 0))]


def _along(places: Array, axis: int) -> tuple[Array, ...]:
    """A numpy index that follows `places` along one axis, and its own position along the rest."""
    import numpy as np

    index: list[Any] = list(np.indices(places.shape))
    index[axis] = places
    return tuple(index)


def _index_depth(data: TensorType, indices: TensorType, skipped: int = 0) -> int | None:
    """How many axes of the data each row of indices picks from."""
    depth = indices.shape[-1]
    if not isinstance(depth, int):
        return None
    if skipped + depth > data.rank:
        raise Conflict(f"its indices pick from {skipped + depth} axes, but there are {data.rank}")
    return depth


@register("GatherND", domain="com.microsoft")
@register()
class GatherND(Typed):
    def shapes(self, ctx: Context, data: TensorType, indices: TensorType) -> list[Shape]:
        batch_axes = self.attrs.get("batch_dims", 0)
        depth = _index_depth(data, indices, batch_axes)
        return [] if depth is None else [indices.shape[:-1] + data.shape[batch_axes + depth :]]

    def values(self, data: TensorType, indices: TensorType) -> Any:
        places = _concrete(indices)
        if places is None or not places.size or self.attrs.get("batch_dims"):
            return None
        return data.array()[tuple(places.reshape(-1, places.shape[-1]).T)]


_REDUCTIONS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "none": lambda old, new: new,
    "add": scalars.add,
    "mul": scalars.multiply,
    "min": scalars.smaller,
    "max": scalars.larger,
}


class Scattering(Typed):
    """A copy of the data with some elements replaced. Exporters edit shapes this way."""

    def positions(self, numbered: Array, places: Array) -> Any:
        """The elements of `numbered`, which has the data's shape, that the updates go to."""
        raise NotImplementedError

    def values(self, data: TensorType, indices: TensorType, updates: TensorType) -> Any:
        import numpy as np

        places = _concrete(indices)
        if places is None or not places.size or updates.small_shape is None:
            return None
        elements = list(data.elements())
        numbered = np.arange(len(elements)).reshape(data.small_shape or ())
        combine = _REDUCTIONS.get(self.attrs.get("reduction", "none"), lambda old, new: None)
        for at, update in zip(self.positions(numbered, places).ravel(), updates.elements()):
            elements[at] = combine(elements[at], update)
        return elements

    def flops(self, node: Node) -> Dim:
        return node.reads[2].type.size


@register("Scatter", "ScatterElements")
class ScatterElements(Scattering):
    def positions(self, numbered: Array, places: Array) -> Any:
        return numbered[_along(places, self.attrs.get("axis", 0))]


@register()
class ScatterND(Scattering):
    def positions(self, numbered: Array, places: Array) -> Any:
        return numbered[tuple(places.reshape(-1, places.shape[-1]).T)]


@register("ReverseSequence", "TensorScatter", "Trilu")
@register("Trilu", domain="com.microsoft")
class Rearranged(Typed):
    """Elements moved, overwritten or zeroed within the same shape."""


@register()
class OneHot(Typed):
    dtypes = (2,)

    def shape(self, ctx: Context, indices: TensorType, depth: TensorType, _: TensorType) -> Shape:
        axis = normal_axis(self.attrs.get("axis", -1), indices.rank + 1)
        classes = scalars.truncate(depth.value[0]) if depth.value else None
        return (*indices.shape[:axis], *ctx.shape([classes]), *indices.shape[axis:])

    def values(self, indices: TensorType, depth: TensorType, levels: TensorType) -> Any:
        import numpy as np

        classes = scalars.truncate(depth.elements()[0])
        if not isinstance(classes, int) or levels.value is None:
            return None
        off, on = levels.value

        def element(index: Scalar, at: int) -> Scalar:
            hits = [scalars.is_equal(scalars.truncate(index), n) for n in (at, at - classes)]
            return scalars.select(scalars.add(*hits), on, off)

        rows = [[element(index, at) for at in range(classes)] for index in indices.elements()]
        table = np.array(rows, dtype=object).reshape((*indices.array().shape, classes))
        return np.moveaxis(table, -1, self.attrs.get("axis", -1))


@register()
class TopK(Typed):
    dtypes = (0, dtypes.INT64)
    required_outputs = 2

    def shapes(self, ctx: Context, x: TensorType, k: TensorType | None = None) -> list[Shape]:
        axis = normal_axis(self.attrs.get("axis", -1), x.rank)
        count = self.attrs["k"] if k is None else size_in(ctx, k, x.shape[axis])
        ctx.require_at_least(x.shape[axis], count, f"axis {axis} has fewer than {count} elements")
        return [replaced(x.shape, axis, count)] * 2
