"""Kernels that route tokens to experts."""

from liverange.ir import dtypes
from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Backward, Context, Op, make_op, register
from liverange.ir.ops.kernels.fused import Embedding, EmbeddingGrad, Kernel, types_of
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor, TensorType


@register(domain=KERNELS)
class TopKScores(Op):
    """The `count` largest scores of each row, and their columns."""

    def infer(self, ctx: Context, scores: TensorType) -> list[TensorType]:
        shape = (*scores.shape[:-1], self.attrs["count"])
        return [scores.like(shape), scores.like(shape, dtypes.INT64)]

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(TopKScoresGrad(types=types_of(back.inputs[0])), back.grad, back.outputs[1])


@register(domain=KERNELS)
class TopKScoresGrad(Kernel):
    """Zeros, with `grad` at the chosen columns."""


@register(domain=KERNELS)
class Scatter(Kernel):
    """Zeros, with the values of its first input at the columns that its second names."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(make_op("GatherElements", axis=-1), back.grad, back.inputs[1])


@register(domain=KERNELS)
class SortByExpert(Op):
    """Orders a router's choices by expert.

    Gives each sorted row's token, each choice's sorted row, each sorted row's expert, and where
    each of the `experts` groups ends.
    """

    def infer(self, ctx: Context, chosen: TensorType) -> list[TensorType]:
        rows = chosen.like([chosen.size])
        return [rows, rows, rows, TensorType(dtypes.INT32, (self.attrs["experts"],))]


@register(domain=KERNELS)
class GroupedLinear(Op):
    """`x @ weights[e].T` for the rows of each group `e`, from `x, weights, group_ends`."""

    def infer(self, ctx: Context, x: TensorType, weights: TensorType, _: TensorType) -> TensorType:
        ctx.same(x.shape[1], weights.shape[2], "the inner dimensions differ")
        return x.like((x.shape[0], weights.shape[1]))

    def flops(self, node: Node) -> Dim:
        return 2 * node.reads[0].type.size * node.reads[1].shape[1]

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = GroupedLinearGrad(index=index, types=types_of(back.inputs[index]))
        return back.emit(op, back.grad, back.inputs[1 - index], back.inputs[2])


@register(domain=KERNELS)
class GroupedLinearGrad(Kernel):
    """The gradient of input `index`, from `grad`, the other input, and `group_ends`."""

    def flops(self, node: Node) -> Dim:
        return 2 * node.reads[0].type.size * node.reads[1].shape[-1]


@register(domain=KERNELS)
class Unsort(Embedding):
    """Rows back in their tokens' order. PyTorch's `index_copy_` saves its source."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = EmbeddingGrad(types=types_of(back.inputs[0]))
        return back.emit(op, back.grad, back.inputs[1], back.inputs[0])
