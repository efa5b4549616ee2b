"""The KV cache: state that a step writes its keys and values into."""

from liverange.frontends.transformer.net import Net
from liverange.ir.dims import Dim, ceil_divide, maximum, minimum, symbol
from liverange.ir.ops.kernels import CacheView, Update
from liverange.ir.tensors import Role, Tensor, TensorType


def visible_tokens(net: Net, window: int | None) -> Dim:
    """How many keys a step's attention is given. vLLM's kernels walk the pages themselves."""
    if net.recipe.cache is None or net.recipe.kernels == "vllm" or not net.model.causal:
        return net.tokens
    return net.seq if window is None else minimum(net.seq, window - 1 + net.tokens)


def through_cache(net: Net, name: str, new: Tensor, window: int | None) -> Tensor:
    """Store a step's keys or values, and return all that its attention sees."""
    cache = net.recipe.cache
    if cache is None or not net.model.causal:
        return new
    kept = net.seq if window is None else minimum(net.seq, window)
    slots = [net.batch, ceil_divide(kept, cache.block) * cache.block]
    if net.recipe.kernels == "vllm" and window is not None and window <= cache.block:
        net.input(f"{net.scope}.{name}_lengths", (net.seq, 0))  # No other size depends on `seq`.
    if cache.pooled:
        slots = [symbol("pool", low=0)]
    kind = TensorType(cache.dtype, (*slots, *new.shape[2:]))
    state = net.declare(f"{net.scope}.{name}_cache", kind, Role.KV_CACHE)
    written = net.apply(Update(), state, new, overwrites=0, role=Role.KV_CACHE)
    visible = visible_tokens(net, window)
    if window is not None and net.recipe.kernels == "transformers":
        # It trims its cache by slicing, so the tokens beyond the window stay until the next step.
        beyond = (net.batch, maximum(visible - window, 0), *new.shape[2:])
        net.outliving.append(net.workspace(cache.dtype, beyond, new))
    seen = TensorType(net.recipe.compute, (net.rows, visible, *new.shape[2:]))
    return net.apply(CacheView(types=(seen,)), written, role=Role.KV_CACHE)
