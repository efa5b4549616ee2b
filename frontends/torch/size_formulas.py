"""Formulas for sizes, from their values in a few traces.

A *series* is one axis's size in each trace. With `seq` at (64, 85, 107), a convolution's
(32, 43, 54) is `(seq + 1)//2`. Each new series is explained by those that came before it, its own
operator's inputs first, so a formula is built in the steps that the model took.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations, combinations_with_replacement

from liverange.frontends.torch.recording import Recording
from liverange.ir.symbolic.dims import Dim, Shape, Substitution, minimum, product

Series = tuple[int, ...]
Known = tuple[Series, Dim]

_MOST_KNOWN = 40


def fitted(traces: Sequence[Recording], dimensions: Mapping[Series, Dim]) -> list[Shape] | None:
    """A shape for each tensor of traces that are alike, or None if a size follows no rule."""
    series = [tuple(zip(*shapes)) for shapes in zip(*(trace.shapes for trace in traces))]
    first, known = traces[0], dict(dimensions)
    factors = dict(dimensions)
    steps = [((), (tensor,)) for tensor in first.given]
    for reads, writes in (*steps, *((call.reads, call.writes) for call in first.calls)):
        for new in (axis for tensor in writes for axis in series[tensor] if axis not in known):
            if len(set(new)) == 1:
                known[new] = new[0]
                continue
            near = [[(a, known[a]) for a in series[t] if len(set(a)) > 1] for t in reads]
            found = _explained(new, near, factors)
            if found is None:
                return None
            known[new] = factors[new] = found
    return [tuple([known[axis] for axis in axes]) for axes in series]


def agrees(shapes: Sequence[Shape], sizes: Mapping[str, int], trace: Recording) -> bool:
    at = Substitution(sizes)
    pairs = set(zip(shapes, trace.shapes))
    return all(tuple(map(at, shape)) == seen for shape, seen in pairs)


def _explained(new: Series, near: list[list[Known]], factors: dict[Series, Dim]) -> Dim | None:
    """The simplest rule that fits. A rounded quotient that it finds joins the factors."""
    own = list(dict.fromkeys(axis for axes in near for axis in axes))
    pool = list(dict.fromkeys([*own, *factors.items()]))[:_MOST_KNOWN]
    merged = (c for axes in near for n in range(2, len(axes) + 1) for c in combinations(axes, n))
    pairs = combinations_with_replacement(pool, 2)
    for candidate in (*own, *map(_product, merged), *pool, *map(_product, pairs)):
        if (found := _linear(new, candidate)) is not None:
            return found
    for old, size in pool:  # A window, or the top k.
        if new == tuple(min(value, max(new)) for value in old):
            return minimum(size, max(new))
    for candidate in pool:
        for quotient in _quotients(new, candidate):
            if (found := _linear(new, quotient)) is not None:
                factors.setdefault(*quotient)
                return found
    triples = map(_product, combinations_with_replacement(pool[:12], 3))
    sums = (_sum(new, a, b) for a, b in combinations(pool, 2))
    rules = (*(_linear(new, triple) for triple in triples), *sums)
    return next((found for found in rules if found is not None), None)


def _product(factors: Iterable[Known]) -> Known:
    columns, sizes = zip(*factors)
    return tuple(map(math.prod, zip(*columns))), product(sizes)


def _linear(new: Series, known: Known) -> Dim | None:
    """`(a * known + b) / c`, where that is exact in every trace."""
    old, size = known
    other = next((i for i, value in enumerate(old) if value != old[0]), None)
    if other is None:
        return None
    rise, run = new[other] - new[0], old[other] - old[0]
    if any((y - new[0]) * run != (x - old[0]) * rise for x, y in zip(old, new)):
        return None
    common = math.gcd(rise, run) * (1 if run > 0 else -1)
    rise, run = rise // common, run // common
    return (size - old[0]) // run * rise + new[0]


def _quotients(new: Series, known: Known) -> Iterator[Known]:
    """Each `(known + b) // c` that rises in step with the series, the usual roundings first."""
    old, size = known
    step = math.gcd(*(value - new[0] for value in new))
    span, levels = max(old) - min(old), (max(new) - min(new)) // step
    least, most = max(span // (levels + 1), 2), span // max(levels - 1, 1) + 1
    divisors = sorted(range(least, min(most, least + 4096) + 1), key=lambda c: -(c & -c))
    for divisor in divisors:
        counts = [(value - new[0]) // step for value in new]
        low = max(count * divisor - x for count, x in zip(counts, old))
        high = min(count * divisor - x for count, x in zip(counts, old)) + divisor - 1
        shifts = {shift % divisor for shift in range(low, high + 1)}
        for shift in [s for s in (0, divisor - 1) if s in shifts] or [*shifts] * (low == high):
            yield tuple((x + shift) // divisor for x in old), (size + shift) // divisor


def _sum(new: Series, first: Known, second: Known) -> Dim | None:
    """`a * first + b * second + c`, as from joining two sequences."""
    rows = [
        (x - first[0][0], y - second[0][0], z - new[0]) for x, y, z in zip(first[0], second[0], new)
    ]
    for (x1, y1, z1), (x2, y2, z2) in combinations(rows[1:], 2):
        if determinant := x1 * y2 - x2 * y1:
            a, b = (z1 * y2 - z2 * y1) // determinant, (x1 * z2 - x2 * z1) // determinant
            if any(a * x + b * y != z for x, y, z in rows):
                return None
            return a * (first[1] - first[0][0]) + b * (second[1] - second[0][0]) + new[0]
    return None
