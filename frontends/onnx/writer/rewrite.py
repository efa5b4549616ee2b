"""Applies a solution to a model: its recomputations, its regions, and then its order."""

from __future__ import annotations

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from liverange.frontends.onnx.save import node_order, put_in_order
from liverange.frontends.onnx.writer.emitter import Emitter, Names
from liverange.frontends.onnx.writer.loops import LoopWriter, Source
from liverange.frontends.onnx.writer.prepare import serialised
from liverange.frontends.onnx.writer.sizes import Sizes
from liverange.frontends.onnx.writer.weights import find_constants
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.axes import reads_only_shape
from liverange.ir.regions import Recomputation, Region, Solution, common_module
from liverange.ir.symbolic.dims import Dim, product
from liverange.support.errors import GraphError

_NO_SEQUENCES = ("bfloat16", "float8", "float6", "float4", "int4", "uint4", "int2", "uint2")


def can_cut(node: Node) -> bool:
    """ONNX has no sequences of the narrowest types, so no piece can be of one."""
    return not any(tensor.dtype.name.startswith(_NO_SEQUENCES) for tensor in node.writes)


def rewritten(model: onnx.ModelProto, graph: Graph, solution: Solution) -> onnx.ModelProto:
    """`model` is a prepared one that loads as `graph`. It is of no use afterwards.

    Raises a `GraphError` if the solution cannot be written.
    """
    edited = ir.from_proto(model)
    rewriter = _Rewriter(edited.graph, graph, solution)
    rewriter.state_shapes()
    for recomputation in solution.recomputations:
        rewriter.recompute(recomputation)
    for region in solution.regions:
        rewriter.cut(region)
    try:
        edited.graph.sort()
    except ValueError:
        raise GraphError("a region would wait for one of its own results.") from None
    RemoveUnusedNodesPass()(edited)
    result = serialised(edited, model)
    put_in_order(result.graph, node_order(result.graph, _steps(graph, solution)))
    return result


def _steps(graph: Graph, solution: Solution) -> dict[str, int]:
    nodes = {node.name: node for node in graph.nodes}
    order = solution.order or list(nodes)
    return {tensor.name: step for step, name in enumerate(order) for tensor in nodes[name].writes}


class _Rewriter:
    def __init__(self, edited: ir.Graph, graph: Graph, solution: Solution) -> None:
        self._edited, self._graph = edited, graph
        self._names = Names(edited)
        self._emitter = Emitter(edited, self._names, "/shapes")
        self._values = ir.convenience.create_value_mapping(edited, include_subgraphs=False)
        self._cut = {name for region in solution.regions for name in region.results}
        producers = {
            n.name: self._values[n.writes[0].name].producer() for n in graph.nodes if n.writes
        }
        self._source = Source(
            nodes={node.name: node for node in graph.nodes},
            written={name: node for name, node in producers.items() if node},
            tensors={tensor.name: tensor for tensor in graph.tensors()},
            sizes=Sizes(graph, self._emitter, self._values, self._cut),
            constants=find_constants(edited),
            labels=_labels(graph, self._values),
        )

    def state_shapes(self) -> None:
        """Give the shapes of tensors that will exist only in pieces, or only after a region."""
        emit, sizes = self._emitter, self._source.sizes
        for node in filter(reads_only_shape, self._graph.nodes):
            if (tensor := node.reads[0]).name not in self._cut:
                continue
            if node.op.name == "Size":
                stated = emit.op("Identity", sizes(product(tensor.shape)))
            else:
                asked = tensor.shape[node.op.attrs.get("start", 0) : node.op.attrs.get("end")]
                stated = emit.op("Identity", emit.vector(*map(sizes, asked)))
            self._replace(node.writes[0].name, stated)

    def recompute(self, recomputation: Recomputation) -> None:
        """The copies wait for the size of a later tensor, or the runtime would merge them away."""
        emit, written = Emitter(self._edited, self._names, "/recomputed"), self._source.written
        zero = emit.least(emit.op("Size", self._values[recomputation.after]), 0)
        copies: dict[ir.Value | None, ir.Value] = {}
        for node in map(written.__getitem__, recomputation.nodes):
            inputs = [copies.get(value, value) for value in node.inputs]
            if copies.keys().isdisjoint(node.inputs):
                shape = emit.add(emit.op("Shape", inputs[0]), zero)
                inputs[0] = emit.op("Reshape", inputs[0], shape)
            copies.update(zip(node.outputs, emit.copy(node, inputs, "_again").outputs))
        first = self._values[recomputation.tensor]
        for node in map(written.__getitem__, recomputation.consumers):
            for index, value in enumerate(node.inputs):
                if value is first:
                    node.replace_input_with(index, copies[first])

    def cut(self, region: Region) -> None:
        written = self._source.written
        given = {(n, i): value for n in region.nodes for i, value in enumerate(written[n].inputs)}
        module = common_module((written[name].name or "" for name in region.nodes), "/")
        emit = Emitter(self._edited, self._names, module)
        for name, joined in LoopWriter(self._source, region, emit, given).write().items():
            self._replace(name, joined)

    def _replace(self, name: str, new: ir.Value) -> None:
        """The new value takes the old one's name and place. The old one's node is left unused."""
        old = self._values[name]
        if new.uses() or new.name in self._values:  # It stands for another value already.
            alias = self._emitter.value("alias")
            self._emitter.node("Identity", [new], [alias])
            new = alias
        old.name, new.name = self._names.fresh(f"{name}_unused"), name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        if old.shape is not None:
            new.type, new.shape = old.type, old.shape
        self._values[name] = new


def _labels(graph: Graph, values: Mapping[str, ir.Value]) -> dict[Dim, str]:
    labels = {}
    for tensor in graph.inputs:
        for size, stated in zip(tensor.type.known_shape or (), values[tensor.name].shape or ()):
            if isinstance(stated, ir.SymbolicDim) and stated.value:
                labels[size] = str(stated.value)
    return labels
