"""A base for rules that infer dtypes apart from shapes, so an unknown rank keeps its dtype."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from liverange.ir.dtypes import DType
from liverange.ir.graph import Node
from liverange.ir.ops.base import Conflict, Context, Op
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Dim, Shape
from liverange.ir.tensors import Array, TensorType, Undetermined

Inputs = Sequence[TensorType | None]
Operands = tuple[int, ...] | None


class Typed(Op):
    """By default, one output with the dtype and shape of the first input."""

    dtypes: ClassVar[tuple[DType | int, ...]] = (0,)
    """Each output's dtype, or the input that has it. The last stands for all further outputs."""
    operands: ClassVar[Operands] = None
    """The inputs that the shape rule takes, if not all: scales and zero points stand between."""
    required_outputs: ClassVar[int] = 1

    def infer(self, ctx: Context, /, *inputs: Any, **_: Any) -> list[TensorType]:
        count = ctx.output_count or self.required_outputs
        dtypes = list(self.output_dtypes(inputs))
        dtypes += dtypes[-1:] * (count - len(dtypes))
        operands = self.pick(inputs)
        try:
            shapes = self.shapes(ctx, *operands)
        except Undetermined:
            shapes = []
        types = [
            TensorType(dtype, tuple(shapes[index]) if index < len(shapes) else None)
            for index, dtype in enumerate(dtypes[:count])
        ]
        if types[0].small_shape is not None and operands and operands[0].value is not None:
            types[0] = types[0].with_values(self.values(*operands))
        return types

    def output_dtypes(self, inputs: Inputs) -> Sequence[DType]:
        return [present(inputs[d]).dtype if isinstance(d, int) else d for d in self.dtypes]

    def shape(self, ctx: Context, /, *inputs: Any, **_: Any) -> Sequence[Dim]:
        """The shape of the first output."""
        return present(inputs[0]).shape

    def shapes(self, ctx: Context, /, *inputs: Any, **_: Any) -> Sequence[Sequence[Dim]]:
        """The shapes of all outputs, for an operator that has several."""
        return [self.shape(ctx, *inputs)]

    def values(self, /, *inputs: Any, **_: Any) -> "Iterable[Scalar] | Array | None":
        """The elements of a small first output. Asked only if the first operand has some."""
        return None

    def operand_shapes(self, node: Node) -> list[Shape]:
        return [tensor.shape for tensor in self.pick(node.inputs) if tensor is not None]

    def pick(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs if self.operands is None else [nth(inputs, i) for i in self.operands]


def nth(inputs: Inputs, index: int) -> TensorType | None:
    """An optional input."""
    return inputs[index] if index < len(inputs) else None


def present(given: TensorType | None) -> TensorType:
    if given is None:
        raise Conflict("an input that it needs is omitted")
    return given


def ranked(x: TensorType, *ranks: int) -> Shape:
    """The shape of an input that must have one of these ranks."""
    if x.rank not in ranks:
        raise Conflict(f"{x} has rank {x.rank} instead of {' or '.join(map(str, ranks))}")
    return x.shape


def size_in(ctx: Context, given: TensorType, bound: Dim | None = None) -> Dim:
    """The size that a tensor of one element holds, or a new symbol if data decides it."""
    size = given.sizes()[0] if given.value else None
    return ctx.unknown(bound) if size is None else size


def sizes_in(given: TensorType, count: int) -> tuple[Dim | None, ...]:
    """The sizes in a tensor that must hold so many, with None for each that is not known."""
    if given.small_shape is None:
        return (None,) * count
    sizes = given.sizes()
    if len(sizes) != count:
        raise Conflict(f"{given} has {len(sizes)} elements instead of {count}")
    return sizes


def divided(ctx: Context, size: Dim, parts: Dim, what: str) -> Dim:
    """`size / parts`, which must be whole."""
    ctx.require_zero([size % parts], f"{what} must be a multiple of {parts}")
    return size // parts
