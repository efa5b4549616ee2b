"""What one run of a model did, in plain numbers. Tensors and calls are named by their index.

`y = x.t().relu()` is two calls. The first reads tensor 0 and writes tensor 1, a view whose owner
is 0. The second writes tensor 2, which owns itself. `freed[0]` says after which call the last
Python variable or saved tensor let go of x.
"""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from liverange.ir.blocks import Blocks
from liverange.ir.dtypes import DType
from liverange.ir.tensors import Role

Shape = tuple[int, ...]


class Effect(Enum):
    NEW = "new"
    VIEW = "view"
    IN_PLACE = "in place"


class Call(NamedTuple):
    op: str
    scope: str
    phase: str
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    effect: Effect = Effect.NEW
    source: int = 0
    """Which of `reads` it views or writes over."""
    copied: tuple[int, ...] = ()
    """Which of `reads` a CUDA kernel copies first, for their strides."""
    after: tuple[int, ...] = ()
    """Calls that wrote into what it reads, through another view."""


class Given(NamedTuple):
    """A tensor that is there before the run."""

    name: str
    role: Role
    scope: str = ""
    is_parameter: bool = False
    trainable: bool = False
    stored: DType | None = None
    """Its quantised format, if it has one."""


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    shapes: list[Shape] = field(default_factory=list)
    owners: list[int] = field(default_factory=list)
    given: dict[int, Given] = field(default_factory=dict)
    freed: dict[int, int] = field(default_factory=dict)
    outputs: list[int] = field(default_factory=list)
    gradients: dict[int, int] = field(default_factory=dict)
    """By parameter."""
    state: list[int] = field(default_factory=list)
    """What a cache keeps for the next run."""
    blocks: Blocks = field(default_factory=Blocks)
    notes: list[str] = field(default_factory=list)
    is_bound: bool = False
    """Whether data decides a size or a branch, and the worst was taken."""
    has_branches: bool = False
    """Whether it is the worst of several paths. At other sizes another may be."""

    def add(self, dtype: str, shape: Shape, owner: int | None = None) -> int:
        index = len(self.shapes)
        self.dtypes.append(dtype)
        self.shapes.append(shape)
        self.owners.append(index if owner is None else owner)
        return index

    def producers(self) -> dict[int, int]:
        return {tensor: index for index, call in enumerate(self.calls) for tensor in call.writes}

    def is_like(self, other: "Recording") -> bool:
        """Whether the two differ in sizes alone."""
        fields = ("calls", "dtypes", "owners", "given", "freed", "outputs", "gradients", "state")
        return all(getattr(self, name) == getattr(other, name) for name in fields) and all(
            len(a) == len(b) for a, b in zip(self.shapes, other.shapes)
        )
