"""How the peak grows: the term that rules at a binding, and where another takes over."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from liverange.analysis.binding import Binding
from liverange.analysis.peaks import Term
from liverange.ir.symbolic.dims import Dim, Substitution, symbols_of
from liverange.ir.symbolic.polynomial import range_of
from liverange.support.bisection import last_true

_FARTHEST = 1024
"""A takeover is looked for up to this many times a dimension's value, or times `_TYPICAL`."""
_TYPICAL = 64
_MOST_DIMENSIONS = 12
"""Only so many are varied one by one. A summary has room for fewer."""


class Takeover(NamedTuple):
    """From this value of a dimension on, the others unchanged, another term sets the peak."""

    dimension: str
    value: int
    term: Term


def ruling_term(terms: Sequence[Term], binding: Binding) -> Term:
    if len(terms) == 1:
        return terms[0]
    return max(terms, key=lambda term: binding.assumed(term.size) or 0)


def leading_terms(terms: Sequence[Term], binding: Binding) -> list[Term]:
    """The terms that rule where the open dimensions are all alike, or one is far larger."""
    if len(terms) == 1:
        return list(terms)
    alike = [dict.fromkeys(binding.open, value) for value in (_TYPICAL, _TYPICAL**2)]
    varied = binding.open[:_MOST_DIMENSIONS]
    points = [*alike, *({**alike[0], name: _TYPICAL**2} for name in varied)]
    sizes = [{**at, **_tied(binding.values, at)} for at in points]
    return list(dict.fromkeys(ruling_term(terms, Binding(binding.graph, at)) for at in sizes))


def undominated(sizes: Sequence[Dim]) -> list[Dim]:
    """The sizes, in their order, without those that another plainly always reaches."""
    kept: list[Dim] = []
    for size in sizes:
        if not any(range_of(other - size)[0] >= 0 for other in kept):
            kept = [*(other for other in kept if range_of(size - other)[0] < 0), size]
    return kept


def takeovers(terms: Sequence[Term], binding: Binding) -> list[Takeover]:
    """For each dimension, the first larger value at which the peak moves by more than a little.

    Dimensions that are tied to it grow with it.
    """
    given = binding.values.items()
    free = {name: v for name, v in given if isinstance(v, int) and name not in binding.ties}
    if len(terms) < 2 or not symbols_of(t.size for t in terms).keys() <= binding.values.keys():
        return []
    ruling = ruling_term(terms, binding)
    varied = list(free)[:_MOST_DIMENSIONS]
    found = (_takeover(terms, ruling, binding, free, name) for name in varied)
    return [takeover for takeover in found if takeover]


def _tied(ties: Mapping[str, Dim], free: Mapping[str, int]) -> dict[str, Dim]:
    return {name: Substitution(free)(size) for name, size in ties.items()}


def _takeover(
    terms: Sequence[Term], ruling: Term, binding: Binding, free: Mapping[str, int], name: str
) -> Takeover | None:
    def values_at(value: int) -> dict[str, Dim]:
        changed = {**free, name: value}
        return {**changed, **_tied(binding.ties, changed)}

    def heights(value: int) -> dict[Term, int]:
        at = Substitution(values_at(value))
        return {term: size for term in terms if isinstance(size := at(term.size), int)}

    def lead(value: int) -> tuple[int, int]:
        sizes = heights(value)
        return max(sizes.values()) - sizes[ruling], sizes[ruling]

    farthest = _FARTHEST * max(free[name], _TYPICAL)
    last = last_true(lambda value: lead(value)[0] == 0, free[name], farthest)
    gap, size = lead(4 * (last + 1))
    if last >= farthest or 100 * gap <= size or not _is_allowed(binding, values_at(last + 1)):
        return None
    beyond = heights(last + 1)
    return Takeover(name, last + 1, max(beyond, key=beyond.__getitem__))


def _is_allowed(binding: Binding, values: Mapping[str, Dim]) -> bool:
    in_range = all(isinstance(value, int) and value >= 0 for value in values.values())
    return in_range and Binding(binding.graph, values).violation() is None
