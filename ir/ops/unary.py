"""Functions of one element: activations, rounding and the like."""

import math
from collections.abc import Callable
from typing import ClassVar

from liverange.ir import dtypes, scalars
from liverange.ir.dtypes import DType
from liverange.ir.ops.base import KERNELS, Backward, register
from liverange.ir.ops.elementwise import Elementwise, Scale, Slope
from liverange.ir.scalars import Scalar
from liverange.ir.tensors import Tensor, TensorType


def _on_numbers(function: Callable[[float], float]) -> Callable[[Scalar], Scalar]:
    def fold(x: Scalar) -> Scalar:
        try:
            return function(x) if isinstance(x, int | float) else None
        except (ValueError, OverflowError):
            return None

    return fold


def _round(x: Scalar) -> Scalar:
    return _on_numbers(round)(x) if isinstance(x, float | scalars.Ratio) else x


_FOLDS: dict[str, Callable[[Scalar], Scalar]] = {
    "Abs": lambda x: scalars.larger(x, scalars.multiply(x, -1)),
    "Ceil": scalars.ceil,
    "Exp": _on_numbers(math.exp),
    "Floor": scalars.floor,
    "Log": _on_numbers(math.log),
    "Neg": lambda x: scalars.multiply(x, -1),
    "Not": lambda x: scalars.subtract(1, x),
    "Reciprocal": lambda x: scalars.divide(1, x),
    "Relu": lambda x: scalars.larger(x, 0),
    "Round": _round,
    "Sign": lambda x: scalars.subtract(scalars.is_less(0, x), scalars.is_less(x, 0)),
    "Sqrt": _on_numbers(math.sqrt),
}


@register(
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Celu"),
    *("Cos", "Cosh", "Elu", "Erf", "Expm1", "Floor", "Gelu", "HardSigmoid", "HardSwish"),
    *("LeakyRelu", "Log", "Log1p", "Mish", "Not", "Round", "Selu", "Shrink", "Sign", "Sin"),
    *("Sinh", "Softplus", "Softsign", "Swish", "ThresholdedRelu"),
)
class Unary(Elementwise):
    slope_from_output: ClassVar[bool] = False
    """Whether the derivative is taken from the result, so that the input need not be kept."""

    def fold(self, dtype: DType, *elements: Scalar) -> Scalar:
        return _FOLDS[self.name](elements[0]) if self.name in _FOLDS else None

    def gradient(self, back: Backward, index: int) -> Tensor:
        known = back.outputs[0] if self.slope_from_output else back.inputs[0]
        return back.emit(Slope(of=self), back.grad, known)


@register("Exp", "Reciprocal", "Relu", "Sigmoid", "Sqrt", "Tan", "Tanh")
class FromOutput(Unary):
    slope_from_output = True


@register(domain=KERNELS)
class Rsqrt(FromOutput):
    """`1 / sqrt(x)`."""


@register()
class Neg(Unary):
    def gradient(self, back: Backward, index: int) -> Tensor:
        return back.emit(Scale(factor=-1.0), back.grad)


@register("IsInf", "IsNaN", "RegexFullMatch")
class Test(Elementwise):
    def result_dtype(self, *inputs: TensorType) -> DType:
        return dtypes.BOOL
