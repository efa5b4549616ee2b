"""ONNX Runtime's arena, which it calls BFC: best fit with coalescing.

1. A request is rounded up to 256 bytes and takes the smallest free chunk, the lowest first.
2. The chunk is split only if it is twice the request or more, or if 128 MiB would be left.
3. A freed chunk merges with its free neighbours within its region. Regions are kept for good.
4. If no chunk fits, a region is added. The size for it starts at 1 MiB and is doubled until the
   request fits. If it fitted as it was, it is doubled for the next time, up to 1 GiB.

Three requests of 3 MiB take regions of 4, 4 and 8 MiB, and touch 9 MiB of them.
"""

from collections.abc import Iterable

from liverange.runtimes.onnxruntime.allocators.holes import Holes
from liverange.runtimes.onnxruntime.allocators.pages import Pages

ROUNDING = 256
_FIRST_REGION, _LARGEST_STEP, _MOST_DEAD_BYTES = 2**20, 2**30, 2**27
_HANDLE_BYTES = 8


class BfcArena:
    def __init__(self, kept: Iterable[int] = (), doubles: bool = True) -> None:
        """`kept` has the sizes that a session takes for good when it starts."""
        self._doubles = doubles
        self.regions: list[range] = []
        """Their addresses. Linux maps each below the last, and their chunks never merge."""
        self._pages, self._holes = Pages(), Holes()
        self._next = _FIRST_REGION
        self._used: dict[int, int] = {}
        for size in kept:
            self.allocate(size)

    @property
    def sizes(self) -> list[int]:
        return [region.stop - region.start for region in self.regions]

    @property
    def touched(self) -> list[int]:
        """For each region, the bytes of the pages that a request has ever covered."""
        return [self._pages.within(region.start, region.stop) for region in self.regions]

    @staticmethod
    def bookkeeping(size: int) -> int:
        """The table that finds a region's chunks. It is written in full, used or not."""
        return size // ROUNDING * _HANDLE_BYTES

    def allocate(self, size: int) -> int:
        """The address for a request of 1 byte or more."""
        rounded = -(-size // ROUNDING) * ROUNDING
        whole, address = self._holes.take(rounded) or self._extend(rounded)
        if whole >= 2 * rounded or whole - rounded >= _MOST_DEAD_BYTES:
            self._holes.give(address + rounded, whole - rounded)
            whole = rounded
        self._used[address] = whole
        self._pages.touch(address, size)
        return address

    def free(self, address: int) -> None:
        self._holes.give(address, self._used.pop(address))

    def _extend(self, rounded: int) -> tuple[int, int]:
        size = self._next if self._doubles else rounded
        while size < rounded:
            size *= 2
        self._next = size if size > self._next else min(2 * size, _LARGEST_STEP)
        start = (self.regions[-1].start if self.regions else 0) - Pages.SIZE - size
        self.regions.append(range(start, start + size))
        return size, start
