"""Works out at run time the sizes of tensors that no longer exist whole."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import onnx_ir as ir

from liverange.frontends.onnx.writer.emitter import Emitter, Number
from liverange.ir.graph import Graph, Node
from liverange.ir.symbolic import dims
from liverange.ir.symbolic.dims import Dim
from liverange.ir.symbolic.polynomial import Atom, from_atom
from liverange.ir.tensors import Tensor
from liverange.support.errors import GraphError


class Sizes:
    """A size comes from its formula over the inputs' shapes, which keeps no other tensor alive.

    One that data decides, or that floating point may round, comes from the first tensor with it.
    """

    def __init__(
        self, graph: Graph, emitter: Emitter, values: Mapping[str, ir.Value], cut: Collection[str]
    ) -> None:
        self._emitter, self._values = emitter, values
        self._inputs = set(graph.inputs)
        self._trusts_formulas = not any(map(_may_round, graph.nodes))
        first: dict[Dim, tuple[Tensor, int]] = {}
        for tensor in graph.tensors():
            for axis, size in enumerate(tensor.type.known_shape or ()):
                first.setdefault(size, (tensor, axis))
        # A later tensor might wait for the region that asks for the size.
        self._first = {size: at for size, at in first.items() if at[0].name not in cut}

    def __call__(self, size: Dim) -> Number:
        if isinstance(size, int):
            return size
        if (length := self._read_off(size)) is not None:
            return length
        emit = self._emitter
        total: Number = 0
        for factors, coefficient in size.terms:
            term: Number = coefficient
            for factor in factors:
                term = emit.multiply(term, self._factor(factor))
            total = emit.add(total, term)
        return total

    def _read_off(self, size: Dim) -> Number | None:
        if isinstance(size, int) or size not in self._first:
            return None
        tensor, axis = self._first[size]
        has_formula = self._trusts_formulas and not any(each.unknown for each in size.symbols)
        if has_formula and tensor not in self._inputs:
            return None
        return self._emitter.length(self._values[tensor.name], axis)

    def _factor(self, factor: Atom) -> Number:
        emit = self._emitter
        if (length := self._read_off(from_atom(factor))) is not None:
            return length
        if factor.kind == "symbol":
            raise GraphError(f"no tensor outside the regions has the size {factor.name!r}.")
        operands = [self(argument) for argument in factor.args]
        if factor.kind in ("min", "max"):
            return emit.op(factor.kind.title(), *operands)
        if factor.kind == "%":
            return emit.op("Mod", *operands)
        if not all(dims.less_equal(0, argument) for argument in factor.args):
            operands[0] = emit.subtract(operands[0], emit.op("Mod", *operands))
        return emit.divide(*operands)


def _may_round(node: Node) -> bool:
    """Whether it scales a size by a factor that a float does not hold exactly."""
    if not node.op.rounds:
        return False
    factors = (value for tensor in node.reads[1:] for value in tensor.type.value or ())
    return any(isinstance(factor, float) and not (factor * 256).is_integer() for factor in factors)
