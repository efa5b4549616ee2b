"""What the search is given, and what it gives back. It knows no runtime and no file format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from liverange.ir.graph import Graph, Node
from liverange.ir.regions import Solution
from liverange.ir.symbolic.dims import Dim

DEFAULT_EXTRA_WORK = 0.3


@dataclass(frozen=True)
class Costs:
    """What running in pieces costs besides arithmetic. Times are counted in FLOPs.

    They only steer the search. The defaults are for a core of about 50 GFLOP/s.
    """

    written_byte: float = 4
    """For any node to write its result. That is much of the time where arithmetic is little."""
    copied_byte: float = 8
    """To take a piece out of a tensor, or to join it to the others."""
    reread_byte: float = 4
    """To read an operand that is not cut, such as a weight, again for each piece."""
    dispatch: float = 100_000
    """To start one node on one piece."""
    unrolled_bytes: int = 0
    """The memory that each further copy of a node takes, where pieces are written out."""


@dataclass(frozen=True)
class Problem:
    graph: Graph
    number: Callable[[Dim], int]
    """The value of a size, at the dimensions that memory is to be saved at."""
    order: Sequence[Node] = ()
    """The order in which the nodes run, if not the graph's. Regions are runs of it."""
    limit: int | None = None
    """The bytes that `evaluate` should come within. Without one, the least that is worthwhile."""
    extra_work: float = DEFAULT_EXTRA_WORK
    """The most FLOPs to add, as a share of the graph's."""
    fused: frozenset[str] = frozenset()
    """Tensors that lie within one of the runtime's kernels. No region starts or ends there."""
    costs: Costs = Costs()
    in_place: bool = True
    """Whether elementwise results can be taken to need no memory of their own."""
    separates: bool = False
    """Whether inputs, outputs and what a loop holds never share memory with the other tensors."""
    trims_halos: bool = False
    """Whether each node makes only the rows that later ones read, and not the whole window."""
    can_cut: Callable[[Node], bool] = lambda node: True
    """Whether the writer can put a node into a region."""
    nests: bool = True
    """Whether the writer takes regions within regions."""
    recomputes: bool = True
    """Whether the writer takes recomputations."""
    evaluations: int = 12
    """The most candidates to evaluate."""
    seconds: float = math.inf
    """No evaluation but the first starts after so long."""


Evaluate = Callable[[Solution], int | None]
"""The bytes that the rewritten model requires, or None if it cannot be written or planned."""


@dataclass(frozen=True)
class Candidate:
    solution: Solution
    estimate: float
    """The peak of its live tensors, roughly. It ranks candidates, and is never reported."""
    extra_work: float = 0
    """The FLOPs that it adds, as a share of the graph's."""
    cost: float = 0
    """The same with the `Costs`: roughly the share by which it is slower."""


@dataclass(frozen=True)
class Outcome:
    best: Candidate
    """Its solution is empty if nothing is better than the graph as it is."""
    required: int
    """What `evaluate` gave for it."""
    evaluations: int
    was_interrupted: bool = False
    """By Ctrl-C, or by the time limit."""
    work_for_less: float | None = None
    """The extra work of the cheapest lower candidate that the bound on it has ruled out."""
