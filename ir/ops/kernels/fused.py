"""Fused kernels of training and serving. What a gradient kernel reads is what PyTorch saves."""

from typing import Any

from liverange.ir import dtypes
from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Backward, Context, Op, View, make_op, register
from liverange.ir.ops.elementwise import Cast, Masked
from liverange.ir.ops.reduce import Softmax
from liverange.ir.symbolic.dims import Dim, product
from liverange.ir.tensors import Tensor, TensorType


class Kernel(Op):
    """A kernel whose outputs' types are its attribute `types`."""

    def __init__(self, *args: int, **attrs: Any) -> None:
        super().__init__(*args, **attrs)
        self.stream = attrs.get("stream", 0)

    def infer(self, ctx: Context, *inputs: TensorType) -> tuple[TensorType, ...]:
        types: tuple[TensorType, ...] = self.attrs["types"]
        return types


def types_of(*tensors: Tensor) -> tuple[TensorType, ...]:
    return tuple(tensor.type.like() for tensor in tensors)


@register(domain=KERNELS)
class FusedNorm(Op):
    """LayerNorm of `x, weight, bias`, or RMSNorm without a bias, with fp32 statistics a row."""

    def infer(self, ctx: Context, x: TensorType, *parameters: TensorType) -> list[TensorType]:
        return [x.like(), *(x.like(x.shape[:-1], dtypes.FLOAT32) for _ in parameters)]

    def flops(self, node: Node) -> Dim:
        return 5 * node.reads[0].type.size

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = FusedNormGrad(types=types_of(*back.inputs))
        return back.emit_all(op, back.grad, *back.inputs[:2], *back.outputs[1:])[index]


@register(domain=KERNELS)
class FusedNormGrad(Kernel):
    """From `grad, x, weight, *statistics`."""


@register(domain=KERNELS)
class FusedDropout(Op):
    """Dropout as on CUDA, where the mask takes a byte a value. A recomputation reuses `seed`."""

    random = True

    def infer(self, ctx: Context, x: TensorType) -> list[TensorType]:
        return [x.like(), x.like(dtype=dtypes.BOOL)]

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = Masked(keep=True, factor=1 / (1 - self.attrs["rate"]) if self.attrs["rate"] < 1 else 0)
        return back.emit(op, back.grad, back.outputs[1])


@register(domain=KERNELS)
class Embedding(Op):
    """`table[indices]`. If `sharded`, the table is one rank's rows, and others' give zeros."""

    def infer(self, ctx: Context, table: TensorType, indices: TensorType) -> TensorType:
        return table.like((*indices.shape, *table.shape[1:]))

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = EmbeddingGrad(types=types_of(back.inputs[0]), **self.attrs)
        return back.emit(op, back.grad, back.inputs[1])


@register(domain=KERNELS)
class EmbeddingGrad(Kernel):
    """A dense table of zeros, with `grad` added at `indices`."""


@register(domain=KERNELS)
class Rotate(Op):
    """Rotary embedding of `x, cos, sin` in one kernel. With `inverse`, the other way round."""

    def infer(self, ctx: Context, x: TensorType, *tables: TensorType) -> TensorType:
        return x.like()

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Rotate(inverse=True), back.grad, *back.inputs[1:])


@register(domain=KERNELS)
class ScaledSoftmax(Softmax):
    """`softmax(x * factor)` over the last axis, masked as `causal` and `window` say."""


