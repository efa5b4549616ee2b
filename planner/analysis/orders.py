"""Orders of a graph's nodes. This is where tensors become the integers that `schedule` sees."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from liverange.analysis.binding import dim_flags
from liverange.analysis.lifetimes import Lifetimes
from liverange.analysis.storage import Storage
from liverange.analysis.usage import Usage
from liverange.ir.errors import UsageError, unknown_name
from liverange.ir.graph import Node
from liverange.ir.spellings import spelt
from liverange.ir.tensors import Role, Space, Tensor
from liverange.schedule.problem import Problem, Task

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
    for odd in (name for name in names if not isinstance(name, str)):
        raise UsageError(
            f"an order cannot be made of {type(odd).__name__} objects. Give a list of node names, "
            f"or one of: {', '.join(ORDERS)}."
        )
    return names


def predecessors(storage: Storage) -> list[tuple[int, ...]]:
    """For each of `storage.nodes`, the indices of those that must run directly before it."""
    made_by: dict[Tensor, int] = {}
    named: dict[str, int] = {}
    readers: dict[Tensor, list[int]] = defaultdict(list)
    result = []
    for index, node in enumerate(storage.nodes):
        before = [made_by[tensor] for tensor in storage.uses(node) if tensor in made_by]
        before += [named[name] for name in node.after if name in named]
        if storage.target.overwrites:
            if node.overwrites is not None:  # Whoever reads the old contents goes first.
                before += readers.pop(storage.owner(node.reads[node.overwrites]), ())
            for tensor in node.reads:
                readers[storage.owner(tensor)].append(index)
        made_by.update(dict.fromkeys(node.writes, index))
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
    ]
    index = {owner: i for i, owner in enumerate(owners)}
    kept = frozenset(index[o] for o in map(storage.owner, storage.kept) if o in index)
    scratch: Counter[Node] = Counter()
    for buffer in (buffer for buffer in lifetimes.buffers if buffer.role is Role.SCRATCH):
        scratch[lifetimes.steps[buffer.first]] += usage.number(buffer.size) or 0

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
        return Lifetimes(storage, [storage.nodes[i] for i in _runtime_order(storage)])
    from liverange.schedule import heuristics, search

    rules: dict[str, Callable[[Problem], Sequence[int]]] = {
        "dfs": heuristics.depth_first,
        "bfs": heuristics.breadth_first,
        "greedy": heuristics.greedy,
        "best": lambda problem: (
            search.best_schedule(problem, time_limit, [_runtime_order(storage), *starts]).order
        ),
    }
    indices = rules[order](ordering_problem(usage, order in SIZED_ORDERS))
    return Lifetimes(storage, [storage.nodes[index] for index in indices])


def _runtime_order(storage: Storage) -> list[int]:
    from liverange.targets.onnxruntime.order import onnxruntime_order

    return onnxruntime_order(storage.nodes, predecessors(storage))


def _checked(storage: Storage, names: Sequence[str]) -> list[Node]:
    """A user's order. It may name nodes that the target folds or drops."""
    known = {node.name for node in storage.graph.nodes}
    position: dict[str, float] = {}
    for name in names:
        if name not in known:
            raise unknown_name("node", str(name), known)
        if name in position:
            raise UsageError(f"the order names node {name!r} twice. Name each node once.")
        position[name] = len(position)
    _place_added_casts(storage, position)
    if missing := [node.name for node in storage.nodes if node.name not in position]:
        raise UsageError(f"the order leaves out {len(missing):,} nodes, first {missing[0]!r}.")
    for node, before in zip(storage.nodes, predecessors(storage)):
        for earlier in (storage.nodes[index].name for index in before):
            if position[earlier] > position[node.name]:
                raise UsageError(
                    f"the order runs {node.name!r} before {earlier!r}, which it needs."
                )
    return sorted(storage.nodes, key=lambda node: position[node.name])


def _place_added_casts(storage: Storage, position: dict[str, float]) -> None:
    """An order need not name the casts that a target adds. Each runs just before it is needed."""
    if not storage.target.widens_float16:
        return
    from liverange.targets.onnxruntime.casts import AddedCast

    needed_at: dict[Tensor, float] = {}
    for node in reversed(storage.nodes):
        if isinstance(node.op, AddedCast):
            position.setdefault(node.name, needed_at.get(node.writes[0], math.inf) - 0.5)
        for tensor in node.reads:
            at = position.get(node.name, math.inf)
            needed_at[tensor] = min(at, needed_at.get(tensor, at))
