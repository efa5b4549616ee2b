"""Operators along axes: reductions, softmax and running sums."""

import functools
import itertools
from collections.abc import Callable, Sequence

from liverange.ir import dtypes, scalars
from liverange.ir.graph import Node
from liverange.ir.ops.base import (
    KERNELS,
    Backward,
    Context,
    Op,
    make_op,
    normal_axis,
    register,
    replaced,
)
from liverange.ir.ops.elementwise import Masked, Scale, stored_as
from liverange.ir.ops.layout import Expand, Unsqueeze
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Dim, product
from liverange.ir.tensors import Tensor, TensorType, Undetermined

_FOLDS: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "ReduceSum": scalars.add,
    "ReduceProd": scalars.multiply,
    "ReduceMin": scalars.smaller,
    "ReduceMax": scalars.larger,
}


@register("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceProd")
@register("ReduceSumSquare")
class Reduce(Op):
    def infer(self, ctx: Context, x: TensorType, axes: TensorType | None = None) -> TensorType:
        keep = self.attrs.get("keepdims", 1)
        try:
            gone = self.reduced(x, axes)
        except Undetermined:
            known = keep and x.known_shape is not None
            return x.like(map(ctx.unknown, x.shape)) if known else TensorType(x.dtype, None)
        kept = (1 if i in gone else size for i, size in enumerate(x.shape) if keep or i not in gone)
        result = x.like(kept)
        if not x.value or self.name not in _FOLDS:
            return result
        order = [axis for axis in range(x.rank) if axis not in gone] + gone
        rows = x.array().transpose(order).reshape(len(result.elements()), -1)
        folded = (functools.reduce(_FOLDS[self.name], row) for row in rows)
        return result.with_values([stored_as(value, x.dtype) for value in folded])

    def reduced(self, x: TensorType, axes: TensorType | None = None) -> list[int]:
        chosen = self.ints("axes", axes)
        if not chosen:
            return [] if self.attrs.get("noop_with_empty_axes") else list(range(x.rank))
        return sorted({normal_axis(axis, x.rank) for axis in chosen})

    def flops(self, node: Node) -> Dim:
        return node.reads[0].type.size

    def spread(self, back: Backward, reduced: Tensor) -> Tensor:
        """A reduced tensor viewed in the input's shape."""
        if not self.attrs.get("keepdims", 1):
            axes = tuple(self.reduced(*(x.type for x in back.inputs)))
            reduced = back.emit(Unsqueeze(axes=axes), reduced)
        return back.emit(Expand(shape=back.inputs[0].shape), reduced)


@register()
class ReduceSum(Reduce):
    def gradient(self, back: Backward, index: int) -> Tensor:
        return self.spread(back, back.grad)


@register()
class ReduceMean(Reduce):
    def gradient(self, back: Backward, index: int) -> Tensor:
        axes = self.reduced(*(x.type for x in back.inputs))
        count = product(back.inputs[0].shape[axis] for axis in axes)
        return back.emit(Scale(divisor=count), self.spread(back, back.grad))


@register("ReduceMax", "ReduceMin")
class ReduceExtreme(Reduce):
    def gradient(self, back: Backward, index: int) -> Tensor:
        chosen = back.emit(make_op("Equal"), back.inputs[0], self.spread(back, back.outputs[0]))
        return back.emit(Masked(keep=True), self.spread(back, back.grad), chosen)


@register("ArgMax", "ArgMin")
class ArgExtreme(Op):
    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        if x.known_shape is None:
            return x.like(dtype=dtypes.INT64)
        kept: Sequence[Dim] = [1] if self.attrs.get("keepdims", 1) else []
        return x.like(replaced(x.shape, self.attrs.get("axis", 0), *kept), dtypes.INT64)


@register("Hardmax", "LogCumSumExp", "CumProd")
class AlongAxis(Op):
    def infer(self, ctx: Context, x: TensorType, axis: TensorType | None = None) -> TensorType:
        return x.like()


@register("Softmax", "LogSoftmax")
class Softmax(AlongAxis):
    def flops(self, node: Node) -> Dim:
        return 5 * node.reads[0].type.size

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(SoftmaxGrad(of=self), back.grad, back.outputs[0])


@register(domain=KERNELS)
class SoftmaxGrad(AlongAxis):
    """The gradient of the softmax `of`, from that of its output and the output."""


@register()
class CumSum(Op):
    def infer(self, ctx: Context, x: TensorType, axis: TensorType) -> TensorType:
        if x.value is None or x.rank != 1 or any(self.attrs.values()):
            return x.like()
        sums = itertools.accumulate(x.value, lambda a, b: stored_as(scalars.add(a, b), x.dtype))
        return x.with_values(list(sums))
