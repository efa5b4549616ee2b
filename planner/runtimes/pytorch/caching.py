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
from collections.abc import Hashable, Sequence
from copy import copy
from typing import Self

from liverange.runtimes.pytorch.replay import (
    EMPTY_CACHE,
    MIB,
    ROUNDING,
    SMALL,
    AllocatorState,
    Request,
)


class CachingState(AllocatorState):
    def __init__(self, most_bytes: int = 2**63) -> None:
        """`most_bytes` bounds the sum of all segments that the job can ever take."""
        super().__init__()
        self.bits, self.top = most_bytes.bit_length(), 0
        self.pools: dict[int, list[int]] = defaultdict(list)
        """Each pool's free blocks in order, as numbers with the size above the address's bits."""
        self.sizes: dict[int, int] = {}
        self.starts: dict[int, int] = {}
        """Of each free block: its size by its address, and its address by its end."""
        self.segments: dict[int, tuple[int, int]] = {}
        self.held: dict[Hashable, tuple[int, int, int]] = {}

    def copy(self) -> Self:
        other = copy(self)
        other.pools = defaultdict(list, {key: pool.copy() for key, pool in self.pools.items()})
        other.sizes, other.starts = self.sizes.copy(), self.starts.copy()
        other.segments, other.held = self.segments.copy(), self.held.copy()
        return other

    def free_blocks(self) -> object:
        return self.top, self.sizes.copy(), len(self.held)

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
                pool = pools[key := 2 * stream + is_small]
                index = bisect_left(pool, size << bits)
                if index < len(pool):
                    address = pool.pop(index) & mask
                    room = sizes.pop(address)
                    del starts[address + room]
                else:
                    address, room = self._new_segment(size, key)
                    if not room:
                        return False
                if room - size > (0 if is_small else SMALL):
                    sizes[address + size], starts[address + room] = room - size, address + size
                    insort(pool, room - size << bits | address + size)
                    room = size
                held[slot] = address, room, key
                allocated += room
                if allocated > most:
                    most = allocated
            elif slot in held:
                address, size, key = held.pop(slot)
                allocated -= size
                pool, end = pools[key], address + size
                if end in sizes:
                    after = sizes.pop(end)
                    del pool[bisect_left(pool, after << bits | end)]
                    end += after
                if address in starts:
                    before = starts.pop(address)
                    del pool[bisect_left(pool, address - before << bits | before)]
                    address = before
                sizes[address], starts[end] = end - address, address
                insort(pool, end - address << bits | address)
            elif slot == EMPTY_CACHE:
                self._release_free_segments()
        self.allocated, self.most_allocated = allocated, most
        return True

    def _new_segment(self, size: int, key: int) -> tuple[int, int]:
        """Its address and size, or a size of 0 if the device is full."""
        room = (
            2 * MIB if size <= SMALL else 20 * MIB if size < 10 * MIB else size + -size % (2 * MIB)
        )
        if not self.reserve(room):
            self._release_free_segments()
            if not self.reserve(room):
                return 0, 0
        address, self.top = self.top, self.top + room + ROUNDING  # The gap keeps segments apart.
        self.segments[address] = room, key
        return address, room

    def _release_free_segments(self) -> None:
        for address in self.sizes.keys() & self.segments.keys():
            size, key = self.segments[address]
            if self.sizes[address] == size:
                del self.segments[address], self.sizes[address], self.starts[address + size]
                del self.pools[key][bisect_left(self.pools[key], size << self.bits | address)]
                self.reserved -= size
