"""A packing problem and its answer, in plain integers."""

from dataclasses import dataclass
from typing import NamedTuple


class Block(NamedTuple):
    """`size` bytes that are alive from time `lower` up to, but not at, time `upper`.

    So Block(0, 2, 8) and Block(2, 3, 8) may have the same offset, and Block(1, 3, 8) may not.
    """

    lower: int
    upper: int
    size: int


@dataclass(frozen=True, slots=True)
class Packing:
    """Where each block goes. Under an alignment a block takes its size rounded up to it."""

    offsets: tuple[int, ...]
    """In the order of the blocks. A block of no size is at 0."""
    height: int
    """The size of the arena: where the highest block ends."""
    lower_bound: int
    """No packing is lower. It is the most that is alive at once, unless a search proved more."""

    @property
    def optimal(self) -> bool:
        return self.height == self.lower_bound
