"""Values for a graph's dimensions: reading them, checking them, and what they leave open."""

import math
import operator
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Literal
from weakref import WeakKeyDictionary

from liverange.ir.graph import Constraint, Graph, Node
from liverange.ir.symbolic.dims import Dim, Expr, Substitution, minimum, symbol, symbols_of
from liverange.ir.symbolic.intervals import Intervals
from liverange.ir.symbolic.parsing import parse_dim
from liverange.ir.symbolic.polynomial import Atom, from_atom, range_of
from liverange.ir.symbolic.proofs import never_negative
from liverange.ir.tensors import Tensor, shape_text
from liverange.support.errors import ShapeError, UsageError, unknown_name
from liverange.support.units import parse_count

Accuracy = Literal["exact", "upper_bound", "lower_bound"]
Dims = Mapping[str, int | str]
"""A number for each name, or an expression in other names, such as `"past+seq"`."""

MAX_DIM = 2**128
_MOST_FLAGS = 20


def dim_flags(names: Iterable[str]) -> str:
    listed = list(names)
    flags = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in listed[:_MOST_FLAGS])
    more = len(listed) - _MOST_FLAGS
    return f"{flags} and {more:,} more" if more > 0 else flags


def expect_dims(given: object) -> None:
    if not isinstance(given, Mapping):
        raise UsageError(f'dims cannot be {given!r}. Write it as dims={{"batch": 8}}.')


def resolve_dims(given: Dims, symbols: Mapping[str, Atom]) -> dict[str, Dim]:
    """Each given dimension as a number, or in terms of the dimensions that are still open."""
    names = {name: from_atom(found) for name, found in symbols.items()}
    values = {name: _read_value(name, value, names) for name, value in given.items()}
    for _ in range(len(values) + 1):
        if not symbols_of(values.values()).keys() & values.keys():
            return {name: _in_range(symbols[name], value) for name, value in values.items()}
        _refuse_circles(values)
        try:
            values = {name: Substitution(values)(value) for name, value in values.items()}
        except ZeroDivisionError:
            raise UsageError("a dimension is tied to a division by zero.") from None
    raise UsageError("the dimensions are tied in a circle. Give one of them a number.")


def ties_in(given: Dims, symbols: Mapping[str, Atom]) -> dict[str, Dim]:
    """The dimensions that are given in terms of others, whatever values those have."""
    names = {name: from_atom(found) for name, found in symbols.items()}
    tied = {n: v for n, v in given.items() if isinstance(_read_value(n, v, names), Expr)}
    return resolve_dims(tied, symbols)


def _refuse_circles(values: Mapping[str, Dim]) -> None:
    for name, value in values.items():
        if name in symbols_of([value]):
            raise UsageError(f"{name!r} is tied to itself, in a circle. Give it a number.")


def _read_value(name: str, value: object, names: Mapping[str, Dim]) -> Dim:
    if name not in names:
        raise unknown_name("dimension", name, names)
    if hasattr(value, "__index__") and not isinstance(value, bool):
        with suppress(TypeError):  # An array has the method whatever its shape.
            return operator.index(value)
    if isinstance(value, str) and (count := parse_count(value)) is not None:
        return count
    size = parse_dim(value, names) if isinstance(value, str) else None
    if size is None and isinstance(value, str):  # As in `past+4k`.
        size = parse_dim(re.sub(r"\b(\d+)[kK]\b", r"(\1*1024)", value), names)
    if size is None:
        raise UsageError(
            f"dimension {name!r} cannot be {value!r}. Give a whole number, or an expression in "
            f"the model's dimensions: {', '.join(names)}."
        )
    return size


def _in_range(found: Atom, value: Dim) -> Dim:
    """Shapes were simplified for a symbol's range, and say nothing outside it."""
    if not isinstance(value, int):
        return value
    if not 0 <= value <= MAX_DIM:
        shown = f", not {value}" if abs(value) <= MAX_DIM else ""
        raise UsageError(f"dimension {found.name!r} must be from 0 to 2^128{shown}.")
    if value > found.high:
        raise UsageError(f"dimension {found.name!r} can be at most {found.high}, not {value}.")
    if 0 < value < found.low:  # For 0, `may_be_empty` widens the range.
        raise UsageError(f"dimension {found.name!r} must be at least {found.low}, not {value}.")
    return value


