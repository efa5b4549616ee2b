"""What is certain of a graph over whole ranges of its dimensions, without trying each value.

If the peak is `max(4*n*n, 400*n)`, every n from 1,000 up needs 4,000,000 bytes or more. If a node
asks for `n % 16 == 0`, no n from 33 to 47 can run. A search splits the ranges that are left.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from liverange.analysis.position_tables import lookups
from liverange.analysis.rounding import loses_value, needs_concrete_shapes
from liverange.analysis.usage import Usage
from liverange.ir.symbolic.dims import Dim, Expr, symbols_of, total
from liverange.ir.symbolic.intervals import Intervals

LARGEST_TRIED = 2**62
_MOST_WORK = 300_000
"""In terms of polynomials summed, which take about a microsecond each."""

Box = Mapping[str, tuple[int, int]]
"""A range for each dimension that has no value."""


class PeakBounds:
    """Lower bounds on the peak, in terms of the open dimensions. `formula` is the tightest."""

    def __init__(self, usage: Usage) -> None:
        self.usage, self.binding = usage, usage.binding
        self.rounding = needs_concrete_shapes(self.binding.graph)
        symbols, values = self.binding.graph.symbols, self.binding.values
        tied = [(symbols[name], size) for name, size in values.items() if isinstance(size, Expr)]
        self.in_range: list[Dim] = [size for _, size in tied]
        self.in_range += [s.high - size for s, size in tied if isinstance(s.high, int)]
        spare = self._here([rows - end for _, rows, end in lookups(self.binding.graph)])
        self.in_range += [size for size in spare if isinstance(size, Expr)]
        """Where one is negative, a tied dimension has no valid value, or a table too few rows."""
        assumed = [*self.binding.graph.assumptions, *(size - int(s.low) for s, size in tied)]
        self.assumptions = [size for size in self._here(assumed) if self._is_decided([size])]
        rules = (self._here(rule.zeros) for rule in (*self.binding.limits, *self.binding.rules))
        self.rules = [zeros for zeros in rules if 0 not in zeros and self._is_decided(zeros)]

    def _here(self, sizes: Sequence[Dim]) -> list[Dim]:
        return list(dict.fromkeys(map(self.binding.substitute, sizes)))

    def _is_decided(self, sizes: Sequence[Dim]) -> bool:
        return not any(found.unknown for found in symbols_of(sizes).values())

    @cached_property
    def formula(self) -> list[Dim]:
        """The peak's own terms, with data-dependent sizes as the plan takes them."""
        is_worst = self.binding.accuracy == "upper_bound"
        at = self.binding.at_bounds if is_worst else self.binding.substitute
        return [at(term.size) for term in self.usage.lifetimes.peak_terms]

    @cached_property
    def tensors(self) -> list[Dim]:
        """The weights and any one tensor. It holds in every order, whatever is reused."""
        sizes = self._here(list({buffer.size: None for buffer in self.usage.trace.transients}))
        return [*self.inputs, *(self._weights + size for size in sizes)]

    @cached_property
    def inputs(self) -> list[Dim]:
        """What is there before any node has run. It holds whatever the nodes make."""
        storage = self.usage.lifetimes.storage
        given = total(storage.size(tensor) for tensor in storage.graph.inputs)
        return [self._weights + self.binding.substitute(given)]

    @cached_property
    def _weights(self) -> Dim:
        own = set(self.binding.graph.resident)
        kept = (b for b in self.usage.trace.buffers if b.resident and not own.isdisjoint(b.tensors))
        return self.binding.substitute(total(buffer.size for buffer in kept))

    def rules_out(
        self, box: Box, lower_bound: Sequence[Dim], budget: int, trusts_rules: bool = True
    ) -> bool:
        """Whether no value in the box both runs and fits."""
        within = Intervals(box)
        if any(within(size)[1] < 0 for size in self.in_range):
            return True
        if not all(within(size)[0] >= 0 for size in self.assumptions):
            lower_bound, trusts_rules = (), False
        if any(within(size)[0] > budget for size in (*self.inputs, *lower_bound)):
            return True
        return trusts_rules and any(_is_broken(zeros, within) for zeros in self.rules)

    def cost(self, lower_bound: Sequence[Dim]) -> int:
        """Of one call of `rules_out`."""
        sizes = [
            *lower_bound,
            *self.inputs,
            *self.assumptions,
            *(z for row in self.rules for z in row),
        ]
        return 10 + sum(map(_term_count, sizes))


def _is_broken(zeros: Sequence[Dim], within: Intervals) -> bool:
    return not any(low <= 0 <= high for low, high in map(within, zeros))


def _term_count(size: Dim) -> int:
    return 1 + sum(map(str(size).count, "*+-/,"))


def halves(low: int, high: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """A wide range is cut by orders of magnitude."""
    middle = math.isqrt(low * high) if high > 4 * low else (low + high) // 2
    return (low, middle), (middle + 1, high)


def cannot_fit(usage: Usage, budget: int) -> bool:
    """Whether it is certain that no values of the open dimensions, from 1, both run and fit."""
    bounds, symbols = PeakBounds(usage), usage.binding.graph.symbols
    lower_bound, trusts_rules = _tightest_bound(bounds)
    ends = ((name, symbols[name]) for name in usage.binding.open)
    pending: list[Box] = [{n: (max(int(s.low), 1), LARGEST_TRIED) for n, s in ends}]
    for _ in range(max(_MOST_WORK // bounds.cost(lower_bound), 1)):
        box = pending.pop()
        if not bounds.rules_out(box, lower_bound, budget, trusts_rules):
            corner = {name: (low, low) for name, (low, _) in box.items()}
            if not bounds.rules_out(corner, lower_bound, budget, trusts_rules):
                return False
            pending += _parts(box, corner, bounds)
        if not pending:
            return True
    return False


def _tightest_bound(bounds: PeakBounds) -> tuple[list[Dim], bool]:
    """The tightest lower bound that stays valid after shapes are inferred with numbers.

    The second result says whether the graph's constraints stay valid too.
    """
    found = bounds.rounding
    if found.is_narrow or found.is_inexact:
        return [], False
    causes = (symbol.unknown.cause for symbol in bounds.binding.data_dependent if symbol.unknown)
    may_settle = any(node.bodies or loses_value(node) for node in bounds.binding.graph.nodes)
    is_vague = bounds.binding.data_dependent and ("length" in causes or may_settle)
    return bounds.tensors if is_vague else bounds.formula, True


def _parts(box: Box, corner: Box, bounds: PeakBounds) -> Iterator[Box]:
    """Cut along a dimension that keeps the corner from running, or else along the widest."""
    at = Intervals(corner)
    broken = (zeros for zeros in bounds.rules if _is_broken(zeros, at))
    blamed = symbols_of(next(broken, ()))
    wide = [name for name, (low, high) in box.items() if low < high]
    name = max(wide, key=lambda n: (n in blamed, box[n][1] / box[n][0]))
    return ({**box, name: part} for part in reversed(halves(*box[name])))
