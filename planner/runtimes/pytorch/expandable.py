"""PyTorch's caching allocator with `expandable_segments:True`.

Each pool is one range of addresses, into which pages are mapped as they are needed: of 2 MiB for a
small pool, and 20 MiB for a large one. A request takes the best fit among the free blocks, where
one that borders on unmapped addresses counts as that much larger. Failing that it takes the lowest
gap that can hold it, and maps what that lacks. Under pressure every wholly free page is unmapped.

So where the default allocator reserves 160 MiB for the example in `caching`, this one reserves 120.
"""

from bisect import bisect_left, insort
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

_ENDLESS = 1 << 8192


class _Ranges:
    """Ranges of addresses that merge where they touch."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.starts: dict[int, int] = {}
        """A range's size by its address, and its address by its end."""
        self.by_size: list[tuple[int, int]] = []

    def copy(self) -> "_Ranges":
        other = _Ranges()
        other.sizes, other.starts = self.sizes.copy(), self.starts.copy()
        other.by_size = self.by_size.copy()
        return other

    def add(self, address: int, size: int) -> None:
        if address + size in self.sizes:
            size += self.remove(address + size)
        if address in self.starts:
            address = self.starts[address]
            size += self.remove(address)
        self.sizes[address], self.starts[address + size] = size, address
        insort(self.by_size, (size, address))

    def remove(self, address: int) -> int:
        size = self.sizes.pop(address)
        del self.starts[address + size], self.by_size[bisect_left(self.by_size, (size, address))]
        return size

    def take(self, address: int, size: int) -> None:
        """The start of a range."""
        if rest := self.remove(address) - size:
            self.add(address + size, rest)


class _Pool:
    def __init__(self, page: int) -> None:
        self.page, self.free, self.unmapped = page, _Ranges(), _Ranges()
        self.unmapped.add(0, _ENDLESS)

    def copy(self) -> "_Pool":
        other = copy(self)
        other.free, other.unmapped = self.free.copy(), self.unmapped.copy()
        return other

    def best_fit(self, size: int) -> int | None:
        blocks, beyond = self.free.by_size, self.unmapped.sizes
        best, best_reach = None, 0
        for index in range(bisect_left(blocks, (size, 0)), len(blocks)):
            room, address = blocks[index]
            reach = room + beyond.get(address + room, 0)
            if best is not None and reach >= best_reach:
                break
            best, best_reach = address, reach
        return best

    def lowest_gap(self, size: int) -> tuple[int, list[tuple[int, int]]]:
        """Where free and unmapped addresses first have room, and what must be mapped there."""
        for hole in sorted(self.unmapped.sizes):
            start = at = self.free.starts.get(hole, hole)
            lacking = []
            while at < start + size and (at in self.free.sizes or at in self.unmapped.sizes):
                if at in self.unmapped.sizes:
                    wanted = start + size - at
                    lacking.append((at, min(wanted + -wanted % self.page, self.unmapped.sizes[at])))
                at += self.free.sizes.get(at) or self.unmapped.sizes[at]
            if at >= start + size:
                return start, lacking
        raise AssertionError("the last gap is endless")

    def unmap_free_pages(self) -> int:
        unmapped = 0
        for address, size in list(self.free.sizes.items()):
            first, end = address + -address % self.page, (address + size) // self.page * self.page
            if first < end:
                self.free.remove(address)
                for part in ((address, first - address), (end, address + size - end)):
                    if part[1]:
                        self.free.add(*part)
                self.unmapped.add(first, end - first)
                unmapped += end - first
        return unmapped


class ExpandableState(AllocatorState):
    def __init__(self) -> None:
        super().__init__()
        self.pools: dict[tuple[int, bool], _Pool] = {}
        self.held: dict[Hashable, tuple[int, int, tuple[int, bool]]] = {}

    def copy(self) -> Self:
        other = copy(self)
        other.pools = {key: pool.copy() for key, pool in self.pools.items()}
        other.held = self.held.copy()
        return other

    def free_blocks(self) -> object:
        return [(dict(p.free.sizes), dict(p.unmapped.sizes)) for p in self.pools.values()]

    def run(self, requests: Sequence[Request]) -> bool:
        for slot, size, stream in requests:
            if size and slot not in self.held:
                if not self._allocate(slot, size + -size % ROUNDING, stream):
                    return False
            elif not size and slot in self.held:
                address, size, key = self.held.pop(slot)
                self.pools[key].free.add(address, size)
                self.allocated -= size
            elif slot == EMPTY_CACHE:
                self._unmap_free_pages()
        return True

    def _allocate(self, slot: Hashable, size: int, stream: int) -> bool:
        key = (stream, size <= SMALL)
        pool = self.pools.get(key) or self.pools.setdefault(key, _Pool((2 if key[1] else 20) * MIB))
        address = pool.best_fit(size)
        if address is None and (address := self._expand(pool, size)) is None:
            self._unmap_free_pages()
            if (address := self._expand(pool, size)) is None:
                return False
        pool.free.take(address, size)
        self.held[slot] = address, size, key
        self.allocated += size
        self.most_allocated = max(self.most_allocated, self.allocated)
        return True

    def _expand(self, pool: _Pool, size: int) -> int | None:
        address, lacking = pool.lowest_gap(size)
        for start, length in lacking:
            if not self.reserve(length):
                return None
            pool.unmapped.take(start, length)
            pool.free.add(start, length)
        return address

    def _unmap_free_pages(self) -> None:
        self.reserved -= sum(pool.unmap_free_pages() for pool in self.pools.values())
