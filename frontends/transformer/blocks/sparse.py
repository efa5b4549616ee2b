"""DeepSeek's sparse attention: a small index picks the tokens that latent attention reads."""

from dataclasses import dataclass, replace

from liverange.frontends.transformer.blocks.cache import through_cache
from liverange.frontends.transformer.blocks.latent import LatentAttention
from liverange.frontends.transformer.net import Net
from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.ir.ops.einsum import Einsum
from liverange.ir.ops.kernels.fused import FlashAttention, FusedNorm
from liverange.ir.ops.layout import Copy
from liverange.ir.symbolic.dims import minimum
from liverange.ir.tensors import Tensor

_SCALED_VALUES = 128
_MASK = ("mask", None)


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    """The index has a cache of one key a token, is whole on every rank, and gets no gradient."""

    splits_context = False

    index_heads: int
    index_dim: int
    picks: int
    owns_index: bool = True
    """If not, it reuses the tokens that an earlier layer selected."""

    def attended(self, net: Net, x: Tensor) -> list[Tensor]:
        narrow = self.narrow_query(net, x)
        q, k, v, *named = self.heads_from(net, x, narrow)
        with net.inside("index"):
            scores = [self._scores(net, x, narrow)] if self.owns_index else []
            picked = net.workspace(dtypes.INT32, (net.rows, net.tokens, self.picks), *scores)
            own = (p for name, p in net.parameters.items() if name.startswith(f"{net.scope}."))
            net.parameters |= {p.tensor.name: replace(p, trainable=False) for p in own}
        if not net.kernels.runs_reference_code:
            mixed = self.mix(net, q, k, v)
            net.hold(picked)
            return [mixed, q, k, v, *named, narrow]
        allowed = net.workspace(dtypes.BOOL, (net.rows, 1, net.tokens, k.shape[1]), picked)
        return [self._masked(net, q, k, v, allowed), q, k, v, *named, narrow, picked, allowed]

    def cache_dtypes(self, net: Net) -> tuple[DType | None, DType | None]:
        """In fp8, sparse kernels want scales for the latent vector, and the rotary key whole."""
        cache, scaled = net.recipe.cache, net.kernels.index_dtype(_SCALED_VALUES)
        is_narrow = cache and scaled and cache.dtype == dtypes.FLOAT8
        return (scaled, net.recipe.compute) if is_narrow else (None, None)

    def prepare(self, net: Net) -> None:
        super().prepare(net)
        if net.kernels.runs_reference_code:
            net.shared.pop(_MASK, None)

    def _masked(self, net: Net, q: Tensor, k: Tensor, v: Tensor, allowed: Tensor) -> Tensor:
        """transformers makes a dense mask of each layer's picks, and has no flash kernel here."""
        if not net.recipe.flash:
            net.shared[_MASK] = (net.cast(allowed, net.recipe.stored),)
            mixed = self.mix(net, q, k, v)
            net.variables(*net.shared.pop(_MASK))
            return mixed
        with net.inside("flash"):
            operands = (net.cast(each, net.recipe.compute) for each in (q, k, v, allowed))
            return net.apply(
                Copy(), net.apply(FlashAttention(causal=True, window=None, carried=1), *operands)
            )

    def _scores(self, net: Net, x: Tensor, narrow: Tensor) -> Tensor:
        """The indexer's score for each pair of a new token and an earlier one."""
        heads, width, hidden = self.index_heads, self.index_dim, net.model.hidden
        whole = (heads * width, self.query_rank or hidden)
        q = net.linear("q", narrow, whole, cut=None, kinds=["none"])
        q = net.reshape(q, net.rows, net.tokens, heads, width)
        k = net.linear("k", x, (width, hidden), cut=None, kinds=["none"])
        weights = [net.parameter(f"k_norm.{name}", [width]) for name in ("weight", "bias")]
        k = net.reshape(net.apply(FusedNorm(), k, *weights), net.rows, net.tokens, 1, width)
        k = through_cache(net, "key", k, self.kept, net.kernels.index_dtype(width))
        shares = net.product(x, net.parameter("shares", (heads, hidden)))
        shape = (net.rows, net.tokens, k.shape[1])
        if not net.kernels.runs_reference_code:
            size = net.kernels.index_bytes(shape, width, net.model.context)
            return net.workspace(dtypes.UINT8, [size], q, k, shares)
        dtype = net.recipe.compute if net.recipe.autocasts else dtypes.FLOAT32
        turned = net.apply(Copy(), q)
        # `matmul` writes out the keys for each token, unless there is one sequence.
        spread = net.workspace(dtype, (minimum(net.rows - 1, 1), *shape, width), k)
        operands = net.cast(turned, dtype), net.cast(k, dtype), spread
        each = net.workspace(dtype, (net.rows, net.tokens, heads, k.shape[1]), *operands)
        positive = net.apply("Relu", net.scale(each, width**-0.5))
        net.hold(each)
        total = net.apply(Einsum(equation="bsht,bsh->bst"), positive, shares)
        net.hold(q, turned)
        return total
