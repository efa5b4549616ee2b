"""The order search beside PyTorch Inductor's three heuristics, on generated irregular networks.

    python benchmarks/orders.py [--time-limit SECONDS] [--seeds N]

Needs torch (written against 2.13), whose own sorting functions are called on stand-ins for its
scheduler's nodes. Inductor keeps the best of them and of the given order, and so does this.
"""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any

import networkx
from torch._inductor import memory
from torch.utils._ordered_set import OrderedSet

from liverange.solvers.schedule.links import Links
from liverange.solvers.schedule.problem import Problem, Task
from liverange.solvers.schedule.search import best_schedule


class Network:
    """Builds a problem in which buffer 0 is the input and every task writes one buffer."""

    def __init__(self, size: int) -> None:
        self.sizes = [size]
        self.tasks: list[Task] = []

    def op(self, size: int, *operands: int) -> int:
        reads = tuple(dict.fromkeys(operands))
        after = tuple(buffer - 1 for buffer in reads if buffer)
        self.tasks.append(Task(reads, (len(self.sizes),), after))
        self.sizes.append(size)
        return len(self.sizes) - 1

    def chain(self, x: int, *sizes: int) -> int:
        for size in sizes:
            x = self.op(size, x)
        return x

    def total(self, operands: list[int]) -> int:
        """A sum, two operands at a time."""
        x = operands[0]
        for other in operands[1:]:
            x = self.op(self.sizes[x], x, other)
        return x

    def problem(self, output: int) -> Problem:
        return Problem(tuple(self.sizes), tuple(self.tasks), frozenset({output}))


def random_wiring(rng: random.Random, nodes: int) -> Problem:
    """Blocks of mixed widths on a small-world graph, in the manner of RandWire."""
    wiring = networkx.connected_watts_strogatz_graph(nodes, 4, 0.75, seed=rng.randrange(2**32))
    network, results = Network(4), []
    for node in range(nodes):
        operands = [results[other] for other in wiring[node] if other < node] or [0]
        x = network.op(max(network.sizes[buffer] for buffer in operands), *operands)
        size = rng.choice((4, 8, 12, 16))
        results.append(network.chain(x, network.sizes[x], size, size))
    finals = [results[node] for node in range(nodes) if max(wiring[node]) < node]
    return network.problem(network.op(4, *finals))


def searched_cells(rng: random.Random, cells: int) -> Problem:
    """One random cell of five pairs of branches, stacked with skips in the manner of NASNet."""
    pairs = [[(rng.randrange(2 + i), rng.choice((0, 1, 4))) for _ in range(2)] for i in range(5)]
    used = {source for pair in pairs for source, _ in pair}
    network, older, newer = Network(8), 0, 0
    for _ in range(cells):
        states = [network.chain(x, network.sizes[x], 8) for x in (older, newer)]
        for pair in pairs:
            branches = [network.chain(states[source], *[8] * depth) for source, depth in pair]
            states.append(network.op(8, *branches))
        loose = [state for i, state in enumerate(states) if i not in used]
        older, newer = newer, network.op(8 * len(loose), *loose)
    return network.problem(newer)


def parallel_resolutions(rng: random.Random, modules: int) -> Problem:
    """Four branches that exchange results after every module, in the manner of HRNet."""
    sizes = [rng.randint(48, 80) >> level for level in range(4)]
    network = Network(8)
    branches = [network.op(size, 0) for size in sizes]
    for _ in range(modules):
        for level, size in enumerate(sizes):
            for _ in range(rng.randint(1, 3)):
                x = branches[level]
                branches[level] = network.op(size, x, network.chain(x, size, size, size))
        branches = [
            network.total([x if x == own else network.chain(x, size // 2, size) for x in branches])
            for own, size in zip(branches, sizes)
        ]
    return network.problem(network.op(8, *branches))


FAMILIES: dict[str, Callable[[random.Random], Problem]] = {
    "random wiring, 24 blocks": lambda rng: random_wiring(rng, 24),
    "random wiring, 96 blocks": lambda rng: random_wiring(rng, 96),
    "searched cells": lambda rng: searched_cells(rng, 12),
    "parallel resolutions": lambda rng: parallel_resolutions(rng, 6),
}


@dataclass(eq=False)
class InductorBuffer:
    name: str
    mpi_buffer: Any

    def get_name(self) -> str:
        return self.name


@dataclass(eq=False)
class InductorNode:
    mpi_node: Any
    outputs: list[InductorBuffer]
    unmet_dependencies: list[InductorBuffer] = field(default_factory=list)

    def get_outputs(self) -> list[InductorBuffer]:
        return self.outputs

    def get_buffer_names(self) -> list[str]:
        return [buffer.name for buffer in self.outputs]


def inductor_orders(problem: Problem) -> list[list[int]]:
    buffers = [
        InductorBuffer(str(index), memory.MemoryPlanningInfoForBuffer(size, size))
        for index, size in enumerate(problem.sizes)
    ]
    nodes: list[InductorNode] = []
    for index, task in enumerate(problem.tasks):
        info = memory.MemoryPlanningInfoForNode(index, sum(problem.sizes[b] for b in task.writes))
        node = InductorNode(info, [buffers[buffer] for buffer in task.writes])
        for buffer in task.reads:
            node.unmet_dependencies.append(buffers[buffer])
            info.pred_buffers.add(buffers[buffer])
            buffers[buffer].mpi_buffer.succ_nodes.add(node)
        for earlier in task.after:
            info.pred_nodes.add(nodes[earlier])
            nodes[earlier].mpi_node.succ_nodes.add(node)
        nodes.append(node)
    inputs, results = ({b.name: b for b in part} for part in (buffers[:1], buffers[1:]))
    orders = (
        memory.topological_sort_lpmf(nodes, inputs, results, OrderedSet(map(str, problem.kept))),
        memory.topological_sort_bfs(nodes),
        memory.topological_sort_dfs(nodes),
    )
    return [[node.mpi_node.index for node in order] for order in orders]


def report(name: str, problems: list[Problem], time_limit: float) -> None:
    peaks, gaps, proven = [], [], 0
    our_time = their_time = 0.0
    for problem in problems:
        start = time.process_time()
        orders = [range(len(problem.tasks)), *inductor_orders(problem)]
        theirs = min(map(Links(problem).peak, orders))
        between = time.process_time()
        ours = best_schedule(problem, time_limit)
        our_time += time.process_time() - between
        their_time += between - start
        peaks.append(theirs / ours.peak)
        gaps.append(ours.peak / ours.lower_bound)
        proven += ours.optimal
    count = len(problems)
    print(
        f"| {name} | {sum(len(problem.tasks) for problem in problems) // count} "
        f"| {geometric_mean(peaks):.2f} ({min(peaks):.2f} to {max(peaks):.2f}) "
        f"| {proven} of {count} | {geometric_mean(gaps):.2f} "
        f"| {our_time / count:.2f} s | {our_time / their_time:.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare the order search with Inductor's.")
    parser.add_argument("--time-limit", type=float, default=3, help="seconds for each problem")
    parser.add_argument("--seeds", type=int, default=5, help="problems of each family")
    options = parser.parse_args()
    print(
        "| Family | Nodes | Inductor's peak / ours | Proven | Our peak / bound "
        "| Our CPU time | Our time / Inductor's |\n|---|---|---|---|---|---|---|"
    )
    for name, generate in FAMILIES.items():
        problems = [generate(random.Random(seed)) for seed in range(options.seeds)]
        report(name, problems, options.time_limit)


if __name__ == "__main__":
    main()
