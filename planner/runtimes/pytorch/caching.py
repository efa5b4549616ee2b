"""PyTorch's caching allocator for CUDA, with its default settings.

1. A request is rounded up to 512 bytes. Up to 1 MiB it goes to a stream's small pool, and
   otherwise to its large one.
2. It takes the smallest free block that fits, the lowest first. Failing that it takes a new
   segment: 2 MiB if it is small, 20 MiB if it is below 10 MiB, or else itself rounded up to 2 MiB.
3. The block is split if 512 bytes are left in a small pool, or more than 1 MiB in a large one.
4. A freed block merges with free neighbours in its segment, and segments are kept.
5. If a new segment does not fit, all that are wholly free are given back, and it tries once more.

So after `a = empty(100 MiB); del a; b = empty(60 MiB); c = empty(60 MiB)`, b lies in a's segment
and c needs another. 120 MiB are allocated, and 160 are reserved.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

from liverange.runtimes.pytorch.allocator import (
    EMPTY_CACHE,
    MIB,
    STEPS,
    Replay,
    Request,
    Requests,
    run_job,
)

SMALL = MIB
ROUNDING = 512

Pool = list[int]
"""Free blocks in order, each as one number: its size, and below that its address."""


def replay(requests: Requests, capacity: int | None = None) -> Replay | None:
    """None if the job runs out of memory."""
    return run_job(_Caching(capacity, requests), requests)


class _Caching:
    def __init__(self, capacity: int | None, requests: Requests) -> None:
        self.capacity = capacity
        largest = max((max(part, key=itemgetter(1))[1] for part in requests if part), default=0)
        self.bits = ((largest + 21 * MIB) * STEPS * sum(map(len, requests))).bit_length()
        """Enough for any address, since no request takes more than one segment."""
        self.pools: dict[int, Pool] = defaultdict(list)
        self.sizes: dict[int, int] = {}
        self.starts: dict[int, int] = {}
        """Of each free block: its size by its address, and its address by its end."""
        self.segments: dict[int, tuple[int, Pool]] = {}
        self.held: dict[int, tuple[int, int, Pool]] = {}
        self.top = self.allocated = self.reserved = self.most_allocated = self.most_reserved = 0

    def state(self) -> object:
        return self.top, dict(self.sizes), len(self.held)

    def run(self, requests: Sequence[Request]) -> bool:
        """One loop without calls, since a plan replays some 100,000 requests."""
        held, sizes, starts, pools, bits = self.held, self.sizes, self.starts, self.pools, self.bits
        allocated, most, mask = self.allocated, self.most_allocated, (1 << bits) - 1
        for slot, size, stream in requests:
            if size:
                if slot in held:
                    continue
                size += -size % ROUNDING
                is_small = size <= SMALL
                pool = pools[2 * stream + is_small]
                index = bisect_left(pool, size << bits)
                if index < len(pool):
                    address = pool.pop(index) & mask
                    room = sizes.pop(address)
                    del starts[address + room]
                else:
                    address, room = self._new_segment(size, pool)
                    if not room:
                        return False
                if room - size > (0 if is_small else SMALL):
                    sizes[address + size], starts[address + room] = room - size, address + size
                    insort(pool, room - size << bits | address + size)
                    room = size
                held[slot] = address, room, pool
                allocated += room
                if allocated > most:
                    most = allocated
            elif slot in held:
                address, size, pool = held.pop(slot)
                allocated -= size
                if address + size in sizes:
                    after = sizes.pop(address + size)
                    del pool[bisect_left(pool, after << bits | address + size)]
                    size += after
                if address in starts:
                    before = starts.pop(address)
                    del pool[bisect_left(pool, address - before << bits | before)]
                    address, size = before, size + address - before
                sizes[address], starts[address + size] = size, address
                insort(pool, size << bits | address)
            elif slot == EMPTY_CACHE:
                self._give_back()
        self.allocated, self.most_allocated = allocated, most
        return True

    def _new_segment(self, size: int, pool: Pool) -> tuple[int, int]:
        """Its address and size, or a size of 0 if the device is full."""
        room = (
            2 * MIB if size <= SMALL else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
        )
        if self.capacity is not None and self.reserved + room > self.capacity:
            self._give_back()
            if self.reserved + room > self.capacity:
                return 0, 0
        address, self.top = self.top, self.top + room + ROUNDING  # The gap keeps segments apart.
        self.segments[address] = room, pool
        self.reserved += room
        self.most_reserved = max(self.most_reserved, self.reserved)
        return address, room

    def _give_back(self) -> None:
        for address in self.sizes.keys() & self.segments.keys():
            size, pool = self.segments[address]
            if self.sizes[address] == size:
                del self.segments[address], self.sizes[address], self.starts[address + size]
                del pool[bisect_left(pool, size << self.bits | address)]
                self.reserved -= size
