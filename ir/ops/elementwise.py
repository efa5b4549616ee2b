"""Operators on pairs of elements, with broadcasting: arithmetic, comparison, logic and Where."""

import functools
import math
import struct
from collections.abc import Callable
from typing import ClassVar

from liverange.ir import dtypes, scalars
from liverange.ir.dtypes import DType
from liverange.ir.ops.base import KERNELS, Backward, Context, Op, register
from liverange.ir.scalars import Scalar
from liverange.ir.symbolic.dims import Expr
from liverange.ir.tensors import Tensor, TensorType


def stored_as(value: Scalar, dtype: DType) -> Scalar:
    """A value after it has been converted to a dtype."""
    if value is None:
        return None
    if dtype.kind == "bool":
        return scalars.subtract(1, scalars.is_equal(value, 0))
    if dtype.is_integer:
        whole = scalars.truncate(value)
        if not isinstance(whole, int):
            return whole
        least = -(1 << (dtype.bits - 1)) if dtype.kind == "int" else 0
        return (whole - least) % (1 << dtype.bits) + least
    if not isinstance(value, int | float):
        return value
    try:
        if dtype == dtypes.BFLOAT16:  # The upper half of a float32, to the nearest even.
            (bits,) = struct.unpack("I", struct.pack("f", value))
            value = struct.unpack(
                "f", struct.pack("I", bits + 0x7FFF + (bits >> 16 & 1) & ~0xFFFF)
            )[0]
        layout = {"float64": "d", "float32": "f", "bfloat16": "f", "float16": "e"}.get(dtype.name)
        return struct.unpack(layout, struct.pack(layout, value))[0] if layout else None
    except (OverflowError, struct.error):
        return None


class Elementwise(Op):
    """Each output element depends on the inputs' elements at its place."""

    in_place = True

    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        dtype = self.result_dtype(*inputs)
        if any(x.known_shape is None for x in inputs):
            return TensorType(dtype, None)
        # Before opset 7, the second input broadcasts to the shape of the first.
        if self.attrs.get("broadcast"):
            return inputs[0].like(dtype=dtype)
        result = TensorType(dtype, ctx.broadcast(*(x.shape for x in inputs)))
        if result.small_shape is None or all(x.value is None for x in inputs):
            return result
        if any(x.small_shape is None for x in inputs):
            return result
        import numpy as np

        columns = [np.broadcast_to(x.array(), result.small_shape).ravel() for x in inputs]
        return result.with_values(
            [stored_as(self.fold(dtype, *row), dtype) for row in zip(*columns)]
        )

    def result_dtype(self, *inputs: TensorType) -> DType:
        """ONNX asks for equal dtypes. PyTorch mixes floats, and gives the wider."""
        return max((x.dtype for x in inputs), key=lambda d: (d.kind == "float", d.bits))

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        """Constant-fold one element, or return None if this operator does not propagate values."""
        return None


