"""Offloading activations as a rewrite: what the blocks save waits on the host.

When a block's forward pass ends, what its backward pass will read is copied to the host. It comes
back one block ahead, so that the copy can overlap with work. So the device holds two blocks' saved
tensors, however many blocks there are.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from liverange.analysis.aliasing import Storage
from liverange.analysis.target import EAGER
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.kernels.collectives import Transfer
from liverange.ir.ops.kernels.fused import types_of
from liverange.ir.tensors import Role, Space, Tensor


def offload_activations(graph: Graph, shared: Collection[str]) -> Graph:
    """What the `shared` modules make stays, and so does what is saved outside the blocks."""
    return replace(graph, nodes=tuple(_Rewrite(graph, shared).nodes()))


class _Rewrite:
    def __init__(self, graph: Graph, shared: Collection[str]) -> None:
        self._graph, self._storage = graph, Storage(graph, EAGER)
        self._forward = [node for node in graph.nodes if node.phase == "forward"]
        self._backward = [node for node in graph.nodes if node.phase != "forward"]
        self._saved = self._saved_by_block(shared)
        self._on_host: dict[Tensor, Tensor] = {}
        self._back: dict[Tensor, Tensor] = {}

    def nodes(self) -> Iterator[Node]:
        for block, run in self._by_block(self._forward):
            yield from run
            if saved := self._saved.get(block):
                yield _transfer(f"{block}.to_host", block, "forward", saved, self._on_host)
        runs = list(self._by_block(self._backward))
        ahead = iter([block for block, _ in runs if block])
        yield from self._fetch(next(ahead, ""), "root")
        for block, run in runs:
            yield from self._fetch(next(ahead, ""), block) if block else ()
            for node in run:
                yield from self._reading_back(node)

    def _by_block(self, nodes: Iterable[Node]) -> Iterator[tuple[str, list[Node]]]:
        runs = groupby(nodes, lambda node: self._graph.blocks.of(node.scope))
        return ((block, list(run)) for block, run in runs)

    def _saved_by_block(self, shared: Collection[str]) -> dict[str, list[Tensor]]:
        """Each goes with the block whose backward pass reads it first."""
        made = {t for node in self._forward if node.scope not in shared for t in node.writes}
        first_reader: dict[Tensor, str] = {}
        for node in self._backward:
            for tensor in map(self._viewed, (*node.reads, *node.holds)):
                if tensor in made and self._storage.owner(tensor).role is Role.INTERMEDIATE:
                    first_reader.setdefault(tensor, self._graph.blocks.of(node.scope))
        saved: dict[str, list[Tensor]] = defaultdict(list)
        for tensor, block in first_reader.items():
            saved[block] += [tensor] if block else []
        return saved

    def _viewed(self, tensor: Tensor) -> Tensor:
        """What a tensor is a view of, or itself."""
        producer, owner = self._graph.producers.get(tensor), self._storage.owner
        if producer is None or producer.phase != "forward" or not producer.op.view:
            return tensor
        source = producer.reads[producer.op.viewed]
        return self._viewed(source) if owner(source) is owner(tensor) else tensor

    def _fetch(self, block: str, scope: str) -> Iterator[Node]:
        """It runs in the turn of the block after, so its node is in that one's module."""
        if saved := self._saved.get(block):
            fetched: dict[Tensor, Tensor] = {}
            hosted = [self._on_host[tensor] for tensor in saved]
            yield _transfer(f"{block}.to_device", scope, "backward", hosted, fetched)
            self._back.update(zip(saved, fetched.values()))

    def _reading_back(self, node: Node) -> Iterator[Node]:
        for tensor in (*node.reads, *node.holds):
            yield from self._views_again(tensor, node)
        back = self._back
        if any(tensor in back for tensor in (*node.reads, *node.holds)):
            inputs = tuple(back.get(tensor, tensor) if tensor else None for tensor in node.inputs)
            node = replace(node, inputs=inputs, holds=tuple(back.get(t, t) for t in node.holds))
        yield node

    def _views_again(self, tensor: Tensor, reader: Node) -> Iterator[Node]:
        if tensor not in self._back and self._viewed(tensor) in self._back:
            producer = self._graph.producers[tensor]
            yield from self._views_again(producer.reads[producer.op.viewed], reader)
            outputs = tuple(replace(t, name=f"{t.name}.back") for t in producer.writes)
            inputs = tuple(self._back.get(t, t) for t in producer.reads)
            self._back.update(zip(producer.writes, outputs))
            again = replace(producer, name=f"{producer.name}.back", inputs=inputs, outputs=outputs)
            yield replace(again, phase="backward", scope=reader.scope, holds=())


def _transfer(
    name: str, scope: str, phase: str, tensors: list[Tensor], copies: dict[Tensor, Tensor]
) -> Node:
    space = Space.HOST if phase == "forward" else Space.DEVICE
    for tensor in tensors:
        copies[tensor] = replace(tensor, name=f"{tensor.name}.{space.value}", space=space)
    op, outputs = Transfer(types=types_of(*tensors)), tuple(map(copies.__getitem__, tensors))
    return Node(name=name, op=op, inputs=tuple(tensors), outputs=outputs, scope=scope, phase=phase)
