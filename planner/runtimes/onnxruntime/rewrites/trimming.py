"""Nodes that need not run: those that do nothing, repeat another, or depend on weights alone."""

import math
from typing import Any

from liverange.ir.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from liverange.ir.passes import graph_pass, on, operand_orders
from liverange.ir.rewriter import MutableNode
from liverange.ir.tensors import Tensor
from liverange.runtimes.onnxruntime.graph import CONSTANTS_LIFTED, OrtGraph
from liverange.runtimes.onnxruntime.known_shapes import as_written, is_fixed

_TO_THE_END = 2**63 - 1
_MOST_SHARED_VALUES = 8
_SHARED_DTYPES = (FLOAT16, FLOAT32, FLOAT64, INT32, INT64)
_MOST_FOLDED_BYTES = 2**30


@graph_pass(ensures=[CONSTANTS_LIFTED])
def lift_constants(graph: OrtGraph) -> None:
    """A Constant node is a weight from the start."""
    for node in [node for node in graph.nodes if node.kind == "Constant"]:
        graph.remove(node)
        graph.folded.append(node.original)
        graph.constants[node.y], graph.known[node.y] = None, as_written(node.y)


def _drop(graph: OrtGraph, node: MutableNode, source: Tensor) -> None:
    """With several inputs, the runtime can tell which to pass on only if a node makes it."""
    if len(node.inputs) == 1 or source in graph.producers:
        graph.bypass(node, source)


@on("Identity")
def drop_identity(graph: OrtGraph, node: MutableNode) -> None:
    producer = graph.producers.get(node.x)
    if node.y not in graph.outputs:
        graph.bypass(node, node.x)
    elif producer and graph.uses(node.x) == graph.uses(node.y) == 1:
        graph.remove(node)
        graph.set_output(producer, producer.outputs.index(node.x), node.y)


@on("Slice")
def drop_whole_slice(graph: OrtGraph, node: MutableNode) -> None:
    starts, ends = graph.ints(node, "starts", 1), graph.ints(node, "ends", 2)
    strides = graph.values(node.input(4)) if node.input(4) else (1,)
    if (set(starts or ()), set(ends or ()), set(strides or ())) == ({0}, {_TO_THE_END}, {1}):
        _drop(graph, node, node.x)


@on("Dropout")
def drop_dropout(graph: OrtGraph, node: MutableNode) -> None:
    if node.input(2) is None or graph.scalar(node.input(2)) == 0:
        _drop(graph, node, node.x)


@on("Expand")
def drop_idle_expand(graph: OrtGraph, node: MutableNode) -> None:
    shape, wanted = graph.shape(node.x), graph.values(node.input(1))
    fits = shape is not None and wanted and len(wanted) <= len(shape)
    if fits and all(
        new <= 1 or new == old for old, new in zip((shape or ())[::-1], (wanted or ())[::-1])
    ):
        _drop(graph, node, node.x)


@on("Cast")
def drop_idle_cast(graph: OrtGraph, node: MutableNode) -> None:
    consumers = graph.consumers[node.y]
    if node.x.dtype == node.y.dtype or (consumers and all(r.kind == "Shape" for r in consumers)):
        graph.bypass(node, node.x)


@on("Add", "Sub", "Mul", "Div")
def drop_idle_arithmetic(graph: OrtGraph, node: MutableNode) -> None:
    """Adding 0, or multiplying by 1."""
    for x, constant in operand_orders(node):
        rank, is_neutral = graph.rank(x), graph.scalar(constant) == int(node.kind in ("Mul", "Div"))
        if (
            is_neutral
            and x not in graph.constants
            and rank is not None
            and constant.type.rank <= rank
        ):
            _drop(graph, node, x)
            return


@on("Div")
def divide_directly(graph: OrtGraph, node: MutableNode) -> None:
    """`1 / a * b` is `b / a`."""
    if graph.scalar(node.x) == 1 and (product := graph.only_consumer(node.y, "Mul")):
        graph.set_input(node, 0, product.other_input(node.y))
        graph.absorb(node, product)


