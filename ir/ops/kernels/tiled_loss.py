"""TRL's fused head, which takes the logits a tile at a time and again in the backward pass.

This is `ChunkedLogProbFunction` of trl/kernels/chunked_logprob.py in TRL 1.20.
"""

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Backward, Context, Op, register
from liverange.ir.ops.kernels.fused import Kernel
from liverange.ir.symbolic.dims import Dim, minimum, product
from liverange.ir.tensors import Tensor, TensorType

_TILE_TOKENS, _TILE_VOCAB = 4096, 32768


def weight_tile(weight: TensorType, dtype: DType) -> TensorType:
    """The rows of the head that are cast for one product."""
    return TensorType(dtype, (minimum(weight.shape[0], _TILE_VOCAB), weight.shape[1]))


@register(domain=KERNELS)
class TiledCrossEntropy(Op):
    """The loss of `x, weight, labels`, with products in `dtype`. Its other outputs are scratch."""

    def infer(
        self, ctx: Context, x: TensorType, weight: TensorType, _: TensorType
    ) -> list[TensorType]:
        return [x.like((), dtypes.FLOAT32), *self._scratch(x, weight, weight_tiles=1)]

    def _scratch(self, x: TensorType, weight: TensorType, weight_tiles: int) -> list[TensorType]:
        """A tile of logits, and its operands where they have to be cast."""
        dtype, hidden = self.attrs["dtype"], weight.shape[1]
        rows = minimum(product(x.shape[:-1]), _TILE_TOKENS)
        kinds = [TensorType(dtype, (rows, _TILE_VOCAB))]
        if x.dtype != dtype:
            kinds.append(TensorType(dtype, (rows, hidden)))
        if weight.dtype != dtype:
            kinds += [weight_tile(weight, dtype)] * weight_tiles
        return kinds

    def flops(self, node: Node) -> Dim:
        return 2 * node.reads[0].type.size * node.reads[1].shape[0]

    def gradient(self, back: Backward, index: int) -> Tensor:
        """Both gradients are summed in fp32, and cast down while the last tile is still alive."""
        x, weight, _ = back.inputs
        wanted = [x, weight] if self.attrs["trains_weight"] else [x]
        sums = [tensor.type.like(dtype=dtypes.FLOAT32) for tensor in wanted]
        op = TiledCrossEntropyGrad(
            types=(*sums, *self._scratch(x.type, weight.type, weight_tiles=2)), products=len(sums)
        )
        made = back.emit_all(op, back.grad, *back.inputs)
        if wanted[index].dtype == dtypes.FLOAT32:
            return made[index]
        narrow = NarrowedSum(types=(wanted[index].type.like(),))
        return back.emit(narrow, made[index], made[len(sums)])


@register(domain=KERNELS)
class TiledCrossEntropyGrad(Kernel):
    """From `grad, x, weight, labels`. It makes the logits again, and `products` gradients."""

    def flops(self, node: Node) -> Dim:
        products: int = self.attrs["products"]
        return 2 * (1 + products) * node.reads[1].type.size * node.reads[2].shape[0]


@register(domain=KERNELS)
class NarrowedSum(Kernel):
    """Its first input in another dtype. The second is only kept alive."""
