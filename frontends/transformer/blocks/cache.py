"""The KV cache: state that a step writes its keys and values into."""

from liverange.frontends.transformer.net import Net
from liverange.ir.dims import Dim, ceil_divide, minimum, symbol
from liverange.ir.ops.kernels.fused import CacheView, Update
from liverange.ir.tensors import Role, Tensor, TensorType


def visible_tokens(net: Net, window: int | None) -> Dim:
    """How many keys a step's attention is given."""
    if net.recipe.cache is None or not net.model.causal:
        return net.tokens
    return net.kernels.visible_tokens(net.tokens, window)


def through_cache(net: Net, name: str, new: Tensor, window: int | None) -> Tensor:
    """Store a step's keys or values, and return all that its attention sees."""
    cache = net.recipe.cache
    if cache is None or not net.model.causal:
        return new
    kept = net.seq if window is None else minimum(net.seq, window)
    slots = [net.batch, ceil_divide(kept, cache.block) * cache.block]
    if cache.pooled:
        slots = [symbol("pool", low=0)]
    kind = TensorType(cache.dtype, (*slots, *new.shape[2:]))
    state = net.declare(f"{net.scope}.{name}_cache", kind, Role.KV_CACHE)
    written = net.apply(Update(), state, new, overwrites=0, role=Role.KV_CACHE)
    visible = visible_tokens(net, window)
    if window is not None:
        net.kernels.after_caching(f"{net.scope}.{name}", new, visible, window)
    seen = TensorType(net.recipe.compute, (net.rows, visible, *new.shape[2:]))
    return net.apply(CacheView(types=(seen,)), written, role=Role.KV_CACHE)
