"""The peak as a formula: the few steps that can be the worst, at any value of the dimensions.

The bytes alive at a step are a polynomial. A step is dropped only on proof that another is
always at least as high, so the maximum of what is left is exact.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import ge, mul
from typing import NamedTuple, cast

from liverange.analysis.trace import Buffer, Trace
from liverange.ir.symbolic.dims import (
    Dim,
    Substitution,
    choice,
    maximum,
    minimum,
    symbols_of,
    total,
)
from liverange.ir.symbolic.polynomial import Atom, Monomial, from_terms, range_of, terms_of
from liverange.ir.symbolic.proofs import never_negative

Row = tuple[int, ...]
"""A polynomial, as the coefficient of each monomial."""

_MAX_MONOMIALS = 256
"""With more, a row for each step would take the square of the graph's size."""
_MAX_RIVALS = 200
_MAX_ROUNDED = 8
_MAX_FAILURES = 60


class Term(NamedTuple):
    step: int
    """`MANY_STEPS` if its size is the highest of several."""
    size: Dim


MANY_STEPS = -1


def peak_terms(trace: Trace, buffers: Sequence[Buffer]) -> list[Term]:
    """The steps at which these of a trace's buffers can be at their most."""
    sizes = list(dict.fromkeys([buffer.size for buffer in buffers]))
    monomials = list(dict.fromkeys(m for size in sizes for m, _ in terms_of(size)))
    if len(monomials) > _MAX_MONOMIALS:
        changes = _changes(trace, buffers)
        return [Term(changes[0].step if len(changes) == 1 else MANY_STEPS, _highest(changes)[0])]
    crests = _crests(trace, buffers, _Packing(sizes, monomials, len(buffers)))
    return sorted(_drop_dominated(_drop_midpoints(crests, trace), monomials)) or [Term(0, 0)]


def formula_text(terms: Iterable[Dim]) -> str:
    texts = list(dict.fromkeys(map(str, terms)))
    return texts[0] if len(texts) == 1 else f"max({', '.join(texts)})"


def _changes(trace: Trace, buffers: Sequence[Buffer]) -> list[Term]:
    """For each step after which memory falls, how much more is alive than at the one before."""
    born, dying = defaultdict[int, list[Dim]](list), defaultdict[int, list[Dim]](list)
    for buffer in buffers:
        born[buffer.first].append(buffer.size)
        dying[buffer.last].append(buffer.size)
    changes, gains, losses, risen_at = [], list[Dim](), list[Dim](), 0
    for step in range(trace.end + 1):
        if step in born:
            gains += born[step]
            risen_at = step
        if step in dying and gains:
            changes.append(Term(risen_at, total(gains) - total(losses)))
            gains, losses = [], []
        losses += dying.get(step, ())
    return changes


def _highest(changes: Sequence[Term]) -> tuple[Dim, Dim]:
    """The highest running sum, and the last. By halves: `max(a, a + b + max(c, c + d))`."""
    if len(changes) == 1:
        return changes[0].size, changes[0].size
    half = len(changes) // 2
    (early, before), (late, after) = _highest(changes[:half]), _highest(changes[half:])
    late += before
    low, high = range_of(late - early)
    return late if low >= 0 else early if high <= 0 else choice(
        "max", (early, late)
    ), before + after


class _Packing:
    """A polynomial's coefficients side by side in one integer, so that a sum is one addition."""

    def __init__(self, sizes: Sequence[Dim], monomials: list[Monomial], most_summed: int) -> None:
        largest = max((abs(value) for size in sizes for _, value in terms_of(size)), default=0)
        self.width, self.count = (largest * most_summed).bit_length() // 8 + 1, len(monomials)
        shift = {monomial: 8 * self.width * index for index, monomial in enumerate(monomials)}
        self.of = {size: sum(value << shift[m] for m, value in terms_of(size)) for size in sizes}
        self.half = 1 << 8 * self.width - 1
        self.bias = sum(self.half << bits for bits in shift.values())

    def row(self, packed: int) -> Row:
        width, half = self.width, self.half
        data = (packed + self.bias).to_bytes(width * self.count, "little")
        starts = range(0, len(data), width)
        return tuple([int.from_bytes(data[i : i + width], "little") - half for i in starts])


