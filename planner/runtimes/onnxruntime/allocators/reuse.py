"""ONNX Runtime's reuse plan: which buffers take over an earlier one's memory, for good.

It is made before any size is known. A buffer takes the input that its kernel may overwrite, if that
dies there, and otherwise the memory that was freed last among those of its own kind. Memory stays
allocated from its first buffer to its last, so a plan can hold more than is ever alive:

    a = f(x)   b = g(a)   c = h(b)   d = f(c)

If only `a` and `d` are of one kind, then `a`'s memory is held while `b` and `c` are made.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Output(NamedTuple):
    buffer: int
    kind: int | None
    """Equal for buffers that are known to have one size. None if its size is not known."""
    overwrites: int | None = None
    """A buffer of this size that dies at this step, and that the kernel may write over."""
    shares: bool = True
    """Whether it may move into memory that is free."""


class NodeUse(NamedTuple):
    """The buffers that one node makes, and then those that die, in the order of its inputs."""

    made: Sequence[Output]
    dying: Sequence[int]


def plan_reuse(uses: Sequence[NodeUse]) -> dict[int, int]:
    """For each buffer, the one whose memory it has."""
    first: dict[int, int] = {}
    kinds: dict[int, int | None] = {}
    free: dict[int | None, list[int]] = defaultdict(list)
    for made, dying in uses:
        for buffer, kind, overwrites, shares in made:
            if overwrites is not None:
                first[buffer] = first[overwrites]
            elif shares and kind is not None and free[kind]:
                first[buffer] = free[kind].pop()
            else:
                first[buffer], kinds[buffer] = buffer, kind
        overwritten = {each.overwrites for each in made}
        for buffer in dying:
            if buffer not in overwritten:
                free[kinds[first[buffer]]].append(first[buffer])
    return first
