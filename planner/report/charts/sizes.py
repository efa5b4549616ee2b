"""Symbolic sizes as data for `sizes.js`, with the sliders that they are written in.

Each size is an index into one list of expressions, whose operands are indices too:

    ["number", "64"]   ["slider", 0]   ["//", a, b]   ["%", a, b]   ["min", ...]   ["max", ...]
    ["sum", ["4", a, b], ["64"]]       which is 4*a*b + 64

Numbers are text, since they pass 2^53.
"""

import shlex
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property

from liverange.analysis.binding import Binding
from liverange.analysis.start_values import bound_at, ties_of
from liverange.ir.symbolic.dims import Dim, Expr, minimum, symbol, symbols_of
from liverange.ir.symbolic.polynomial import Atom, from_atom
from liverange.report.document import Json
from liverange.report.words import dims_text, printable

_NEEDS_NUMBERS = "Some of this model's shapes follow only from numbers, so the page has no sliders."
_ONE_TRACE = "This trace holds only at its own sizes, so the page has no sliders."
_LIVE = "Each change is planned."
_FALLS = (
    "Some sizes fall as a count that the data decides rises. The page cannot bound those at "
    "other values, so it has no sliders."
)


def _unbounded(found: Atom) -> Dim:
    """The symbol without its range, which would let the algebra decide a test of that range."""
    return symbol(found.name, low=0)


