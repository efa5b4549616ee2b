"""A model's state, such as its KV cache: how large it is, and how large it could be."""

from collections.abc import Sequence
from fractions import Fraction

from liverange.analysis.largest_value import LARGEST_TRIED
from liverange.analysis.trace import Buffer
from liverange.analysis.usage import Usage
from liverange.ir.program import CACHE_PADDING
from liverange.ir.symbolic.dims import Dim, Substitution
from liverange.ir.tensors import Role
from liverange.support.bisection import last_true

POOL = "pool"
"""The dimension of a graph whose cache is a pool: the tokens that it has room for."""


def _caches(usage: Usage) -> list[Buffer]:
    """A target without views makes passing copies of the cache. Those are no part of it."""
    return [b for b in usage.trace.buffers if b.resident and b.role is Role.KV_CACHE]


def cache_bytes(usage: Usage) -> int | None:
    """A traced model makes its cache as it runs, and returns it."""
    if (graph := usage.lifetimes.graph).traced:
        return usage.bytes_of_tensors(t for t in graph.outputs if graph.role(t) is Role.KV_CACHE)
    return usage.bytes_of(_caches(usage))


def pool_size(pooled: Usage, padded: bool = True) -> Dim:
    """The cache's bytes in terms of `pool`. A state that grows with no token is a constant."""
    buffers = (b for b in _caches(pooled) if padded or b.scope != CACHE_PADDING)
    sizes = (b.size if padded else b.tensors[0].type.nbytes or 0 for b in buffers)
    others = {name: size for name, size in pooled.binding.values.items() if name != POOL}
    return Substitution(others)(sum(sizes))


def bytes_per_token(pooled: Usage) -> int:
    """What one more token adds to the cache, while it is within every layer's window."""
    size = pool_size(pooled, padded=False)
    growth = Substitution({POOL: 1})(size) - Substitution({POOL: 0})(size)
    return growth if isinstance(growth, int) else 0


def token_capacity(stages: Sequence[Usage], pools: Sequence[Dim], room: int, page: int) -> int:
    """Tokens, in whole pages, for which each stage has room in the place of the cache it has."""
    spare = [room - (usage.peak or 0) + (cache_bytes(usage) or 0) for usage in stages]

    def fits(pages: int) -> bool:
        sizes = map(Substitution({POOL: pages * page}), pools)
        return all(isinstance(size, int) and size <= most for size, most in zip(sizes, spare))

    return last_true(fits, 0, LARGEST_TRIED) * page


def concurrency(pools: Sequence[Dim], tokens: int, alone: Sequence[Usage]) -> Fraction:
    """How often each stage's pool of so many tokens holds the cache of one sequence `alone`."""
    sizes = zip(map(Substitution({POOL: tokens}), pools), map(cache_bytes, alone))
    return min(Fraction(pool, one) for pool, one in sizes if one and isinstance(pool, int))
