"""Grouped-query self-attention, with multi-head and multi-query as special cases."""

from dataclasses import dataclass

from liverange.frontends.transformer.blocks.base import Block, Kept
from liverange.frontends.transformer.blocks.cache import through_cache
from liverange.frontends.transformer.blocks.norms import norm_of_all_heads, weightless_norm
from liverange.frontends.transformer.blocks.scores import Scores
from liverange.frontends.transformer.net import Net
from liverange.ir.ops.layout import Copy
from liverange.ir.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Attention(Scores, Block):
    name = "attention"
    splits_context = True

    heads: int
    kv_heads: int
    qkv_bias: bool = False
    output_bias: bool = False
    fused_qkv: bool = False
    qk_norm: bool = False
    sinks: bool = False

    @property
    def value_width(self) -> int:
        return self.head_dim

    @property
    def kept(self) -> Kept:
        return Kept(self.window)

    @property
    def keeps(self) -> Kept | None:
        return self.kept

    def splits_over(self, ranks: int) -> bool:
        """Fewer KV heads than ranks are repeated."""
        return not self.heads % ranks and not (self.kv_heads % ranks and ranks % self.kv_heads)

    def what_splits(self) -> str:
        return f"{self.heads} heads ({self.kv_heads} for keys and values)"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        mixed, q, k, v, *named = self.attended(net, net.enter(x))
        flat = net.reshape(mixed, net.rows, net.tokens, mixed.shape[2] * mixed.shape[3])
        net.variables(q, k, v)
        whole = (net.model.hidden, self.heads * self.value_width)
        y = net.linear(
            "o", self.finished(net, flat, *named), whole, cut="inputs", bias=self.output_bias
        )
        # BERT's output projection is in a module of its own.
        net.variables(*named, *((q, k, v) if net.model.causal else ()))
        return y

    def attended(self, net: Net, x: Tensor) -> list[Tensor]:
        """The attention output, followed by all that `heads_of` returned."""
        q, k, v, *named = self.heads_of(net, x)
        sinks = [net.parameter("sinks", [self.heads], [net.part(self.heads)])] if self.sinks else []
        return [self.mix(net, q, k, v, *sinks), q, k, v, *named]

    def finished(self, net: Net, mixed: Tensor, *named: Tensor) -> Tensor:
        """The input of the output projection."""
        return mixed

    def heads_of(self, net: Net, x: Tensor) -> list[Tensor]:
        """The query, key and value, then any tensors that Python variables keep alive."""
        if not self.fused_qkv:
            return self.placed(net, *(self.projected(net, x, kind) for kind in "qkv"))
        own = map(net.part, (self.heads, self.kv_heads, self.kv_heads))
        return self.placed(net, *net.split(self.projected(net, x, "qkv"), 2, *own))

    def placed(self, net: Net, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """Apply rotary embeddings to the projections, and pass them through the KV cache."""
        named = [v] if self.fused_qkv else []
        if self.rotary:
            with net.inside("rotary"):
                plain, (q, k) = (q, k), (self.rotated(net, q), self.rotated(net, k))
                net.variables(*plain)
                if self.fused_qkv and net.kernels.separates_value:
                    v = net.apply(Copy(), v)  # Or this view would keep the unrotated q and k too.
        k = through_cache(net, "key", k, self.kept)
        return [q, k, through_cache(net, "value", v, self.kept), *named]

    def projected(self, net: Net, x: Tensor, kinds: str) -> Tensor:
        """The heads of "q", "k" or "v", or of all three side by side."""
        y = self.linear(net, x, kinds, self.head_dim)
        y = net.reshape(y, net.rows, net.tokens, y.shape[2] // self.head_dim, self.head_dim)
        return net.norm(f"{kinds}_norm", y, True) if self.qk_norm and kinds in ("q", "k") else y

    def linear(self, net: Net, x: Tensor, kinds: str, width: int) -> Tensor:
        counts = [self.heads if kind == "q" else self.kv_heads for kind in kinds]
        shape, own = (sum(counts) * width, net.model.hidden), sum(map(net.part, counts)) * width
        return net.linear(kinds, x, shape, own, bias=self.qkv_bias, kinds=kinds)


@dataclass(frozen=True, kw_only=True)
class WideNormAttention(Attention):
    """The query and the key are each normalised over all their heads at once."""

    def projected(self, net: Net, x: Tensor, kinds: str) -> Tensor:
        heads = self.heads if kinds == "q" else self.kv_heads
        y = self.linear(net, x, kinds, self.head_dim)
        if kinds != "v":
            y = norm_of_all_heads(net, f"{kinds}_norm", y, heads * self.head_dim)
        return net.reshape(y, net.rows, net.tokens, net.part(heads), self.head_dim)


@dataclass(frozen=True, kw_only=True)
class GatedAttention(Attention):
    """The query's projection is twice as wide, and its second half gates the result."""

    def heads_of(self, net: Net, x: Tensor) -> list[Tensor]:
        heads, width = net.part(self.heads), self.head_dim
        both = self.linear(net, x, "q", 2 * width)
        q, gate = net.split(
            net.reshape(both, net.rows, net.tokens, heads, 2 * width), 3, width, width
        )
        gate = net.reshape(gate, net.rows, net.tokens, heads * width)
        q = net.norm("q_norm", q, True)
        return [*self.placed(net, q, *(self.projected(net, x, kind) for kind in "kv")), gate]

    def finished(self, net: Net, mixed: Tensor, *named: Tensor) -> Tensor:
        with net.inside("gating"):
            return net.apply("Mul", mixed, net.apply("Sigmoid", named[0]))


@dataclass(frozen=True, kw_only=True)
class ChunkedAttention(Attention):
    """A token sees only its own chunk of `window` tokens."""

    weightless_qk_norm: bool = False

    @property
    def kept(self) -> Kept:
        return Kept(self.window, is_chunked=bool(self.window))

    def projected(self, net: Net, x: Tensor, kinds: str) -> Tensor:
        y = super().projected(net, x, kinds)
        is_normed = self.weightless_qk_norm and kinds != "v"
        return weightless_norm(net, f"{kinds}_norm", y) if is_normed else y
