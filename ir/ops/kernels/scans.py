"""Kernels of layers that carry a state along the tokens: linear attention and Mamba-2."""

from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Backward, Context, Op, register, replaced
from liverange.ir.ops.einsum import Einsum
from liverange.ir.ops.elementwise import Scale
from liverange.ir.ops.kernels.fused import Kernel, types_of
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor, TensorType


class Recurrence(Kernel):
    """Its `types` are the result, then the `saved` tensors, then what it holds while it runs.

    The gradient's kernel reads the inputs and the saved tensors, and holds `backward` meanwhile.
    `work` is the floating-point operations for each value of the result.
    """

    def flops(self, node: Node) -> Dim:
        work: int = self.attrs["work"]
        return work * node.writes[0].type.size

    def gradient(self, back: Backward, index: int) -> Tensor:
        saved = back.outputs[1 : 1 + self.attrs.get("saved", 0)]
        types = (*types_of(*back.inputs), *self.attrs.get("backward", ()))
        op = RecurrenceGrad(of=self, inputs=len(back.inputs), types=types)
        return back.emit_all(op, back.grad, *back.inputs, *saved)[index]


@register(domain=KERNELS)
class RecurrenceGrad(Kernel):
    """From `grad`, the `inputs` of the kernel `of`, and what that saved."""

    def flops(self, node: Node) -> Dim:
        work: int = self.attrs["of"].attrs["work"]
        return 2 * work * node.reads[0].type.size


@register(domain=KERNELS)
class CausalConv(Recurrence):
    """Of `x, weight, [bias]`: each channel over its last few tokens, and SiLU if `activates`."""


@register(domain=KERNELS)
class DeltaRule(Recurrence):
    """The gated delta rule (arXiv 2412.06464) of `q, k, v, log_decay, rate`, on unit q and k."""


@register(domain=KERNELS)
class DeltaChunks(Recurrence):
    """The rule's loop over chunks, of `q, k, values, corrections, within_chunk, chunk_decay`."""


@register(domain=KERNELS)
class SelectiveScan(Recurrence):
    """Mamba-2's scan (arXiv 2405.21060) of `x, step, decay, B, C, skip`."""


@register(domain=KERNELS)
class RunningSum(Op):
    """The sums so far along `axis`, from its end if `reverse`."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like()

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = RunningSum(axis=self.attrs["axis"], reverse=not self.attrs.get("reverse"))
        return back.emit(op, back.grad)


@register(domain=KERNELS)
class ZeroPad(Op):
    """A copy in which zeros follow along `axis`, up to `size`."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like(replaced(x.shape, self.attrs["axis"], self.attrs["size"]))

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = Unpad(axis=self.attrs["axis"], size=back.inputs[0].shape[self.attrs["axis"]])
        return back.emit(op, back.grad)


@register(domain=KERNELS)
class Unpad(ZeroPad):
    """A copy of the first `size` entries along `axis`."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = ZeroPad(axis=self.attrs["axis"], size=back.inputs[0].shape[self.attrs["axis"]])
        return back.emit(op, back.grad)


@register(domain=KERNELS)
class SolveLower(Op):
    """`x` in `(1 + L) @ x = b`, from `a, b`. L is what lies below the diagonal of `a`."""

    def infer(self, ctx: Context, a: TensorType, b: TensorType) -> TensorType:
        return b.like()

    def flops(self, node: Node) -> Dim:
        return node.reads[0].shape[-1] * node.writes[0].type.size

    def gradient(self, back: Backward, index: int) -> Tensor:
        to_b = back.emit(SolveLower(transposed=True), back.inputs[0], back.grad)
        if index:
            return to_b
        outer = back.emit(Einsum(equation="...id,...jd->...ij"), to_b, back.outputs[0])
        return back.emit(BelowDiagonal(), back.emit(Scale(factor=-1.0), outer))


@register(domain=KERNELS)
class BelowDiagonal(Op):
    """Square matrices with zeros on and above their diagonals."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like()
