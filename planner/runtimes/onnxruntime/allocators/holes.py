"""The free stretches of an address range, for allocators that take the best fit."""

from bisect import bisect_left, insort


class Holes:
    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []
        self._from: dict[int, int] = {}
        self._until: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """Remove the smallest that has this size, the lowest first. Gives its size and address."""
        index = bisect_left(self._by_size, (size,))
        return self._remove(*self._by_size[index]) if index < len(self._by_size) else None

    def take_ending_at(self, end: int) -> int:
        """Remove the one that ends here, and give its size, or 0."""
        size = self._until.get(end, 0)
        return size and self._remove(size, end - size)[0]

    def give(self, address: int, size: int) -> None:
        """It merges with its neighbours."""
        if after := self._from.get(address + size):
            size += self._remove(after, address + size)[0]
        before = self.take_ending_at(address)
        address, size = address - before, size + before
        insort(self._by_size, (size, address))
        self._from[address] = self._until[address + size] = size

    def _remove(self, size: int, address: int) -> tuple[int, int]:
        del self._by_size[bisect_left(self._by_size, (size, address))]
        del self._from[address], self._until[address + size]
        return size, address