def may_be_empty(graph: Graph, values: Mapping[str, Dim]) -> dict[str, Dim]:
    """New symbols for dimensions bound to 0, where shapes were inferred for 1 and more."""
    empty = (name for name, value in values.items() if value == 0)
    return {name: symbol(name, low=0) for name in empty if graph.symbols[name].low > 0}


class Binding:
    """Turns symbolic sizes into numbers, and knows how far those can be trusted."""

    def __init__(
        self, graph: Graph, values: Mapping[str, Dim], ties: Mapping[str, Dim] | None = None
    ) -> None:
        self.graph, self.values = graph, values
        self.ties = ties or {}
        """The dimensions that were given in terms of others, as those terms."""
        self.substitute = Substitution(values)
        """A size with the given dimensions in place, and those that data decides left open."""
        self.open = [name for name in graph.dimensions if name not in values]
        self.data_dependent = [s for n, s in graph.symbols.items() if s.unknown and n not in values]
        self.has_unsized = any(kind.nbytes is None for kind in graph.types)
        self.accuracy: Accuracy = self._accuracy()
        self.at_bounds = Substitution(self._ends(upper=True))
        """As `substitute`, with what data decides at its bound where it has one."""

    def exact(self, size: Dim) -> int | None:
        """The size, if the given dimensions decide it."""
        return _number(self.substitute(size))

    def bound(self, size: Dim) -> int | None:
        """The most that a size can be whatever the data, if there is such a number."""
        return self._extreme(size, self.at_bounds, 1)

    def assumed(self, size: Dim) -> int | None:
        """The size that totals use, as `accuracy` describes. None while a dimension is open."""
        if self.accuracy == "lower_bound":
            number = self._extreme(size, self._at_least, -1)
        else:
            number = self.bound(size)
        return None if number is None else max(number, 0)

    def _extreme(self, size: Dim, at_end: Substitution, sign: int) -> int | None:
        """Most sizes rise with each count that data decides. What is left over, `n - k`, falls."""
        number = _number(at_end(size))
        if number is None or not self.data_dependent or isinstance(size, int):
            return number
        if self._spans(size)[sign > 0] == number:
            return number
        ranged = self._in_ranges(size)
        if isinstance(ranged, int):
            return ranged
        end = ranged.high if sign > 0 else max(ranged.low, 0)
        if end == number or never_negative(sign * (number - ranged)):
            return number
        return end if isinstance(end, int) else None

    @cached_property
    def _at_least(self) -> Substitution:
        return Substitution(self._ends(upper=False))

    @cached_property
    def _spans(self) -> Intervals:
        spans = Intervals({name: range_of(value) for name, value in self.values.items()})
        for found in self.data_dependent:  # In order, so that a chain of bounds does not recurse.
            spans(from_atom(found))
        return spans

    @cached_property
    def _in_ranges(self) -> Substitution:
        """The given dimensions, and for each that data decides a symbol with numbers as ends."""
        ranges = dict(self.values)
        for found in self.data_dependent:  # A bound names only sizes that come before it.
            bound = found.unknown.bound if found.unknown else None
            high = math.inf if bound is None else range_of(Substitution(ranges)(bound))[1]
            low = int(found.low)
            limit = max(high, low) if isinstance(high, int) else None
            ranges[found.name] = symbol(found.name, low, limit)
        return Substitution(ranges)

    @cached_property
    def first_unsized(self) -> Tensor | None:
        """The first tensor whose rank or element width is not known, in a body if need be."""
        return next((t for t in _all_tensors(self.graph) if t.type.nbytes is None), None)

    @property
    def rules(self) -> list[Constraint]:
        """What the graph asks of its dimensions."""
        return _rules(self.graph)

    @property
    def limits(self) -> list[Constraint]:
        """That each count which was given in the data's place is within its bound."""
        symbols = self.graph.symbols
        counts = [name for name in self.values if name in symbols and symbols[name].unknown]
        return list(filter(None, map(_data_limits(self.graph).get, counts))) if counts else []

    def violation(self) -> Constraint | None:
        """The first thing that the graph asks of its dimensions and does not get."""
        return next(filter(self.breaks, (*self.limits, *self.rules)), None)

    def breaks(self, rule: Constraint) -> bool:
        return all(self.exact(zero) for zero in rule.zeros)

    @property
    def assumptions_hold(self) -> bool:
        return all((self.exact(size) or 0) >= 0 for size in self.graph.assumptions)

    def check(self) -> None:
        if (rule := self.violation()) is None:
            return
        node, involved = rule.node, symbols_of(rule.zeros)
        at = ", ".join(f"{n}={value}" for n, value in self.values.items() if n in involved)
        shapes = (
            f"{t.name}: {shape_text(t.type.known_shape and map(self.substitute, t.shape))}"
            for t in node.reads[:8]
        )
        remedy = "Choose dimensions that the model allows"
        if rule not in self.limits:
            remedy += ", or export it again with them dynamic"
        raise ShapeError(
            f"shape conflict at node {node.name!r} ({node.op.name}) with {at}: {rule.reason}. "
            f"Its inputs: {'; '.join(shapes)}. {remedy}."
        )

    def _accuracy(self) -> Accuracy:
        causes = [found.unknown for found in self.data_dependent if found.unknown]
        if self.has_unsized or self.graph.omissions or any(cause.bound is None for cause in causes):
            return "lower_bound"
        return "upper_bound" if causes or self.graph.counts_worst_case else "exact"

    def _ends(self, upper: bool) -> dict[str, Dim]:
        """The given dimensions, and the others at one end of their range where there is one."""
        ends = dict(self.values)
        for found in self.data_dependent:
            end = found.unknown.bound if upper and found.unknown else int(found.low)
            if end is not None:
                ends[found.name] = Substitution(ends)(end)
        pending = [name for name, end in ends.items() if isinstance(end, Expr)]
        for _ in pending:  # A bound may name another size that data decides.
            before = dict(ends)
            at = Substitution(before)
            ends.update({name: at(ends[name]) for name in pending})
            if ends == before:
                break
        return ends


