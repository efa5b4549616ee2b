"""Sorts a graph's nodes topologically, or names the cycle or the undefined tensor."""

from __future__ import annotations

import heapq
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from liverange.frontends.onnx.limits import MAX_SUBGRAPH_DEPTH
from liverange.frontends.onnx.values import GRAPH, GRAPHS, kind_of, text
from liverange.frontends.onnx.wire import nested_too_deeply
from liverange.support.errors import GraphError

if TYPE_CHECKING:
    import onnx


@dataclass(slots=True)
class Entry:
    """A node of the file, with the names that it reads and writes taken out of protobuf once."""

    index: int
    proto: onnx.NodeProto
    name: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: list[onnx.AttributeProto]
    captures: Sequence[str] = ()
    unchecked: Iterator[str] | None = None
    """While it waits for one name: those after it, so that none is looked up twice."""

    @property
    def label(self) -> str:
        return self.name or f"{self.op_type}#{self.index}"


def entries(nodes: Iterable[onnx.NodeProto], depth: int = 0, start: int = 0) -> Iterator[Entry]:
    for index, node in enumerate(nodes, start):
        inputs, outputs, attributes = node.input[:], node.output[:], node.attribute[:]
        entry = Entry(index, node, node.name, node.op_type, inputs, outputs, attributes)
        try:
            "".join([entry.name, entry.op_type, *inputs, *outputs])  # The quickest test for bytes.
        except TypeError:
            entry.name, entry.op_type = text(node.name), text(node.op_type)
            entry.inputs, entry.outputs = list(map(text, inputs)), list(map(text, outputs))
        if attributes and (graphs := subgraphs(attributes)):
            found = (name for _, graph in graphs for name in _captures(graph, depth + 1))
            entry.captures = list(dict.fromkeys(found))
        yield entry


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> list[tuple[str, onnx.GraphProto]]:
    found = []
    for attribute in attributes:
        kind = attribute.type or kind_of(attribute)
        if kind == GRAPH:
            found.append((text(attribute.name), attribute.g))
        elif kind == GRAPHS:
            found += [(f"{attribute.name}{i}", graph) for i, graph in enumerate(attribute.graphs)]
    return found


def _captures(graph: onnx.GraphProto, depth: int) -> list[str]:
    """The names that a subgraph reads, at any depth, and does not define."""
    if depth > MAX_SUBGRAPH_DEPTH:
        raise nested_too_deeply()
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    defined = {"", *(text(value.name) for value in (*graph.input, *graph.initializer, *sparse))}
    read: list[str] = []
    for entry in entries(graph.node, depth):
        defined.update(entry.outputs)
        read += (*entry.inputs, *entry.captures)
    read += (text(value.name) for value in graph.output)
    return [name for name in read if name not in defined]


def in_order(nodes: Iterable[Entry], defined: Container[str]) -> Iterator[Entry]:
    """Always the earliest node that can run. The caller adds its outputs to `defined`."""
    waiting: dict[str, list[Entry]] = {}
    for entry in nodes:
        ready = [(entry.index, entry)]
        while ready:
            entry = heapq.heappop(ready)[1]
            if entry.unchecked is None:
                needs = [*entry.inputs, *entry.captures] if entry.captures else entry.inputs
                entry.unchecked = iter(needs)
            for name in entry.unchecked:
                if name not in defined and name:
                    waiting.setdefault(name, []).append(entry)
                    break
            else:
                yield entry
                for name in entry.outputs if waiting else ():
                    for consumer in waiting.pop(name, ()):
                        heapq.heappush(ready, (consumer.index, consumer))
    if waiting:
        raise _why_stuck(waiting)


def _why_stuck(waiting: dict[str, list[Entry]]) -> GraphError:
    """Follow what the first stuck node waits for, to a name without a producer or round a cycle."""
    awaited = {entry.index: name for name, consumers in waiting.items() for entry in consumers}
    stuck = [entry for consumers in waiting.values() for entry in consumers]
    producers = {name: entry for entry in stuck for name in entry.outputs}
    entry = min(stuck, key=lambda entry: entry.index)
    path: dict[int, Entry] = {}
    while entry.index not in path:
        path[entry.index] = entry
        name = awaited[entry.index]
        if name not in producers:
            consumer = "node" if name in entry.inputs else "a subgraph of node"
            return GraphError(
                f"{consumer} {entry.label!r} ({entry.op_type}) reads {name!r}, which nothing "
                "defines. Restore the node, input or weight of that name, or export it again."
            )
        entry = producers[name]
    cycle = list(path.values())[list(path).index(entry.index) :]
    names = [repr(member.label) for member in (cycle[0], *reversed(cycle))]
    shown = " -> ".join(names if len(names) <= 9 else [*names[:7], "...", names[-1]])
    return GraphError(
        f"the graph has a cycle: {shown}. Rewire one of these nodes, or export the model again."
    )
