"""Orders of a graph's nodes. This is where tensors become the integers that `schedule` sees."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from liverange.analysis.aliasing import Storage
from liverange.analysis.binding import dim_flags
from liverange.analysis.liveness import Lifetimes
from liverange.analysis.usage import Usage
from liverange.ir.graph import Graph, Node
from liverange.ir.rewriter import Rewritten, postorder
from liverange.ir.tensors import Role, Space, Tensor
from liverange.solvers.schedule.problem import Problem, Task
from liverange.support.errors import UsageError, unknown_name
from liverange.support.spellings import spelt

ORDERS = ("file", "dfs", "bfs", "greedy", "onnxruntime", "best")
SIZED_ORDERS = ("greedy", "best")
"""The orders that depend on the tensors' sizes, and so on the dimensions."""
Order = str | Sequence[str]
"""The name of an order, or the names of the nodes in the order to run them."""


def read_order(order: Order) -> Order:
    """A name in its one spelling, and any collection of names as one that can be read again."""
    if isinstance(order, str):
        return spelt(order, ORDERS) or order
    names = tuple(order) if isinstance(order, Iterable) else (order,)
    if odd := [name for name in names if not isinstance(name, str)]:
        raise UsageError(
            f"an order cannot be made of {type(odd[0]).__name__} objects. Give a list of node "
            f"names, or one of: {', '.join(ORDERS)}."
        )
    return names


def predecessors(storage: Storage) -> list[tuple[int, ...]]:
    """For each of `storage.nodes`, the indices of those that must run directly before it."""
    producers: dict[Tensor, int] = {}
    named: dict[str, int] = {}
    consumers: dict[Tensor, list[int]] = defaultdict(list)
    result = []
    for index, node in enumerate(storage.nodes):
        before = [producers[tensor] for tensor in storage.uses(node) if tensor in producers]
        before += [named[name] for name in node.after if name in named]
        if storage.target.overwrites:
            if node.overwrites is not None:  # Whoever reads the old contents goes first.
                before += consumers.pop(storage.owner(node.reads[node.overwrites]), ())
            for tensor in node.reads:
                consumers[storage.owner(tensor)].append(index)
        producers.update(dict.fromkeys(node.writes, index))
        named[node.name] = index
        result.append(tuple(dict.fromkeys(before)))
    return result


def ordering_problem(usage: Usage, sized: bool = True) -> Problem:
    """Task `i` is `storage.nodes[i]`. Resident buffers are left out: no order changes them."""
    lifetimes, storage = usage.lifetimes, usage.lifetimes.storage
    if sized and usage.peak is None:
        flags = dim_flags(usage.binding.open)
        raise UsageError(f"the best order depends on the dimensions. Give them: {flags}")
    owners = [
        tensor
        for tensor, buffer in lifetimes.buffer_of.items()
        if not buffer.resident and storage.owner(tensor) is tensor and tensor.space is Space.DEVICE
        if not lifetimes.is_in_body(tensor)
    ]
    index = {owner: i for i, owner in enumerate(owners)}
    kept = frozenset(index[o] for o in map(storage.owner, storage.kept) if o in index)
    scratch = _held_within_nodes(usage)

    def task(node: Node, after: tuple[int, ...]) -> Task:
        read = dict.fromkeys(map(storage.owner, storage.uses(node)))
        reused = (index[o] for o in dict.fromkeys(storage.reusable(node)) if o in index)
        return Task(
            tuple(index[owner] for owner in read if owner in index),
            tuple(index[tensor] for tensor in node.writes if tensor in index),
            after,
            scratch.get(node, 0),
            tuple(buffer for buffer in reused if buffer not in kept),
        )

    sizes = tuple(usage.number(storage.size(owner)) or 0 for owner in owners)
    return Problem(sizes, tuple(map(task, storage.nodes, predecessors(storage))), kept)


def _held_within_nodes(usage: Usage) -> dict[Node, int]:
    """The most that each node's kernel and bodies hold, which no order of the nodes changes."""
    lifetimes, most = usage.lifetimes, dict[Node, int]()
    change = [0] * (lifetimes.end + 2)
    for buffer in lifetimes.buffers:
        if buffer.role is Role.SCRATCH or (buffer.in_body and not buffer.resident):
            change[buffer.first] += usage.number(buffer.size) or 0
            change[buffer.last + 1] -= usage.number(buffer.size) or 0
    for index, held in zip(lifetimes.position, accumulate(change)):
        if held > most.get(lifetimes.steps[index], 0):
            most[lifetimes.steps[index]] = held
    return most


