"""Values that no rule of ours follows, worked out by ONNX's reference implementation.

A size may come from a shape through any operator: `TopK(Shape(x))` gives the longest side. Once the
dimensions are numbers, such a node has numbers for inputs, and can simply be run. That costs an
import of half a second, so it is done only for a model that has lost a size this way.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from liverange.frontends.onnx.fallback import UnknownOp, tensor_proto
from liverange.ir.builder import Types
from liverange.ir.graph import Graph, Node
from liverange.ir.ops.base import Op
from liverange.ir.symbolic.dims import symbols_of
from liverange.ir.symbolic.polynomial import range_of
from liverange.ir.tensors import MAX_VALUES, Tensor, TensorType

if TYPE_CHECKING:
    import onnx


def would_help(graph: Graph) -> bool:
    """Whether a node that could be evaluated comes before one with an unknown size."""
    is_vague = any(kind.nbytes is None for kind in graph.types) or graph.counts_worst_case
    return (is_vague or any(s.unknown for s in graph.symbols.values())) and _is_lost(graph, False)


def _is_lost(graph: Graph, is_body: bool) -> bool:
    lost: set[Tensor | None] = set()
    for node in graph.nodes:
        given, made = ([t.type for t in side] for side in (node.reads, node.writes))
        if not lost.isdisjoint(node.inputs) or can_run(node.op, given, made):
            if node.bodies or loses_a_size(node):
                return True
            lost.update(t for t in node.writes if _is_small(t.type) and not _is_numbers(t.type))
        if any(_is_lost(body, True) for body in node.bodies):
            return True
    return is_body and not lost.isdisjoint(graph.outputs)


def loses_a_size(node: Node) -> bool:
    if any(tensor.type.nbytes is None for tensor in node.writes):
        return all(tensor.type.nbytes is not None for tensor in node.reads)
    found = symbols_of(tensor.type.nbytes or 0 for tensor in node.writes).values()
    return any(symbol.unknown and symbol.unknown.node == node.name for symbol in found)


def can_run(op: Op, inputs: Sequence[TensorType], outputs: Sequence[TensorType]) -> bool:
    """Whether it reads numbers alone, and gives small tensors whose values are not known."""
    if not inputs or op.random or isinstance(op, UnknownOp) or not all(map(_is_numbers, inputs)):
        return False
    return all(map(_is_small, outputs)) and not all(map(_is_numbers, outputs))


def _is_numbers(kind: TensorType) -> bool:
    if kind.value is None:
        return kind.small_shape is not None and 0 in kind.small_shape
    return all(isinstance(element, int | float) for element in kind.value)


def _is_small(kind: TensorType) -> bool:
    shape = kind.known_shape
    return shape is not None and math.prod(range_of(size)[1] for size in shape) <= MAX_VALUES


def evaluated(
    proto: onnx.NodeProto,
    attributes: Sequence[onnx.AttributeProto],
    opsets: Mapping[str, int],
    inputs: Sequence[TensorType | None],
    outputs: Types,
) -> Types:
    """The outputs with their values, or as they are if the node cannot be run."""
    import onnx
    from onnx.reference import ReferenceEvaluator

    names = [f"in{i}" if kind else "" for i, kind in enumerate(inputs)]
    results = [f"out{i}" for i in range(len(proto.output))]
    node = onnx.helper.make_node(proto.op_type, names, results, domain=proto.domain)
    node.attribute.extend(attributes)
    try:
        given = {name: tensor_proto(kind) for name, kind in zip(names, inputs) if kind}
        feeds = {name: onnx.numpy_helper.to_array(data) for name, data in given.items() if data}
        with warnings.catch_warnings(action="ignore"):
            arrays: Any = ReferenceEvaluator(node, opsets=dict(opsets)).run(None, feeds)
        return tuple(
            kind.like(a.shape).with_values(a) for kind, a in zip(outputs, arrays, strict=True)
        )
    except Exception:  # It lacks some operators, and its errors share no class.
        return outputs
