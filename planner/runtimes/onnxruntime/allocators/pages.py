"""The pages of an address range that have been written, and so take memory."""

from bisect import bisect_left, bisect_right


class Pages:
    SIZE = 4096

    def __init__(self) -> None:
        self.total = 0
        self._edges: list[int] = []
        """Where each written stretch starts and ends, in turn."""

    def touch(self, address: int, size: int) -> None:
        start = address // self.SIZE * self.SIZE
        end = -(-(address + size) // self.SIZE) * self.SIZE
        self.total += end - start - self.within(start, end)
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[low:high] = [start][low % 2 :] + [end][high % 2 :]

    def within(self, start: int, end: int) -> int:
        low, high = bisect_right(self._edges, start), bisect_right(self._edges, end)
        edges = [start] * (low % 2) + self._edges[low:high] + [end] * (high % 2)
        return sum(edges[1::2]) - sum(edges[::2])
