"""Self-attention with grouped queries, of which multi-head and multi-query are the two ends."""

from dataclasses import dataclass

from liverange.frontends.transformer.blocks.base import Block
from liverange.frontends.transformer.blocks.cache import through_cache
from liverange.frontends.transformer.blocks.scores import Scores
from liverange.frontends.transformer.net import Net
from liverange.ir.ops.layout import Copy
from liverange.ir.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Attention(Scores, Block):
    name = "attention"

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

    def splits_over(self, ranks: int) -> bool:
        """Fewer KV heads than ranks are repeated."""
        return not self.heads % ranks and not (self.kv_heads % ranks and ranks % self.kv_heads)

    def what_splits(self) -> str:
        return f"{self.heads} heads ({self.kv_heads} for keys and values)"

    def forward(self, net: Net, x: Tensor) -> Tensor:
        q, k, v, *named = self.heads_of(net, net.enter(x))
        sinks = [net.parameter("sinks", [self.heads], [net.part(self.heads)])] if self.sinks else []
        mixed = self.mix(net, q, k, v, *sinks)
        flat = net.reshape(mixed, net.rows, net.tokens, mixed.shape[2] * mixed.shape[3])
        net.variables(q, k, v)
        whole = (net.model.hidden, self.heads * self.value_width)
        y = net.linear("o", flat, whole, cut="inputs", bias=self.output_bias)
        net.variables(*named, *((q, k, v) if net.model.causal else ()))  # BERT's `o` stands apart.
        return y

    def heads_of(self, net: Net, x: Tensor) -> list[Tensor]:
        """The query, key and value, and then whatever else variables keep to the block's end."""
        q, k, v = self._projections(net, x)
        named = [v] if self.fused_qkv else []
        if self.rotary:
            with net.inside("rotary"):
                plain, (q, k) = (q, k), (self.rotated(net, q), self.rotated(net, k))
                net.variables(*plain)
                if self.fused_qkv and net.kernels.separates_value:
                    v = net.apply(Copy(), v)  # Or this view would keep the unrotated q and k too.
        k = through_cache(net, "key", k, self.window)
        return [q, k, through_cache(net, "value", v, self.window), *named]

    def _projections(self, net: Net, x: Tensor) -> list[Tensor]:
        counts = {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}

        def project(name: str, *kinds: str) -> Tensor:
            shape = (sum(counts[kind] for kind in kinds) * self.head_dim, net.model.hidden)
            own = sum(net.part(counts[kind]) for kind in kinds)
            y = net.linear(name, x, shape, own * self.head_dim, bias=self.qkv_bias, kinds=kinds)
            y = net.reshape(y, net.rows, net.tokens, own, self.head_dim)
            return net.norm(f"{name}_norm", y, True) if self.qk_norm and name in ("q", "k") else y

        if self.fused_qkv:
            return net.split(project("qkv", *counts), 2, *map(net.part, counts.values()))
        return [project(kind, kind) for kind in counts]
