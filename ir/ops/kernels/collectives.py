"""Collective communication, as one rank sees it. Each one's gradient is its dual collective."""

from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Backward, Context, Op, View, register, replaced
from liverange.ir.ops.kernels.fused import Kernel, types_of
from liverange.ir.symbolic.dims import Dim, ceil_divide
from liverange.ir.tensors import Tensor, TensorType


class Collective(Op):
    """Its attribute `group` is `context` for context-parallel ranks, and absent for others."""

    random = True  # Other ranks' data comes in, so nothing here can be folded.

    def flops(self, node: Node) -> Dim:
        return 0


@register(domain=KERNELS)
class AllReduce(Collective):
    """The sum over ranks, in the place of a partial result that nothing else reads."""

    view = View.FLAT

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like()

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.grad


@register(domain=KERNELS)
class Replicated(AllReduce):
    """Megatron's `f`: the identity in the forward pass, and an all-reduce in the backward pass."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(AllReduce(), back.grad)


@register(domain=KERNELS)
class AllGather(Collective):
    """All ranks' parts of an `axis`, which has `size` in all. The backward pass gathers again."""

    never_saved = True

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like(replaced(x.shape, self.attrs["axis"], self.attrs["size"]))

    def gradient(self, back: Backward, index: int) -> Tensor:
        attrs = {name: value for name, value in self.attrs.items() if name != "size"}
        return back.emit(ReduceScatter(**attrs), back.grad)


@register(domain=KERNELS)
class ReduceScatter(Collective):
    """This rank's part of an `axis` of the sum over `ranks`. Uneven parts are padded."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        axis = self.attrs["axis"]
        return x.like(replaced(x.shape, axis, ceil_divide(x.shape[axis], self.attrs["ranks"])))

    def gradient(self, back: Backward, index: int) -> Tensor:
        size = back.inputs[0].shape[self.attrs["axis"]]
        return back.emit(AllGather(**self.attrs, size=size), back.grad)


@register(domain=KERNELS)
class AllToAll(Collective):
    """Sorted rows go to their experts' ranks, or if it `returns` come back, and `rows` arrive.

    Its second input has where each expert's rows end.
    """

    def infer(self, ctx: Context, x: TensorType, ends: TensorType) -> TensorType:
        return x.like(replaced(x.shape, 0, self.attrs["rows"]))

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = AllToAll(rows=back.inputs[0].shape[0], returns=not self.attrs.get("returns"))
        return back.emit(op, back.grad, back.inputs[1])


@register(domain=KERNELS)
class Send(Collective):
    """Send to the next pipeline stage. Its empty output connects the backward pass."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like([0])

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Receive(types=types_of(back.inputs[0])), back.grad)


@register(domain=KERNELS)
class Receive(Collective, Kernel):
    """From the stage before. Its input is empty."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Send(), back.grad)


@register(domain=KERNELS)
class Transfer(Collective, Kernel):
    """Copies of its inputs, from the device to the host or back."""


@register(domain=KERNELS)
class GatherWeights(Collective, Kernel):
    """Whole weights from each rank's shards."""


@register(domain=KERNELS)
class Buckets(GatherWeights):
    """Communication buffers. Like gathered weights, they do not count as activations."""


@register(domain=KERNELS)
class ScatterGradients(Collective, Kernel):
    """This rank's shard of each of the gradients in a bucket, summed over the ranks."""


@register(domain=KERNELS)
class Shard(Collective, Kernel):
    """This rank's slice of a tensor."""

    view = View.STRIDED
