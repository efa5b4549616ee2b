"""A graph's work in the order that it runs, with rough figures that steer the search.

Constants and arithmetic on shapes are left out. Step `i` is `nodes[i]`, and boundary `i` lies just
before it. What a candidate really requires is never taken from here.
"""

from functools import cache, cached_property
from itertools import accumulate

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.axes import Dependence, dependence, reads_only_shape
from liverange.ir.ops.base import View
from liverange.ir.tensors import Tensor, Undetermined
from liverange.transforms.shrink.problem import Problem


class Timeline:
    def __init__(self, problem: Problem) -> None:
        graph = problem.graph
        self.problem, self.number = problem, cache(problem.number)
        self.constants, static = _static_tensors(graph)
        self.nodes = [n for n in problem.order or graph.nodes if not static.issuperset(n.writes)]
        self.step_of = {tensor: i for i, node in enumerate(self.nodes) for tensor in node.writes}
        self.uses: dict[Tensor, list[int]] = {t: [] for t in (*graph.inputs, *self.step_of)}
        """The steps that read each tensor. The caller reads an output after the last."""
        for step, node in enumerate(self.nodes):
            for tensor in filter(self.uses.__contains__, dict.fromkeys(node.reads)):
                self.uses[tensor].append(step)
        for tensor in filter(self.uses.__contains__, graph.outputs):
            self.uses[tensor].append(len(self.nodes))
        self.flops = [self._flops(node) for node in self.nodes]
        self.times = [flops + self._writing(n) for flops, n in zip(self.flops, self.nodes)]
        """Roughly how long each step takes, in FLOPs."""
        self._apart = {*graph.inputs, *graph.outputs} if problem.separates else set()
        self._dependences: dict[tuple[Node, int], Dependence] = {}

    def size(self, tensor: Tensor) -> int:
        return self.number(tensor.type.nbytes or 0)

    def shared_size(self, tensor: Tensor) -> int:
        """What it takes of the memory that the graph's tensors share."""
        return 0 if tensor in self._apart else self.size(tensor)

    def last_use(self, tensor: Tensor) -> int:
        uses = self.uses[tensor]
        return uses[-1] if uses else self.step_of.get(tensor, -1)

    def dependence(self, node: Node, axis: int) -> Dependence:
        if (node, axis) not in self._dependences:
            self._dependences[node, axis] = dependence(node, axis)
        return self._dependences[node, axis]

    @cached_property
    def live(self) -> list[int]:
        """The bytes that cross each boundary."""
        return self._across({tensor: self.shared_size(tensor) for tensor in self.uses})

    @cached_property
    def boundaries(self) -> list[int]:
        """Those that lie within none of the runtime's kernels."""
        fused = self._across({t: 1 for t in self.step_of if t.name in self.problem.fused})
        return [index for index, count in enumerate(fused) if not count]

    @cached_property
    def added(self) -> list[int]:
        """What each step needs besides all that is live before it."""
        made = (sum(map(self.size, node.writes)) for node in self.nodes)
        return [max(size - self._reused(step), 0) for step, size in enumerate(made)]

    @cached_property
    def peaks(self) -> list[int]:
        apart = (sum(self.size(t) - self.shared_size(t) for t in n.writes) for n in self.nodes)
        steps = zip(self.live, self.added, apart)
        return [before + max(added - own, 0) for before, added, own in steps]

    def _across(self, weights: dict[Tensor, int]) -> list[int]:
        changes = [0] * (len(self.nodes) + 2)
        for tensor, weight in weights.items():
            changes[self.step_of.get(tensor, -1) + 1] += weight
            changes[self.last_use(tensor) + 1] -= weight
        return list(accumulate(changes[:-1]))

    def _reused(self, step: int) -> int:
        node, problem = self.nodes[step], self.problem
        reuses = node.op.view is View.FLAT or (problem.in_place and node.op.in_place)
        dying = (t for t in node.reads if t in self.step_of and self.last_use(t) == step)
        return max((self.size(t) for t in dying if reuses or t.name in problem.fused), default=0)

    def _writing(self, node: Node) -> float:
        written = (t for t in node.writes if t.name not in self.problem.fused)
        size = 0 if node.op.view is View.FLAT else sum(map(self.size, written))
        return self.problem.costs.written_byte * size

    def _flops(self, node: Node) -> int:
        try:
            return self.number(node.op.flops(node))
        except Undetermined:
            return 0


def _static_tensors(graph: Graph) -> tuple[set[Tensor], set[Tensor]]:
    """Those that weights alone decide; and those with the small ones that shapes decide."""
    constants = set(graph.resident)
    static = set(constants)
    for node in graph.nodes:
        if node.op.random:
            continue
        is_small = all(tensor.type.small_shape is not None for tensor in node.writes)
        if constants.issuperset(node.reads):
            constants.update(node.writes)
            static.update(node.writes)
        elif reads_only_shape(node) or (is_small and static.issuperset(node.reads)):
            static.update(node.writes)
    return constants, static
