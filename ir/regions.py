"""How a graph is to be rewritten so that it needs less memory, as plain data.

The search in `transforms/shrink` finds a `Solution`, and a frontend's writer applies it to a file.
Nodes and tensors are named as in the graph that was searched.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple


class Cut(NamedTuple):
    """Where a tensor has the axis that its region is cut along."""

    axis: int
    rate: int = 1
    """Its elements for each unit of the region. Before a stride of 2 it is twice that after."""
    is_folded: bool = False
    """Whether a reshape has merged that axis with others, as in `batch * seq`. Such a tensor is
    never at the region's edge."""


@dataclass(frozen=True)
class Region:
    """Nodes that run on one piece of an axis at a time. The pieces of their results are joined.

    Lengths are in units, each of which is a whole number of elements of every tensor. No path
    leaves a region and enters it again, so it can stand in the graph as a single node.
    """

    nodes: tuple[str, ...]
    """In an order that they can run in."""
    operands: Mapping[tuple[str, int], Cut]
    """By node and input, the operands that are read in pieces. Any other is read whole."""
    results: Mapping[str, Cut]
    """Every tensor that its nodes make."""
    outputs: tuple[str, ...]
    """The results whose values are needed outside it. Of the others, at most the shape is."""
    length: int
    """The units that there are at the sizes that were searched."""
    chunk: int
    """The most units from the start of one piece to the start of the next."""
    halo: tuple[int, int] = (0, 0)
    """The units before and after a piece of the outputs that its values depend on."""
    has_windows: bool = False
    """Whether any node slides a window. Without one, each tensor is a whole number of units."""
    inner: tuple[Region, ...] = ()
    """Regions among its nodes that are cut again, along another axis. A tile has two cuts."""

    @property
    def pieces(self) -> int:
        return count_pieces(self.length, self.chunk, sum(self.halo))

    @property
    def window(self) -> int:
        """The units that one piece reads, with its halo."""
        return min(self.length, self.chunk + sum(self.halo))

    def bounds(self) -> list[int]:
        """The units at which one piece of the outputs ends and the next starts.

        The first piece starts at 0 and the last runs to each tensor's end. Those two have a halo
        on one side only, and are longer by as much.
        """
        return [self.halo[0] + index * self.chunk for index in range(1, self.pieces)]

    def walk(self) -> Iterator[Region]:
        """Itself, and the regions within it at any depth."""
        yield self
        for region in self.inner:
            yield from region.walk()


@dataclass(frozen=True)
class Recomputation:
    """Cheap nodes that run a second time, so that their result need not be kept in between."""

    nodes: tuple[str, ...]
    tensor: str
    """What the last of them makes."""
    consumers: tuple[str, ...]
    """The nodes that read the second copy."""
    after: str
    """A tensor that is made before the nodes run again."""


@dataclass(frozen=True)
class Solution:
    """With nothing set, it is the model as it is."""

    regions: tuple[Region, ...] = ()
    recomputations: tuple[Recomputation, ...] = ()
    order: tuple[str, ...] = ()
    """Nodes in the order to write them. One that is not named goes where it is first needed."""


def count_pieces(length: int, chunk: int, halo: int) -> int:
    return max(1, -(-(length - halo) // chunk))


def common_module(paths: Iterable[str], separator: str) -> str:
    """The longest path that all of these start with."""
    levels = zip(*(path.split(separator) for path in paths))
    shared = takewhile(lambda level: len(set(level)) == 1, levels)
    return separator.join(level[0] for level in shared)
