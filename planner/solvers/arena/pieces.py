"""Pieces of a packing that can be improved one at a time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from liverange.solvers.arena.sections import Integers, Sections

_MOST_LAYERS = 8
"""Nested lifetimes could be peeled one by one, which is quadratic and gains nothing."""


@dataclass(frozen=True)
class Piece:
    """Blocks that overlap in time with no others, except those that lie below `base`."""

    sections: Sections
    blocks: Integers
    """Their indices in the whole."""
    base: int


def split(
    sections: Sections, offsets: Integers, goal: int, deadline: float
) -> tuple[Integers, list[Piece]]:
    """A packing that is no higher, and those of its pieces that are higher than `goal`.

    A block that meets all the others of its piece loses nothing by going to the bottom, and
    without it the rest may fall apart again.
    """
    offsets = offsets.copy()
    pieces: list[Piece] = []
    pending = [(np.arange(len(sections)), 0, _MOST_LAYERS)]
    while pending:
        blocks, base, layers = pending.pop()
        for group in _tall_groups(sections, offsets, blocks, goal):
            if time.monotonic() > deadline:
                raise TimeoutError
            part = Sections.cut(sections.lower[group], sections.upper[group], sections.size[group])
            throughout = (part.lower == 0) & (part.upper == part.count)
            if not layers or not throughout.any():
                pieces.append(Piece(part, group, base))
                continue
            rest = group[~throughout]
            raised = _sink(sections.size, offsets, group[throughout], rest, base)
            if len(rest):
                pending.append((rest, raised, layers - 1))
    return offsets, pieces


def _tall_groups(
    sections: Sections, offsets: Integers, blocks: Integers, goal: int
) -> Iterator[Integers]:
    """Cut wherever no block crosses a moment, and give the groups that pass `goal`."""
    reach = np.maximum.accumulate(sections.upper[blocks])
    cuts = np.flatnonzero(reach[:-1] <= sections.lower[blocks[1:]]) + 1
    starts, stops = np.append(0, cuts), np.append(cuts, len(blocks))
    tall = np.maximum.reduceat(offsets[blocks] + sections.size[blocks], starts) > goal
    for start, stop in zip(starts[tall], stops[tall]):
        yield blocks[start:stop]


def _sink(size: Integers, offsets: Integers, sunk: Integers, rest: Integers, base: int) -> int:
    """Stack `sunk` on `base`, lift the rest by what passed them, and give the top of the stack."""
    sunk = sunk[np.argsort(offsets[sunk])]
    stacked = np.append(0, size[sunk].cumsum())
    offsets[rest] += stacked[-1] - stacked[np.searchsorted(offsets[sunk], offsets[rest])]
    offsets[sunk] = base + stacked[:-1]
    return base + int(stacked[-1])
