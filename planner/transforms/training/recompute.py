"""Recomputation as a rewrite: the backward pass reads fresh copies of some forward tensors."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

from liverange.ir.graph import Graph, Node
from liverange.ir.ops.kernels.fused import Dequantize
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor

Dropped = Mapping[Tensor, Hashable]
"""The forward tensors that are not saved. Those with one key are made again in one go.

A key that is a string names a checkpointed region.
"""


def inside_regions(graph: Graph, region_of: Callable[[Node], str | None]) -> dict[Tensor, Hashable]:
    """What checkpointing each region drops: all that it makes and that only it reads."""
    forward = [(node, region_of(node)) for node in graph.nodes if node.phase == "forward"]
    dropped: dict[Tensor, Hashable] = {
        tensor: region for node, region in forward if region for tensor in node.writes
    }
    for node, region in forward:
        for tensor in node.reads:
            if dropped.get(tensor, region) != region:
                del dropped[tensor]
    return dropped


def never_saved(graph: Graph) -> dict[Tensor, Hashable]:
    """Gathered activations and dequantised weights, with their views."""
    dropped: dict[Tensor, Hashable] = {}
    for node in (node for node in graph.nodes if node.phase == "forward"):
        if node.op.never_saved or (node.op.view and node.reads[0] in dropped):
            dropped.update((tensor, tensor) for tensor in node.writes)
    return dropped


def recompute(graph: Graph, dropped: Dropped) -> Graph:
    """Each group is made again just before the backward pass first needs any of it."""
    if not dropped:
        return graph
    needed: dict[Hashable, list[Tensor]] = defaultdict(list)
    last_reader: dict[Hashable, Node] = {}
    for node in (node for node in graph.nodes if node.phase != "forward"):
        for tensor in (tensor for tensor in node.reads if tensor in dropped):
            needed[dropped[tensor]].append(tensor)
            last_reader[dropped[tensor]] = node
    held = _arguments(graph, dropped, last_reader)
    position = {node: index for index, node in enumerate(graph.nodes)}
    forward = [node for node in graph.nodes if node.phase == "forward"]
    last_hold = {t: position[n] for n in forward for t in (*n.reads, *n.holds)}
    regions: dict[Hashable, list[Node]] = defaultdict(list)
    for node in forward:
        regions[dropped.get(node.writes[0])].append(node)
    copies: dict[Tensor, Tensor] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.phase != "forward":
            groups = [dropped[t] for t in node.reads if t in dropped and t not in copies]
            wanted = [tensor for group in groups for tensor in needed.pop(group, ())]
            originals = sorted(_makers(graph, wanted, dropped, copies), key=position.__getitem__)
            is_checkpoint = bool(originals) and isinstance(groups[0], str)
            if is_checkpoint:
                originals = _up_to(originals, regions[groups[0]], position)
            nodes += [_repeated(original, dropped, copies) for original in originals]
            if is_checkpoint:
                # A checkpoint stops at the last tensor it needs, with its variables still set.
                stop, made = position[originals[-1]], (t for n in originals for t in n.writes)
                named = [copies[t] for t in made if t in copies and last_hold.get(t, 0) > stop]
                nodes[-1] = replace(nodes[-1], holds=(*nodes[-1].holds, *named))
            if node in held:
                node = replace(node, holds=(*node.holds, *held[node]))
            nodes += _expanded_again(graph, node, dropped, copies)
            node = _reading_copies(node, dropped, copies)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _up_to(needed: list[Node], region: list[Node], position: Mapping[Node, int]) -> list[Node]:
    """A checkpoint runs all its code again, needed or not, as far as the last that is needed."""
    stop = position[needed[-1]]
    passed = (node for node in region if position[node] < stop)
    return sorted({*needed, *passed}, key=position.__getitem__)


def _expanded_again(
    graph: Graph, reader: Node, dropped: Dropped, copies: dict[Tensor, Tensor]
) -> list[Node]:
    """A checkpoint saves no dequantised weight either, so its gradient expands it once more."""
    makers = (graph.producers[t] for t in reader.reads if isinstance(dropped.get(t), str))
    return [
        _repeated(maker, dropped, copies, "for_gradient")
        for maker in makers
        if isinstance(maker.op, Dequantize)
    ]


def repeated_fraction(graph: Graph, number: Callable[[Dim], int | None]) -> float | None:
    """Repeated FLOPs over those of the forward and backward passes."""
    totals = dict.fromkeys(("forward", "backward", "recompute"), 0)
    if not any(node.phase == "recompute" for node in graph.nodes):
        return 0.0
    for node in (node for node in graph.nodes if node.phase in totals):
        flops = number(node.op.flops(node))
        if flops is None:
            return None
        totals[node.phase] += flops * graph.blocks.copies(node.scope)
    return totals["recompute"] / (totals["forward"] + totals["backward"])


def _arguments(
    graph: Graph, dropped: Dropped, last_reader: Mapping[Hashable, Node]
) -> dict[Node, dict[Tensor, None]]:
    """A checkpoint keeps what its region was called with for as long as it keeps any result."""
    held: dict[Node, dict[Tensor, None]] = defaultdict(dict)
    for node in (node for node in graph.nodes if node.phase == "forward"):
        region = dropped.get(node.writes[0])
        if isinstance(region, str) and region in last_reader:
            given = (t for t in node.reads if t in graph.producers and t not in dropped)
            held[last_reader[region]].update(dict.fromkeys(given))
    return held


def _makers(
    graph: Graph, wanted: list[Tensor], dropped: Dropped, copies: Mapping[Tensor, Tensor]
) -> set[Node]:
    """The forward nodes between what is at hand and what is wanted."""
    found: set[Node] = set()
    while wanted:
        tensor = wanted.pop()
        if tensor in dropped and tensor not in copies and graph.producers[tensor] not in found:
            found.add(graph.producers[tensor])
            wanted += graph.producers[tensor].reads
    return found


def _reading_copies(node: Node, dropped: Dropped, copies: Mapping[Tensor, Tensor]) -> Node:
    if not any(tensor in dropped for tensor in (*node.reads, *node.holds)):
        return node
    inputs = tuple(copies.get(tensor, tensor) if tensor else None for tensor in node.inputs)
    holds = tuple(copies.get(t, t) for t in node.holds if t in copies or t not in dropped)
    return replace(node, inputs=inputs, holds=holds)


def _repeated(
    node: Node, dropped: Dropped, copies: dict[Tensor, Tensor], suffix: str = "again"
) -> Node:
    outputs = tuple(replace(tensor, name=f"{tensor.name}.{suffix}") for tensor in node.writes)
    again = replace(
        node,
        name=f"{node.name}.{suffix}",
        phase="recompute",
        inputs=tuple(copies.get(tensor, tensor) for tensor in node.reads),
        outputs=outputs,
        holds=tuple(copies[tensor] for tensor in node.holds if tensor in copies),
    )
    copies.update((old, new) for old, new in zip(node.writes, outputs) if old in dropped)
    return again
