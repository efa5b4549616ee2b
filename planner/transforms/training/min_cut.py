"""Which tensors of a layer to keep and which to make again, for the fewest repeated FLOPs.

At a given price of a byte in FLOPs the best choice is a minimum cut, as in PyTorch's AOTAutograd
partitioner. The prices at which the cut changes are found exactly (Eisner and Severance, 1976).
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic.dims import Dim
from liverange.ir.tensors import Tensor


class Choice(NamedTuple):
    """A layer's next larger set of dropped tensors, and the FLOPs it costs for each byte freed."""

    price: Fraction
    layer: str
    dropped: frozenset[Tensor]


class _Value(NamedTuple):
    size: int | None
    """None if it cannot be kept by itself, as a view cannot."""
    producer: int | None
    """None if it cannot be made again."""
    is_needed: bool


class _Work(NamedTuple):
    flops: int
    reads: tuple[int, ...]


class _Layer(NamedTuple):
    """A layer in integers, so that layers that are alike are solved once."""

    values: tuple[_Value, ...]
    works: tuple[_Work, ...]


class _Cut(NamedTuple):
    kept_bytes: int
    flops: int
    dropped: frozenset[int]


def choices(graph: Graph, number: Callable[[Dim], int]) -> list[Choice]:
    """Every layer's choices, the cheapest first and the earliest layer first among equals."""
    layers: dict[str, list[Node]] = defaultdict(list)
    needed: set[Tensor] = set()
    escaping: set[Tensor] = set()
    for node in graph.nodes:
        if node.phase != "forward":
            needed.update(node.reads)
            continue
        layers[unit := graph.blocks.of(node.scope)].append(node)
        escaping.update(t for t in node.reads if graph.blocks.of(t.scope) != unit)
    found = []
    for name, nodes in layers.items():
        if name:
            tensors, layer = _in_integers(graph, nodes, needed, escaping, number)
            for price, dropped in _frontier(layer):
                found.append(Choice(price, name, frozenset(tensors[i] for i in dropped)))
    return sorted(found, key=lambda choice: choice.price)


def _in_integers(
    graph: Graph,
    nodes: Sequence[Node],
    needed: set[Tensor],
    escaping: set[Tensor],
    number: Callable[[Dim], int],
) -> tuple[list[Tensor], _Layer]:
    index: dict[Tensor, int] = {}
    values: list[_Value] = []
    works: list[_Work] = []

    def add(tensor: Tensor, size: int | None, producer: int | None) -> None:
        index[tensor] = len(values)
        values.append(_Value(size, producer, tensor in needed))

    for node in nodes:
        for tensor in (tensor for tensor in node.reads if tensor not in index):
            add(tensor, number(tensor.type.nbytes or 0) if tensor in graph.producers else 0, None)
        for tensor in node.writes:
            if tensor in escaping:  # The next layer decides whether its input is kept.
                add(tensor, 0, None)
            else:
                is_free = node.op.view or node.op.never_saved
                add(tensor, None if is_free else number(tensor.type.nbytes or 0), len(works))
        works.append(_Work(number(node.op.flops(node)) + 1, tuple(index[t] for t in node.reads)))
    return list(index), _Layer(tuple(values), tuple(works))


@lru_cache(maxsize=64)
def _frontier(layer: _Layer) -> list[tuple[Fraction, frozenset[int]]]:
    all_flops = sum(work.flops for work in layer.works)
    all_bytes = sum(value.size or 0 for value in layer.values)
    cuts = [_cut(layer, 1, all_bytes + 1), _cut(layer, all_flops + 1, 1)]
    frontier = []
    while len(cuts) > 1 and cuts[0].kept_bytes > cuts[1].kept_bytes:
        flops, freed = cuts[1].flops - cuts[0].flops, cuts[0].kept_bytes - cuts[1].kept_bytes
        between = _cut(layer, flops, freed)
        if (between.flops - cuts[0].flops) * freed < (
            cuts[0].kept_bytes - between.kept_bytes
        ) * flops:
            cuts.insert(1, between)
        else:
            frontier.append((Fraction(flops, freed), cuts[1].dropped))
            del cuts[0]
    return frontier


def _cut(layer: _Layer, per_byte: int, per_flop: int) -> _Cut:
    """What lies on the sink's side is at hand, or is done, in the backward pass.

    An edge without a capacity cannot be cut.
    """
    import networkx

    flow = networkx.DiGraph()
    flow.add_nodes_from(["source", "sink"])
    for i, value in enumerate(layer.values):
        flow.add_edge("source" if value.producer is None else ("work", value.producer), ("made", i))
        capacity = {} if value.size is None else {"capacity": value.size * per_byte}
        flow.add_edge(("made", i), ("at hand", i), **capacity)
        if value.is_needed:
            flow.add_edge(("at hand", i), "sink")
    for i, work in enumerate(layer.works):
        flow.add_edge("source", ("work", i), capacity=work.flops * per_flop)
        flow.add_edges_from((("at hand", read), ("work", i)) for read in work.reads)
    _, (_, backward) = networkx.minimum_cut(flow, "source", "sink")
    dropped = frozenset(i for i in range(len(layer.values)) if ("made", i) in backward)
    kept = (
        v for i, v in enumerate(layer.values) if ("at hand", i) in backward and i not in dropped
    )
    flops = sum(work.flops for i, work in enumerate(layer.works) if ("work", i) in backward)
    return _Cut(sum(value.size or 0 for value in kept), flops, dropped)
