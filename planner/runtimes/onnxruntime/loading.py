"""The memory that making a session takes, replayed through glibc's malloc.

1. The file is parsed. A weight inside it is read into a string, and one of over 50 MB into a string
   that grows by doubling, so that the last two are there at once.
2. Each such weight is copied into a tensor, and its string is freed. An external weight is mapped
   from its file instead, and takes memory only once it is read.
3. The optimiser makes new weights, through copies, and drops the old ones when its pass ends.
4. Each kernel packs its weights.

A tied embedding of 100 MB is thus there three times while its transpose is made, and twice after.
"""

from collections.abc import Iterator

from liverange.frontends.onnx.external import inside_folder
from liverange.frontends.onnx.importer import OnnxOrigin
from liverange.frontends.onnx.values import text
from liverange.ir.graph import Graph
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.allocators.glibc import Heap
from liverange.runtimes.onnxruntime.draft import Made, Optimised

ALIGNMENT = 64
_READ_BUFFER = 2**22
_FIRST_STRING = 50_000_000
"""Protobuf trusts a length in a file only so far."""
_EXTERNAL = 1
# What each adds to a session's resident bytes, measured on chains of 20,000 small ones.
_NODE_BYTES, _WEIGHT_BYTES = 4200, 2300


def ways_stored(graph: Optimised, all_external: bool = False) -> list[set[str]]:
    """The names of the weights that lie in files of their own, for each way that this may be.

    Where those files are absent, the graph may have been stripped of weights that were inside it.
    """
    origin = graph.origin
    if all_external:
        return [{tensor.name for tensor in (graph.source or graph).resident}]
    if not isinstance(origin, OnnxOrigin):
        return [set()]
    external = [t for t in origin.model.graph.initializer if t.data_location == _EXTERNAL]
    files = {entry.value for t in external for entry in t.external_data if entry.key == "location"}
    is_here = all(origin.path and inside_folder(origin.path, text(file)) for file in files)
    names = {text(tensor.name) for tensor in external}
    return [names] if is_here else [names, set()]


def load(graph: Optimised, external: set[str], threshold: int | None = None) -> Heap:
    """The heap when the session has been made, and has read each of its weights once."""
    heap = Heap(threshold)
    weights = [tensor for tensor in _stored(graph) if _size(tensor)]
    inline = [tensor for tensor in weights if tensor.name not in external]
    heap.map(0, _count_nodes(graph.source or graph) * _NODE_BYTES + len(weights) * _WEIGHT_BYTES)
    held = dict(zip(inline, _parse(heap, list(map(_size, inline)))))
    on_disk = set(weights).difference(inline)
    for event in graph.history:
        if isinstance(event, Made):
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
    return heap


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


def _parse(heap: Heap, sizes: list[int]) -> list[int]:
    """The addresses of the tensors."""
    buffer = heap.allocate(min(sum(sizes), _READ_BUFFER))
    strings = [_read_string(heap, size) for size in sizes]
    heap.free(buffer)
    tensors = []
    for size, string in zip(sizes, strings):
        tensors.append(heap.allocate(size, alignment=ALIGNMENT))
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