def _crests(trace: Trace, buffers: Sequence[Buffer], packing: _Packing) -> dict[Row, int]:
    """Each distinct total that stands after an allocation and before a release, with its step.

    Totals change evenly over the copies of a block, so only the outermost can be the highest.
    """
    born, dying, packed = [0] * (trace.end + 1), [0] * (trace.end + 1), packing.of
    for buffer in buffers:
        born[buffer.first] += packed[buffer.size]
        dying[buffer.last] += packed[buffer.size]
    live, risen_at = 0, None
    crests: dict[int, int] = {}
    for step, (gain, loss) in enumerate(zip(born, dying)):
        if gain:
            live, risen_at = live + gain, step
        if loss and risen_at is not None:
            copy = trace.copies[risen_at] if trace.copies else None
            if not (copy and 0 < copy.number < copy.repeat.copies - 1):
                crests.setdefault(live, risen_at)
            risen_at = None
        live -= loss
    return {packing.row(held): step for held, step in crests.items()}


def _drop_midpoints(crests: dict[Row, int], trace: Trace) -> dict[Row, int]:
    """The same for layers that no one declared: a total halfway between two others is dropped."""
    if not trace.steps or trace.copies:
        return crests
    seen: Counter[tuple[str, ...]] = Counter()
    series: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row, step in crests.items():
        node = trace.steps[step]
        place = (node.phase, node.scope, node.op.name)
        seen[place] += 1
        series[node.phase, re.sub(r"\d+", "", node.scope), node.op.name, seen[place]].append(row)
    between = set()
    for rows in series.values():
        for period in (1, 2, 6):  # Layers may alternate between kinds.
            for before, row, after in zip(rows, rows[period:], rows[2 * period :]):
                if row not in between and all(
                    a + c == 2 * b for a, b, c in zip(before, row, after)
                ):
                    between.add(row)
    return {row: step for row, step in crests.items() if row not in between}


def _drop_dominated(crests: dict[Row, int], monomials: list[Monomial]) -> list[Term]:
    samples = _samples(monomials)
    heights = {row: [sum(map(mul, row, values)) for values in samples] for row in crests}
    prover = _Prover(monomials)
    kept: list[Row] = []
    for row in sorted(crests, key=heights.__getitem__, reverse=True):
        rivals = (
            other for other in kept[:_MAX_RIVALS] if all(map(ge, heights[other], heights[row]))
        )
        if not any(prover.covers(other, row) for other in rivals):
            kept.append(row)
    return [Term(crests[row], from_terms(dict(zip(monomials, row)))) for row in kept]


def _samples(monomials: list[Monomial]) -> list[list[int]]:
    """Each monomial's value at a few points, which refute most claims without a proof."""
    sizes = [from_terms({monomial: 1}) for monomial in monomials]
    symbols = symbols_of(sizes).values()
    chance = random.Random(0)
    points = [dict.fromkeys(symbols, 10**6 + 3), dict.fromkeys(symbols, 0)]
    points += [{s: chance.randrange(2**bits) for s in symbols} for bits in (2, 3, 4, 6, 9)]
    points += [{s: chance.randrange(2 ** chance.randrange(20)) for s in symbols} for _ in range(5)]
    return [list(map(_at(point), sizes)) for point in points]


def _at(offsets: dict[Atom, int]) -> Callable[[Dim], int]:
    """Sizes with each symbol this far above its least value, within its range and its bound."""
    values: dict[str, Dim] = {s.name: int(min(s.low + by, s.high)) for s, by in offsets.items()}
    for found in offsets:
        if found.unknown and found.unknown.bound is not None:
            bound = Substitution(values)(found.unknown.bound)
            fitting = minimum(values[found.name], bound if isinstance(bound, int) else 0)
            values[found.name] = maximum(fitting, int(found.low))
    substitute = Substitution(values)
    return lambda size: cast(int, substitute(size))


class _Prover:
    """Rounding can make a proof slow. Once too many have failed, only the easy ones are tried."""

    def __init__(self, monomials: list[Monomial]) -> None:
        self.monomials = monomials
        self.failures = 0

    def covers(self, upper: Row, lower: Row) -> bool:
        gap = {monomial: a - b for monomial, a, b in zip(self.monomials, upper, lower) if a != b}
        if all(value > 0 and all(f.low >= 0 for f in monomial) for monomial, value in gap.items()):
            return True
        rounded = {factor for monomial in gap for factor in monomial if factor.args}
        if len(rounded) > _MAX_ROUNDED or (rounded and self.failures >= _MAX_FAILURES):
            return False
        proven = never_negative(from_terms(gap))
        self.failures += bool(rounded) and not proven
        return proven
