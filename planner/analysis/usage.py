"""Lifetimes at given dimensions: bytes at each step, and the peak."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from liverange.analysis.binding import Binding
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.trace import Buffer, Trace
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Tensor
from liverange.support.errors import LimitError

MAX_SIZE_BITS = 4096


class Usage:
    """Sums of buffers. A sum is None if it needs a dimension that has no value."""

    def __init__(self, lifetimes: Lifetimes, binding: Binding) -> None:
        self.lifetimes, self.binding = lifetimes, binding
        self._numbers: dict[Dim, int | None] = {}

    @property
    def trace(self) -> Trace:
        return self.lifetimes.trace

    @cached_property
    def unfolded(self) -> "Usage":
        """The same sums, over a graph that has every tensor of the model."""
        whole, binding = self.lifetimes.unfolded, self.binding
        if whole is self.lifetimes:
            return self
        return Usage(whole, Binding(whole.graph, binding.values, binding.ties))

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
        numbers = [(self.number(size), count) for size, count in Counter(sizes).items()]
        if any(number is None for number, _ in numbers):
            return None
        return sum((number or 0) * count for number, count in numbers)

    def bytes_of(self, buffers: Iterable[Buffer]) -> int | None:
        return self.total([buffer.size for buffer in buffers])

    def bytes_with_role(self, role: Role) -> int | None:
        return self.bytes_of([buffer for buffer in self.trace.buffers if buffer.role is role])

    def bytes_of_tensors(self, tensors: Iterable[Tensor]) -> int | None:
        """Each as if it had a buffer of its own, and with those that it stands for."""
        blocks, aligned = self.lifetimes.graph.blocks, self.lifetimes.storage.aligned
        if blocks.repeats:
            tensors = [tensor for tensor in tensors for _ in range(blocks.copies(tensor.scope))]
        sizes = Counter([tensor.type.nbytes or 0 for tensor in tensors])
        return self.total(aligned(size) * count for size, count in sizes.items())

    def sizes(self, buffers: Sequence[Buffer]) -> list[int]:
        """The bytes of each, or 0 while they need a dimension that has no value."""
        sizes = [buffer.size for buffer in buffers]
        return list(map({size: self.number(size) or 0 for size in set(sizes)}.__getitem__, sizes))

    def timeline(self, buffers: Sequence[Buffer]) -> list[int] | None:
        """The bytes of these buffers at each step."""
        if (self.binding.open or self.binding.data_dependent) and self.bytes_of(buffers) is None:
            return None
        change = [0] * (self.trace.end + 2)
        for buffer, size in zip(buffers, self.sizes(buffers)):
            change[buffer.first] += size
            change[buffer.last + 1] -= size
        return list(accumulate(change[:-1]))

    @cached_property
    def host_peak(self) -> int | None:
        timeline = self.timeline(self.lifetimes.host_trace.buffers)
        return max(timeline) if timeline else None

    @cached_property
    def resident_timeline(self) -> list[int] | None:
        return self.timeline(self.trace.buffers)

    @cached_property
    def activation_timeline(self) -> list[int] | None:
        return self.timeline(self.trace.activations)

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
