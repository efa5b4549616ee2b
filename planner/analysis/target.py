"""A target: a runtime's habits as data, and the rules of its kernels.

Under `plain`, `y = Relu(Reshape(x))` takes three buffers. A target with `views` makes it two, and
one with `in_place` too makes it one.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral

from liverange.analysis.hoisting import hoist_constants
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op, View
from liverange.ir.passes import Pass, run_passes
from liverange.ir.rewriter import Rewriter, Rewritten
from liverange.ir.symbolic.dims import Dim
from liverange.support.errors import UsageError


@dataclass(frozen=True)
class KernelRules:
    """What the analysis asks of a runtime. `jobs.runtime.Runtime` adds its process to this."""

    def rewrite(self, graph: Graph, target: "Target") -> Graph:
        """The graph that it runs when it is given this one."""
        passes: list[Pass] = []
        if target.groups_quantised and _dequantises(graph):
            from liverange.analysis.quantised_groups import PASSES

            passes += PASSES
        if target.folds and any(node.bodies for node in graph.nodes):
            passes.append(hoist_constants)
        if not passes or graph.outer:  # A body has been rewritten with the graph around it.
            return graph
        rewriter = Rewriter(graph)
        run_passes(rewriter, passes)
        return rewriter.finish()

    def aliases(self, graph: Graph) -> Mapping[Node, bool]:
        """Exceptions to the target's `views`: whether a node's output shares its first input."""
        return {}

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
    _: KW_ONLY
    leaves_out: str = "the runtime's own memory and its allocator's slack"
    views: frozenset[View] = frozenset()
    in_place: bool = False
    """An elementwise result reuses an input that dies at its node."""
    overwrites: bool = False
    """A node that the program marks as in place is so."""
    folds: bool = False
    """What depends on weights alone is computed ahead, and becomes a weight."""
    drops_dead_nodes: bool = False
    holds_inputs: bool = False
    """The caller keeps the inputs until the run ends."""
    holds_variables: bool = False
    """Python variables keep tensors past their last consumer."""
    align: int = 1
    order: str = "file"
    runtime: KernelRules = field(default_factory=KernelRules)
    groups_quantised: bool = False
    """A node between dequantising and quantising runs on the integers, and weights stay so."""

    def __post_init__(self) -> None:
        if not isinstance(self.align, Integral) or self.align < 1:
            raise UsageError(
                f"the alignment must be a whole number of bytes from 1, not {self.align!r}."
            )
        object.__setattr__(self, "align", int(self.align))  # numpy's integers overflow.

    def rewritten(self, graph: Graph) -> Graph:
        """The graph that it runs when it is given this one."""
        return graph if isinstance(graph, Rewritten) else self.runtime.rewrite(graph, self)

    def scratch(self, node: Node) -> Sequence[Dim]:
        """What a node holds only while it runs. An operator's own rule goes first."""
        if type(node.op).scratch is Op.scratch:
            return self.runtime.scratch(node)
        return (node.op.scratch(node, self.name),)


def _dequantises(graph: Graph) -> bool:
    if not any(0 < kind.dtype.bits <= 16 or kind.dtype.name == "int32" for kind in graph.types):
        return False
    return any(
        node.op.name == "DequantizeLinear" or any(map(_dequantises, node.bodies))
        for node in graph.nodes
    )


EAGER = Target(
    "pytorch",
    "eager PyTorch, with its views and what autograd and variables keep",
    leaves_out="tensors that your own code keeps",
    views=frozenset(View),
    overwrites=True,
    holds_inputs=True,
    holds_variables=True,
)
"""How PyTorch aliases and keeps tensors, whatever its kernels. It decides what autograd saves."""
