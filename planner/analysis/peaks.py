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

from liverange.ir.dims import Dim, Substitution, maximum, minimum, symbols_of
from liverange.ir.graph import Node
from liverange.ir.polynomial import Atom, Monomial, from_terms, terms_of
from liverange.ir.proofs import never_negative

Span = tuple[int, int, Dim]
"""A size that is alive from one step to another, both included."""
Row = tuple[int, ...]
"""A polynomial, as the coefficient of each monomial."""

_MAX_RIVALS = 200
_MAX_ROUNDED = 8
_MAX_FAILURES = 60


class Term(NamedTuple):
    step: int
    size: Dim


def peak_terms(spans: Sequence[Span], steps: Sequence[Node]) -> list[Term]:
    sizes = dict.fromkeys(size for _, _, size in spans)
    monomials = list(dict.fromkeys(m for size in sizes for m, _ in terms_of(size)))
    crests = _drop_midpoints(_crests(spans, monomials), steps)
    return sorted(_drop_dominated(crests, monomials)) or [Term(0, 0)]


def formula_text(terms: Iterable[Dim]) -> str:
    texts = list(dict.fromkeys(map(str, terms)))
    return texts[0] if len(texts) == 1 else f"max({', '.join(texts)})"


def _crests(spans: Sequence[Span], monomials: list[Monomial]) -> dict[Row, int]:
    """Each distinct total that stands after an allocation and before a release, with its step."""
    column = {monomial: index for index, monomial in enumerate(monomials)}
    cells: dict[Dim, list[tuple[int, int]]] = {}
    born: dict[int, list[Dim]] = defaultdict(list)
    dying: dict[int, list[Dim]] = defaultdict(list)
    for first, last, size in spans:
        if size not in cells:
            cells[size] = [(column[monomial], value) for monomial, value in terms_of(size)]
        born[first].append(size)
        dying[last].append(size)
    live, risen_at = [0] * len(monomials), None
    crests: dict[Row, int] = {}
    for step in sorted(born.keys() | dying.keys()):
        for size in born.get(step, ()):
            risen_at = step
            for index, value in cells[size]:
                live[index] += value
        if step in dying and risen_at is not None:
            crests.setdefault(tuple(live), risen_at)
            risen_at = None
        for size in dying.get(step, ()):
            for index, value in cells[size]:
                live[index] -= value
    return crests


def _drop_midpoints(crests: dict[Row, int], steps: Sequence[Node]) -> dict[Row, int]:
    """Memory that changes evenly from layer to layer peaks in the first layer or the last."""
    if not steps:
        return crests
    seen: Counter[tuple[str, ...]] = Counter()
    series: dict[tuple[object, ...], list[Row]] = defaultdict(list)
    for row, step in crests.items():
        node = steps[step]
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
