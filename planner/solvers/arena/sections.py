"""A packing problem with its times and sizes compressed to small integers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from liverange.solvers.arena.problem import Block

Integers = NDArray[Any]
"""int64, or Python integers where that could overflow."""


@dataclass(frozen=True)
class Sections:
    """Blocks over sections of time, sorted by their first section. None has size 0.

    A section is a moment at which a maximal set of blocks is alive. Two blocks meet in time
    exactly when they share a section.
    """

    lower: Integers
    upper: Integers
    size: Integers

    @classmethod
    def cut(cls, lower: Integers, upper: Integers, size: Integers) -> "Sections":
        """From lifetimes in any unit of time, sorted by `lower`."""
        # The live set is maximal at the last allocation before each free.
        moments = lower[np.flatnonzero(np.bincount(np.searchsorted(lower, upper))) - 1]
        return cls(np.searchsorted(moments, lower), np.searchsorted(moments, upper), size)

    def __len__(self) -> int:
        return len(self.size)

    @cached_property
    def count(self) -> int:
        return int(self.upper.max(initial=0))

    @cached_property
    def loads(self) -> Integers:
        """The sum of the sizes in each section."""
        change = np.zeros(self.count + 1, self.size.dtype)
        np.add.at(change, self.lower, self.size)
        np.subtract.at(change, self.upper, self.size)
        return change.cumsum()[:-1]

    @cached_property
    def peak(self) -> int:
        return int(self.loads.max(initial=0))

    @cached_property
    def later_neighbours(self) -> Integers:
        """For each block, how many of the blocks right after it in the list it meets."""
        return np.searchsorted(self.lower, self.upper) - np.arange(1, len(self) + 1)

    @cached_property
    def conflicts(self) -> int:
        """The number of pairs of blocks that meet."""
        return int(self.later_neighbours.sum())

    def height(self, offsets: Integers) -> int:
        return int((offsets + self.size).max(initial=0))


@dataclass(frozen=True)
class Reduction:
    """The sections of some blocks, and the way back to those blocks."""

    sections: Sections
    unit: int
    """Bytes in one unit of size. It divides every aligned size, so any offset is aligned."""
    origin: Integers
    """For each block of `sections`, its index among the given ones."""
    total: int

    @classmethod
    def of(cls, blocks: Sequence[Block], align: int) -> "Reduction":
        lowers, uppers = [block.lower for block in blocks], [block.upper for block in blocks]
        return cls.of_columns(lowers, uppers, [block.size for block in blocks], align)

    @classmethod
    def of_columns(
        cls, lowers: list[int], uppers: list[int], sizes: list[int], align: int
    ) -> "Reduction":
        lower, upper = _integers(lowers), _integers(uppers)
        sizes = [size + -size % align for size in sizes] if align > 1 else sizes
        unit = math.gcd(*sizes) or align
        size = _integers([each // unit for each in sizes], headroom=len(sizes))
        origin = np.flatnonzero(size)
        origin = origin[np.argsort(lower[origin], kind="stable")]
        sections = Sections.cut(lower[origin], upper[origin], size[origin])
        return cls(sections, unit, origin, len(sizes))

    def byte_offsets(self, offsets: Integers) -> tuple[int, ...]:
        spread = np.zeros(self.total, offsets.dtype)
        spread[self.origin] = offsets
        return tuple([offset * self.unit for offset in spread.tolist()])


def _integers(values: list[int], headroom: int = 1) -> Integers:
    largest = max(max(values, default=0), -min(values, default=0))
    return np.array(values, np.int64 if largest * headroom < 2**60 else object)
