"""What a search of layouts must stay within: the devices' memory, and its own time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import monotonic

from liverange.jobs.memory_limit import MemoryLimit
from liverange.solvers.schedule.deadline import OutOfTime
from liverange.support.notes import Note

MOST_DEVICES = 2**17
MOST_SERVING = 64
"""Devices, unless another limit is given."""
NODE_SIZE = 8
_SHORT_SEARCH, _SHORT_SEARCH_SHARE = 64, 0.125


def batch_and_seq(dims: Mapping[str, object]) -> dict[str, int] | None:
    sizes = {name: size for name in ("batch", "seq") if isinstance(size := dims.get(name), int)}
    return sizes if len(sizes) == 2 else None


@dataclass(eq=False)
class Effort:
    seconds: float | None = None
    """Without a limit of time it is a short search, which counts its work and so gives the same
    answer on every machine."""
    plans: int = 0
    analyses: int = 0
    ran_out: bool = False
    hurried: bool = False
    """Whether it has put off layouts that might have been better."""
    _start: float = field(default_factory=monotonic)

    @property
    def _used(self) -> float:
        if self.seconds is None:
            return max(self.plans, self.analyses / 2) / _SHORT_SEARCH
        return (monotonic() - self._start) / self.seconds if self.seconds else 1

    @property
    def is_pressed(self) -> bool:
        return self._used >= (_SHORT_SEARCH_SHARE if self.seconds is None else 0.5)

    def check(self) -> None:
        if self.ran_out or self._used >= 1:
            raise OutOfTime

    def spend(self) -> None:
        """On one more plan."""
        self.check()
        self.plans += 1

    def notes(self) -> list[str]:
        note = "the search was cut short, so it may have missed something. Raise --time-limit."
        return [Note("cut-short", note, "time_limit")] if self.ran_out or self.hurried else []

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """The block ends early, with what it has so far, at a limit or at Ctrl-C."""
        try:
            yield
        except OutOfTime:
            self.ran_out = True
        except KeyboardInterrupt:
            if self.seconds is None:
                raise
            self.ran_out = True


@dataclass(frozen=True, eq=False)
class Limits:
    find_limit: Callable[[int], MemoryLimit]
    """For a job of so many devices."""
    may_change_allocator: bool = True
    host: int | None = None
    """The host's memory for each device."""
    _limits: dict[bool, MemoryLimit] = field(default_factory=dict)

    def on(self, devices: int) -> MemoryLimit:
        """The overhead depends only on whether there are several."""
        if (devices > 1) not in self._limits:
            self._limits[devices > 1] = self.find_limit(devices)
        return self._limits[devices > 1]

    def with_each_allocator(self, limit: MemoryLimit) -> Iterator[MemoryLimit]:
        """Expandable segments cure fragmentation, and change no result."""
        yield limit
        for allocator in limit.allocator.alternatives() if self.may_change_allocator else ():
            yield replace(limit, allocator=allocator)

    def options_for(self, limit: MemoryLimit) -> dict[str, str]:
        return (
            {} if limit.allocator == self.on(1).allocator else {"allocator": limit.allocator.name}
        )

    @property
    def has_host(self) -> bool:
        budget = self.on(1).budget
        return self.host != 0 and not (budget and budget.device and budget.device.unified)

    def host_holds(self, size: int) -> bool:
        return self.host is None or size <= self.host
