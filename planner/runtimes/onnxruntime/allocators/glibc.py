"""glibc's malloc, as far as it decides how much of a process is resident.

A request takes the smallest hole in the heap that fits. Failing that, a large one is mapped by
itself and given back when it is freed, and a small one extends the heap. Large starts at 128 KiB,
but freeing a mapped block of up to 32 MiB raises it to that block's size. So a program that copies
weights of a few MiB soon has them all in the heap, where a freed one stays resident.

An aligned request asks for room to move in, so it does not fit where one of its own size was. What
it leaves over goes to small blocks, which keep its hole from merging with the next. Those are taken
always to be there, and to pin the heap's top too. They are not always, so this errs high.
"""

from liverange.runtimes.onnxruntime.allocators.holes import Holes
from liverange.runtimes.onnxruntime.allocators.pages import Pages

_FIRST_THRESHOLD, _HIGHEST_THRESHOLD = 2**17, 2**25
_HEADER, _GRAIN, _LEAST_CHUNK = 8, 16, 32


class Heap:
    def __init__(self, threshold: int | None = None) -> None:
        """A `threshold` is fixed, as by MALLOC_MMAP_THRESHOLD_."""
        self.peak = 0
        self._threshold, self._is_fixed = threshold or _FIRST_THRESHOLD, threshold is not None
        self._holes, self._pages, self._top = Holes(), Pages(), 0
        self._chunks: dict[int, int] = {}
        self._mapped: dict[int, tuple[int, int]] = {}
        """The size and the written bytes of each, under a negative address."""
        self._mapped_bytes = self._mappings = 0

    @property
    def resident(self) -> int:
        return self._pages.total + self._mapped_bytes

    def allocate(self, size: int, written: int | None = None, alignment: int = 0) -> int:
        """`written` counts the bytes from its start that are used, if that is not all."""
        written = size if written is None else written
        chunk = max(-(-(size + _HEADER) // _GRAIN) * _GRAIN, _LEAST_CHUNK)
        wanted = chunk + alignment + _LEAST_CHUNK if alignment else chunk
        hole = self._holes.take(wanted)
        if hole is None and wanted >= self._threshold:
            return self.map(wanted, written)
        if hole is None:
            address = self._top - self._holes.take_ending_at(self._top)
            self._top = address + wanted
            hole = wanted, address
        room, address = hole
        if room > wanted:
            self._holes.give(address + wanted, room - wanted)
        self._chunks[address] = chunk
        self._pages.touch(address, written)
        self.peak = max(self.peak, self.resident)
        return address

    def map(self, size: int, written: int) -> int:
        """A mapping of its own. With a `size` of 0 it is a file's, which malloc never sees."""
        self._mappings += 1
        written = -(-written // Pages.SIZE) * Pages.SIZE
        self._mapped[-self._mappings] = size, written
        self._mapped_bytes += written
        self.peak = max(self.peak, self.resident)
        return -self._mappings

    def free(self, address: int) -> None:
        if address in self._chunks:
            self._holes.give(address, self._chunks.pop(address))
            return
        size, written = self._mapped.pop(address)
        self._mapped_bytes -= written
        if not self._is_fixed and self._threshold < size <= _HIGHEST_THRESHOLD:
            self._threshold = -(-size // Pages.SIZE) * Pages.SIZE