@register("Add", "Sum")
class Add(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return functools.reduce(scalars.add, elements)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.grad


@register()
class Sub(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return scalars.subtract(*elements)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Scale(factor=-1.0), back.grad) if index else back.grad


@register()
class Mul(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return 0 if dtype.is_integer and 0 in elements else scalars.multiply(*elements)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Mul(), back.grad, back.inputs[1 - index])


@register()
class Div(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return (scalars.divide_toward_zero if dtype.is_integer else scalars.divide)(*elements)

    def gradient(self, back: Backward, index: int) -> Tensor:
        top, bottom = back.inputs
        if index == 0:
            return back.emit(Div(), back.grad, bottom)
        slope = back.emit(Div(), back.emit(Div(), top, bottom), bottom)
        return back.emit(Mul(), back.emit(Scale(factor=-1.0), back.grad), slope)


@register()
class Mod(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        a, b = elements
        if self.attrs.get("fmod"):
            return scalars.subtract(a, scalars.multiply(b, scalars.divide_toward_zero(a, b)))
        if not isinstance(a, int | Expr) or not isinstance(b, int | Expr) or not b:
            return None
        # In this form the simplifier sees that a size plus its padding is a multiple.
        return a - b * (a // b)


@register()
class Pow(Elementwise):
    def result_dtype(self, *inputs: TensorType) -> DType:
        return inputs[0].dtype

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        base, exponent = elements
        if not isinstance(exponent, int | float):
            return None
        if exponent in range(1, 9):
            return functools.reduce(scalars.multiply, [base] * int(exponent))
        try:
            return math.pow(base, exponent) if isinstance(base, int | float) else None
        except (OverflowError, ValueError):
            return None


@register("Min", "Max")
class Extreme(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return functools.reduce(scalars.smaller if self.name == "Min" else scalars.larger, elements)


@register()
class Mean(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return scalars.divide(functools.reduce(scalars.add, elements), len(elements))


@register()
class BitShift(Elementwise):
    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        value, by = elements
        if not isinstance(value, int | Expr) or not isinstance(by, int) or not 0 <= by < dtype.bits:
            return None
        factor: int = 2**by
        return value * factor if self.attrs["direction"] == "LEFT" else value // factor


@register("BitwiseAnd", "BitwiseOr", "BitwiseXor")
class Bitwise(Elementwise):
    """On a symbolic size, only the masks that keep or clear its lowest bits are followed."""

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        size, mask = sorted(elements, key=lambda element: isinstance(element, int))
        if isinstance(size, int) and isinstance(mask, int):
            return {"And": size & mask, "Or": size | mask, "Xor": size ^ mask}[self.name[7:]]
        if self.name != "BitwiseAnd" or not isinstance(size, Expr) or not isinstance(mask, int):
            return None
        block = abs(mask) + (mask >= 0)
        if block.bit_count() != 1:
            return None
        return size % block if mask >= 0 else size // block * block


@register()
class PRelu(Elementwise):
    def infer(self, ctx: Context, *inputs: TensorType) -> TensorType:
        if self.opset < 7:  # Its slope does not broadcast: it has one for each channel.
            return inputs[0].like()
        return super().infer(ctx, *inputs)


def _both(a: Scalar, b: Scalar) -> Scalar:
    return 0 if 0 in (a, b) else scalars.smaller(a, b)


def _either(a: Scalar, b: Scalar) -> Scalar:
    return 1 if 1 in (a, b) else scalars.larger(a, b)


_PREDICATES: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "Equal": scalars.is_equal,
    "Less": scalars.is_less,
    "Greater": lambda a, b: scalars.is_less(b, a),
    "LessOrEqual": lambda a, b: scalars.subtract(1, scalars.is_less(b, a)),
    "GreaterOrEqual": lambda a, b: scalars.subtract(1, scalars.is_less(a, b)),
    "And": _both,
    "Or": _either,
    "Xor": lambda a, b: scalars.subtract(1, scalars.is_equal(a, b)),
}


@register(*_PREDICATES)
class Predicate(Elementwise):
    def result_dtype(self, *inputs: TensorType) -> DType:
        return dtypes.BOOL

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return _PREDICATES[self.name](*elements)


@register()
class Where(Elementwise):
    def result_dtype(self, *inputs: TensorType) -> DType:
        return super().result_dtype(*inputs[1:])

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return scalars.select(*elements)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Masked(keep=index == 1), back.grad, back.inputs[0])


@register(domain=KERNELS)
class Masked(Elementwise):
    """The first input times `factor` where the mask equals `keep`, and `fill` or 0 elsewhere."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        slope = {key: value for key, value in self.attrs.items() if key != "fill"}
        return back.emit(Masked(**slope), back.grad, back.inputs[1])


@register(domain=KERNELS)
class Scale(Elementwise):
    """`x * factor + offset`, where both are plain numbers, or `x / divisor` for a size."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        slope = {key: value for key, value in self.attrs.items() if key != "offset"}
        return back.emit(Scale(**slope), back.grad) if slope else back.grad


@register(domain=KERNELS)
class Power(Elementwise):
    """`x ** exponent`, where that is a plain number."""

    def gradient(self, back: Backward, index: int) -> Tensor:
        exponent = self.attrs["exponent"]
        lowered = back.emit(Power(exponent=exponent - 1), back.inputs[0])
        return back.emit(Mul(), back.grad, back.emit(Scale(factor=exponent), lowered))


@register()
class Cast(Elementwise):
    """`to` is a dtype, or its name or ONNX number."""

    def result_dtype(self, *inputs: TensorType) -> DType:
        return dtypes.dtype(self.attrs["to"])

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return elements[0]

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Cast(to=back.inputs[0].dtype), back.grad)


@register()
class CastLike(Op):
    in_place = True

    def infer(self, ctx: Context, x: TensorType, like: TensorType) -> TensorType:
        return Cast(to=like.dtype).infer(ctx, x)


@register()
class Clip(Op):
    in_place = True
    _limits: ClassVar = (("min", scalars.larger), ("max", scalars.smaller))

    def infer(
        self,
        ctx: Context,
        x: TensorType,
        low: TensorType | None = None,
        high: TensorType | None = None,
    ) -> TensorType:
        values = x.value
        for (name, clamp), given in zip(self._limits, (low, high)):
            if values is not None and (given is not None or name in self.attrs):
                limit = self.attrs[name] if given is None else (given.value or (None,))[0]
                values = tuple(stored_as(clamp(value, limit), x.dtype) for value in values)
        return x.with_values(values)

    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Slope(of=self), back.grad, back.inputs[0])


@register(domain=KERNELS)
class Slope(Elementwise):
    """One kernel for `grad * f'(x)`, where `f` is the operator `of`, from its input or output."""

    def result_dtype(self, *inputs: TensorType) -> DType:
        return inputs[0].dtype
