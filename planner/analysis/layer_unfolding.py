"""From the trace of a folded graph to that of the whole model, without building it.

Each run of steps in the middle period is repeated, upwards in a forward pass and downwards in a
backward one. A buffer of that period gets a copy for each repetition, which ends in one of three
ways:

- within its own copy, as a saved activation does;
- in the next copy, as a layer's output does. The first period hands the same buffer to the
  middle one, and that shows at which step;
- at one step for all copies, as gradients do at `zero_grad`.

Anything else is `UnequalLayers`, and the whole graph is analysed instead.
"""

from collections.abc import Iterator
from itertools import groupby

from liverange.analysis.trace import Buffer, Copy, Trace, moved
from liverange.ir.blocks import Blocks, Repeat
from liverange.ir.graph import Node
from liverange.ir.tensors import Role

_FIRST, _MIDDLE, _LAST = range(3)


class UnequalLayers(Exception):
    """The blocks of a folded graph do not use memory alike."""


def unfolded_trace(trace: Trace, blocks: Blocks) -> Trace:
    for repeat in blocks.repeats:
        trace = _Repetition(trace, blocks, repeat).trace()
    return trace


class _Repetition:
    def __init__(self, short: Trace, blocks: Blocks, repeat: Repeat) -> None:
        self.short, self.blocks, self.repeat = short, blocks, repeat
        self.copies = [Copy(repeat, number) for number in range(repeat.copies)]
        self.period_of = {name: i for i, period in enumerate(repeat.built) for name in period}
        self.periods = [self.period_of.get(blocks.of(node.scope)) for node in short.steps]
        self.places: list[int] = []
        """For each step of the short trace, where it stands in the long one, or its first copy."""
        self.strides: list[int] = []
        """And how far each further copy is from the one before."""
        self.by_name = {buffer.name: buffer for buffer in short.buffers if not buffer.resident}

    def trace(self) -> Trace:
        steps, copies = self._steps()
        handed_on = dict(self._relays())
        buffers: list[Buffer] = []
        for home, run in groupby(self.short.buffers, self._home):
            if home == _MIDDLE:
                columns = [self._copies_of(buffer, handed_on.get(buffer)) for buffer in run]
                buffers += [buffer for row in zip(*columns) for buffer in row]
            else:
                buffers += [self._single(buffer, home) for buffer in run]
        buffers.sort(key=lambda buffer: buffer.first)
        return Trace(steps, buffers, copies)

    def _steps(self) -> tuple[list[Node], list[Copy | None]]:
        steps, copies, start = list[Node](), list[Copy | None](), 0
        before = self.short.copies or [None] * len(self.periods)
        # Where the last period names the middle one, it means that one's last copy.
        earlier = [self.copies[-1] if p == _LAST else c for p, c in zip(self.periods, before)]
        for is_middle, run in groupby(self.periods, lambda period: period == _MIDDLE):
            stop = start + len(list(run))
            nodes, length = self.short.steps[start:stop], stop - start
            order = self._order(start, stop) if is_middle else []
            is_downwards = bool(order and order[0].number)
            place = len(steps) + is_downwards * length * (len(order) - 1)
            self.places += range(place, place + length)
            self.strides += [(-length if is_downwards else length) * is_middle] * length
            steps += list(nodes) * (len(order) or 1)
            copies += [c for c in order for _ in nodes] if is_middle else earlier[start:stop]
            start = stop
        return steps, copies

    def _order(self, start: int, stop: int) -> list[Copy]:
        neighbours = self.periods[max(start - 1, 0) : start] + self.periods[stop : stop + 1]
        if neighbours not in ([_FIRST, _LAST], [_LAST, _FIRST]):
            raise UnequalLayers
        return self.copies if neighbours[0] == _FIRST else self.copies[::-1]

    def _born_in(self, buffer: Buffer) -> int | None:
        is_made = not buffer.resident and buffer.role is not Role.INPUT
        return self.periods[buffer.first] if is_made else None

    def _home(self, buffer: Buffer) -> int | None:
        period = self._born_in(buffer)
        return self.period_of.get(self.blocks.of(buffer.scope)) if period is None else period

    def _twin(self, buffer: Buffer, way: int) -> Buffer | None:
        """The same buffer of the period after this one's, or for -1 of the one before."""
        early, late = self.repeat.built[:-1], self.repeat.built[1:]
        twin = self.by_name.get(moved(buffer.name, *((early, late) if way > 0 else (late, early))))
        return twin if twin is not buffer and twin and twin.size == buffer.size else None

    def _relays(self) -> Iterator[tuple[Buffer, tuple[int, int]]]:
        """What the middle period hands on, with the way and the step at which that is freed."""
        for buffer in self.by_name.values():
            born = self._born_in(buffer)
            if self.periods[buffer.last] == _MIDDLE and born != _MIDDLE:
                way = 1 if born == _FIRST else -1
                twin = None if born is None else self._twin(buffer, way)
                if twin is None or self.periods[twin.last] != _MIDDLE + way:
                    raise UnequalLayers
                yield twin, (way, buffer.last)

    def _at(self, step: int) -> range | list[int]:
        """Where a step stands for each copy."""
        place, stride, count = self.places[step], self.strides[step], len(self.copies)
        return range(place, place + stride * count, stride) if stride else [place] * count

    def _copies_of(self, buffer: Buffer, relay: tuple[int, int] | None) -> list[Buffer]:
        lasts = self._at(buffer.last)
        if relay:
            way, within = relay[0], self._at(relay[1])
            lasts = [*within[1:], lasts[0]] if way > 0 else [lasts[0], *within[:-1]]
        elif self._born_in(buffer) == _MIDDLE != self.periods[buffer.last]:
            twins = (self._twin(buffer, way) for way in (1, -1))
            if not any(twin and twin.last == buffer.last for twin in twins):
                raise UnequalLayers
        size, role, resident, tensors = buffer.size, buffer.role, buffer.resident, buffer.tensors
        return [
            Buffer(size, first, last, role, resident, tensors, copy)
            for first, last, copy in zip(self._at(buffer.first), lasts, self.copies)
        ]

    def _single(self, buffer: Buffer, home: int | None) -> Buffer:
        first, last = self.places[buffer.first], self.places[buffer.last]
        if self.strides[buffer.last] and self._born_in(buffer) == _LAST:
            last = self._at(buffer.last)[-1]
        copy = self.copies[-1] if home == _LAST else buffer.copy
        return Buffer(buffer.size, first, last, buffer.role, buffer.resident, buffer.tensors, copy)
