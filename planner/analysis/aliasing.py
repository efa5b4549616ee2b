"""What a target makes of a graph before any order is chosen: nodes run, weights, and views."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from liverange.analysis.target import KernelRules, Target
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op, View
from liverange.ir.rewriter import Rewritten
from liverange.ir.strides import Strides, contiguous, is_contiguous
from liverange.ir.symbolic.dims import Dim, ceil_divide
from liverange.ir.tensors import Role, Tensor, Undetermined


class Storage:
    """Views are facts of the graph, and stand here. In-place reuse depends on who reads last.

    A tensor's *owner* is the tensor whose storage it lives in: itself, unless it is a view or
    was written over another. In `y = Reshape(Transpose(x))` under `pytorch`, x owns its transpose.
    Whether it owns y too depends on the strides.
    """

    def __init__(self, graph: Graph, target: Target) -> None:
        embedded, graph = graph.embedded, target.rewritten(graph)
        self.graph, self.target = graph, target
        self.owners: dict[Tensor, Tensor] = {}
        """For the tensors that are not their own."""
        self._sizes: dict[Dim, Dim] = {}
        self.constants = {tensor for tensor in graph.resident if tensor.role is Role.WEIGHT}
        """Weights, with the outputs of Constant nodes and of folded ones."""
        self._made_constants: list[Tensor] = []
        self.folded: list[Node] = []
        self.nodes = self._fold(_needed(graph) if target.drops_dead_nodes else list(graph.nodes))
        """The nodes that run, in the graph's order."""
        self.resident = list(dict.fromkeys([*self._find_resident(), *embedded]))
        """Tensors that are on the device throughout."""
        self._find_owners()
        held = (*graph.outputs, *(graph.inputs if target.holds_inputs else ()))
        self.kept = set(held)
        """Tensors that live to the end."""

    def owner(self, tensor: Tensor) -> Tensor:
        return self.owners.get(tensor, tensor)

    def size(self, tensor: Tensor) -> Dim:
        """Its bytes, aligned. A size that is not known adds nothing, and `Binding` says so."""
        nbytes = tensor.type.nbytes or 0
        return self._sizes.get(nbytes) or self.aligned(nbytes)

    def aligned(self, nbytes: Dim) -> Dim:
        align = self.target.align
        size = self._sizes[nbytes] = ceil_divide(nbytes, align) * align if align > 1 else nbytes
        return size

    def uses(self, node: Node) -> list[Tensor]:
        """The tensors that must be alive while a node runs, besides its outputs."""
        return [*node.reads, *node.holds] if self.target.holds_variables else node.reads

    @cached_property
    def with_scratch(self) -> set[Node]:
        """The nodes that may hold something while they run."""
        if type(self.target.runtime).scratch is not KernelRules.scratch:
            return set(self.nodes)
        usual = Op.scratch
        return {node for node in self.nodes if node.bodies or type(node.op).scratch is not usual}

    def reusable(self, node: Node) -> Iterator[Tensor]:
        """Owners whose place the node's output may take if the node is their last consumer."""
        output = node.outputs[0] if self.target.in_place and node.op.in_place else None
        if output is None or output.type.nbytes is None or output in self.owners:
            return
        for tensor in node.reads:
            owner = self.owner(tensor)
            same_size = tensor.type.nbytes == owner.type.nbytes == output.type.nbytes
            if same_size and tensor.dtype.bits == output.dtype.bits:
                yield owner

    def _fold(self, nodes: list[Node]) -> list[Node]:
        if isinstance(self.graph, Rewritten) and self.graph.folded is not None:
            self.folded += self.graph.folded
            return nodes
        running: list[Node] = []
        constants = self.constants
        for node in nodes:
            first = node.inputs[0] if node.inputs else None
            if first and first not in constants:
                running.append(node)
                continue
            is_folded = self.target.folds and self._is_foldable(node)
            if is_folded or node.op.name == "Constant":
                constants.update(node.writes)
                self._made_constants += node.writes
            (self.folded if is_folded else running).append(node)
        return running

    def _is_foldable(self, node: Node) -> bool:
        if not self.constants.issuperset(node.reads) or node.overwrites is not None:
            return False
        if node.op.name == "Constant":
            return True
        if node.op.random or node.bodies:
            return False
        return all(isinstance(tensor.type.nbytes, int) for tensor in node.writes)

    def _find_resident(self) -> list[Tensor]:
        made = self._made_constants
        resident = [*self.graph.resident, *made]
        if not self.target.folds:
            return resident
        read = chain.from_iterable([self.graph.outputs, *[node.inputs for node in self.nodes]])
        unread = self.constants.difference(read)
        return [tensor for tensor in resident if tensor not in unread]

    def _find_owners(self) -> None:
        strides: dict[Tensor, Strides] = {}
        for node in self.folded:
            if node.op.view is View.FLAT and View.FLAT in self.target.views:
                self._share(node.writes, node.reads[node.op.viewed])
        target, views = self.target, tuple(self.target.views)  # An enum is slow to hash.
        aliases = target.runtime.aliases(self.graph)
        for node in self.nodes:
            if node.overwrites is not None and target.overwrites:
                self._share(node.writes[:1], node.reads[node.overwrites])
            elif node in aliases:
                if aliases[node]:
                    self._share(node.writes[:1], node.reads[0])
            elif node.op.view and node.op.view in views and any(node.inputs):
                self._view(node, strides)

    def _view(self, node: Node, strides: dict[Tensor, Strides]) -> None:
        """`strides` has those of the tensors that are not contiguous."""
        source, outputs = node.reads[node.op.viewed], node.writes
        if source in strides or node.op.view is View.STRIDED:
            try:
                found = node.op.strides(node, strides.get(source) or contiguous(source.shape))
                if found is None:
                    return
                strides.update((t, found) for t in outputs if not is_contiguous(t.shape, found))
            except Undetermined:  # A rank, an axis or a step is not known.
                strides.update((t, (None,) * len(t.type.known_shape or ())) for t in outputs)
        self._share(outputs, source)

    def _share(self, tensors: list[Tensor], source: Tensor) -> None:
        for tensor in tensors:
            if tensor.type.nbytes is not None and source.type.nbytes is not None:
                self.owners[tensor] = self.owner(source)


def _needed(graph: Graph) -> list[Node]:
    """The nodes that an output depends on, or that change state."""
    wanted: set[Tensor | None] = set(graph.outputs)
    changes_state = set(graph.resident)
    for node in graph.nodes:
        if node.overwrites is not None and node.inputs[node.overwrites] in changes_state:
            changes_state.add(node.writes[0])
            wanted.add(node.writes[0])
    needed = []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            needed.append(node)
            wanted.update(node.inputs)
            wanted.discard(None)
    return needed[::-1]
