"""What a search of layouts must stay within: the devices' memory, and its own time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from liverange.schedule.deadline import Deadline, OutOfTime
from liverange.targets.room import Room

MOST_DEVICES = 2**17
MOST_SERVING = 64
"""Devices, unless another limit is given."""
NODE_SIZE = 8
_SHORT_SEARCH = 40


def batch_and_seq(dims: Mapping[str, object]) -> dict[str, int] | None:
    sizes = {name: size for name in ("batch", "seq") if isinstance(size := dims.get(name), int)}
    return sizes if len(sizes) == 2 else None


@dataclass(eq=False)
class Effort:
    deadline: Deadline
    most_plans: float = float("inf")
    """A limit that, unlike time, gives the same answer on every machine."""
    plans: int = 0
    ran_out: bool = False

    @staticmethod
    def short() -> "Effort":
        """For a search that nobody asked for by name."""
        return Effort(Deadline(float("inf")), _SHORT_SEARCH)

    def check(self) -> None:
        if self.ran_out:
            raise OutOfTime
        self.deadline.check()

    def spend(self) -> None:
        """On one more plan."""
        self.check()
        if self.plans >= self.most_plans:
            raise OutOfTime
        self.plans += 1

    def notes(self) -> list[str]:
        note = "the search was cut short, so it may have missed something. Raise --time-limit."
        return [note] * self.ran_out

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """The block ends early, with what it has so far, at a limit or at Ctrl-C."""
        try:
            yield
        except OutOfTime:
            self.ran_out = True
        except KeyboardInterrupt:
            if self.most_plans == _SHORT_SEARCH:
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
