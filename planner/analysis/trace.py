"""The one record of a run's memory: what is allocated and freed, in order.

For `y = Relu(Reshape(x))` under `static`, one buffer holds x, its view, and then y. Under `plain`
the events are: allocate x; at step 0, allocate the reshaped copy and free x; at step 1, allocate y
and free the copy. Peaks, formulas, arenas, allocators and the page all read this.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from liverange.ir.blocks import Repeat
from liverange.ir.graph import Node
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Role, Space, Tensor

ACTIVATION_ROLES = frozenset({Role.INPUT, Role.INTERMEDIATE, Role.OUTPUT, Role.SCRATCH})


def moved(name: str, old: Sequence[Sequence[str]], new: Sequence[Sequence[str]]) -> str:
    """A name within one of the `old` periods of blocks, at the same place in the `new`."""
    for before, after in zip(old, new):
        for block, other in zip(before, after):
            if name.startswith(block) and name[len(block) : len(block) + 1] in ("", "."):
                return other + name[len(block) :]
    return name


class Copy(NamedTuple):
    """One of the periods that the middle one of a folded graph stands for."""

    repeat: Repeat
    number: int

    def renamed(self, name: str) -> str:
        return moved(name, self.repeat.built, self.repeat.periods[self.number : self.number + 3])


@dataclass(slots=True, eq=False)
class Buffer:
    """Storage that one or more tensors share, alive from step `first` to step `last` inclusive."""

    size: Dim
    first: int
    last: int
    role: Role
    resident: bool
    tensors: list[Tensor]
    copy: Copy | None = None
    in_body: bool = False
    """Whether it belongs to a body of If, Loop or their like."""

    def take(self, tensor: Tensor, role: Role, last: int) -> None:
        """One more tensor lives here. A buffer that comes to hold an output is an output's."""
        self.tensors.append(tensor)
        if last > self.last:
            self.last = last
        if self.role is Role.INTERMEDIATE:
            self.role = role

    @property
    def name(self) -> str:
        return self.copy.renamed(self.tensors[0].name) if self.copy else self.tensors[0].name

    @property
    def scope(self) -> str:
        return self.copy.renamed(self.tensors[0].scope) if self.copy else self.tensors[0].scope

    @property
    def space(self) -> Space:
        return self.tensors[0].space

    @property
    def is_activation(self) -> bool:
        return self.role in ACTIVATION_ROLES


class Event(NamedTuple):
    step: int
    buffer: Buffer
    allocates: bool


@dataclass(frozen=True, eq=False)
class Trace:
    steps: Sequence[Node]
    """A node of a folded graph stands here once for each of its copies."""
    buffers: Sequence[Buffer]
    """In the order that they are allocated: what is resident, the inputs, and then each step's
    outputs followed by its scratch."""
    copies: Sequence[Copy | None] = ()
    """For each step, if the graph is folded."""

    @property
    def end(self) -> int:
        return max(len(self.steps) - 1, 0)

    def name_at(self, step: int) -> str:
        copy = self.copies[step] if self.copies else None
        return copy.renamed(self.steps[step].name) if copy else self.steps[step].name

    def scope_at(self, step: int) -> str:
        copy = self.copies[step] if self.copies else None
        return copy.renamed(self.steps[step].scope) if copy else self.steps[step].scope

    def alive_at(self, step: int) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.first <= step <= buffer.last]

    def within(self, space: Space) -> "Trace":
        buffers = [buffer for buffer in self.buffers if buffer.tensors[0].space is space]
        return Trace(self.steps, buffers, self.copies)

    @cached_property
    def activations(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.role in ACTIVATION_ROLES]

    @cached_property
    def transients(self) -> list[Buffer]:
        """What an arena holds: the buffers that come and go, and then the scratch."""
        scratch, moving = Role.SCRATCH, [buffer for buffer in self.buffers if not buffer.resident]
        return [b for b in moving if b.role is not scratch] + [
            b for b in moving if b.role is scratch
        ]

    def events(self) -> Iterator[Event]:
        """A step allocates all that it needs before it frees. What is resident is never freed."""
        dying: list[list[Buffer]] = [[] for _ in range(self.end + 1)]
        freed = 0
        for buffer in self.buffers:
            while freed < buffer.first:
                yield from (Event(freed, dead, False) for dead in dying[freed])
                freed += 1
            yield Event(buffer.first, buffer, True)
            if not buffer.resident:
                dying[buffer.last].append(buffer)
        for step in range(freed, self.end + 1):
            yield from (Event(step, dead, False) for dead in dying[step])
