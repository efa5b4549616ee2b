"""What linear attention and Mamba-2 share. Their state is for each sequence, not each token.

Each is written twice: as the fused kernels that Megatron and vLLM call, and as the PyTorch code
that transformers runs without those. Both work on chunks of tokens, and the second keeps a
chunk-by-chunk matrix in fp32 for each head.
"""

from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.ops.einsum import Einsum
from liverange.ir.ops.elementwise import Masked
from liverange.ir.ops.kernels.scans import CausalConv, ZeroPad
from liverange.ir.ops.layout import Copy, Expand, Transpose
from liverange.ir.ops.slicing import Slice
from liverange.ir.symbolic.dims import Dim, ceil_divide
from liverange.ir.tensors import Tensor
from liverange.support.notes import Note

_WITHOUT_KERNELS = Note(
    "reference-scan",
    "the recurrent layers are planned as transformers' own PyTorch code. With "
    "flash-linear-attention or mamba-ssm installed their activations take much less.",
)


def has_kernels(net: Net) -> bool:
    """Whether the scan is a fused one. If not, the plan says so."""
    if net.kernels.runs_reference_code:
        net.warnings.append(_WITHOUT_KERNELS)
    return not net.kernels.runs_reference_code


def convolved(net: Net, x: Tensor, channels: int, width: int, has_bias: bool) -> Tensor:
    """SiLU of a short convolution along the tokens. `channels` are those of all ranks."""
    with net.inside("convolution"):
        own, is_fused = net.part(channels), not net.kernels.runs_reference_code
        weights = [net.parameter("weight", (channels, width), (own, width))]
        weights += [net.parameter("bias", [channels], [own])] if has_bias else []
        op = CausalConv(types=(x.type.like(),), activates=is_fused, work=2 * width)
        y = net.apply(op, x, *map(net.operand, weights))
        return y if is_fused else net.apply("Swish", y)


def for_each_head(net: Net, name: str, heads: int) -> Tensor:
    return net.parameter(name, [heads], [net.part(heads)])


def decay_rate(net: Net, heads: int) -> Tensor:
    logarithm = net.cast(for_each_head(net, "log_decay", heads), dtypes.FLOAT32)
    return net.apply("Neg", net.apply("Exp", logarithm))


def repeated_heads(net: Net, x: Tensor, heads: Dim) -> Tensor:
    """A copy with each head repeated, so that there are `heads` in all."""
    rows, tokens, groups, width = x.shape
    apart = net.reshape(x, rows, tokens, groups, 1, width)
    spread = net.apply(Expand(shape=(rows, tokens, groups, heads // groups, width)), apart)
    return net.reshape(net.apply(Copy(), spread), rows, tokens, heads, width)


def in_chunks(net: Net, x: Tensor, axis: int, chunk: int) -> Tensor:
    """A copy with the tokens' axis padded, and cut into chunks by tokens."""
    count = ceil_divide(x.shape[axis], chunk)
    padded = net.apply(ZeroPad(axis=axis, size=count * chunk), x)
    return net.reshape(padded, *x.shape[:axis], count, chunk, *x.shape[axis + 1 :])


def permuted(net: Net, x: Tensor, *order: int) -> Tensor:
    return net.apply(Transpose(perm=order), x)


def sliced(net: Net, x: Tensor, axis: int, start: Dim, end: Dim) -> Tensor:
    return net.apply(Slice(starts=(start,), ends=(end,), axes=(axis,)), x)


def column(net: Net, x: Tensor) -> Tensor:
    """With one more axis, to be broadcast."""
    return net.reshape(x, *x.shape, 1)


def lower(net: Net, x: Tensor, fill: float, strictly: bool = False) -> Tensor:
    """Square matrices with `fill` above their diagonals, and if `strictly` on them too."""
    mask = net.filled("below" if strictly else "not_above", dtypes.BOOL, *x.shape[-2:])
    return net.apply(Masked(keep=True, fill=fill), x, mask)


def narrowed(net: Net, x: Tensor) -> Tensor:
    """An fp32 operand of a product, cast down if autocast is on."""
    return net.cast(x, net.recipe.compute) if net.recipe.autocasts else x


def product(net: Net, equation: str, *operands: Tensor) -> Tensor:
    return net.apply(Einsum(equation=equation), *(narrowed(net, x) for x in operands))
