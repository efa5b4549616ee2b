"""The cheapest set of items that holds whatever its members need, found as a minimum cut."""

from collections.abc import Mapping, Sequence

from liverange.solvers.schedule.deadline import Deadline

_SOURCE, _SINK = 0, 1


def cheapest_closure(
    costs: Mapping[int, int], needs: Mapping[int, Sequence[int]], deadline: Deadline
) -> set[int]:
    """The smallest of the sets of least total cost in which no item lacks one that it needs.

    Gains flow from the source along the needs to the costs that they pay for. What the
    source still reaches at a maximum flow is worth taking.
    """
    nodes = {item: node for node, item in enumerate(costs, start=2)}
    network = _Network(len(nodes) + 2)
    unlimited = 1 + sum(abs(cost) for cost in costs.values())
    for item, cost in costs.items():
        if cost < 0:
            network.connect(_SOURCE, nodes[item], -cost)
        elif cost > 0:
            network.connect(nodes[item], _SINK, cost)
        for needed in needs[item]:
            network.connect(nodes[item], nodes[needed], unlimited)
    while (depths := network.depths())[_SINK] >= 0:
        deadline.check()
        network.saturate(depths, deadline)
    return {item for item, node in nodes.items() if depths[node] >= 0}


class _Network:
    """Residual capacities for Dinic's algorithm. Edge `e ^ 1` is the reverse of edge `e`."""

    def __init__(self, nodes: int) -> None:
        self.edges: list[list[int]] = [[] for _ in range(nodes)]
        self.heads: list[int] = []
        self.room: list[int] = []

    def connect(self, tail: int, head: int, capacity: int) -> None:
        self.edges[tail].append(len(self.heads))
        self.edges[head].append(len(self.heads) + 1)
        self.heads += (head, tail)
        self.room += (capacity, 0)

    def depths(self) -> list[int]:
        """Each node's distance from the source over edges with room, or -1."""
        depths = [-1] * len(self.edges)
        depths[_SOURCE] = 0
        queue = [_SOURCE]
        for node in queue:
            for edge in self.edges[node]:
                head = self.heads[edge]
                if self.room[edge] and depths[head] < 0:
                    depths[head] = depths[node] + 1
                    if head != _SINK:
                        queue.append(head)
        return depths

    def saturate(self, depths: list[int], deadline: Deadline) -> None:
        """Push flow until no path that goes ever deeper is left to the sink."""
        heads, room = self.heads, self.room
        untried = [list(edges) for edges in self.edges]
        path: list[int] = []
        while True:
            node = heads[path[-1]] if path else _SOURCE
            if node == _SINK:
                deadline.check()
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                del path[next(step for step, edge in enumerate(path) if not room[edge]) :]
                continue
            options = untried[node]
            while options:
                edge = options[-1]
                head = heads[edge]
                # Any edge into the sink will do, which saves a round for each length of path.
                if room[edge] and (head == _SINK or depths[head] == depths[node] + 1):
                    path.append(edge)
                    break
                options.pop()
            else:
                if not path:
                    return
                depths[node] = -1
                path.pop()
