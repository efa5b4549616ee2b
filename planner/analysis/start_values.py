"""Which dimensions are free and which are tied, and where a page starts those without a value."""

import re
from collections.abc import Iterator, Mapping, Sequence

from liverange.analysis.binding import Binding, resolve_dims, ties_in
from liverange.ir.symbolic.dims import Dim, Substitution, symbols_of

_OTHERWISE = 128
_USUAL = {
    "batch|beam|^[bn]$|_dim0$": 1,
    "height|width|^[hw]$": 224,
    "channel": 3,
    "samples": 16_000,
    "total": 2 * _OTHERWISE,  # A past and a new sequence.
}
_NEARBY = 1024
_MOST_REPAIRS = 20


def ties_of(binding: Binding) -> dict[str, Dim]:
    """The user's ties, and those of the graph's own that no number has overridden."""
    symbols, at = binding.graph.symbols, binding.substitute
    own = ties_in(binding.graph.dims, symbols)
    kept = {name: size for name, size in own.items() if at(size) == binding.values.get(name)}
    return resolve_dims({n: str(size) for n, size in {**kept, **binding.ties}.items()}, symbols)


def start_values(binding: Binding, usual: Mapping[str, int] | None = None) -> dict[str, int]:
    """A usual value for each open dimension, moved to one that the shapes allow if one is found."""
    wished = {name: (usual or {}).get(name) or _usual(name) for name in binding.open}
    ranges = binding.graph.symbols
    values = {n: int(min(max(v, ranges[n].low), ranges[n].high)) for n, v in wished.items()}
    for _ in range(_MOST_REPAIRS):
        unmet = _unmet(binding, values)
        repaired = next(_repairs(unmet, values), None)
        if repaired is None:
            break
        values = repaired
    return values


def dims_at(binding: Binding, start: Mapping[str, int]) -> dict[str, int | str]:
    """What to plan with for the same question at these values of its open dimensions."""
    numbers = {name: size for name, size in binding.values.items() if isinstance(size, int)}
    return {**numbers, **start, **{name: str(size) for name, size in ties_of(binding).items()}}


def bound_at(binding: Binding, start: Mapping[str, int]) -> Binding:
    at = Substitution(start)
    return Binding(binding.graph, {**start, **{n: at(v) for n, v in binding.values.items()}})


def _usual(name: str) -> int:
    found = (value for pattern, value in _USUAL.items() if re.search(pattern, name.lower()))
    return next(found, _OTHERWISE)


def _unmet(binding: Binding, values: Mapping[str, int]) -> list[Dim]:
    """Sizes in the open dimensions of which one must be 0, and none is."""
    rule = bound_at(binding, values).violation()
    return [binding.substitute(zero) for zero in rule.zeros] if rule else []


def _repairs(zeros: Sequence[Dim], values: dict[str, int]) -> Iterator[dict[str, int]]:
    """Changes of one dimension that meet the rule. Raising one is tried before lowering one."""
    pairs = [(zero, name) for zero in zeros for name in symbols_of([zero]) if name in values]
    found = ((name, _root(zero, name, values)) for zero, name in pairs)
    roots = [(name, root) for name, root in found if root]
    for name, root in sorted(roots, key=lambda r: (r[1] < values[r[0]], r[1] == 1)):
        yield {**values, name: root}


def _root(zero: Dim, name: str, values: Mapping[str, int]) -> int | None:
    def at(value: int) -> Dim:
        return Substitution({**values, name: value})(zero)

    now, here, far = values[name], at(values[name]), at(values[name] + _NEARBY)
    guess = now
    if isinstance(here, int) and isinstance(far, int) and here != far:
        guess = now - here * _NEARBY // (far - here)  # Exact if the size is linear.
    around = (
        centre + side * gap for gap in range(_NEARBY) for centre in (now, guess) for side in (1, -1)
    )
    return next((value for value in around if value >= 1 and at(value) == 0), None)
