"""Nodes and graphs. They are immutable: a transform builds another graph, which may share them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from liverange.ir.blocks import Blocks
from liverange.ir.symbolic.dims import Dim, symbol, symbols_of
from liverange.ir.symbolic.polynomial import Atom
from liverange.ir.tensors import Role, Tensor, TensorType
from liverange.ir.traced import TracedOrigin
from liverange.support.protection import InputFiles

if TYPE_CHECKING:
    from liverange.ir.ops.base import Op


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One use of an operator. An omitted optional input or output is None."""

    name: str
    op: Op
    inputs: tuple[Tensor | None, ...]
    """For control flow: the operator's own inputs, then the outer tensors its bodies capture."""
    outputs: tuple[Tensor | None, ...]
    scope: str = ""
    phase: str = ""
    """The part of a run that it belongs to, such as `forward` or `optimizer`."""
    bodies: tuple[Graph, ...] = ()
    overwrites: int | None = None
    """The input whose storage the first output takes, because the program says so."""
    holds: tuple[Tensor, ...] = ()
    """Tensors that it does not read, but that a Python variable keeps until it has run."""
    after: tuple[str, ...] = ()
    """Names of nodes that must run first although no tensor says so."""

    @property
    def reads(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for tensor in self.outputs if tensor is not None]

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.name}>"


@dataclass(frozen=True, slots=True)
class Constraint:
    """A node's constraint on the dimensions: one of `zeros` must be 0."""

    zeros: tuple[Dim, ...]
    reason: str
    node: Node


class Origin(Protocol):
    """The model that a graph was read from, for when its shapes must be inferred again."""

    @property
    def path(self) -> Path | None: ...

    @property
    def dims(self) -> Mapping[str, Dim]:
        """The sizes that earlier calls of `reload` substituted for the model's dimensions."""

    @property
    def inputs(self) -> Mapping[str, Sequence[int]]: ...

    def reload(self, dims: Mapping[str, Dim], inputs: Mapping[str, Sequence[int]]) -> Graph:
        """The graph with these sizes in the place of named dimensions, and these input shapes."""


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """Nodes in topological order, with the graph's inputs, outputs and resident tensors."""

    name: str
    inputs: tuple[Tensor, ...]
    resident: tuple[Tensor, ...]
    """What is on the device throughout: weights, and state such as an optimizer's."""
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    constraints: tuple[Constraint, ...] = ()
    warnings: tuple[str, ...] = ()
    origin: Origin | None = None
    target: str = "static"
    """The target that it is planned for unless another is named."""
    dims: Mapping[str, int | str] = field(default_factory=dict)
    """Values that its dimensions take unless others are given."""
    blocks: Blocks = field(default_factory=Blocks)
    roles: Mapping[Tensor, Role] = field(default_factory=dict)
    """Overrides of tensors' own roles, such as for gradients that are kept."""
    unfolded: Callable[[], Graph] | None = None
    """For a graph with folded layers: gives the graph with every layer, built on demand."""
    assumptions: tuple[Dim, ...] = ()
    """Its size formulas hold only where all of these are at least 0."""
    omissions: tuple[str, ...] = ()
    """Memory that it is known to leave out, each as a sentence. Its plans are lower bounds."""
    embedded: tuple[Tensor, ...] = ()
    """Those of the resident tensors that nodes carry in their attributes. No node reads them."""
    outer: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """For a body: what its inputs stand for, unless its node feeds them. Each is a tensor that it
    captures from the graph around it, or a weight of its own, which the outermost graph has."""
    is_worst_case: bool = False
    """Whether its frontend met sizes or branches that data decides, and took the largest."""
    input_files: InputFiles = field(default_factory=InputFiles)
    """The files that it was loaded from, which no output may replace."""

    def role(self, tensor: Tensor) -> Role:
        return self.own_roles.get(tensor, tensor.role)

    @cached_property
    def own_roles(self) -> dict[Tensor, Role]:
        """Where `role` differs from the tensor's."""
        returned = (tensor for tensor in self.outputs if tensor.role is Role.INTERMEDIATE)
        return {**dict.fromkeys(returned, Role.OUTPUT), **self.roles}

    def tensors(self) -> Iterator[Tensor]:
        yield from self.inputs
        yield from self.resident
        for node in self.nodes:
            yield from node.writes

    @cached_property
    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs if tensor}

    @cached_property
    def types(self) -> tuple[TensorType, ...]:
        """The distinct types of its tensors, and of those in its nodes' bodies."""
        made = (t for node in self.nodes for t in node.outputs if t is not None)
        by_identity = {id(t.type): t.type for t in chain(self.inputs, self.resident, made)}
        found = dict.fromkeys(by_identity.values())
        for node in self.nodes:
            for body in node.bodies:
                found.update(dict.fromkeys(body.types))
        return tuple(found)

    @cached_property
    def symbols(self) -> dict[str, Atom]:
        """Every named size: the model's dimensions, and those that data decides."""
        sizes = [
            dim for kind in self.types for dim in (*(kind.known_shape or ()), kind.nbytes or 0)
        ]
        sizes = [*map(symbol, self.traced.example), *sizes] if self.traced else sizes
        zeros = [zero for rule in self.constraints for zero in rule.zeros]
        return symbols_of([*sizes, *zeros, *self.assumptions])

    @cached_property
    def counts_worst_case(self) -> bool:
        """Whether it has a branch, at any depth, that data decides."""
        return self.is_worst_case or any(
            node.op.counts_worst_case(node) or any(body.counts_worst_case for body in node.bodies)
            for node in self.nodes
            if node.bodies
        )

    @property
    def traced(self) -> TracedOrigin | None:
        return self.origin if isinstance(self.origin, TracedOrigin) else None

    @property
    def has_formulas(self) -> bool:
        """False for a trace that holds only at the sizes that it was made at."""
        return not (self.traced and self.traced.sizes)

    @property
    def dimensions(self) -> list[str]:
        """The names of the model's own dimensions."""
        return [name for name, found in self.symbols.items() if not found.unknown]

    def verify(self) -> None:
        """Raise a `LiverangeError` that names the offender unless the graph is well formed."""
        from liverange.ir.verifier import verify

        verify(self)

    def to_networkx(self) -> Any:
        """A `MultiDiGraph` of node names, with an edge for each tensor passed between two."""
        import networkx

        result = networkx.MultiDiGraph(name=self.name)
        for node in self.nodes:
            result.add_node(node.name, op=node.op.name, scope=node.scope)
            result.add_edges_from((earlier, node.name) for earlier in node.after)
            for tensor in node.reads:
                if source := self.producers.get(tensor):
                    facts = {"dtype": tensor.dtype.name, "shape": tensor.type.known_shape}
                    result.add_edge(source.name, node.name, key=tensor.name, **facts)
        return result

    def __str__(self) -> str:
        from liverange.ir.printer import graph_text

        return graph_text(self)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self.nodes):,} nodes, dimensions {self.dimensions}>"
