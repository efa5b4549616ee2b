"""The memory that making a session takes, replayed through glibc's malloc.

1. The file is parsed. A weight inside it is read into a string, and one of over 50 MB into a string
   that grows by doubling, so that the last two are there at once.
   A node copies its subgraphs with their weights, through a temporary copy. So a weight at depth d
   is there 2d + 1 times at first, and d + 1 times for good.
2. Each such weight is copied into a tensor, and its string is freed. An external weight is mapped
   from its file instead, and takes memory only once it is read.
3. The optimiser makes new weights, through copies, and drops the old ones when its pass ends.
4. Each kernel packs its weights.

A tied embedding of 100 MB is thus there three times while its transpose is made, and twice after.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from liverange.frontends.onnx.external import inside_folder
from liverange.frontends.onnx.frames import Subgraph
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.order import entries, subgraphs
from liverange.frontends.onnx.values import text
from liverange.ir.graph import Graph
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.allocators.glibc import Heap
from liverange.runtimes.onnxruntime.graph import NewWeight, Optimised

ALIGNMENT = 64
_READ_BUFFER = 2**22
_FIRST_STRING = 50_000_000
"""Protobuf trusts a length in a file only so far."""
_SMALL = 1024
_EXTERNAL = 1
# What each adds to a session's resident bytes, measured on chains of 20,000 small ones.
_NODE_BYTES, _WEIGHT_BYTES = 4200, 2300


class Nested(NamedTuple):
    """A weight within a subgraph."""

    name: str
    proto: Any
    depth: int
    passing: int
    """The copies that are soon freed. That of a Constant node has one more."""


def _in_subgraphs(graph: Graph) -> Iterator[Nested]:
    for node in graph.nodes:
        for attribute in node.op.attrs.values() if node.bodies else ():
            if isinstance(attribute, Subgraph):
                yield from _weights_in(attribute.proto, attribute.name, 1)


def _weights_in(graph: Any, path: str, depth: int) -> Iterator[Nested]:
    for tensor in graph.initializer:
        yield Nested(f"{path}/{text(tensor.name).lstrip('/')}", tensor, depth, depth)
    for node in entries(graph.node):
        if node.op_type == "Constant" and node.attributes and node.outputs:
            name = f"{path}/{node.outputs[0].lstrip('/')}"
            yield Nested(name, node.attributes[0].t, depth, depth + 1)
        for key, inner in subgraphs(node.attributes):
            yield from _weights_in(inner, f"{path}/{node.label.lstrip('/')}/{key}", depth + 1)


def ways_stored(graph: Graph, all_external: bool = False) -> list[set[str]]:
    """The names of the weights that lie in files of their own, for each way that this may be.

    Where those files are absent, the graph may have been stripped of weights that were inside it.
    """
    origin = graph.origin
    if all_external and isinstance(graph, Optimised):
        return [{tensor.name for tensor in (graph.source or graph).resident}]
    if not isinstance(origin, OnnxOrigin):
        return [set()]
    protos = {text(tensor.name): tensor for tensor in origin.model.graph.initializer}
    protos |= {w.name: w.proto for w in _in_subgraphs(graph)}
    external = {name: t for name, t in protos.items() if t.data_location == _EXTERNAL}
    files = {e.value for t in external.values() for e in t.external_data if e.key == "location"}
    is_here = all(origin.path and inside_folder(origin.path, text(file)) for file in files)
    return [set(external)] if is_here else [set(external), set()]


def load(graph: Optimised, external: set[str], heap: Heap) -> None:
    """Brings the heap to where the session has been made, and has read each weight once."""
    weights = [tensor for tensor in _stored(graph) if _size(tensor)]
    inline = [tensor for tensor in weights if tensor.name not in external]
    heap.map(0, _count_nodes(graph.source or graph) * _NODE_BYTES + len(weights) * _WEIGHT_BYTES)
    held = _parse(heap, inline, {weight.name: weight for weight in _in_subgraphs(graph)})
    on_disk = set(weights).difference(inline)
    for event in graph.history:
        if isinstance(event, NewWeight):
            read = [heap.map(0, _size(t)) for t in event.sources if t in on_disk]
            copies = [heap.allocate(_size(copy), alignment=ALIGNMENT) for copy in event.copies[:1]]
            copies += [heap.allocate(_size(copy)) for copy in event.copies[1:]]
            if event.copies:  # The sources are let go before the result is copied to its place.
                read = _freed(heap, read)
            held[event.weight] = heap.allocate(_size(event.weight), alignment=ALIGNMENT)
            _freed(heap, [*read, *copies[::-1]])
        elif event in held:
            heap.free(held.pop(event))
        else:
            on_disk.discard(event)
    heap.map(0, sum(map(_size, on_disk)))


def _freed(heap: Heap, addresses: list[int]) -> list[int]:
    for address in addresses:
        heap.free(address)
    return []


def _size(tensor: Tensor) -> int:
    size = tensor.type.nbytes
    return size if isinstance(size, int) else 0


def _stored(graph: Optimised) -> Iterator[Tensor]:
    """In the order of the file, which has its nodes first."""
    source = graph.source or graph
    yield from (node.writes[0] for node in source.nodes if node.op.name == "Constant")
    yield from source.resident


def _count_nodes(graph: Graph) -> int:
    nodes = (node for node in graph.nodes if node.op.name != "Constant")
    return sum(1 + sum(map(_count_nodes, node.bodies)) for node in nodes)


def _parse(heap: Heap, weights: list[Tensor], nested: dict[str, Nested]) -> dict[Tensor, int]:
    """The address of each weight's tensor."""
    buffer = heap.allocate(min(sum(map(_size, weights)), _READ_BUFFER))
    strings = {weight: _read_string(heap, _size(weight)) for weight in weights}
    heap.free(buffer)
    # Each node frees its temporary copies by itself, but the next one can reuse only some of them.
    copied = {weight: nested[weight.name] for weight in weights if weight.name in nested}
    passing = [heap.allocate(_size(w)) for w, at in copied.items() for _ in range(at.passing)]
    if copied:  # Small blocks of the subgraphs lie between, and keep the holes apart.
        heap.allocate(_SMALL)
    for weight, at in copied.items():
        for _ in range(at.depth):
            strings[weight] = heap.allocate(_size(weight))
    _freed(heap, passing)
    tensors = {}
    for weight, string in strings.items():
        tensors[weight] = heap.allocate(_size(weight), alignment=ALIGNMENT)
        heap.free(string)
    return tensors


def _read_string(heap: Heap, size: int) -> int:
    room = min(size, _FIRST_STRING)
    string = heap.allocate(room)
    while room < size:
        copy = heap.allocate(2 * room, written=room)
        _freed(heap, [string, copy])
        string, room = heap.allocate(2 * room, written=min(size, 2 * room)), 2 * room
    return string
