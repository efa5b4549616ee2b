"""What a job asks of PyTorch's allocator, and the least device on which it gets all of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

MIB = 2**20
STEPS = 3
"""The first makes the optimizer's state, the second finds its holes, and the third the second's."""
EMPTY_CACHE = -1

Request = tuple[int, int, int]
"""A slot, its bytes and its stream. 0 bytes free the slot, or all that is cached: `EMPTY_CACHE`.

Filling a full slot does nothing, and so does freeing an empty one. So what a job makes once and
keeps, such as an optimizer's state, can stand in the step where it is first needed.
"""


class Requests(NamedTuple):
    setup: Sequence[Request]
    step: Sequence[Request]
    """It runs `STEPS` times."""


class Replay(NamedTuple):
    """PyTorch's `max_memory_allocated` and `max_memory_reserved`."""

    allocated: int
    reserved: int


Allocator = Callable[[Requests, int | None], Replay | None]
"""Replays requests within a capacity, if one is given. None stands for running out of memory."""


class Running(Protocol):
    """An allocator in the middle of a job."""

    most_allocated: int
    most_reserved: int

    def run(self, requests: Sequence[Request]) -> bool:
        """False if it runs out of memory."""

    def state(self) -> object: ...


def run_job(allocator: Running, requests: Requests) -> Replay | None:
    if not allocator.run(requests.setup):
        return None
    for _ in range(STEPS):
        before = allocator.state()
        if not allocator.run(requests.step):
            return None
        if allocator.state() == before:  # Every further step is the same.
            break
    return Replay(allocator.most_allocated, allocator.most_reserved)


def least_capacity(runs_in: Callable[[int], bool], unlimited: Replay) -> int:
    """A capacity at which the job runs, within 0.5% of one at which it does not.

    Under pressure an allocator gives back what it has cached, so a job can run in less than it
    reserves. That is not quite monotonic in the capacity, and this is one such edge.
    """
    low, high = unlimited.allocated * 98 // 100, unlimited.reserved
    while high - low > max(2 * MIB, high // 200):
        middle = (low + high) // 2
        low, high = (low, middle) if runs_in(middle) else (middle, high)
    return high