class Sizes:
    """The expressions of one page. Without sliders they are all plain numbers."""

    def __init__(
        self,
        bindings: Sequence[Binding],
        start: Mapping[str, int],
        *,
        held: Collection[str] = (),
        is_symbolic: bool = True,
        is_live: bool = False,
    ) -> None:
        """`start` has the values that the page chose. Dimensions in `held` get no slider."""
        self.is_live = is_live
        """Whether it is for the calculator, which plans each change and so needs only numbers."""
        self.may_be_zero: Collection[str] = ()
        """The dimensions whose sizes hold at 0 too, below their range."""
        self._start = start
        self._bindings = [bound_at(b, {n: start[n] for n in b.open}) for b in bindings]
        self._values = {n: v for b in self._bindings for n, v in b.values.items()}
        self._symbols = {n: s for b in bindings for n, s in b.graph.symbols.items()}
        self._ties = {n: size for b in bindings for n, size in ties_of(b).items()}
        self.accuracy = self._bindings[0].accuracy
        self.frozen = _LIVE if is_live else self._obstacle() if is_symbolic else _NEEDS_NUMBERS
        """Why there are no sliders, if the model has dimensions and there are none."""
        self._held = held
        self._expressions: dict[tuple[object, ...], int] = {}
        self._known: dict[Dim, int] = {}
        self._rules: list[Json] = []

    @cached_property
    def free(self) -> dict[str, int]:
        """The dimensions that a user would give, with the values that the page opens at."""
        names = (n for n in self._symbols if n not in self._ties and n not in self._held)
        return {n: value for n in names if isinstance(value := self._values.get(n), int)}

    @cached_property
    def sliders(self) -> list[str]:
        return [] if self.frozen else list(self.free)

    def of(self, size: Dim) -> int:
        """The index of what `Binding.assumed` makes of this size."""
        if size not in self._known:
            if self.frozen or isinstance(size, int):
                numbers = (binding.assumed(size) for binding in self._bindings)
                found = self._add("number", str(next((n for n in numbers if n is not None), 0)))
            else:
                found = self._polynomial(size)
                if size.low < 0:
                    found = self._add("max", found, self.of(0))
            self._known[size] = found
        return self._known[size]

    def total(self, sizes: Iterable[Dim]) -> int:
        return self._add("sum", *((str(n), self.of(size)) for size, n in Counter(sizes).items()))

    def highest(self, sizes: Iterable[Dim]) -> int:
        return self._add("max", *map(self.of, sizes))

    def is_exact(self, size: Dim) -> bool:
        """Whether the dimensions decide it, and no data has a say."""
        return symbols_of([size]).keys() <= self._values.keys()

    def require(self, zeros: Iterable[Dim], reason: str, is_advice: bool = False) -> None:
        """Unless one of these sizes is 0, the page gives the reason: with figures, if advice."""
        indices = [self._polynomial(zero) for zero in zeros]
        self._rules.append({"zeros": indices, "reason": printable(reason), "advice": is_advice})

    def limit(self, name: str, most: int, reason: str, is_advice: bool = False) -> None:
        if name in self.sliders:
            self.require([minimum(most - _unbounded(self._symbols[name]), 0)], reason, is_advice)

    def to_json(self) -> Json:
        """Call it last, once every size of the page is among the expressions."""
        ties = {} if self.frozen else self._ties
        for name in (*self.sliders, *ties):
            self._require_range(self._symbols[name], ties.get(name))
        if self.sliders:
            self._require_assumptions()
            self._require_shapes()
        tied = [
            {"name": printable(n), "formula": printable(str(size)), "size": self.of(size)}
            for n, size in ties.items()
        ]
        return {
            "sliders": [self._slider(name) for name in self.sliders],
            "tied": tied,
            "rules": self._rules,
            "frozen": self.frozen,
            "planned": dims_text(self.free),
            "chosen": dims_text(self._start),
            "expressions": list(self._expressions),
        }

    def _require_range(self, found: Atom, tie: Dim | None) -> None:
        """Shapes were simplified for a symbol's range, and say nothing outside it."""
        subject = found.name if tie is None else f"{found.name}, which is {tie},"
        if tie is not None:
            low = self._least(found.name)
            self.require([minimum(tie - low, 0)], f"{subject} is planned only from {low} up")
        if isinstance(found.high, int):
            room = found.high - (_unbounded(found) if tie is None else tie)
            self.require([minimum(room, 0)], f"{subject} can be at most {found.high:,}")

    def _require_assumptions(self) -> None:
        """Beyond what its formulas assume, a model may run well, at sizes that they do not give."""
        assumed = dict.fromkeys(size for b in self._bindings for size in b.graph.assumptions)
        for size in filter(self.is_exact, assumed):
            self.require([minimum(size, 0)], "the page's formulas do not hold there")
            self._rules[-1]["needs_planning"] = True

    def _require_shapes(self) -> None:
        rules = {rule.zeros: rule for b in self._bindings for rule in reversed(b.rules)}
        for zeros, rule in reversed(rules.items()):
            if all(map(self.is_exact, zeros)):
                self.require(zeros, f"at {rule.node.op.name} {rule.node.name}, {rule.reason}")

    def _slider(self, name: str) -> Json:
        low = self._least(name)
        flag = printable(f"--dim {shlex.quote(f'{name}=')}")
        start = str(self._values[name])
        return {"name": printable(name), "flag": flag, "low": str(low), "start": start}

    def _least(self, name: str) -> int:
        return 0 if name in self.may_be_zero else int(self._symbols[name].low)

    def _add(self, *expression: object) -> int:
        return self._expressions.setdefault(expression, len(self._expressions))

    def _polynomial(self, size: Dim) -> int:
        if isinstance(size, int):
            return self._add("number", str(size))
        terms = [(str(count), *map(self._factor, monomial)) for monomial, count in size.terms]
        return self._add("sum", *terms)

    def _factor(self, factor: Atom) -> int:
        if factor.kind != "symbol":
            return self._add(factor.kind, *map(self._polynomial, factor.args))
        if factor.name in self._ties:
            return self._polynomial(self._ties[factor.name])
        if factor.name in self.sliders:
            return self._add("slider", self.sliders.index(factor.name))
        return self._polynomial(self._values.get(factor.name, self._end_of(factor)))

    def _end_of(self, count: Atom) -> Dim:
        """Where a count that the data decides is taken, as `accuracy` says."""
        bound = count.unknown.bound if count.unknown else None
        return bound if self.accuracy == "upper_bound" and bound is not None else int(count.low)

    def _obstacle(self) -> str:
        """Counts can stand at one end of their range only if every size rises with them."""
        if not all(binding.graph.has_formulas for binding in self._bindings):
            return _ONE_TRACE

        @cache
        def rises(size: Dim) -> bool:
            if not isinstance(size, Expr) or self.is_exact(size):
                return True
            terms = (t for t in size.terms if not all(self.is_exact(from_atom(f)) for f in t[0]))
            return all(count > 0 and all(map(factor_rises, factors)) for factors, count in terms)

        def factor_rises(factor: Atom) -> bool:
            if factor.low < 0 or self.is_exact(from_atom(factor)):
                return factor.low >= 0
            if factor.kind == "symbol":
                return rises(self._end_of(factor))
            if factor.kind == "//":
                return rises(factor.args[0]) and self.is_exact(factor.args[1])
            return factor.kind != "%" and all(map(rises, factor.args))

        sizes = (kind.nbytes or 0 for b in self._bindings for kind in b.graph.types)
        return "" if self.accuracy == "exact" or all(map(rises, sizes)) else _FALLS
