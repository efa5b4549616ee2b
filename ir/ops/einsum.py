"""Contractions. MatMul and Gemm are einsums whose equation follows from their inputs."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from string import ascii_letters
from typing import cast

from liverange.ir import scalars
from liverange.ir.graph import Node
from liverange.ir.ops.base import KERNELS, Backward, Conflict, Context, Op, register
from liverange.ir.ops.elementwise import Scale, stored_as
from liverange.ir.ops.layout import Expand, Unsqueeze
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Dim, Shape, product
from liverange.ir.tensors import Tensor, TensorType

_MOST_PRODUCTS = 512


@lru_cache(maxsize=1024)
def expand_equation(equation: str, *ranks: int) -> tuple[list[str], str]:
    """One letter an axis for each operand and for the output, with no ellipsis left."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise Conflict(f"{equation!r} has {len(terms)} operands, but {len(ranks)} are given")
    if any(not set(t.replace("...", "", 1)) <= set(ascii_letters) for t in (*terms, right)):
        raise Conflict(f"{equation!r} may hold only letters, and one '...' in each term")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    for term, count in zip(terms, hidden):
        if count < 0 or (count and "..." not in term):
            raise Conflict(f"the term {term!r} does not match its operand's rank")
    spare = "".join(c for c in reversed(ascii_letters) if c not in equation)[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    operands = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden)]
    output = right.replace("...", spare)
    if len(set(output)) < len(output) or not set(output) <= set("".join(operands)):
        raise Conflict(f"each output letter of {equation!r} must stand once, and in an operand")
    return operands, output


def _contracted(
    inputs: Sequence[TensorType], operands: list[str], output: str, sizes: dict[str, Dim]
) -> list[Scalar] | None:
    """The elements of a small result. Exporters pick and mix a shape's entries this way."""
    letters = [*output, *(letter for letter in sizes if letter not in output)]
    extents = cast(list[int], [sizes[letter] for letter in letters])
    if not 0 < math.prod(extents) <= _MOST_PRODUCTS:
        return None
    arrays, sums = [x.array() for x in inputs], dict[tuple[int, ...], Scalar]()
    for place in itertools.product(*map(range, extents)):
        at = dict(zip(letters, place))
        factors = [
            array[tuple(at[letter] % size for letter, size in zip(term, array.shape))]
            for term, array in zip(operands, arrays)
        ]
        key = place[: len(output)]
        sums[key] = scalars.add(sums.get(key, 0), reduce(scalars.multiply, factors))
    return [stored_as(value, inputs[0].dtype) for value in sums.values()]


@register()
class Einsum(Op):
    """A sum of products over any number of operands, as `equation` says."""

    def terms(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        return expand_equation(self.attrs["equation"], *ranks)

    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        if any(x.known_shape is None for x in inputs):
            return TensorType(inputs[0].dtype, None)
        operands, output = self.terms([x.rank for x in inputs])
        sizes: dict[str, Dim] = {}
        for term, x in zip(operands, inputs):
            for letter, size in zip(term, x.shape):
                if letter not in sizes:
                    sizes[letter] = size
                elif letter in output or self.sums_broadcast:
                    (sizes[letter],) = ctx.broadcast((sizes[letter],), (size,))
                else:
                    ctx.same(sizes[letter], size, "the inner dimensions differ")
        result = inputs[0].like(sizes[letter] for letter in output)
        if result.small_shape is None or any(x.value is None for x in inputs):
            return result
        return result.with_values(_contracted(inputs, operands, output, sizes))

    @property
    def sums_broadcast(self) -> bool:
        """Whether an axis that is summed over may be 1 in some operands."""
        return True

    def flops(self, node: Node) -> Dim:
        operands, _ = self.terms([x.type.rank for x in node.reads])
        sizes = {
            letter: size
            for term, x in zip(operands, node.reads)
            for letter, size in zip(term, x.shape)
            if size != 1
        }
        return product(sizes.values()) * len(operands)

    def gradient(self, back: Backward, index: int) -> Tensor:
        operands, output = self.terms([x.type.rank for x in back.inputs])
        own, others = operands[index], operands[:index] + operands[index + 1 :]
        if len(set(own)) < len(own):
            raise NotImplementedError("an einsum over a diagonal has no gradient rule")
        reached = "".join(letter for letter in own if letter in "".join([output, *others]))
        rest = [x for i, x in enumerate(back.inputs[: len(operands)]) if i != index]
        equation = f"{','.join([output, *others])}->{reached}"
        grad = back.emit(Einsum(equation=equation), back.grad, *rest)
        if summed := tuple(axis for axis, letter in enumerate(own) if letter not in reached):
            grad = back.emit(Unsqueeze(axes=summed), grad)
        shape: Shape = back.inputs[index].shape
        lacks = any(have == 1 and want != 1 for have, want in zip(grad.shape, shape))
        return back.emit(Expand(shape=shape), grad) if lacks else grad


@register()
class MatMul(Einsum):
    @property
    def sums_broadcast(self) -> bool:
        return False

    def terms(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        left, right = ranks
        rows, columns = "m" * (left > 1), "n" * (right > 1)
        return expand_equation(f"...{rows}k,...k{columns}->...{rows}{columns}", *ranks)


class BiasedProduct(MatMul):
    """A product of two operands, and an optional third input added to it."""

    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        result = super().infer(ctx, *inputs[:2])
        if len(inputs) > 2 and None not in (result.known_shape, inputs[2].known_shape):
            ctx.broadcast(result.shape, inputs[2].shape)
        return result if len(inputs) == 2 and self.attrs.get("alpha", 1) == 1 else result.like()


@register()
class Gemm(BiasedProduct):
    def terms(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        rows = "m" * (ranks[0] > 1)
        left = f"k{rows}" if self.attrs.get("transA") else f"{rows}k"
        right = "nk" if self.attrs.get("transB") else "kn"
        return expand_equation(f"...{left},{right}->...{rows}n", *ranks[:2])

    def gradient(self, back: Backward, index: int) -> Tensor:
        grad = back.grad if index == 2 else super().gradient(back, index)
        factor = self.attrs.get("beta" if index == 2 else "alpha", 1.0)
        return grad if factor == 1 else back.emit(Scale(factor=factor), grad)


@register(domain=KERNELS)
class Linear(BiasedProduct):
    """`x @ weight.T + bias` over the last axis, in one kernel."""

    def terms(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        return expand_equation("...k,nk->...n", *ranks[:2])

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.grad if index == 2 else super().gradient(back, index)
