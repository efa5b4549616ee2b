"""A model's local functions, and the checks that make inlining them safe."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from liverange.frontends.onnx.limits import MAX_CALL_DEPTH
from liverange.frontends.onnx.order import subgraphs
from liverange.ir.builder import MAX_NODES
from liverange.ir.ops.base import find_op
from liverange.support.errors import GraphError, LimitError

if TYPE_CHECKING:
    import onnx

Key = tuple[str, str, str]


class Functions:
    def __init__(self, model: onnx.ModelProto) -> None:
        # As in ONNX Runtime, an operator that is known takes the place of its function.
        self.by_key = {
            (function.domain, function.name, function.overload): function
            for function in model.functions
            if find_op(function.name, function.domain) is None
        }
        self._costs: dict[Key, tuple[int, int]] = {}
        nodes = self._cost(model.graph.node, ())[0] if self.by_key else len(model.graph.node)
        if nodes > MAX_NODES:
            inlined = " once its functions are inlined" if self.by_key else ""
            raise LimitError(
                f"the model has more than {MAX_NODES:,} nodes{inlined}, which is the limit. "
                "Plan it in parts."
            )

    def called_by(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        return self.by_key.get((node.domain, node.op_type, node.overload))

    def _cost(self, nodes: Iterable[onnx.NodeProto], callers: tuple[Key, ...]) -> tuple[int, int]:
        """How many nodes these become, calls included, and how deep their calls and bodies go."""
        total = depth = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            inner = [self._cost(graph.node, callers) for _, graph in subgraphs(node.attribute)]
            if key in self.by_key:
                inner.append(self._call_cost(key, callers))
            total += 1 + sum(count for count, _ in inner)
            depth = max([depth, *(levels + 1 for _, levels in inner)])
        return total, depth

    def _call_cost(self, key: Key, callers: tuple[Key, ...]) -> tuple[int, int]:
        if key in callers:
            raise GraphError(
                f"function {key[1]!r} calls itself, which ONNX forbids. Use a Loop in its place."
            )
        if key not in self._costs and len(callers) < MAX_CALL_DEPTH:
            self._costs[key] = self._cost(self.by_key[key].node, (*callers, key))
        if key not in self._costs or self._costs[key][1] >= MAX_CALL_DEPTH:
            raise LimitError(
                f"the model's functions call each other more than {MAX_CALL_DEPTH} deep, which "
                "is the limit. Export it without functions."
            )
        return self._costs[key]
