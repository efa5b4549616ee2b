"""ONNX Runtime's memory pattern: one block in which a later run finds all its tensors' places.

The first run at a shape is traced. Each request takes the tightest gap between those that are
alive, and otherwise goes above them. With a of 2 bytes and b of 1 alive, and then a freed, a
request of 3 goes above b, so the block has 6 bytes although no more than 4 are ever alive.
"""

from bisect import bisect_left, insort


class Pattern:
    def __init__(self) -> None:
        self.size = 0
        self._alive: list[tuple[int, int]] = []

    def allocate(self, size: int) -> int:
        """The offset for a request of 1 byte or more."""
        gaps, end = [], 0
        for start, after in self._alive:
            if start - end >= size:
                gaps.append((start - end, end))
            end = after
        if self.size - end >= size:
            gaps.append((self.size - end, end))
        offset = min(gaps)[1] if gaps else end
        insort(self._alive, (offset, offset + size))
        self.size = max(self.size, offset + size)
        return offset

    def free(self, offset: int) -> None:
        del self._alive[bisect_left(self._alive, (offset,))]