@on("Relu")
def drop_relu_before_clip(graph: OrtGraph, node: MutableNode) -> None:
    clip = graph.only_consumer(node.y, "Clip")
    if clip and (clip.input(1) is None or clip.input(1) in graph.constants):
        graph.bypass(node, node.x)


@on("Not")
def swap_sides_of_where(graph: OrtGraph, node: MutableNode) -> None:
    consumers = list(graph.consumers[node.y])
    is_condition = (r.kind == "Where" and node.y not in r.inputs[1:] for r in consumers)
    if consumers and node.y not in graph.outputs and all(is_condition):
        for where in consumers:
            graph.set_inputs(where, [node.x, where.inputs[2], where.inputs[1]])
        graph.remove(node)


@graph_pass(requires=[CONSTANTS_LIFTED])
def share_constants(graph: OrtGraph) -> None:
    """Small equal constants become one, so that the nodes that read them can be found equal."""
    first: dict[Any, Tensor] = {}
    for tensor in graph.constants:
        values = graph.values(tensor)
        is_small = values and len(values) <= _MOST_SHARED_VALUES and tensor.dtype in _SHARED_DTYPES
        if is_small and tensor not in graph.outputs:
            shared = first.setdefault(tensor.type, tensor)
            if shared is not tensor:
                graph.replace_uses(tensor, shared)


@graph_pass()
def merge_equal_nodes(graph: OrtGraph) -> None:
    first: dict[Any, MutableNode] = {}
    for node in graph.order():
        if node.op.random or node.bodies or node.op.name == "DequantizeLinear":
            continue
        if node.kind != "ConstantOfShape" and any(map(_is_opaque, node.op.attrs.values())):
            continue
        key = (node.op, *node.inputs, *[tensor is None for tensor in node.outputs])
        earlier = first.setdefault(key, node)
        if earlier is not node and graph.outputs.isdisjoint(node.writes):
            for old, new in zip(node.writes, earlier.writes):
                graph.replace_uses(old, new)
            graph.remove(node)
            earlier.position = min(earlier.position, node.position)


def _is_opaque(attribute: object) -> bool:
    """Two tensors in attributes may differ although their types are equal."""
    return not isinstance(attribute, int | float | str | tuple)


@graph_pass(requires=[CONSTANTS_LIFTED])
def fold_constants(graph: OrtGraph) -> None:
    for node in graph.order():
        if node not in graph.nodes:
            continue
        graph.infer(node)
        for folded in [node] if _is_foldable(graph, node) else _quantised_unit(graph, node):
            graph.remove(folded)
            graph.folded.append(folded.original)
            sources = [tensor for tensor in folded.reads if tensor in graph.constants]
            for tensor in folded.writes:
                graph.make_constant(tensor, sources, [tensor])
            graph.prune(*folded.reads)


def _quantised_unit(graph: OrtGraph, node: MutableNode) -> list[MutableNode]:
    """A weight stays quantised, unless all that is done to it ends in its being quantised again."""
    if node.kind != "DequantizeLinear" or graph.uses(node.y) != 1 or node.y in graph.outputs:
        return []
    (middle,) = graph.consumers[node.y]
    is_unary = len(middle.inputs) == len(middle.writes) == 1 and not middle.op.random
    last = graph.only_consumer(middle.y, "QuantizeLinear") if is_unary else None
    is_constant = last and all(tensor in graph.constants for tensor in node.reads + last.reads[1:])
    return [node, middle, last] if last and is_constant else []


def _is_foldable(graph: OrtGraph, node: MutableNode) -> bool:
    if node.kind == "Shape" and is_fixed(graph.shape(node.x)):
        # A file that declares a shape wrongly gets the nodes that it really needs.
        return graph.shape(node.x) == node.x.type.known_shape
    if any(tensor not in graph.constants for tensor in node.reads):
        return False
    if node.op.random or node.bodies or node.op.name == "DequantizeLinear":
        return False
    sizes = [tensor.type.nbytes if tensor.type.members is None else None for tensor in node.writes]
    return sum(size if isinstance(size, int) else math.inf for size in sizes) <= _MOST_FOLDED_BYTES