def _number(size: Dim) -> int | None:
    return size if isinstance(size, int) else None


def _all_tensors(graph: Graph) -> Iterator[Tensor]:
    yield from (*graph.inputs, *graph.resident)
    for node in graph.nodes:
        for body in node.bodies:
            yield from _all_tensors(body)
        yield from node.writes


_known_rules: WeakKeyDictionary[Graph, list[Constraint]] = WeakKeyDictionary()


def _rules(graph: Graph) -> list[Constraint]:
    """The graph's constraints, and that no size is negative."""
    if graph not in _known_rules:
        sizes = (size for kind in graph.types for size in kind.known_shape or ())
        doubtful = {size for size in sizes if isinstance(size, Expr) and size.low < 0}
        rules = list(graph.constraints)
        for node in graph.nodes if doubtful else ():
            for size in (s for tensor in node.writes for s in tensor.type.known_shape or ()):
                if size in doubtful:
                    doubtful.remove(size)
                    reason = "an output would have a negative size"
                    rules.append(Constraint((minimum(size, 0),), reason, node))
        _known_rules[graph] = rules
    return _known_rules[graph]


_known_limits: WeakKeyDictionary[Graph, dict[str, Constraint]] = WeakKeyDictionary()


def _data_limits(graph: Graph) -> dict[str, Constraint]:
    """For each size that data decides, that it is within the bound that the dimensions set."""
    if graph not in _known_limits:
        limits = _known_limits[graph] = {}
        causes = [(found, found.unknown) for found in graph.symbols.values() if found.unknown]
        makers = _outermost_nodes(graph) if causes else {}
        for found, cause in causes:
            if isinstance(cause.bound, Expr) and cause.node in makers:
                # A plain symbol of that name, since the algebra takes the bound for granted.
                excess = minimum(cause.bound - symbol(found.name, low=0), 0)
                reason = f"{found.name} can be at most {cause.bound}"
                limits[found.name] = Constraint((excess,), reason, makers[cause.node])
    return _known_limits[graph]


def _outermost_nodes(graph: Graph) -> dict[str, Node]:
    """For the name of a node at any depth, the node of this graph that is or holds it."""
    found = {}
    for node in graph.nodes:
        inner = (name for body in node.bodies for name in _outermost_nodes(body))
        found.update(dict.fromkeys((node.name, *inner), node))
    return found
