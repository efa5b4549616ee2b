"""Multi-head latent attention (arXiv 2405.04434).

The cache holds one short vector a token, from which each head's key and value are made.
"""

from dataclasses import dataclass

from liverange.frontends.transformer.blocks.attention import Attention
from liverange.frontends.transformer.blocks.cache import through_cache
from liverange.frontends.transformer.net import Net
from liverange.ir.dtypes import DType
from liverange.ir.ops.layout import Expand
from liverange.ir.ops.slicing import Concat
from liverange.ir.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """A head has a plain part, and the rest of it is rotary."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int
    value_dim: int

    @property
    def value_width(self) -> int:
        return self.value_dim

    def heads_of(self, net: Net, x: Tensor) -> list[Tensor]:
        return self.heads_from(net, x, self.narrow_query(net, x))

    def heads_from(self, net: Net, x: Tensor, narrow: Tensor) -> list[Tensor]:
        heads, turning = net.part(self.heads), self.head_dim - self.plain_dim
        shape = (self.heads * self.head_dim, self.query_rank or net.model.hidden)
        flat = net.linear("q", narrow, shape)
        q = net.reshape(flat, net.rows, net.tokens, heads, self.head_dim)
        q_plain, q_turning = net.split(q, 3, self.plain_dim, turning)
        shape = (self.kv_rank + turning, net.model.hidden)
        packed = net.linear("kv_down", x, shape, cut=None, bias=self.qkv_bias, kinds=["k", "v"])
        packed = net.reshape(packed, net.rows, net.tokens, 1, shape[0])
        short, k_turning = net.split(packed, 3, self.kv_rank, turning)
        short_dtype, turning_dtype = self.cache_dtypes(net)
        short = through_cache(
            net, "latent", net.norm("kv_norm", short, True), self.kept, short_dtype
        )
        with net.inside("rotary"):
            q_turning, k_turning = self.rotated(net, q_turning), self.rotated(net, k_turning)
            q = net.apply(Concat(axis=3), q_plain, q_turning)
        k_turning = through_cache(net, "rotary", k_turning, self.kept, turning_dtype)
        per_head = self.plain_dim + self.value_dim
        both = net.linear("kv", short, (self.heads * per_head, self.kv_rank), kinds=["k", "v"])
        both = net.reshape(both, *short.shape[:2], heads, per_head)
        k_plain, v = net.split(both, 3, self.plain_dim, self.value_dim)
        spread = net.apply(Expand(shape=(*k_plain.shape[:3], turning)), k_turning)
        k = net.apply(Concat(axis=3), k_plain, net.cast(spread, k_plain.dtype))
        if earlier := net.kernels.expanded_context(net.model.context):
            net.workspace(net.recipe.compute, (earlier, heads, per_head), short)
        return [q, k, v, flat, packed, q_turning, short, k_turning]

    def cache_dtypes(self, net: Net) -> tuple[DType | None, DType | None]:
        """Of the latent vector and the rotary key, where they are not the cache's own."""
        return None, None

    def narrow_query(self, net: Net, x: Tensor) -> Tensor:
        """What the queries are made from."""
        if not self.query_rank:
            return x
        shape = (self.query_rank, net.model.hidden)
        narrow = net.linear("q_down", x, shape, cut=None, bias=self.qkv_bias, kinds=["q"])
        return net.norm("q_norm", narrow, True)
