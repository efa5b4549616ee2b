"""A loop's state as a function of the trip: `start + trip * step`, guessed and then proved.

The first trip suggests a step for each size and each integer value. If the body turns the guess
for trip `i` into the guess for trip `i + 1`, it holds for every trip. Whatever fails that test
becomes unknown, and the rest is tested again.
"""

from collections.abc import Callable

from liverange.ir import dtypes
from liverange.ir.ops.base import Context
from liverange.ir.ops.control.bodies import Members
from liverange.ir.scalars import Ratio, Scalar
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim, Expr, Substitution
from liverange.ir.symbolic.polynomial import Atom
from liverange.ir.tensors import TensorType


class Trip:
    """The symbol for the number of the trip under way, counted from 0."""

    def __init__(self, ctx: Context, limit: Dim | None) -> None:
        self.ctx = ctx
        self.name = dims.name_after(ctx.node, "trip", ctx.op.name)
        last = None if limit is None else dims.maximum(limit - 1, 0)
        self.index = dims.symbol(self.name, 0, None, dims.Unknown(ctx.node, ctx.op.name, last))
        self.given_up: set[Dim] = set()
        """The symbols that stand for sizes whose growth could not be followed."""

    def decides(self, size: Scalar) -> bool:
        """Whether a size, or the bound of a symbol in it, changes with the trip."""
        return isinstance(size, Expr) and any(map(self._decides_symbol, size.symbols))

    def _decides_symbol(self, symbol: Atom) -> bool:
        bound = symbol.unknown.bound if symbol.unknown else None
        return symbol.name == self.name or self.decides(bound)

    def size_at(self, size: Dim, index: Dim) -> Dim:
        return Substitution({self.name: index})(size)

    def type_at(self, kind: TensorType, index: Dim) -> TensorType:
        return _mapped(kind, Substitution({self.name: index}))

    def guess(self, before: TensorType, after: TensorType) -> TensorType:
        """The state at this trip, if each trip changes it as the first does."""
        if before == after:
            return before
        if before.members is not None and after.members is not None:
            return self._guess_sequence(before, after)
        if not _same_rank(before, after):
            return TensorType(before.dtype, None)
        shape = (self._line(a, b) for a, b in zip(before.shape, after.shape))
        kind = before.like(self._unknown() if size is None else size for size in shape)
        if before.value is None or after.value is None or before.shape != after.shape:
            return kind
        return kind.with_values(map(self._value_line, before.value, after.value))

    def weaken(self, guess: TensorType, found: TensorType) -> TensorType:
        """The guess without those parts that the body's result does not bear out."""
        expected = self.type_at(guess, self.index + 1)
        if guess.members is not None:
            holds = found.members is not None and _runs(found) == _runs(expected)
            return guess if holds else TensorType(guess.dtype, None)
        if not _same_rank(guess, found):
            return TensorType(guess.dtype, None)
        kind = guess.like(
            size if size in self.given_up or dims.equal(want, got) else self._unknown()
            for size, want, got in zip(guess.shape, expected.shape, found.shape)
        )
        if not (guess.value and expected.value and found.value and kind.shape == guess.shape):
            return kind
        triples = zip(guess.value, expected.value, found.value)
        return kind.with_values(value if want == got else None for value, want, got in triples)

    def _line(self, start: Dim, second: Dim) -> Dim | None:
        step = second - start
        if isinstance(step, Expr) and self.decides(step):
            return None
        return start + self.index * step

    def _value_line(self, start: Scalar, second: Scalar) -> Scalar:
        if isinstance(start, int | Expr) and isinstance(second, int | Expr):
            return self._line(start, second)
        return start if start == second else None

    def _unknown(self) -> Dim:
        size = self.ctx.unknown()
        self.given_up.add(size)
        return size

    def _guess_sequence(self, before: TensorType, after: TensorType) -> TensorType:
        """Only a list that gains equal tensors at its end is followed."""
        dtype = after.dtype if before.dtype == dtypes.UNKNOWN else before.dtype
        added = _runs(after)[-1:]
        gain = sum(n for _, n in _runs(after)) - sum(n for _, n in _runs(before))
        if not added or self.decides(gain) or self.decides(added[0][0].nbytes):
            return TensorType(dtype, None)
        members = (*_runs(before), (added[0][0], gain * self.index))
        return TensorType(dtype, None, members=members)


def _same_rank(a: TensorType, b: TensorType) -> bool:
    return a.known_shape is not None and b.known_shape is not None and a.rank == b.rank


def _runs(sequence: TensorType) -> Members:
    """A sequence's members without their values, with equal neighbours as one run."""
    runs: list[tuple[TensorType, Dim]] = []
    for kind, count in sequence.members or ():
        if runs and runs[-1][0] == kind.like():
            runs[-1] = (runs[-1][0], runs[-1][1] + count)
        elif count != 0:
            runs.append((kind.like(), count))
    return tuple(runs)


def _mapped(kind: TensorType, change: Callable[[Dim], Dim]) -> TensorType:
    if kind.members is not None:
        members = ((_mapped(member, change), change(count)) for member, count in kind.members)
        return TensorType(kind.dtype, None, members=tuple(run for run in members if run[1] != 0))
    if kind.known_shape is None:
        return kind
    values = kind.value and [
        change(e) if isinstance(e, Expr) else None if isinstance(e, Ratio) else e
        for e in kind.value
    ]
    return kind.like(map(change, kind.shape)).with_values(values or None)
