"""The contraction order that needs least memory.

opt_einsum minimises the largest single tensor, the result included, which says little about the
peak. This is a search over subsets of the operands, among the orders that finish one bracket
before they start the next.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from liverange.ir.dtypes import DType


class _Contraction(NamedTuple):
    """The best contraction of a subset. Subsets are bit masks, and `first` is contracted first."""

    peak: int
    flops: int
    first: int = 0


def min_memory_path(
    operands: Sequence[Collection[str]],
    result: Collection[str],
    sizes: Mapping[str, int],
    freed: Sequence[int],
    dtype: DType,
) -> list[tuple[int, int]]:
    """`freed` has the bytes that go back once each operand is read. Products have `dtype`."""
    whole = (1 << len(operands)) - 1
    members = [[i for i in range(len(operands)) if s >> i & 1] for s in range(whole + 1)]
    touched = [frozenset().union(*(operands[i] for i in subset)) for subset in members]
    unread = [sum(freed[i] for i in subset) for subset in members]
    axes, made, best = list(touched), list(unread), [_Contraction(size, 0) for size in unread]

    def ways(subset: int) -> Iterator[_Contraction]:
        first = subset
        while first := (first - 1) & subset:
            second = subset ^ first
            peak = max(
                best[first].peak + unread[second],
                made[first] + best[second].peak,
                made[first] + made[second] + made[subset],
            )
            work = math.prod(map(sizes.__getitem__, axes[first] | axes[second]))
            yield _Contraction(peak, best[first].flops + best[second].flops + work, first)

    for subset in range(whole + 1):
        if len(members[subset]) > 1:
            axes[subset] &= touched[whole ^ subset].union(result)
            nbytes = dtype.nbytes(math.prod(sizes[axis] for axis in axes[subset]))
            made[subset] = nbytes if isinstance(nbytes, int) else 0
            best[subset] = min(ways(subset))
    return list(_steps(best, whole, [1 << i for i in range(len(operands))]))


def _steps(
    best: Sequence[_Contraction], subset: int, pending: list[int]
) -> Iterator[tuple[int, int]]:
    if first := best[subset].first:
        second = subset ^ first
        yield from _steps(best, first, pending)
        yield from _steps(best, second, pending)
        yield pending.index(first), pending.index(second)
        pending[:] = [*(other for other in pending if other not in (first, second)), subset]
