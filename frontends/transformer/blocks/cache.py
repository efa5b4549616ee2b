"""The KV cache, and the recurrent state that some layers keep for each sequence."""

from liverange.frontends.transformer.blocks.base import Kept
from liverange.frontends.transformer.net import Net
from liverange.ir.dtypes import DType
from liverange.ir.ops.kernels.fused import CacheView, Update
from liverange.ir.symbolic.dims import Dim, ceil_divide, maximum, minimum, symbol
from liverange.ir.tensors import Role, Tensor, TensorType


def visible_tokens(net: Net, window: int | None) -> Dim:
    """How many keys a step's attention is given."""
    if net.recipe.cache is None or not net.model.causal:
        return net.tokens * net.recipe.cp
    return net.kernels.visible_tokens(net.tokens, window)


def pages_taken(net: Net, kept: Kept, block: int) -> Dim:
    """The pages that the batch takes in one layer of a paged KV cache.

    Pages outside a window are freed only between steps, so a step's own tokens count too. A sliding
    window can begin within a page, and a chunk cannot.
    """
    assert net.recipe.cache
    whole = net.batch * ceil_divide(net.seq, block)
    if kept.window is None:
        return whole
    slides, in_flight = not kept.is_chunked, net.tokens * net.recipe.cache.steps_in_flight
    others = (net.batch - 1) * (ceil_divide(kept.window - slides, block) + slides)
    return minimum(whole, others + ceil_divide(kept.window - slides + in_flight, block)) + slides


def through_cache(
    net: Net, name: str, new: Tensor, kept: Kept, dtype: DType | None = None
) -> Tensor:
    """Store a step's keys or values, and return all that its attention sees."""
    cache, window = net.recipe.cache, kept.window
    if cache is None or not net.model.causal:
        return new
    own = net.seq if window is None else minimum(net.seq, window)
    slots = [net.batch, ceil_divide(own, cache.block) * cache.block]
    if cache.pooled:
        slots = [symbol("pool", low=0)]
    elif net.kernels.pages_cache:
        slots = [pages_taken(net, kept, cache.block) * cache.block]
    kind = TensorType(dtype or cache.dtype, (*slots, *new.shape[2:]))
    state = net.declare(f"{net.scope}.{name}_cache", kind, Role.KV_CACHE)
    written = net.apply(Update(), state, new, overwrites=0, role=Role.KV_CACHE)
    visible = visible_tokens(net, window)
    if net.kernels.grows_cache and cache.varies:  # The old one lives until it has been copied.
        past = maximum(visible - net.tokens, 0)
        net.workspace(kind.dtype, (net.batch, past, *new.shape[2:]), new)
    if window is not None:
        net.kernels.after_caching(f"{net.scope}.{name}", new, visible, window)
    seen = TensorType(net.recipe.compute, (net.rows, visible, *new.shape[2:]))
    return net.apply(CacheView(types=(seen,)), written, role=Role.KV_CACHE)


def keep_state(
    net: Net,
    made: Tensor,
    channels: int,
    conv_width: int,
    shape: tuple[int, ...],
    asked: DType | None,
) -> None:
    """Store each sequence's last few tokens for a convolution, and its recurrent state."""
    if (cache := net.recipe.cache) is None:
        return
    tokens, dtype = net.kernels.state_layout(conv_width, asked)
    count = 0 if cache.pooled and net.kernels.pages_cache else net.batch  # Then it takes pages.
    kinds = {
        "convolution": TensorType(net.recipe.compute, (count, channels, tokens)),
        "recurrent": TensorType(dtype, (count, *shape)),
    }
    for name, kind in kinds.items():
        state = net.declare(f"{net.scope}.{name}_state", kind, Role.KV_CACHE)
        net.apply(Update(), state, made, overwrites=0, role=Role.KV_CACHE)
