"""Decides which constants move into a loop's body.

ONNX Runtime fuses a convolution and gives it the blocked layout only if its weights belong to the
same graph. But it holds a body's weights several times while it loads, so a matrix product's, which
it packs wherever they are, stay outside.
"""

from __future__ import annotations

import onnx_ir as ir

from liverange.frontends.onnx.writer.emitter import Emitter
from liverange.ir.graph import Node
from liverange.ir.ops.windows import Spatial

_SMALL_BYTES = 2**15
_MOST_NODES = 8
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def find_constants(graph: ir.Graph) -> frozenset[ir.Value]:
    """What weights alone decide. One that is also an input is none, since a caller may feed it."""
    constants = set(graph.initializers.values()).difference(graph.inputs)
    for node in graph:
        has_body = any(each.type == ir.AttributeType.GRAPH for each in node.attributes.values())
        is_fixed = not has_body and not node.op_type.startswith(_RANDOM)
        if is_fixed and constants.issuperset(filter(None, node.inputs)):
            constants.update(node.outputs)
    return frozenset(constants)


class BodyWeights:
    def __init__(self, body: Emitter, constants: frozenset[ir.Value]) -> None:
        self._body, self._constants = body, constants
        self._copies: dict[ir.Value, ir.Value] = {}

    def local(self, value: ir.Value | None, consumer: Node) -> ir.Value | None:
        """The value itself, or a copy of it within the body."""
        if value is None or value not in self._constants:
            return value
        size, producer = _stored_bytes(value, _MOST_NODES), value.producer()
        # A DequantizeLinear is never folded: it is fused with a consumer in its own graph.
        is_quantised = producer is not None and producer.op_type == "DequantizeLinear"
        is_needed = isinstance(consumer.op, Spatial) or is_quantised
        return (
            self._copy(value) if size is not None and (is_needed or size <= _SMALL_BYTES) else value
        )

    def _copy(self, value: ir.Value) -> ir.Value:
        if value not in self._copies:
            tensor, producer = ir.convenience.get_const_tensor(value), value.producer()
            if tensor is not None:
                self._copies[value] = self._body.weight(f"{value.name}_inner", tensor)
            elif producer is not None:
                inputs = [each and self._copy(each) for each in producer.inputs]
                copied = self._body.copy(producer, inputs, "_inner")
                self._copies.update(zip(producer.outputs, copied.outputs))
        return self._copies[value]


def _stored_bytes(value: ir.Value, depth: int) -> int | None:
    """Of the weights that a constant is made from. None if it takes many nodes to make."""
    tensor, producer = ir.convenience.get_const_tensor(value), value.producer()
    if tensor is not None:
        return None if tensor.dtype == ir.DataType.STRING else tensor.nbytes
    if producer is None or not depth:
        return None
    sizes = [_stored_bytes(each, depth - 1) for each in producer.inputs if each]
    return None if None in sizes else sum(filter(None, sizes))
