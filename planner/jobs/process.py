"""From live tensors to what a process takes: an allocator's replay, and the overhead on top.

    live tensors   68.0 GiB   the peak of the trace
    reserved       74.2 GiB   what the allocator holds on a device of no limit
    required       71.5 GiB   the least on which the job runs, with 0.6 GiB of overhead

A job can run in less than it reserves, since PyTorch gives cached memory back under pressure.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib import import_module
from typing import NamedTuple
from weakref import WeakKeyDictionary

from liverange.analysis.liveness import Lifetimes
from liverange.analysis.usage import Usage
from liverange.jobs.memory_limit import Room
from liverange.runtimes.pytorch.allocator import Allocator, Replay, Requests, least_capacity
from liverange.runtimes.pytorch.requests import Loop, Script


class Cure(NamedTuple):
    """A setting under which the same tensors need less."""

    setting: str
    """What to do, as in "With SETTING, it fits"."""
    process: "Process"


class Process(ABC):
    """One rank's job under one allocator, without the overhead."""

    error = 0.0
    """The share by which `least` is known to have been too low."""
    touched: int | None = None
    """Of the reserved bytes, those in pages that are ever used, where only these are paid for."""
    reserved_adds = ""
    least_adds = ""
    """In words, what each figure has beyond the one before it."""
    failure = ""
    """Why it fails where its tensors fit, as in "The tensors would fit, but ..."."""

    @property
    @abstractmethod
    def reserved(self) -> int: ...

    @property
    @abstractmethod
    def least(self) -> int:
        """The least memory on which it runs."""

    def runs_in(self, capacity: int) -> bool:
        return self.least <= capacity

    def cures(self) -> Iterator[Cure]:
        return iter(())


class Bare(Process):
    """With no allocator, a process takes its tensors."""

    def __init__(self, usage: Usage) -> None:
        self._peak = usage.peak or 0

    @property
    def reserved(self) -> int:
        return self._peak

    @property
    def least(self) -> int:
        return self._peak


_scripts: WeakKeyDictionary[Lifetimes, dict[Loop, Script]] = WeakKeyDictionary()


class OnCuda(Process):
    error = 0.07
    reserved_adds = "rounding, cached blocks and kernels' workspaces"
    least_adds = "only the part of that which it cannot give back"
    failure = "the allocator's memory is too fragmented"

    def __init__(self, usage: Usage, loop: Loop, allocator: str) -> None:
        self._usage, self._loop, self._allocator = usage, loop, allocator
        self._replays: dict[int | None, Replay | None] = {}

    @cached_property
    def requests(self) -> Requests:
        lifetimes = self._usage.lifetimes
        scripts = _scripts.setdefault(lifetimes, {})
        if self._loop not in scripts:
            blocks, runtime = lifetimes.graph.blocks, lifetimes.storage.target.runtime
            scripts[self._loop] = Script(lifetimes.trace, self._loop, blocks, runtime)
        return scripts[self._loop].at(self._usage)

    @property
    def unlimited(self) -> Replay:
        replay = self._replay(None)
        assert replay
        return replay

    @property
    def reserved(self) -> int:
        return self.unlimited.reserved

    @cached_property
    def least(self) -> int:
        return least_capacity(lambda capacity: self._replay(capacity) is not None, self.unlimited)

    def runs_in(self, capacity: int) -> bool:
        """A job that runs below `least` does so by luck, which a real one need not share."""
        if capacity < (self._usage.peak or 0):
            return False
        if capacity >= self.reserved:
            return True
        return self._replay(capacity) is not None and capacity >= self.least

    def cures(self) -> Iterator[Cure]:
        if self._allocator == "caching":
            setting = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (--allocator expandable)"
            yield Cure(setting, OnCuda(self._usage, self._loop, "expandable"))

    def _replay(self, capacity: int | None) -> Replay | None:
        if capacity not in self._replays:
            replay: Allocator = import_module(
                f"liverange.runtimes.pytorch.{self._allocator}"
            ).replay
            self._replays[capacity] = replay(self.requests, capacity)
        return self._replays[capacity]


def process_of(usage: Usage, allocator: str, loop: Loop | None = None) -> Process:
    if allocator in ("caching", "expandable"):
        return OnCuda(usage, loop or Loop(), allocator)
    if allocator == "onnxruntime":
        session: Process = import_module("liverange.runtimes.onnxruntime.session").Session(usage)
        return session
    return Bare(usage)


class Footprint:
    """What a job needs of each device. `processes` has its distinct ranks, the fullest first."""

    def __init__(self, processes: Sequence[Process], room: Room) -> None:
        self.processes, self.room, self.fullest = processes, room, processes[0]

    @cached_property
    def required(self) -> int:
        least = self.fullest.least
        for process in self.processes[1:]:
            least = least if process.runs_in(least) else max(least, process.least + 1)
        if self.room.budget and self.room.judges_process and not self.runs:
            least = max(least, self._capacity + 1)  # It can fail above an edge, too.
        return least + self.room.overhead

    @cached_property
    def runs(self) -> bool:
        """Whether it does within the budget."""
        return all(process.runs_in(self._capacity) for process in self.processes)

    @property
    def is_narrow(self) -> bool:
        """Whether it runs with less to spare than the replay is known to have been off."""
        margin = int(self._capacity / (1 + self.fullest.error))
        return self.runs and any(p.reserved > margin and p.least > margin for p in self.processes)

    @cached_property
    def cure(self) -> tuple[str, int] | None:
        """The first setting with which it runs, and what it then requires."""
        for cures in zip(*(process.cures() for process in self.processes)):
            cured = Footprint([cure.process for cure in cures], self.room)
            if cured.runs:
                return cures[0].setting, cured.required
        return None

    @property
    def _capacity(self) -> int:
        return (self.room.budget.size if self.room.budget else 0) - self.room.overhead