def reordered(
    usage: Usage, order: Order, time_limit: float, starts: Iterable[Sequence[int]] = ()
) -> Lifetimes:
    """The lifetimes of the same graph in another order. `best` is no worse than its `starts`."""
    storage = usage.lifetimes.storage
    if not isinstance(order, str):
        return Lifetimes(storage, _checked(storage, read_order(order)))
    if order not in ORDERS:
        raise unknown_name("order", order, ORDERS)
    if order == "file":
        return Lifetimes(storage)
    if order == "onnxruntime":
        return Lifetimes(storage, [storage.nodes[i] for i in _latest_producer_first(storage)])
    from liverange.solvers.schedule import heuristics, search

    rules: dict[str, Callable[[Problem], Sequence[int]]] = {
        "dfs": heuristics.depth_first,
        "bfs": heuristics.breadth_first,
        "greedy": heuristics.greedy,
        "best": lambda problem: (
            search.best_schedule(
                problem, time_limit, [_latest_producer_first(storage), *starts]
            ).order
        ),
    }
    indices = rules[order](ordering_problem(usage, order in SIZED_ORDERS))
    return Lifetimes(storage, [storage.nodes[index] for index in indices])


def _latest_producer_first(storage: Storage) -> list[int]:
    """Depth first from the nodes that nothing reads, taking the one created last first."""
    graph, before = storage.graph, predecessors(storage)
    created = graph.numbers if isinstance(graph, Rewritten) else {}
    number = [created.get(node, index) for index, node in enumerate(storage.nodes)].__getitem__
    ends = set(range(len(before))).difference(*before)
    return postorder(sorted(ends, key=number), lambda index: sorted(before[index], key=number))


def _checked(storage: Storage, names: Sequence[str]) -> list[Node]:
    """A user's order. It may name nodes that the target folds, drops or fuses."""
    graph, nodes, before = storage.graph, storage.nodes, predecessors(storage)
    source, parts = (graph.source, graph.stands_for) if isinstance(graph, Rewritten) else (None, {})
    inner = {node.name for node in _nodes_in_bodies(graph)}  # They run where their body does.
    names = [name for name in names if name not in inner]
    position = _positions(names, {node.name for node in (*graph.nodes, *(source or graph).nodes)})
    places: dict[int, int] = {}
    for index, node in enumerate(nodes):
        if named := [position[n] for n in (node.name, *parts.get(node, ())) if n in position]:
            places[index] = max(named)
    missing = [n.name for i, n in enumerate(nodes) if i not in places and parts.get(n, True)]
    if missing:
        raise UsageError(f"the order leaves out {len(missing):,} nodes, first {missing[0]!r}.")
    # A fused node may need what none of its parts did, so an order of the model's nodes is bent.
    if source is None or not _is_order_of(source, position):
        for index, place in places.items():
            if late := [nodes[i].name for i in before[index] if places.get(i, -1) > place]:
                raise UsageError(
                    f"the order runs {nodes[index].name!r} before {late[0]!r}, which it needs."
                )
    # A node that the target adds and the order does not name runs just before it is needed.
    wanted = sorted(range(len(nodes)), key=lambda index: places.get(index, math.inf))
    return [nodes[i] for i in postorder(wanted[::-1], lambda index: before[index][::-1])]


def _nodes_in_bodies(graph: Graph) -> Iterator[Node]:
    for body in (body for node in graph.nodes for body in node.bodies):
        yield from (*body.nodes, *_nodes_in_bodies(body))


def _positions(names: Sequence[str], known: set[str]) -> dict[str, int]:
    position: dict[str, int] = {}
    for name in names:
        if name not in known:
            raise unknown_name("node", str(name), known)
        if name in position:
            raise UsageError(f"the order names node {name!r} twice. Name each node once.")
        position[name] = len(position)
    return position


def _is_order_of(graph: Graph, position: Mapping[str, int]) -> bool:
    """Whether it names only this graph's nodes, and each after all that it needs."""
    ready: dict[Tensor, int] = {}
    for node in graph.nodes:
        latest = max((ready.get(tensor, -1) for tensor in node.reads), default=-1)
        if position.get(node.name, latest) < latest:
            return False
        ready.update(dict.fromkeys(node.writes, position.get(node.name, latest)))
    return {node.name for node in graph.nodes}.issuperset(position)
