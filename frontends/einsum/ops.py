"""Operators over named axes. They read operands in any layout, so lining axes up costs no copy."""

from functools import cache
from typing import TypeVar

from liverange.ir.graph import Node
from liverange.ir.ops.base import Context, Op, variant
from liverange.ir.symbolic.dims import Dim, product
from liverange.ir.tensors import TensorType

Subscripts = tuple[str | int, ...]
"""For each axis of a tensor: its name, or the one position that is read."""


def axis_names(*subscripts: Subscripts) -> tuple[str, ...]:
    """The distinct names, in order of first appearance."""
    return tuple(dict.fromkeys(s for term in subscripts for s in term if isinstance(s, str)))


class Indexed(Op):
    """`operands` has each input's subscripts, `results` each output's, and `types` their types."""

    def infer(self, ctx: Context, *inputs: TensorType) -> tuple[TensorType, ...]:
        for term, kind in zip(self.attrs["operands"], inputs):
            for position, size in zip(term, kind.shape):
                if isinstance(position, int):
                    ctx.require_at_least(size, position + 1, f"there is no position {position}")
        types: tuple[TensorType, ...] = self.attrs["types"]
        return types

    def sizes_of_axes(self, node: Node) -> dict[str, Dim]:
        terms = zip(self.attrs["operands"], node.reads)
        pairs = (pair for term, tensor in terms for pair in zip(term, tensor.shape))
        return {axis: size for axis, size in pairs if isinstance(axis, str)}

    def flops(self, node: Node) -> Dim:
        return product(self.sizes_of_axes(node).values())


class Contraction(Indexed):
    """The product of the operands, summed over the axes that the result lacks."""

    name = "Einsum"

    def flops(self, node: Node) -> Dim:
        return super().flops(node) * len(node.reads)


class Function(Indexed):
    """An elementwise function or a reduction. `numbers` has its other arguments, by position."""


class InPlaceFunction(Function):
    """An elementwise function that reads every operand in the order that it writes its result."""

    in_place = True


class Opaque(Indexed):
    """A fused kernel of which only the operands and results are known."""

    name = "Kernel"
    random = True

    def flops(self, node: Node) -> Dim:
        return 0


AnyFunction = TypeVar("AnyFunction", bound=Function)


@cache
def named(family: type[AnyFunction], name: str) -> type[AnyFunction]:
    """The operator of a family that reports show under this name."""
    return variant(name, (family,))
