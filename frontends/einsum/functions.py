"""The functions that an einsum graph may apply, and the dtype that each gives."""

from collections.abc import Sequence

from liverange.ir import dtypes
from liverange.ir.dtypes import DType
from liverange.support.errors import UsageError

_REAL = ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "sigmoid", "gelu", "silu")
_COMPARISONS = ("equal", "less", "less_equal", "greater", "greater_equal")

ELEMENTWISE = {
    **dict.fromkeys(("copy", "neg", "abs", "relu", "softmax", *_REAL), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "maximum", "minimum", *_COMPARISONS), 2),
    "where": 3,
}
"""The number of arguments of each. `softmax` is along the last axis."""
REDUCTIONS = ("sum", "prod", "mean", "max", "min", "logsumexp")

_GIVE_FRACTIONS = frozenset({*_REAL, "softmax", "div", "mean", "logsumexp"})
_COUNT = frozenset({"sum", "prod", "einsum"})
_KINDS = {"bool": 0, "uint": 1, "int": 1, "float": 2, "complex": 3}


def sized_dtype(spec: DType | str) -> DType:
    if not isinstance(spec, DType | str):
        raise UsageError(f"{spec!r} is not a dtype. Give its name, such as 'float32'.")
    found = dtypes.dtype(spec)
    if found.kind not in _KINDS:
        raise UsageError(f"{found} has no fixed size. Choose a numeric dtype.")
    return found


def result_dtype(function: str, arguments: Sequence[DType | float]) -> DType:
    """The widest dtype of the highest kind. Where libraries disagree, the user must say."""
    if function in _COMPARISONS:
        return dtypes.BOOL
    values = arguments[1:] if function == "where" else arguments
    given = list(dict.fromkeys(value for value in values if isinstance(value, DType)))
    if given:
        widest = max(given, key=lambda dtype: (_KINDS[dtype.kind], dtype.bits))
        numbers = [value for value in values if not isinstance(value, DType)]
        if all(_holds(widest, other) for other in given) and _keeps(function, widest, numbers):
            return widest
    listed = " and ".join(map(str, given)) or "numbers"
    raise UsageError(f"the dtype of {function} of {listed} is not obvious. Give the result's.")


def _holds(wide: DType, other: DType) -> bool:
    if wide == other or other.kind == "bool" or (other.is_integer and not wide.is_integer):
        return True
    if wide.kind == "uint" and other.kind == "int":
        return False
    if wide.kind == "complex" and other.kind == "float":
        return wide.bits >= 2 * other.bits
    return wide.bits > other.bits


def _keeps(function: str, dtype: DType, numbers: Sequence[float]) -> bool:
    """Whether the function's result has its arguments' dtype."""
    if dtype.kind == "bool":
        return not (numbers or function in _GIVE_FRACTIONS or function in _COUNT)
    if dtype.is_integer:  # numpy and PyTorch widen an integer sum to 64 bits.
        widens = function in REDUCTIONS and function in _COUNT and dtype.bits < 64
        fractions = function in _GIVE_FRACTIONS or any(isinstance(n, float) for n in numbers)
        return not (widens or fractions)
    return dtype.kind == "float" or function != "abs"
