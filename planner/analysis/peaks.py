"""The peak as a formula: the few steps that can be the worst, at any value of the dimensions.

The bytes alive at a step are a polynomial. A step is dropped only on proof that another is
always at least as high, so the maximum of what is left is exact.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from liverange.ir.dims import Dim
from liverange.ir.graph import Node
from liverange.ir.polynomial import Monomial, from_terms, terms_of
from liverange.ir.proofs import never_negative, sample

Span = tuple[int, int, Dim]
"""A size that is alive from one step to another, both included."""
Row = tuple[int, ...]
"""A polynomial, as the coefficient of each monomial."""

_MAX_RIVALS = 200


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
    samples = [[sample(from_terms({m: 1}), point) for m in monomials] for point in range(3)]
    heights = {
        row: tuple(sum(c * value for c, value in zip(row, values) if c) for values in samples)
        for row in crests
    }
    kept: list[Row] = []
    for row in sorted(crests, key=lambda row: heights[row][::-1], reverse=True):
        low, middle, high = heights[row]
        rivals = (
            other
            for other in kept[:_MAX_RIVALS]
            if heights[other][0] >= low
            and heights[other][1] >= middle
            and heights[other][2] >= high
        )
        if not any(_covers(other, row, monomials) for other in rivals):
            kept.append(row)
    return [Term(crests[row], from_terms(dict(zip(monomials, row)))) for row in kept]


def _covers(upper: Row, lower: Row, monomials: list[Monomial]) -> bool:
    gap = {monomial: a - b for monomial, a, b in zip(monomials, upper, lower) if a != b}
    if all(value > 0 and all(f.low >= 0 for f in monomial) for monomial, value in gap.items()):
        return True
    return never_negative(from_terms(gap))
