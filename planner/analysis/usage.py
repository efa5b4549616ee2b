"""Lifetimes at given dimensions: bytes at each step, and the peak."""

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate

from liverange.analysis.binding import Binding
from liverange.analysis.lifetimes import Buffer, Lifetimes
from liverange.ir.dims import Dim
from liverange.ir.errors import LimitError
from liverange.ir.tensors import Role

MAX_SIZE_BITS = 4096


class Usage:
    """Sums of buffers. A sum is None if it needs a dimension that has no value."""

    def __init__(self, lifetimes: Lifetimes, binding: Binding) -> None:
        self.lifetimes, self.binding = lifetimes, binding
        self._numbers: dict[Dim, int | None] = {}

    def number(self, size: Dim) -> int | None:
        if size not in self._numbers:
            number = self.binding.assumed(size)
            if number and number.bit_length() > MAX_SIZE_BITS:
                raise LimitError(
                    f"a tensor has more than 2^{MAX_SIZE_BITS} bytes, which is the limit. "
                    "Check the dimensions."
                )
            self._numbers[size] = number
        return self._numbers[size]

    def total(self, sizes: Iterable[Dim]) -> int | None:
        numbers = list(map(self.number, sizes))
        return None if None in numbers else sum(number or 0 for number in numbers)

    def bytes_of(self, buffers: Iterable[Buffer]) -> int | None:
        return self.total(buffer.size for buffer in buffers)

    def bytes_with_role(self, role: Role) -> int | None:
        return self.bytes_of(buffer for buffer in self.lifetimes.buffers if buffer.role is role)

    def alive_at(self, step: int) -> list[Buffer]:
        return [buffer for buffer in self.lifetimes.buffers if buffer.first <= step <= buffer.last]

    def timeline(self, counts: Callable[[Buffer], bool]) -> list[int] | None:
        """At each step, the bytes of scratch and of the buffers that count."""
        spans = [(b.first, b.last, b.size) for b in self.lifetimes.buffers if counts(b)]
        spans += [(step, step, size) for step, size in self.lifetimes.scratch.items()]
        change = [0] * (self.lifetimes.end + 2)
        for first, last, size in spans:
            number = self.number(size)
            if number is None:
                return None
            change[first] += number
            change[last + 1] -= number
        return list(accumulate(change[:-1]))

    @cached_property
    def resident_timeline(self) -> list[int] | None:
        return self.timeline(lambda _: True)

    @cached_property
    def activation_timeline(self) -> list[int] | None:
        return self.timeline(lambda buffer: buffer.is_activation)

    @cached_property
    def peak(self) -> int | None:
        return max(self.resident_timeline) if self.resident_timeline else None

    @cached_property
    def activation_peak(self) -> int | None:
        return max(self.activation_timeline) if self.activation_timeline else None

    @cached_property
    def peak_step(self) -> int | None:
        return None if self.peak is None else (self.resident_timeline or []).index(self.peak)

    def quick_peak(self) -> int | None:
        """`peak` from the formula, for searches that try many dimensions."""
        if self.binding.accuracy != "exact":
            return self.peak
        numbers = [self.number(term.size) for term in self.lifetimes.peak_terms]
        return None if None in numbers else max(number or 0 for number in numbers)
