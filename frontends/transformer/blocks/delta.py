"""Linear attention by the gated delta rule (arXiv 2412.06464), as in Qwen3-Next and Qwen3.5.

Each head has a key-by-value matrix `S` for its state. A token decays it, corrects what it holds
under the token's key, and reads it with the query:

    S = exp(log_decay) * S;   S += outer(k, rate * (v - k @ S));   result = q @ S
"""

import math
from dataclasses import dataclass

from liverange.frontends.transformer.blocks import recurrent
from liverange.frontends.transformer.blocks.base import Block, Kept, other_linear
from liverange.frontends.transformer.blocks.cache import keep_state
from liverange.frontends.transformer.blocks.norms import EPSILON, normalised
from liverange.frontends.transformer.blocks.recurrent import column, narrowed, permuted, product
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.elementwise import Scale
from liverange.ir.ops.kernels.scans import DeltaChunks, DeltaRule, RunningSum, SolveLower
from liverange.ir.ops.layout import Copy
from liverange.ir.ops.reduce import ReduceSum
from liverange.ir.ops.unary import Rsqrt
from liverange.ir.symbolic.dims import ceil_divide
from liverange.ir.tensors import Tensor, TensorType


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Block):
    name = "linear_attention"

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    fused_projections: bool = False
    state_dtype: DType | None = None
    """The dtype of the recurrent state, if the config names one."""
    chunk: int = 64

    @property
    def channels(self) -> int:
        """The queries, keys and values side by side."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def keeps(self) -> Kept:
        return Kept(is_recurrent=True)

    def splits_over(self, ranks: int) -> bool:
        return not self.key_heads % ranks

    def what_splits(self) -> str:
        return f"{self.key_heads} key heads of linear attention"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        heads, values = net.part(self.heads), self.heads * self.value_dim
        packed, gate, rate, step, *named = self._projections(net, net.enter(x))
        q, k, v = self._heads(net, packed)
        step = net.cast(step, dtypes.FLOAT32)
        step = net.apply("Add", step, recurrent.for_each_head(net, "step_bias", self.heads))
        decay = net.apply("Mul", recurrent.decay_rate(net, self.heads), net.apply("Softplus", step))
        with net.inside("scan"):
            scan = _fused if recurrent.has_kernels(net) else _in_pytorch
            mixed = scan(net, self, q, k, v, decay, net.apply("Sigmoid", rate))
        state = (heads, self.key_dim, self.value_dim)
        keep_state(net, mixed, net.part(self.channels), self.conv_width, state, self.state_dtype)
        normed = _gated_norm(net, mixed, net.reshape(gate, *mixed.shape))
        flat = net.reshape(normed, net.rows, net.tokens, net.part(values))
        kinds = other_linear(net)
        y = net.linear("out", flat, (net.model.hidden, values), cut="inputs", kinds=kinds)
        net.variables(q, gate, rate, decay, *named)
        return y

    def _projections(self, net: Net, x: Tensor) -> list[Tensor]:
        """The channels, the gate, the rate, the step, and what else variables keep."""
        widths = {"qkv": self.channels, "z": self.heads * self.value_dim}
        widths |= {"b": self.heads, "a": self.heads}

        def project(*parts: str) -> Tensor:
            shape = (sum(widths[part] for part in parts), net.model.hidden)
            return net.linear("".join(parts), x, shape, kinds=other_linear(net))

        if not self.fused_projections:
            return [project(part) for part in widths]
        pairs = [("qkv", "z"), ("b", "a")]
        wholes = [project(*pair) for pair in pairs]
        sizes = ([net.part(widths[part]) for part in pair] for pair in pairs)
        parts = [part for whole, own in zip(wholes, sizes) for part in net.split(whole, 2, *own)]
        # The projections are interleaved by head.
        return [*(net.apply(Copy(), part) for part in parts), *wholes]

    def _heads(self, net: Net, packed: Tensor) -> list[Tensor]:
        mixed = recurrent.convolved(net, packed, self.channels, self.conv_width, has_bias=False)
        keys, values = (
            (net.part(self.key_heads), self.key_dim),
            (net.part(self.heads), self.value_dim),
        )
        shapes = (keys, keys, values)
        parts = net.split(mixed, 2, *map(math.prod, shapes))
        return [net.reshape(x, net.rows, net.tokens, *shape) for x, shape in zip(parts, shapes)]


def _gated_norm(net: Net, x: Tensor, gate: Tensor) -> Tensor:
    with net.inside("norm"):
        width = x.shape[-1]
        assert isinstance(width, int)
        weight = net.replicated(net.parameter("weight", [width]))
        if not net.kernels.runs_reference_code:
            normed = net.cast(net.kernels.norm("rms", x, [weight]), gate.dtype)
            return net.apply("Mul", normed, net.apply("Swish", gate))
        normed = net.cast(normalised(net, net.cast(x, dtypes.FLOAT32)), x.dtype)
        scaled = net.apply("Mul", weight, normed)
        result = net.apply("Mul", scaled, net.apply("Swish", net.cast(gate, dtypes.FLOAT32)))
        return net.cast(result, x.dtype)


def _fused(net: Net, block: DeltaNet, *operands: Tensor) -> Tensor:
    """flash-linear-attention's kernels, which recompute each chunk's state for the gradient."""
    q, k, v = (x.type.like() for x in operands[:3])
    rows, tokens, heads, width = v.shape
    key_dim, chunk = block.key_dim, block.chunk
    solved, corrections = (v.like((rows, tokens, heads, last)) for last in (chunk, key_dim))
    states = v.like((rows, ceil_divide(tokens, chunk), heads, key_dim, width))
    passing = (corrections, v, v, states)
    op = DeltaRule(
        types=(v, q, k, solved, *passing),
        saved=3,
        backward=(*passing, corrections, states),
        work=8 * key_dim + 4 * chunk,
    )
    return net.apply(op, *operands)


def _in_pytorch(net: Net, block: DeltaNet, *operands: Tensor) -> Tensor:
    """Tensors are batch by heads by chunks by tokens by width, in fp32."""
    given_q, given_k, given_v, *per_head = operands
    (rows, tokens, heads, width), chunk = given_v.shape, block.chunk
    if block.key_heads != block.heads:
        given_q, given_k = (recurrent.repeated_heads(net, x, heads) for x in (given_q, given_k))
    wide = [_by_head(net, x) for x in (given_q, given_k, given_v, *per_head)]
    unit_q, unit_k = _unit(net, wide[0]), _unit(net, wide[1])
    scaled_q = net.scale(unit_q, block.key_dim**-0.5)
    q, k, v, decay, rate = (
        recurrent.in_chunks(net, x, 2, chunk) for x in (scaled_q, unit_k, *wide[2:])
    )
    rated_v, rated_k = (net.apply("Mul", x, column(net, rate)) for x in (v, k))
    so_far = column(net, net.apply(RunningSum(axis=3), decay))
    between = net.apply("Sub", so_far, permuted(net, so_far, 0, 1, 2, 4, 3))
    between = net.apply("Exp", recurrent.lower(net, between, -math.inf))
    system, within = (
        net.apply("Mul", product(net, "bhcid,bhcjd->bhcij", x, k), between) for x in (rated_k, q)
    )
    decayed_k = net.apply("Mul", rated_k, net.apply("Exp", so_far))
    values, corrections = (net.apply(SolveLower(), system, x) for x in (rated_v, decayed_k))
    total = recurrent.sliced(net, so_far, 3, chunk - 1, chunk)
    q = net.apply("Mul", q, net.apply("Exp", so_far))
    k = net.apply("Mul", k, net.apply("Exp", net.apply("Sub", total, so_far)))
    mixed = _chunk_by_chunk(net, q, k, values, corrections, within, net.apply("Exp", total))
    whole = net.reshape(net.apply(Copy(), mixed), rows, heads, mixed.shape[2] * chunk, width)
    result = permuted(net, recurrent.sliced(net, whole, 2, 0, tokens), 0, 2, 1, 3)
    result = net.cast(result, given_v.dtype)
    net.variables(
        q, k, v, rated_v, rated_k, between, system, within, decayed_k, values, corrections
    )
    return net.apply(Copy(), result)


def _by_head(net: Net, x: Tensor) -> Tensor:
    turned = permuted(net, x, 0, 2, 1, *range(3, x.type.rank))
    return net.cast(turned, dtypes.FLOAT32)


def _unit(net: Net, x: Tensor) -> Tensor:
    squares = net.apply(ReduceSum(axes=(-1,)), net.apply("Mul", x, x))
    return net.apply("Mul", x, net.apply(Rsqrt(), net.apply(Scale(offset=EPSILON), squares)))


def _chunk_by_chunk(net: Net, *operands: Tensor) -> Tensor:
    """One node for a Python loop. Training keeps each chunk's state and its new values."""
    q, k, values, corrections, within, decay = operands
    rows, heads, chunks, chunk, width = values.shape
    states = values.type.like((rows, heads, chunks, k.shape[4], width))
    saved: tuple[TensorType, ...] = (states, values.type.like())
    if net.recipe.autocasts:  # Each product casts its own 16-bit copy.
        saved = (states, *(kind.like(dtype=net.recipe.compute) for kind in saved * 2))
    passing = (states.like((rows, heads, k.shape[4], width)),) * 3
    op = DeltaChunks(
        types=(values.type.like(), *(saved if net.recipe.training else passing)),
        saved=len(saved),
        backward=(values.type.like(),),
        work=6 * k.shape[4] + 2 * chunk,
    )
    q, k, corrections, within = (narrowed(net, x) for x in (q, k, corrections, within))
    return net.apply(op, q, k, values, corrections, within, decay)
