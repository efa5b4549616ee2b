"""A search over sets of finished tasks for an order that stays within a budget.

The live bytes depend on the set alone, not on the order that led to it, so each set is visited
once. Of the sets of one size only those with the fewest live bytes go on. If none had to be
dropped, the search was exhaustive, and its failure proves that no such order exists.

A ready task that fits the budget and does not grow the live bytes is *safe*: it runs at once
and no alternative is tried. Take any order that fits from here and move that task to the front.
At every step that it passes, it has freed at least what it frees now, and each task in between
is the last consumer of at least as much as before. So no step grows, in-place ones included.

The same holds for a *detour*: a task that grows the live bytes, followed by safe descendants
that give all of it back, as a residual block does. No part of it leaves less than the whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from liverange.solvers.schedule.deadline import Deadline
from liverange.solvers.schedule.links import Links

# The tasks placed so far, last first. States share the tails.
_Trail: TypeAlias = "tuple[int, _Trail] | None"
# Live bytes, placed tasks, ready tasks and trail. Sets of tasks are bit masks.
_State: TypeAlias = tuple[int, int, int, _Trail]


class Outcome(NamedTuple):
    order: list[int] | None
    impossible: bool
    """Whether it is proven that no order fits."""


def _mask(indices: Iterable[int]) -> int:
    return sum(1 << index for index in set(indices))


class Beam(ABC):
    """The search, from whichever end of the order a subclass starts."""

    def __init__(
        self,
        links: Links,
        deadline: Deadline,
        *,
        live: int,
        awaits: Sequence[Sequence[int]],
        unlocks: Sequence[Sequence[int]],
    ) -> None:
        self._links, self._deadline = links, deadline
        problem = links.problem
        consumers = [_mask(indices) for indices in links.consumers]
        awaited = [_mask(indices) for indices in awaits]
        self._start: _State = (live, 0, _mask(i for i, m in enumerate(awaited) if not m), None)
        self._unlocks = [[(1 << i, awaited[i]) for i in indices] for indices in unlocks]
        # For each buffer that a task may free: its other consumers, its size, and the bytes saved.
        self._frees: list[list[tuple[int, int, int]]] = []
        # The tasks that may turn safe when a task is placed.
        self._affects: list[int] = []
        for index, task in enumerate(problem.tasks):
            frees, affects = [], _mask(unlocks[index])
            for buffer in task.reads:
                if buffer not in problem.kept:
                    size, others = problem.sizes[buffer], consumers[buffer] ^ 1 << index
                    frees.append((others, size, size if buffer in task.reuses else 0))
                    affects |= others
            self._frees.append(frees)
            self._affects.append(affects)

    @abstractmethod
    def _cost(self, index: int, done: int) -> tuple[int, int]:
        """The bytes that a task adds to the live ones during its step, and once it is placed."""

    @abstractmethod
    def _in_time_order(self, last_placed_first: list[int]) -> list[int]: ...

    def search(self, budget: int, width: int) -> Outcome:
        """Look for an order within the budget, following `width` sets of each size."""
        levels: list[dict[int, _State]] = [{} for _ in range(len(self._frees) + 1)]
        levels[0][0] = self._start
        exhaustive = True
        for level in levels:
            if len(level) > width:
                _trim(level, width)
                exhaustive = False
            for child in chain.from_iterable(self._children(s, budget) for s in level.values()):
                _, done, ready, trail = child
                if not ready:
                    order = self._in_time_order(_unwind(trail))
                    return Outcome(order if self._links.peak(order) <= budget else None, False)
                peers = levels[done.bit_count()]
                peers.setdefault(done, child)
                if len(peers) > 4 * width:  # Early, to bound our own memory.
                    _trim(peers, width)
                    exhaustive = False
            level.clear()
        return Outcome(None, exhaustive)

    def _children(self, state: _State, budget: int) -> list[_State]:
        children = []
        for index, live in self._moves(state, budget):
            child, detour = self._place(state, index, live, budget)
            if detour:
                return [child]
            children.append(child)
        return children

    def _moves(self, state: _State, budget: int) -> list[tuple[int, int]]:
        """The tasks worth trying next, each with the live bytes that it leaves."""
        live, done, ready, _ = state
        moves = []
        while ready:
            bit = ready & -ready
            ready ^= bit
            index = bit.bit_length() - 1
            taken, growth = self._cost(index, done)
            if live + taken <= budget:
                if growth <= 0:
                    return [(index, live + growth)]
                moves.append((index, live + growth))
        return moves

    def _place(self, state: _State, index: int, live: int, budget: int) -> tuple[_State, bool]:
        """The state after a task and those that it makes safe, and whether that was a detour."""
        start, done, ready, trail = state
        unrelated = ready ^ 1 << index
        suspects, detour = 0, False
        while True:
            self._deadline.check()
            bit = 1 << index
            done |= bit
            ready ^= bit
            trail = (index, trail)
            if live <= start and not done & unrelated:
                detour = True
            for unlocked, awaited in self._unlocks[index]:
                if done & awaited == awaited:
                    ready |= unlocked
            suspects = (suspects | self._affects[index]) & ready
            while suspects:
                bit = suspects & -suspects
                suspects ^= bit
                index = bit.bit_length() - 1
                taken, growth = self._cost(index, done)
                if growth <= 0 and live + taken <= budget:
                    live += growth
                    break
            else:
                return (live, done, ready, trail), detour


class ForwardBeam(Beam):
    """Places the first task first."""

    def __init__(self, links: Links, deadline: Deadline) -> None:
        after = [task.after for task in links.problem.tasks]
        super().__init__(
            links, deadline, live=links.initial, awaits=after, unlocks=links.successors
        )

    def _cost(self, index: int, done: int) -> tuple[int, int]:
        links = self._links
        growth, saved = links.left[index], 0
        for others, size, reused in self._frees[index]:
            if done & others == others:
                growth -= size
                saved = reused or saved
        return links.taken[index] - saved + (0 if done else links.unused), growth

    def _in_time_order(self, last_placed_first: list[int]) -> list[int]:
        return last_placed_first[::-1]


class BackwardBeam(Beam):
    """Places the last task first, which suits graphs whose choices narrow towards the end.

    The rules hold mirrored if buffers that only the first step holds are left out. That keeps
    a failure a proof, and a success is checked with them.
    """

    def __init__(self, links: Links, deadline: Deadline) -> None:
        problem = links.problem
        after = [task.after for task in problem.tasks]
        kept = sum(problem.sizes[buffer] for buffer in problem.kept)
        super().__init__(links, deadline, live=kept, awaits=links.successors, unlocks=after)

    def _cost(self, index: int, done: int) -> tuple[int, int]:
        links = self._links
        growth, saved = -links.left[index], 0
        for others, size, reused in self._frees[index]:
            if not done & others:
                growth += size
                saved = reused or saved
        return growth + links.taken[index] - saved, growth

    def _in_time_order(self, last_placed_first: list[int]) -> list[int]:
        return last_placed_first


def _trim(level: dict[int, _State], width: int) -> None:
    best = nsmallest(width, level.values(), key=itemgetter(0))
    level.clear()
    level.update((state[1], state) for state in best)


def _unwind(trail: _Trail) -> list[int]:
    placed = []
    while trail:
        index, trail = trail
        placed.append(index)
    return placed
