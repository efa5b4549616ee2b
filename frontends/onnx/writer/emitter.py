"""Adds nodes to one graph of a model, under names that nothing else in the model has."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

Number = ir.Value | int
"""An int64 scalar: known now, or when the model runs."""
Operand = Number | list[int] | None


class Names:
    def __init__(self, graph: ir.Graph) -> None:
        graphs = [graph, *graph.subgraphs()]
        values = [value for each in graphs for value in (*each.inputs, *each.initializers.values())]
        nodes = [node for each in graphs for node in each]
        values += [value for node in nodes for value in (*node.inputs, *node.outputs) if value]
        self._taken = {each.name for each in values} | {node.name for node in nodes}
        self._counts: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


class Emitter:
    def __init__(self, graph: ir.Graph, names: Names, prefix: str) -> None:
        self.graph, self.names, self.prefix = graph, names, prefix
        self._made: dict[object, ir.Value] = {}

    def value(self, label: str, kind: ir.TypeProtocol | None = None) -> ir.Value:
        return ir.Value(name=self.names.fresh(f"{self.prefix}/{label}"), type=kind)

    def op(self, op_type: str, *operands: Operand, **attributes: Any) -> ir.Value:
        """A node with one output. Asked again with the same operands, it is not added again."""
        inputs = tuple(self._operand(operand) for operand in operands)
        key = (op_type, inputs, *attributes.items())
        if key not in self._made:
            output = self._made[key] = self.value(f"{op_type}_output")
            self.node(op_type, inputs, [output], **attributes)
        return self._made[key]

    def node(
        self,
        op_type: str,
        operands: Iterable[Operand],
        outputs: Sequence[ir.Value],
        **attributes: Any,
    ) -> None:
        inputs = [self._operand(operand) for operand in operands]
        name = self.names.fresh(f"{self.prefix}/{op_type}")
        self.graph.append(ir.node(op_type, inputs, attributes, outputs=outputs, name=name))

    def copy(self, node: ir.Node, inputs: Sequence[ir.Value | None], suffix: str) -> ir.Node:
        """A node like this one, on other inputs. An output that it omits stays omitted."""
        names = (out.name and self.names.fresh(f"{out.name}{suffix}") for out in node.outputs)
        copied = ir.Node(
            node.domain,
            node.op_type,
            inputs,
            list(node.attributes.values()),
            outputs=[ir.Value(name=name) for name in names],
            name=self.names.fresh(f"{node.name or node.op_type}{suffix}"),
            doc_string=node.doc_string,
            metadata_props=dict(node.metadata_props),
        )
        self.graph.append(copied)
        return copied

    def weight(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        value = ir.Value(name=self.names.fresh(name), const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _operand(self, operand: Operand) -> ir.Value | None:
        if operand is None or isinstance(operand, ir.Value):
            return operand
        return self.constant(operand)

    def constant(self, numbers: int | list[int]) -> ir.Value:
        key = tuple(numbers) if isinstance(numbers, list) else numbers
        if key not in self._made:
            tensor = ir.tensor(np.array(numbers, dtype=np.int64))
            self._made[key] = self.weight(f"{self.prefix}/constant", tensor)
        return self._made[key]

    def length(self, tensor: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", tensor), axis)

    def vector(self, *numbers: Number) -> ir.Value | list[int]:
        known = [number for number in numbers if isinstance(number, int)]
        if len(known) == len(numbers):
            return known
        parts = [[n] if isinstance(n, int) else self.op("Unsqueeze", n, [0]) for n in numbers]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def add(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        return b if a == 0 else a if b == 0 else self.op("Add", a, b)

    def subtract(self, a: Number, b: Number) -> Number:
        return self.add(a, -b) if isinstance(b, int) else self.op("Sub", a, b)

    def multiply(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        return b if a == 1 else a if b == 1 else self.op("Mul", a, b)

    def divide(self, a: Number, b: Number) -> Number:
        """Towards zero."""
        return a if b == 1 else self.op("Div", a, b)

    def least(self, *numbers: Number) -> Number:
        distinct = list(dict.fromkeys(numbers))
        return distinct[0] if len(distinct) == 1 else self.op("Min", *distinct)
