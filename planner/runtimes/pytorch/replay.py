"""A job's requests replayed through one of PyTorch's allocators, at any capacity.

A job takes the same course at two capacities until one of them refuses a segment that the other
grants. So each replay leaves checkpoints, and a later one starts from the last that it shares.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple, Self

from liverange.support.bisection import bisect_last
from liverange.support.garbage import collector_paused

MIB = 2**20
ROUNDING = 512
SMALL = MIB
"""Requests up to this size have pools of their own."""
EMPTY_CACHE = -1
_CHECKPOINT_INTERVAL = 1024

Request = tuple[Hashable, int, int]
"""A slot, its bytes and its stream. 0 bytes free the slot, or all that is cached: `EMPTY_CACHE`.

Filling a full slot does nothing, and so does freeing an empty one. So what a job makes once and
keeps, such as an optimizer's state, can stand in every run at the place where it is first needed.
"""


class Peaks(NamedTuple):
    """PyTorch's `max_memory_allocated` and `max_memory_reserved`."""

    allocated: int
    reserved: int


class AllocatorState(ABC):
    """An allocator in the middle of a job."""

    def __init__(self) -> None:
        self.capacity: float = math.inf
        self.least_refused: float = math.inf
        """The least capacity at which the job so far would have gone another way."""
        self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0

    @abstractmethod
    def run(self, requests: Sequence[Request]) -> bool:
        """False if it runs out of memory."""

    @abstractmethod
    def copy(self) -> Self: ...

    @abstractmethod
    def free_blocks(self) -> object:
        """Equal before and after a run only if the same run would then do the same again."""

    def reserve(self, size: int) -> bool:
        """Take more of the device, if it has that much left."""
        total = self.reserved + size
        if total > self.capacity:
            self.least_refused = min(self.least_refused, total)
            return False
        self.reserved, self.most_reserved = total, max(self.most_reserved, total)
        return True


class _Checkpoint(NamedTuple):
    run: int
    offset: int
    state: AllocatorState
    free_at_start: object
    """The free blocks when this run began."""


class Replay:
    """`runs` has the requests of loading and of each run. A repeated run is the same object."""

    def __init__(self, start: AllocatorState, runs: Sequence[Sequence[Request]]) -> None:
        self.runs, self._checkpoints = runs, [_Checkpoint(0, 0, start, None)]
        self._failures: list[AllocatorState] = []

    @cached_property
    def unlimited(self) -> Peaks:
        peaks = self.within(math.inf)
        assert peaks, "only a capacity can make a job fail"
        return peaks

    @collector_paused()
    def within(self, capacity: float) -> Peaks | None:
        """None if the job runs out of memory."""
        if any(_shares_course(state, capacity) for state in self._failures):
            return None
        shared = (point for point in self._checkpoints if _shares_course(point.state, capacity))
        run, offset, state, free_at_start = max(shared, key=lambda point: point[:2])
        while run < len(self.runs):
            state, requests = state.copy(), self.runs[run]
            state.capacity = capacity
            free_at_start = free_at_start if offset else state.free_blocks()
            interval = max(_CHECKPOINT_INTERVAL, len(requests) // 32)  # Or copies would dominate.
            if not state.run(requests[offset : offset + interval]):
                self._failures.append(state)
                return None
            offset += interval
            if offset >= len(requests):
                run, offset = self._after(run, state.free_blocks() == free_at_start), 0
            self._checkpoints.append(_Checkpoint(run, offset, state, free_at_start))
        return Peaks(state.most_allocated, state.most_reserved)

    def _after(self, run: int, is_steady: bool) -> int:
        """The next run that can go otherwise."""
        following = run + 1
        while is_steady and following < len(self.runs) and self.runs[following] is self.runs[run]:
            following += 1
        return following

    @property
    def lowest_capacity(self) -> int:
        """Blocks that are not split count as allocated, so a job can run in a little less."""
        return self.unlimited.allocated * 98 // 100

    def least_capacity(self) -> int:
        """A capacity at which the job runs, within 0.5% of one at which it does not.

        Under pressure an allocator releases what it has cached, so a job can run in less than it
        reserves. That is not quite monotonic in the capacity, and this is one such edge.
        """
        reserved = self.unlimited.reserved
        running = [reserved]

        def fails(capacity: int) -> bool:
            if self.within(capacity):
                running.append(capacity)
            return running[-1] != capacity

        def precision(_: int, high: int) -> int:
            return max(2 * MIB, (high + 1) // 200) - 1

        bisect_last(fails, self.lowest_capacity, reserved - 1, precision)
        return running[-1]


def largest_request(runs: Sequence[Sequence[Request]]) -> int:
    distinct = {id(run): run for run in runs}.values()
    return max((max(map(itemgetter(1), run)) for run in distinct if run), default=0)


def _shares_course(state: AllocatorState, capacity: float) -> bool:
    is_unrefused = capacity < state.least_refused or state.least_refused == math.inf
    return state.most_reserved <= capacity and is_unrefused
