"""Mamba-2 (arXiv 2405.21060), as in Nemotron-H.

Each head has a matrix `S` for its state, and each group of heads a `B` and a `C` for each token:

    S = exp(step * decay) * S + outer(step * x, B);   result = S @ C + skip * x
"""

import math
from dataclasses import dataclass

from liverange.frontends.transformer.blocks import recurrent
from liverange.frontends.transformer.blocks.base import Block, Kept, other_linear
from liverange.frontends.transformer.blocks.cache import keep_state
from liverange.frontends.transformer.blocks.norms import normalised, weightless_norm
from liverange.frontends.transformer.blocks.recurrent import column, permuted, product, sliced
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.kernels.scans import RunningSum, SelectiveScan, ZeroPad
from liverange.ir.ops.layout import Copy, Expand
from liverange.ir.ops.slicing import Concat
from liverange.ir.symbolic.dims import ceil_divide
from liverange.ir.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Mamba2(Block):
    name = "mamba"

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int
    chunk: int
    bias: bool = False
    conv_bias: bool = True
    state_dtype: DType | None = None
    """The dtype of the recurrent state, if the config names one."""

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """x, B and C side by side."""
        return self.width + 2 * self.groups * self.state_dim

    @property
    def keeps(self) -> Kept:
        return Kept(is_recurrent=True)

    def splits_over(self, ranks: int) -> bool:
        return not self.groups % ranks

    def what_splits(self) -> str:
        return f"{self.groups} groups of Mamba heads"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        parts, kinds = (self.width, self.channels, self.heads), other_linear(net)
        shape = (sum(parts), net.model.hidden)
        projected = net.linear("in", net.enter(x), shape, bias=self.bias, kinds=kinds)
        gate, packed, step = net.split(projected, 2, *map(net.part, parts))
        x, b, c = self._heads(net, packed)
        offset = net.cast(recurrent.for_each_head(net, "step_bias", self.heads), step.dtype)
        step = net.apply("Softplus", net.apply("Add", step, offset))
        decay = recurrent.decay_rate(net, self.heads)
        skip = recurrent.for_each_head(net, "skip", self.heads)
        with net.inside("scan"):
            scan = _fused if recurrent.has_kernels(net) else _in_pytorch
            mixed = scan(net, self.chunk, x, step, decay, b, c, skip)
        state = (net.part(self.heads), self.head_dim, self.state_dim)
        keep_state(net, mixed, net.part(self.channels), self.conv_width, state, self.state_dtype)
        normed = self._gated_norm(net, net.reshape(mixed, *gate.shape), gate)
        shape = (net.model.hidden, self.width)
        y = net.linear("out", normed, shape, cut="inputs", bias=self.bias, kinds=kinds)
        net.variables(projected, x, normed)
        return y

    def _heads(self, net: Net, packed: Tensor) -> list[Tensor]:
        mixed = recurrent.convolved(net, packed, self.channels, self.conv_width, self.conv_bias)
        groups = (net.part(self.groups), self.state_dim)
        shapes = ((net.part(self.heads), self.head_dim), groups, groups)
        parts = net.split(mixed, 2, *map(math.prod, shapes))
        return [net.reshape(x, net.rows, net.tokens, *shape) for x, shape in zip(parts, shapes)]

    def _gated_norm(self, net: Net, x: Tensor, gate: Tensor) -> Tensor:
        """Each group of heads is normalised by itself."""
        groups = (net.rows, net.tokens, net.part(self.groups), self.width // self.groups)
        with net.inside("norm"):
            weight = net.parameter("weight", [self.width], [net.part(self.width)])
            gated = net.apply("Mul", x, net.apply("Swish", net.cast(gate, x.dtype)))
            if net.kernels.runs_reference_code:
                normed = normalised(net, net.reshape(gated, *groups))
            else:
                normed = weightless_norm(net, "groups", net.reshape(gated, *groups))
            return net.apply("Mul", weight, net.reshape(normed, *x.shape))


def _fused(net: Net, chunk: int, *operands: Tensor) -> Tensor:
    """mamba-ssm's kernels, which recompute each chunk's state for the gradient."""
    x, step, _, b, *_ = (operand.type.like() for operand in operands)
    rows, tokens, heads, width = x.shape
    chunks, wide = ceil_divide(tokens, chunk), step.like(dtype=dtypes.FLOAT32)
    states = wide.like((rows, chunks, heads, width, b.shape[3]))
    pairs = wide.like((rows, chunks, b.shape[2], chunk, chunk))
    passing = (wide, wide, states, states, pairs)
    work = 4 * b.shape[3] + 2 * chunk
    op = SelectiveScan(types=(x, *passing), backward=(*passing, states, pairs), work=work)
    return net.apply(op, *operands)


def _in_pytorch(net: Net, chunk: int, *operands: Tensor) -> Tensor:
    """Tensors are batch by chunks by tokens by heads by width, in fp32."""
    given, step, decay, *selectors, skip = operands
    tokens, heads = given.shape[1:3]
    wide = net.cast(given, dtypes.FLOAT32)
    b, c = (recurrent.repeated_heads(net, net.cast(x, dtypes.FLOAT32), heads) for x in selectors)
    padded = net.apply(ZeroPad(axis=1, size=ceil_divide(tokens, chunk) * chunk), wide)
    skipped = net.apply("Mul", column(net, skip), padded)
    x = net.apply("Mul", wide, column(net, net.cast(step, dtypes.FLOAT32)))
    decay = net.apply("Mul", decay, net.cast(step, dtypes.FLOAT32))
    x, decay, b, c = (recurrent.in_chunks(net, each, 1, chunk) for each in (x, decay, b, c))
    so_far = net.apply(RunningSum(axis=2), decay)
    between = _decays_between(net, permuted(net, decay, 0, 1, 3, 2))
    pairs = _product(net, "bcihn,bcjhn->bchij", c, b)
    weighted = net.apply("Mul", pairs, between)
    within = product(net, "bchij,bcjhp->bcihp", weighted, _batched(net, x))
    total = sliced(net, so_far, 2, chunk - 1, chunk)
    decayed_b = net.apply("Mul", b, column(net, net.apply("Exp", net.apply("Sub", total, so_far))))
    states, *named = _carried(net, _product(net, "bcihn,bcihp->bchpn", decayed_b, x), total)
    read = _product(net, "bcihn,bchpn->bcihp", c, states)
    across = net.apply("Mul", read, column(net, net.apply("Exp", so_far)))
    summed = net.apply(Copy(), net.apply("Add", within, across))
    result = net.apply("Add", net.reshape(summed, *skipped.shape), skipped)
    net.variables(
        x, b, c, between, pairs, weighted, within, decayed_b, states, read, across, *named
    )
    return net.apply(Copy(), sliced(net, result, 1, 0, tokens))


def _batched(net: Net, x: Tensor) -> Tensor:
    """`torch.einsum` copies an operand whose heads do not lead."""
    return x if net.recipe.autocasts else net.apply(Copy(), x)


def _product(net: Net, equation: str, *operands: Tensor) -> Tensor:
    return product(net, equation, *(_batched(net, x) for x in operands))


def _decays_between(net: Net, decay: Tensor) -> Tensor:
    """For each pair of places on the last axis, the decay from the earlier to the later."""
    square = net.apply(Expand(shape=(*decay.shape, decay.shape[-1])), column(net, decay))
    sums = net.apply(RunningSum(axis=-2), recurrent.lower(net, square, 0.0, strictly=True))
    return net.apply("Exp", recurrent.lower(net, sums, -math.inf))


def _carried(net: Net, added: Tensor, total: Tensor) -> list[Tensor]:
    """The state before each chunk, from what each adds and how much each decays it."""
    rows, chunks, heads = added.shape[:3]
    first = net.filled("zeros", added.dtype, rows, 1, *added.shape[2:])
    added = net.apply(Concat(axis=1), first, added)
    total = permuted(net, net.reshape(total, rows, chunks, heads), 0, 2, 1)
    total = net.apply(Concat(axis=2), net.filled("zeros", total.dtype, rows, heads, 1), total)
    between = _decays_between(net, total)
    states = product(net, "bhcz,bzhpn->bchpn", between, _batched(net, added))
    return [sliced(net, states, 1, 0, chunks), between]
