"""What a search of layouts must stay within: the devices' memory, and its own time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import monotonic

from liverange.jobs.memory_limit import Room
from liverange.solvers.schedule.deadline import OutOfTime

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
        return [note] * (self.ran_out or self.hurried)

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
    find_room: Callable[[int], Room]
    """For a job of so many devices."""
    may_change_allocator: bool = True
    host: int | None = None
    """The host's memory for each device."""
    _rooms: dict[bool, Room] = field(default_factory=dict)

    def room(self, devices: int) -> Room:
        """The overhead depends only on whether there are several."""
        if (devices > 1) not in self._rooms:
            self._rooms[devices > 1] = self.find_room(devices)
        return self._rooms[devices > 1]

    def with_each_allocator(self, room: Room) -> Iterator[Room]:
        """Expandable segments cure fragmentation, and change no result."""
        yield room
        if self.may_change_allocator and room.judges_process and room.allocator == "caching":
            yield replace(room, allocator="expandable")

    def options_for(self, room: Room) -> dict[str, str]:
        return {} if room.allocator == self.room(1).allocator else {"allocator": room.allocator}

    @property
    def has_host(self) -> bool:
        budget = self.room(1).budget
        return self.host != 0 and not (budget and budget.device and budget.device.unified)

    def host_holds(self, size: int) -> bool:
        return self.host is None or size <= self.host
