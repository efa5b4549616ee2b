"""Finds out whether a model's sizes follow formulas, by tracing it at a few other sizes.

Formulas are fitted to five traces near the example. They count only once they have predicted a
further trace for each dimension, far out along it, where windows and chunks begin to tell.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from liverange.frontends.torch.recording import Recording
from liverange.frontends.torch.request import Sizes, Traces
from liverange.frontends.torch.size_formulas import Series, agrees, fitted
from liverange.ir.symbolic.dims import Dim, Shape, symbol
from liverange.ir.tensors import Role
from liverange.support.errors import LiverangeError, ShapeError

_NEAR = 4
_LONGEST_STEP = 4096
_FARTHEST = 2**17 + 2**15
_MOST_INPUT_VALUES = 2**20
"""Far out, the example's inputs must stay small: the user's code may make them with numpy."""


class Range(NamedTuple):
    """The values at which a dimension gives the same calls as at the example's."""

    start: int
    step: int = 1
    rises: bool = True

    def near(self) -> list[int]:
        """Alternating bits give both remainders at each halving."""
        units = self.start // self.step
        if not self.rises:
            wanted = [units - 1, units * 5 // 6 - 1, units * 2 // 3, units // 2 + 1]
        else:
            bits = int("10" * 32, 2) >> (64 - max(units, 4).bit_length())
            wanted = [units + 1, bits, 2 * bits + 1 - bits % 2, bits + bits // 2 + 2]
        found: list[int] = []
        for value in wanted:
            while value == units or value in found:
                value += 1 if self.rises else -1
            found.append(value)
        return [value * self.step for value in found]


class Formulas(NamedTuple):
    sizes: Sizes
    reference: Recording
    """The trace at those sizes, which is what they are formulas for."""
    shapes: list[Shape]
    multiples: Mapping[str, int]
    """They hold where each of these dimensions is a multiple of its number."""
    holds_below: bool
    """Whether they are right at a quarter of those sizes too."""


class Sampler:
    """A dimension of 1 spares copies and broadcasts, so none is sampled there."""

    def __init__(self, traces: Traces, example: Sizes) -> None:
        self.traces, self.example = traces, example
        self.start = {name: max(value, 2) for name, value in example.items()}
        self.samples: list[tuple[Sizes, Recording]] = []
        self._steps: dict[str, int] = {}

    @cached_property
    def formulas(self) -> Formulas | None:
        self.traces.recording(self.example)  # If that fails, it is the user's to know.
        try:
            self.samples = [(self.start, self.traces.recording(self.start))]
        except ShapeError:
            return None
        ranges = {name: Range(value) for name, value in self.start.items()}
        if not ranges or self.reference.has_branches:
            return None
        if not self._sample(ranges):
            for name in ranges:
                if (found := self._probe(name)) is None:
                    return None
                ranges[name] = found
            if not self._sample(ranges):
                return None
        self._steps = {name: 1 for name, found in ranges.items() if found.step == 1} | self._steps
        shapes = self._confirmed(ranges)
        multiples = {name: r.step for name, r in ranges.items() if r.step > self.step(name)}
        if shapes is None:
            return None
        below = self._holds_below(ranges, shapes)
        return Formulas(self.start, self.reference, shapes, multiples, below)

    @property
    def reference(self) -> Recording:
        return self.samples[0][1]

    def step(self, name: str) -> int:
        """The least by which a dimension can change and the model still run."""
        if name not in self._steps:
            value = self.example[name]
            running = (
                s
                for s in _divisors(value)
                if self._runs(name, value + s) or self._runs(name, value - s)
            )
            self._steps[name] = next(running, value)
        return self._steps[name]

    def _runs(self, name: str, value: int) -> bool:
        with suppress(LiverangeError):
            return value > 0 and bool(self.traces.recording({**self.example, name: value}))
        return False

    def _like(self, sizes: Sizes) -> Recording | None:
        """Raises a `ShapeError` where the model does not run."""
        found = self.traces.like(self.reference, sizes)
        weights = (t for t, given in self.reference.given.items() if given.is_parameter)
        is_same = found and all(found.shapes[t] == self.reference.shapes[t] for t in weights)
        return found if is_same else None

    def _sample(self, ranges: Mapping[str, Range]) -> bool:
        """Each dimension takes its values in another order, so that no two rise together."""
        columns = [r.near() for r in ranges.values()]
        del self.samples[1:]
        for row in range(_NEAR):
            values = (
                column[(row + i + i // _NEAR * row) % _NEAR] for i, column in enumerate(columns)
            )
            sizes, found = dict(zip(ranges, values)), None
            with suppress(LiverangeError):
                found = self._like(sizes)
            if found is None:
                return False
            self.samples.append((sizes, found))
        return True

    def _probe(self, name: str) -> Range | None:
        """The least step that gives the same calls. Downwards, if the example is at a limit."""
        start, least = self.start[name], self.step(name)
        rises = self._runs(name, start + least)
        for step in (step for step in _divisors(start) if step % least == 0):
            found = Range(start, step, rises)
            with suppress(LiverangeError):
                has_room = rises or start // step > _NEAR + 1
                if has_room and self._like({**self.start, name: found.near()[0]}):
                    return found
        return None

    def _confirmed(self, ranges: Mapping[str, Range]) -> list[Shape] | None:
        """What the first far traces refute is fitted to them too, and tried at others."""
        shapes = self._fit(ranges)
        for attempt in range(2):
            fresh = list(self._far(ranges, attempt))
            if not fresh or any(trace is None for _, trace in fresh):
                return None
            seen = [(sizes, trace) for sizes, trace in fresh if trace]
            if shapes and all(agrees(shapes, *sample) for sample in seen):
                return shapes
            self.samples += seen
            if (shapes := self._fit(ranges)) is None:
                break
        return None

    def _holds_below(self, ranges: Mapping[str, Range], shapes: list[Shape]) -> bool:
        """An example may lie beyond a window or a threshold."""
        sizes = {
            n: min(max(r.start // r.step // 4, 2) * r.step, r.start) for n, r in ranges.items()
        }
        with suppress(LiverangeError):
            seen = self._like(sizes)
            return bool(seen and agrees(shapes, sizes, seen))
        return False

    def _fit(self, ranges: Mapping[str, Range]) -> list[Shape] | None:
        known: dict[Series, Dim] = {}
        for name, found in ranges.items():
            series = tuple(sizes[name] for sizes, _ in self.samples)
            known[series] = symbol(name)
            known[tuple(value // found.step for value in series)] = symbol(name) // found.step
        return fitted([trace for _, trace in self.samples], known)

    def _far(
        self, ranges: Mapping[str, Range], attempt: int
    ) -> Iterator[tuple[Sizes, Recording | None]]:
        for index, (name, found) in enumerate(ranges.items()):
            others = self.samples[1 + (index + attempt) % _NEAR][0]
            for value in self._reach(name, found, others, attempt):
                sizes = {**others, name: value}
                with suppress(LiverangeError):  # It has a limit, such as a table of positions.
                    yield sizes, self._like(sizes)
                    break
            else:
                yield others, None

    def _reach(self, name: str, found: Range, others: Sizes, attempt: int) -> Sequence[int]:
        """Values that no trace has had, the farthest first."""
        inputs = [t for t, given in self.reference.given.items() if given.role is Role.INPUT]
        count = sum(math.prod(self.samples[1][1].shapes[t]) for t in inputs)
        axes = (
            tuple(trace.shapes[t][a] for _, trace in self.samples)
            for t in inputs
            for a in range(len(self.reference.shapes[t]))
        )
        own = tuple(sizes[name] for sizes, _ in self.samples)
        power = 2 if list(axes).count(own) > len(inputs) else 1
        growth = max(_MOST_INPUT_VALUES / max(count, 1), 9) ** (1 / power)
        farthest = min(int(others[name] * growth), _FARTHEST) * (3 - attempt) // 3
        units = found.start // found.step
        wanted = [farthest // found.step | 1, 3 * units + 1 + 2 * attempt] * found.rises
        wanted += [units + 2 + attempt, units + 4 + attempt] * found.rises + [
            units * 3 // 4 - attempt,
            units // 2 - attempt,
        ]
        values = (value * found.step for value in wanted if value > 1)
        return [value for value in values if value not in own]


def _divisors(number: int) -> list[int]:
    return [step for step in range(1, min(number, _LONGEST_STEP) + 1) if number % step == 0]