@register(domain=KERNELS)
class GatedActivation(Op):
    """`activation(gate) * up` from the two side by side in the last axis."""

    def infer(self, ctx: Context, x: TensorType) -> TensorType:
        return x.like((*x.shape[:-1], x.shape[-1] // 2))

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = GatedActivationGrad(types=types_of(back.inputs[0]), **self.attrs)
        return back.emit(op, back.grad, back.inputs[0])


@register(domain=KERNELS)
class GatedActivationGrad(Kernel):
    """From `grad` and the input."""


def _attention_flops(q: Tensor, k: Tensor, v: Tensor) -> Dim:
    """As PyTorch's FLOP counter has it, with no discount for a causal mask."""
    return 2 * product(q.shape[:3]) * k.shape[1] * (q.shape[3] + v.shape[3])


@register(domain=KERNELS)
class FlashAttention(Op):
    """Attention of `q, k, v, [sinks]` as batch, tokens, heads, width, and its log-sum-exp.

    Its last `carried` inputs change no value, but are saved with the rest.
    """

    def infer(
        self, ctx: Context, q: TensorType, k: TensorType, v: TensorType, *sinks: TensorType
    ) -> list[TensorType]:
        return [q.like((*q.shape[:3], v.shape[3])), q.like(q.shape[:3], dtypes.FLOAT32)]

    def flops(self, node: Node) -> Dim:
        return _attention_flops(*node.reads[:3])

    def gradient(self, back: Backward, index: int) -> Tensor:
        count = len(back.inputs) - self.attrs.get("carried", 0)
        op = FlashAttentionGrad(of=self, types=types_of(*back.inputs[:count]))
        return back.emit_all(op, back.grad, *back.outputs, *back.inputs)[index]


@register(domain=KERNELS)
class FlashAttentionGrad(Kernel):
    """From `grad, output, log-sum-exp, q, k, v, [sinks]`."""

    def flops(self, node: Node) -> Dim:
        return 5 * _attention_flops(*node.reads[3:6]) // 2


@register(domain=KERNELS)
class NLLLoss(Op):
    """The mean of `-log_probabilities[labels]`, in `log_probabilities`' dtype."""

    def infer(self, ctx: Context, scores: TensorType, labels: TensorType) -> TensorType:
        return scores.like(())

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(NLLLossGrad(), back.grad, *back.inputs)


@register(domain=KERNELS)
class NLLLossGrad(Op):
    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        return inputs[1].like()


@register(domain=KERNELS)
class CrossEntropy(Op):
    """Megatron's loss of `logits, labels`, which keeps fp32 probabilities and nothing else.

    If `sharded`, each rank has a slice of the vocabulary, and they share row maxima and sums.
    """

    def infer(self, ctx: Context, logits: TensorType, labels: TensorType) -> list[TensorType]:
        return [logits.like((), dtypes.FLOAT32), logits.like(dtype=dtypes.FLOAT32)]

    def gradient(self, back: Backward, index: int) -> Tensor:
        op = CrossEntropyGrad(**self.attrs)
        grad = back.emit(op, back.outputs[1], back.inputs[1], back.grad, overwrites=0)
        narrow = back.inputs[0].dtype
        return grad if grad.dtype == narrow else back.emit(Cast(to=narrow), grad)


@register(domain=KERNELS)
class CrossEntropyGrad(Op):
    """From `probabilities, labels, grad`. It overwrites the probabilities."""

    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        return inputs[0].like()


@register(domain=KERNELS)
class LinearCrossEntropy(Op):
    """Liger's loss of `x, weight, labels`, which never holds more than `rows` rows of logits.

    It makes both gradients as it goes, and gives them with the loss and those rows.
    """

    def infer(
        self, ctx: Context, x: TensorType, weight: TensorType, _: TensorType
    ) -> list[TensorType]:
        logits = x.like((self.attrs["rows"], weight.shape[0]), self.attrs["dtype"])
        grads = [x.like(), weight.like()] if self.attrs["trains_weight"] else [x.like()]
        return [x.like((), dtypes.FLOAT32), *grads, logits]

    def flops(self, node: Node) -> Dim:
        return 2 * (len(node.outputs) - 1) * node.reads[0].type.size * node.reads[1].shape[0]

    def gradient(self, back: Backward, index: int) -> Tensor:
        made = back.outputs[1 + index]
        return back.emit(
            make_op("Mul"), made, back.emit(Cast(to=made.dtype), back.grad), overwrites=0
        )


@register(domain=KERNELS)
class Dequantize(Op):
    """A quantised weight in the dtype `to`."""

    never_saved = True

    def infer(self, ctx: Context, weight: TensorType) -> TensorType:
        return weight.like(dtype=self.attrs["to"])

    def flops(self, node: Node) -> Dim:
        return 0


@register(domain=KERNELS)
class Update(Op):
    """Its first input, changed in place by the others: a cache write, or an optimizer's step."""

    def infer(self, ctx: Context, state: TensorType, *others: TensorType) -> TensorType:
        return state.like()


@register(domain=KERNELS)
class CacheView(Kernel):
    """A cache as attention reads it, whatever its pages and its dtype."""

    view = View.FLAT


@register(domain=KERNELS)
class Workspace(Kernel):
    """A runtime's scratch buffer, of which only the size matters."""

    random = True

    def flops(self, node: Node) -> Dim:
        return 0


@register(domain=KERNELS)
class Release(Op):
    """Keeps its inputs until here."""

    def infer(self, ctx: Context, *inputs: TensorType) -> list[TensorType]:
        return []
