"""How the peak grows: the term that rules at a binding, and where another takes over."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from liverange.analysis.binding import Binding
from liverange.analysis.fit import last_true
from liverange.analysis.peaks import Term
from liverange.ir.dims import Substitution, symbols_of

_FARTHEST = 2**24


class Takeover(NamedTuple):
    """From this value of a dimension on, the others unchanged, another term sets the peak."""

    dimension: str
    value: int
    term: Term


def ruling_term(terms: Sequence[Term], binding: Binding) -> Term:
    return max(terms, key=lambda term: binding.assumed(term.size) or 0)


def takeovers(terms: Sequence[Term], binding: Binding) -> list[Takeover]:
    """For each dimension, the first larger value at which the peak moves by more than a little."""
    values = {name: v for name, v in binding.values.items() if isinstance(v, int)}
    names = symbols_of(term.size for term in terms)
    if len(terms) < 2 or not names.keys() <= values.keys():
        return []
    ruling = ruling_term(terms, binding)
    found = (_takeover(terms, ruling, values, name) for name in names)
    return [t for t in found if t and _is_allowed(binding, {**values, t.dimension: t.value})]


def _takeover(
    terms: Sequence[Term], ruling: Term, values: Mapping[str, int], name: str
) -> Takeover | None:
    def heights(value: int) -> dict[Term, int]:
        at = Substitution({**values, name: value})
        return {term: size for term in terms if isinstance(size := at(term.size), int)}

    def lead(value: int) -> tuple[int, int]:
        sizes = heights(value)
        return max(sizes.values()) - sizes[ruling], sizes[ruling]

    last = last_true(lambda value: lead(value)[0] == 0, values[name], _FARTHEST)
    gap, size = lead(4 * (last + 1))
    if last >= _FARTHEST or 100 * gap <= size:
        return None
    beyond = heights(last + 1)
    return Takeover(name, last + 1, max(beyond, key=beyond.__getitem__))


def _is_allowed(binding: Binding, values: Mapping[str, int]) -> bool:
    return Binding(binding.graph, values).violation() is None
