"""A target: a runtime's habits as data, and the rules of its kernels.

Under `plain`, `y = Relu(Reshape(x))` takes three buffers. A target with `views` makes it two, and
one with `in_place` too makes it one.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral

from liverange.analysis.hoisting import with_constants_hoisted
from liverange.analysis.rewritten import Rewritten
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op, View
from liverange.ir.symbolic.dims import Dim
from liverange.support.errors import UsageError


@dataclass(frozen=True)
class KernelRules:
    """What the analysis asks of a runtime. `jobs.runtime.Runtime` adds its process to this."""

    def optimised(self, graph: Graph) -> Graph:
        """The graph that it runs under a target that `fuses`."""
        return graph

    def scratch(self, node: Node) -> Sequence[Dim]:
        """The allocations that its kernel makes and frees while the node runs."""
        return ()

    def caveats(self, nodes: Sequence[Node]) -> Iterator[str]:
        """Where it runs something other than these nodes."""
        return iter(())


@dataclass(frozen=True)
class Target:
    """What a runtime does to save memory, or spends on top. The defaults do nothing."""

    name: str
    """Users' own operators are asked for their scratch under this name."""
    assumes: str = ""
    leaves_out: str = "the runtime's own memory and its allocator's slack"
    views: frozenset[View] = frozenset()
    in_place: bool = False
    """An elementwise result reuses an input that dies at its node."""
    overwrites: bool = False
    """A node that the program marks as in place is so."""
    folds: bool = False
    """What depends on weights alone is computed ahead, and becomes a weight."""
    never_folds: frozenset[str] = frozenset()
    drops_dead_nodes: bool = False
    holds_inputs: bool = False
    """The caller keeps the inputs until the run ends."""
    holds_variables: bool = False
    """Python variables keep tensors past their last reader."""
    align: int = 1
    order: str = "file"
    copies_outputs: bool = False
    """An output of the graph gets storage of its own, even where it is a view."""
    skips_no_ops: bool = False
    """A cast to the same dtype and a dropout outside training pass their input on."""
    folds_shapes: bool = False
    """The shape of a tensor is a weight too, where the model itself fixes it."""
    widens_float16: bool = False
    """Nodes for which ONNX Runtime has no float16 kernel run in float32, between casts."""
    runtime: KernelRules = field(default_factory=KernelRules)
    fuses: bool = False
    """The runtime's optimiser goes over the graph first."""
    groups_quantised: bool = field(default=False, kw_only=True)
    """A node between dequantising and quantising runs on the integers, and weights stay so."""

    def __post_init__(self) -> None:
        if not isinstance(self.align, Integral) or self.align < 1:
            raise UsageError(
                f"the alignment must be a whole number of bytes from 1, not {self.align!r}."
            )
        object.__setattr__(self, "align", int(self.align))  # numpy's integers overflow.

    def rewritten(self, graph: Graph) -> Graph:
        """The graph that it runs when it is given this one."""
        graph = self.runtime.optimised(graph) if self.fuses else graph
        if isinstance(graph, Rewritten):
            return graph
        planned = self._planned_ahead(graph)
        if self.widens_float16:
            from liverange.runtimes.onnxruntime.optimiser import with_casts

            planned = with_casts(planned)
        return planned if planned is graph else Rewritten.of(planned, source=graph)

    def _planned_ahead(self, graph: Graph) -> Graph:
        if graph.outer:  # A body has been rewritten with the graph around it.
            return graph
        if self.groups_quantised:
            from liverange.runtimes.static.quantised_groups import with_integer_groups

            graph = with_integer_groups(graph)
        return with_constants_hoisted(graph, self.never_folds) if self.folds else graph

    def scratch(self, node: Node) -> Sequence[Dim]:
        """What a node holds only while it runs. An operator's own rule goes first."""
        if type(node.op).scratch is Op.scratch:
            return self.runtime.scratch(node)
        return (node.op.scratch(node, self.name),)
