"""Checks a solution against the operators' rules alone. It shares nothing with the search."""

from collections.abc import Callable, Mapping

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.axes import dependence, reads_only_shape, shape_operand
from liverange.ir.ops.layout import Reshaping
from liverange.ir.regions import Region, Solution
from liverange.ir.symbolic.dims import Dim
from liverange.support.errors import GraphError


def validate(graph: Graph, solution: Solution, number: Callable[[Dim], int]) -> None:
    """Raise a `GraphError` unless the rewritten graph would compute the same values."""
    nodes = {node.name: node for node in graph.nodes}
    _check_siblings(graph, solution.regions, nodes, set(nodes))
    for region in (each for top in solution.regions for each in top.walk()):
        _check_cuts(region, nodes)
        _check_halo(region, nodes)
        _check_length(region, nodes, number)
        _check_siblings(graph, region.inner, nodes, set(region.nodes))
    for recomputation in solution.recomputations:
        repeated = [nodes[name] for name in recomputation.nodes]
        _expect(not any(node.op.random for node in repeated), "a random node would run twice")
        _expect(repeated[-1].writes[0].name == recomputation.tensor, "it makes another tensor")


def _expect(holds: object, otherwise: str) -> None:
    if not holds:
        raise GraphError(f"the rewrite is not sound: {otherwise}.")


def _check_siblings(
    graph: Graph, regions: tuple[Region, ...], nodes: Mapping[str, Node], free: set[str]
) -> None:
    for region in regions:
        _expect(free.issuperset(region.nodes), "two regions overlap")
        free -= set(region.nodes)
        made = {tensor.name for name in region.nodes for tensor in nodes[name].writes}
        _expect(made == set(region.results), "a region's results are not those of its nodes")
        _check_edges(graph, region)


def _check_edges(graph: Graph, region: Region) -> None:
    members, hidden = set(region.nodes), set(region.results).difference(region.outputs)
    _expect(hidden.isdisjoint(t.name for t in graph.outputs), "an output would not be joined")
    downstream: set[str] = set()
    for node in graph.nodes:
        operands = (t for i, t in enumerate(node.inputs) if t and i != shape_operand(node))
        reads = {tensor.name for tensor in operands}
        if node.name in members:
            _expect(reads.isdisjoint(downstream), f"a path leaves the region before {node.name!r}")
        elif not reads_only_shape(node):
            _expect(reads.isdisjoint(hidden), f"{node.name!r} reads what would not be joined")
            if not reads.isdisjoint(downstream) or not reads.isdisjoint(region.outputs):
                downstream.update(tensor.name for tensor in node.writes)


def _check_cuts(region: Region, nodes: Mapping[str, Node]) -> None:
    for node in map(nodes.__getitem__, region.nodes):
        result = region.results[node.writes[0].name]
        cuts = {
            i: cut for i in range(len(node.inputs)) if (cut := region.operands.get((node.name, i)))
        }
        for index, tensor in enumerate(node.inputs):
            if tensor and tensor.name in region.results:
                is_same = cuts.get(index) == region.results[tensor.name]
                _expect(is_same, f"{node.name!r} reads {tensor.name!r} otherwise than it is made")
            elif index in cuts:
                _expect(not cuts[index].is_folded, f"{node.name!r} would read a folded piece")
        if isinstance(node.op, Reshaping) and (result.is_folded or cuts[0].is_folded):
            continue
        rule = dependence(node, result.axis)
        _expect(rule is not None and rule.keys() == cuts.keys(), f"{node.name!r} cannot be so cut")
        for index, along in (rule or {}).items():
            is_in_step = cuts[index].rate * along.spread == result.rate * along.stride
            _expect(along.axis == cuts[index].axis and is_in_step, f"{node.name!r} is out of step")


def _check_halo(region: Region, nodes: Mapping[str, Node]) -> None:
    """All that the first unit of the outputs depends on must lie within the halo around it."""
    needs = {name: (0, region.results[name].rate) for name in region.outputs}
    before, after = region.halo
    for node in map(nodes.__getitem__, reversed(region.nodes)):
        spans = [needs[tensor.name] for tensor in node.writes if tensor.name in needs]
        start, stop = min(span[0] for span in spans), max(span[1] for span in spans)
        result = region.results[node.writes[0].name]
        for index, tensor in enumerate(node.inputs):
            cut = region.operands.get((node.name, index))
            if tensor is None or cut is None:
                continue
            if cut.is_folded or result.is_folded:
                low, high = start * cut.rate // result.rate, -(-stop * cut.rate // result.rate)
            else:
                low, high = (dependence(node, result.axis) or {})[index].needs(start, stop)
            is_within = -before * cut.rate <= low and high <= (1 + after) * cut.rate
            _expect(is_within, f"the halo is too narrow for {node.name!r}")
            old = needs.get(tensor.name, (low, high))
            needs[tensor.name] = min(low, old[0]), max(high, old[1])


def _check_length(region: Region, nodes: Mapping[str, Node], number: Callable[[Dim], int]) -> None:
    _expect(region.chunk >= 1, "a piece is empty")
    for (name, index), cut in region.operands.items():
        tensor = nodes[name].inputs[index]
        if tensor and tensor.name not in region.results:
            is_long = number(tensor.shape[cut.axis]) >= region.length * cut.rate
            _expect(is_long, f"{tensor.name!r} is shorter than the region")
